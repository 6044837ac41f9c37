//! What must hold of relationships, measures and roles before anything is published.

use tidemill_model::relationships::Link;
use tidemill_model::roles::Viewer;
use tidemill_model::syntax::{quoted, sql_name};
use tidemill_model::{Result, TableMode};
use tidemill_storage::manifest::Tables;

use crate::checks::Passed;
use crate::journal::within;
use crate::run::Running;
use crate::transform::Scope;

impl Running<'_> {
    fn check_link(&self, scope: &Scope<'_>, link: &Link, tables: &Tables, passed: &mut Passed) -> Result<()> {
        let Link { name, from, to, .. } = link;
        self.check_unique(scope, &to.table, &to.columns, "a relationship", passed)?;
        let one =
            Link { to: tidemill_model::relationships::End { table: "_one".to_owned(), ..to.clone() }, ..link.clone() };
        let (filled, found) =
            (Vec::from_iter(from.qualified()).join(" IS NOT NULL AND "), one.to.qualified().next().unwrap_or_default());
        let sql = format!(
            "SELECT * FROM (SELECT count(*) - count({found}) AS orphans FROM {} LEFT JOIN {} AS _one ON {} WHERE {filled} IS NOT NULL) WHERE orphans > 0",
            sql_name(&from.table),
            sql_name(&to.table),
            one.condition()
        );
        if tables[&from.table].definition.mode == TableMode::Direct {
            return scope.describe(&sql).map(drop);
        }
        if let Some(count) = self.offending_rows(scope, format!("orphans {name}"), &sql, passed)?.1 {
            self.journal.warn(format!(
                "relationship `{name}`: `{}` has rows that match none of `{}` {count}",
                from.table, to.table
            ));
        }
        Ok(())
    }

    /// `is_reshaped` says whether the definition or some table's columns have changed.
    pub fn check_semantics(
        &self,
        scope: &Scope<'_>,
        tables: &Tables,
        is_reshaped: bool,
        passed: &mut Passed,
    ) -> Result<()> {
        let model = &self.choice.model;
        for link in model
            .links()?
            .iter()
            .filter(|link| [&link.from, &link.to].iter().all(|end| tables.contains_key(&end.table)))
        {
            self.check_link(scope, link, tables, passed).map_err(within("relationship", &link.name))?;
        }
        let is_whole = model.tables.keys().all(|name| tables.contains_key(name));
        for name in model.measures.keys().filter(|_| is_reshaped && is_whole) {
            scope.describe(&format!("SELECT measure({})", quoted(name))).map_err(within("measure", name))?;
        }
        for (name, role) in model.roles.iter().filter(|_| is_reshaped) {
            let checked = || {
                for (table, column) in role
                    .hidden
                    .iter()
                    .filter_map(|text| model.column_named(text).ok())
                    .filter(|(table, _)| tables.contains_key(*table))
                {
                    scope.describe(&format!("SELECT {} FROM {}", sql_name(column), sql_name(table)))?;
                }
                let policy =
                    model.policy(&Viewer { role: Some(name.clone()), ..Viewer::default() })?.unwrap_or_default();
                let mut filtered = policy.conditions.iter().filter(|_| is_whole);
                filtered.try_for_each(|(table, condition)| {
                    scope.describe(&format!("SELECT 1 FROM {} WHERE {condition}", sql_name(table))).map(drop)
                })
            };
            checked().map_err(within("role", name))?;
        }
        Ok(())
    }
}
