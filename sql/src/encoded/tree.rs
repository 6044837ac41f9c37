//! Arranges a query's tables as a tree in which each row of a parent meets at most one row of each child.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::stats::Precision;
use datafusion::common::{Column, ColumnStatistics, DFSchema, Result, ScalarValue, TableReference};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprSchemable, JoinType, LogicalPlan, LogicalPlanBuilder, Operator,
};
use tidemill_storage::encoding::Encoding;
use tidemill_storage::values::{from_ints, is_exact};

use super::listed;
use crate::flatten::{Flat, Leaf, LinkKind, Origin};
use crate::table::{Rows, bounds, chunk_infos, row_count};

/// The largest few tables are tried as the root.
const ROOTS_MAX: usize = 3;
/// What a condition is assumed to let through.
const GUESSED_SHARE: f64 = 0.3;

#[derive(Debug)]
pub(super) enum Source {
    Stored(Arc<Rows>),
    /// One of the operator's inputs.
    Input(usize),
}

#[derive(Debug)]
pub(crate) struct Tree {
    pub(super) name: TableReference,
    pub(super) source: Source,
    /// The table's own columns.
    pub(super) columns: DFSchema,
    /// On the table and what its links export.
    pub(super) filters: Vec<Expr>,
    /// A link's probe may use what earlier ones export.
    pub(super) links: Vec<Link>,
}

#[derive(Debug)]
pub(super) struct Link {
    pub kind: LinkKind,
    pub probe: Vec<Expr>,
    pub build: Vec<Expr>,
    pub tree: Tree,
    /// The columns of `tree` that are used above it.
    pub exports: Vec<Column>,
}

#[derive(Clone)]
struct Edge {
    leaf: usize,
    parent: usize,
    kind: LinkKind,
    keys: Vec<(Expr, Expr)>,
}

/// Whether the plan's rows differ in `columns`, as an aggregate's do in its group keys.
pub(crate) fn has_unique(plan: &LogicalPlan, columns: &[usize]) -> bool {
    match plan {
        LogicalPlan::Aggregate(aggregate) => {
            !matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)])
                && (0..aggregate.group_expr.len()).all(|key| columns.contains(&key))
        }
        LogicalPlan::Projection(projection) => {
            let source = |at: &usize| {
                projection.input.schema().maybe_index_of_column(projection.expr[*at].clone().unalias().try_as_col()?)
            };
            has_unique(&projection.input, &columns.iter().filter_map(source).collect::<Vec<_>>())
        }
        LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::SubqueryAlias(_) => {
            has_unique(plan.inputs()[0], columns)
        }
        _ => false,
    }
}

/// The column that `expr` is, perhaps as a wider integer or another kind of text.
pub(crate) fn underlying<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<&'a Column> {
    let Expr::Cast(cast) = expr else { return expr.try_as_col() };
    let (from, to) = (cast.expr.get_type(schema).ok()?, cast.field.data_type());
    let is_wider = from.is_signed_integer() && to.is_signed_integer() && from.primitive_width() <= to.primitive_width();
    underlying(&cast.expr, schema).filter(|_| is_wider || (from.is_string() && to.is_string()))
}

fn is_unique(leaf: &Leaf, keys: &[(Expr, Expr)]) -> Result<bool> {
    let columns: BTreeSet<usize> =
        keys.iter().filter_map(|(_, own)| leaf.schema.maybe_index_of_column(underlying(own, &leaf.schema)?)).collect();
    let columns: Vec<usize> = columns.into_iter().collect();
    match &leaf.origin {
        Origin::Table(table, _) => Ok(!columns.is_empty() && table.rows.is_unique(&columns)?),
        Origin::Plan(plan) => Ok(has_unique(plan, &columns)),
    }
}

/// Keys are compared by their bits, which is not how floats, intervals and nested values compare.
fn can_look_up(leaf: &Leaf, own: &Expr) -> bool {
    use datafusion::arrow::datatypes::DataType::{Interval, Null};
    own.get_type(&leaf.schema).is_ok_and(|of| !of.is_floating() && !of.is_nested() && !matches!(of, Interval(_) | Null))
}

