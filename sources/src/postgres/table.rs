//! One PostgreSQL table, view or query: what it is, and its rows.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{Decimal128Type, Int64Type};
use tidemill_model::range_query::RangeQuery;
use tidemill_model::{Cancel, Column, ColumnType, Error, Result, TableDef, find_column, suggestion};
use tidemill_storage::manifest::Fingerprint;
use tidemill_storage::values::optional_ints;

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
/// Live rows arrive between refreshes, so their decimals get digits to spare.
const LIVE_DIGITS: (u32, u32) = (19, 9);

pub(super) struct Table {
    transaction: Arc<Transaction>,
    pub origin: Origin,
    pub columns: Vec<Column>,
    /// Quoted.
    pub names: Vec<String>,
    pub mappings: Vec<Mapping>,
    primary_key: Vec<String>,
    pages: u64,
}

#[derive(Default)]
struct Found {
    name: String,
    pages: u64,
    primary_key: Vec<String>,
}

/// Looks `from` up as it is written, and then as SQL would fold it.
fn find(transaction: &Transaction, from: &str) -> Result<Found> {
    let is_plain = from.chars().all(|c| c.is_alphanumeric() || "_.$".contains(c)) && !from.split('.').any(str::is_empty);
    let exact = match from.split_once('.') {
        _ if from.starts_with('"') || from.ends_with('"') => from.to_owned(),
        Some((schema, name)) => format!("{}.{}", identifier(schema), identifier(name)),
        None => identifier(from),
    };
    let folded = if is_plain && from.matches('.').count() < 2 { from } else { &exact };
    // A primary key does not reach into the children of an inherited table.
    let rows = transaction.rows(&format!(
        "SELECT c.oid::regclass, CASE WHEN c.relkind IN ('r', 'm') THEN pg_relation_size(c.oid) / 8192 END, \
         unnest(coalesce((SELECT array(SELECT (SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = k) \
         FROM unnest(conkey) k) FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p' \
         AND NOT (c.relkind = 'r' AND c.relhassubclass)), '{{NULL}}')) \
         FROM pg_class c WHERE c.oid = coalesce(to_regclass({}), to_regclass({}))",
        text_literal(&exact),
        text_literal(folded)
    ))?;
    let Some([name, pages, _]) = rows.first().map(Vec::as_slice) else {
        let tables = transaction.rows(
            "SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'v', 'm', 'p', 'f') \
             AND relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) LIMIT 10000",
        )?;
        let hint = suggestion(from.trim_start_matches("public."), tables.iter().flatten().map(String::as_str));
        return Err(Error::model(format!("the source has no table `{from}`: {hint}")));
    };
    let primary_key = rows.iter().filter_map(|row| row.get(2).filter(|column| !column.is_empty()).cloned()).collect();
    Ok(Found { name: name.clone(), pages: pages.parse().unwrap_or(0), primary_key })
}

