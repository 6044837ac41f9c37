//! One PostgreSQL table, view or query: what it is, and its rows.

use std::sync::Arc;

use parking_lot::Mutex;
use tidemill_model::range_query::RangeQuery;
use tidemill_model::{Cancel, Column, ColumnType, Error, Result, TableDef, find_column, suggestion};
use tidemill_storage::manifest::Fingerprint;

use super::Transaction;
use super::copy::Decoder;
use super::statements::{copy, finite, text_literal};
use super::types::Mapping;
use crate::predicate::value_of;
use crate::relation::overrides;
use crate::sql_text::{Origin, identifier};
use crate::{Estimate, Known, Predicate, Probe, Read, Reader, Sink, Slice};

/// A table of fewer 8 kB pages is read before a second connection is up.
const SLICED_PAGES_MIN: u64 = 1000;
/// The first version that scans a range of pages without scanning the others.
const PAGE_RANGES_VERSION: u32 = 140_000;
/// More parts than connections even out the late start of those that have yet to connect.
const PARTS_PER_READER: usize = 3;
const WORKERS: &str = "max_parallel_workers_per_gather";

pub(super) struct Table {
    transaction: Arc<Transaction>,
    pub origin: Origin,
    pub columns: Vec<Column>,
    /// Quoted.
    pub names: Vec<String>,
    pub mappings: Vec<Mapping>,
    found: Found,
}

/// What the catalog says of a table.
#[derive(Clone, Default)]
pub(super) struct Found {
    name: String,
    pages: u64,
    primary_key: Vec<String>,
    /// The columns that lead an index.
    indexed: Vec<String>,
}

/// Looks `from` up as it is written, and then as SQL would fold it.
fn find(transaction: &Transaction, from: &str) -> Result<Found> {
    let is_plain =
        from.chars().all(|c| c.is_alphanumeric() || "_.$".contains(c)) && !from.split('.').any(str::is_empty);
    let exact = match from.split_once('.') {
        _ if from.starts_with('"') || from.ends_with('"') => from.to_owned(),
        Some((schema, name)) => format!("{}.{}", identifier(schema), identifier(name)),
        None => identifier(from),
    };
    let folded = if is_plain && from.matches('.').count() < 2 { from } else { &exact };
    let table = format!("coalesce(to_regclass({}), to_regclass({}))", text_literal(&exact), text_literal(folded));
    // A primary key does not reach into the children of an inherited table.
    let rows = transaction.rows(&format!(
        "SELECT oid::regclass, CASE WHEN relkind IN ('r', 'm') THEN pg_relation_size(oid) / 8192 END, \
         relkind = 'r' AND relhassubclass FROM pg_class WHERE oid = {table}; \
         SELECT (SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = indkey[at]), at, indisprimary \
         FROM pg_index, generate_series(0, indnkeyatts - 1) at WHERE indrelid = {table} AND indkey[at] > 0 \
         AND (indisprimary OR (at = 0 AND indisvalid AND indpred IS NULL))"
    ))?;
    let Some(([name, pages, has_children], keys)) = rows.split_first().map(|(first, keys)| (first.as_slice(), keys))
    else {
        let tables = transaction.rows(
            "SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'v', 'm', 'p', 'f') \
             AND relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) LIMIT 10000",
        )?;
        let hint = suggestion(from.trim_start_matches("public."), tables.iter().flatten().map(String::as_str));
        return Err(Error::model(format!("the source has no table `{from}`: {hint}")));
    };
    let columns = |at: usize, wanted: &str| {
        keys.iter().filter(|key| key.get(at).is_some_and(|own| own == wanted)).map(|key| key[0].clone()).collect()
    };
    let primary_key = if has_children == "t" { Vec::new() } else { columns(2, "t") };
    Ok(Found { name: name.clone(), pages: pages.parse().unwrap_or(0), primary_key, indexed: columns(1, "0") })
}

