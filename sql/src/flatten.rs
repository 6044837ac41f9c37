//! A tree of projections, filters and joins as one list of leaves and conditions.
//!
//! `SELECT a + 1 AS x FROM f JOIN d ON f.k = d.k WHERE d.y > 0` becomes the leaves `f` and `d`, the conditions
//! `f.k = d.k` and `d.y > 0`, and the output `f.a + 1`. Every leaf gets a name of its own, so that a column
//! means one thing however the query aliased it.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, NullEquality, Result, TableReference};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, TableScan};

use crate::table::ModelTable;

/// Inlining projections can multiply an expression's size.
const EXPRESSION_NODES_MAX: usize = 5000;

#[derive(Debug, Clone)]
pub(crate) enum Origin {
    Table(ModelTable, Box<TableScan>),
    /// Any other plan, which DataFusion runs.
    Plan(LogicalPlan),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LinkKind {
    Inner,
    Left,
    Semi,
    Anti,
    /// `NOT IN`, which a NULL on either side fails.
    NotIn,
}

#[derive(Debug, Clone)]
pub(crate) struct Leaf {
    pub name: TableReference,
    pub origin: Origin,
    pub schema: DFSchema,
    /// Conditions on this leaf alone, which hold before any join.
    pub filters: Vec<Expr>,
    /// How a leaf that is not simply inner-joined is attached: pairs of an outer and an own key.
    pub link: Option<(LinkKind, Vec<(Expr, Expr)>)>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Flat {
    pub leaves: Vec<Leaf>,
    pub conditions: Vec<Expr>,
    /// The plan's columns.
    pub outputs: Vec<Expr>,
}

/// Whether the expression gives the same for a row wherever and however often it is evaluated.
pub(crate) fn is_movable(expr: &Expr) -> bool {
    let is_bound = |expr: &Expr| {
        use Expr::{
            Exists, HigherOrderFunction, InSubquery, OuterReferenceColumn, Placeholder, ScalarSubquery, SetComparison,
            Unnest,
        };
        let needs_more = matches!(
            expr,
            Exists(_)
                | InSubquery(_)
                | ScalarSubquery(_)
                | SetComparison(_)
                | OuterReferenceColumn(..)
                | Placeholder(_)
                | Unnest(_)
                | HigherOrderFunction(_)
        );
        Ok(needs_more || expr.is_volatile_node())
    };
    !expr.exists(is_bound).unwrap_or(true)
}

/// `expr`, which is over `schema`, in terms of the expressions that give that schema's columns.
pub(crate) fn inline(expr: &Expr, schema: &DFSchema, columns: &[Expr]) -> Result<Expr> {
    expr.clone()
        .transform_up(|expr| match expr {
            Expr::Column(column) => Ok(Transformed::yes(columns[schema.index_of_column(&column)?].clone())),
            Expr::Alias(alias) => Ok(Transformed::yes(*alias.expr)),
            other => Ok(Transformed::no(other)),
        })
        .data()
}

fn is_small(expr: &Expr) -> bool {
    let mut nodes = 0;
    let too_many = expr.exists(|_| {
        nodes += 1;
        Ok(nodes > EXPRESSION_NODES_MAX)
    });
    !too_many.unwrap_or(true)
}

/// Whether a row meets at most one of the right side's, which makes a semi join an inner one.
fn meets_one_row(join: &Join) -> bool {
    let keys = join.on.iter().filter_map(|(_, key)| join.right.schema().maybe_index_of_column(key.try_as_col()?));
    crate::encoded::has_unique(&join.right, &keys.collect::<Vec<_>>())
}

/// The join's kind, with the side that keeps its rows first. `None` for one that stays a leaf.
fn sides(join: &Join) -> Option<(LinkKind, bool)> {
    let anti = if join.null_aware { LinkKind::NotIn } else { LinkKind::Anti };
    let (kind, is_swapped) = match join.join_type {
        JoinType::Inner => (LinkKind::Inner, false),
        JoinType::Left => (LinkKind::Left, false),
        JoinType::Right => (LinkKind::Left, true),
        JoinType::LeftSemi if join.filter.is_some() && meets_one_row(join) => (LinkKind::Inner, false),
        JoinType::LeftSemi => (LinkKind::Semi, false),
        JoinType::RightSemi => (LinkKind::Semi, true),
        JoinType::LeftAnti => (anti, false),
        JoinType::RightAnti => (anti, true),
        _ => return None,
    };
    let is_keyed = join.filter.is_none() && !join.on.is_empty() && (kind != LinkKind::NotIn || join.on.len() == 1);
    let is_plain = join.null_equality == NullEquality::NullEqualsNothing
        && join.on.iter().flat_map(|(left, right)| [left, right]).chain(&join.filter).all(is_movable);
    (is_plain && (kind == LinkKind::Inner || is_keyed)).then_some((kind, is_swapped))
}

impl Flat {
    pub fn of(plan: &LogicalPlan) -> Result<Self> {
        let mut flat = Self::default();
        flat.outputs = flat.add(plan)?;
        Ok(flat)
    }

