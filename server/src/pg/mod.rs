//! The PostgreSQL protocol, with a database for each model. The `pgwire` crate encodes and decodes the messages.

mod catalog;
mod command;
mod connection;
mod encode;
mod extended;
mod failure;
mod parameters;
mod portal;
mod settings;
mod startup;
mod types;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::door::{Door, Guest};
use crate::limits::GREETING_TIME_MAX;

/// What stops each connection's query, by the two random numbers that its client was given.
#[derive(Default)]
pub struct Cancels(Mutex<HashMap<(i32, i32), Arc<Notify>>>);

pub async fn serve(door: Arc<Door>, cancels: Arc<Cancels>, guest: Guest) {
    let Ok(Some((connection, input))) =
        tokio::time::timeout(GREETING_TIME_MAX, startup::greet(door, &cancels, guest)).await
    else {
        return;
    };
    let (key, cancel) = (connection.key, Arc::new(Notify::new()));
    cancels.0.lock().insert(key, Arc::clone(&cancel));
    connection.run(input, &cancel).await;
    cancels.0.lock().remove(&key);
}
