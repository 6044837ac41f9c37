//! What uses what. With `daily` as `SELECT … FROM big_sales`, and `big_sales` a view of `sales`, the nodes are
//! in the order `erp, sales, big_sales, daily`, and each uses the one before it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use indexmap::IndexMap;
use serde::Serialize;

use crate::script::{self, Command, Export, Function};
use crate::syntax::{self, Names};
use crate::validate::{Fault, fault, inside};
use crate::{Model, TableDef, suggestion};

/// Planning recurses once for each view that another view uses.
const VIEW_DEPTH_MAX: usize = 64;

/// What a node of the graph is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A database or folder.
    Source,
    /// A table that is read from a source.
    Table,
    /// A table that `sql` computes.
    Derived,
    /// A view, of `[views]` or of a script.
    View,
    /// A check.
    Check,
    /// A script.
    Script,
}

impl Kind {
    /// Its name in lower case.
    pub fn word(self) -> &'static str {
        ["source", "table", "derived", "view", "check", "script"][self as usize]
    }

    /// Whether it is an imported or a derived table.
    pub fn is_table(self) -> bool {
        matches!(self, Self::Table | Self::Derived)
    }
}

#[derive(Debug, Clone)]
pub struct Node {
    pub name: String,
    pub kind: Kind,
    /// Positions in [`Graph::nodes`].
    pub uses: BTreeSet<usize>,
    pub used_by: BTreeSet<usize>,
}

/// The views, functions and exports that a model defines, with those of its scripts.
#[derive(Debug, Clone, Default)]
pub struct Definitions {
    /// Each view's query, and the script that defines it.
    pub views: IndexMap<String, (String, Option<String>)>,
    pub functions: BTreeMap<String, Function>,
    /// By script.
    pub exports: BTreeMap<String, Vec<Export>>,
}

#[derive(Debug, Clone)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// Every node comes after those that it uses.
    pub order: Vec<usize>,
    pub definitions: Definitions,
    /// Tables and views, by folded name.
    relations: HashMap<String, usize>,
}

impl Definitions {
    pub fn of(model: &Model) -> Result<Self, Fault> {
        let views = model.views.iter().map(|(name, view)| (name.clone(), (view.sql.clone(), None)));
        let mut all = Self { views: views.collect(), ..Self::default() };
        for (name, script) in &model.scripts {
            let commands = script::parse(&script.sql).map_err(|message| fault("sql", message));
            for command in inside("script", name, commands)? {
                let repeated = match command {
                    Command::View { name: view, sql } => {
                        all.views.insert(view.clone(), (sql, Some(name.clone()))).map(|_| view)
                    }
                    Command::Function(function) => {
                        all.functions.insert(function.name.clone(), *function).map(|earlier| earlier.name)
                    }
                    Command::Export(export) => {
                        all.exports.entry(name.clone()).or_default().push(export);
                        None
                    }
                };
                let twice = repeated.map(|what| fault("sql", format!("`{what}` is defined twice")));
                inside("script", name, twice.map_or(Ok(()), Err))?;
            }
        }
        let names: Vec<&String> = all.functions.keys().collect();
        let calls = all.functions.values().map(|function| {
            Names::of(&function.body).functions.iter().filter_map(|name| names.binary_search(&name).ok()).collect()
        });
        ordered(&calls.collect::<Vec<_>>())
            .map_err(|cycle| fault("scripts", shown_cycle("functions", &cycle, |at| names[at])))?;
        Ok(all)
    }
}

/// The positions, each after those that it uses; or else a cycle.
fn ordered(uses: &[BTreeSet<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let (mut order, mut is_open, mut is_done) = (Vec::new(), vec![false; uses.len()], vec![false; uses.len()]);
    for start in 0..uses.len() {
        let mut path = Vec::from_iter((!is_done[start]).then(|| (start, uses[start].iter())));
        while let Some((at, rest)) = path.last_mut() {
            is_open[*at] = true;
            match rest.find(|next| !is_done[**next]) {
                Some(next) if is_open[*next] => {
                    return Err(path.iter().map(|(at, _)| *at).skip_while(|at| at != next).collect());
                }
                Some(next) => path.push((*next, uses[*next].iter())),
                None => {
                    is_done[*at] = true;
                    order.push(*at);
                    path.pop();
                }
            }
        }
    }
    Ok(order)
}

fn shown_cycle<'a>(what: &str, cycle: &[usize], name: impl Fn(usize) -> &'a str) -> String {
    let names: Vec<&str> = cycle.iter().chain(cycle.first()).map(|at| name(*at)).collect();
    format!("these {what} use each other in a cycle: {}", names.join(" -> "))
}

