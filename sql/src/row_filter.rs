//! A table's `filter` on files, which have no SQL of their own to run it.

use std::sync::Arc;

use chrono_tz::Tz;
use datafusion::arrow::array::AsArray;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{DFSchema, DataFusionError, Result, plan_err};
use datafusion::logical_expr::{EmptyRelation, LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::ExprWithAlias;
use tidemill_model::Error;
use tidemill_sources::RowFilter;
use tidemill_storage::values::{arrow_type, batch_of, column_type};

use crate::error::from_datafusion;
use crate::{parse, semantics, table};

/// Compiles a condition on the columns of `schema`.
pub fn compile_filter(sql: &str, schema: &SchemaRef, zone: Tz) -> tidemill_model::Result<RowFilter> {
    compile(sql, schema, zone).map_err(|error| Error::model(from_datafusion(error)))
}

fn compile(sql: &str, schema: &Schema, zone: Tz) -> Result<RowFilter> {
    let folded = table::folded(schema);
    let is_folded = |name: &str| schema.index_of(name).is_ok() && folded.index_of(name).is_err();
    let expr = parse::expression(sql, is_folded, &Default::default())?;

    let in_zone =
        |data_type: &DataType| column_type(data_type).map_or(data_type.clone(), |kind| arrow_type(&kind, zone.name()));
    let fields: Vec<_> =
        folded.fields().iter().map(|field| field.as_ref().clone().with_data_type(in_zone(field.data_type()))).collect();
    let whole = Arc::new(DFSchema::try_from(Schema::new(fields))?);
    let mut state = semantics::state(zone, SessionConfig::new(), |builder| builder)?;
    state.mark_start_execution();
    let condition = state.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, &whole)?;
    let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: Arc::clone(&whole) });
    let plan = LogicalPlanBuilder::new(input).project([condition.alias("keeps")])?.build()?;
    let analyzed = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
    if analyzed.schema().field(0).data_type() != &DataType::Boolean {
        return plan_err!("it is not a condition");
    }
    let condition = analyzed.expressions().swap_remove(0).unalias();
    let columns =
        condition.column_refs().into_iter().map(|column| whole.index_of_column(column)).collect::<Result<Vec<_>>>()?;
    let used = whole.as_arrow().project(&columns)?;
    let physical = state.create_physical_expr(condition, &DFSchema::try_from(used.clone())?)?;
    let keeps = move |batch: &datafusion::arrow::array::RecordBatch| {
        let failed = |error: DataFusionError| Error::at_source(format!("`filter`: {}", from_datafusion(error)));
        let arrays = batch
            .columns()
            .iter()
            .zip(used.fields())
            .map(|(array, field)| cast(array, field.data_type()).map_err(Error::bug));
        let batch = batch_of(arrays.collect::<Result<_, _>>()?, batch.num_rows())?;
        Ok(physical
            .evaluate(&batch)
            .and_then(|kept| kept.into_array(batch.num_rows()))
            .map_err(failed)?
            .as_boolean()
            .clone())
    };
    Ok(RowFilter { columns, keeps: Box::new(keeps) })
}
