//! The catalog's tables and rows.
//!
//! Each line of `tables.txt` is a table and its columns. A column is an integer unless it ends in `$` for text, `?` for
//! a boolean, `%` for a real, `[]` for an array or `<>` for a vector, and may have `=DEFAULT`. Arrays are kept as JSON.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::LazyLock;

use rusqlite::limits::Limit;
use rusqlite::{Connection, Result, params};
use tidemill::Listed;

use super::functions::{self, quote_ident};
use super::kinds::Kind;
use crate::pg::settings::Values;
use crate::pg::types::{self, TYPES};

const PUBLIC: u32 = 2200;
const SYSTEM: u32 = 2201;
const ARRAY_RECEIVE: u32 = 2400;
const FIRST_OID: u32 = 16_384;
const VALUE_BYTES_MAX: i32 = 4 << 20;
/// The catalog's own tables that queries name by number, or by `::regclass`.
const OWN_OIDS: [(&str, u32); 7] = [
    ("pg_type", 1247),
    ("pg_attribute", 1249),
    ("pg_proc", 1255),
    ("pg_class", 1259),
    ("pg_database", 1262),
    ("pg_constraint", 2606),
    ("pg_namespace", 2615),
];

fn tables() -> impl Iterator<Item = (&'static str, impl Iterator<Item = (&'static str, Kind, Option<&'static str>)>)> {
    let column = |written: &'static str| {
        let (written, default) =
            written.split_once('=').map_or((written, None), |(written, default)| (written, Some(default)));
        let name = written.trim_end_matches(|c: char| !c.is_alphanumeric());
        let kind = match &written[name.len()..] {
            "$" => Kind::Text,
            "?" => Kind::Truth,
            "%" => Kind::Real,
            "<>" => Kind::Vector,
            "[]" => Kind::Array(Box::new(Kind::Integer)),
            "$[]" => Kind::Array(Box::new(Kind::Text)),
            _ => Kind::Integer,
        };
        let default = default.or((kind == Kind::Truth).then_some("0"));
        (name, kind, default)
    };
    include_str!("tables.txt")
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(move |(name, columns)| (name, columns.split(' ').map(column)))
}

pub fn has_table(name: &str) -> bool {
    tables().any(|(own, _)| own == name)
}

/// No two of the catalog's columns have one name and different kinds.
pub fn column_kind(name: &str) -> Option<&'static Kind> {
    static KINDS: LazyLock<HashMap<&str, Kind>> =
        LazyLock::new(|| tables().flat_map(|(_, columns)| columns).map(|(name, kind, _)| (name, kind)).collect());
    KINDS.get(name)
}

pub fn set_settings(database: &Connection, settings: &Values) -> Result<()> {
    database.execute("DELETE FROM pg_settings", [])?;
    let insert = "INSERT INTO pg_settings (name, setting) SELECT key, value FROM json_each(?)";
    database.execute(insert, [serde_json::json!(settings.0).to_string()]).map(drop)
}

pub struct Content<'a> {
    pub user: &'a str,
    pub database: &'a str,
    pub models: &'a [String],
    pub tables: &'a [Listed],
    pub process_id: i32,
}

fn json<T: serde::Serialize>(items: impl IntoIterator<Item = T>) -> String {
    serde_json::json!(Vec::from_iter(items)).to_string()
}

fn numbers(columns: &[usize]) -> String {
    json(columns.iter().map(|at| at + 1))
}

fn names(table: &Listed, columns: &[usize]) -> Vec<String> {
    columns.iter().map(|at| quote_ident(table.columns.field(*at).name())).collect()
}

struct Filling<'a> {
    database: &'a Connection,
    last_oid: u32,
}