/// A table's calculated columns and lookups, each after those that it uses.
pub fn added_columns(table: &TableDef) -> Result<Vec<&str>, Fault> {
    let names: Vec<&str> = table.lookups.keys().chain(table.calculated.keys()).map(String::as_str).collect();
    let positions: HashMap<String, usize> = names.iter().map(|name| name.to_ascii_lowercase()).zip(0..).collect();
    if positions.len() < names.len() {
        return Err(fault("calculated", "two calculated columns or lookups have one name".to_owned()));
    }
    let among = |used: BTreeSet<String>| used.iter().filter_map(|name| positions.get(name).copied()).collect();
    let mut uses: Vec<BTreeSet<usize>> = table
        .lookups
        .values()
        .map(|lookup| among(lookup.on.iter().map(|name| name.to_ascii_lowercase()).collect()))
        .collect();
    for (name, sql) in &table.calculated {
        let failed = |message| Fault {
            path: vec!["calculated".to_owned(), name.clone()],
            message: format!("calculated column `{name}`: {message}"),
        };
        let used = Names::of(&syntax::tokens(sql).and_then(syntax::expression).map_err(failed)?);
        if used.has_query {
            return Err(failed("it may not hold a query; use a lookup or a derived table".to_owned()));
        }
        uses.push(among(used.columns));
    }
    let order = ordered(&uses).map_err(|cycle| fault("calculated", shown_cycle("columns", &cycle, |at| names[at])))?;
    Ok(order.into_iter().map(|at| names[at]).collect())
}

impl Graph {
    pub fn of(model: &Model) -> Result<Self, Fault> {
        let definitions = Definitions::of(model)?;
        let tables = model
            .tables
            .iter()
            .map(|(name, table)| (name, [Kind::Table, Kind::Derived][usize::from(table.is_derived())]));
        let nodes = (model.sources.keys().map(|name| (name, Kind::Source)).chain(tables))
            .chain(definitions.views.keys().map(|name| (name, Kind::View)))
            .chain(model.checks.keys().map(|name| (name, Kind::Check)))
            .chain(model.scripts.keys().map(|name| (name, Kind::Script)))
            .map(|(name, kind)| Node { name: name.clone(), kind, uses: BTreeSet::new(), used_by: BTreeSet::new() })
            .collect();
        let mut graph = Self { nodes, order: Vec::new(), definitions, relations: HashMap::new() };
        for (at, node) in
            graph.nodes.iter().enumerate().filter(|(_, node)| node.kind.is_table() || node.kind == Kind::View)
        {
            if node.name.is_empty() || graph.relations.insert(node.name.to_ascii_lowercase(), at).is_some() {
                let message = "its name must differ from those of other tables and views by more than case";
                return graph.at(at, Err(fault("", message.to_owned())));
            }
        }
        let uses = (0..graph.nodes.len()).map(|at| graph.at(at, graph.used_by_node(model, at)));
        let uses = uses.collect::<Result<Vec<_>, _>>()?;
        graph.order = ordered(&uses).or_else(|cycle| {
            graph.at(cycle[0], Err(fault("sql", shown_cycle("tables", &cycle, |at| &graph.nodes[at].name))))
        })?;
        let mut depths = vec![0; uses.len()];
        for at in graph.order.iter().copied() {
            let has_lookups = model.tables.get(&graph.nodes[at].name).is_some_and(|table| !table.lookups.is_empty());
            if graph.nodes[at].kind == Kind::View || has_lookups {
                depths[at] = 1 + uses[at].iter().map(|used| depths[*used]).max().unwrap_or(0);
            }
            if depths[at] > VIEW_DEPTH_MAX {
                return graph.at(at, Err(fault("sql", format!("views and lookups may nest {VIEW_DEPTH_MAX} deep"))));
            }
        }
        for (at, uses) in uses.into_iter().enumerate() {
            uses.iter().for_each(|used| _ = graph.nodes[*used].used_by.insert(at));
            graph.nodes[at].uses = uses;
        }
        Ok(graph)
    }