struct Arrangement<'a> {
    flat: &'a Flat,
    root: usize,
    edges: Vec<Edge>,
    conditions: Vec<Expr>,
}

impl<'a> Arrangement<'a> {
    fn new(flat: &'a Flat, root: usize) -> Self {
        Self { flat, root, edges: Vec::new(), conditions: flat.conditions.clone() }
    }

    fn edge_to(&self, leaf: usize) -> Option<&Edge> {
        self.edges.iter().find(|edge| edge.leaf == leaf)
    }

    fn holds(&self, leaf: usize) -> bool {
        leaf == self.root || self.edge_to(leaf).is_some()
    }

    /// The leaf, and those above it up to the root.
    fn path(&self, leaf: usize) -> Vec<usize> {
        std::iter::successors(Some(leaf), |leaf| Some(self.edge_to(*leaf)?.parent)).collect()
    }

    /// The deepest table at which all of `leaves` are known, and a dropped row is dropped from the result.
    fn home(&self, leaves: &BTreeSet<usize>) -> usize {
        let is_inner = |leaf: &usize| self.edge_to(*leaf).is_none_or(|edge| edge.kind == LinkKind::Inner);
        let covers = |above: &usize| {
            leaves.iter().all(|leaf| self.path(*leaf).contains(above)) && self.path(*above).iter().all(is_inner)
        };
        leaves.first().and_then(|first| self.path(*first).into_iter().find(covers)).unwrap_or(self.root)
    }

    /// The keys on which an inner-joined leaf can be looked up, which are taken from the conditions.
    fn take_keys(&mut self, at: usize) -> Result<Option<Vec<(Expr, Expr)>>> {
        let leaf = &self.flat.leaves[at];
        let as_key = |condition: &Expr| {
            let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
            let fits = |(outer, own): &(&Expr, &Expr)| {
                let others = self.flat.leaves_of(outer);
                self.flat.leaves_of(own) == BTreeSet::from([at])
                    && can_look_up(leaf, own)
                    && !others.is_empty()
                    && others.iter().all(|other| self.holds(*other))
            };
            [(&**left, &**right), (&**right, &**left)]
                .into_iter()
                .find(fits)
                .map(|(outer, own)| (outer.clone(), own.clone()))
        };
        let all: Vec<(usize, (Expr, Expr))> =
            self.conditions.iter().enumerate().filter_map(|(at, condition)| Some((at, as_key(condition)?))).collect();
        for choice in all.chunks(1).chain(Some(&all[..]).filter(|all| all.len() > 1)) {
            let (used, keys): (Vec<usize>, Vec<_>) = choice.iter().cloned().unzip();
            if is_unique(leaf, &keys)? {
                used.into_iter().rev().for_each(|at| drop(self.conditions.remove(at)));
                return Ok(Some(keys));
            }
        }
        Ok(None)
    }

    /// Attaches every leaf that it can, but for those `taken`, and says whether it has them all.
    fn attach_all(&mut self, taken: &BTreeSet<usize>) -> Result<bool> {
        loop {
            let before = self.edges.len();
            for (at, leaf) in self.flat.leaves.iter().enumerate() {
                let link = match &leaf.link {
                    _ if self.holds(at) || taken.contains(&at) => None,
                    None => self.take_keys(at)?.map(|keys| (LinkKind::Inner, keys)),
                    Some((kind, keys)) => {
                        let is_ready = keys.iter().all(|(outer, own)| {
                            can_look_up(leaf, own) && self.flat.leaves_of(outer).iter().all(|other| self.holds(*other))
                        });
                        (is_ready && (*kind != LinkKind::Left || is_unique(leaf, keys)?)).then(|| (*kind, keys.clone()))
                    }
                };
                if let Some((kind, keys)) = link {
                    let parent = self.home(&keys.iter().flat_map(|(outer, _)| self.flat.leaves_of(outer)).collect());
                    self.edges.push(Edge { leaf: at, parent, kind, keys });
                }
            }
            if self.edges.len() == before {
                return Ok(before + 1 == self.flat.leaves.len());
            }
        }
    }

