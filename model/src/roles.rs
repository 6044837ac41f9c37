//! The keys of a `[roles.NAME]` section, and what a viewer's roles let them see.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlparser::tokenizer::Token;

use crate::relationships::{Link, Paths};
use crate::syntax::{self, SQL_BYTES_MAX, quoted, sql_name};
use crate::validate::{Fault, fault};
use crate::{Error, Model, Result};

/// What some readers may see.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Role {
    /// The users who have it, or "*" for every reader.
    #[serde(default)]
    pub members: Vec<String>,
    /// The users who may issue short-lived tokens that have it.
    #[serde(default)]
    pub issuers: Vec<String>,
    /// By table, a condition that its rows must pass. It may use current_user and attribute('NAME').
    #[serde(default)]
    pub filters: IndexMap<String, String>,
    /// Tables, views, and columns as "table.column".
    #[serde(default)]
    pub hidden: Vec<String>,
}

/// Someone whom a model's roles apply to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Viewer {
    /// The value of `current_user`.
    pub name: String,
    /// By default, every role that has `name` among its members.
    pub role: Option<String>,
    /// The values of `attribute('NAME')`. Any other is NULL.
    pub attributes: BTreeMap<String, String>,
}

/// What a viewer sees. Names are folded.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    /// Tables and views.
    pub hidden: BTreeSet<String>,
    /// Tables and their columns.
    pub hidden_columns: BTreeSet<(String, String)>,
    /// By table, the SQL condition that its rows must pass.
    pub conditions: BTreeMap<String, String>,
}

impl Viewer {
    /// `filter` with the viewer's values written in.
    fn bound(&self, filter: &str) -> Result<String, String> {
        let tokens = syntax::tokens(filter)?;
        let tokens =
            Vec::from_iter(syntax::placed(filter, &tokens).filter(|(token, _)| !matches!(token, Token::Whitespace(_))));
        let (mut text, mut copied) = (String::new(), 0);
        for (at, (token, place)) in tokens.iter().enumerate() {
            let Token::Word(word) = token else { continue };
            let (value, end) = match (word.value.to_ascii_lowercase().as_str(), &tokens[at + 1..]) {
                _ if word.quote_style.is_some() || at > 0 && *tokens[at - 1].0 == Token::Period => continue,
                ("current_user", _) => (quoted(&self.name), place.end),
                // This is the model's day, whatever zone the connection is in.
                ("current_date", _) => ("CAST(now() AS date)".to_owned(), place.end),
                (
                    "attribute",
                    [(Token::LParen, _), (Token::SingleQuotedString(name), _), (Token::RParen, last), ..],
                ) => {
                    (self.attributes.get(name).map_or("CAST(NULL AS text)".to_owned(), |value| quoted(value)), last.end)
                }
                _ => continue,
            };
            text.extend([&filter[copied..place.start], " ", &value, " "]);
            copied = end;
        }
        Ok(format!("({text}{}\n)", &filter[copied..]))
    }
}

/// One role's filters as they flow from dimensions to facts.
struct Flow<'a> {
    filters: BTreeMap<&'a str, String>,
    links: Vec<&'a Link>,
    /// Paths multiply where relationships part and meet again.
    steps_left: usize,
}

impl<'a> Flow<'a> {
    fn condition(&mut self, path: &mut Vec<&'a str>, table: &'a str) -> Result<Option<String>, String> {
        let mut parts = Vec::from_iter(self.filters.get(table).cloned());
        path.push(table);
        for link in Vec::from_iter(
            self.links.iter().copied().filter(|link| link.from.table == table && !path.contains(&&*link.to.table)),
        ) {
            // An inactive relationship carries a filter only to a table that would else be left open.
            let active = || Vec::from_iter(self.links.iter().copied().filter(|link| link.is_active));
            if !link.is_active && Paths::from(path[0], &active()).reach(&link.to.table) {
                continue;
            }
            self.steps_left = self.steps_left.checked_sub(1).ok_or("its filters flow along too many paths")?;
            let Some(inner) = self.condition(path, &link.to.table)? else { continue };
            let (own, other) = (Vec::from_iter(link.from.qualified()), Vec::from_iter(link.to.qualified()));
            let rows = format!("FROM {} WHERE {inner}", sql_name(&link.to.table));
            parts.push(match (&own[..], &other[..]) {
                ([own], [other]) => format!("{own} IN (SELECT {other} {rows})"),
                _ => format!(
                    "EXISTS (SELECT 1 FROM (SELECT {} {rows}) AS {} WHERE {})",
                    other.join(", "),
                    sql_name(&link.to.table),
                    link.condition()
                ),
            });
        }
        path.pop();
        let condition = Some(parts.join(" AND ")).filter(|text| !text.is_empty());
        if condition.as_ref().is_some_and(|text| text.len() > SQL_BYTES_MAX) {
            Err("its filters are too long".to_owned())
        } else {
            Ok(condition)
        }
    }
}

