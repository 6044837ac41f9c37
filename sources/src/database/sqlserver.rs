//! SQL Server 2012 and later, under snapshot isolation.

use std::path::Path;
use std::time::Duration;

use chrono_tz::Tz;
use futures::TryStreamExt;
use tiberius::time::DateTime2;
use tiberius::{AuthMethod, Client, ColumnData, Config, EncryptionLevel, SqlBrowser};
use tidemill_model::zone::{MICROS_PER_DAY, MICROS_PER_SECOND};
use tidemill_model::{Cancel, Column, ColumnType, Error, ErrorKind, Result, SourceDef};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use super::address::Address;
use super::{Described, Flavor, Link, Transaction};
use crate::builder::{BatchBuilder, ColumnBuilder, Pushed};
use crate::driver::{Driver, patiently};
use crate::sql_text::quoted;
use crate::text_values::Spelling;
use crate::{Connector, Function, Login, Sink, View};

/// From the first days of `date` and of `datetime` to 1970.
const DAYS_FROM_YEAR_ONE: i64 = 719_162;
const DAYS_FROM_1900: i64 = 25_567;

pub(crate) struct SqlServer {
    config: Config,
    has_instance: bool,
    needs_snapshot: bool,
    timeout: Duration,
    zone: Tz,
}

struct Connection {
    client: Client<Compat<TcpStream>>,
    driver: Driver,
    timeout: Duration,
    zone: Tz,
}

fn classify(error: tiberius::error::Error) -> Error {
    // Deadlocks, lock timeouts, a changed table, and Azure's failovers and throttling.
    const PASSING: [u32; 8] = [1205, 1222, 3961, 4221, 40197, 40501, 40613, 49918];
    let (passes, message) = match error {
        tiberius::error::Error::Server(reported) => {
            (PASSING.contains(&reported.code()), format!("SQL Server says: {}", reported.message()))
        }
        tiberius::error::Error::Io { kind, message } => (kind != std::io::ErrorKind::InvalidData, message),
        other => (false, other.to_string()),
    };
    Error::new(if passes { ErrorKind::Unavailable } else { ErrorKind::Source }, message)
}

impl SqlServer {
    pub fn new(url: &str, definition: &SourceDef, login: Login, base: &Path, zone: Tz) -> Result<Self> {
        let address =
            Address::parse(url, login, &["instance", "encrypt", "ca", "trust_server_certificate", "isolation"])?;
        let (host, instance) = address
            .host
            .split_once('\\')
            .map_or((address.host.as_str(), None), |(host, instance)| (host, Some(instance)));
        let (mut config, instance) =
            (Config::new(), instance.or(address.parameters.get("instance").map(String::as_str)));
        config.host(host);
        address.port.into_iter().for_each(|port| config.port(port));
        // With a port there is no need to ask the browser service for it.
        let instance = instance.filter(|_| address.port.is_none());
        instance.into_iter().for_each(|name| config.instance_name(name));
        address.database.iter().for_each(|name| config.database(name));
        config.authentication(AuthMethod::sql_server(&address.user, address.password.as_deref().unwrap_or_default()));
        config.application_name("tidemill");
        // The source's own `timeout` takes the place of the driver's 30 seconds.
        config.command_timeout(None);
        config.encryption(if address.choice("encrypt", &["true", "false"])? == Some(1) {
            EncryptionLevel::Off
        } else {
            EncryptionLevel::Required
        });
        match (address.choice("trust_server_certificate", &["false", "true"])?, address.parameters.get("ca")) {
            (Some(1), Some(_)) => return Err(Error::model("give either `ca` or `trust_server_certificate`")),
            (Some(1), None) => config.trust_cert(),
            (_, ca) => ca.into_iter().for_each(|file| config.trust_cert_ca(base.join(file).display())),
        }
        let needs_snapshot = address.choice("isolation", &["snapshot", "serializable"])? != Some(1);
        Ok(Self { config, has_instance: instance.is_some(), needs_snapshot, timeout: definition.timeout(), zone })
    }

