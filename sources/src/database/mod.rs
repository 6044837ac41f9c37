//! Databases that cannot share a snapshot between connections, and so are read on one, in one transaction:
//! MySQL and MariaDB, SQL Server, and whatever has an ADBC driver.

mod adbc;
mod address;
mod mysql;
mod sqlserver;
mod table;

use std::sync::Arc;

use arrow::array::ArrayRef;
use parking_lot::Mutex;
use tidemill_model::{Cancel, Column, ColumnType, Error, Result, TableDef};

pub(crate) use self::adbc::Adbc;
pub(crate) use self::mysql::Mysql;
pub(crate) use self::sqlserver::SqlServer;
use crate::{Known, Offered, Reader, Sink, View};

/// A connection that is in its transaction.
trait Link: Send {
    /// The rows of a statement, as text. NULL is empty.
    fn texts(&mut self, sql: &str, cancel: &Cancel) -> Result<Vec<Vec<String>>>;

    /// The columns of `SELECT * {rows}`.
    fn describe(&mut self, rows: &str, cancel: &Cancel) -> Result<Vec<Described>>;

    /// Returns, for each column, how many values had no equal in tidemill and were replaced.
    fn read(&mut self, sql: &str, columns: &[Column], cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>>;
}

/// A column as the database has it.
#[derive(Debug, Clone, PartialEq)]
struct Described {
    /// It is `comparable` if [`Flavor::exact`] orders and groups it as tidemill does.
    column: Column,
    /// The expression to select, with `{}` for the column.
    selected: &'static str,
}

impl Described {
    fn new(name: &str, kind: ColumnType, comparable: bool) -> Self {
        Self { column: Column { comparable, ..Column::new(name, kind) }, selected: "{}" }
    }
}

/// How one database writes SQL.
trait Flavor: Send + Sync {
    fn identifier(&self, name: &str) -> String;

    /// A value of `kind`, given as [`crate::sql_text::value_texts`] writes it.
    fn literal(&self, kind: &ColumnType, text: &str) -> String;

    /// A column or literal, so that it is compared and grouped as tidemill does.
    fn exact(&self, kind: &ColumnType, written: &str) -> String;

    /// The least date, where the database has values below it that are read as NULL.
    fn least_date(&self) -> Option<&'static str> {
        None
    }

    fn limited(&self, list: &str, rest: &str, limit: usize) -> String {
        format!("SELECT {list} {rest} LIMIT {limit}")
    }

    /// `argument` as the aggregate needs it to be exact in a result of `kind`.
    fn aggregate(&self, function: crate::Function, argument: &str, kind: &ColumnType) -> String;

    /// An integer operand, so that arithmetic on it does not overflow early.
    fn widened(&self, written: &str) -> String;

    /// Rows of a column's name, its place in an index, and `1` if that is the primary key; in the key's order.
    fn keys_query(&self, _table: &[String]) -> Option<String> {
        None
    }

    /// Queries to try for the names of the tables.
    fn tables_queries(&self) -> &'static [&'static str];

    /// Rows of a foreign key's name, table, column, and the table and column that it refers to; in the key's order.
    fn references_query(&self) -> Option<&'static str> {
        None
    }

    /// The hash of a row's columns as an unsigned 64-bit number, if the database can compute one for their kinds.
    fn row_hash(&self, _columns: &[(String, &ColumnType)]) -> Option<String> {
        None
    }

    /// This side of [`Self::row_hash`].
    fn hash_rows(&self, _columns: &[ArrayRef]) -> Vec<u64> {
        Vec::new()
    }
}

#[derive(Clone)]
struct Transaction {
    /// `Err` once a statement has failed, which may have left rows unread.
    link: Arc<Mutex<Result<Box<dyn Link>>>>,
    flavor: &'static dyn Flavor,
    clock: i64,
    cancel: Cancel,
    warnings: Vec<String>,
}

impl Transaction {
    fn new(link: impl Link + 'static, flavor: &'static dyn Flavor, clock: i64, cancel: &Cancel) -> Self {
        Self {
            link: Arc::new(Mutex::new(Ok(Box::new(link)))),
            flavor,
            clock,
            cancel: cancel.clone(),
            warnings: Vec::new(),
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut dyn Link) -> Result<T>) -> Result<T> {
        let mut link = self.link.lock();
        let outcome =
            tidemill_storage::parallel::caught(|| work(link.as_mut().map_err(|error| Error::clone(error))?.as_mut()));
        outcome.inspect_err(|error| *link = Err(error.echo()))
    }

    fn texts(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.with(|link| link.texts(sql, &self.cancel))
    }
}

impl View for Transaction {
    fn clock(&self) -> i64 {
        self.clock
    }

    fn readers(&self) -> usize {
        1
    }

    fn table(&self, definition: &TableDef, known: Known<'_>) -> Result<Box<dyn Reader>> {
        Ok(Box::new(table::Table::describe(self.clone(), definition, known)?))
    }

    fn offers(&self) -> Result<Vec<Offered>> {
        let tables = self.with(|link| {
            let mut answers = self.flavor.tables_queries().iter().map(|sql| link.texts(sql, &self.cancel));
            let first = answers.next().unwrap_or(Ok(Vec::new()));
            first.or_else(|error| answers.find(Result::is_ok).unwrap_or(Err(error)))
        })?;
        let references = self.flavor.references_query().map(|sql| self.texts(sql)).transpose()?;
        Ok(Offered::from_rows(&tables, &references.unwrap_or_default()))
    }
}
