//! One table of such a database, and the SQL that it is sent. What the database might judge otherwise than tidemill
//! is not sent, or is judged again here.

use arrow::array::{Array, ArrayRef};
use tidemill_model::range_query::RangeQuery;
use tidemill_model::{Cancel, Column, ColumnType, Error, Result, TableDef, find_column};
use tidemill_storage::manifest::Fingerprint;
use tidemill_storage::parallel::Gate;

use super::{Described, Flavor, Transaction};
use crate::predicate::{scan_and_filter, value_of};
use crate::relation::overrides;
use crate::sql_text::{Dialect, Origin, condition, value_texts};
use crate::{Comparison, Function, Known, Predicate, Probe, Read, Reader, Sink, Term, hash};

/// Keys in one statement. More are found by reading the table.
const LISTED_KEYS_MAX: usize = 2000;

/// The statements of a table, apart from its connection.
pub(super) struct Statements {
    flavor: &'static dyn Flavor,
    origin: Origin,
    columns: Vec<Column>,
    /// Quoted.
    names: Vec<String>,
    selected: Vec<&'static str>,
    /// For each column, whether the database's own type is the one that is read.
    is_native: Vec<bool>,
}

pub(super) struct Table {
    transaction: Transaction,
    sql: Statements,
    primary_key: Vec<String>,
    indexed: Vec<String>,
}

/// `sales`, `dbo.sales` or `[my schema].[a.b]`.
fn name_parts(from: &str) -> Vec<String> {
    let (mut parts, mut is_quoted) = (vec![String::new()], false);
    for c in from.chars() {
        match c {
            '"' | '`' | '[' | ']' => is_quoted = !is_quoted,
            '.' if !is_quoted => parts.push(String::new()),
            c => parts.last_mut().into_iter().for_each(|part| part.push(c)),
        }
    }
    parts
}

pub(super) fn origin(flavor: &dyn Flavor, definition: &TableDef) -> Result<Origin> {
    let parts = name_parts(definition.from.as_deref().unwrap_or_default());
    Origin::new(definition, Vec::from_iter(parts.iter().map(|part| flavor.identifier(part))).join("."))
}

impl Statements {
    pub fn new(flavor: &'static dyn Flavor, definition: &TableDef, described: Vec<Described>) -> Result<Self> {
        let (mut columns, selected): (Vec<Column>, _) =
            described.into_iter().map(|own| (own.column, own.selected)).unzip();
        let (mut origin, mut is_native) = (origin(flavor, definition)?, Vec::new());
        for (given, column) in overrides(definition, &columns)?.into_iter().zip(&mut columns) {
            let given = given.filter(|kind| *kind != column.kind || column.learned);
            is_native.push(given.is_none());
            given.into_iter().for_each(|kind| *column = Column::new(&column.name, kind));
        }
        origin.range_column =
            definition.incremental.as_ref().and_then(|policy| find_column(&columns, &policy.column).ok());
        Ok(Self {
            names: columns.iter().map(|column| flavor.identifier(&column.name)).collect(),
            flavor,
            origin,
            columns,
            selected,
            is_native,
        })
    }

    fn is_ordered(&self, column: usize) -> bool {
        let Column { kind, comparable, .. } = &self.columns[column];
        self.is_native[column] && (*comparable || kind.is_integer() || kind.is_moment())
    }

    /// The database may have finer digits than were read, and then only half-open ranges mean the same to both.
    fn may_be_cut(&self, column: usize) -> bool {
        let Column { kind, comparable, .. } = &self.columns[column];
        !comparable && matches!(kind, ColumnType::Timestamp | ColumnType::TimestampTz)
    }

    fn takes(&self, predicate: &Predicate) -> bool {
        match predicate {
            Predicate::In(columns, values) => {
                values[0].len() <= LISTED_KEYS_MAX
                    && columns.iter().all(|at| {
                        self.is_ordered(*at) && !self.may_be_cut(*at)
                            || self.is_native[*at] && self.columns[*at].kind == ColumnType::Text
                    })
            }
            Predicate::And(parts) | Predicate::Or(parts) => parts.iter().all(|part| self.takes(part)),
            Predicate::Not(inner) => self.takes(inner),
            Predicate::IsNull(column) | Predicate::Compare(column, Comparison::Less | Comparison::AtLeast, _) => {
                self.is_ordered(*column)
            }
            Predicate::Compare(column, ..) => self.is_ordered(*column) && !self.may_be_cut(*column),
        }
    }

