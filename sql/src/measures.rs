//! An aggregate as simple measures (count, sum, min, max) and what finishes them.
//!
//! `avg(x)` is `sum(x) / count(x)`. Where parts must be merged (grouping sets, live rows) or an aggregate only
//! depends on which values occur (`min` of text, `sum(DISTINCT x)`), an ordinary aggregate runs on top, and such
//! an argument becomes one more group key below.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, Result, ScalarValue};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, Projection, cast, lit, when};
use tidemill_sources::Function;
use tidemill_storage::values::is_number;

use crate::flatten::is_movable;
use crate::semantics::exact_sum;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Measure {
    pub function: Function,
    pub argument: Expr,
    /// Only with [`Function::Count`].
    pub is_distinct: bool,
}

impl Measure {
    pub fn new(function: Function, argument: Expr) -> Self {
        Self { function, argument, is_distinct: false }
    }

    pub fn expr(&self) -> Expr {
        let function = match self.function {
            Function::Count => count_udaf(),
            Function::Sum => exact_sum(),
            Function::Min => min_udaf(),
            Function::Max => max_udaf(),
        };
        Expr::AggregateFunction(AggregateFunction::new_udf(
            function,
            vec![self.argument.clone()],
            self.is_distinct,
            None,
            Vec::new(),
            None,
        ))
    }

    /// The measure that merges parts of this one, which are in `column`.
    pub fn merging(&self, column: Expr) -> Self {
        Self::new(if self.function == Function::Count { Function::Sum } else { self.function }, column)
    }
}

fn column(prefix: &str, at: usize) -> Expr {
    Expr::Column(Column::new_unqualified(format!("__{prefix}{at}")))
}

fn named(prefix: &str, exprs: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
    exprs.into_iter().enumerate().map(|(at, expr)| expr.alias(format!("__{prefix}{at}"))).collect()
}

/// Where `item` is in `list`, which gets it if it lacks it.
pub(crate) fn position<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// Group keys and measures over one input.
#[derive(Debug, Clone, Default)]
pub(crate) struct Partial {
    pub groups: Vec<Expr>,
    pub measures: Vec<Measure>,
}

impl Partial {
    pub fn plan(&self, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
        let measures = named("m", self.measures.iter().map(Measure::expr));
        Aggregate::try_new(input, named("g", self.groups.iter().cloned()), measures).map(LogicalPlan::Aggregate)
    }
}

pub(crate) struct Split<'a> {
    original: &'a Aggregate,
    pub partial: Partial,
    /// The aggregates on top, if there is a top.
    merges: Option<Vec<Expr>>,
    /// The original's aggregates, over the top's columns or else the partial's.
    results: Vec<Expr>,
}

/// The call's argument, made NULL where its FILTER fails.
fn argument(call: &AggregateFunction) -> Option<Expr> {
    let [argument] = call.params.args.as_slice() else { return None };
    let argument = call
        .params
        .filter
        .as_ref()
        .map_or(Ok(argument.clone()), |filter| when(filter.as_ref().clone(), argument.clone()).end())
        .ok()?;
    (is_movable(&argument) && call.params.order_by.is_empty()).then_some(argument)
}

impl<'a> Split<'a> {
    /// `None` if some aggregate cannot be split. `has_parts` says that the partial will run on several inputs.
    pub fn of(original: &'a Aggregate, has_parts: bool) -> Result<Option<Self>> {
        let schema = original.input.schema();
        let groups: Vec<Expr> = grouping_set_to_exprlist(&original.group_expr)?.into_iter().cloned().collect();
        let call = |expr: &Expr| {
            if let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data {
                argument(&call).map(|argument| (call, argument))
            } else {
                None
            }
        };
        let Some(calls) =
            original.aggr_expr.iter().map(call).collect::<Option<Vec<_>>>().filter(|_| groups.iter().all(is_movable))
        else {
            return Ok(None);
        };
        let is_by_value = |(call, argument): &(AggregateFunction, Expr)| match call.func.name() {
            "min" | "max" => !argument.get_type(schema).is_ok_and(|data_type| is_number(&data_type)),
            name => call.params.distinct && name != "count",
        };
        let has_top =
            has_parts || matches!(original.group_expr[..], [Expr::GroupingSet(_)]) || calls.iter().any(is_by_value);
        let mut split = Self {
            original,
            partial: Partial { groups, measures: Vec::new() },
            merges: has_top.then(Vec::new),
            results: Vec::new(),
        };
        let first_result = original.schema.fields().len() - calls.len();
        for (at, pair) in calls.into_iter().enumerate() {
            let result_type = original.schema.field(first_result + at).data_type();
            let result = match (
                is_by_value(&pair) || pair.0.params.distinct && pair.0.func.name() == "count",
                &mut split.merges,
                pair,
            ) {
                (true, Some(merges), (mut call, argument)) => {
                    call.params.args = vec![column("g", position(&mut split.partial.groups, argument))];
                    call.params.filter = None;
                    Some(column("t", position(merges, Expr::AggregateFunction(call))))
                }
                (_, _, (call, argument)) => split.simple(&call, argument, schema, result_type)?,
            };
            let Some(result) = result else { return Ok(None) };
            split.results.push(result);
        }
        Ok(Some(split))
    }