    async fn connect(&self) -> tiberius::Result<Client<Compat<TcpStream>>> {
        let socket = if self.has_instance {
            TcpStream::connect_named(&self.config).await?
        } else {
            TcpStream::connect(self.config.get_addr()).await?
        };
        socket.set_nodelay(true)?;
        match Client::connect(self.config.clone(), socket.compat_write()).await {
            // Azure sends a client on to the node that has its database.
            Err(tiberius::error::Error::Routing { host, port }) => {
                let mut config = self.config.clone();
                config.host(host);
                config.port(port);
                Client::connect(config.clone(), TcpStream::connect(config.get_addr()).await?.compat_write()).await
            }
            outcome => outcome,
        }
    }
}

impl Connector for SqlServer {
    fn snapshot(&self, _readers: usize, cancel: &Cancel) -> Result<Box<dyn View>> {
        crate::choose_tls_provider();
        let driver = Driver::new(|| ())?;
        let client =
            driver.run(patiently(self.connect(), self.timeout, cancel)).and_then(|client| client.map_err(classify));
        let client =
            client.map_err(|error| error.within(format_args!("cannot connect to {}", self.config.get_addr())))?;
        let mut link = Connection { client, driver, timeout: self.timeout, zone: self.zone };
        let facts = "SELECT snapshot_isolation_state, CONVERT(varchar(30), SYSUTCDATETIME(), 126) FROM sys.databases WHERE database_id = DB_ID()";
        let [state, clock] =
            link.texts(facts, cancel)?.concat().try_into().map_err(|_| Error::at_source("the server gave no clock"))?;
        if self.needs_snapshot && state != "1" {
            return Err(Error::at_source(
                "the database does not allow snapshot isolation; run ALTER DATABASE … SET ALLOW_SNAPSHOT_ISOLATION ON, \
                 or add ?isolation=serializable, which makes writers wait for the refresh",
            ));
        }
        link.texts(
            &format!(
                "SET TRANSACTION ISOLATION LEVEL {}; BEGIN TRANSACTION",
                if self.needs_snapshot { "SNAPSHOT" } else { "SERIALIZABLE" }
            ),
            cancel,
        )?;
        let clock = crate::timestamp(&clock, None).ok_or_else(|| Error::at_source("the server gave no clock"))?;
        Ok(Box::new(Transaction::new(link, &Sql, clock, cancel)))
    }
}

/// `declared` is a type as `sp_describe_first_result_set` writes it.
fn described(name: &str, declared: &str) -> Described {
    let read_as =
        |kind: ColumnType, comparable: bool, selected| Described { selected, ..Described::new(name, kind, comparable) };
    let exact = |kind: ColumnType| Described::new(name, kind, true);
    match declared.split('(').next().unwrap_or_default() {
        "tinyint" | "smallint" => exact(ColumnType::SmallInt),
        "int" => exact(ColumnType::Integer),
        "bigint" => exact(ColumnType::BigInt),
        "float" => exact(ColumnType::Double),
        "date" => exact(ColumnType::Date),
        "decimal" | "numeric" => exact(declared.to_owned().try_into().unwrap_or(ColumnType::Text)),
        // The driver would give money as a float.
        "money" | "smallmoney" => {
            read_as(ColumnType::Decimal { precision: 19, scale: 4 }, true, "CAST({} AS decimal(19,4))")
        }
        // A row version only grows, and so can be a watermark or `detect_changes`.
        "timestamp" | "rowversion" => read_as(ColumnType::BigInt, true, "CAST({} AS bigint)"),
        // Their finer digits are cut here, so only ranges, which that does not upset, are sent.
        "datetime" | "smalldatetime" | "datetime2" => read_as(ColumnType::Timestamp, false, "{}"),
        "datetimeoffset" => read_as(ColumnType::TimestampTz, false, "{}"),
        "time" => read_as(ColumnType::Time, false, "{}"),
        "bit" => read_as(ColumnType::Boolean, false, "{}"),
        "real" => read_as(ColumnType::Real, false, "{}"),
        "binary" | "varbinary" | "image" => read_as(ColumnType::Binary, false, "{}"),
        // No collation orders text by its bytes and also minds trailing spaces.
        "char" | "varchar" | "nchar" | "nvarchar" | "uniqueidentifier" => read_as(ColumnType::Text, false, "{}"),
        _ => read_as(ColumnType::Text, false, "CAST({} AS nvarchar(max))"),
    }
}

