//! SQLite. A column's declared type is only a wish, so every value is checked, and dates are compared
//! through the same code that reads them: `2025-03-01` and `2025-03-01 00:00:00` are one moment.

mod values;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::ArrayRef;
use chrono_tz::Tz;
use parking_lot::Mutex;
use rusqlite::functions::FunctionFlags;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use tidemill_model::range_query::RangeQuery;
use tidemill_model::{
    Cancel, Column, ColumnType, Error, ErrorKind, Result, SourceDef, TableDef, find_column, suggestion,
};

use self::values::{declared_type, integer, moment, push, shown};
use crate::builder::BatchBuilder;
use crate::predicate::{scan_and_filter, value_of};
use crate::relation::overrides;
use crate::sql_text::{Dialect, Origin, identifier, quoted, value_texts};
use crate::text_values::{self, Spelling};
use crate::{Comparison, Connector, Known, Offered, Predicate, Read, Reader, Sink, Slice, View};

/// Each has a function that reads a value as tidemill does.
const COMPARED_KINDS: [ColumnType; 4] =
    [ColumnType::Date, ColumnType::Timestamp, ColumnType::TimestampTz, ColumnType::BigInt];

pub(crate) struct Sqlite {
    path: PathBuf,
    timeout: Duration,
    spelling: Spelling,
}

/// Read transactions that all began with no commit between them.
#[derive(Clone)]
struct Transaction {
    connections: Arc<[Mutex<Connection>]>,
    spelling: Spelling,
    clock: i64,
}

fn failed(error: rusqlite::Error) -> Error {
    let is_busy = matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked));
    Error::new(if is_busy { ErrorKind::Unavailable } else { ErrorKind::Source }, format!("SQLite says: {error}"))
}

impl Sqlite {
    pub fn new(path: PathBuf, definition: &SourceDef, zone: Tz) -> Self {
        // The wait for a lock cannot be interrupted, so it is short, and retried.
        let timeout = definition.timeout().min(Duration::from_secs(5));
        Self { path, timeout, spelling: Spelling { decimal_mark: b'.', date_order: None, zone } }
    }

    fn open(&self) -> rusqlite::Result<Connection> {
        let connection = Connection::open_with_flags(
            &self.path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        connection.busy_timeout(self.timeout)?;
        for kind in COMPARED_KINDS {
            let (spelling, name) = (self.spelling, format!("tidemill_{kind}"));
            connection.create_scalar_function(name.as_str(), 2, FunctionFlags::SQLITE_DETERMINISTIC, move |call| {
                let read = if kind.is_moment() {
                    moment(call.get_raw(0), &kind, &spelling)
                } else {
                    integer(call.get_raw(0), &spelling)
                };
                read.map_err(|misfit| {
                    let column = Column::new(call.get::<String>(1).unwrap_or_default(), kind.clone());
                    rusqlite::Error::UserFunctionError(misfit.error(&column, shown(call.get_raw(0))).into())
                })
            })?;
        }
        Ok(connection)
    }

    fn begin(&self, readers: usize) -> rusqlite::Result<Vec<Connection>> {
        // The snapshot begins with the first read. A connection's `data_version` moves when another one commits.
        let commits = |connection: &Connection| {
            connection.query_row("SELECT (SELECT count(*) FROM sqlite_schema), * FROM pragma_data_version", [], |row| {
                row.get::<_, i64>(1)
            })
        };
        let begin = |connection: &Connection| connection.execute_batch("BEGIN").and_then(|()| commits(connection));
        let first = self.open()?;
        let before = commits(&first)?;
        let more = (1..readers).map(|_| self.open().and_then(|other| begin(&other).map(|_| other)));
        let mut more: Vec<Connection> = more.map_while(Result::ok).collect();
        // A writer that waits for the others keeps new readers out, and one of those will then do alone.
        first.busy_timeout(if more.is_empty() { self.timeout } else { Duration::ZERO })?;
        match begin(&first) {
            Ok(after) if after == before || more.is_empty() => more.push(first),
            Err(error) if more.is_empty() => return Err(error),
            _ => more.truncate(1),
        }
        Ok(more)
    }
}

impl Connector for Sqlite {
    fn snapshot(&self, readers: usize, _cancel: &Cancel) -> Result<Box<dyn View>> {
        crate::check_present(&self.path)?;
        let connections = self.begin(readers).map_err(|error| failed(error).within(self.path.display()))?;
        Ok(Box::new(Transaction {
            connections: connections.into_iter().map(Mutex::new).collect(),
            spelling: self.spelling,
            clock: crate::machine_clock(),
        }))
    }
}

impl Transaction {
    fn connection(&self) -> parking_lot::MutexGuard<'_, Connection> {
        self.connections.iter().find_map(Mutex::try_lock).unwrap_or_else(|| self.connections[0].lock())
    }

