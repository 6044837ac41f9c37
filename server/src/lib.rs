//! The network fronts of a [`Service`]: the PostgreSQL protocol, Flight SQL, and HTTP with its web page.

mod door;
mod flight;
mod http;
mod limits;
mod pg;
mod relay;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tidemill::service::Service;
use tidemill::{Error, Result};
use tokio::runtime::Runtime;

use crate::door::Door;

/// Where and how a [`Server`] listens.
#[derive(Debug, Clone)]
pub struct ServerOptions {
    /// Any but a loopback address needs `tls`.
    pub address: IpAddr,
    /// With 0, the system chooses.
    pub pg_port: u16,
    pub http_port: u16,
    /// Without it, Flight SQL is not served.
    pub flight_port: Option<u16>,
    /// The origins whose pages may call the HTTP API, such as `https://app.example.com`.
    pub cors_origins: Vec<String>,
    /// The PEM files of the certificate chain and of its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// How long a query may run, unless its client asks for another limit.
    pub query_timeout: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        let query_timeout = Duration::from_secs(600);
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            pg_port: 5433,
            http_port: 8080,
            flight_port: None,
            cors_origins: Vec::new(),
            tls: None,
            query_timeout,
        }
    }
}

/// Listens, on threads of its own, until it is dropped.
pub struct Server {
    pub pg_address: SocketAddr,
    pub http_address: SocketAddr,
    pub flight_address: Option<SocketAddr>,
    runtime: Option<Runtime>,
}

impl ServerOptions {
    /// Fails if the server could not start safely with these.
    pub fn check(&self) -> Result<()> {
        if self.tls.is_none() && !self.address.is_loopback() {
            return Err(Error::model(format!(
                "listening on {} needs TLS, or passwords and rows would cross the network in the clear; give --tls-cert and --tls-key",
                self.address
            )));
        }
        let is_origin = |text: &&String| {
            text.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']))
        };
        if let Some(odd) = self.cors_origins.iter().find(|origin| !is_origin(origin)) {
            return Err(Error::model(format!("`{odd}` is not an origin; write it like https://app.example.com")));
        }
        self.tls.as_ref().map_or(Ok(()), |files| door::tls_config(files).map(drop))
    }
}

impl Server {
    pub fn start(service: Service, options: ServerOptions) -> Result<Self> {
        options.check()?;
        let (pg_socket, pg_address) = door::bind(options.address, options.pg_port, "--pg-port")?;
        let (http_socket, http_address) = door::bind(options.address, options.http_port, "--http-port")?;
        let (flight_socket, flight_address) =
            options.flight_port.map(|port| door::bind(options.address, port, "--flight-port")).transpose()?.unzip();
        let door = Arc::new(Door::new(service, options)?);
        let runtime = tidemill_sql::runtime("tidemill-server")?;
        let (cancels, routes) = (Arc::new(pg::Cancels::default()), http::routes(&door));
        runtime.spawn(
            Arc::clone(&door).accept(pg_socket, move |door, guest| pg::serve(door, Arc::clone(&cancels), guest)),
        );
        flight_socket
            .into_iter()
            .for_each(|socket| drop(runtime.spawn(Arc::clone(&door).accept(socket, flight::serve))));
        runtime.spawn(door.accept(http_socket, move |door, guest| http::serve(door, routes.clone(), guest)));
        Ok(Self { pg_address, http_address, flight_address, runtime: Some(runtime) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
