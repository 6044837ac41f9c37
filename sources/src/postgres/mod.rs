//! PostgreSQL 13 and later: binary COPY over parallel connections that share an exported snapshot.

mod connection;
mod copy;
mod settings;
mod statements;
mod table;
mod tls;
mod types;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use chrono_tz::Tz;
use parking_lot::{Condvar, Mutex};
use tidemill_model::zone::MICROS_PER_DAY;
use tidemill_model::{Cancel, Error, ErrorKind, Result, SourceDef, TableDef};

use self::connection::Connection;
use self::settings::Settings;
use crate::sql_text::quoted;
use crate::{Connector, Known, Login, Offered, Reader, View};

/// PostgreSQL counts from 2000.
pub(crate) const EPOCH_DAYS: i64 = 10_957;
pub(crate) const EPOCH_MICROS: i64 = EPOCH_DAYS * MICROS_PER_DAY;
const IDLE_CONNECTIONS_MAX: usize = 4;

pub(crate) struct Postgres(Arc<Server>);

struct Server {
    settings: Settings,
    zone: Tz,
    /// Connections that are in no transaction.
    idle: Mutex<Vec<Connection>>,
    tables: Mutex<HashMap<String, table::Found>>,
}

impl Postgres {
    pub fn new(url: &str, definition: &SourceDef, login: Login, base: &Path, zone: Tz) -> Result<Self> {
        Ok(Self(Arc::new(Server {
            settings: Settings::parse(url, definition, login, base)?,
            zone,
            idle: Mutex::default(),
            tables: Mutex::default(),
        })))
    }
}

impl Server {
    /// Starts a transaction with `first` as its first statement, and returns the rows of `last`.
    fn begin(&self, first: &str, last: &str, cancel: &Cancel) -> Result<(Connection, Vec<Vec<String>>)> {
        // All settings are local, so that a pooler can hand the connection to others afterwards.
        let start = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {first} SET LOCAL TimeZone = {}; SET LOCAL jit = off; \
             SET LOCAL idle_in_transaction_session_timeout = 0; {last}",
            quoted(self.zone.name())
        );
        loop {
            let reused = self.idle.lock().pop();
            let is_reused = reused.is_some();
            let mut connection = reused.map_or_else(|| Connection::open(&self.settings, cancel), Ok)?;
            match connection.rows(&start, cancel) {
                Ok(rows) => return Ok((connection, rows)),
                // The server may have gone away while the connection lay idle.
                Err(error) if is_reused && error.kind() == ErrorKind::Unavailable => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Connector for Postgres {
    fn snapshot(&self, readers: usize, cancel: &Cancel) -> Result<Box<dyn View>> {
        let begin = |export: &str| {
            let facts = "(extract(epoch FROM clock_timestamp()) * 1000000)::int8, current_setting('server_encoding'), \
                         current_setting('server_version_num')";
            self.0.begin("", &format!("SELECT {facts}, {export}"), cancel)
        };
        let (connection, rows) = match begin(if readers > 1 { "pg_export_snapshot()" } else { "''" }) {
            // Some servers that speak the protocol cannot export a snapshot.
            Err(error) if readers > 1 && error.kind() == ErrorKind::Source => begin("''")?,
            begun => begun?,
        };
        let [clock, encoding, version, name] =
            rows.concat().try_into().map_err(|_| Error::at_source("the server gave no clock"))?;
        let readers = if name.is_empty() { 1 } else { readers };
        Ok(Box::new(Arc::new(Transaction {
            server: Arc::clone(&self.0),
            clock: clock.parse().map_err(Error::at_source)?,
            is_utf8: encoding == "UTF8",
            version: version.parse().unwrap_or(0),
            name,
            readers,
            cancel: cancel.clone(),
            pool: Mutex::new(Pool { free: vec![connection], unopened: readers - 1, lost: None }),
            returned: Condvar::new(),
        })))
    }
}

/// The connections that see one snapshot.
struct Transaction {
    server: Arc<Server>,
    clock: i64,
    is_utf8: bool,
    version: u32,
    name: String,
    readers: usize,
    cancel: Cancel,
    pool: Mutex<Pool>,
    returned: Condvar,
}

struct Pool {
    free: Vec<Connection>,
    unopened: usize,
    /// Why a connection failed. It may have held the snapshot, so nothing more can be read.
    lost: Option<Error>,
}

impl Transaction {
    fn take(&self) -> Result<Connection> {
        let mut pool = self.pool.lock();
        loop {
            pool.lost.clone().map_or(Ok(()), Err)?;
            if let Some(connection) = pool.free.pop() {
                return Ok(connection);
            }
            if pool.unopened == 0 {
                self.returned.wait(&mut pool);
                continue;
            }
            pool.unopened -= 1;
            // DDL that waits for the first connection's lock makes this one wait for the DDL, a cycle that the server
            // cannot see. Giving up fails the attempt, which frees both.
            let join = format!("SET TRANSACTION SNAPSHOT {}; SET LOCAL lock_timeout = '2s';", quoted(&self.name));
            // A server that is out of connections is read on those that it gave.
            if let Ok((connection, _)) =
                parking_lot::MutexGuard::unlocked(&mut pool, || self.server.begin(&join, "", &self.cancel))
            {
                return Ok(connection);
            }
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let mut connection = self.take()?;
        let outcome = tidemill_storage::parallel::caught(|| work(&mut connection));
        let mut pool = self.pool.lock();
        match &outcome {
            Ok(_) => pool.free.push(connection),
            Err(error) => drop(pool.lost.get_or_insert_with(|| error.echo())),
        }
        self.returned.notify_all();
        outcome
    }

    fn rows(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.with(|connection| connection.rows(sql, &self.cancel))
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let pool = self.pool.get_mut();
        let (ended, mut idle): (Vec<_>, _) = (
            pool.free.drain(..).filter(|_| pool.lost.is_none()).map(Connection::ended).collect(),
            self.server.idle.lock(),
        );
        let room = IDLE_CONNECTIONS_MAX.saturating_sub(idle.len());
        idle.extend(ended.into_iter().take(room));
    }
}

impl View for Arc<Transaction> {
    fn clock(&self) -> i64 {
        self.clock
    }

    fn readers(&self) -> usize {
        self.readers
    }

    fn table(&self, definition: &TableDef, known: Known<'_>) -> Result<Box<dyn Reader>> {
        Ok(Box::new(table::Table::describe(Arc::clone(self), definition, known)?))
    }

    fn offers(&self) -> Result<Vec<Offered>> {
        let tables = self.rows(
            "SELECT oid::regclass::text, CASE WHEN reltuples > 0 THEN reltuples::int8 END FROM pg_class WHERE relkind IN ('r', 'p', 'm') \
             AND NOT relispartition AND relpersistence <> 't' AND has_table_privilege(oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE') \
             AND relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) ORDER BY 1",
        )?;
        let references = self.rows(
            "SELECT conname, conrelid::regclass::text, own.attname, confrelid::regclass::text, other.attname \
             FROM pg_constraint, unnest(conkey, confkey) WITH ORDINALITY pair (a, b, place), pg_attribute own, pg_attribute other \
             WHERE contype = 'f' AND (own.attrelid, own.attnum, other.attrelid, other.attnum) = (conrelid, a, confrelid, b) ORDER BY 2, 1, place",
        )?;
        Ok(Offered::from_rows(&tables, &references))
    }
}
