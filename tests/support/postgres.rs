//! One throwaway PostgreSQL server on loopback for the whole test run, and a database in it for each test.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio_postgres::{NoTls, SimpleQueryMessage};

/// Runs until its standard input closes, which the end of the test process does however it comes.
const SCRIPT: &str = r#"
set -e
trap 'cd /; "$BIN/pg_ctl" -D "$HOME/data" -m immediate stop >/dev/null; rm -rf "$HOME"' EXIT
cd "$HOME"
"$BIN/initdb" -D data -U postgres -A trust -E UTF8 --no-locale --no-sync >/dev/null
new="openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -x509"
$new -subj /CN=root -keyout root.key -out root.crt 2>/dev/null
$new -subj /CN=stranger -keyout stranger.key -out stranger.crt 2>/dev/null
$new -subj /CN=localhost -CA root.crt -CAkey root.key -addext basicConstraints=CA:FALSE \
    -addext subjectAltName=DNS:localhost -keyout data/server.key -out data/server.crt 2>/dev/null
chmod 600 data/server.key
printf 'hostnossl all tls_only all reject\nhostssl all plain_only all reject\nhost all guarded all scram-sha-256\nhost all all all trust\n' >data/pg_hba.conf
"$BIN/pg_ctl" -D data -l log -w start -o "-p $PORT -h 127.0.0.1 -k '' -c ssl=on -c fsync=off -c max_connections=300 -c timezone=UTC" >/dev/null
cat >/dev/null
"#;

pub struct Server {
    pub port: u16,
    /// Holds `root.crt`, which signed the server's certificate for `localhost`, and `stranger.crt`, which did not.
    pub folder: PathBuf,
    _process: Child,
}

fn programs() -> PathBuf {
    let debian = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .map(|version| version.unwrap().path().join("bin"));
    let mut folders = debian.chain(std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect::<Vec<_>>());
    folders
        .find(|folder| folder.join("initdb").exists())
        .expect("the tests need PostgreSQL's initdb: install the `postgresql` package")
}

pub fn server() -> &'static Server {
    static SERVER: LazyLock<Server> = LazyLock::new(|| {
        let port = super::free_port();
        let (folder, mut command) = (tempfile::tempdir().unwrap().keep(), Command::new("sh"));
        // initdb refuses root.
        if folder.metadata().unwrap().uid() == 0 {
            const NOBODY: u32 = 65_534;
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        command.args(["-c", SCRIPT]).env("BIN", programs()).env("HOME", &folder).env("PORT", port.to_string());
        let mut process =
            command.current_dir("/").process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        while Session::connect(port, "postgres").is_err() {
            assert!(process.try_wait().unwrap().is_none(), "PostgreSQL did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        Server { port, folder, _process: process }
    });
    &SERVER
}

pub struct Session {
    client: tokio_postgres::Client,
    runtime: tokio::runtime::Runtime,
}

impl Session {
    fn connect(port: u16, database: &str) -> Result<Self, tokio_postgres::Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (client, connection) = runtime.block_on(tokio_postgres::connect(
            &format!("host=127.0.0.1 port={port} user=postgres dbname={database}"),
            NoTls,
        ))?;
        runtime.spawn(connection);
        Ok(Self { client, runtime })
    }

    /// Each row as its values joined by `|`.
    pub fn try_rows(&self, sql: &str) -> Result<Vec<String>, tokio_postgres::Error> {
        let row = |message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some((0..row.len()).map(|at| super::canonical(row.get(at).unwrap_or("NULL"))).collect::<Vec<_>>().join("|"))
        };
        Ok(self.runtime.block_on(self.client.simple_query(sql))?.into_iter().filter_map(row).collect())
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.try_rows(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.rows(sql);
    }
}

pub struct Database {
    pub name: String,
    session: Session,
}

impl Database {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed));
        Session::connect(server().port, "postgres").unwrap().run(&format!("CREATE DATABASE {name} TEMPLATE template0"));
        Self { session: Session::connect(server().port, &name).unwrap(), name }
    }

    pub fn url(&self) -> String {
        self.url_at(server().port)
    }

    pub fn url_at(&self, port: u16) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/{}?sslmode=disable", self.name)
    }

    /// Another connection.
    pub fn session(&self) -> Session {
        Session::connect(server().port, &self.name).unwrap()
    }
}

impl std::ops::Deref for Database {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}
