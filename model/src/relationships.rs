//! The keys of a `[relationships.NAME]` section, and the paths that they make between tables.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::syntax::sql_name;
use crate::validate::{Fault, fault, require};
use crate::{Model, suggestion};

/// Each row of one table has at most one row in another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Relationship {
    /// The "many" side, as "table.column", or a list of such columns.
    pub from: Side,
    /// The "one" side, whose values must be unique.
    pub to: Side,
    /// An inactive one joins only for the measures that name it in `using`.
    #[serde(default = "yes")]
    pub active: bool,
}

fn yes() -> bool {
    true
}

/// A column as "table.column", or a list of them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "write a column as \"table.column\", or a list of them")]
pub enum Side {
    One(String),
    Several(Vec<String>),
}

/// Some columns of a table, which is spelled as in the model.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub table: String,
    pub columns: Vec<String>,
}

/// A relationship whose sides have been found.
#[derive(Debug, Clone, PartialEq)]
pub struct Link {
    pub name: String,
    pub from: End,
    pub to: End,
    pub is_active: bool,
}

impl End {
    /// Each as `"table"."column"`.
    pub fn qualified(&self) -> impl Iterator<Item = String> {
        self.columns.iter().map(|column| format!("{}.{}", sql_name(&self.table), sql_name(column)))
    }
}

impl Link {
    /// The condition that joins its tables.
    pub fn condition(&self) -> String {
        Vec::from_iter(self.from.qualified().zip(self.to.qualified()).map(|(a, b)| format!("{a} = {b}"))).join(" AND ")
    }
}

impl Model {
    /// The table of this name in any case, as the model spells it.
    pub fn table_named(&self, name: &str) -> Result<&String, String> {
        self.tables.keys().find(|own| own.eq_ignore_ascii_case(name)).ok_or_else(|| {
            format!("there is no table `{name}`: {}", suggestion(name, self.tables.keys().map(String::as_str)))
        })
    }

    /// The two parts of "table.column", either of which may hold dots.
    pub fn column_named<'a>(&self, text: &'a str) -> Result<(&String, &'a str), String> {
        let parts = text.rmatch_indices('.').map(|(at, _)| Ok((self.table_named(&text[..at])?, &text[at + 1..])));
        parts.reduce(Result::or).unwrap_or_else(|| Err(format!("write `{text}` as \"table.column\"")))
    }

    fn end(&self, side: &Side, key: &str) -> Result<End, Fault> {
        let texts = match side {
            Side::One(text) => std::slice::from_ref(text),
            Side::Several(texts) => texts,
        };
        let found = texts.iter().map(|text| self.column_named(text).map_err(|message| fault(key, message)));
        let (mut tables, columns): (Vec<_>, Vec<_>) = found.collect::<Result<_, _>>()?;
        tables.dedup();
        require(tables.len() == 1, key, format!("`{key}` must name columns of one table"))?;
        Ok(End { table: tables[0].clone(), columns: columns.into_iter().map(str::to_owned).collect() })
    }

    pub fn links(&self) -> Result<Vec<Link>, Fault> {
        let link = |name: &String, Relationship { from, to, active }: &Relationship| {
            let (from, to) = (self.end(from, "from")?, self.end(to, "to")?);
            require(from.columns.len() == to.columns.len(), "to", "`to` must name as many columns as `from`")?;
            Ok(Link { name: name.clone(), from, to, is_active: *active })
        };
        self.relationships
            .iter()
            .map(|(name, own)| crate::validate::inside("relationship", name, link(name, own)))
            .collect()
    }
}

/// For each table that `start` leads to, the first path found, and another if there is one.
pub struct Paths<'a> {
    start: &'a str,
    found: Vec<Vec<&'a Link>>,
}

impl<'a> Paths<'a> {
    pub fn from(start: &'a str, links: &[&'a Link]) -> Self {
        let (mut paths, mut next) = (Self { start, found: vec![Vec::new()] }, 0);
        while let Some(path) = paths.found.get(next).cloned() {
            let at = paths.end(&path);
            for link in links.iter().filter(|link| link.from.table == at) {
                let is_loop = link.to.table == start || path.iter().any(|step| step.to.table == link.to.table);
                if !is_loop && paths.all_to(&link.to.table).count() < 2 {
                    paths.found.push([&path[..], &[link]].concat());
                }
            }
            next += 1;
        }
        paths
    }

    fn end(&self, path: &[&'a Link]) -> &'a str {
        path.last().map_or(self.start, |link| &link.to.table)
    }

    fn all_to(&self, table: &str) -> impl Iterator<Item = &Vec<&'a Link>> {
        self.found.iter().filter(move |path| self.end(path) == table)
    }

    pub fn reach(&self, table: &str) -> bool {
        self.all_to(table).next().is_some()
    }

    /// The one path to `table`.
    pub fn to(&self, table: &str) -> Result<&[&'a Link], String> {
        let start = self.start;
        let shown = |path: &[&Link]| {
            String::from_iter(
                [start.to_owned()]
                    .into_iter()
                    .chain(path.iter().map(|link| format!(" -({})-> {}", link.name, link.to.table))),
            )
        };
        match Vec::from_iter(self.all_to(table))[..] {
            [] => Err(format!("no relationship leads from `{start}` to `{table}`")),
            [only] => Ok(only),
            [first, second, ..] => Err(format!(
                "two paths lead from `{start}` to `{table}`: {}, and {}; set `active = false` on a relationship of one",
                shown(first),
                shown(second)
            )),
        }
    }
}
