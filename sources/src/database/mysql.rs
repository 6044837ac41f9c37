//! MySQL 5.7 and later, and MariaDB. The session is in UTC, so a `TIMESTAMP` arrives as its instant.

use std::path::Path;
use std::time::Duration;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::IntervalMonthDayNano;
use chrono::NaiveDate;
use chrono_tz::Tz;
use mysql_async::consts::{ColumnFlags, ColumnType as Wire};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, SslOpts, Value};
use tidemill_model::zone::{MICROS_PER_DAY, MICROS_PER_SECOND, epoch_day};
use tidemill_model::{Cancel, Column, ColumnType, Error, ErrorKind, Result, SourceDef};
use tidemill_storage::values::to_ints;

use super::address::Address;
use super::{Described, Flavor, Link, Transaction};
use crate::builder::{BatchBuilder, ColumnBuilder, Misfit, Pushed};
use crate::driver::{Driver, patiently};
use crate::sql_text::value_texts;
use crate::text_values::Spelling;
use crate::{Connector, Function, Login, Sink, View};

const BINARY_CHARACTER_SET: u16 = 63;
const SSL_MODES: [&str; 5] = ["disabled", "preferred", "required", "verify_ca", "verify_identity"];

pub(crate) struct Mysql {
    options: OptsBuilder,
    /// The ways to connect, in the order that they are tried.
    attempts: Vec<Option<SslOpts>>,
    address: String,
    timeout: Duration,
    zone: Tz,
}

struct Connection {
    conn: Conn,
    driver: Driver,
    timeout: Duration,
    zone: Tz,
}

fn classify(error: mysql_async::Error) -> Error {
    // Too many connections, shutdowns, locks, deadlocks, a changed table and killed connections.
    const PASSING: [u16; 7] = [1040, 1053, 1205, 1213, 1317, 1412, 1927];
    let (passes, message) = match error {
        mysql_async::Error::Server(reported) => {
            (PASSING.contains(&reported.code), format!("MySQL says: {}", reported.message))
        }
        mysql_async::Error::Io(mysql_async::IoError::Io(cause)) => {
            (cause.kind() != std::io::ErrorKind::InvalidData, cause.to_string())
        }
        mysql_async::Error::Driver(cause) => {
            (matches!(cause, mysql_async::DriverError::ConnectionClosed), cause.to_string())
        }
        other => (false, other.to_string()),
    };
    Error::new(if passes { ErrorKind::Unavailable } else { ErrorKind::Source }, message)
}

impl Mysql {
    pub fn new(url: &str, definition: &SourceDef, login: Login, base: &Path, zone: Tz) -> Result<Self> {
        let address = Address::parse(url, login, &["ssl-mode", "ssl-ca", "socket"])?;
        let root = address.parameters.get("ssl-ca").map(|file| base.join(file));
        let mode = SSL_MODES[address.choice("ssl-mode", &SSL_MODES)?.unwrap_or(if root.is_some() { 4 } else { 1 })];
        let tls = SslOpts::default()
            .with_danger_accept_invalid_certs(!mode.starts_with("verify"))
            .with_danger_skip_domain_validation(mode != "verify_identity")
            .with_disable_built_in_roots(root.is_some())
            .with_root_certs(root.into_iter().map(Into::into).collect());
        let (socket, port) = (address.parameters.get("socket"), address.port.unwrap_or(3306));
        let attempts = match mode {
            _ if mode == "disabled" || socket.is_some() => vec![None],
            "preferred" => vec![Some(tls), None],
            _ => vec![Some(tls)],
        };
        let options = OptsBuilder::default()
            .ip_or_hostname(&address.host)
            .tcp_port(port)
            .socket(socket)
            .prefer_socket(false)
            .stmt_cache_size(16);
        let options =
            options.user(Some(&address.user)).pass(address.password.as_ref()).db_name(address.database.as_ref());
        Ok(Self { options, attempts, address: format!("{}:{port}", address.host), timeout: definition.timeout(), zone })
    }

    async fn connect(&self) -> mysql_async::Result<Conn> {
        let mut attempts = self.attempts.iter().peekable();
        loop {
            match Conn::new(self.options.clone().ssl_opts(attempts.next().cloned().flatten())).await {
                Err(mysql_async::Error::Driver(mysql_async::DriverError::NoClientSslFlagFromServer))
                    if attempts.peek().is_some() => {}
                outcome => return outcome,
            }
        }
    }
}

