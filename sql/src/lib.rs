//! SQL on one version of a model: DataFusion with PostgreSQL's answers, the encoded operator, and live rows.

mod eager;
mod encoded;
mod error;
mod flatten;
mod join_order;
mod live;
mod measures;
mod operator;
mod parse;
mod rewrite;
mod row_filter;
mod semantics;
mod session;
mod syntax;
mod system;
mod table;

pub use row_filter::compile_filter;
pub use session::{Batches, QueryOptions, Resources, Session};
