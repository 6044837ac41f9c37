//! A model's graph, for people to read.

use std::collections::BTreeSet;
use std::fmt::Write;

use serde::Serialize;
use tidemill_model::graph::Kind;
use tidemill_model::{Model, Result};

/// A source, table, view, check or script.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Part {
    /// Its name in the model.
    pub name: String,
    /// What it is.
    pub kind: Kind,
}

/// A part of a model, with its neighbours in the graph.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Dependency {
    /// The part itself.
    #[serde(flatten)]
    pub part: Part,
    /// What it reads.
    pub uses: Vec<Part>,
    /// What reads it.
    #[serde(skip)]
    pub used_by: Vec<Part>,
}

pub(crate) fn of(model: &Model) -> Result<Vec<Dependency>> {
    let graph = model.check()?;
    let part = |at: &usize| Part { name: graph.nodes[*at].name.clone(), kind: graph.nodes[*at].kind };
    let parts = |nodes: &BTreeSet<usize>| nodes.iter().map(part).collect();
    let dependency = |at: &usize| Dependency {
        part: part(at),
        uses: parts(&graph.nodes[*at].uses),
        used_by: parts(&graph.nodes[*at].used_by),
    };
    Ok(graph.order.iter().map(dependency).collect())
}

/// The graph as a Mermaid flowchart, with arrows that run the way the rows do.
pub fn mermaid(dependencies: &[Dependency]) -> String {
    let mut chart = "flowchart LR\n".to_owned();
    for (at, Dependency { part, uses, .. }) in dependencies.iter().enumerate() {
        let escaped = |c: char| {
            if c.is_alphanumeric() || " _-.".contains(c) { c.to_string() } else { format!("#{};", u32::from(c)) }
        };
        let (open, close) = match part.kind {
            Kind::Source => ("[(", ")]"),
            Kind::Table => ("[", "]"),
            Kind::Derived => ("[[", "]]"),
            Kind::View => ("([", "])"),
            Kind::Check => ("{{", "}}"),
            Kind::Script => ("[/", "/]"),
        };
        _ = writeln!(chart, "    n{at}{open}\"{}\"{close}", part.name.chars().map(escaped).collect::<String>());
        for from in uses.iter().filter_map(|used| dependencies.iter().position(|other| other.part == *used)) {
            _ = writeln!(chart, "    n{from} --> n{at}");
        }
    }
    chart
}