impl Connector for Mysql {
    fn snapshot(&self, _readers: usize, cancel: &Cancel) -> Result<Box<dyn View>> {
        crate::choose_tls_provider();
        let driver = Driver::new(|| ())?;
        let conn = driver.run(patiently(self.connect(), self.timeout, cancel)).and_then(|conn| conn.map_err(classify));
        let conn = conn.map_err(|error| error.within(format_args!("cannot connect to {}", self.address)))?;
        let mut link = Connection { conn, driver, timeout: self.timeout, zone: self.zone };
        // The server gives up on a client that is busy encoding for longer than `net_write_timeout`.
        link.texts(
            "SET NAMES utf8mb4, time_zone = '+00:00', net_write_timeout = 3600, max_sort_length = 65536",
            cancel,
        )?;
        link.texts("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ", cancel)?;
        link.texts("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY", cancel)?;
        let clock =
            link.texts("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", cancel)?.concat().concat();
        Ok(Box::new(Transaction::new(link, &Sql, clock.parse().map_err(Error::at_source)?, cancel)))
    }
}

fn described(column: &mysql_async::Column) -> Described {
    let (is_unsigned, is_binary) =
        (column.flags().contains(ColumnFlags::UNSIGNED_FLAG), column.character_set() == BINARY_CHARACTER_SET);
    let unsigned_or = |wider: ColumnType, own: ColumnType| if is_unsigned { wider } else { own };
    let kind = match column.column_type() {
        // `tinyint(1)` is often meant as a boolean, and can hold 5.
        Wire::MYSQL_TYPE_TINY => ColumnType::SmallInt,
        // Beside a year, the server would take 25 for 2025.
        Wire::MYSQL_TYPE_YEAR => {
            return Described {
                selected: "({} + 0)",
                ..Described::new(&column.name_str(), ColumnType::SmallInt, true)
            };
        }
        Wire::MYSQL_TYPE_SHORT => unsigned_or(ColumnType::Integer, ColumnType::SmallInt),
        Wire::MYSQL_TYPE_INT24 => ColumnType::Integer,
        Wire::MYSQL_TYPE_LONG => unsigned_or(ColumnType::BigInt, ColumnType::Integer),
        Wire::MYSQL_TYPE_LONGLONG => unsigned_or(ColumnType::Decimal { precision: 20, scale: 0 }, ColumnType::BigInt),
        Wire::MYSQL_TYPE_FLOAT => return Described::new(&column.name_str(), ColumnType::Real, false),
        Wire::MYSQL_TYPE_DOUBLE => ColumnType::Double,
        Wire::MYSQL_TYPE_DECIMAL | Wire::MYSQL_TYPE_NEWDECIMAL => {
            let (scale, marks) =
                (column.decimals().min(38), u32::from(column.decimals() > 0) + u32::from(!is_unsigned));
            ColumnType::Decimal {
                precision: column.column_length().saturating_sub(marks).clamp(scale.max(1).into(), 76) as u8,
                scale,
            }
        }
        Wire::MYSQL_TYPE_DATE | Wire::MYSQL_TYPE_NEWDATE => ColumnType::Date,
        Wire::MYSQL_TYPE_DATETIME | Wire::MYSQL_TYPE_DATETIME2 => ColumnType::Timestamp,
        Wire::MYSQL_TYPE_TIMESTAMP | Wire::MYSQL_TYPE_TIMESTAMP2 => ColumnType::TimestampTz,
        Wire::MYSQL_TYPE_TIME | Wire::MYSQL_TYPE_TIME2 => ColumnType::Time,
        Wire::MYSQL_TYPE_BIT => {
            let kind = if column.column_length() < 64 {
                ColumnType::BigInt
            } else {
                ColumnType::Decimal { precision: 20, scale: 0 }
            };
            return Described { selected: "({} + 0)", ..Described::new(&column.name_str(), kind, true) };
        }
        Wire::MYSQL_TYPE_JSON | Wire::MYSQL_TYPE_NULL => ColumnType::Text,
        _ if is_binary => return Described::new(&column.name_str(), ColumnType::Binary, false),
        _ => ColumnType::Text,
    };
    Described::new(&column.name_str(), kind, true)
}

fn shown(value: &Value) -> String {
    match value {
        Value::NULL => String::new(),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        other => other.as_sql(true).trim_matches('\'').to_owned(),
    }
}

fn clock(hours: i64, minutes: u8, seconds: u8, micros: u32) -> i64 {
    ((hours * 60 + i64::from(minutes)) * 60 + i64::from(seconds)) * MICROS_PER_SECOND + i64::from(micros)
}

