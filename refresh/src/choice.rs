//! What a run processes, and the definition that it publishes. Pure.
//!
//! A partial run publishes only the edits that it has tried. So a table that it leaves out keeps its published
//! definition, and an untried edit cannot break the schedules.

use std::collections::BTreeSet;
use std::sync::Arc;

use tidemill_model::graph::{Definitions, Graph, Kind};
use tidemill_model::{Error, Model, Result, TableDef};
use tidemill_storage::manifest::Tables;

use crate::RefreshOptions;
use crate::plan::Edit;
use crate::run::Repairs;

pub(crate) struct Choice {
    /// The definition that tables are processed by, and its graph.
    pub model: Arc<Model>,
    pub graph: Graph,
    pub published: Arc<Model>,
    /// Tables to read from their sources.
    pub loads: Vec<String>,
    /// Chosen tables that are not read, and why.
    pub unread: Vec<(String, &'static str)>,
    /// Each after those that it uses.
    pub derived: Vec<String>,
    /// Derived tables that the run leaves behind their inputs.
    pub behind: BTreeSet<String>,
    pub scripts_before: Vec<String>,
    pub scripts_after: Vec<String>,
    pub warnings: Vec<String>,
}

/// The tables that the options name, by themselves or by tag or source.
pub(crate) fn named<'a>(model: &'a Model, options: &'a RefreshOptions) -> impl Iterator<Item = &'a String> {
    let takes_all = options.choice().takes_all();
    let matching = model.tables.iter().filter(move |(name, table)| {
        takes_all
            || options.tables.contains(name)
            || options.sources.contains(&table.source)
            || table.tags.iter().any(|tag| options.tags.contains(tag))
    });
    matching.map(|(name, _)| name)
}

/// The named tables, and unless they are to be left out, those that they and the named scripts use.
pub(crate) fn chosen(
    model: &Model,
    graph: &Graph,
    options: &RefreshOptions,
    repairs: Option<&Repairs>,
) -> BTreeSet<usize> {
    let tables = named(model, options).filter(|name| repairs.is_none_or(|repairs| repairs.contains_key(*name)));
    let scripts = options.scripts.iter().filter_map(|name| graph.find(Kind::Script, name));
    let roots = tables.filter_map(|name| graph.relation(name)).chain(scripts);
    let mut chosen = graph.reach(roots, |node| node.uses.iter().filter(|_| !options.no_deps && repairs.is_none()));
    chosen.retain(|at| graph.nodes[*at].kind.is_table());
    chosen
}

/// Why a table is not read although it was chosen.
fn unread(model: &Model, name: &str, stored: &Tables, options: &RefreshOptions) -> Option<&'static str> {
    let (table, stored) = (&model.tables[name], stored.get(name));
    match () {
        () if options.transform_only => Some("only transformations were asked for"),
        // A new table is loaded all the same, so that a sample can be queried.
        () if stored.is_none() => None,
        () if options.range.is_some() && table.incremental.is_none() => Some("it has no rolling window"),
        () if !options.companies.is_empty() && table.company_column.is_none() => Some("it has no `company_column`"),
        () => stored
            .filter(|stored| options.skip_loaded && Edit::of(stored, model, table) == Edit::None)
            .map(|_| "it is loaded already"),
    }
}

fn unique(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    names.into_iter().filter(|name| seen.insert(name.clone())).collect()
}

impl Choice {
    pub fn new(
        working: &Arc<Model>,
        published: Option<&Model>,
        stored: &Tables,
        options: &RefreshOptions,
        repairs: Option<&Repairs>,
    ) -> Result<Self> {
        let graph = working.check()?;
        let name = |at: &usize| graph.nodes[*at].name.clone();
        let chosen = chosen(working, &graph, options, repairs);
        if options.range.is_some() && !chosen.iter().any(|at| working.tables[&name(at)].incremental.is_some()) {
            return Err(Error::model("--range needs a table with an [incremental] section"));
        }

        let (mut loads, mut left, mut derived, mut behind) = (Vec::new(), Vec::new(), Vec::new(), BTreeSet::new());
        for table in chosen.iter().filter(|at| graph.nodes[**at].kind == Kind::Table).map(name) {
            match unread(working, &table, stored, options) {
                Some(reason) => left.push((table, reason)),
                None => loads.push(table),
            }
        }
        let (reached, mut present) = (
            graph.reach(chosen.clone(), |node| &node.used_by),
            BTreeSet::from_iter(stored.keys().chain(&loads).cloned()),
        );
        for at in graph.order.iter().filter(|at| graph.nodes[**at].kind == Kind::Derived && reached.contains(at)) {
            let follows =
                || !options.no_deps && graph.inputs(working, *at).iter().all(|input| present.contains(&name(input)));
            if !options.load_only && (chosen.contains(at) || follows()) {
                derived.push(name(at));
                present.insert(name(at));
            } else {
                behind.insert(name(at));
            }
        }

        let in_run: Vec<&TableDef> = loads
            .iter()
            .chain(left.iter().map(|(name, _)| name))
            .chain(&derived)
            .map(|name| &working.tables[name])
            .collect();
        let hooked = || in_run.iter().filter(|_| !options.load_only && repairs.is_none());
        let scripts_before = unique(hooked().flat_map(|table| table.before.clone()));
        let scripts_after = unique(hooked().flat_map(|table| table.after.clone()).chain(options.scripts.clone()));
        let (model, warnings) = (Arc::clone(working), Vec::new());
        let choice = Self {
            published: Arc::clone(&model),
            model,
            graph,
            loads,
            unread: left,
            derived,
            behind,
            scripts_before,
            scripts_after,
            warnings,
        };
        let mut choice = choice.without_untried_edits(published, stored, options, repairs.is_some())?;
        if let Some(published) = published.filter(|_| repairs.is_none()) {
            choice.check_shared_edits(published, stored)?;
        }
        Ok(choice)
    }

