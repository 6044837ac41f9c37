//! The `tidemill` command: a thin front for the library.

mod arguments;
mod bench;
mod demo;
mod output;
mod progress;
mod reports;
mod shell;
mod statements;

use std::process::ExitCode;

use clap::Parser;
use tidemill::{Cancel, ErrorKind, Model, QueryOptions, RefreshOptions, Store, StoreOptions};

use crate::arguments::{Arguments, Command, Common};
use crate::output::Format;
use crate::progress::Reporter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// What shells report for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // The library turns a panic into an error, which is reported below.
    std::panic::set_hook(Box::new(|panic| {
        if std::thread::current().name() == Some("main") || std::env::var_os("TIDEMILL_TRACE_PANICS").is_some() {
            eprintln!("{panic}\n{}", std::backtrace::Backtrace::capture());
        }
    }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
    let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(arguments))) else {
        return ExitCode::SUCCESS;
    };
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::FAILURE;
    }
    if error.downcast_ref::<tidemill::Error>().is_some_and(|error| error.kind() == ErrorKind::Cancelled) {
        eprintln!("cancelled; the published version is unchanged");
        return ExitCode::from(INTERRUPTED);
    }
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn open(file: &std::path::Path, common: &Common) -> Result<Model> {
    let options = StoreOptions { query_memory_bytes: common.memory, ..StoreOptions::default() };
    Ok(Store::open_with(common.store.clone().unwrap_or_else(|| Store::default_folder(file)), options)?.model(file)?)
}

/// Options that show progress, and that Ctrl-C cancels. A second Ctrl-C ends the process, which is as safe.
fn watched(reporter: &Reporter, options: RefreshOptions) -> RefreshOptions {
    let cancel = Cancel::default();
    let own = cancel.clone();
    tokio::spawn(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            own.cancel();
            drop(tokio::signal::ctrl_c().await);
            std::process::exit(INTERRUPTED.into());
        }
    });
    RefreshOptions { cancel, progress: Some(reporter.progress()), ..options }
}

async fn refresh(model: &Model, options: RefreshOptions, format: Format) -> Result {
    let reporter = Reporter::new();
    let report = model.refresh(&watched(&reporter, options)).await?;
    drop(reporter);
    format.print_batch(&reports::refresh(&report.tables)?)?;
    match report.version {
        Some(version) => eprintln!("published version {version}"),
        None => eprintln!("nothing changed, so no new version was made"),
    }
    Ok(())
}

async fn query(model: &Model, sql: &str, options: QueryOptions, format: Format) -> Result {
    format.print_rows(model.query_with(sql, options).await?).await
}

async fn verify(model: &Model, repair: bool, options: RefreshOptions, format: Format) -> Result {
    let reporter = Reporter::new();
    let findings = model.verify(repair, &watched(&reporter, options)).await?.findings;
    drop(reporter);
    format.print_batch(&reports::verify(&findings)?)?;
    let damage = findings
        .iter()
        .find_map(|finding| finding.detail.as_ref())
        .map_or(String::new(), |detail| format!("\n{detail}"));
    match findings.iter().filter(|finding| finding.needs_repair()).count() {
        0 => Ok(()),
        count => Err(format!(
            "{count} partition(s) differ from the source or are damaged; add --repair to reload them{damage}"
        )
        .into()),
    }
}

async fn run(Arguments { command, common }: Arguments) -> Result {
    let format = common.format;
    match command {
        Command::Demo { folder } => demo::run(folder, &common).await,
        Command::Refresh { model, choice, load, as_of, range, dry_run } => {
            let (model, options) =
                (open(&model, &common)?, RefreshOptions { load: load.into(), as_of, range, ..choice.into() });
            if dry_run {
                reports::print_steps(&model.dry_run(&options).await?, format)
            } else {
                refresh(&model, options, format).await
            }
        }
        Command::Query { model, sql, running, timing } => match sql {
            Some(sql) => shell::timed(&open(&model, &common)?, &sql, running.into(), format, timing).await,
            None => shell::run(&open(&model, &common)?, running.into(), format, timing).await,
        },
        Command::Partitions { model } => {
            let model = open(&model, &common)?;
            query(&model, "SELECT * FROM system.partitions", QueryOptions::default(), format).await
        }
        Command::History { model } => {
            query(&open(&model, &common)?, "SELECT * FROM system.history", QueryOptions::default(), format).await
        }
        Command::Verify { model, choice, repair } => {
            verify(&open(&model, &common)?, repair, choice.into(), format).await
        }
        Command::Rollback { model, to } => {
            let done =
                open(&model, &common)?.rollback(to, &watched(&Reporter::new(), RefreshOptions::default())).await?;
            format.print_batch(&reports::rollback(done)?)
        }
        Command::Bench { model, queries, running, clients, runs } => {
            bench::run(&open(&model, &common)?, &queries, running.into(), clients.into(), runs as usize, format).await
        }
    }
}
