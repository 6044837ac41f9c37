//! What a refresh would do, and the statements that its sources would get.

use std::collections::BTreeSet;

use tidemill_model::window::Span;
use tidemill_model::{Apply, Result, TableMode};
use tidemill_sources::Read;

use crate::load::{is_long, jobs};
use crate::plan::Treatment;
use crate::run::in_table;
use crate::table::{Prepared, hashed_with};
use crate::watermark::{Marked, unread};
use crate::window::{beyond_refresh, span_probe};
use crate::{RefreshOptions, Refresher};

/// One step of a refresh.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The table's name in the model.
    pub table_name: String,
    /// `load`, `check`, `reload if changed`, `keep`, `merge`, `drop` or `direct`.
    pub action: &'static str,
    /// Why the step is taken.
    pub reason: String,
    /// The names of the partitions that it concerns.
    pub partitions: Vec<String>,
    /// What the source would be sent.
    pub sql: Option<String>,
}

impl Refresher {
    /// Plans a refresh. It asks the sources for their columns, but reads no rows and writes nothing.
    pub fn dry_run(&self, options: &RefreshOptions) -> Result<Vec<Step>> {
        let tables = self.store.latest()?.map(|version| version.manifest.tables).unwrap_or_default();
        let prepared = self.prepare(options, &tables, None, &BTreeSet::new(), &mut None)?;
        let steps = prepared.iter().map(|prepared| steps(prepared).map_err(in_table(prepared.plan.name)));
        Ok(steps.collect::<Result<Vec<_>>>()?.concat())
    }
}

fn steps(Prepared { plan, relation, axis, stamp }: &Prepared<'_>) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    let mut push = |action, reason: &str, spans: &[Span], sql| {
        let partitions = spans.iter().map(Span::to_string).collect();
        steps.extend((!spans.is_empty()).then(|| Step {
            table_name: plan.name.to_owned(),
            action,
            reason: reason.to_owned(),
            partitions,
            sql,
        }));
    };
    if plan.definition.mode == TableMode::Direct {
        push("direct", "read live by each query", &[Span::All], None);
        return Ok(steps);
    }
    let (kept, mut checked, mut loaded) =
        (plan.spans(Treatment::Keep), plan.spans(Treatment::Check), plan.spans(Treatment::Load));
    push("keep", if plan.partial.is_some() { "outside the range" } else { "archived" }, &kept, None);

    let poll = plan.definition.incremental.as_ref().and_then(|policy| policy.poll.clone());
    let is_files = relation.is_files();
    match (axis, stamp) {
        _ if is_files => push("check", "by the files' names, sizes and change marks", &checked, None),
        _ if poll.is_some() => push("check", "by `poll`, once for each partition", &checked, poll),
        (Some(axis), Some(stamp)) => {
            let covered: Vec<Span> = plan.covered().into_iter().map(|at| plan.pieces[at].0).collect();
            push(
                "check",
                "by fingerprint",
                &covered,
                relation.explain_probe(&span_probe(plan, axis, &covered, hashed_with(relation, *stamp)).0),
            );
        }
        (None, Some(_)) => {}
        (_, None) => loaded.append(&mut checked),
    }
    if let Some((column, watermark)) =
        stamp.zip(plan.base().and_then(|base| base.watermark.as_ref())).filter(|_| plan.partial.is_none())
    {
        let scope = axis.as_ref().zip(plan.window).map(|(axis, window)| beyond_refresh(axis, &window));
        let marked = Marked { column, scope, apply: Apply::AddAndUpdate };
        let spans = if axis.is_some() { kept.clone() } else { std::mem::take(&mut checked) };
        push(
            "check",
            "the watermark's remembered ranges",
            &spans,
            relation.explain_probe(&marked.probe_of(relation, watermark)),
        );
        let above = Read::new(0..relation.columns.len(), marked.within_scope(&unread(relation, column, watermark)));
        push("reload if changed", "rows above the watermark", &spans, Some(relation.explain(&above)));
    }

    loaded.sort_unstable();
    let why = plan.afresh.as_deref().unwrap_or(match (plan.partial, axis) {
        (Some(_), _) => "in the range",
        (_, Some(_)) => "new, or in the refresh window",
        _ => "it has no incremental policy",
    });
    for (action, reason, spans) in [("load", why, &loaded), ("reload if changed", "in the refresh window", &checked)] {
        for job in jobs(relation, axis.as_ref(), spans, is_long(plan, relation, spans))? {
            push(action, reason, &job.spans, Some(relation.explain(&job.read)));
        }
    }
    if let Some(window) = plan.window {
        let parts = |span: &Span| plan.pieces.iter().filter(|(piece, _)| span.contains(piece)).count();
        push(
            "merge",
            "the whole period is archive",
            &plan.layout().into_iter().filter(|span| parts(span) > 1).collect::<Vec<_>>(),
            None,
        );
        let stored = plan.previous.iter().flat_map(|previous| &previous.partitions).map(|partition| partition.span);
        let dropped: Vec<Span> =
            stored.filter(|span| span.dates().is_some_and(|days| days.end <= window.archive_start)).collect();
        push("drop", &format!("the archive starts at {}", window.archive_start), &dropped, None);
    }
    Ok(steps)
}