impl Role {
    pub(crate) fn check(&self, model: &Model, graph: &crate::graph::Graph) -> Result<(), Fault> {
        for (table, filter) in &self.filters {
            let parsed = model.table_named(table).and_then(|_| syntax::expression(syntax::tokens(filter)?));
            parsed.map_err(|message| fault("filters", format!("the filter of `{table}`: {message}")))?;
        }
        let columns = self.hidden.iter().filter(|name| graph.relation(name).is_none());
        columns.into_iter().try_for_each(|name| {
            let found =
                if name.contains('.') { model.column_named(name).map(drop) } else { model.table_named(name).map(drop) };
            found.map_err(|message| fault("hidden", message))
        })
    }

    fn policy(&self, model: &Model, links: &[Link], viewer: &Viewer) -> Result<Policy, String> {
        let mut filters = BTreeMap::<&str, String>::new();
        for (table, filter) in &self.filters {
            let (bound, own) = (viewer.bound(filter)?, filters.entry(model.table_named(table)?).or_default());
            *own = if own.is_empty() { bound } else { format!("{own} AND {bound}") };
        }
        let (mut policy, mut flow) =
            (Policy::default(), Flow { filters, links: links.iter().collect(), steps_left: 100_000 });
        for name in &self.hidden {
            policy.hidden.insert(name.to_ascii_lowercase());
            let column = model.column_named(name).ok().filter(|_| model.table_named(name).is_err());
            policy
                .hidden_columns
                .extend(column.map(|(table, column)| (table.to_ascii_lowercase(), column.to_ascii_lowercase())));
        }
        for (name, table) in &model.tables {
            // A derived table was computed from all rows and columns.
            if table.is_derived()
                && !flow.filters.contains_key(name.as_str())
                && !(self.filters.is_empty() && self.hidden.is_empty())
            {
                policy.hidden.insert(name.to_ascii_lowercase());
            }
            policy
                .conditions
                .extend(flow.condition(&mut Vec::new(), name)?.map(|text| (name.to_ascii_lowercase(), text)));
        }
        Ok(policy)
    }
}

impl Model {
    /// The roles that `viewer` has.
    pub fn roles_of<'a>(&'a self, viewer: &'a Viewer) -> impl Iterator<Item = (&'a String, &'a Role)> {
        let is_member = |role: &Role| role.members.iter().any(|member| member == "*" || *member == viewer.name);
        self.roles
            .iter()
            .filter(move |(name, role)| viewer.role.as_ref().map_or_else(|| is_member(role), |own| own == *name))
    }

    /// `None` if the viewer sees everything. Several roles add up their rows; a column that one of them hides stays hidden.
    pub fn policy(&self, viewer: &Viewer) -> Result<Option<Policy>> {
        if self.roles.is_empty() && viewer.role.is_none() {
            return Ok(None);
        }
        let links = self.links()?;
        let each = self.roles_of(viewer).map(|(name, role)| {
            role.policy(self, &links, viewer).map_err(|message| Error::model(format!("role `{name}`: {message}")))
        });
        let each: Vec<Policy> = each.collect::<Result<_>>()?;
        let Some(first) = each.first() else {
            return Err(Error::denied(match &viewer.role {
                Some(role) => format!("`{}` has no role `{role}`", self.name),
                None => format!("`{}` is secured by roles, and {} has none", self.name, viewer.name),
            }));
        };
        let hidden = first.hidden.iter().filter(|name| each.iter().all(|policy| policy.hidden.contains(*name)));
        let mut all = Policy { hidden: hidden.cloned().collect(), ..Policy::default() };
        for table in self.tables.keys().map(|name| name.to_ascii_lowercase()) {
            let seeing = || each.iter().filter(|policy| !policy.hidden.contains(&table));
            all.hidden_columns
                .extend(seeing().flat_map(|policy| &policy.hidden_columns).filter(|(own, _)| *own == table).cloned());
            let conditions: Option<Vec<_>> =
                seeing().map(|policy| Some(format!("({})", policy.conditions.get(&table)?))).collect();
            all.conditions
                .extend(conditions.filter(|list| !list.is_empty()).map(|list| (table.clone(), list.join(" OR "))));
        }
        Ok(Some(all).filter(|all| *all != Policy::default()))
    }
}