    fn each_row(&self, sql: &str, mut visit: impl FnMut(&rusqlite::Row<'_>) -> Result<()>) -> Result<()> {
        let connection = self.connection();
        let mut statement = connection.prepare(sql).map_err(failed)?;
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next().map_err(failed)? {
            visit(row)?;
        }
        Ok(())
    }

    fn texts(&self, sql: &str) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        self.each_row(sql, |row| row.get(0).map(|text| texts.push(text)).map_err(failed))?;
        Ok(texts)
    }
}

impl View for Transaction {
    fn clock(&self) -> i64 {
        self.clock
    }

    fn readers(&self) -> usize {
        self.connections.len()
    }

    fn offers(&self) -> Result<Vec<Offered>> {
        let rows = |sql: &str| {
            let mut rows = Vec::new();
            let texts = |row: &rusqlite::Row<'_>| {
                (0..).map_while(|at| row.get::<_, Option<String>>(at).ok()).map(Option::unwrap_or_default).collect()
            };
            self.each_row(sql, |row| {
                rows.push(texts(row));
                Ok(())
            })
            .map(|()| rows)
        };
        let own = "FROM sqlite_schema s WHERE type = 'table' AND name NOT LIKE 'sqlite%'";
        let keys = own.replace("WHERE", ", pragma_foreign_key_list(s.name) k WHERE");
        let references =
            rows(&format!("SELECT id || '', name, \"from\", \"table\", \"to\" {keys} ORDER BY 2, 1, seq"))?;
        Ok(Offered::from_rows(&rows(&format!("SELECT name {own} ORDER BY 1"))?, &references))
    }

    fn table(&self, definition: &TableDef, known: Known<'_>) -> Result<Box<dyn Reader>> {
        let (mut name, mut primary_key) = ("", Vec::new());
        if let Some(from) = &definition.from {
            name = from.strip_prefix("main.").unwrap_or(from).trim_matches('"');
            let tables = self.texts("SELECT name FROM sqlite_schema WHERE type IN ('table', 'view')")?;
            if !tables.iter().any(|table| table.eq_ignore_ascii_case(name)) {
                return Err(Error::model(format!(
                    "the source has no table `{from}`: {}",
                    suggestion(name, tables.iter().map(String::as_str))
                )));
            }
            primary_key =
                self.texts(&format!("SELECT name FROM pragma_table_info({}) WHERE pk ORDER BY pk", quoted(name)))?;
        }
        let mut origin = Origin::new(definition, identifier(name))?;
        let declared: Vec<(String, Option<ColumnType>)> = {
            let connection = self.connection();
            let statement = connection.prepare(&format!("SELECT * {}", origin.everything())).map_err(failed)?;
            statement
                .columns()
                .map(|column| (column.name().to_owned(), column.decl_type().and_then(declared_type)))
                .collect()
        };
        let is_integer = declared.iter().map(|(_, kind)| *kind == Some(ColumnType::BigInt)).collect();
        let mut columns: Vec<Column> = declared.iter().map(|(name, _)| Column::new(name, ColumnType::Text)).collect();
        let policy = definition.incremental.as_ref();
        origin.range_column = policy.and_then(|policy| find_column(&columns, &policy.column).ok());
        let stamp = definition.watermark.as_ref().or(policy.and_then(|policy| policy.detect_changes.as_ref()));
        let ordered = [origin.range_column, stamp.and_then(|stamp| find_column(&columns, stamp).ok())];
        for (at, (given, (_, declared))) in overrides(definition, &columns)?.into_iter().zip(declared).enumerate() {
            // Dates are often declared as text, and the model's policy shows which are meant.
            let holds_moments =
                ordered.contains(&Some(at)) && declared.as_ref().is_none_or(|kind| *kind == ColumnType::Text);
            let column = &mut columns[at];
            match given.or(declared.filter(|_| !holds_moments)) {
                Some(kind) => column.kind = kind,
                None => {
                    let stored = known.learned(&column.name);
                    column.learned = true;
                    column.kind = match stored {
                        Some(stored) if !known.relearn => stored.clone(),
                        _ => self.learn(&column.name, &origin, holds_moments, stored)?,
                    };
                }
            }
        }
        let names = columns.iter().map(|column| identifier(&column.name)).collect();
        let table = definition.from.as_ref().map(|_| identifier(name));
        Ok(Box::new(Table { transaction: self.clone(), table, origin, columns, names, primary_key, is_integer }))
    }
}