impl Filling<'_> {
    fn insert(&self, into: &str, values: &[&dyn rusqlite::ToSql]) -> Result<()> {
        let marks = vec!["?"; values.len()].join(", ");
        self.database.prepare_cached(&format!("INSERT INTO {into} VALUES ({marks})"))?.execute(values).map(drop)
    }

    /// Notes a new object for the functions that describe it, and returns its number.
    fn object(&mut self, name: &str, namespace: u32, definition: Option<&str>, columns: Vec<String>) -> Result<u32> {
        self.last_oid += 1;
        let shown = if namespace == SYSTEM { format!("system.{name}") } else { quote_ident(name) };
        self.insert("_objects", params![self.last_oid, name, shown, namespace != SYSTEM, definition, json(columns)])
            .map(|()| self.last_oid)
    }

    fn attributes(&self, oid: u32, table: &Listed, columns: impl IntoIterator<Item = usize>) -> Result<()> {
        for (at, number) in columns.into_iter().zip(1..) {
            let field = table.columns.field(at);
            let kind = types::described(&types::sent_as(field.data_type()));
            let (into, storage) = (
                "pg_attribute (attrelid, attname, attnum, atttypid, attlen, atttypmod, attnotnull, attstorage)",
                if kind.size < 0 { "x" } else { "p" },
            );
            self.insert(
                into,
                params![
                    oid,
                    field.name(),
                    number,
                    kind.oid,
                    kind.size,
                    kind.modifier,
                    table.key.contains(&at),
                    storage
                ],
            )?;
        }
        Ok(())
    }

    /// A unique constraint and its index. Returns the index.
    fn unique(&mut self, oid: u32, table: &Listed, columns: &[usize]) -> Result<u32> {
        let (is_primary, names, count) = (columns == table.key, names(table, columns), columns.len() as u32);
        let (list, zeros) = (names.join(", "), json(columns.iter().map(|_| 0)));
        let name = if is_primary {
            format!("{}_pkey", table.name)
        } else {
            format!("{}_{}_key", table.name, names.join("_").replace('"', ""))
        };
        let definition = format!(
            "CREATE UNIQUE INDEX {} ON public.{} USING btree ({list})",
            quote_ident(&name),
            quote_ident(&table.name)
        );
        let index = self.object(&name, PUBLIC, Some(&definition), names)?;
        let into = "pg_class (oid, relname, relnamespace, relkind, relnatts, relam, reltuples)";
        self.insert(into, params![index, name, PUBLIC, "i", count, 403, table.rows as f64])?;
        self.attributes(index, table, columns.iter().copied())?;
        let into = "pg_index (indexrelid, indrelid, indnatts, indnkeyatts, indisprimary, indkey, indcollation, indclass, indoption)";
        self.insert(into, params![index, oid, count, count, is_primary, numbers(columns), zeros, zeros, zeros])?;
        let constraint = self.object(
            &name,
            PUBLIC,
            Some(&format!("{} ({list})", if is_primary { "PRIMARY KEY" } else { "UNIQUE" })),
            Vec::new(),
        )?;
        let into = "pg_constraint (oid, conname, contype, conrelid, conindid, conkey)";
        self.insert(into, params![constraint, name, if is_primary { "p" } else { "u" }, oid, index, numbers(columns)])?;
        self.database.execute("UPDATE pg_class SET relhasindex = 1 WHERE oid = ?", [oid]).map(|_| index)
    }

    /// `oids` are those of `tables`, and `indexes` those of their unique columns.
    fn references(
        &mut self,
        tables: &[Listed],
        oids: &[u32],
        mut indexes: HashMap<(u32, Vec<usize>), u32>,
    ) -> Result<()> {
        for (table, oid) in tables.iter().zip(oids) {
            for key in &table.references {
                let Some((other, other_oid)) = tables.iter().zip(oids).find(|(other, _)| other.name == key.table)
                else {
                    continue;
                };
                let index = match indexes.entry((*other_oid, key.to.clone())) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(place) => *place.insert(self.unique(*other_oid, other, &key.to)?),
                };
                let (own, to) = (names(table, &key.columns).join(", "), names(other, &key.to).join(", "));
                let definition = format!("FOREIGN KEY ({own}) REFERENCES {}({to})", quote_ident(&other.name));
                let constraint = self.object(&key.name, PUBLIC, Some(&definition), Vec::new())?;
                let into = "pg_constraint (oid, conname, contype, conrelid, conindid, conkey, confrelid, confkey)";
                self.insert(
                    into,
                    params![constraint, key.name, "f", oid, index, numbers(&key.columns), other_oid, numbers(&key.to)],
                )?;
                // psql looks for foreign keys only where there are triggers.
                self.database
                    .execute("UPDATE pg_class SET relhastriggers = 1 WHERE oid IN (?, ?)", [oid, other_oid])?;
            }
        }
        Ok(())
    }

    fn relations(&mut self, tables: &[Listed]) -> Result<()> {
        let (mut oids, mut indexes) = (Vec::new(), HashMap::new());
        for table in tables {
            let (namespace, count) =
                (if table.schema == "public" { PUBLIC } else { SYSTEM }, table.columns.fields().len());
            let oid = self.object(&table.name, namespace, table.view.as_deref(), Vec::new())?;
            let (kind, method) = if table.view.is_some() { ("v", 0) } else { ("r", 2) };
            let into = "pg_class (oid, relname, relnamespace, relkind, relnatts, relam, reltuples, relpages)";
            self.insert(
                into,
                params![
                    oid,
                    table.name,
                    namespace,
                    kind,
                    count as u32,
                    method,
                    table.rows as f64,
                    table.bytes.div_ceil(8192) as i64
                ],
            )?;
            self.attributes(oid, table, 0..count)?;
            if !table.key.is_empty() {
                indexes.insert((oid, table.key.clone()), self.unique(oid, table, &table.key)?);
            }
            oids.push(oid);
        }
        self.references(tables, &oids, indexes)
    }

    fn types(&self) -> Result<()> {
        let into = "pg_type (oid, typname, typlen, typcategory, typelem, typarray, typinput, typreceive)";
        for known in &TYPES {
            self.insert(
                into,
                params![
                    known.oid,
                    known.name,
                    known.size,
                    known.category.to_string(),
                    0,
                    known.array_oid,
                    format!("{}in", known.name),
                    0
                ],
            )?;
            self.insert(
                into,
                params![known.array_oid, format!("_{}", known.name), -1, "A", known.oid, 0, "array_in", ARRAY_RECEIVE],
            )?;
        }
        self.insert("pg_proc (oid, proname)", params![ARRAY_RECEIVE, "array_recv"])
    }
}