    /// The leaves whose columns `expr` uses.
    pub fn leaves_of(&self, expr: &Expr) -> BTreeSet<usize> {
        expr.column_refs()
            .into_iter()
            .filter_map(|column| self.leaves.iter().position(|leaf| column.relation.as_ref() == Some(&leaf.name)))
            .collect()
    }

    /// The conditions, and the outer key of each link.
    pub fn joining(&self) -> impl Iterator<Item = &Expr> {
        let keys = self.leaves.iter().flat_map(|leaf| &leaf.link).flat_map(|(_, keys)| keys);
        self.conditions.iter().chain(keys.map(|(outer, _)| outer))
    }

    /// The columns of all leaves.
    pub fn schema(&self) -> Result<DFSchema> {
        self.leaves.iter().try_fold(DFSchema::empty(), |schema, leaf| schema.join(&leaf.schema))
    }

    fn add_leaf(&mut self, origin: Origin) -> Result<Vec<Expr>> {
        let (base, schema) = match &origin {
            Origin::Table(table, _) => (table.name.as_str(), &table.rows.schema),
            Origin::Plan(plan) => ("subquery", plan.schema().inner()),
        };
        let mut names = std::iter::once(base.to_owned())
            .chain((2..).map(|number| format!("{base}_{number}")))
            .map(TableReference::bare);
        let name = names
            .find(|name| self.leaves.iter().all(|leaf| leaf.name != *name))
            .unwrap_or_else(|| TableReference::bare(base));
        let fields = schema.fields().iter().enumerate().map(|(at, field)| {
            let is_repeat = schema.fields()[..at].iter().any(|other| other.name() == field.name());
            let own = field.as_ref().clone().with_nullable(true);
            (
                Some(name.clone()),
                Arc::new(if is_repeat { own.with_name(format!("{} {at}", field.name())) } else { own }),
            )
        });
        let schema = DFSchema::new_with_metadata(fields.collect(), Default::default())?;
        let columns = schema.columns().into_iter().map(Expr::Column).collect();
        self.leaves.push(Leaf { name, origin, schema, filters: Vec::new(), link: None });
        Ok(columns)
    }

    fn add_scan(&mut self, table: ModelTable, scan: &TableScan) -> Result<Vec<Expr>> {
        let whole = DFSchema::try_from_qualified_schema(scan.table_name.clone(), &table.rows.schema)?;
        let columns = self.add_leaf(Origin::Table(table, Box::new(scan.clone())))?;
        let by_name = |filter: &Expr| {
            let unqualified = filter.clone().transform(|expr| match expr {
                Expr::Column(column) => Ok(Transformed::yes(Expr::Column(Column::new_unqualified(column.name)))),
                other => Ok(Transformed::no(other)),
            });
            inline(&unqualified.data()?, &whole, &columns)
        };
        let filters = scan.filters.iter().map(by_name).collect::<Result<Vec<_>>>()?;
        self.leaves
            .last_mut()
            .into_iter()
            .for_each(|leaf| leaf.filters = filters.iter().cloned().flat_map(split_conjunction_owned).collect());
        Ok(scan
            .projection
            .as_ref()
            .map_or_else(|| columns.clone(), |chosen| chosen.iter().map(|at| columns[*at].clone()).collect()))
    }

