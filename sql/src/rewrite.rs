//! The last optimizer rule: from the top down, hands each largest piece that it can to tidemill's operators.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNodeRecursion};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, TableScan, Union};

use crate::encoded::{Encoded, Output, Tree};
use crate::flatten::{Flat, inline};
use crate::live;
use crate::measures::{Measure, Partial, Split};
use crate::operator::Node;
use crate::table::ModelTable;

/// How much of a plan the encoded operator may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(crate) enum Scope {
    /// It only decodes.
    Plain,
    /// It also filters.
    Scans,
    Everything,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Rewriter {
    scope: Scope,
}

pub(crate) fn union(parts: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    match <[LogicalPlan; 1]>::try_from(parts) {
        Ok([only]) => Ok(only),
        Err(parts) => Ok(LogicalPlan::Union(Union {
            schema: Arc::clone(parts[0].schema()),
            inputs: parts.into_iter().map(Arc::new).collect(),
        })),
    }
}

impl Rewriter {
    pub fn new(scope: Scope) -> Self {
        Self { scope }
    }

    pub fn rewrite(self, plan: LogicalPlan) -> Result<LogicalPlan> {
        plan.transform_down_with_subqueries(|plan| {
            let replacement = match &plan {
                LogicalPlan::TableScan(scan) => {
                    ModelTable::of(scan).map(|table| self.scan(&plan, scan, &table)).transpose()?
                }
                _ if self.scope < Scope::Everything => None,
                LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate)?,
                LogicalPlan::Join(_) | LogicalPlan::Projection(_) | LogicalPlan::Filter(_) => self.joins(&plan)?,
                _ => None,
            };
            Ok(replacement.map_or(Transformed::no(plan), |new| Transformed::new(new, true, TreeNodeRecursion::Jump)))
        })
        .data()
    }

    fn encoded(self, flat: &Flat, output: Output, like: &LogicalPlan) -> Result<Option<LogicalPlan>> {
        let Some((tree, inputs)) = Tree::plan(flat, &output.exprs())? else { return Ok(None) };
        let inputs = inputs.into_iter().map(|input| self.rewrite(input)).collect::<Result<_>>()?;
        Ok(Some(Node::plan(Encoded::new(tree, output, flat.schema()?), inputs, Arc::clone(like.schema()))))
    }

    fn scan(self, plan: &LogicalPlan, scan: &TableScan, table: &ModelTable) -> Result<LogicalPlan> {
        if let Some(live) = &table.live {
            let stored = live
                .has_stored_rows()
                .then(|| self.rewrite(LogicalPlan::TableScan(live::stored_only(scan, table))))
                .transpose()?;
            return union(stored.into_iter().chain([live.scan(scan, self.scope > Scope::Plain)?]).collect());
        }
        if let Some(filter) = conjunction(scan.filters.clone()).filter(|_| self.scope == Scope::Plain) {
            let whole = LogicalPlanBuilder::scan(scan.table_name.clone(), Arc::clone(&scan.source), None)?;
            return self.rewrite(
                whole.filter(filter)?.project(plan.schema().columns().into_iter().map(Expr::Column))?.build()?,
            );
        }
        let flat = Flat::of(plan)?;
        let encoded = self.encoded(&flat, Output::Rows(flat.outputs.clone()), plan)?;
        encoded.map_or_else(|| datafusion::common::internal_err!("a scan could not be planned"), Ok)
    }

    fn joins(self, plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
        let flat = Flat::of(plan)?;
        if flat.leaves.len() < 2 { Ok(None) } else { self.encoded(&flat, Output::Rows(flat.outputs.clone()), plan) }
    }

    /// The partial aggregate over `input`, on the encoded operator.
    fn partial(self, partial: &Partial, input: &Arc<LogicalPlan>) -> Result<Option<LogicalPlan>> {
        let (flat, plan) = (Flat::of(input)?, partial.plan(Arc::clone(input))?);
        let output = Output::Groups { partial: inlined(partial, input, &flat)?, fallback: Box::new(plan.clone()) };
        self.encoded(&flat, output, &plan)
    }

    fn aggregate(self, aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
        let (input, flat) = (&aggregate.input, Flat::of(&aggregate.input)?);
        let live_leaf = live::only_live_leaf(&flat);
        let Some(split) = Split::of(aggregate, live_leaf.is_some())? else { return Ok(None) };
        let Some(leaf) = live_leaf else {
            return self.partial(&split.partial, input)?.map(|partial| split.finish(partial)).transpose();
        };
        // Each row comes from the stored part or the live one, so each part is aggregated where it lies.
        let mut parts = Vec::new();
        if let Some(stored) = leaf.without_live_rows(input)? {
            let encoded = self.partial(&split.partial, &stored)?;
            parts.push(encoded.map_or_else(|| self.beneath(split.partial.plan(stored)?), Ok)?);
        }
        parts.push(self.beneath(leaf.aggregate(&split.partial, &inlined(&split.partial, input, &flat)?, input)?)?);
        split.finish(union(parts)?).map(Some)
    }

    /// Leaves the plan's top node to DataFusion.
    fn beneath(self, plan: LogicalPlan) -> Result<LogicalPlan> {
        use datafusion::common::tree_node::TreeNode;
        plan.map_children(|input| self.rewrite(input).map(Transformed::yes)).data()
    }
}

/// `partial` in terms of the leaves of its input.
fn inlined(partial: &Partial, input: &LogicalPlan, flat: &Flat) -> Result<Partial> {
    let inline = |expr: &Expr| inline(expr, input.schema(), &flat.outputs);
    let measures =
        partial.measures.iter().map(|measure| Ok(Measure { argument: inline(&measure.argument)?, ..measure.clone() }));
    Ok(Partial {
        groups: partial.groups.iter().map(inline).collect::<Result<_>>()?,
        measures: measures.collect::<Result<_>>()?,
    })
}
