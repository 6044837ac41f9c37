//! The SQL that a PostgreSQL table is sent.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef};
use tidemill_model::ColumnType;

use super::table::Table;
use crate::predicate::value_of;
use crate::sql_text::{Dialect, condition, quoted, value_texts};
use crate::{Comparison, Function, Predicate, Probe, Read, Slice, Term, hash};

/// Right whatever `standard_conforming_strings` is.
pub(super) fn text_literal(text: &str) -> String {
    if text.contains('\\') { format!("E{}", quoted(&text.replace('\\', "\\\\"))) } else { quoted(text) }
}

/// NaN and the infinities are stored as NULL, so the server must count them as NULL too.
pub(super) fn finite(numeric: &str) -> String {
    format!("CASE WHEN {numeric} * 0 = 0 THEN {numeric} END")
}

pub(super) fn copy(select: &str) -> String {
    format!("COPY ({select}) TO STDOUT (FORMAT binary)")
}

impl Table {
    pub(super) fn literals(&self, column: usize, values: &ArrayRef) -> Vec<String> {
        let kind = &self.columns[column].kind;
        let literal = |text: String| match kind {
            ColumnType::Text => text_literal(&text),
            ColumnType::Binary => format!("decode({}, 'hex')", quoted(&text)),
            _ if kind.is_integer() || matches!(kind, ColumnType::Decimal { .. }) => text,
            _ => format!("{} {}", kind.to_string().to_uppercase(), quoted(text.trim_start_matches('+'))),
        };
        value_texts(values).into_iter().map(|text| text.map_or_else(|| "NULL".to_owned(), literal)).collect()
    }

    /// The column, so that the server compares and groups it as tidemill does.
    fn comparable(&self, column: usize, written: &str) -> String {
        let mapping = &self.mappings[column];
        match mapping.kind {
            ColumnType::Text if mapping.is_uuid => format!("{written}::text COLLATE \"C\""),
            ColumnType::Text => format!("{} COLLATE \"C\"", mapping.select(written)),
            ColumnType::Decimal { .. } if mapping.is_bare_numeric => finite(&mapping.select(written)),
            // With a declared precision there are no infinities.
            ColumnType::Decimal { .. } => format!("nullif({}, 'NaN')", mapping.select(written)),
            _ => mapping.select(written),
        }
    }

    fn term(&self, term: &Term, is_operand: bool) -> String {
        match term {
            Term::Column(column) if is_operand && self.columns[*column].kind.is_integer() => {
                format!("{}::int8", self.comparable(*column, &self.names[*column]))
            }
            Term::Column(column) => self.comparable(*column, &self.names[*column]),
            Term::Number(number) => format!("({number})"),
            Term::Null => "NULL".to_owned(),
            Term::Arithmetic(left, operator, right) => {
                format!("({} {operator} {})", self.term(left, true), self.term(right, true))
            }
            Term::If(test, then, otherwise) => format!(
                "CASE WHEN {} THEN {} ELSE {} END",
                condition(self, test, &|column| self.names[column].clone()),
                self.term(then, is_operand),
                self.term(otherwise, is_operand)
            ),
        }
    }

    pub(super) fn select(&self, read: &Read) -> String {
        let is_grouped = !read.measures.is_empty();
        let columns = read.columns.iter().map(|&column| match &self.mappings[column] {
            mapping if is_grouped && mapping.kind == ColumnType::Text && !mapping.is_uuid => {
                self.comparable(column, &self.names[column])
            }
            mapping => mapping.select(&self.names[column]),
        });
        let measures = read.measures.iter().map(|measure| {
            let argument = self.term(&measure.argument, false);
            match (measure.function, &measure.kind) {
                (Function::Count, _) if matches!(measure.argument, Term::Number(_)) => "count(*)".to_owned(),
                (Function::Sum, ColumnType::Double) => format!("sum(({argument})::float8)"),
                // A cast with a scale would round.
                (function, ColumnType::Decimal { .. }) => format!("{}({argument})::numeric", function.name()),
                (function, kind) => format!("{}({argument})::{kind}", function.name()),
            }
        });
        let pages = read.slice.as_ref().map(|Slice(pages)| match pages.end {
            u64::MAX => format!("ctid >= '({},0)'", pages.start),
            end => format!("ctid >= '({},0)' AND ctid < '({end},0)'", pages.start),
        });
        let list = columns.chain(measures).collect::<Vec<_>>().join(", ");
        let mut select = format!("SELECT {list} {}", self.origin.rows(self, &self.names, &read.filter, pages));
        if is_grouped && !read.columns.is_empty() {
            select += &format!(
                " GROUP BY {}",
                (1..=read.columns.len()).map(|at| at.to_string()).collect::<Vec<_>>().join(", ")
            );
        }
        select + &read.limit.map_or(String::new(), |limit| format!(" LIMIT {limit}"))
    }