impl Table {
    pub fn describe(transaction: Arc<Transaction>, definition: &TableDef, known: Known<'_>) -> Result<Self> {
        let found = definition.from.as_ref().map_or_else(
            || Ok(Found::default()),
            |from| {
                // A source that serves live queries is asked again and again, and the answer only steers speed.
                let known = transaction.server.tables.lock().get(from).cloned();
                known
                    .map_or_else(|| find(&transaction, from), Ok)
                    .inspect(|found| _ = transaction.server.tables.lock().insert(from.clone(), found.clone()))
            },
        )?;
        let mut origin = Origin::new(definition, found.name.clone())?;
        let everything = format!("SELECT * {}", origin.everything());
        let statement = transaction.with(|connection| connection.prepare(&everything, &transaction.cancel))?;
        let mut columns: Vec<_> =
            statement.columns().iter().map(|column| Column::new(column.name(), ColumnType::Text)).collect();
        let mut mappings = Vec::new();
        for ((given, described), column) in
            overrides(definition, &columns)?.into_iter().zip(statement.columns()).zip(&mut columns)
        {
            let own = Mapping::of(described.type_(), described.type_modifier());
            let mapping = given.filter(|kind| *kind != own.kind || own.is_bare_numeric).map_or(own, Mapping::cast_to);
            column.kind = mapping.kind.clone();
            column.learned = mapping.is_bare_numeric;
            column.comparable = match column.kind {
                ColumnType::Text => transaction.is_utf8,
                ColumnType::Binary | ColumnType::Interval | ColumnType::List(_) => false,
                _ => true,
            };
            mappings.push(mapping);
        }
        origin.range_column =
            definition.incremental.as_ref().and_then(|policy| find_column(&columns, &policy.column).ok());
        let names = columns.iter().map(|column| identifier(&column.name)).collect();
        let mut table = Self { transaction, origin, columns, names, mappings, found };
        table.learn_numerics(definition, known)?;
        Ok(table)
    }

    /// Gives each bare `numeric` that will be read a type that holds its values exactly.
    fn learn_numerics(&mut self, definition: &TableDef, known: Known<'_>) -> Result<()> {
        let mut unknown = Vec::new();
        for (at, column) in self.columns.iter_mut().enumerate().filter(|(_, column)| column.learned) {
            let stored = known.learned(&column.name);
            let is_chosen = definition.keeps_column(&column.name);
            column.kind = stored.unwrap_or(&column.kind).clone();
            if stored.map_or(is_chosen && known.columns.is_empty(), |_| known.relearn) {
                unknown.push(at);
            }
        }
        if unknown.is_empty() {
            return Ok(());
        }
        let measure = |at: &usize| {
            let value = self.mappings[*at].select(&self.names[*at]);
            [format!("scale({})", finite("v")), format!("abs({})", finite("v"))].map(|of| {
                match self.mappings[*at].kind {
                    ColumnType::List(_) => format!("max((SELECT max({of}) FROM unnest({value}) v))"),
                    _ => format!("max({})", of.replace('v', &value)),
                }
            })
        };
        let list = unknown.iter().flat_map(measure).collect::<Vec<_>>().join(", ");
        let row = self.transaction.rows(&format!("SELECT {list} {}", self.origin.everything()))?.concat();
        for (at, [scale, largest]) in unknown.into_iter().zip(row.as_chunks().0) {
            let least = if definition.has_live_rows() { crate::LIVE_DIGITS } else { (0, 0) };
            let whole_digits = largest.split('.').next().unwrap_or_default().trim_start_matches('0').len() as u32;
            let column = &mut self.columns[at];
            let needed = ColumnType::decimal_for(whole_digits.max(least.0), scale.parse().unwrap_or(0).max(least.1))
                .ok_or_else(|| {
                    let name = &column.name;
                    Error::at_source(format!(
                        "column `{name}` needs more than 76 digits; set types = {{ {name} = \"text\" }} or \"double\""
                    ))
                })?;
            let needed =
                if matches!(column.kind, ColumnType::List(_)) { ColumnType::List(Box::new(needed)) } else { needed };
            column.kind = known.learned(&column.name).map_or(needed.clone(), |stored| stored.widen(&needed));
        }
        Ok(())
    }

    /// Statements whose fingerprints add up to the probe's. With an index, NULL is asked for apart, since an OR
    /// keeps the server from walking the index, and a large probe is cut into ranges for several connections.
    fn probe_parts(&self, probe: &Probe) -> Vec<String> {
        let Column { name, kind, .. } = &self.columns[probe.column];
        if !self.found.indexed.contains(name) || self.mappings[probe.column].cast.is_some() {
            return vec![self.probe(probe, &probe.filter)];
        }
        let ranges = if probe.is_large { self.transaction.readers * PARTS_PER_READER } else { 1 };
        let cuts = probe.cuts.iter().step_by(probe.cuts.len().div_ceil(ranges).max(1)).skip(1).copied().map(Some);
        let bounds: Vec<Option<i64>> = [None].into_iter().chain(cuts).chain([None]).collect();
        let dated = probe.filter.given_null(probe.column, false);
        let within = |pair: &[Option<i64>]| dated.clone().and(Predicate::range(probe.column, kind, pair[0], pair[1]));
        let mut filters: Vec<Predicate> = bounds.windows(2).map(within).collect();
        filters.push(probe.filter.given_null(probe.column, true).and(Predicate::IsNull(probe.column)));
        filters.iter().filter(|filter| filter.may_pass(&|_| None)).map(|filter| self.probe(probe, filter)).collect()
    }
}