fn micros_of(time: tiberius::time::Time) -> i64 {
    (u128::from(time.increments()) * MICROS_PER_SECOND as u128 / 10_u128.pow(time.scale().min(7).into())) as i64
}

fn moment_of(value: DateTime2) -> i64 {
    (i64::from(value.date().days()) - DAYS_FROM_YEAR_ONE) * MICROS_PER_DAY + micros_of(value.time())
}

/// A value that is a whole number in tidemill, with its type.
fn whole(value: &ColumnData<'_>) -> Option<(i64, ColumnType)> {
    let since_1900 =
        |days: i64, micros: i64| ((days - DAYS_FROM_1900) * MICROS_PER_DAY + micros, ColumnType::Timestamp);
    Some(match value {
        ColumnData::Bit(truth) => ((*truth)?.into(), ColumnType::Boolean),
        ColumnData::U8(number) => ((*number)?.into(), ColumnType::SmallInt),
        ColumnData::I16(number) => ((*number)?.into(), ColumnType::SmallInt),
        ColumnData::I32(number) => ((*number)?.into(), ColumnType::Integer),
        ColumnData::I64(number) => ((*number)?, ColumnType::BigInt),
        ColumnData::Date(day) => (i64::from((*day)?.days()) - DAYS_FROM_YEAR_ONE, ColumnType::Date),
        ColumnData::Time(time) => (micros_of((*time)?), ColumnType::Time),
        // It counts in three-hundredths of a second.
        ColumnData::DateTime(Some(value)) => {
            since_1900(value.days().into(), i64::from(value.seconds_fragments()) * 10_000 / 3)
        }
        ColumnData::SmallDateTime(Some(value)) => {
            since_1900(value.days().into(), i64::from(value.seconds_fragments()) * 60 * MICROS_PER_SECOND)
        }
        ColumnData::DateTime2(value) => (moment_of((*value)?), ColumnType::Timestamp),
        // The protocol sends it in UTC.
        ColumnData::DateTimeOffset(value) => (moment_of((*value)?.datetime2()), ColumnType::TimestampTz),
        _ => return None,
    })
}

/// `None` for NULL.
fn shown(value: &ColumnData<'_>) -> Option<String> {
    match value {
        ColumnData::String(text) => text.as_ref().map(ToString::to_string),
        ColumnData::Guid(id) => id.map(|id| id.to_string()),
        ColumnData::F32(number) => number.map(|number| number.to_string()),
        ColumnData::F64(number) => number.map(|number| number.to_string()),
        ColumnData::Numeric(number) => number.map(|number| format!("{}e-{}", number.value(), number.scale())),
        ColumnData::Binary(bytes) => {
            bytes.as_ref().map(|bytes| bytes.iter().map(|byte| format!("{byte:02x}")).collect())
        }
        other => whole(other).and_then(|(value, kind)| match kind {
            ColumnType::Boolean => Some((value != 0).to_string()),
            kind => crate::sql_text::value_texts(&crate::predicate::value_of(&kind, value)).pop()?,
        }),
    }
}

fn push(value: &ColumnData<'_>, column: &mut ColumnBuilder, spelling: &Spelling) -> Pushed {
    match (value, &column.kind, whole(value)) {
        (_, kind, Some((number, own))) if own == *kind => column.push_int(number),
        (ColumnData::String(Some(text)), ..) => spelling.push(text, column),
        (ColumnData::Binary(Some(bytes)), ColumnType::Binary, _) => column.push_bytes(bytes),
        (ColumnData::F64(Some(number)), ColumnType::Double, _) => column.push_float(*number),
        (ColumnData::Numeric(Some(number)), ColumnType::Decimal { .. }, _) => {
            column.push_number(arrow::datatypes::i256::from_i128(number.value()), -i32::from(number.scale()))
        }
        (ColumnData::Numeric(Some(number)), ColumnType::Text, _) => {
            use arrow::datatypes::{Decimal128Type, DecimalType};
            column.push_bytes(Decimal128Type::format_decimal(number.value(), 38, number.scale() as i8).as_bytes())
        }
        _ => match shown(value) {
            Some(text) => spelling.push(&text, column),
            None => {
                column.push_null();
                Ok(())
            }
        },
    }
}

