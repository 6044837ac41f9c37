//! Joins that can multiply rows. The tables are split into as few many-to-one trees as will do, each of which the
//! encoded operator scans, and DataFusion joins those: the smallest first, then whichever adds the fewest rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{DFSchema, NullEquality, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Join, JoinConstraint, JoinType, LogicalPlan, Operator, Projection};

use crate::encoded::Tree;
use crate::flatten::{Flat, Origin};

/// What a subquery is assumed to give.
const GUESSED_ROWS: usize = 1000;

/// Some of the leaves, with the conditions among them and the columns that the others and the result need.
pub(crate) struct Part {
    pub flat: Flat,
    pub schema: Arc<DFSchema>,
    leaves: BTreeSet<usize>,
    tree: Option<Tree>,
}

impl Part {
    fn rows(&self) -> f64 {
        self.tree.as_ref().map_or(GUESSED_ROWS, Tree::estimated_rows) as f64
    }

    /// About how many of its rows one row of the others meets on `keys`.
    fn fan_out(&self, keys: &[(Expr, Expr)]) -> f64 {
        let values = |(_, own): &(Expr, Expr)| Some(self.tree.as_ref()?.estimated_values(own.try_as_col()?)? as f64);
        self.rows() / keys.iter().map(|key| values(key).unwrap_or(self.rows())).fold(1.0, f64::max)
    }
}

/// `None` if there is no order to choose, or an outer join spans two trees.
pub(crate) fn parts(flat: &Flat) -> Result<Option<Vec<Part>>> {
    let Some(groups) = Tree::forest(flat)?.filter(|groups| groups.len() > 1 && flat.leaves.len() > 2) else {
        return Ok(None);
    };
    let lies_in = |group: &BTreeSet<usize>, condition: &Expr| flat.leaves_of(condition).is_subset(group);
    let across = flat.conditions.iter().filter(|condition| !groups.iter().any(|group| lies_in(group, condition)));
    let used: BTreeSet<_> = across.chain(&flat.outputs).flat_map(Expr::column_refs).collect();
    let part = |leaves: &BTreeSet<usize>| {
        let own = leaves.iter().map(|at| &flat.leaves[*at]);
        let fields = own
            .clone()
            .flat_map(|leaf| leaf.schema.iter())
            .filter(|(table, field)| used.contains(&datafusion::common::Column::from((*table, *field))));
        let schema = DFSchema::new_with_metadata(
            fields.map(|(table, field)| (table.cloned(), Arc::clone(field))).collect(),
            Default::default(),
        )?;
        let conditions = flat.conditions.iter().filter(|condition| lies_in(leaves, condition)).cloned().collect();
        let flat = Flat {
            leaves: own.cloned().collect(),
            conditions,
            outputs: schema.columns().into_iter().map(Expr::Column).collect(),
        };
        let tree = Tree::plan(&flat, &[])?.map(|(tree, _)| tree);
        Ok(Part { flat, schema: Arc::new(schema), leaves: leaves.clone(), tree })
    };
    groups.iter().map(part).collect::<Result<_>>().map(Some)
}

/// The subquery that a part is, if it is nothing more, with the columns and conditions of the part.
pub(crate) fn subquery(
    part: &Part,
    rewrite: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>,
) -> Result<Option<LogicalPlan>> {
    let [leaf] = &part.flat.leaves[..] else { return Ok(None) };
    let Origin::Plan(plan) = &leaf.origin else { return Ok(None) };
    let renamed = plan
        .schema()
        .columns()
        .into_iter()
        .zip(leaf.schema.columns())
        .map(|(old, new)| Expr::Column(old).alias_qualified(new.relation, new.name));
    let builder = datafusion::logical_expr::LogicalPlanBuilder::new(LogicalPlan::Projection(Projection::try_new(
        renamed.collect(),
        Arc::new(rewrite(plan.clone())?),
    )?));
    let conditions = conjunction(leaf.filters.iter().chain(&part.flat.conditions).cloned());
    conditions.into_iter().try_fold(builder, |builder, condition| builder.filter(condition))?.build().map(Some)
}

/// Joins the parts, each of which comes with its plan, into a plan with the columns of `like`.
pub(crate) fn join(flat: &Flat, mut parts: Vec<(Part, LogicalPlan)>, like: &LogicalPlan) -> Result<LogicalPlan> {
    parts.sort_by(|(a, _), (b, _)| b.rows().total_cmp(&a.rows()));
    let Some((Part { leaves: mut joined, .. }, mut plan)) = parts.pop() else { return Ok(like.clone()) };
    while !parts.is_empty() {
        let conditions_for = |part: &Part| {
            let (mut keys, mut others) = (Vec::new(), Vec::new());
            let is_over = |expr: &Expr, leaves: &BTreeSet<usize>| flat.leaves_of(expr).is_subset(leaves);
            for condition in flat.conditions.iter().filter(|own| {
                is_over(own, &(&joined | &part.leaves)) && !is_over(own, &joined) && !is_over(own, &part.leaves)
            }) {
                let sides = if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition {
                    vec![(left, right), (right, left)]
                } else {
                    Vec::new()
                };
                match sides.into_iter().find(|(outer, own)| is_over(outer, &joined) && is_over(own, &part.leaves)) {
                    Some((outer, own)) => keys.push((outer.as_ref().clone(), own.as_ref().clone())),
                    None => others.push(condition.clone()),
                }
            }
            (keys, conjunction(others))
        };
        let cost = |at: &usize| {
            let (keys, _) = conditions_for(&parts[*at].0);
            (keys.is_empty(), parts[*at].0.fan_out(&keys).to_bits())
        };
        let (part, next) = parts.swap_remove((0..parts.len()).min_by_key(cost).unwrap_or(0));
        let (keys, filter) = conditions_for(&part);
        let join = Join::try_new(
            Arc::new(plan),
            Arc::new(next),
            keys,
            filter,
            JoinType::Inner,
            JoinConstraint::On,
            NullEquality::NullEqualsNothing,
            false,
        )?;
        plan = LogicalPlan::Join(join);
        joined.extend(part.leaves);
    }
    let outputs = flat
        .outputs
        .iter()
        .zip(like.schema().iter())
        .map(|(expr, (table, field))| expr.clone().alias_qualified(table.cloned(), field.name()));
    Projection::try_new(outputs.collect(), Arc::new(plan)).map(LogicalPlan::Projection)
}