impl Table {
    pub fn describe(transaction: Arc<Transaction>, definition: &TableDef, known: Known<'_>) -> Result<Self> {
        let found = definition.from.as_ref().map_or_else(|| Ok(Found::default()), |from| find(&transaction, from))?;
        let mut origin = Origin::new(definition, found.name)?;
        let everything = format!("SELECT * {}", origin.everything());
        let statement = transaction.with(|connection| connection.prepare(&everything, &transaction.cancel))?;
        let mut columns: Vec<_> = statement.columns().iter().map(|column| Column::new(column.name(), ColumnType::Text)).collect();
        let mut mappings = Vec::new();
        for ((given, described), column) in overrides(definition, &columns)?.into_iter().zip(statement.columns()).zip(&mut columns) {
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
        origin.range_column = definition.incremental.as_ref().and_then(|policy| find_column(&columns, &policy.column).ok());
        let names = columns.iter().map(|column| identifier(&column.name)).collect();
        let mut table = Self { transaction, origin, columns, names, mappings, primary_key: found.primary_key, pages: found.pages };
        table.learn_numerics(definition, known)?;
        Ok(table)
    }

    /// Gives each bare `numeric` that will be read a type that holds its values exactly.
    fn learn_numerics(&mut self, definition: &TableDef, known: Known<'_>) -> Result<()> {
        let mut unknown = Vec::new();
        for (at, column) in self.columns.iter_mut().enumerate().filter(|(_, column)| column.learned) {
            let stored = known.learned(&column.name);
            let is_chosen = definition.columns.as_ref().is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(&column.name)));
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
            [format!("scale({})", finite("v")), format!("abs({})", finite("v"))].map(|of| match self.mappings[*at].kind {
                ColumnType::List(_) => format!("max((SELECT max({of}) FROM unnest({value}) v))"),
                _ => format!("max({})", of.replace('v', &value)),
            })
        };
        let list = unknown.iter().flat_map(measure).collect::<Vec<_>>().join(", ");
        let row = self.transaction.rows(&format!("SELECT {list} {}", self.origin.everything()))?.concat();
        for (at, [scale, largest]) in unknown.into_iter().zip(row.as_chunks().0) {
            let least = if definition.has_live_rows() { LIVE_DIGITS } else { (0, 0) };
            let whole_digits = largest.split('.').next().unwrap_or_default().trim_start_matches('0').len() as u32;
            let column = &mut self.columns[at];
            let needed = ColumnType::decimal_for(whole_digits.max(least.0), scale.parse().unwrap_or(0).max(least.1)).ok_or_else(|| {
                let name = &column.name;
                Error::at_source(format!("column `{name}` needs more than 76 digits; set types = {{ {name} = \"text\" }} or \"double\""))
            })?;
            let needed = if matches!(column.kind, ColumnType::List(_)) { ColumnType::List(Box::new(needed)) } else { needed };
            column.kind = known.learned(&column.name).map_or(needed.clone(), |stored| stored.widen(&needed));
        }
        Ok(())
    }

    fn copy(&self, select: &str, columns: Vec<(Column, bool)>, cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let mut decoder = Decoder::new(columns);
        self.transaction.with(|connection| connection.copy(&copy(select), &mut decoder, cancel, sink))?;
        Ok(decoder.replaced)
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
        copy(&self.select(read))
    }

    fn read(&self, read: &Read, cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let columns = read.columns.iter().map(|at| (self.columns[*at].clone(), self.mappings[*at].is_uuid));
        let measures = read.measures.iter().map(|measure| (Column::new(measure.function.name(), measure.kind.clone()), false));
        self.copy(&self.select(read), columns.chain(measures).collect(), cancel, sink)
    }

    fn slices(&self, filter: &Predicate, wanted: usize) -> Result<Vec<Slice>> {
        if self.transaction.version < PAGE_RANGES_VERSION || self.pages < SLICED_PAGES_MIN || !filter.conjuncts().is_empty() {
            return Ok(Vec::new());
        }
        let start = |part: usize| if part == wanted { u64::MAX } else { self.pages * part as u64 / wanted as u64 };
        Ok((0..wanted).map(|part| Slice(start(part)..start(part + 1))).collect())
    }

    fn estimate(&self, ranges: &[Predicate]) -> Result<Option<Estimate>> {
        let explain = |range: &Predicate| format!("EXPLAIN {}; SELECT '';", self.select(&Read::new([0], range.clone())));
        let lines = self.transaction.rows(&ranges.iter().map(explain).collect::<String>())?.concat();
        let rows = |plan: &[String]| plan.first()?.split(" rows=").nth(1)?.split(' ').next()?.parse().ok();
        Ok(Some(Estimate {
            rows: lines.split(String::is_empty).take(ranges.len()).map(|plan| rows(plan).unwrap_or(1)).collect(),
            seeks: lines.iter().any(|line| line.contains("Index Cond")),
        }))
    }

    fn explain_probe(&self, probe: &Probe) -> Option<String> {
        Some(copy(&self.probe(probe)))
    }

    fn fingerprints(&self, probe: &Probe) -> Result<Option<Vec<Fingerprint>>> {
        let by_value = self.groups_by_value(probe);
        let kinds = [if by_value { ColumnType::Date } else { ColumnType::Integer }, ColumnType::BigInt, ColumnType::Decimal { precision: 38, scale: 0 }];
        let mut found = vec![Fingerprint::default(); probe.buckets()];
        let columns = kinds.map(|kind| (Column::new("fingerprint", kind), false)).into();
        self.copy(&self.probe(probe), columns, &self.transaction.cancel, &mut |batch| {
            let (counts, sums) = (batch.column(1).as_primitive::<Int64Type>(), batch.column(2).as_primitive::<Decimal128Type>());
            for (row, group) in optional_ints(batch.column(0))?.enumerate() {
                let bucket = group.filter(|_| !by_value).map_or_else(|| probe.bucket(group), |bucket| bucket as usize);
                let bucket = found.get_mut(bucket).ok_or_else(|| Error::at_source("the server gave an unknown bucket"))?;
                *bucket = *bucket + Fingerprint { rows: counts.value(row) as u64, sum: sums.value(row) as u64 };
            }
            Ok(())
        })?;
        Ok(Some(found))
    }

    fn hashes_as_uuid(&self, column: usize) -> bool {
        self.mappings[column].is_uuid
    }

    fn poll(&self, sql: &str, column: usize, bounds: [i64; 2]) -> Result<String> {
        let [start, end] = bounds.map(|bound| self.literals(column, &value_of(&self.columns[column].kind, bound)).concat());
        let bound = RangeQuery::bind(sql, &start, &end).map_err(Error::model)?;
        Ok(self.transaction.rows(&format!("SELECT answer::text FROM ({bound}) AS answer"))?.concat().concat())
    }
}