    /// Adds the side of an outer, semi or anti join that is looked into, as one leaf.
    fn add_attached(&mut self, plan: &LogicalPlan, kind: LinkKind) -> Result<Vec<Expr>> {
        let (leaves, conditions) = (self.leaves.len(), self.conditions.len());
        let outputs = self.add(plan)?;
        // Where nothing matches, an outer join makes the columns NULL, not what would be computed from NULL.
        if self.leaves.len() == leaves + 1
            && (kind != LinkKind::Left || outputs.iter().all(|output| matches!(output, Expr::Column(_))))
        {
            let own = self.conditions.split_off(conditions);
            self.leaves[leaves].filters.extend(own);
            return Ok(outputs);
        }
        self.leaves.truncate(leaves);
        self.conditions.truncate(conditions);
        self.add_leaf(Origin::Plan(plan.clone()))
    }

    fn add_join(&mut self, join: &Join, kind: LinkKind, is_swapped: bool) -> Result<Vec<Expr>> {
        let (kept, other) = if is_swapped { (&join.right, &join.left) } else { (&join.left, &join.right) };
        let kept_columns = self.add(kept)?;
        let other_columns = if kind == LinkKind::Inner { self.add(other)? } else { self.add_attached(other, kind)? };
        let keys = join.on.iter().map(|(left, right)| {
            let (outer, own) = if is_swapped { (right, left) } else { (left, right) };
            Ok((inline(outer, kept.schema(), &kept_columns)?, inline(own, other.schema(), &other_columns)?))
        });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let mut outputs = match kind {
            LinkKind::Semi | LinkKind::Anti | LinkKind::NotIn => kept_columns,
            _ if is_swapped => [other_columns, kept_columns].concat(),
            _ => [kept_columns, other_columns].concat(),
        };
        if kind == LinkKind::Inner {
            self.conditions.extend(keys.into_iter().map(|(left, right)| left.eq(right)));
            if let Some(filter) = &join.filter {
                self.conditions.extend(split_conjunction_owned(inline(
                    filter,
                    &join.left.schema().join(join.right.schema())?,
                    &outputs,
                )?));
            }
            outputs.truncate(join.schema.fields().len());
        } else if let Some(leaf) = self.leaves.last_mut() {
            leaf.link = Some((kind, keys));
        }
        Ok(outputs)
    }

    /// Returns the expressions for the plan's columns.
    fn add(&mut self, plan: &LogicalPlan) -> Result<Vec<Expr>> {
        match plan {
            LogicalPlan::SubqueryAlias(alias) => return self.add(&alias.input),
            LogicalPlan::Projection(projection) if projection.expr.iter().all(is_movable) => {
                let (leaves, conditions) = (self.leaves.len(), self.conditions.len());
                let columns = self.add(&projection.input)?;
                let outputs = projection
                    .expr
                    .iter()
                    .map(|expr| inline(expr, projection.input.schema(), &columns))
                    .collect::<Result<Vec<_>>>()?;
                if outputs.iter().all(is_small) {
                    return Ok(outputs);
                }
                self.leaves.truncate(leaves);
                self.conditions.truncate(conditions);
            }
            LogicalPlan::Filter(filter) if is_movable(&filter.predicate) => {
                let columns = self.add(&filter.input)?;
                self.conditions.extend(split_conjunction_owned(inline(
                    &filter.predicate,
                    filter.input.schema(),
                    &columns,
                )?));
                return Ok(columns);
            }
            LogicalPlan::Join(join) => {
                if let Some((kind, is_swapped)) = sides(join) {
                    return self.add_join(join, kind, is_swapped);
                }
            }
            LogicalPlan::TableScan(scan) => {
                if let Some(table) = ModelTable::of(scan) {
                    return self.add_scan(table, scan);
                }
            }
            _ => {}
        }
        self.add_leaf(Origin::Plan(plan.clone()))
    }
}