    /// One of a leaf's keys, and the join of a filtered table that lets only some values of that key into the result.
    fn sideways(&self, at: usize) -> Option<(&Expr, &Edge)> {
        let edge = self.edge_to(at).filter(|edge| edge.kind != LinkKind::NotIn)?;
        // Only an earlier join is looked at, so that two tables cannot wait for each other.
        let earlier = self.edges.iter().take_while(|other| other.leaf != at).filter(|other| {
            let (leaf, drops) = (&self.flat.leaves[other.leaf], |leaf: &usize| {
                self.edge_to(*leaf).is_none_or(|edge| matches!(edge.kind, LinkKind::Inner | LinkKind::Semi))
            });
            other.keys.len() == 1
                && matches!(leaf.origin, Origin::Table(..))
                && !leaf.filters.is_empty()
                && self.path(other.leaf).iter().all(drops)
        });
        earlier
            .flat_map(|other| edge.keys.iter().map(move |key| (key, other)))
            .find(|((outer, _), other)| [&other.keys[0].0, &other.keys[0].1].contains(&outer))
            .map(|((_, own), other)| (own, other))
    }

    /// A grouped subquery without the groups that the rest of the query has no use for.
    fn narrowed(&self, at: usize, plan: &LogicalPlan) -> Option<LogicalPlan> {
        let ((key, filter), LogicalPlan::Aggregate(aggregate)) = (self.sideways(at)?, plan) else { return None };
        let Origin::Table(_, scan) = &self.flat.leaves[filter.leaf].origin else { return None };
        let group = aggregate
            .group_expr
            .get(self.flat.leaves[at].schema.maybe_index_of_column(key.try_as_col()?)?)
            .filter(|group| group.try_as_col().is_some())?;
        let wanted = Expr::Column(Column::new(Some("__wanted"), &filter.keys[0].1.try_as_col()?.name));
        let keys = LogicalPlanBuilder::new(LogicalPlan::TableScan(scan.as_ref().clone()))
            .alias("__wanted")
            .ok()?
            .build()
            .ok()?;
        let input = LogicalPlanBuilder::new_from_arc(Arc::clone(&aggregate.input)).join_with_expr_keys(
            keys,
            JoinType::LeftSemi,
            (vec![group.clone()], vec![wanted]),
            None,
        );
        Aggregate::try_new(
            Arc::new(input.ok()?.build().ok()?),
            aggregate.group_expr.clone(),
            aggregate.aggr_expr.clone(),
        )
        .ok()
        .map(LogicalPlan::Aggregate)
    }

    fn tree(&self, at: usize, used_above: &[&Expr], inputs: &mut Vec<LogicalPlan>) -> Tree {
        let leaf = &self.flat.leaves[at];
        let source = match &leaf.origin {
            Origin::Table(table, _) => Source::Stored(Arc::clone(&table.rows)),
            Origin::Plan(plan) => {
                inputs.push(self.narrowed(at, plan).unwrap_or_else(|| plan.clone()));
                Source::Input(inputs.len() - 1)
            }
        };
        let placed = self.conditions.iter().filter(|condition| self.home(&self.flat.leaves_of(condition)) == at);
        let filters: Vec<Expr> = leaf.filters.iter().chain(placed).cloned().collect();
        let edges = || self.edges.iter().filter(|edge| edge.parent == at);
        let used: Vec<&Expr> = used_above
            .iter()
            .copied()
            .chain(&filters)
            .chain(edges().flat_map(|edge| &edge.keys).map(|(outer, _)| outer))
            .collect();
        let links = edges().map(|edge| {
            let below: Vec<_> = (0..self.flat.leaves.len())
                .filter(|other| self.path(*other).contains(&edge.leaf))
                .map(|other| &self.flat.leaves[other].name)
                .collect();
            let exports = used
                .iter()
                .flat_map(|expr| expr.column_refs())
                .filter(|column| column.relation.as_ref().is_some_and(|name| below.contains(&name)));
            let exports: Vec<Column> = exports.cloned().collect::<BTreeSet<_>>().into_iter().collect();
            let exported: Vec<Expr> = exports.iter().cloned().map(Expr::Column).collect();
            let (probe, build) = edge.keys.iter().cloned().unzip();
            Link {
                kind: edge.kind,
                probe,
                build,
                tree: self.tree(edge.leaf, &exported.iter().collect::<Vec<_>>(), inputs),
                exports,
            }
        });
        let mut links: Vec<Link> = links.collect();
        if let (Source::Stored(rows), Some((key, filter))) = (&source, self.sideways(at))
            && let other @ Leaf { origin: Origin::Table(table, _), .. } = &self.flat.leaves[filter.leaf]
            && !self.path(at).contains(&filter.leaf)
            && row_count(&table.rows.segments) < row_count(&rows.segments)
        {
            let (name, columns, filters) = (other.name.clone(), other.schema.clone(), other.filters.clone());
            let tree =
                Tree { name, source: Source::Stored(Arc::clone(&table.rows)), columns, filters, links: Vec::new() };
            let (probe, build) = (vec![key.clone()], vec![filter.keys[0].1.clone()]);
            links.push(Link { kind: LinkKind::Semi, probe, build, tree, exports: Vec::new() });
        }
        Tree { name: leaf.name.clone(), source, columns: leaf.schema.clone(), filters, links }
    }
}