impl Reader for Table {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn primary_key(&self) -> &[String] {
        &self.found.primary_key
    }

    fn explain(&self, read: &Read) -> String {
        copy(&self.select(read))
    }

    fn read(&self, read: &Read, cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let columns = read.columns.iter().map(|at| (self.columns[*at].clone(), self.mappings[*at].is_uuid));
        let measures =
            read.measures.iter().map(|measure| (Column::new(measure.function.name(), measure.kind.clone()), false));
        let mut decoder = Decoder::new(columns.chain(measures).collect());
        self.transaction.with(|connection| connection.copy(&self.explain(read), &mut decoder, cancel, sink))?;
        Ok(decoder.replaced)
    }

    fn slices(&self, filter: &Predicate, wanted: usize) -> Result<Vec<Slice>> {
        if self.transaction.version < PAGE_RANGES_VERSION
            || self.found.pages < SLICED_PAGES_MIN
            || !filter.conjuncts().is_empty()
        {
            return Ok(Vec::new());
        }
        let start =
            |part: usize| if part == wanted { u64::MAX } else { self.found.pages * part as u64 / wanted as u64 };
        Ok((0..wanted).map(|part| Slice(start(part)..start(part + 1))).collect())
    }

    fn estimate(&self, ranges: &[Predicate]) -> Result<Option<Estimate>> {
        let explain =
            |range: &Predicate| format!("EXPLAIN {}; SELECT '';", self.select(&Read::new([0], range.clone())));
        let lines = self.transaction.rows(&ranges.iter().map(explain).collect::<String>())?.concat();
        let rows = |plan: &[String]| plan.first()?.split(" rows=").nth(1)?.split(' ').next()?.parse().ok();
        Ok(Some(Estimate {
            rows: lines.split(String::is_empty).take(ranges.len()).map(|plan| rows(plan).unwrap_or(1)).collect(),
            seeks: lines.iter().any(|line| line.contains("Index Cond")),
        }))
    }

    fn explain_probe(&self, probe: &Probe) -> Option<String> {
        Some(self.probe_parts(probe).join(";\n"))
    }

    fn fingerprints(&self, probe: &Probe, gate: &tidemill_storage::parallel::Gate) -> Result<Option<Vec<Fingerprint>>> {
        let (parts, found) = (self.probe_parts(probe), Mutex::new(vec![Fingerprint::default(); probe.buckets()]));
        let threads = if probe.is_large { self.transaction.readers } else { 1 };
        let statements: Vec<String> = match threads {
            1 => vec![parts.join("; ")],
            // The server's own workers would only compete with our connections.
            _ => parts
                .iter()
                .map(|part| format!("SET LOCAL {WORKERS} = 0; {part}; SET LOCAL {WORKERS} TO DEFAULT"))
                .collect(),
        };
        let statements = if parts.len() == 1 { parts } else { statements };
        tidemill_storage::parallel::map(&statements, threads, &self.transaction.cancel, |statement, _| {
            let rows = gate.pass(|| self.transaction.rows(statement))?;
            probe.add_rows(&rows, &mut found.lock())
        })?;
        Ok(Some(found.into_inner()))
    }

    fn hash_rows(&self, hashed: &[usize], values: &[arrow::array::ArrayRef]) -> Vec<u64> {
        crate::hash::hash_rows(values, |at| self.mappings[hashed[at]].is_uuid)
    }

    fn indexed(&self) -> Option<&[String]> {
        Some(&self.found.indexed)
    }

    fn poll(&self, sql: &str, column: usize, bounds: [i64; 2]) -> Result<String> {
        let [start, end] =
            bounds.map(|bound| self.literals(column, &value_of(&self.columns[column].kind, bound)).concat());
        let bound = RangeQuery::bind(sql, &start, &end).map_err(Error::model)?;
        Ok(self.transaction.rows(&format!("SELECT answer::text FROM ({bound}) AS answer"))?.concat().concat())
    }
}
