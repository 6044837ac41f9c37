//! One connection: its loop over messages, its transaction, and the statements that it answers itself.
//!
//! Nothing is ever written, so a transaction is only a scope: for settings, for cursors and, from REPEATABLE READ up,
//! for the version of the model that is read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use pgwire::messages::PgWireFrontendMessage as Frontend;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::ParameterStatus;
use tidemill::Identity;
use tidemill::service::Asked;
use tidemill_model::syntax;
use tokio::sync::Notify;

use super::catalog::Catalog;
use super::command::{Command, Names};
use super::extended::{Portal, Statement};
use super::failure::{CANCELLED, Failure, LIMIT, LOST, Outcome, PROTOCOL, SYNTAX};
use super::portal::{Cursor, Formats};
use super::settings::{Settings, Values};
use super::wire::{Input, Output};
use crate::door::Door;

/// An open result keeps its model loaded, and its version on disk.
const OPEN_RESULT_IDLE_MAX: Duration = Duration::from_secs(600);
pub const PORTALS_MAX: usize = 64;
const SAVEPOINTS_MAX: usize = 1000;
const UNFLUSHED_BYTES_MAX: usize = 64 << 10;

struct Transaction {
    has_failed: bool,
    /// The settings to go back to: at the start, and at each savepoint.
    marks: Vec<(String, Values)>,
    /// The settings as they will be after COMMIT, which is without SET LOCAL.
    lasting: Values,
}

pub struct Connection {
    pub door: Arc<Door>,
    pub key: (i32, i32),
    pub output: Output,
    asked: Asked,
    settings: Settings,
    transaction: Option<Transaction>,
    pub statements: HashMap<String, Arc<Statement>>,
    pub portals: HashMap<String, Portal>,
    catalog: Option<Catalog>,
}

pub fn no_cursor(name: &str) -> Failure {
    Failure::new("34000", format!("cursor \"{name}\" does not exist"))
}

impl Connection {
    pub fn new(
        door: Arc<Door>,
        output: Output,
        identity: &Identity,
        model: &str,
        settings: Settings,
        key: (i32, i32),
    ) -> Self {
        let (transaction, statements, portals, catalog) = Default::default();
        Self {
            door,
            key,
            output,
            asked: Asked::new(identity, model),
            settings,
            transaction,
            statements,
            portals,
            catalog,
        }
    }

    pub fn command(&self, sql: &str) -> Outcome<Command> {
        let (user, settings) = (self.asked.identity.name(), &self.settings.current);
        Command::of(sql, &Names { user, database: &self.asked.model, process_id: self.key.0, settings })
    }

    /// The next query's standing.
    pub fn asked(&mut self) -> Outcome<Asked> {
        let current = &self.settings.current;
        let is_pinned = self.transaction.is_some() && !current.get("transaction_isolation")?.starts_with("read");
        if is_pinned && self.asked.pinned.is_none() {
            self.asked.pinned = Some(self.door.service.pin(&self.asked)?);
        }
        (self.asked.zone, self.asked.options.no_cache) = (Some(current.zone()), current.is_on("tidemill.no_cache"));
        Ok(self.asked.clone())
    }

    pub fn check_unfailed(&self, command: &Command) -> Outcome {
        let ends_it = matches!(command, Command::Commit | Command::Rollback | Command::RollbackTo(_) | Command::Empty);
        match &self.transaction {
            Some(Transaction { has_failed: true, .. }) if !ends_it => Err(Failure::new(
                "25P02",
                "current transaction is aborted, commands ignored until end of transaction block",
            )),
            _ => Ok(()),
        }
    }

