//! A source's URL and password as connection settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tidemill_model::{Error, Result, SourceDef};
use tokio_postgres::Config;
use tokio_postgres::config::Host;

use super::tls::{Tls, TlsFiles};

pub(super) struct Settings {
    pub config: Config,
    pub tls: Tls,
    pub timeout: Duration,
    /// Host and port, for messages.
    pub address: String,
}

impl Settings {
    pub fn parse(url: &str, definition: &SourceDef, login: crate::Login, base: &Path) -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|_| !definition.confined);
        let home_file = |name: &str| home_file(name).filter(|_| !definition.confined);
        let (start, query) = url.split_once('?').unwrap_or((url, ""));
        let mut parameters: Vec<&str> = query.split('&').filter(|pair| !pair.is_empty()).collect();
        // The driver knows only some of libpq's TLS settings, so all of them are taken out for ourselves.
        let mut take = |name: &str| {
            let given = parameters.extract_if(.., |pair| pair.split('=').next() == Some(name)).last();
            let given = given
                .and_then(|pair| pair.split_once('='))
                .map(|(_, value)| percent_decode_str(value).decode_utf8_lossy().into_owned());
            given.or_else(|| variable(&format!("PG{}", name.to_uppercase())))
        };
        let (mode, root) = (take("sslmode"), take("sslrootcert"));
        let path = |given: Option<String>| given.map(|path| base.join(path));
        let files = TlsFiles {
            system_roots: root.as_deref() == Some("system"),
            root: path(root).or_else(|| home_file("root.crt")),
            certificate: path(take("sslcert")).or_else(|| home_file("postgresql.crt")),
            key: path(take("sslkey")).or_else(|| home_file("postgresql.key")),
        };
        let rest = if parameters.is_empty() { start.to_owned() } else { format!("{start}?{}", parameters.join("&")) };
        let mut config: Config = rest.parse().map_err(|error| {
            Error::model(format!("{}; write it like postgres://USER@HOST:5432/DATABASE", crate::driver::causes(&error)))
        })?;

        if let Some(user) = login.user {
            config.user(user);
        }
        if let Some(password) =
            login.password.or_else(|| variable("PGPASSWORD").filter(|_| config.get_password().is_none()))
        {
            config.password(password);
        }
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            config.host("localhost");
        }
        if config.get_application_name().is_none() {
            config.application_name("tidemill");
        }
        let timeout = definition.timeout();
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(timeout.min(Duration::from_secs(15)));
        }
        let (host, is_socket) = match config.get_hosts().first() {
            Some(Host::Tcp(name)) => (name.clone(), false),
            #[cfg(unix)]
            Some(Host::Unix(folder)) => (folder.display().to_string(), true),
            None => (config.get_hostaddrs()[0].to_string(), false),
        };
        // libpq ignores sslmode on a Unix socket.
        let tls = Tls::new(
            if is_socket && config.get_hosts().len() == 1 { Some("disable") } else { mode.as_deref() },
            &files,
        )?;
        let address = format!("{host}:{}", config.get_ports().first().unwrap_or(&5432));
        Ok(Self { config, tls, timeout, address })
    }
}

fn home_file(name: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".postgresql").join(name)).filter(|path| path.exists())
}
