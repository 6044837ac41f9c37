//! PostgreSQL's catalog functions: most as SQLite expressions, and a few in Rust.

use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::{Connection, Result, ToSql};
use sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};

use super::kinds::{Kind, of_type};
use crate::pg::parameters::array_items;
use crate::pg::types::{self, TYPES};

/// As a literal.
pub const VERSION: &str = concat!("'PostgreSQL 15.0 (tidemill ", env!("CARGO_PKG_VERSION"), ")'");

/// The names, the type of the result, and the expression. `{0}` is the first argument, and `{last}` the last.
const FUNCTIONS: &[(&str, &str, &str)] = &[
    ("version", "text", VERSION),
    ("current_database current_catalog", "text", "SELECT _database FROM _session"),
    ("current_user session_user current_role user pg_get_userbyid", "text", "SELECT _user FROM _session"),
    ("pg_backend_pid", "int", "SELECT _process FROM _session"),
    ("current_schema", "text", "'public'"),
    ("current_schemas", "text[]", "iif({0}, '[\"pg_catalog\",\"public\"]', '[\"public\"]')"),
    (
        "current_setting",
        "text",
        "SELECT _value FROM (SELECT name AS _key, setting AS _value FROM pg_settings) WHERE _key = lower({0})",
    ),
    ("pg_encoding_to_char pg_client_encoding getdatabaseencoding", "text", "'UTF8'"),
    ("pg_is_in_recovery pg_is_other_temp_schema", "bool", "0"),
    ("pg_my_temp_schema", "int", "0"),
    (
        "pg_type_is_visible pg_function_is_visible pg_collation_is_visible pg_relation_is_publishable pg_has_role",
        "bool",
        "1",
    ),
    (
        "has_table_privilege has_column_privilege has_any_column_privilege has_schema_privilege has_database_privilege has_function_privilege",
        "bool",
        "_matches(lower({last}), 'select|usage|connect|execute')",
    ),
    ("pg_table_is_visible", "bool", "SELECT _is_visible FROM _objects WHERE _oid = {0}"),
    ("pg_get_constraintdef pg_get_viewdef", "text", "SELECT _definition FROM _objects WHERE _oid = {0}"),
    (
        "pg_get_indexdef",
        "text",
        "SELECT iif({1} > 0, _columns ->> ({1} - 1), _definition) FROM _objects WHERE _oid = {0}",
    ),
    (
        "pg_relation_size pg_table_size pg_total_relation_size",
        "int",
        "SELECT _pages * 8192 FROM (SELECT oid AS _oid, relpages AS _pages, relname AS _name FROM pg_class) WHERE _oid = {0} OR _name = {0}",
    ),
    ("pg_size_pretty", "text", "iif({0} < 10485760, ({0} / 1024) || ' kB', ({0} / 1048576) || ' MB')"),
    (
        "to_regclass",
        "int",
        "SELECT min(_oid) FROM _objects WHERE _oid = {0} OR _name = {0} OR {0} IN (_shown, 'public.' || _shown, 'pg_catalog.' || _shown, '\"public\".\"' || _name || '\"', '\"' || _name || '\"')",
    ),
    ("regclass_name", "text", "SELECT _shown FROM _objects WHERE _oid = {0}"),
    (
        "to_regnamespace",
        "int",
        "SELECT _oid FROM (SELECT oid AS _oid, nspname AS _name FROM pg_namespace) WHERE _name = {0}",
    ),
    (
        "regnamespace_name",
        "text",
        "SELECT _name FROM (SELECT oid AS _oid, nspname AS _name FROM pg_namespace) WHERE _oid = {0}",
    ),
    ("to_regtype", "int", "_type_oid({0})"),
    ("format_type regtype_name", "text", "format_type({0}, {1})"),
    ("quote_ident", "text", "quote_ident({0})"),
    ("array_length cardinality", "int", "nullif(json_array_length({0}), 0)"),
    ("array_upper", "int", "nullif(json_array_length({0}), 0)"),
    ("array_lower", "int", "iif(json_array_length({0}) > 0, 1, NULL)"),
    ("array_position", "int", "SELECT min(_item.key) + 1 FROM json_each({0}) AS _item WHERE _item.value = {1}"),
    ("array_to_string", "text", "SELECT group_concat(_item.value, {1}) FROM json_each({0}) AS _item"),
    ("string_to_array", "text[]", "_split({0}, {1})"),
    ("left", "text", "substr({0}, 1, {1})"),
    ("strpos", "int", "instr({0}, {1})"),
    ("_pg_truetypid", "int", "atttypid"),
    (
        "pg_get_expr col_description obj_description shobj_description pg_get_serial_sequence pg_get_partkeydef pg_get_ruledef \
         pg_get_triggerdef pg_get_statisticsobjdef_columns pg_get_function_result pg_get_function_arguments pg_tablespace_location \
         pg_get_function_identity_arguments pg_get_partition_constraintdef pg_database_size pg_indexes_size pg_partition_ancestors \
         pg_advisory_unlock_all pg_postmaster_start_time inet_server_addr inet_server_port",
        "text",
        "NULL",
    ),
];

