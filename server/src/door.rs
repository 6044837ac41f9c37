//! What every protocol shares: accepting connections, TLS, and the limit on failed logins.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tidemill::service::Service;
use tidemill::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::ServerOptions;
use crate::limits::{CONNECTIONS_MAX, Rate};

pub const LOGIN_LASTS: chrono::TimeDelta = chrono::TimeDelta::hours(12);

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

pub struct Door {
    pub service: Service,
    pub options: ServerOptions,
    pub tls: Option<Arc<ServerConfig>>,
    failures_of_user: Rate<(IpAddr, String)>,
    failures_of_address: Rate<IpAddr>,
}

/// A connection that has just been accepted.
pub struct Guest {
    pub socket: TcpStream,
    pub address: IpAddr,
    /// It is only to be told that there are too many.
    pub is_excess: bool,
}

pub fn tls_config((chain, key): &(PathBuf, PathBuf)) -> Result<Arc<ServerConfig>> {
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .map_err(|error| Error::io(chain.display(), error))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| Error::io(key.display(), error))?;
    let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = builder
        .with_safe_default_protocol_versions()
        .map_err(Error::bug)?
        .with_no_client_auth()
        .with_single_cert(certificates, private);
    config
        .map(Arc::new)
        .map_err(|error| Error::io(format_args!("the certificate {} and its key", chain.display()), error))
}

pub fn bind(address: IpAddr, port: u16, flag: &str) -> Result<(std::net::TcpListener, SocketAddr)> {
    let bound = std::net::TcpListener::bind((address, port)).and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.local_addr().map(|address| (socket, address))
    });
    bound.map_err(|error| {
        Error::io(format_args!("listening on {address} port {port} (choose another with {flag})"), error)
    })
}

impl Door {
    pub fn new(service: Service, options: ServerOptions) -> Result<Self> {
        Ok(Self {
            tls: options.tls.as_ref().map(tls_config).transpose()?,
            failures_of_user: Rate::new(10, Duration::from_secs(6)),
            failures_of_address: Rate::new(100, Duration::from_millis(600)),
            service,
            options,
        })
    }

    pub async fn accept<F: Future<Output = ()> + Send + 'static>(
        self: Arc<Self>,
        socket: std::net::TcpListener,
        serve: impl Fn(Arc<Self>, Guest) -> F,
    ) {
        let Ok(listener) = TcpListener::from_std(socket) else { return };
        let (seats, standing) =
            (Arc::new(Semaphore::new(CONNECTIONS_MAX)), Arc::new(Semaphore::new(CONNECTIONS_MAX / 10)));
        loop {
            let Ok((socket, peer)) = listener.accept().await else {
                // Most likely the process is out of file handles.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            drop(socket.set_nodelay(true));
            let seat = Arc::clone(&seats).try_acquire_owned();
            let is_excess = seat.is_err();
            if let Ok(place) = seat.or_else(|_| Arc::clone(&standing).try_acquire_owned()) {
                let served = serve(Arc::clone(&self), Guest { socket, address: peer.ip(), is_excess });
                tokio::spawn(async move {
                    served.await;
                    drop(place);
                });
            }
        }
    }

    /// The socket itself, if the server has no certificate. `protocol` is offered by ALPN.
    pub async fn secure(&self, socket: TcpStream, protocol: &str) -> std::io::Result<Stream> {
        let Some(config) = &self.tls else { return Ok(Box::new(socket)) };
        let mut config = ServerConfig::clone(config);
        config.alpn_protocols = vec![protocol.into()];
        Ok(Box::new(TlsAcceptor::from(Arc::new(config)).accept(socket).await?))
    }

    /// Runs `check`, unless too many logins have failed of late.
    pub fn log_in<T>(&self, address: IpAddr, user: &str, check: impl FnOnce() -> Result<T>) -> Result<T> {
        let key = (address, user.chars().take(64).collect());
        if !(self.failures_of_user.allows(&key) && self.failures_of_address.allows(&address)) {
            return Err(Error::new(ErrorKind::Busy, "too many logins have failed; wait a minute"));
        }
        check().inspect_err(|_| {
            self.failures_of_user.spend(key);
            self.failures_of_address.spend(address);
        })
    }

    /// Checks the value of an `Authorization` header.
    pub fn authorize(&self, address: IpAddr, header: Option<&str>) -> Result<tidemill::Identity> {
        use base64::Engine;
        let (accounts, (scheme, value)) =
            (self.service.accounts(), header.and_then(|header| header.split_once(' ')).unwrap_or_default());
        let basic = || {
            String::from_utf8(base64::prelude::BASE64_STANDARD_NO_PAD.decode(value.trim().trim_end_matches('=')).ok()?)
                .ok()
        };
        match (scheme.to_ascii_lowercase().as_str(), basic().as_deref().and_then(|login| login.split_once(':'))) {
            ("bearer", _) => accounts.log_in_by_token(value.trim()),
            ("basic", Some((user, password))) => self.log_in(address, user, || accounts.log_in(user, password)),
            _ => {
                Err(Error::new(ErrorKind::Unauthenticated, "log in, with `Authorization: Bearer TOKEN` or with Basic"))
            }
        }
    }
}

pub fn too_many_connections() -> Error {
    Error::new(ErrorKind::Busy, format!("{CONNECTIONS_MAX} connections are open already"))
}
