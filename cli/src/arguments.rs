use std::path::PathBuf;

use chrono::NaiveDate;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use tidemill::{DateRange, QueryOptions, RefreshOptions};

use crate::output::Format;

/// Keeps a fast, fresh, columnar copy of tables that live elsewhere, and answers SQL on it.
#[derive(Parser)]
#[command(name = "tidemill", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Common {
    /// The store's folder [default: .tidemill beside the model file]
    #[arg(long, global = true, value_name = "DIR")]
    pub store: Option<PathBuf>,
    /// How results are printed
    #[arg(long, global = true, value_enum, default_value_t = Format::Table)]
    pub format: Format,
    /// The memory that queries may use, such as 8GB [default: half of the machine's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = bytes)]
    pub memory: Option<usize>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a sample source and model, refresh, change rows, refresh again, and query
    Demo {
        /// A folder to keep the sample in [default: a temporary one]
        folder: Option<PathBuf>,
    },
    /// Read what has changed at the sources, and publish it as one version
    Refresh {
        /// The model file
        model: PathBuf,
        #[command(flatten)]
        choice: Choice,
        /// How much to read
        #[arg(long, value_enum, default_value_t = Load::Incremental)]
        load: Load,
        /// The day to take for today
        #[arg(long, value_name = "DATE", value_parser = day)]
        as_of: Option<NaiveDate>,
        /// Reload only the partitions that these days touch; TO is not included
        #[arg(long, value_name = "FROM..TO", value_parser = range)]
        range: Option<DateRange>,
        /// Show the plan and the SQL that the sources would get, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Run SQL on the published version
    Query {
        /// The model file
        model: PathBuf,
        /// One statement [default: an interactive shell, or the statements on standard input]
        #[arg(allow_hyphen_values = true)]
        sql: Option<String>,
        /// Print each statement's time on standard error
        #[arg(long)]
        timing: bool,
        #[command(flatten)]
        running: Running,
    },
    /// List each table's partitions
    Partitions {
        /// The model file
        model: PathBuf,
    },
    /// List past refreshes, repairs and rollbacks
    History {
        /// The model file
        model: PathBuf,
    },
    /// Compare every partition with the source, and check its checksums
    Verify {
        /// The model file
        model: PathBuf,
        #[command(flatten)]
        choice: Choice,
        /// Reload the partitions that differ or are damaged
        #[arg(long)]
        repair: bool,
    },
    /// Publish an earlier version again
    Rollback {
        /// The model file
        model: PathBuf,
        /// The version's number, from `history` [default: the one before the published one]
        #[arg(long, value_name = "VERSION")]
        to: Option<u64>,
    },
    /// Time queries, each of which follows a `-- name` line
    Bench {
        /// The model file
        model: PathBuf,
        /// The file of queries
        queries: PathBuf,
        #[command(flatten)]
        running: Running,
        /// How many clients run the queries at once
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
        clients: u16,
        /// How often each client runs each query, after one run to warm up
        #[arg(long, default_value_t = 9, value_parser = value_parser!(u32).range(1..=100_000))]
        runs: u32,
    },
}

#[derive(Args)]
pub struct Choice {
    /// Only this table; may be repeated, and combined with --tag and --source
    #[arg(long = "table", value_name = "TABLE")]
    tables: Vec<String>,
    /// Only the tables with this tag
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// Only the tables of this source
    #[arg(long = "source", value_name = "SOURCE")]
    sources: Vec<String>,
    /// Go on even if archived rows are lost
    #[arg(long)]
    discard_archive: bool,
}

impl From<Choice> for RefreshOptions {
    fn from(Choice { tables, tags, sources, discard_archive }: Choice) -> Self {
        Self { tables, tags, sources, discard_archive, ..Self::default() }
    }
}

#[derive(Args)]
pub struct Running {
    /// Use nothing that remembers a result or part of one
    #[arg(long)]
    no_cache: bool,
    /// Decode every row and leave all the work to DataFusion
    #[arg(long)]
    plain: bool,
}

impl From<Running> for QueryOptions {
    fn from(Running { no_cache, plain }: Running) -> Self {
        Self { no_cache, plain }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Load {
    /// Add rows and, by key, update them
    Incremental,
    /// On a watermark table, only add rows
    Quick,
    /// Read everything again
    Full,
}

impl From<Load> for tidemill::Load {
    fn from(load: Load) -> Self {
        match load {
            Load::Incremental => Self::Incremental,
            Load::Quick => Self::Quick,
            Load::Full => Self::Full,
        }
    }
}

fn day(text: &str) -> Result<NaiveDate, String> {
    text.trim().parse().map_err(|_| format!("`{text}` is not a date; write it like 2025-03-01"))
}

fn range(text: &str) -> Result<DateRange, String> {
    let (start, end) = text.split_once("..").ok_or("write it like 2025-03-01..2025-04-01")?;
    let range = DateRange { start: day(start)?, end: day(end)? };
    if range.start < range.end { Ok(range) } else { Err("TO is not included, so it must be after FROM".to_owned()) }
}

fn bytes(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| unit.to_uppercase().trim_end_matches('B').trim_end_matches('I') == *known);
    let size = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024_f64.powi(power as i32));
    size.filter(|size| *size >= 1024.0 * 1024.0)
        .map(|size| size as usize)
        .ok_or_else(|| "write at least 1MB, like 512MB or 8GB".to_owned())
}
