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
        DataFusionError::ArrowError(cause, _) if matches!(**cause, ArrowError::DivideByZero) => {
            "division by zero".to_owned()
        }
        DataFusionError::ResourcesExhausted(cause) => {
            format!("the query needs more memory than the limit allows: {cause}")
        }
        root => root.message().replace("'tidemill.public.", "'"),
    };
    Error::new(ErrorKind::Query, message)
}