    /// Starts a statement, if it is one that gives rows of its own.
    pub async fn open(&mut self, command: &Command) -> Outcome<Option<Cursor>> {
        let zone = self.settings.current.zone();
        Ok(Some(match command {
            Command::Query(sql) => {
                let asked = self.asked()?;
                let rows = self.door.service.query(&asked, sql).await?;
                Cursor::new(&rows.schema(), rows, zone)
            }
            Command::Catalog(sql) => {
                let asked = self.asked()?;
                let catalog = Catalog::current(self.catalog.take(), &self.door.service, &asked, self.key.0).await?;
                Cursor::of(self.catalog.insert(catalog).query(sql, &self.settings.current).await?, zone)
            }
            Command::Show(name) => {
                let value = Arc::new(StringArray::from(vec![self.settings.current.get(name)?])) as ArrayRef;
                Cursor::of(RecordBatch::try_from_iter([(name, value)])?, zone)
            }
            _ => return Ok(None),
        }))
    }

    pub fn add_portal(&mut self, name: String, portal: Portal) -> Outcome {
        match self.portals.contains_key(&name) {
            true if !name.is_empty() => Err(Failure::new("42P03", format!("cursor \"{name}\" already exists"))),
            false if self.portals.len() >= PORTALS_MAX => {
                Err(Failure::new(LIMIT, format!("a connection may have {PORTALS_MAX} cursors open")))
            }
            _ => {
                self.portals.insert(name, portal);
                Ok(())
            }
        }
    }

