//! `refresh` and `verify`.

use std::path::PathBuf;

use chrono::NaiveDate;
use clap::{Args, ValueEnum};
use tidemill::{DateRange, Model, RefreshOptions};

use crate::arguments::{Choice, Common};
use crate::output::Format;
use crate::progress::Reporter;
use crate::{Result, reports};

#[derive(Args)]
pub struct Refresh {
    /// The model file
    model: PathBuf,
    #[command(flatten)]
    choice: Choice,
    /// Run this script, after refreshing what it reads
    #[arg(long = "script", value_name = "SCRIPT")]
    scripts: Vec<String>,
    /// Leave out what the chosen tables use and are used by
    #[arg(long)]
    no_deps: bool,
    /// Refresh the rows with this value in `company_column`, and keep all others; may be repeated
    #[arg(long = "company", value_name = "COMPANY")]
    companies: Vec<String>,
    /// Add the choices of one of the model's [configurations]
    #[arg(long, value_name = "NAME", visible_alias = "config")]
    configuration: Option<String>,
    /// Run one of the published [schedules] now, with its choices and credentials
    #[arg(long, value_name = "NAME")]
    schedule: Option<String>,
    /// How much to read
    #[arg(long, value_enum, default_value_t = Load::Incremental)]
    load: Load,
    /// Read no source, and compute from the stored rows
    #[arg(long, conflicts_with = "load_only")]
    transform_only: bool,
    /// Compute no derived table, and run no script
    #[arg(long)]
    load_only: bool,
    /// Read no table that is stored already
    #[arg(long)]
    skip_loaded: bool,
    /// Let an unreachable source keep its old rows
    #[arg(long)]
    skip_offline_sources: bool,
    /// The most reads at once, in place of the model's limit
    #[arg(long, value_name = "N")]
    max_parallel_reads: Option<usize>,
    /// The most writes at once, in place of the model's limit
    #[arg(long, value_name = "N")]
    max_parallel_writes: Option<usize>,
    /// The day to take for today
    #[arg(long, value_name = "DATE", value_parser = tidemill_model::calendar::day)]
    as_of: Option<NaiveDate>,
    /// Reload only the partitions that these days touch; TO is not included
    #[arg(long, value_name = "FROM..TO")]
    range: Option<DateRange>,
    /// Go by the published definition, and not by the model file
    #[arg(long)]
    published: bool,
    /// Keep the result as a draft, which `query --draft` reads
    #[arg(long)]
    no_publish: bool,
    /// Show the plan and the SQL that the sources would get, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Load {
    /// Add rows and, by key, update them
    Incremental,
    /// On a watermark table, only add rows
    Quick,
    /// Read everything again
    Full,
}

impl Refresh {
    pub async fn run(self, common: &Common) -> Result {
        let is_published = self.published || self.schedule.is_some();
        let model = if is_published { common.published(&self.model)? } else { common.working(&self.model)? };
        let options = RefreshOptions {
            load: match self.load {
                Load::Incremental => tidemill::Load::Incremental,
                Load::Quick => tidemill::Load::Quick,
                Load::Full => tidemill::Load::Full,
            },
            scripts: self.scripts,
            no_deps: self.no_deps,
            companies: self.companies,
            configuration: self.configuration,
            schedule: self.schedule,
            transform_only: self.transform_only,
            load_only: self.load_only,
            skip_loaded: self.skip_loaded,
            skip_offline_sources: self.skip_offline_sources,
            max_parallel_reads: self.max_parallel_reads,
            max_parallel_writes: self.max_parallel_writes,
            as_of: self.as_of,
            range: self.range,
            no_publish: self.no_publish,
            ..self.choice.into()
        };
        if self.dry_run {
            reports::print_steps(&model.dry_run(&options).await?, common.format)
        } else {
            refresh(&model, options, common.format).await
        }
    }
}

pub async fn refresh(model: &Model, options: RefreshOptions, format: Format) -> Result {
    let reporter = Reporter::new();
    let report = model.refresh(&reporter.watching(options)).await?;
    drop(reporter);
    format.print_batch(&reports::refresh(&report.tables)?)?;
    for step in report.run.steps.iter().filter(|step| ["check", "script"].contains(&step.step.as_str())) {
        eprintln!("{} `{}`: {} ({})", step.step, step.name, step.action, step.reason);
    }
    match (report.run.kind.as_str(), report.version) {
        ("draft", _) => eprintln!("made a draft, which `query --draft` reads; the published version is unchanged"),
        ("publish", Some(version)) => {
            eprintln!("published version {version}; only its scheduling changed, so no source was read")
        }
        (_, Some(version)) => eprintln!("published version {version}"),
        (_, None) => eprintln!("nothing changed, so no new version was made"),
    }
    Ok(())
}

pub async fn verify(model: &Model, repair: bool, options: RefreshOptions, format: Format) -> Result {
    let reporter = Reporter::new();
    let findings = model.verify(repair, &reporter.watching(options)).await?.findings;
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