    /// What is left to test here. A list of keys is tested on both sides, since the database's test is only as strict
    /// as its collation.
    fn rest(&self, filter: &Predicate) -> Predicate {
        filter.keeping(|part| !self.takes(part) || matches!(part, Predicate::In(..)))
    }

    fn value(&self, column: usize, written: &str) -> String {
        self.selected[column].replace("{}", written)
    }

    fn exact(&self, column: usize) -> String {
        self.flavor.exact(&self.columns[column].kind, &self.value(column, &self.names[column]))
    }

    fn literals(&self, column: usize, values: &ArrayRef) -> Vec<Option<String>> {
        value_texts(values)
            .into_iter()
            .map(|text| Some(self.flavor.literal(&self.columns[column].kind, &text?)))
            .collect()
    }

    fn term(&self, term: &Term, is_operand: bool) -> String {
        match term {
            Term::Column(column) if is_operand && self.columns[*column].kind.is_integer() => {
                self.flavor.widened(&self.exact(*column))
            }
            Term::Column(column) => self.exact(*column),
            Term::Number(number) => format!("({number})"),
            Term::Null => "NULL".to_owned(),
            Term::Arithmetic(left, operator, right) => {
                format!("({} {operator} {})", self.term(left, true), self.term(right, true))
            }
            Term::If(test, then, otherwise) => {
                let test = condition(self, &test.negations_inward(), &|column| self.names[column].clone());
                format!(
                    "CASE WHEN {test} THEN {} ELSE {} END",
                    self.term(then, is_operand),
                    self.term(otherwise, is_operand)
                )
            }
        }
    }

    fn rows(&self, filter: &Predicate) -> String {
        self.origin.rows(self, &self.names, &filter.keeping(|part| self.takes(part)).negations_inward(), None)
    }

    pub fn select(&self, columns: &[usize], read: &Read) -> String {
        let is_grouped = !read.measures.is_empty();
        let keys: Vec<String> = columns
            .iter()
            .map(|at| if is_grouped { self.exact(*at) } else { self.value(*at, &self.names[*at]) })
            .collect();
        let measures = read.measures.iter().map(|measure| {
            let argument = if matches!((measure.function, &measure.argument), (Function::Count, Term::Number(_))) {
                "*".to_owned()
            } else {
                self.term(&measure.argument, false)
            };
            self.flavor.aggregate(measure.function, &argument, &measure.kind)
        });
        let list = keys
            .iter()
            .cloned()
            .chain(measures)
            .reduce(|list, item| format!("{list}, {item}"))
            .unwrap_or("1".to_owned());
        let groups =
            if is_grouped && !keys.is_empty() { format!(" GROUP BY {}", keys.join(", ")) } else { String::new() };
        let rest = self.rows(&read.filter) + &groups;
        match read.limit.filter(|_| self.rest(&read.filter).conjuncts().is_empty()) {
            Some(limit) => self.flavor.limited(&list, &rest, limit),
            None => format!("SELECT {list} {rest}"),
        }
    }

    fn row_hash(&self, hashed: &[usize]) -> Option<String> {
        let columns: Option<Vec<_>> =
            hashed.iter().map(|at| self.is_native[*at].then(|| (self.exact(*at), &self.columns[*at].kind))).collect();
        self.flavor.row_hash(&columns?)
    }

    /// Finds a value's bucket by halving `cuts`, of which `first` lie before these.
    fn bucket(&self, column: usize, cuts: &[i64], first: usize) -> String {
        let middle = cuts.len() / 2;
        let Some(cut) = cuts.get(middle) else { return first.to_string() };
        let literal = self
            .literals(column, &value_of(&self.columns[column].kind, *cut))
            .into_iter()
            .flatten()
            .collect::<String>();
        let (below, above) =
            (self.bucket(column, &cuts[..middle], first), self.bucket(column, &cuts[middle + 1..], first + middle + 1));
        format!("CASE WHEN {} < {literal} THEN {below} ELSE {above} END", self.value(column, &self.names[column]))
    }

