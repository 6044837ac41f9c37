//! The model file, the calendar and the rolling window's plan. Pure: nothing here does I/O or reads a clock.

pub mod calendar;
mod cancel;
mod definition;
mod error;
mod parse;
pub mod range_query;
mod types;
mod validate;
pub mod window;
pub mod zone;

pub use cancel::Cancel;
pub use definition::{
    Apply, ArchiveDeletes, DateOrder, Incremental, Interval, Model, Password, SourceDef, SourceKind, TableDef,
    TableMode,
};
pub use error::{Error, ErrorKind, Result, suggestion};
pub use types::{Column, ColumnType, find_column};