impl Tree {
    /// The leaves that may be a root, largest first. `None` if a leaf has live rows.
    fn roots(flat: &Flat) -> Option<Vec<usize>> {
        let mut roots = Vec::new();
        for (at, leaf) in flat.leaves.iter().enumerate() {
            match &leaf.origin {
                Origin::Table(table, _) if table.live.is_some() => return None,
                Origin::Table(table, _) if leaf.link.is_none() => {
                    roots.push((std::cmp::Reverse(row_count(&table.rows.segments)), at))
                }
                _ => {}
            }
        }
        roots.sort_unstable();
        Some(roots.into_iter().map(|(_, at)| at).collect())
    }

    /// The leaves in groups, each of which is a tree or a lone subquery. `None` if an outer join fits in none.
    pub fn forest(flat: &Flat) -> Result<Option<Vec<BTreeSet<usize>>>> {
        let (Some(roots), mut groups, mut taken) = (Self::roots(flat), Vec::new(), BTreeSet::new()) else {
            return Ok(None);
        };
        for root in roots {
            if !taken.contains(&root) {
                let mut arrangement = Arrangement::new(flat, root);
                arrangement.attach_all(&taken)?;
                let group: BTreeSet<usize> = arrangement.edges.iter().map(|edge| edge.leaf).chain([root]).collect();
                taken.extend(&group);
                groups.push(group);
            }
        }
        let rest = (0..flat.leaves.len()).filter(|at| !taken.contains(at));
        Ok(rest
            .map(|at| flat.leaves[at].link.is_none().then(|| BTreeSet::from([at])))
            .chain(groups.into_iter().map(Some))
            .collect())
    }

    /// The tree, and the plans that it takes as inputs. `None` if some join could multiply rows.
    pub fn plan(flat: &Flat, outputs: &[&Expr]) -> Result<Option<(Self, Vec<LogicalPlan>)>> {
        for root in Self::roots(flat).into_iter().flatten().take(ROOTS_MAX) {
            let mut arrangement = Arrangement::new(flat, root);
            if arrangement.attach_all(&BTreeSet::new())? {
                let mut inputs = Vec::new();
                return Ok(Some((arrangement.tree(root, outputs, &mut inputs), inputs)));
            }
        }
        Ok(None)
    }

    /// Whether one of `exprs` is a column of the table that is never NULL and never repeats.
    pub(super) fn has_key_among(&self, exprs: &[Expr]) -> bool {
        let Source::Stored(rows) = &self.source else { return false };
        let mut columns: Vec<usize> =
            exprs.iter().filter_map(|expr| self.columns.maybe_index_of_column(expr.try_as_col()?)).collect();
        columns.retain(|column| {
            chunk_infos(&rows.segments, *column).all(|chunk| chunk.nulls == 0)
                && !self.columns.field(*column).data_type().is_floating()
        });
        // Integers are the quickest to find out about.
        columns.sort_by_key(|column| bounds(&rows.segments, *column).is_none());
        columns.into_iter().any(|column| rows.is_unique(&[column]).unwrap_or(false))
    }