    fn probe(&self, probe: &Probe) -> Option<String> {
        let hash =
            self.row_hash(&probe.hashed).filter(|_| self.is_ordered(probe.column) && self.takes(&probe.filter))?;
        let (is_null, bucket) =
            (self.is_null(probe.column, &self.names[probe.column]), self.bucket(probe.column, &probe.cuts, 0));
        Some(format!(
            "SELECT CASE WHEN {is_null} THEN {} ELSE {bucket} END, count(*), sum({hash}) {} GROUP BY 1",
            probe.bucket(None),
            self.rows(&probe.filter)
        ))
    }

    fn least_date(&self, column: usize) -> Option<&'static str> {
        self.flavor.least_date().filter(|_| self.columns[column].kind.is_moment())
    }
}

impl Dialect for Statements {
    fn is_null(&self, column: usize, written: &str) -> String {
        self.least_date(column)
            .map_or_else(|| format!("{written} IS NULL"), |least| format!("({written} IS NULL OR {written} < {least})"))
    }

    /// Dates and numbers are compared bare, so that an index serves.
    fn compare(&self, column: usize, written: &str, how: Comparison, value: &ArrayRef) -> String {
        let (kind, written) = (&self.columns[column].kind, self.value(column, written));
        let literal = self.literals(column, value).pop().flatten().unwrap_or("NULL".to_owned());
        match self.least_date(column).filter(|_| matches!(how, Comparison::Less | Comparison::AtMost)) {
            _ if *kind == ColumnType::Text => {
                format!("{} {} {}", self.flavor.exact(kind, &written), how.symbol(), self.flavor.exact(kind, &literal))
            }
            Some(least) => format!("({written} {} {literal} AND {written} >= {least})", how.symbol()),
            None => format!("{written} {} {literal}", how.symbol()),
        }
    }

    fn is_in(&self, columns: &[usize], written: &[String], values: &[ArrayRef]) -> String {
        let each = columns.iter().zip(written).zip(values).map(|((column, written), values)| {
            let (kind, own) = (&self.columns[*column].kind, self.value(*column, written));
            // Other text may not convert to the column's character set.
            let is_plain =
                *kind != ColumnType::Text || value_texts(values).iter().flatten().all(|text| text.is_ascii());
            let exact = |sql: String| if is_plain { sql } else { self.flavor.exact(kind, &sql) };
            let listed =
                std::collections::BTreeSet::from_iter(self.literals(*column, values).into_iter().flatten().map(exact));
            let list =
                (!listed.is_empty()).then(|| format!("{} IN ({})", exact(own), Vec::from_iter(listed).join(", ")));
            let nulls = (values.null_count() > 0).then(|| self.is_null(*column, written));
            format!(
                "({})",
                list.into_iter().chain(nulls).reduce(|a, b| format!("{a} OR {b}")).unwrap_or("1 = 0".to_owned())
            )
        });
        format!("({})", each.collect::<Vec<_>>().join(" AND "))
    }
}

impl Table {
    pub fn describe(transaction: Transaction, definition: &TableDef, known: Known<'_>) -> Result<Self> {
        let (flavor, everything) = (transaction.flavor, origin(transaction.flavor, definition)?.everything());
        let mut sql = Statements::new(
            flavor,
            definition,
            transaction.with(|link| link.describe(&everything, &transaction.cancel))?,
        )?;
        for at in (0..sql.columns.len())
            .filter(|at| sql.columns[*at].learned && definition.keeps_column(&sql.columns[*at].name))
            .collect::<Vec<_>>()
        {
            let stored = known.learned(&sql.columns[at].name);
            sql.columns[at].kind = match stored {
                Some(stored) if !known.relearn => stored.clone(),
                _ => {
                    let found = Self::learn(
                        &transaction,
                        &format!("SELECT DISTINCT {} {everything}", sql.names[at]),
                        definition,
                    )?;
                    stored.map_or(found.clone(), |stored| stored.widen(&found))
                }
            };
        }
        let keys = definition.from.as_ref().and_then(|from| flavor.keys_query(&name_parts(from)));
        let keys = keys.map(|query| transaction.texts(&query)).transpose()?.unwrap_or_default();
        let named = |at: usize| {
            keys.iter().filter(|key| key.get(at).is_some_and(|own| own == "1")).map(|key| key[0].clone()).collect()
        };
        Ok(Self { primary_key: named(2), indexed: named(1), transaction, sql })
    }

