//! Any database that has an ADBC driver. Nothing is known of its SQL beyond the standard, so only ranges of dates and
//! integers, and lists of keys, are sent to it.

use std::path::{Path, PathBuf};

use adbc_core::options::{AdbcVersion, OptionConnection, OptionDatabase};
use adbc_core::{Connection as _, Database as _, Driver as _, Optionable, Statement as _};
use adbc_driver_manager::{ManagedConnection, ManagedDriver};
use arrow::array::{AsArray, RecordBatchReader};
use arrow::datatypes::Field;
use chrono_tz::Tz;
use tidemill_model::{Cancel, Column, ColumnType, Error, ErrorKind, Result, SourceDef};
use tidemill_storage::values::batch_of;

use super::{Described, Flavor, Link, Transaction};
use crate::arrow_values::{convert, own_type};
use crate::sql_text::{identifier, quoted, value_texts};
use crate::text_values::Spelling;
use crate::{Connector, Function, Login, Sink, View};

pub(crate) struct Adbc {
    /// A shared library, or a name that the driver manager finds.
    driver: PathBuf,
    options: Vec<(String, String)>,
    /// Kept out of messages, which drivers write.
    hidden: Vec<String>,
    zone: Tz,
}

struct Connection {
    connection: ManagedConnection,
    zone: Tz,
}

fn classify(error: adbc_core::error::Error) -> Error {
    use adbc_core::error::Status;
    let passes = matches!(error.status, Status::IO | Status::Timeout);
    Error::new(
        if passes { ErrorKind::Unavailable } else { ErrorKind::Source },
        format!("the driver says: {}", error.message.trim()),
    )
}

impl Adbc {
    pub fn new(url: &str, definition: &SourceDef, login: Login, base: &Path, zone: Tz) -> Result<Self> {
        let driver = crate::expand(definition.driver.as_deref().unwrap_or_default())?;
        let driver = Some(base.join(&driver)).filter(|file| file.is_file()).unwrap_or(driver.into());
        let (mut options, mut uri) = (crate::expanded_options(definition)?, url.to_owned());
        // Not every driver takes a login apart from its URI, and those with such a URI all take it there.
        match url::Url::parse(url).ok().filter(|parsed| !parsed.username().is_empty()) {
            Some(mut parsed) => {
                login.user.iter().for_each(|user| _ = parsed.set_username(user));
                let encoded = |password| {
                    percent_encoding::utf8_percent_encode(password, percent_encoding::NON_ALPHANUMERIC).to_string()
                };
                login.password.iter().for_each(|password| _ = parsed.set_password(Some(&encoded(password))));
                uri = parsed.into();
            }
            None => options.extend(
                [("username", &login.user), ("password", &login.password)]
                    .into_iter()
                    .filter_map(|(name, value)| Some((name.to_owned(), value.clone()?))),
            ),
        }
        let hidden = [uri.clone()].into_iter().filter(|uri| *uri != definition.url).chain(login.password).collect();
        options.insert(0, ("uri".to_owned(), uri));
        Ok(Self { driver, options, hidden, zone })
    }

    fn connect(&self) -> adbc_core::error::Result<(ManagedConnection, bool)> {
        let load =
            |version| ManagedDriver::load_from_name(&self.driver, None, version, adbc_core::LOAD_FLAG_DEFAULT, None);
        let options =
            self.options.iter().map(|(name, value)| (OptionDatabase::from(name.as_str()), value.as_str().into()));
        let mut connection = load(AdbcVersion::V110)
            .or_else(|_| load(AdbcVersion::V100))?
            .new_database_with_opts(options)?
            .new_connection()?;
        let has_transaction = connection.set_option(OptionConnection::AutoCommit, "false".into()).is_ok();
        Ok((connection, has_transaction))
    }
}

impl Connector for Adbc {
    fn snapshot(&self, _readers: usize, cancel: &Cancel) -> Result<Box<dyn View>> {
        let (mut connection, has_transaction) = self.connect().map_err(|mut error| {
            self.hidden.iter().for_each(|secret| error.message = error.message.replace(secret, "…"));
            classify(error)
        })?;
        // ADBC's own option for the level is one that few drivers take. A database without this statement, such as
        // SQLite or DuckDB, has no weaker level.
        let repeatable = |connection: &mut ManagedConnection| {
            let mut statement = connection.new_statement()?;
            statement
                .set_sql_query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                .and_then(|()| statement.execute_update())
        };
        if has_transaction && repeatable(&mut connection).is_err() {
            drop(connection.rollback());
        }
        let mut transaction =
            Transaction::new(Connection { connection, zone: self.zone }, &Sql, crate::machine_clock(), cancel);
        transaction.warnings.extend(
            (!has_transaction)
                .then(|| "the driver has no transactions, so tables that change meanwhile may not agree".to_owned()),
        );
        Ok(Box::new(transaction))
    }
}