    pub fn has_top(&self) -> bool {
        self.merges.is_some()
    }

    fn add(&mut self, measure: Measure) -> Result<Expr> {
        let own = column("m", position(&mut self.partial.measures, measure.clone()));
        let Some(merges) = &mut self.merges else { return Ok(own) };
        let merged = column("t", position(merges, measure.merging(own).expr()));
        if measure.function == Function::Count {
            when(merged.clone().is_null(), lit(0_i64)).otherwise(merged)
        } else {
            Ok(merged)
        }
    }

    fn simple(
        &mut self,
        call: &AggregateFunction,
        argument: Expr,
        schema: &DFSchema,
        result_type: &DataType,
    ) -> Result<Option<Expr>> {
        let argument_type = argument.get_type(schema)?;
        let can_sum = matches!(argument_type, DataType::Int64 | DataType::Float64 | DataType::Decimal128(..));
        let function = match call.func.name() {
            "count" => {
                return self
                    .add(Measure { is_distinct: call.params.distinct, ..Measure::new(Function::Count, argument) })
                    .map(Some);
            }
            "min" => Function::Min,
            "max" => Function::Max,
            "sum" if can_sum => Function::Sum,
            "avg" if can_sum => return self.average(argument, schema, result_type).map(Some),
            _ => return Ok(None),
        };
        self.add(Measure::new(function, argument)).map(Some)
    }

    fn average(&mut self, argument: Expr, schema: &DFSchema, result_type: &DataType) -> Result<Expr> {
        // Integers were cast to floats for DataFusion's sake, and add up faster and exactly as they are.
        let argument = match argument {
            Expr::Cast(own) if result_type.is_floating() && own.expr.get_type(schema)?.is_signed_integer() => {
                cast(*own.expr, DataType::Decimal128(20, 0))
            }
            other => other,
        };
        let (sum, count) = (
            self.add(Measure::new(Function::Sum, argument.clone()))?,
            self.add(Measure::new(Function::Count, argument))?,
        );
        Ok(match result_type {
            // Arrow gives a quotient four places more than its dividend. An empty group's sum is NULL.
            DataType::Decimal128(_, scale) => {
                cast(sum, DataType::Decimal128(38, scale - 4)) / cast(count, DataType::Decimal128(20, 0))
            }
            _ => cast(sum, DataType::Float64) / cast(count, DataType::Float64),
        })
    }

    /// The original aggregate's result, from that of the partial.
    pub fn finish(self, partial: LogicalPlan) -> Result<LogicalPlan> {
        let key = |expr: &Expr| {
            self.partial
                .groups
                .iter()
                .position(|group| group == expr)
                .map_or(lit(ScalarValue::Null), |at| column("g", at))
        };
        let keys = |exprs: &[Expr]| exprs.iter().map(key).collect::<Vec<_>>();
        let plan = match self.merges {
            None => partial,
            Some(merges) => {
                let groups = match &self.original.group_expr[..] {
                    [Expr::GroupingSet(GroupingSet::Rollup(exprs))] => {
                        vec![Expr::GroupingSet(GroupingSet::Rollup(keys(exprs)))]
                    }
                    [Expr::GroupingSet(GroupingSet::Cube(exprs))] => {
                        vec![Expr::GroupingSet(GroupingSet::Cube(keys(exprs)))]
                    }
                    [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
                        vec![Expr::GroupingSet(GroupingSet::GroupingSets(sets.iter().map(|set| keys(set)).collect()))]
                    }
                    plain => keys(plain),
                };
                LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(partial), groups, named("t", merges))?)
            }
        };
        let schema = &self.original.schema;
        let groups =
            plan.schema().columns().into_iter().take(schema.fields().len() - self.results.len()).map(Expr::Column);
        let exprs = groups.chain(self.results).zip(schema.iter()).map(|(expr, (table, field))| {
            Ok(expr.cast_to(field.data_type(), plan.schema())?.alias_qualified(table.cloned(), field.name()))
        });
        Projection::try_new(exprs.collect::<Result<_>>()?, Arc::new(plan)).map(LogicalPlan::Projection)
    }
}
