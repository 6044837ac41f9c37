//! What else is hidden, once a role hides a table or a column: all that is computed from it.

use crate::graph::{self, Graph, Kind};
use crate::measures::expand;
use crate::roles::Policy;
use crate::syntax::{self, Names, quoted};
use crate::{Model, Result};

impl Policy {
    pub fn hides(&self, table: &str, column: &str) -> bool {
        let table = table.to_ascii_lowercase();
        self.hidden.contains(&table) || self.hidden_columns.contains(&(table, column.to_ascii_lowercase()))
    }

    fn keeps_from(&self, sql: &str, model: &Model, graph: &Graph) -> bool {
        let Ok(query) = expand(model, sql).and_then(|sql| syntax::query(&sql)) else { return true };
        let Names { tables, columns, .. } = Names::of(&query);
        let reached = graph.reach(tables.iter().filter_map(|name| graph.relation(name)), |node| {
            node.uses.iter().filter(|_| node.kind == Kind::View)
        });
        tables.iter().any(|name| self.hidden.contains(name))
            || reached.into_iter().any(|at| columns.iter().any(|column| self.hides(&graph.nodes[at].name, column)))
    }

    /// Hides the calculated columns, lookups and views that use something hidden. Returns `model` without the tables,
    /// relationships and measures that do.
    pub fn close(&mut self, model: &Model) -> Result<Model> {
        let graph = Graph::of(model)?;
        for name in graph
            .order
            .iter()
            .map(|at| &graph.nodes[*at])
            .filter(|node| node.kind != Kind::Source && node.kind <= Kind::View)
            .map(|node| &node.name)
        {
            let Some(table) = model.tables.get(name) else {
                let is_kept =
                    graph.definitions.views.get(name).is_some_and(|(sql, _)| self.keeps_from(sql, model, &graph));
                self.hidden.extend(is_kept.then(|| name.to_ascii_lowercase()));
                continue;
            };
            for added in graph::added_columns(table)? {
                let is_kept = match table.lookups.get(added) {
                    Some(lookup) => {
                        let mut theirs =
                            lookup.to().iter().map(String::as_str).chain([lookup.column.as_deref().unwrap_or(added)]);
                        lookup.on.iter().any(|column| self.hides(name, column))
                            || theirs.any(|column| self.hides(&lookup.table, column))
                    }
                    None => syntax::tokens(&table.calculated[added])
                        .and_then(syntax::expression)
                        .is_ok_and(|expr| Names::of(&expr).columns.iter().any(|column| self.hides(name, column))),
                };
                self.hidden_columns.extend(is_kept.then(|| (name.to_ascii_lowercase(), added.to_ascii_lowercase())));
            }
        }
        let mut seen = model.clone();
        seen.tables.retain(|name, _| !self.hidden.contains(&name.to_ascii_lowercase()));
        for link in model.links()? {
            if [link.from, link.to].iter().any(|end| end.columns.iter().any(|column| self.hides(&end.table, column))) {
                seen.relationships.shift_remove(&link.name);
            }
        }
        seen.measures.retain(|name, measure| {
            measure.using.iter().all(|link| seen.relationships.contains_key(link))
                && !self.keeps_from(&format!("SELECT measure({})", quoted(name)), model, &graph)
        });
        Ok(seen)
    }
}
