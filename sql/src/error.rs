//! tidemill's errors keep their kind on the way through DataFusion.

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use tidemill_model::{Error, ErrorKind};

pub(crate) fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

pub(crate) fn own(error: &DataFusionError) -> Option<&Error> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
        .find_map(|cause| cause.downcast_ref())
}

pub(crate) fn from_datafusion(error: DataFusionError) -> Error {
    if let Some(own) = own(&error) {
        return own.clone();
    }
    let message = match error.find_root() {
        DataFusionError::SQL(cause, _) => cause.to_string().replace("sql parser error", "syntax error"),
        DataFusionError::ArrowError(cause, _) => match cause.as_ref() {
            ArrowError::DivideByZero => "division by zero".to_owned(),
            ArrowError::ArithmeticOverflow(what) => format!("overflow: a number is out of range ({what})"),
            other => other.to_string(),
        },
        DataFusionError::ResourcesExhausted(cause) => {
            format!("the query needs more memory than the limit allows: {cause}")
        }
        DataFusionError::NotImplemented(what) if what.contains("Subquery") => {
            "this subquery is not supported here; write it as a join".to_owned()
        }
        DataFusionError::NotImplemented(what) => format!("not supported: {what:.300}"),
        DataFusionError::Internal(what) => what.clone(),
        root => root.message().into_owned(),
    };
    // DataFusion calls a function's wrong argument types an internal error.
    let lines = message.lines().filter(|line| !line.contains("caused by a bug in DataFusion"));
    let message =
        lines.collect::<Vec<_>>().join("\n").replace("Internal error: ", "").replace("'tidemill.public.", "'");
    Error::new(ErrorKind::Query, message)
}
