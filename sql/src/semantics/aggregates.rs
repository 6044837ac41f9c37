//! `sum` that never wraps, and `avg` with enough places. Both run DataFusion's own accumulators.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, BooleanArray};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature,
};
use tidemill_storage::values::strict_cast;

use super::numbers::QUOTIENT_SCALE;

pub(crate) fn exact_sum() -> Arc<AggregateUDF> {
    static SUM: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| Arc::new(Adjusted(Sum::new().into()).into()));
    Arc::clone(&SUM)
}

pub(crate) fn sum_out_of_range(result: &DataType) -> DataFusionError {
    exec_datafusion_err!("overflow: a sum is out of range for {result}; cast its argument to a wider decimal")
}

pub(super) fn precise_avg() -> Arc<AggregateUDF> {
    Arc::new(Adjusted(Avg::new().into()).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Adjusted(AggregateUDF);

impl Adjusted {
    /// The type to add in, where ten billion values could wrap `result`.
    fn wider(&self, result: &DataType) -> Option<DataType> {
        match result {
            _ if self.name() != "sum" => None,
            DataType::Int64 | DataType::UInt64 => Some(DataType::Decimal128(38, 0)),
            DataType::Decimal128(38, scale) | DataType::Decimal256(76, scale) => {
                Some(DataType::Decimal256(66.max(*scale as u8), *scale))
            }
            _ => None,
        }
    }

    fn create<A>(
        &self,
        args: AccumulatorArgs,
        create: impl Fn(AccumulatorArgs) -> Result<A>,
        wrap: impl Fn(Widened<A>) -> A,
    ) -> Result<A> {
        let result = args.return_type().clone();
        let Some(wide) = self.wider(&result) else { return create(args) };
        let return_field = Arc::new(args.return_field.as_ref().clone().with_data_type(wide.clone()));
        Ok(wrap(Widened { inner: create(AccumulatorArgs { return_field, ..args })?, wide, result }))
    }
}

impl AggregateUDFImpl for Adjusted {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match self.0.return_type(types)? {
            DataType::Decimal128(precision, scale) if self.name() == "avg" && scale < QUOTIENT_SCALE => {
                DataType::Decimal128(38.min(precision + (QUOTIENT_SCALE - scale) as u8), QUOTIENT_SCALE)
            }
            other => other,
        })
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let wide = self.wider(args.return_type()).unwrap_or_else(|| args.return_type().clone());
        self.0.state_fields(StateFieldsArgs {
            return_field: Arc::new(args.return_field.as_ref().clone().with_data_type(wide)),
            ..args
        })
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.create(args, |args| self.0.accumulator(args), |widened| Box::new(widened))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.create(args, |args| self.0.create_sliding_accumulator(args), |widened| Box::new(widened))
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.0.groups_accumulator_supported(args)
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        self.create(args, |args| self.0.create_groups_accumulator(args), |widened| Box::new(widened))
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        self.0.order_sensitivity()
    }
}

/// Casts values to a wider type on the way in, and the sum back on the way out.
#[derive(Debug)]
struct Widened<A> {
    inner: A,
    wide: DataType,
    result: DataType,
}

impl<A> Widened<A> {
    fn widen(&self, values: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        values.iter().map(|array| Ok(strict_cast(array, &self.wide)?)).collect()
    }

    fn narrow(&self, sums: &ArrayRef) -> Result<ArrayRef> {
        strict_cast(sums, &self.result).map_err(|_| sum_out_of_range(&self.result))
    }
}

impl Accumulator for Widened<Box<dyn Accumulator>> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.update_batch(&self.widen(values)?)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.inner.retract_batch(&self.widen(values)?)
    }

    fn supports_retract_batch(&self) -> bool {
        self.inner.supports_retract_batch()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.inner.merge_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.inner.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let sum = self.inner.evaluate()?.to_array()?;
        ScalarValue::try_from_array(&self.narrow(&sum)?, 0)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}

impl GroupsAccumulator for Widened<Box<dyn GroupsAccumulator>> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.inner.update_batch(&self.widen(values)?, groups, filter, group_count)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], group_count: usize) -> Result<()> {
        self.inner.merge_batch(states, groups, group_count)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        self.inner.convert_to_state(&self.widen(values)?, filter)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        self.inner.state(emit_to)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let sums = self.inner.evaluate(emit_to)?;
        self.narrow(&sums)
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}