impl Transaction {
    /// The type that holds all of a column's values.
    fn learn(
        &self,
        name: &str,
        origin: &Origin,
        holds_moments: bool,
        stored: Option<&ColumnType>,
    ) -> Result<ColumnType> {
        let mut kind = stored.cloned();
        self.each_row(&format!("SELECT {} {}", identifier(name), origin.everything()), |row| {
            let own = match row.get_ref(0).map_err(failed)? {
                ValueRef::Null => return Ok(()),
                ValueRef::Integer(_) => ColumnType::BigInt,
                ValueRef::Real(_) => ColumnType::Double,
                ValueRef::Blob(_) => ColumnType::Binary,
                value @ ValueRef::Text(text) if holds_moments => {
                    let text = String::from_utf8_lossy(text);
                    match text_values::moment(text.trim(), tidemill_model::DateOrder::Dmy) {
                        Some(moment) if moment.has_offset => ColumnType::TimestampTz,
                        Some(moment) if moment.has_time => ColumnType::Timestamp,
                        _ => match moment(value, &ColumnType::Date, &self.spelling) {
                            Ok(None) => return Ok(()),
                            Ok(Some(_)) => ColumnType::Date,
                            Err(misfit) => return Err(misfit.error(&Column::new(name, ColumnType::Date), shown(value))),
                        },
                    }
                }
                ValueRef::Text(_) => ColumnType::Text,
            };
            kind = Some(kind.as_ref().map_or(own.clone(), |kind| kind.widen(&own)));
            Ok(())
        })?;
        Ok(kind.unwrap_or(if holds_moments { ColumnType::Timestamp } else { ColumnType::Text }))
    }
}

struct Table {
    transaction: Transaction,
    /// Quoted. `None` for a query.
    table: Option<String>,
    origin: Origin,
    columns: Vec<Column>,
    names: Vec<String>,
    primary_key: Vec<String>,
    /// For each column, whether SQLite turns whole numbers into integers. It then compares them itself, by index.
    is_integer: Vec<bool>,
}

impl Table {
    /// Whether SQLite can test `predicate` as tidemill would.
    fn takes(&self, predicate: &Predicate) -> bool {
        match predicate {
            Predicate::And(parts) | Predicate::Or(parts) => parts.iter().all(|part| self.takes(part)),
            // Blank text in an integer column fails a comparison, where NULL would leave it unknown.
            Predicate::Not(inner) => matches!(**inner, Predicate::IsNull(_)) && self.takes(inner),
            Predicate::IsNull(column) | Predicate::Compare(column, ..) => {
                self.columns[*column].kind.is_integer() || self.columns[*column].kind.is_moment()
            }
            Predicate::In(..) => false,
        }
    }

    fn select(&self, columns: &[usize], read: &Read) -> String {
        let list: Vec<&str> = columns.iter().map(|column| self.names[*column].as_str()).collect();
        let list = if list.is_empty() { "1".to_owned() } else { list.join(", ") };
        let limit =
            read.limit.filter(|_| self.takes(&read.filter)).map_or(String::new(), |limit| format!(" LIMIT {limit}"));
        format!(
            "SELECT {list} {}{limit}",
            self.origin.rows(
                self,
                &self.names,
                &read.filter.keeping(|part| self.takes(part)),
                read.slice.as_ref().map(|Slice(ids)| format!("_rowid_ >= {} AND _rowid_ < {}", ids.start, ids.end))
            )
        )
    }

    fn is_plain(&self, column: usize) -> bool {
        self.is_integer[column] && !self.columns[column].kind.is_moment()
    }

    fn comparable(&self, column: usize, written: &str) -> String {
        match &self.columns[column] {
            Column { name, kind, .. } if kind.is_moment() => format!("tidemill_{kind}({written}, {})", quoted(name)),
            _ if self.is_integer[column] => written.to_owned(),
            Column { name, .. } => format!("tidemill_bigint({written}, {})", quoted(name)),
        }
    }

