//! One throwaway MariaDB server on loopback, in the zone +04:00, and a database in it for each test.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Runs until its standard input closes, which the end of the test process does however it comes.
const SCRIPT: &str = r#"
set -e
PATH="$PATH:/usr/sbin"
trap 'kill -9 $server; rm -rf "$FOLDER"' EXIT
mariadb-install-db --no-defaults --datadir="$FOLDER/data" --auth-root-authentication-method=normal --skip-test-db >/dev/null
mariadbd --no-defaults --datadir="$FOLDER/data" --user="$(id -un)" --bind-address=127.0.0.1 --port=$PORT --socket=socket \
    --default-time-zone=+04:00 --sql-mode= --character-set-server=utf8mb4 --innodb-flush-log-at-trx-commit=0 2>/dev/null &
server=$!
cat >/dev/null
"#;

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Gives `sql` to a shell command.
pub fn feed(client: &str, sql: &str) -> Result<(), String> {
    let mut command = Command::new("sh");
    let mut child = command
        .args(["-c", client])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdin.take().unwrap().write_all(sql.as_bytes()));
    let output = child.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

fn client(port: u16, database: &str) -> String {
    format!("mariadb --no-defaults --default-character-set=utf8mb4 -h 127.0.0.1 -P {port} -u root {database}")
}

pub struct Mariadb {
    pub url: String,
    pub client: String,
}

impl Mariadb {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        static SERVER: LazyLock<(u16, Child)> = LazyLock::new(|| {
            let (port, folder, mut command) = (free_port(), tempfile::tempdir().unwrap().keep(), Command::new("sh"));
            let mut process = command
                .args(["-c", SCRIPT])
                .env("FOLDER", folder)
                .env("PORT", port.to_string())
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            super::eventually("MariaDB started", || {
                assert!(process.try_wait().unwrap().is_none(), "MariaDB did not start: install `mariadb-server`");
                feed(&client(port, ""), "SELECT 1").is_ok()
            });
            (port, process)
        });
        let (port, name) = (SERVER.0, format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        feed(&client(port, ""), &format!("CREATE DATABASE {name}")).unwrap();
        Self { url: format!("mysql://root@127.0.0.1:{port}/{name}?ssl-mode=disabled"), client: client(port, &name) }
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        feed(&self.client, sql).unwrap();
    }
}