impl Content<'_> {
    pub fn build(&self) -> Result<Connection> {
        let database = Connection::open_in_memory()?;
        functions::register(&database)?;
        let mut script = "ATTACH ':memory:' AS pg_catalog; ATTACH ':memory:' AS information_schema; PRAGMA case_sensitive_like = ON; BEGIN;".to_owned();
        for (name, columns) in tables() {
            let column = |(name, kind, default): (&str, Kind, Option<&str>)| {
                let affinity = if [Kind::Integer, Kind::Truth].contains(&kind) {
                    "INTEGER"
                } else if kind == Kind::Real {
                    "REAL"
                } else {
                    "TEXT"
                };
                format!("{name} {affinity} DEFAULT {}", default.unwrap_or("NULL"))
            };
            script +=
                &format!("CREATE TABLE pg_catalog.{name} ({});", columns.map(column).collect::<Vec<_>>().join(", "));
        }
        // A row id would answer to `oid` in a function's argument.
        script += "CREATE TABLE _objects (_oid INTEGER PRIMARY KEY, _name, _shown, _is_visible, _definition, _columns) WITHOUT ROWID;
            CREATE TABLE _session (_user PRIMARY KEY, _database, _process) WITHOUT ROWID;
            INSERT INTO pg_namespace (oid, nspname) VALUES (11, 'pg_catalog'), (2200, 'public'), (2201, 'system'), (13000, 'information_schema');
            INSERT INTO pg_am (oid, amname, amtype) VALUES (2, 'heap', 't'), (403, 'btree', 'i');
            INSERT INTO pg_tablespace (oid, spcname) VALUES (1663, 'pg_default');";
        database.execute_batch(&script)?;
        let mut filling = Filling { database: &database, last_oid: FIRST_OID };
        filling.insert("_session", params![self.user, self.database, self.process_id])?;
        filling.insert("pg_roles (oid, rolname)", params![10, self.user])?;
        filling.insert("pg_user (usename)", params![self.user])?;
        OWN_OIDS
            .iter()
            .try_for_each(|(name, oid)| filling.insert("_objects", params![oid, name, name, true, None::<u8>, "[]"]))?;
        self.models
            .iter()
            .zip(1..)
            .try_for_each(|(name, oid)| filling.insert("pg_database (oid, datname)", params![oid, name]))?;
        database.execute(
            "INSERT INTO pg_get_keywords (word) SELECT lower(value) FROM json_each(?)",
            [json(functions::reserved_words())],
        )?;
        database.execute(
            "INSERT INTO pg_timezone_names (name) SELECT value FROM json_each(?)",
            [json(chrono_tz::TZ_VARIANTS.map(|zone| zone.name()))],
        )?;
        filling.types()?;
        filling.relations(self.tables)?;
        database.execute_batch(&format!("{} COMMIT;", include_str!("information_schema.sql")))?;
        database.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, VALUE_BYTES_MAX)?;
        Ok(database)
    }
}