impl Link for Connection {
    fn texts(&mut self, sql: &str, cancel: &Cancel) -> Result<Vec<Vec<String>>> {
        let rows = async { self.client.simple_query(sql).await?.into_results().await };
        let results = self.driver.run(patiently(rows, self.timeout, cancel))?.map_err(classify)?;
        Ok(results
            .iter()
            .flatten()
            .map(|row| row.cells().map(|(_, value)| shown(value).unwrap_or_default()).collect())
            .collect())
    }

    fn describe(&mut self, rows: &str, cancel: &Cancel) -> Result<Vec<Described>> {
        let sql = format!(
            "SELECT name, system_type_name, error_message FROM sys.dm_exec_describe_first_result_set(N{}, NULL, 0) ORDER BY column_ordinal",
            quoted(&format!("SELECT * {rows}"))
        );
        let column = |row: Vec<String>| match &row[..] {
            [name, declared, error] if error.is_empty() => Ok(described(name, declared)),
            _ => Err(Error::at_source(format!("SQL Server says: {}", row.concat()))),
        };
        self.texts(&sql, cancel)?.into_iter().map(column).collect()
    }

    fn read(&mut self, sql: &str, columns: &[Column], cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let mut rows = self
            .driver
            .run(patiently(self.client.simple_query(sql), self.timeout, cancel))?
            .map_err(classify)?
            .into_row_stream();
        let mut batch = BatchBuilder::new(columns.iter().map(|column| &column.kind));
        let spelling = Spelling { decimal_mark: b'.', date_order: None, zone: self.zone };
        while let Some(row) = self.driver.run(patiently(rows.try_next(), self.timeout, cancel))?.map_err(classify)? {
            let mut bytes = 0;
            for (((_, value), builder), column) in row.cells().zip(&mut batch.columns).zip(columns) {
                bytes += if let ColumnData::String(Some(long)) = value { long.len() } else { 8 };
                push(value, builder, &spelling).map_err(|misfit| {
                    misfit.error(column, format_args!("`{:.80}`", shown(value).unwrap_or_default()))
                })?;
            }
            if batch.end_row(bytes) {
                batch.flush(sink)?;
            }
        }
        batch.flush(sink).map(|()| Vec::new())
    }
}

struct Sql;

impl Flavor for Sql {
    fn identifier(&self, name: &str) -> String {
        format!("[{}]", name.replace(']', "]]"))
    }

    fn literal(&self, kind: &ColumnType, text: &str) -> String {
        // The day after the calendar's last is a bound that the server cannot read.
        let moment = if text.starts_with('+') { "9999-12-31 23:59:59.9999999" } else { text };
        match kind {
            // A backslash before a line break would join the lines.
            ColumnType::Text => {
                format!("N{}", quoted(text).replace("\\\n", "\\' + N'\n").replace("\\\r", "\\' + N'\r"))
            }
            ColumnType::Date if moment == text => format!("CAST('{text}' AS date)"),
            ColumnType::TimestampTz => format!("CAST('{moment}' AS datetimeoffset)"),
            _ if kind.is_moment() => format!("CAST('{moment}' AS datetime2)"),
            ColumnType::Double => format!("CAST('{text}' AS float)"),
            _ => text.to_owned(),
        }
    }

    fn exact(&self, _kind: &ColumnType, written: &str) -> String {
        written.to_owned()
    }

    fn limited(&self, list: &str, rest: &str, limit: usize) -> String {
        format!("SELECT TOP {limit} {list} {rest}")
    }