/// `is_native` says that the column's type is the one that the server sends.
fn push(value: &Value, column: &mut ColumnBuilder, is_native: bool, spelling: &Spelling, replaced: &mut u64) -> Pushed {
    match (value, &column.kind) {
        (Value::NULL, _) => column.push_null(),
        (Value::Date(0, 0, 0, ..), kind) if kind.is_moment() => {
            *replaced += 1;
            column.push_null();
        }
        (Value::Int(number), kind) if is_native && kind.is_integer() => column.push_int(*number)?,
        (Value::Double(number), ColumnType::Double) => column.push_float(*number)?,
        (Value::Float(number), ColumnType::Real) => column.push_float((*number).into())?,
        (Value::Bytes(bytes), ColumnType::Text | ColumnType::Binary) => column.push_bytes(bytes)?,
        (&Value::Date(year, month, day, hours, minutes, seconds, micros), kind) if is_native && kind.is_moment() => {
            let days = epoch_day(
                NaiveDate::from_ymd_opt(year.into(), month.into(), day.into()).ok_or(Misfit::Other("is not a date"))?,
            );
            column.push_int(if *kind == ColumnType::Date {
                days
            } else {
                days * MICROS_PER_DAY + clock(hours.into(), minutes, seconds, micros)
            })?;
        }
        (&Value::Time(is_negative, days, hours, minutes, seconds, micros), ColumnType::Interval) => {
            let nanos = clock(i64::from(days) * 24 + i64::from(hours), minutes, seconds, micros) * 1000;
            column.push_interval(IntervalMonthDayNano::new(0, 0, if is_negative { -nanos } else { nanos }))?;
        }
        (Value::Bytes(bytes), _) => {
            spelling.push(simdutf8::basic::from_utf8(bytes).map_err(|_| Misfit::Other("is not UTF-8"))?, column)?
        }
        (other, _) => spelling.push(&shown(other), column)?,
    }
    Ok(())
}

impl Link for Connection {
    fn texts(&mut self, sql: &str, cancel: &Cancel) -> Result<Vec<Vec<String>>> {
        let rows: Vec<mysql_async::Row> =
            self.driver.run(patiently(self.conn.query(sql), self.timeout, cancel))?.map_err(classify)?;
        Ok(rows.into_iter().map(|row| row.unwrap().iter().map(shown).collect()).collect())
    }

    fn describe(&mut self, rows: &str, cancel: &Cancel) -> Result<Vec<Described>> {
        let statement = self
            .driver
            .run(patiently(self.conn.prep(format!("SELECT * {rows}")), self.timeout, cancel))?
            .map_err(classify)?;
        Ok(statement.columns().iter().map(described).collect())
    }

    fn read(&mut self, sql: &str, columns: &[Column], cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let mut rows =
            self.driver.run(patiently(self.conn.exec_iter(sql, ()), self.timeout, cancel))?.map_err(classify)?;
        let is_native: Vec<bool> = rows
            .columns_ref()
            .iter()
            .zip(columns)
            .map(|(sent, column)| described(sent).column.kind == column.kind)
            .collect();
        let (mut batch, mut replaced) =
            (BatchBuilder::new(columns.iter().map(|column| &column.kind)), vec![0; columns.len()]);
        let spelling = Spelling { decimal_mark: b'.', date_order: None, zone: self.zone };
        loop {
            let has_more = self.driver.run(async {
                while let Some(row) = patiently(rows.next(), self.timeout, cancel).await?.map_err(classify)? {
                    let mut bytes = 0;
                    for (at, builder) in batch.columns.iter_mut().enumerate() {
                        let value = row.as_ref(at).unwrap_or(&Value::NULL);
                        bytes += if let Value::Bytes(long) = value { long.len() } else { 8 };
                        let pushed = push(value, builder, is_native[at], &spelling, &mut replaced[at]);
                        pushed.map_err(|misfit| misfit.error(&columns[at], format_args!("`{:.80}`", shown(value))))?;
                    }
                    if batch.end_row(bytes) {
                        return Ok(true);
                    }
                }
                Ok::<_, Error>(false)
            })?;
            batch.flush(sink)?;
            if !has_more {
                return Ok(replaced);
            }
        }
    }
}

struct Sql;