/// PostgreSQL's driver gives its `numeric` as text, and says so.
fn is_numeric_text(field: &Field) -> bool {
    field.metadata().get("ADBC:postgresql:typname").is_some_and(|name| name == "numeric")
}

impl Connection {
    fn execute<T>(&mut self, sql: &str, take: impl FnOnce(&mut dyn RecordBatchReader) -> Result<T>) -> Result<T> {
        let mut statement = self.connection.new_statement().map_err(classify)?;
        take(&mut statement.set_sql_query(sql).and_then(|()| statement.execute()).map_err(classify)?)
    }
}

fn unread(error: arrow::error::ArrowError) -> Error {
    Error::at_source(format!("the driver says: {error}"))
}

impl Link for Connection {
    fn texts(&mut self, sql: &str, _cancel: &Cancel) -> Result<Vec<Vec<String>>> {
        self.execute(sql, |batches| {
            let mut rows = Vec::new();
            for batch in batches {
                let columns: Vec<_> = batch.map_err(unread)?.columns().iter().map(value_texts).collect();
                rows.extend(
                    (0..columns.first().map_or(0, Vec::len))
                        .map(|row| columns.iter().map(|texts| texts[row].clone().unwrap_or_default()).collect()),
                );
            }
            Ok(rows)
        })
    }

    /// Some drivers know a column's type only from its first rows, so the query is begun.
    fn describe(&mut self, rows: &str, _cancel: &Cancel) -> Result<Vec<Described>> {
        let column = |field: &arrow::datatypes::FieldRef| {
            let mut own = Described::new(field.name(), own_type(field), false);
            own.column.learned = is_numeric_text(field);
            own
        };
        // A read that is left unfinished can abort the transaction.
        self.execute(&format!("SELECT * FROM (SELECT * {rows}) AS sample LIMIT 1000"), |batches| {
            let described = batches.schema().fields().iter().map(column).collect();
            for batch in batches {
                batch.map_err(unread)?;
            }
            Ok(described)
        })
    }

    fn read(&mut self, sql: &str, columns: &[Column], cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let (spelling, mut replaced) =
            (Spelling { decimal_mark: b'.', date_order: None, zone: self.zone }, vec![0; columns.len()]);
        self.execute(sql, |batches| {
            for batch in batches {
                let batch = cancel.check().and(batch.map_err(unread))?;
                for start in (0..batch.num_rows()).step_by(crate::BATCH_ROWS) {
                    let part = batch.slice(start, crate::BATCH_ROWS.min(batch.num_rows() - start));
                    let arrays =
                        part.columns().iter().zip(columns).zip(&mut replaced).map(|((array, column), replaced)| {
                            let Some(texts) = array.as_string_opt::<i32>().filter(|_| column.learned) else {
                                return convert(array, column, &spelling);
                            };
                            let finite = texts
                                .iter()
                                .map(|text| text.filter(|text| text.ends_with(|c: char| c.is_ascii_digit())));
                            let finite: arrow::array::ArrayRef =
                                std::sync::Arc::new(finite.collect::<arrow::array::StringViewArray>());
                            *replaced += (finite.null_count() - array.null_count()) as u64;
                            convert(&finite, column, &spelling)
                        });
                    sink(batch_of(arrays.collect::<Result<_>>()?, part.num_rows())?)?;
                }
            }
            Ok(())
        })?;
        Ok(replaced)
    }
}

struct Sql;

impl Flavor for Sql {
    /// A plain name is left bare, since databases quote in different ways.
    fn identifier(&self, name: &str) -> String {
        let is_plain = name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
        let is_keyword = sqlparser::keywords::ALL_KEYWORDS.binary_search(&name.to_uppercase().as_str()).is_ok();
        if is_plain && !is_keyword { name.to_owned() } else { identifier(name) }
    }

    fn literal(&self, kind: &ColumnType, text: &str) -> String {
        match kind {
            ColumnType::Text => quoted(text),
            ColumnType::Date => format!("DATE '{}'", text.trim_start_matches('+')),
            ColumnType::Timestamp => format!("TIMESTAMP '{}'", text.trim_start_matches('+')),
            ColumnType::TimestampTz => format!("TIMESTAMP WITH TIME ZONE '{}'", text.trim_start_matches('+')),
            _ => text.to_owned(),
        }
    }

    fn exact(&self, _kind: &ColumnType, written: &str) -> String {
        written.to_owned()
    }

    fn aggregate(&self, function: Function, argument: &str, _kind: &ColumnType) -> String {
        format!("{}({argument})", function.name())
    }

    fn widened(&self, written: &str) -> String {
        format!("CAST({written} AS BIGINT)")
    }

    fn tables_queries(&self) -> &'static [&'static str] {
        &[
            "SELECT table_schema || '.' || table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE' \
             AND lower(table_schema) NOT IN ('information_schema', 'pg_catalog') ORDER BY 1",
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY 1",
        ]
    }
}