    fn aggregate(&self, function: Function, argument: &str, kind: &ColumnType) -> String {
        match (function, kind) {
            (Function::Count, _) => format!("COUNT_BIG({argument})"),
            // The sum of an int is an int.
            (Function::Sum, ColumnType::BigInt) => format!("SUM(CAST({argument} AS bigint))"),
            (Function::Sum, ColumnType::Decimal { scale, .. }) => {
                format!("SUM(CAST({argument} AS decimal(38,{scale})))")
            }
            _ => format!("{}({argument})", function.name().to_uppercase()),
        }
    }

    fn widened(&self, written: &str) -> String {
        format!("CAST({written} AS bigint)")
    }

    fn keys_query(&self, table: &[String]) -> Option<String> {
        Some(format!(
            "SELECT COL_NAME(c.object_id, c.column_id), c.key_ordinal, CAST(i.is_primary_key AS int) FROM sys.indexes i \
             JOIN sys.index_columns c ON c.object_id = i.object_id AND c.index_id = i.index_id \
             WHERE i.object_id = OBJECT_ID(N{}) AND c.key_ordinal > 0 ORDER BY c.key_ordinal",
            quoted(&Vec::from_iter(table.iter().map(|part| self.identifier(part))).join("."))
        ))
    }

    fn tables_queries(&self) -> &'static [&'static str] {
        &["SELECT SCHEMA_NAME(t.schema_id) + '.' + t.name FROM sys.tables t WHERE is_ms_shipped = 0 ORDER BY 1"]
    }

    fn references_query(&self) -> Option<&'static str> {
        Some(
            "SELECT OBJECT_NAME(constraint_object_id), OBJECT_SCHEMA_NAME(parent_object_id) + '.' + OBJECT_NAME(parent_object_id), \
             COL_NAME(parent_object_id, parent_column_id), OBJECT_SCHEMA_NAME(referenced_object_id) + '.' + OBJECT_NAME(referenced_object_id), \
             COL_NAME(referenced_object_id, referenced_column_id) FROM sys.foreign_key_columns ORDER BY 2, 1, constraint_column_id",
        )
    }
}

#[cfg(test)]
mod tests {
    use tiberius::numeric::Numeric;
    use tiberius::time::{Date, DateTime, DateTimeOffset, SmallDateTime, Time};
    use tidemill_model::TableDef;

    use super::super::table::Statements;
    use super::*;
    use crate::{Measure, Predicate, Read, Term};

    #[test]
    fn values_arrive_as_their_declared_types_map() {
        let noon = DateTime2::new(Date::new(3_652_058), Time::new(432_000_000_019, 7));
        for (declared, value, expected) in [
            ("tinyint", ColumnData::U8(Some(255)), "smallint 255"),
            ("bit", ColumnData::Bit(Some(true)), "boolean true"),
            (
                "money",
                ColumnData::Numeric(Some(Numeric::new_with_scale(i64::MAX.into(), 4))),
                "decimal(19,4) 922337203685477.5807",
            ),
            (
                "numeric(38,10)",
                ColumnData::Numeric(Some(Numeric::new_with_scale(-1, 10))),
                "decimal(38,10) -0.0000000001",
            ),
            ("date", ColumnData::Date(Some(Date::new(0))), "date 0001-01-01"),
            (
                "datetime",
                ColumnData::DateTime(Some(DateTime::new(-1, 25_919_999))),
                "timestamp 1899-12-31 23:59:59.996666",
            ),
            (
                "smalldatetime",
                ColumnData::SmallDateTime(Some(SmallDateTime::new(45_715, 61))),
                "timestamp 2025-03-01 01:01:00",
            ),
            ("datetime2(7)", ColumnData::DateTime2(Some(noon)), "timestamp 9999-12-31 12:00:00.000001"),
            (
                "datetimeoffset(7)",
                ColumnData::DateTimeOffset(Some(DateTimeOffset::new(noon, 240))),
                "timestamptz 9999-12-31 12:00:00.000001+00:00",
            ),
            (
                "uniqueidentifier",
                ColumnData::Guid(Some(uuid::Uuid::from_u128(10))),
                "text 00000000-0000-0000-0000-00000000000a",
            ),
            ("nvarchar(max)", ColumnData::String(Some("NA ".into())), "text NA "),
            ("timestamp", ColumnData::I64(Some(2001)), "bigint 2001"),
            ("real", ColumnData::F32(Some(0.1)), "real 0.1"),
            ("int", ColumnData::I32(None), "integer NULL"),
        ] {
            let kind = described("c", declared).column.kind;
            let mut builder = ColumnBuilder::new(&kind);
            push(&value, &mut builder, &Spelling { decimal_mark: b'.', date_order: None, zone: Tz::UTC }).unwrap();
            let text = crate::sql_text::value_texts(&builder.finish().unwrap()).remove(0);
            assert_eq!(format!("{kind} {}", text.as_deref().unwrap_or("NULL")), expected);
        }
    }

