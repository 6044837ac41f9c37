//! tidemill keeps a fast, fresh, columnar copy of tables that live elsewhere, and answers SQL on it.
//!
//! ```
//! use tidemill::{RefreshOptions, blocking::Store};
//!
//! # let folder = tempfile::tempdir()?;
//! # std::env::set_current_dir(&folder)?;
//! # std::fs::write("sales.csv", "day,revenue\n2025-03-01,10.50\n2025-03-02,4.25\n")?;
//! # std::fs::write("shop.toml", "name = 'shop'\n[sources.files]\nurl = '.'\n[tables.sales]\nsource = 'files'\nfrom = 'sales.csv'")?;
//! let shop = Store::open(".tidemill")?.model("shop.toml")?;
//! shop.refresh(&RefreshOptions::default())?;
//! for batch in shop.query("SELECT day, sum(revenue) FROM sales GROUP BY day")? {
//!     assert_eq!(batch?.num_rows(), 2);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Store`] and [`Model`] are the asynchronous form. Their futures run on any executor, since the work
//! itself runs on threads that tidemill owns.

#![warn(missing_docs)]

pub mod blocking;
mod model;
mod rows;
mod store;
mod threads;

pub use arrow;
pub use model::{Model, Rollback};
pub use rows::Rows;
pub use store::{Store, StoreOptions};
pub use tidemill_model::calendar::DateRange;
pub use tidemill_model::{Cancel, Error, ErrorKind, Result};
pub use tidemill_refresh::{
    Clock, Event, Finding, Load, Progress, RefreshOptions, RefreshReport, Status, Step, Verification,
};
pub use tidemill_sql::QueryOptions;
pub use tidemill_storage::history::TableReport;

#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct LibraryPage;
