//! From a new socket to a connection that has logged in: TLS, the startup message and SCRAM. Or a cancel request.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use pgwire::api::auth::sasl::scram::{ScramSecret, ScramServerAuth};
use pgwire::messages::PgWireFrontendMessage as Frontend;
use pgwire::messages::startup::{
    Authentication, BackendKeyData, GssEncRequest, NegotiateProtocolVersion, PasswordMessageFamily, SecretKey,
    SslRequest,
};
use tidemill::{Error, ErrorKind, Identity};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Cancels;
use super::connection::Connection;
use super::failure::{Failure, Outcome, PROTOCOL};
use super::settings::Settings;
use super::wire::{self, Input, Output};
use crate::door::{Door, Guest, too_many_connections};

const MECHANISM: &str = "SCRAM-SHA-256";

/// Answers the requests for encryption. Also says whether there is any.
async fn negotiate(door: &Door, mut socket: TcpStream) -> std::io::Result<(Input, Output, bool)> {
    let mut start = [0; 8];
    for _ in 0..3 {
        // Nothing is read ahead, so no bytes sent in the clear can pass for encrypted ones.
        socket.read_exact(&mut start).await?;
        let wants_tls = SslRequest::is_ssl_request_packet(&start);
        if wants_tls && door.tls.is_some() {
            socket.write_all(b"S").await?;
            let (input, output) = wire::halves(door.secure(socket, "postgresql").await?, &[]);
            return Ok((input, output, true));
        }
        if !wants_tls && !GssEncRequest::is_gss_enc_request_packet(&start) {
            break;
        }
        socket.write_all(b"N").await?;
    }
    let (input, output) = wire::halves(Box::new(socket), &start);
    Ok((input, output, false))
}

async fn ask(input: &mut Input, output: &mut Output, question: Authentication) -> Outcome<PasswordMessageFamily> {
    output.send(question)?;
    output.flush().await?;
    match input.next().await? {
        Frontend::PasswordMessageFamily(answer) => Ok(answer),
        _ => Err(Failure::new(PROTOCOL, "log in first")),
    }
}

async fn scram(door: &Door, address: IpAddr, user: &str, input: &mut Input, output: &mut Output) -> Outcome<Identity> {
    let (accounts, offer) = (door.service.accounts(), Authentication::SASL(vec![MECHANISM.to_owned()]));
    // The identity is taken first, so that a user who is replaced meanwhile cannot become the new one.
    let (identity, verifier) = (accounts.identity(user).ok(), accounts.verifier(user)?);
    let first = ask(input, output, offer).await?.into_sasl_initial_response()?.data.unwrap_or_default();
    let tidemill::Verifier { salt, iterations, stored_key, server_key } = verifier;
    let secret = ScramSecret::Verifier { salt, iterations: iterations.get() as usize, stored_key, server_key };
    let (challenge, waiting) = ScramServerAuth::new().on_client_first_message_with_secret(&first, secret)?;
    let proof = ask(input, output, Authentication::SASLContinue(challenge.into())).await?.into_sasl_response()?.data;
    let (signature, identity) = door.log_in(address, user, || {
        let wrong =
            || Error::new(ErrorKind::Unauthenticated, format!("password authentication failed for user \"{user}\""));
        waiting.on_client_final_message(&proof).ok().zip(identity).ok_or_else(wrong)
    })?;
    output.send(Authentication::SASLFinal(signature.into()))?;
    output.send(Authentication::Ok).map(|()| identity)
}

pub async fn greet(
    door: Arc<Door>,
    cancels: &Cancels,
    Guest { socket, address, is_excess }: Guest,
) -> Option<(Connection, Input)> {
    let (mut input, mut output, is_encrypted) = negotiate(&door, socket).await.ok()?;
    let admitted = async {
        let startup = match input.next().await? {
            Frontend::Startup(startup) => startup,
            Frontend::CancelRequest(request) => {
                let key = (request.pid, request.secret_key.as_i32().unwrap_or(0));
                cancels.0.lock().get(&key).into_iter().for_each(|cancel| cancel.notify_waiters());
                return Ok(None);
            }
            _ => return Err(Failure::new(PROTOCOL, "send a startup message first")),
        };
        input.context.awaiting_frontend_startup = false;
        if !is_encrypted && !door.options.address.is_loopback() {
            return Err(Failure::new("28000", "this server needs TLS; connect with sslmode=require or stricter"));
        }
        if is_excess {
            return Err(too_many_connections().into());
        }
        let (extensions, mut given): (BTreeMap<_, _>, _) =
            startup.parameters.into_iter().partition(|(name, _)| name.starts_with("_pq_."));
        if startup.protocol_number_minor > 0 || !extensions.is_empty() {
            output.send(NegotiateProtocolVersion::new(3 << 16, extensions.into_keys().collect()))?;
        }
        let user = given.remove("user").unwrap_or_default();
        let model = given.remove("database").filter(|name| !name.is_empty()).unwrap_or_else(|| user.clone());
        let identity = scram(&door, address, &user, &mut input, &mut output).await?;
        input.context.authentication_in_progress = false;
        let settings =
            Settings::new(&user, door.service.admit(&identity, &model)?.0, door.options.query_timeout, given)?;
        let key = (rand::random_range(1..i32::MAX), rand::random());
        output.send(BackendKeyData::new(key.0, SecretKey::I32(key.1)))?;
        Ok(Some((identity, model, settings, key)))
    };
    match admitted.await {
        Ok(admitted) => admitted.map(|(identity, model, settings, key)| {
            (Connection::new(door, output, &identity, &model, settings, key), input)
        }),
        Err(failure) => {
            output.close(&failure).await;
            None
        }
    }
}
