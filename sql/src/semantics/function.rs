//! What DataFusion needs of a scalar function, written once for those that the rules put into plans.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// A function that gives NULL just where an argument is NULL. Its arguments have the types that it expects.
pub(super) trait Kernel: Debug + Eq + Hash + Send + Sync + Sized + 'static {
    fn name(&self) -> &'static str;
    fn return_type(&self, arguments: &[DataType]) -> DataType;
    fn run(&self, arguments: &[ColumnarValue], rows: usize, result: &DataType) -> Result<ArrayRef>;

    fn call(self, arguments: Vec<Expr>) -> Expr {
        ScalarUDF::from(Function(self, Signature::any(arguments.len(), Volatility::Immutable))).call(arguments)
    }

    /// The kernel that `expr` calls, if it is of this type.
    fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        let Expr::ScalarFunction(call) = expr else { return None };
        Some((&call.func.inner().downcast_ref::<Function<Self>>()?.0, &call.args))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function<K>(K, Signature);

impl<K: Kernel> ScalarUDFImpl for Function<K> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(self.0.return_type(arguments))
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let types: Vec<DataType> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        Ok(Arc::new(Field::new(
            self.name(),
            self.0.return_type(&types),
            args.arg_fields.iter().any(|field| field.is_nullable()),
        )))
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.0.run(&args.args, args.number_rows, args.return_type()).map(ColumnarValue::Array)
    }
}