    /// A decimal type for numbers that the driver gives as text.
    fn learn(transaction: &Transaction, sql: &str, definition: &TableDef) -> Result<ColumnType> {
        use arrow::array::AsArray;
        let mut digits = if definition.has_live_rows() { crate::LIVE_DIGITS } else { (0, 0) };
        let sink = &mut |batch: arrow::array::RecordBatch| {
            for number in batch
                .column(0)
                .as_string_view()
                .iter()
                .flatten()
                .filter_map(|text| crate::text_values::number(text, b'.'))
            {
                digits = (digits.0.max(number.whole_digits), digits.1.max(number.scale));
            }
            Ok(())
        };
        transaction.with(|link| link.read(sql, &[Column::new("", ColumnType::Text)], &transaction.cancel, sink))?;
        Ok(ColumnType::decimal_for(digits.0, digits.1).unwrap_or(ColumnType::Text))
    }
}

impl Reader for Table {
    fn columns(&self) -> &[Column] {
        &self.sql.columns
    }

    fn primary_key(&self) -> &[String] {
        &self.primary_key
    }

    fn indexed(&self) -> Option<&[String]> {
        self.sql.flavor.references_query().map(|_| &self.indexed[..])
    }

    fn warnings(&self) -> Vec<String> {
        self.transaction.warnings.clone()
    }

    fn explain(&self, read: &Read) -> String {
        self.sql.select(&read.columns, read)
    }

    fn read(&self, read: &Read, cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        let fetch = |columns: &[usize], sink: Sink<'_>| {
            let measures =
                read.measures.iter().map(|measure| Column::new(measure.function.name(), measure.kind.clone()));
            let described: Vec<Column> =
                columns.iter().map(|at| self.sql.columns[*at].clone()).chain(measures).collect();
            self.transaction.with(|link| link.read(&self.sql.select(columns, read), &described, cancel, sink))
        };
        let (rest, mut replaced) = (self.sql.rest(&read.filter), Vec::new());
        match (rest.conjuncts().is_empty(), read.measures.is_empty()) {
            (true, _) => fetch(&read.columns, sink),
            (false, true) => {
                scan_and_filter(read, &rest, sink, |columns, sink| fetch(columns, sink).map(|counts| replaced = counts))
                    .map(|_| replaced)
            }
            (false, false) => Err(Error::bug("a grouped read has a condition that the source cannot test")),
        }
    }

    fn explain_probe(&self, probe: &Probe) -> Option<String> {
        self.sql.probe(probe)
    }

    fn fingerprints(&self, probe: &Probe, gate: &Gate) -> Result<Option<Vec<Fingerprint>>> {
        let Some(sql) = self.sql.probe(probe) else { return Ok(None) };
        let mut found = vec![Fingerprint::default(); probe.buckets()];
        probe.add_rows(&gate.pass(|| self.transaction.texts(&sql))?, &mut found).map(|()| Some(found))
    }

    fn hash_rows(&self, hashed: &[usize], values: &[ArrayRef]) -> Vec<u64> {
        if self.sql.row_hash(hashed).is_some() {
            self.sql.flavor.hash_rows(values)
        } else {
            hash::hash_rows(values, |_| false)
        }
    }

    fn poll(&self, sql: &str, column: usize, bounds: [i64; 2]) -> Result<String> {
        let [from, to] = bounds.map(|bound| {
            self.sql
                .literals(column, &value_of(&self.sql.columns[column].kind, bound))
                .pop()
                .flatten()
                .unwrap_or_default()
        });
        Ok(format!("{:?}", self.transaction.texts(&RangeQuery::bind(sql, &from, &to).map_err(Error::model)?)?))
    }
}