    /// The server's side of [`hash::hash_rows`].
    fn column_hash(&self, column: usize, position: usize) -> String {
        let mapping = &self.mappings[column];
        let value = mapping.select(&self.names[column]);
        let (function, argument) = match mapping.kind {
            ColumnType::Boolean => ("hashint4extended", format!("{value}::int4")),
            ColumnType::SmallInt | ColumnType::Integer => ("hashint4extended", value),
            ColumnType::BigInt => ("hashint8extended", value),
            ColumnType::Real | ColumnType::Double => ("hashfloat8extended", value),
            ColumnType::Date => ("timestamp_hash_extended", format!("{value}::timestamp")),
            ColumnType::Timestamp => ("timestamp_hash_extended", value),
            ColumnType::TimestampTz => ("timestamp_hash_extended", format!("{value} AT TIME ZONE INTERVAL '0'")),
            ColumnType::Time => ("time_hash_extended", value),
            ColumnType::Interval => ("interval_hash_extended", value),
            ColumnType::Text if mapping.is_uuid => ("uuid_hash_extended", value),
            ColumnType::Decimal { .. } => {
                ("hashtextextended", format!("trim_scale({})::text", self.comparable(column, &self.names[column])))
            }
            ColumnType::Binary => ("hashtextextended", format!("encode({value}, 'hex')")),
            ColumnType::Text | ColumnType::List(_) => ("hashtextextended", format!("{value}::text COLLATE \"C\"")),
        };
        format!("coalesce({function}({argument}, {}), {})", hash::seed(position), hash::null_hash(position))
    }

    /// Selects a bucket, a count and a sum for the rows that pass `filter`.
    pub(super) fn probe(&self, probe: &Probe, filter: &Predicate) -> String {
        let (value, kind) =
            (self.mappings[probe.column].select(&self.names[probe.column]), &self.columns[probe.column].kind);
        let cuts: Vec<String> =
            probe.cuts.iter().flat_map(|cut| value_texts(&value_of(kind, *cut))).flatten().collect();
        let wide = if kind.is_integer() { &ColumnType::BigInt } else { kind };
        let bucket = format!(
            "width_bucket({value}::{wide}, '{{{}}}'::{wide}[])",
            cuts.iter().map(|cut| cut.trim_start_matches('+')).collect::<Vec<_>>().join(",")
        );
        let hashes: Vec<String> =
            probe.hashed.iter().enumerate().map(|(position, column)| self.column_hash(*column, position)).collect();
        // Days are few, and grouping by them is quicker than searching for each row's bucket.
        let group = if *kind == ColumnType::Date { &value } else { "1" };
        let rows = self.origin.rows(self, &self.names, filter, None);
        format!("SELECT {bucket}, count(*), sum(hashint8extended({}, 0)) {rows} GROUP BY {group}", hashes.join(" # "))
    }
}

impl Dialect for Table {
    fn is_null(&self, column: usize, written: &str) -> String {
        match self.columns[column].kind {
            ColumnType::Decimal { .. } => format!("{} IS NULL", self.comparable(column, written)),
            _ => format!("{} IS NULL", self.mappings[column].select(written)),
        }
    }

    fn compare(&self, column: usize, written: &str, how: Comparison, value: &ArrayRef) -> String {
        let literal = self.literals(column, value).concat();
        let exact = format!("{} {} {literal}", self.comparable(column, written), how.symbol());
        let mapping = &self.mappings[column];
        let is_uuid =
            || uuid::Uuid::try_parse(literal.trim_matches('\'')).is_ok_and(|uuid| quoted(&uuid.to_string()) == literal);
        match (&mapping.kind, how) {
            // The column's own comparison lets at least the same rows through, and can use an index.
            (ColumnType::Text, Comparison::Equal) if mapping.cast.is_none() && (!mapping.is_uuid || is_uuid()) => {
                format!("({written} = {literal} AND {exact})")
            }
            _ => exact,
        }
    }

    fn is_in(&self, columns: &[usize], written: &[String], values: &[ArrayRef]) -> String {
        let selected: Vec<String> =
            columns.iter().zip(written).map(|(column, written)| self.mappings[*column].select(written)).collect();
        let literals: Vec<Vec<String>> =
            columns.iter().zip(values).map(|(column, values)| self.literals(*column, values)).collect();
        let cast = |at: usize| if self.mappings[columns[at]].is_uuid { "::uuid" } else { "" };
        let literal = |at: usize, row: usize| format!("{}{}", literals[at][row], cast(at));
        let count = values.first().map_or(0, |values| values.len());
        // IN never matches NULL, so rows are listed by which of their columns have values.
        let mut lists = BTreeMap::<Vec<usize>, Vec<String>>::new();
        for row in 0..count {
            let given: Vec<usize> = (0..columns.len()).filter(|at| values[*at].is_valid(row)).collect();
            let listed = given.iter().map(|at| literal(*at, row)).collect::<Vec<_>>().join(", ");
            lists.entry(given).or_default().push(format!("({listed})"));
        }
        let alternative = |(given, rows): (Vec<usize>, Vec<String>)| {
            let nulls =
                (0..columns.len()).filter(|at| !given.contains(at)).map(|at| format!("{} IS NULL", selected[at]));
            let names = given.iter().map(|at| selected[*at].as_str()).collect::<Vec<_>>().join(", ");
            nulls
                .chain((!given.is_empty()).then(|| format!("({names}) IN (VALUES {})", rows.join(", "))))
                .collect::<Vec<_>>()
                .join(" AND ")
        };
        format!("({})", lists.into_iter().map(alternative).collect::<Vec<_>>().join(" OR "))
    }
}