fn find(name: &str) -> Option<&'static (&'static str, &'static str, &'static str)> {
    FUNCTIONS.iter().find(|(names, ..)| names.split(' ').any(|own| own == name))
}

pub fn kind(name: &str) -> Kind {
    find(name).map_or(Kind::Unknown, |(_, kind, _)| of_type(kind))
}

/// Whether it tells of the server or the connection, and so is not one of the model's SQL.
pub fn is_of_the_session(name: &str) -> bool {
    let is_own = ["pg_", "current_", "session_", "has_", "to_reg", "inet_"].iter().any(|start| name.starts_with(start));
    (is_own || ["version", "format_type"].contains(&name)) && find(name).is_some()
}

/// A call in SQLite's terms, if it is of one of these functions.
pub fn expanded(name: &str, arguments: &[String]) -> Option<String> {
    let mut pieces = find(name)?.2.split('{');
    let start = format!("({}", pieces.next()?);
    let filled = pieces.filter_map(|piece| piece.split_once('}')).fold(start, |text, (place, rest)| {
        let argument = place.parse().map_or(arguments.last(), |at: usize| arguments.get(at));
        format!("{text}({}){rest}", argument.map_or("NULL", String::as_str))
    });
    Some(filled + ")")
}

pub fn reserved_words() -> impl Iterator<Item = String> {
    let reserved =
        RESERVED_FOR_TABLE_ALIAS.iter().chain(RESERVED_FOR_COLUMN_ALIAS).map(|word| format!("{word:?}").to_lowercase());
    reserved
        .chain(["ilike", "user", "table", "column"].map(str::to_owned))
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
}

pub fn quote_ident(name: &str) -> String {
    static RESERVED: std::sync::LazyLock<Vec<String>> = std::sync::LazyLock::new(|| reserved_words().collect());
    let is_plain = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
    if is_plain && !RESERVED.iter().any(|word| word == name) {
        name.to_owned()
    } else {
        tidemill_model::syntax::identifier(name)
    }
}

fn type_oid(name: &str) -> Option<u32> {
    let item = name.trim_start_matches("pg_catalog.").trim_end_matches("[]");
    let known = TYPES.iter().find(|known| [known.name, known.long_name].contains(&item))?;
    Some(if name.ends_with("[]") { known.array_oid } else { known.oid })
}

/// The most items that `generate_series` gives.
const SERIES_MAX: i64 = 100_000;

pub fn register(database: &Connection) -> Result<()> {
    fn add<T: ToSql + 'static>(
        database: &Connection,
        name: &str,
        count: i32,
        function: fn(&Context<'_>) -> Option<T>,
    ) -> Result<()> {
        database
            .create_scalar_function(name, count, FunctionFlags::SQLITE_DETERMINISTIC, move |call| Ok(function(call)))
    }
    add(database, "format_type", 2, |call| types::long_name(call.get(0).ok()?, call.get(1).unwrap_or(-1)))?;
    add(database, "quote_ident", 1, |call| Some(quote_ident(call.get_raw(0).as_str().ok()?)))?;
    add(database, "_type_oid", 1, |call| type_oid(call.get_raw(0).as_str().ok()?))?;
    add(database, "_split", 2, |call| {
        let (text, mark) = (call.get_raw(0).as_str().ok()?, call.get_raw(1).as_str().ok()?);
        Some(serde_json::Value::from_iter(text.split(mark).filter(|_| !text.is_empty())).to_string())
    })?;
    add(database, "_series", 2, |call| {
        let (first, last) = (call.get::<i64>(0).ok()?, call.get::<i64>(1).ok()?);
        Some(serde_json::json!(Vec::from_iter(first..=last.min(first.saturating_add(SERIES_MAX)))).to_string())
    })?;
    // An array that is written as text becomes JSON, with its numbers as numbers.
    add(database, "_array", 1, |call| {
        let text = call.get_raw(0).as_str().ok()?;
        let item = |item: Option<String>| {
            item.as_deref().and_then(|text| text.parse::<i64>().ok()).map_or(item.into(), serde_json::Value::from)
        };
        Some(
            array_items(text)
                .map_or(text.to_owned(), |items| serde_json::Value::from_iter(items.into_iter().map(item)).to_string()),
        )
    })?;
    database.create_scalar_function("_matches", 2, FunctionFlags::SQLITE_DETERMINISTIC, |call| {
        let pattern =
            call.get_or_create_aux(1, |pattern| -> std::result::Result<_, Box<dyn std::error::Error + Send + Sync>> {
                Ok(pattern.as_str_or_null()?.map(regex::Regex::new).transpose()?)
            })?;
        Ok(call.get_raw(0).as_str().ok().zip(pattern.as_ref().as_ref()).map(|(text, pattern)| pattern.is_match(text)))
    })
}