    fn literal(&self, column: usize, value: &ArrayRef) -> String {
        let text = value_texts(value).into_iter().flatten().collect::<String>();
        if self.columns[column].kind.is_moment() { quoted(&text) } else { text }
    }
}

impl Dialect for Table {
    fn is_null(&self, column: usize, written: &str) -> String {
        let is_null = format!("{} IS NULL", self.comparable(column, written));
        // Text sorts above every number. Read with the NULLs, it is blank or else reported.
        if self.is_plain(column) { format!("({is_null} OR {written} >= '')") } else { is_null }
    }

    fn compare(&self, column: usize, written: &str, how: Comparison, value: &ArrayRef) -> String {
        let test = format!(
            "{} {} {}",
            self.comparable(column, written),
            how.symbol(),
            self.comparable(column, &self.literal(column, value))
        );
        if self.is_plain(column) { format!("({test} AND {written} < '')") } else { test }
    }

    fn is_in(&self, _columns: &[usize], _written: &[String], _values: &[ArrayRef]) -> String {
        "true".to_owned()
    }
}

impl Reader for Table {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn primary_key(&self) -> &[String] {
        &self.primary_key
    }

    fn explain(&self, read: &Read) -> String {
        self.select(&read.columns, read)
    }

    fn read(&self, read: &Read, _cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        scan_and_filter(read, &read.filter.keeping(|part| !self.takes(part)), sink, |columns, sink| {
            let described: Vec<&Column> = columns.iter().map(|column| &self.columns[*column]).collect();
            let mut batch = BatchBuilder::new(described.iter().map(|column| &column.kind));
            self.transaction.each_row(&self.select(columns, read), |row| {
                let mut bytes = 0;
                for (at, (builder, column)) in batch.columns.iter_mut().zip(&described).enumerate() {
                    let value = row.get_ref(at).map_err(failed)?;
                    bytes += if let ValueRef::Text(long) | ValueRef::Blob(long) = value { long.len() } else { 8 };
                    push(value, builder, column.learned, &self.transaction.spelling)
                        .map_err(|misfit| misfit.error(column, shown(value)))?;
                }
                if batch.end_row(bytes) { batch.flush(sink) } else { Ok(()) }
            })?;
            batch.flush(sink)
        })
    }

    /// A condition on an integer may have an index, which is better than any cut.
    fn slices(&self, filter: &Predicate, wanted: usize) -> Result<Vec<Slice>> {
        const SLICED_ROWS_MIN: u64 = 50_000;
        let is_scanned =
            filter.columns().iter().all(|at| !self.is_plain(*at)) && find_column(&self.columns, "_rowid_").is_err();
        let ids = self.table.as_ref().filter(|_| is_scanned).and_then(|table| {
            let sql = format!("SELECT (SELECT min(_rowid_) FROM {table}), (SELECT max(_rowid_) FROM {table})");
            let (first, last): (i64, i64) =
                self.transaction.connection().query_row(&sql, [], |row| Ok((row.get(0)?, row.get(1)?))).ok()?;
            Some(u64::try_from(first).ok()?..u64::try_from(last.checked_add(1)?).ok()?)
                .filter(|ids| ids.end - ids.start >= SLICED_ROWS_MIN)
        });
        let cut = |ids: std::ops::Range<u64>| {
            let step = (ids.end - ids.start).div_ceil(wanted as u64);
            ids.clone().step_by(step as usize).map(move |start| Slice(start..ids.end.min(start + step)))
        };
        Ok(ids.into_iter().flat_map(cut).collect())
    }

    fn poll(&self, sql: &str, column: usize, bounds: [i64; 2]) -> Result<String> {
        // A bare date sorts at or before every way of writing that day's times.
        let bound =
            |bound| self.literal(column, &value_of(&self.columns[column].kind, bound)).replace(" 00:00:00'", "'");
        let mut answer = String::new();
        self.transaction.each_row(
            &RangeQuery::bind(sql, &bound(bounds[0]), &bound(bounds[1])).map_err(Error::model)?,
            |row| {
                answer.extend((0..).map_while(|at| row.get_ref(at).ok()).map(|value| format!("{value:?}")));
                Ok(())
            },
        )?;
        Ok(answer)
    }
}