    fn end_transaction(&mut self, commits: bool) -> &'static str {
        let Some(mut ended) = self.transaction.take() else { return if commits { "COMMIT" } else { "ROLLBACK" } };
        let commits = commits && !ended.has_failed;
        self.settings.current = if commits { ended.lasting } else { ended.marks.swap_remove(0).1 };
        self.asked.pinned = None;
        self.portals.retain(|_, portal| portal.is_held);
        if commits { "COMMIT" } else { "ROLLBACK" }
    }

    fn savepoint(&mut self, name: Option<&str>) -> Outcome<(&mut Transaction, usize)> {
        let transaction = self
            .transaction
            .as_mut()
            .ok_or_else(|| Failure::new("25P01", "savepoints can only be used in transaction blocks"))?;
        let at = name
            .map_or(Some(0), |name| transaction.marks.iter().rposition(|(own, _)| own == name).filter(|at| *at > 0));
        at.map(|at| (transaction, at))
            .ok_or_else(|| Failure::new("3B001", format!("savepoint \"{}\" does not exist", name.unwrap_or_default())))
    }

    fn set(&mut self, name: &str, value: &str, is_local: bool) -> Outcome {
        match &mut self.transaction {
            Some(transaction) if !is_local => transaction.lasting.set(name, value)?,
            None if is_local => return Ok(()),
            _ => {}
        }
        self.settings.current.set(name, value)
    }

    /// Carries out a statement that gives no rows of its own, and returns its tag.
    async fn act(&mut self, command: &Command, formats: Option<&Formats>) -> Outcome<String> {
        let tag = match command {
            Command::Begin(level) => {
                let (current, level) = (self.settings.current.clone(), level.as_deref());
                let level = level.map_or_else(|| current.get("default_transaction_isolation"), Ok)?.to_owned();
                self.transaction.get_or_insert(Transaction {
                    has_failed: false,
                    marks: vec![(String::new(), current.clone())],
                    lasting: current,
                });
                self.set("transaction_isolation", &level, true).map(|()| "BEGIN")?
            }
            Command::Commit => self.end_transaction(true),
            Command::Rollback => self.end_transaction(false),
            Command::Savepoint(name) => {
                let current = self.settings.current.clone();
                let marks = &mut self.savepoint(None)?.0.marks;
                if marks.len() > SAVEPOINTS_MAX {
                    return Err(Failure::new(LIMIT, format!("a transaction may have {SAVEPOINTS_MAX} savepoints")));
                }
                marks.push((name.clone(), current));
                "SAVEPOINT"
            }
            Command::Release(name) => self
                .savepoint(Some(name))
                .map(|(transaction, at)| transaction.marks.truncate(at))
                .map(|()| "RELEASE")?,
            Command::RollbackTo(name) => {
                let current = self.settings.current.clone();
                let (transaction, at) = self.savepoint(Some(name))?;
                transaction.marks.truncate(at + 1);
                transaction.has_failed = false;
                let marked = transaction.marks[at].1.clone();
                for name in current.0.keys().filter(|name| marked.0.get(*name) != current.0.get(*name)) {
                    transaction.lasting.0.remove(name);
                    transaction.lasting.0.extend(marked.0.get(name).map(|value| (name.clone(), value.clone())));
                }
                self.settings.current = marked;
                "ROLLBACK"
            }
            Command::Set { name, value, is_local } => self.set(name, value, *is_local).map(|()| "SET")?,
            Command::Reset(name, tag) => {
                let lasting = self.transaction.as_mut().map(|transaction| &mut transaction.lasting);
                self.settings.reset(name.as_deref(), lasting);
                tag
            }
            Command::DiscardAll if self.transaction.is_some() => {
                return Err(Failure::new("25001", "DISCARD ALL cannot run inside a transaction block"));
            }
            Command::DiscardAll => {
                self.settings.reset(None, None);
                (self.statements, self.portals) = Default::default();
                "DISCARD ALL"
            }
            Command::Deallocate(name) => {
                self.statements.retain(|own, _| name.as_ref().is_some_and(|name| name != own));
                if name.is_some() { "DEALLOCATE" } else { "DEALLOCATE ALL" }
            }
            Command::Declare { is_held: false, .. } if self.transaction.is_none() => {
                return Err(Failure::new("25P01", "DECLARE CURSOR can only be used in transaction blocks"));
            }
            Command::Declare { name, query, is_binary, is_held } => {
                let cursor = self
                    .open(query)
                    .await?
                    .ok_or_else(|| Failure::new(SYNTAX, "syntax error: a cursor needs a query"))?;
                self.add_portal(name.clone(), Portal::declared(cursor, *is_binary, *is_held))
                    .map(|()| "DECLARE CURSOR")?
            }
            Command::Fetch(name, count) => {
                let portal = self.portals.get_mut(name).ok_or_else(|| no_cursor(name))?;
                let cursor = portal.cursor.as_mut().ok_or_else(|| no_cursor(name))?;
                if formats.is_none() {
                    self.output.send(cursor.heading.description(&portal.formats))?;
                }
                let sent = cursor
                    .send(&mut self.output, formats.unwrap_or(&portal.formats), count.unwrap_or(usize::MAX))
                    .await;
                return Ok(format!("FETCH {}", sent?.0));
            }
            Command::Close(Some(name)) => {
                self.portals.remove(name).map(|_| "CLOSE CURSOR").ok_or_else(|| no_cursor(name))?
            }
            Command::Close(None) => {
                self.portals.clear();
                "CLOSE CURSOR ALL"
            }
            Command::Ignored(tag) => tag,
            Command::Empty | Command::Query(_) | Command::Catalog(_) | Command::Show(_) => "SELECT 0",
        };
        Ok(tag.to_owned())
    }

    /// Carries out a statement that [`Self::open`] gave no cursor for. `formats` are those of the extended protocol.
    pub async fn complete(&mut self, command: &Command, formats: Option<&Formats>) -> Outcome {
        if *command == Command::Empty {
            return self.output.send(EmptyQueryResponse::new());
        }
        let tag = self.act(command, formats).await?;
        self.output.send(CommandComplete::new(tag))
    }

    async fn simple(&mut self, statement: &str) -> Outcome {
        let (command, formats) = (self.command(statement)?, Formats::default());
        self.check_unfailed(&command)?;
        let Some(mut cursor) = self.open(&command).await? else { return self.complete(&command, None).await };
        self.output.send(cursor.heading.description(&formats))?;
        let (rows, _) = cursor.send(&mut self.output, &formats, usize::MAX).await?;
        self.output.send(CommandComplete::new(command.tag(rows)))
    }

    async fn ready(&mut self) -> Outcome {
        let status = match &self.transaction {
            Some(Transaction { has_failed: true, .. }) => TransactionStatus::Error,
            Some(_) => TransactionStatus::Transaction,
            None => {
                self.portals.retain(|_, portal| portal.is_held);
                TransactionStatus::Idle
            }
        };
        self.settings
            .news()
            .into_iter()
            .try_for_each(|(name, value)| self.output.send(ParameterStatus::new(name.to_owned(), value)))?;
        self.output.send(ReadyForQuery::new(status))?;
        self.flush().await.map(|()| self.output.shrink())
    }

    async fn flush(&mut self) -> Outcome {
        tokio::time::timeout(OPEN_RESULT_IDLE_MAX, self.output.flush())
            .await
            .map_err(|_| Failure::new(LOST, "the client has stopped reading"))?
    }

    /// Tells the client of a statement's failure, and returns whether there was none.
    fn report(&mut self, outcome: Outcome) -> Outcome<bool> {
        match outcome {
            Err(failure) if failure.code != LOST => {
                self.transaction.iter_mut().for_each(|transaction| transaction.has_failed = true);
                // A result that was cut off may have lost rows, and must not be taken up again.
                self.portals.retain(|_, portal| portal.cursor.as_ref().is_none_or(|cursor| !cursor.is_broken));
                self.output.send(failure.response("ERROR")).map(|()| false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    async fn converse(&mut self, input: &mut Input, cancel: &Notify) -> Outcome {
        self.ready().await?;
        // After an error, the extended protocol's messages are skipped up to the next Sync.
        let mut skips = false;
        loop {
            let is_holding = !self.portals.is_empty() || self.asked.pinned.is_some();
            let idle = |_| Failure::new("25P03", "the connection was idle for ten minutes with a result open");
            let message = if is_holding {
                tokio::time::timeout(OPEN_RESULT_IDLE_MAX, input.next()).await.map_err(idle)?
            } else {
                input.next().await
            };
            match message? {
                Frontend::Terminate(_) => return Ok(()),
                Frontend::Flush(_) => self.flush().await?,
                Frontend::Sync(_) => {
                    skips = false;
                    self.ready().await?;
                }
                _ if skips => {}
                Frontend::Query(query) => {
                    let statements = syntax::statements(&query.query);
                    for statement in statements.iter().map(String::as_str).chain(statements.is_empty().then_some("")) {
                        let outcome =
                            stoppable(self.settings.current.timeout(), cancel, input, self.simple(statement)).await;
                        if !self.report(outcome)? {
                            break;
                        }
                    }
                    self.ready().await?;
                }
                message if message.is_extended_query() => {
                    let outcome =
                        stoppable(self.settings.current.timeout(), cancel, input, self.extended(message)).await;
                    skips = !self.report(outcome)?;
                    if skips || self.output.buffer.len() > UNFLUSHED_BYTES_MAX {
                        self.flush().await?;
                    }
                }
                _ => return Err(Failure::new(PROTOCOL, "this message is out of place")),
            }
        }
    }

    pub async fn run(mut self, mut input: Input, cancel: &Notify) {
        if let Err(failure) = self.converse(&mut input, cancel).await {
            self.output.close(&failure).await;
        }
    }
}

/// Does `work`, unless the client cancels it or goes, or it takes too long.
async fn stoppable(
    timeout: Option<Duration>,
    cancel: &Notify,
    input: &mut Input,
    work: impl Future<Output = Outcome>,
) -> Outcome {
    let timed_out = async {
        match timeout {
            Some(time) => tokio::time::sleep(time).await,
            None => std::future::pending().await,
        }
    };
    let cancelled = cancel.notified();
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = cancelled => Err(Failure::new(CANCELLED, "canceling statement due to user request")),
        () = timed_out => Err(Failure::new(CANCELLED, "canceling statement due to statement timeout")),
        failure = input.lost() => Err(failure),
    }
}
