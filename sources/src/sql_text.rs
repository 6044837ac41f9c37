//! SQL text that the database connectors share. Names and values are always quoted here.

use arrow::array::ArrayRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use tidemill_model::range_query::RangeQuery;
pub(crate) use tidemill_model::syntax::{identifier, quoted};
use tidemill_model::{Error, Result, TableDef};

use crate::{Comparison, Predicate};

/// Each value as databases write it, without quotes; `None` for NULL.
pub(crate) fn value_texts(values: &ArrayRef) -> Vec<Option<String>> {
    let options = FormatOptions::new()
        .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
        .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f%:z"));
    let formatter = ArrayFormatter::try_new(values, &options).ok();
    let text = |row| formatter.as_ref().filter(|_| values.is_valid(row))?.value(row).try_to_string().ok();
    (0..values.len()).map(text).collect()
}

/// How one database writes the leaves of a predicate. `written` is the column's SQL.
pub(crate) trait Dialect {
    fn is_null(&self, column: usize, written: &str) -> String;
    fn compare(&self, column: usize, written: &str, how: Comparison, value: &ArrayRef) -> String;
    fn is_in(&self, columns: &[usize], written: &[String], values: &[ArrayRef]) -> String;
}

pub(crate) fn condition(dialect: &impl Dialect, predicate: &Predicate, write: &dyn Fn(usize) -> String) -> String {
    let nested = |part: &Predicate| match part {
        Predicate::And(_) | Predicate::Or(_) => format!("({})", condition(dialect, part, write)),
        _ => condition(dialect, part, write),
    };
    match predicate {
        Predicate::And(parts) if parts.is_empty() => "1 = 1".to_owned(),
        Predicate::Or(parts) if parts.is_empty() => "1 = 0".to_owned(),
        Predicate::And(parts) | Predicate::Or(parts) if parts.len() == 1 => condition(dialect, &parts[0], write),
        Predicate::And(parts) => parts.iter().map(nested).collect::<Vec<_>>().join(" AND "),
        Predicate::Or(parts) => parts.iter().map(nested).collect::<Vec<_>>().join(" OR "),
        Predicate::Not(inner) => format!("NOT ({})", condition(dialect, inner, write)),
        Predicate::IsNull(column) => dialect.is_null(*column, &write(*column)),
        Predicate::Compare(column, how, value) => dialect.compare(*column, &write(*column), *how, value),
        Predicate::In(columns, values) => {
            dialect.is_in(columns, &columns.iter().map(|column| write(*column)).collect::<Vec<_>>(), values)
        }
    }
}

/// Where a database table's rows come from: `from` or `query`, and `filter`.
pub(crate) struct Origin {
    table: String,
    query: Option<RangeQuery>,
    filter: Option<String>,
    /// The column of the query's pair of bounds, once the columns are known.
    pub range_column: Option<usize>,
}

impl Origin {
    /// `table` is the quoted name of `from`.
    pub fn new(definition: &TableDef, table: String) -> Result<Self> {
        let column = definition.incremental.as_ref().map(|policy| policy.column.as_str());
        let query = definition
            .query
            .as_ref()
            .map(|query| RangeQuery::parse(query, column))
            .transpose()
            .map_err(Error::model)?;
        Ok(Self { table, query, filter: definition.filter.clone(), range_column: None })
    }

    fn clauses(&self, in_query: impl Fn(&str) -> String, conditions: Vec<String>) -> String {
        let from = self
            .query
            .as_ref()
            .map_or_else(|| self.table.clone(), |query| format!("({}) AS source", query.fill(in_query)));
        // A filter may end in a comment.
        let filter =
            self.filter.iter().map(|filter| format!("({filter}{})", if filter.contains("--") { "\n" } else { "" }));
        let conditions: Vec<String> = conditions.into_iter().chain(filter).collect();
        if conditions.is_empty() {
            format!("FROM {from}")
        } else {
            format!("FROM {from} WHERE {}", conditions.join(" AND "))
        }
    }

    /// `FROM … WHERE …` for every row.
    pub fn everything(&self) -> String {
        self.clauses(|_| "1 = 1".to_owned(), Vec::new())
    }

    /// `FROM … WHERE …` for the rows that pass `predicate` and `more`.
    pub fn rows(
        &self,
        dialect: &impl Dialect,
        names: &[String],
        predicate: &Predicate,
        more: Option<String>,
    ) -> String {
        let on_range = predicate.keeping(|part| part.columns().iter().all(|column| Some(*column) == self.range_column));
        let outer = predicate.conjuncts().into_iter().map(|part| {
            let text = condition(dialect, part, &|column| names[column].clone());
            if matches!(part, Predicate::Or(_)) { format!("({text})") } else { text }
        });
        self.clauses(|written| condition(dialect, &on_range, &|_| written.to_owned()), outer.chain(more).collect())
    }
}