/// Right whatever the session's `sql_mode` makes of a backslash.
fn text_literal(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii() && !c.is_ascii_control() && c != '\\') {
        return crate::sql_text::quoted(text);
    }
    format!("_utf8mb4 X'{}'", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

impl Flavor for Sql {
    fn identifier(&self, name: &str) -> String {
        format!("`{}`", name.replace('`', "``"))
    }

    fn literal(&self, kind: &ColumnType, text: &str) -> String {
        match kind {
            ColumnType::Text => text_literal(text),
            ColumnType::Time => format!("TIME '{text}'"),
            // The day after the calendar's last is a bound that the server cannot read.
            _ if kind.is_moment() && text.starts_with('+') => "TIMESTAMP '9999-12-31 23:59:59.999999'".to_owned(),
            ColumnType::Date => format!("DATE '{text}'"),
            _ if kind.is_moment() => format!("TIMESTAMP '{}'", text.trim_end_matches("+00:00")),
            ColumnType::Double => text
                .parse::<f64>()
                .ok()
                .filter(|number| !number.is_nan())
                .map_or(format!("{:e}", f64::MAX), |number| format!("{:e}", number.clamp(f64::MIN, f64::MAX))),
            _ => text.to_owned(),
        }
    }

    fn exact(&self, kind: &ColumnType, written: &str) -> String {
        match kind {
            ColumnType::Text => format!("CAST(CONVERT({written} USING utf8mb4) AS BINARY)"),
            _ if kind.is_moment() => format!("CASE WHEN {written} >= '0001-01-01' THEN {written} END"),
            _ => written.to_owned(),
        }
    }

    fn least_date(&self) -> Option<&'static str> {
        Some("'0001-01-01'")
    }

    fn aggregate(&self, function: Function, argument: &str, _kind: &ColumnType) -> String {
        format!("{}({argument})", function.name())
    }

    /// Unsigned arithmetic fails below zero.
    fn widened(&self, written: &str) -> String {
        format!("CAST({written} AS SIGNED)")
    }

    fn keys_query(&self, table: &[String]) -> Option<String> {
        let (name, schema) = table.split_last()?;
        let schema = schema.last().map_or("DATABASE()".to_owned(), |schema| text_literal(schema));
        Some(format!(
            "SELECT column_name, seq_in_index, index_name = 'PRIMARY' FROM information_schema.statistics \
             WHERE table_schema = {schema} AND table_name = {} ORDER BY seq_in_index",
            text_literal(name)
        ))
    }

    fn tables_queries(&self) -> &'static [&'static str] {
        &[
            "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_type <> 'VIEW' ORDER BY 1",
        ]
    }

    fn references_query(&self) -> Option<&'static str> {
        Some(
            "SELECT constraint_name, table_name, column_name, referenced_table_name, referenced_column_name FROM information_schema.key_column_usage \
             WHERE table_schema = DATABASE() AND referenced_table_schema = DATABASE() ORDER BY 2, 1, ordinal_position",
        )
    }

    /// The start of the SHA-256 of the values as text, with moments as counts since 1970.
    fn row_hash(&self, columns: &[(String, &ColumnType)]) -> Option<String> {
        let text = |(value, kind): &(String, &ColumnType)| {
            let value = match kind {
                ColumnType::Date => format!("DATEDIFF({value}, '1970-01-01')"),
                ColumnType::Timestamp | ColumnType::TimestampTz => {
                    format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {value})")
                }
                ColumnType::Text => value.clone(),
                // Adding zero undoes ZEROFILL.
                _ if kind.is_integer() || matches!(kind, ColumnType::Decimal { .. }) => format!("{value} + 0"),
                _ => return None,
            };
            Some(format!("IFNULL(CAST({value} AS BINARY), X'00')"))
        };
        let texts = columns.iter().map(text).collect::<Option<Vec<_>>>()?;
        Some(format!("CAST(CONV(LEFT(SHA2(CONCAT_WS(X'1f', {}), 256), 16), 16, 10) AS UNSIGNED)", texts.join(", ")))
    }

    fn hash_rows(&self, columns: &[ArrayRef]) -> Vec<u64> {
        let texts = |array: &ArrayRef| match to_ints(array).filter(|_| !array.data_type().is_decimal()) {
            Some(ints) => (0..array.len()).map(|row| array.is_valid(row).then(|| ints[row].to_string())).collect(),
            None => value_texts(array),
        };
        let columns: Vec<Vec<Option<String>>> = columns.iter().map(texts).collect();
        let hash = |row: usize| {
            let line = Vec::from_iter(columns.iter().map(|texts| texts[row].as_deref().unwrap_or("\0"))).join("\x1f");
            ring::digest::digest(&ring::digest::SHA256, line.as_bytes())
                .as_ref()
                .first_chunk()
                .map_or(0, |start| u64::from_be_bytes(*start))
        };
        (0..columns.first().map_or(0, Vec::len)).map(hash).collect()
    }
}