    /// Edits that belong to no one table cannot be held back for those that the run leaves out.
    fn check_shared_edits(&mut self, published: &Model, stored: &Tables) -> Result<()> {
        let left: Vec<&String> =
            stored.keys().filter(|name| !self.loads.contains(name) && !self.derived.contains(name)).collect();
        if let Some(name) = left.first().filter(|_| published.time_zone != self.model.time_zone) {
            return Err(Error::model(format!(
                "the edit to `time_zone` affects every table, and this run leaves out `{name}`; refresh the whole model"
            )));
        }
        if left.is_empty() {
            return Ok(());
        }
        let (graph, old) = (&self.graph, Definitions::of(published)?);
        let is_edited = |at: usize| {
            let name = &graph.nodes[at].name;
            graph.nodes[at].kind == Kind::View && old.views.get(name) != graph.definitions.views.get(name)
        };
        let is_behind = |name: &&String| {
            let reached = graph.reach(graph.relation(name), |node| &node.uses);
            stored[*name].definition.is_derived()
                && (published.scripts != self.model.scripts || reached.into_iter().any(is_edited))
        };
        for name in left.into_iter().filter(is_behind) {
            self.warnings.push(format!(
                "table `{name}` is left out, and follows the edited views and scripts at its next refresh"
            ));
        }
        let removed = published.tables.keys().filter(|name| !self.model.tables.contains_key(*name));
        self.warnings
            .extend(removed.map(|name| format!("table `{name}` is no longer in the model file, and is dropped")));
        Ok(())
    }

    fn without_untried_edits(
        mut self,
        published: Option<&Model>,
        stored: &Tables,
        options: &RefreshOptions,
        is_repair: bool,
    ) -> Result<Self> {
        let (mut model, mut untried) = (Model::clone(&self.model), Vec::new());
        for (name, new) in &self.model.tables {
            let (old, kept) =
                (published.and_then(|model| model.tables.get(name)), stored.get(name).map(|table| &table.definition));
            let labelled = |table: TableDef| TableDef {
                tags: new.tags.clone(),
                before: new.before.clone(),
                after: new.after.clone(),
                ..table
            };
            let is_unread = self.unread.iter().any(|(unread, _)| unread == name);
            let definition = match () {
                () if is_repair => kept.or(old).cloned(),
                () if self.loads.contains(name) && options.load_only => {
                    Some(new.with_added_columns_of(kept.unwrap_or(&TableDef::default())))
                }
                () if self.loads.contains(name) || self.derived.contains(name) || published.is_none() => continue,
                () if is_unread && !options.load_only => old.map(|old| labelled(old.with_added_columns_of(new))),
                () => old.cloned().map(labelled),
            };
            if definition.as_ref() != Some(new) {
                untried.extend((old != Some(new)).then(|| format!("table `{name}`")));
                match definition {
                    Some(definition) => model.tables.insert(name.clone(), definition),
                    None => model.tables.shift_remove(name),
                };
            }
        }
        for (name, old) in published.iter().flat_map(|model| &model.sources) {
            let users = || model.tables.iter().filter(|(_, table)| table.source == *name);
            if users().next().is_some()
                && !users().any(|(table, _)| self.loads.contains(table))
                && model.sources.get(name) != Some(old)
            {
                untried.push(format!("source `{name}`"));
                model.sources.insert(name.clone(), old.clone());
            }
        }
        if model == *self.model {
            return Ok(self);
        }
        let untried = untried.join(", ");
        self.graph = model.check().map_err(|fault| {
            Error::model(format!(
                "this run leaves out the edits to {untried}, which the rest needs ({}); include them",
                fault.message
            ))
        })?;
        self.model = Arc::new(model);
        if published.is_some() && !untried.is_empty() {
            self.published = Arc::clone(&self.model);
            self.warnings.push(format!("the edits to {untried} are not part of this run, and stay unpublished"));
        }
        Ok(self)
    }

    /// The names of the stored tables that a node's SQL reads.
    pub fn inputs(&self, at: usize) -> Vec<&String> {
        self.graph.inputs(&self.model, at).into_iter().map(|input| &self.graph.nodes[input].name).collect()
    }
}

/// The imported tables whose age is the model's: those that its schedules refresh, or all if it has none.
pub(crate) fn kept_fresh(model: &Model, graph: &Graph) -> BTreeSet<String> {
    let schedules = model.schedules.iter().filter(|(_, schedule)| schedule.is_enabled());
    let options =
        schedules.map(|(name, _)| RefreshOptions { schedule: Some(name.clone()), ..RefreshOptions::default() });
    let mut runs: Vec<_> =
        options.filter_map(|options| options.resolved(model).ok()).filter(|run| !run.transform_only).collect();
    if runs.is_empty() {
        runs.push(RefreshOptions::default());
    }
    let nodes = runs.iter().flat_map(|run| chosen(model, graph, run, None)).map(|at| &graph.nodes[at]);
    nodes.filter(|node| node.kind == Kind::Table).map(|node| node.name.clone()).collect()
}
