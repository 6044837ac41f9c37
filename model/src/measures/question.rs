//! A request that names measures, groupings and filters, and leaves the joins to the relationships.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::parameter::Parameter;
use crate::syntax::{identifier, quoted, sql_name};
use crate::{Error, ErrorKind, Result, suggestion};

const GRAINS: [&str; 6] = ["year", "quarter", "month", "week", "day", "hour"];

/// Measures by groups. A column is written `table.column`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Question {
    /// The names of measures.
    pub measures: Vec<String>,
    /// The result has a row for each combination of these.
    pub by: Vec<Grouping>,
    /// All must hold.
    pub filters: Vec<Filter>,
    /// Measures or groupings, with `-` in front for the largest first. By default, the groupings.
    pub order_by: Vec<String>,
    /// The most rows.
    pub limit: Option<u64>,
}

/// A column, or a period of it as in `month(sales.order_date)`.
pub type Grouping = String;

/// A condition on a column.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// As a grouping is written.
    pub column: Grouping,
    /// By default `=`.
    #[serde(default)]
    pub op: Operator,
    /// For `=` and `!=`, it may also be NULL or a list.
    #[serde(deserialize_with = "parameter")]
    pub value: Parameter,
}

fn parameter<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Parameter, D::Error> {
    Parameter::from_json(Box::<RawValue>::deserialize(deserializer)?.get()).map_err(serde::de::Error::custom)
}

/// How a column is compared.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[allow(missing_docs, reason = "each is the comparison of its name")]
pub enum Operator {
    #[default]
    #[serde(rename = "=", alias = "in")]
    Equal,
    #[serde(rename = "!=", alias = "not in")]
    NotEqual,
    #[serde(rename = "<")]
    Less,
    #[serde(rename = "<=")]
    AtMost,
    #[serde(rename = ">")]
    Greater,
    #[serde(rename = ">=")]
    AtLeast,
}

fn unfit(message: String) -> Error {
    Error::new(ErrorKind::Query, message)
}

/// Its SQL, and its column's name in the result.
fn grouped(grouping: &str) -> Result<(String, &str)> {
    let period =
        grouping.strip_suffix(')').and_then(|text| text.split_once('(')).filter(|(grain, _)| !grain.contains('.'));
    let (table, column) = period
        .map_or(grouping, |(_, column)| column)
        .rsplit_once('.')
        .ok_or_else(|| unfit(format!("write `{grouping}` as table.column")))?;
    let sql = format!("{}.{}", sql_name(table), sql_name(column));
    match period {
        None => Ok((sql, column)),
        Some(("hour", _)) => Ok((format!("date_trunc('hour', {sql})"), "hour")),
        Some((grain, _)) if GRAINS.contains(&grain) => {
            Ok((format!("CAST(date_trunc('{grain}', {sql}) AS date)"), grain))
        }
        Some((grain, _)) => Err(unfit(format!("there is no period `{grain}`: {}", suggestion(grain, GRAINS)))),
    }
}

impl Filter {
    fn sql(&self) -> Result<String> {
        let (column, sign) = (grouped(&self.column)?.0, ["=", "<>", "<", "<=", ">", ">="][self.op as usize]);
        let items =
            if let Parameter::List(items) = &self.value { &items[..] } else { std::slice::from_ref(&self.value) };
        let values = items
            .iter()
            .filter(|item| **item != Parameter::Null)
            .map(Parameter::literal)
            .collect::<Result<Vec<_>>>()?;
        let has_numbers = items.iter().any(|item| {
            matches!(item, Parameter::Number(_)) || matches!(item, Parameter::Text(text) if text.parse::<u16>().is_ok())
        });
        let column = match self.column.split_once('(').filter(|(grain, _)| has_numbers && GRAINS.contains(grain)) {
            Some(("year", _)) => format!("date_part('year', {column})"),
            Some(_) => return Err(unfit(format!("compare `{}` with the date that the period starts on", self.column))),
            None => column,
        };
        let listed =
            if values.is_empty() { "false".to_owned() } else { format!("{column} IN ({})", values.join(", ")) };
        let equal =
            if values.len() < items.len() { format!("({listed} OR {column} IS NULL)") } else { format!("({listed})") };
        match (self.op, &values[..]) {
            (Operator::Equal, _) => Ok(equal),
            (Operator::NotEqual, _) => Ok(format!("({equal} IS NOT TRUE)")),
            (_, [value]) => Ok(format!("{column} {sign} {value}")),
            _ => Err(unfit(format!("`{sign}` compares `{}` with one value", self.column))),
        }
    }
}

impl Question {
    /// The SQL that asks it.
    pub fn sql(&self) -> Result<String> {
        if self.measures.is_empty() {
            return Err(unfit("name at least one measure".to_owned()));
        }
        let groups = self.by.iter().map(|grouping| grouped(grouping)).collect::<Result<Vec<_>>>()?;
        let names = || groups.iter().map(|(_, name)| *name).chain(self.measures.iter().map(String::as_str));
        let keys = groups.iter().zip(&self.by).map(|((sql, name), whole)| {
            format!(
                "{sql} AS {}",
                identifier(if names().filter(|other| other == name).count() > 1 { whole } else { name })
            )
        });
        let values = self.measures.iter().map(|name| format!("measure({}) AS {}", quoted(name), identifier(name)));
        let mut sql = format!("SELECT {}", Vec::from_iter(keys.chain(values)).join(", "));
        let key = |key: &String| {
            let (name, known) = (key.trim_start_matches('-'), self.by.iter().chain(&self.measures).map(String::as_str));
            let at = known.clone().position(|own| own == name).or_else(|| names().position(|own| own == name));
            let at = at.ok_or_else(|| {
                unfit(format!("`order_by` names `{name}`, which is not in the result: {}", suggestion(name, known)))
            })?;
            Ok(format!("{}{}", at + 1, if key.starts_with('-') { " DESC NULLS LAST" } else { "" }))
        };
        let order = self.order_by.iter().map(key).chain((1..=groups.len()).map(|at| Ok(at.to_string())));
        let filters = self.filters.iter().map(Filter::sql).collect::<Result<Vec<_>>>()?;
        for (word, parts, separator) in [("WHERE", filters, " AND "), ("ORDER BY", order.collect::<Result<_>>()?, ", ")]
        {
            sql.extend((!parts.is_empty()).then(|| format!(" {word} {}", parts.join(separator))));
        }
        sql.extend(self.limit.map(|rows| format!(" LIMIT {rows}")));
        Ok(sql)
    }
}