    pub(super) fn table_rows(&self) -> usize {
        if let Source::Stored(rows) = &self.source { row_count(&rows.segments) } else { 1000 }
    }

    fn share(&self) -> f64 {
        let links = self.links.iter().filter(|link| link.kind != LinkKind::Left).map(|link| link.tree.share());
        GUESSED_SHARE.powi(self.filters.len().min(4) as i32) * links.product::<f64>()
    }

    pub fn estimated_rows(&self) -> usize {
        (self.table_rows() as f64 * self.share()).ceil() as usize
    }

    /// About how many values a column of the tree has.
    pub fn estimated_values(&self, column: &Column) -> Option<usize> {
        let (Some(at), Source::Stored(rows)) = (self.columns.maybe_index_of_column(column), &self.source) else {
            return self.links.iter().find_map(|link| link.tree.estimated_values(column));
        };
        let entries = chunk_infos(&rows.segments, at).map(|chunk| {
            if let Encoding::Dictionary(entries) = chunk.encoding { entries as usize } else { usize::MAX }
        });
        let values = bounds(&rows.segments, at)
            .map_or_else(|| entries.max().unwrap_or(1), |(min, max)| (max.abs_diff(min) as usize).saturating_add(1));
        Some(values.min(self.table_rows()))
    }

    /// What is known of a column of the table itself. Its bounds are exact only while no row is left out.
    pub(super) fn statistics(&self, expr: &Expr) -> Option<ColumnStatistics> {
        let (column, Source::Stored(rows)) = (expr.try_as_col()?, &self.source) else { return None };
        let distinct_count = Precision::Inexact(self.estimated_values(column)?.min(self.estimated_rows()));
        let Some(at) = self.columns.maybe_index_of_column(column) else {
            return Some(ColumnStatistics { distinct_count, ..ColumnStatistics::new_unknown() });
        };
        let data_type = self.columns.field(at).data_type();
        let scalar = |value: i64| {
            from_ints(vec![value], None, data_type).ok().and_then(|array| ScalarValue::try_from_array(&array, 0).ok())
        };
        let [min_value, max_value] =
            match bounds(&rows.segments, at).filter(|(min, max)| min <= max && is_exact(data_type)) {
                Some((min, max)) => [min, max].map(|value| scalar(value).map_or(Precision::Absent, Precision::Exact)),
                None => [Precision::Absent, Precision::Absent],
            };
        let null_count = Precision::Exact(chunk_infos(&rows.segments, at).map(|chunk| chunk.nulls as usize).sum());
        let statistics =
            ColumnStatistics { null_count, min_value, max_value, distinct_count, ..ColumnStatistics::new_unknown() };
        Some(if self.gives_every_row() { statistics } else { statistics.to_inexact() })
    }

    /// Whether it gives each row that its segments were written with.
    pub(super) fn gives_every_row(&self) -> bool {
        let is_whole = matches!(&self.source, Source::Stored(rows) if rows.segments.iter().all(|reader| reader.segment.deleted.is_none()));
        is_whole && self.filters.is_empty() && self.links.is_empty()
    }

    /// About how many groups there are before any filter.
    pub(super) fn possible_groups(&self, groups: &[Expr]) -> usize {
        // A function of a column, such as its month, usually has far fewer values.
        let values = |group: &Expr| group.try_as_col().and_then(|column| self.estimated_values(column)).unwrap_or(30);
        groups.iter().map(values).fold(1, usize::saturating_mul).min(self.table_rows()).max(1)
    }
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "table={}", self.name)?;
        if !self.filters.is_empty() {
            write!(f, ", filters=[{}]", listed(&self.filters))?;
        }
        let link = |link: &Link| {
            let keys = link.probe.iter().zip(&link.build).map(|(probe, build)| format!("{probe} = {build}"));
            format!("{:?}({} on {})", link.kind, link.tree, listed(keys))
        };
        if self.links.is_empty() { Ok(()) } else { write!(f, ", joins=[{}]", listed(self.links.iter().map(link))) }
    }
}