    /// Places a fault in the section of a node.
    fn at<T>(&self, at: usize, outcome: Result<T, Fault>) -> Result<T, Fault> {
        let Node { name, kind, .. } = &self.nodes[at];
        match (kind, self.definitions.views.get(name)) {
            (Kind::View, Some((_, Some(script)))) => inside("script", script, outcome),
            (Kind::Derived, _) => inside("table", name, outcome),
            _ => inside(kind.word(), name, outcome),
        }
    }

    fn find_all(&self, names: impl IntoIterator<Item = String>, key: &str) -> Result<Vec<usize>, Fault> {
        let find = |name: String| {
            self.relation(&name).ok_or_else(|| {
                let mut known: Vec<usize> = self.relations.values().copied().collect();
                known.sort_unstable();
                let hint = suggestion(&name, known.iter().map(|at| self.nodes[*at].name.as_str()));
                fault(key, format!("there is no table or view `{name}`: {hint}"))
            })
        };
        names.into_iter().map(find).collect()
    }

    fn used_by_node(&self, model: &Model, at: usize) -> Result<BTreeSet<usize>, Fault> {
        let Node { name, kind, .. } = &self.nodes[at];
        let read = |sql: &str| {
            let query = crate::measures::expand(model, sql).and_then(|sql| syntax::query(&sql));
            self.find_all(Names::of(&query.map_err(|message| fault("sql", message))?).tables, "sql")
        };
        let mut uses = BTreeSet::new();
        match kind {
            Kind::Source => {}
            Kind::Table | Kind::Derived => {
                let table = &model.tables[name];
                uses.extend(model.sources.get_index_of(&table.source));
                uses.extend(table.sql.as_deref().map(read).transpose()?.into_iter().flatten());
                // A lookup in the table itself sees its stored columns only.
                let looked_in = self.find_all(table.lookups.values().map(|lookup| lookup.table.clone()), "lookups")?;
                uses.extend(looked_in.into_iter().filter(|other| *other != at));
            }
            Kind::View => uses.extend(read(&self.definitions.views[name].0)?),
            Kind::Check => uses.extend(read(&model.checks[name].sql)?),
            Kind::Script => {
                for export in self.definitions.exports.get(name).into_iter().flatten() {
                    uses.extend(read(&export.sql)?);
                }
                let own = self.definitions.views.iter().filter(|(_, (_, script))| script.as_ref() == Some(name));
                uses.extend(own.filter_map(|(view, _)| self.relation(view)));
            }
        }
        Ok(uses)
    }

    /// The table or view of this name, in any case.
    pub fn relation(&self, name: &str) -> Option<usize> {
        self.relations.get(&name.to_ascii_lowercase()).copied()
    }

    pub fn find(&self, kind: Kind, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.kind == kind && node.name == name)
    }

    /// `starts`, and all nodes that `next` leads to from them.
    pub fn reach<'a, I: IntoIterator<Item = &'a usize>>(
        &'a self,
        starts: impl IntoIterator<Item = usize>,
        next: impl Fn(&'a Node) -> I,
    ) -> BTreeSet<usize> {
        let (mut found, mut open) = (BTreeSet::new(), Vec::from_iter(starts));
        while let Some(at) = open.pop() {
            if found.insert(at) {
                open.extend(next(&self.nodes[at]));
            }
        }
        found
    }

    /// The stored tables that a node's SQL reads, through views and lookups.
    pub fn inputs(&self, model: &Model, at: usize) -> BTreeSet<usize> {
        let (mut found, mut open) = (BTreeSet::new(), Vec::from_iter(self.nodes[at].uses.iter().copied()));
        while let Some(at) = open.pop() {
            let node = &self.nodes[at];
            match node.kind {
                _ if !found.insert(at) => {}
                Kind::View => open.extend(&node.uses),
                Kind::Table | Kind::Derived => open.extend(
                    model.tables[&node.name].lookups.values().filter_map(|lookup| self.relation(&lookup.table)),
                ),
                _ => {}
            }
        }
        found.retain(|at| self.nodes[*at].kind.is_table());
        found
    }
}