    #[test]
    fn statements_are_sql_servers() {
        let definition = TableDef { from: Some("dbo.[Order Lines]".to_owned()), ..TableDef::default() };
        let columns = [
            ("day", "datetime"),
            ("a]b", "int"),
            ("price", "money"),
            ("version", "timestamp"),
            ("name", "nvarchar(9)"),
        ];
        let table =
            Statements::new(&Sql, &definition, columns.map(|(name, declared)| described(name, declared)).into())
                .unwrap();
        let keys = Predicate::In(
            vec![4],
            vec![std::sync::Arc::new(arrow::array::StringViewArray::from(vec![Some("é'"), None]))],
        );
        let sum = Measure { function: Function::Sum, argument: Term::Column(1), kind: ColumnType::BigInt };
        for (read, expected) in [
            (
                Read::new([1, 2], Predicate::range(0, &ColumnType::Timestamp, Some(0), Some(MICROS_PER_DAY))),
                "SELECT [a]]b], CAST([price] AS decimal(19,4)) FROM [dbo].[Order Lines] \
                 WHERE [day] >= CAST('1970-01-01 00:00:00' AS datetime2) AND [day] < CAST('1970-01-02 00:00:00' AS datetime2)",
            ),
            (
                Read { limit: Some(5), ..Read::new([0], Predicate::range(3, &ColumnType::BigInt, Some(7), None)) },
                "SELECT TOP 5 [day] FROM [dbo].[Order Lines] WHERE CAST([version] AS bigint) >= 7",
            ),
            (
                Read::new([0], keys),
                "SELECT [day] FROM [dbo].[Order Lines] WHERE (([name] IN (N'é''') OR [name] IS NULL))",
            ),
            (Read::new([0], Predicate::Or(Vec::new())), "SELECT [day] FROM [dbo].[Order Lines] WHERE (1 = 0)"),
            (
                Read { measures: vec![sum], ..Read::new([3], Predicate::ALWAYS) },
                "SELECT CAST([version] AS bigint), SUM(CAST([a]]b] AS bigint)) FROM [dbo].[Order Lines] GROUP BY CAST([version] AS bigint)",
            ),
        ] {
            let sql = table.select(&read.columns, &read);
            assert_eq!(sql, expected);
            sqlparser::parser::Parser::parse_sql(&sqlparser::dialect::MsSqlDialect {}, &sql).unwrap();
        }
    }

    #[test]
    fn a_named_instance_is_found_through_the_browser_unless_its_port_is_given() {
        let server = |url: &str| {
            SqlServer::new(url, &SourceDef::default(), Login { user: None, password: None }, Path::new("."), Tz::UTC)
        };
        let place = |url: &str| server(url).map(|server| (server.config.get_addr(), server.has_instance)).unwrap();
        assert_eq!(place("sqlserver://u@db/erp?instance=SALES&ca=root.pem"), ("db:1434".to_owned(), true));
        assert_eq!(place("sqlserver://u@db%5CSALES:4000/erp"), ("db:4000".to_owned(), false));
        assert!(
            server("sqlserver://u@db/erp?encrpt=false")
                .is_err_and(|error| error.to_string().contains("did you mean `encrypt`?"))
        );
    }
}
