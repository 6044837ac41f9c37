//! Measures: the keys of a `[measures.NAME]` section, and `measure(name)` in SQL, which is written out as plain SQL.

mod compile;
mod formula;
mod joined;
mod question;
mod rewrite;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::question::{Filter, Grouping, Operator, Question};
pub use self::rewrite::expand;
use crate::Model;
use crate::validate::{Fault, fault, require};

/// A named aggregate.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Measure {
    /// The table whose rows `sql` aggregates. A measure that only uses other measures needs none.
    pub table: Option<String>,
    /// An aggregate such as "sum(revenue)". It may use measure(NAME).
    pub sql: Option<String>,
    /// Another measure, taken from the start of the year to the last day of each group.
    pub year_to_date: Option<String>,
    /// Another measure, taken over the days of each group a year earlier.
    pub same_period_last_year: Option<String>,
    /// For those two, the date or timestamp as "table.column".
    pub date: Option<String>,
    /// Relationships to join by, in place of the active ones that lead to the same tables.
    #[serde(default)]
    pub using: Vec<String>,
    /// What it means, for those who choose it.
    pub description: Option<String>,
}

impl Measure {
    pub(crate) fn check(&self, model: &Model, name: &str) -> Result<(), Fault> {
        let forms = [&self.sql, &self.year_to_date, &self.same_period_last_year].into_iter().flatten().count();
        require(forms == 1, "sql", "give one of `sql`, `year_to_date` and `same_period_last_year`")?;
        require(
            self.date.is_some() != self.sql.is_some(),
            "date",
            "`date` goes with `year_to_date` or `same_period_last_year`",
        )?;
        let is_alone = model.measures.keys().filter(|other| other.eq_ignore_ascii_case(name)).count() == 1;
        require(is_alone, "", "its name must differ from those of other measures by more than case")?;
        crate::validate::known("relationship", "using", &self.using, model.relationships.keys())?;
        let is_loop =
            model.links()?.iter().any(|link| self.using.contains(&link.name) && link.from.table == link.to.table);
        require(
            !is_loop,
            "using",
            "a measure cannot follow a relationship of a table with itself; import the table twice",
        )?;
        expand(model, &format!("SELECT measure({})", crate::syntax::quoted(name)))
            .map(drop)
            .map_err(|message| fault("sql", message))
    }
}
