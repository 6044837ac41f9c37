//! What a refresh processes, and when the server starts one.

use chrono::{DateTime, Timelike, Utc};
use chrono_tz::Tz;
use croner::parser::{CronParser, FixedTimeRule};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Credentials;

/// How much a refresh reads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Load {
    /// Adds rows and, by key, updates them.
    #[default]
    Incremental,
    /// On a watermark table, only adds rows.
    Quick,
    /// Reads everything again.
    Full,
}

/// Serde's `flatten` would lose the line of an error, and let unknown keys pass.
macro_rules! sections_with_keys {
    ($keys:tt $($(#[$about:meta])* $name:ident $own:tt)*) => {$(
        sections_with_keys!(@one $(#[$about])* $name $own $keys);
    )*};
    (@one $(#[$about:meta])* $name:ident { $($own:tt)* } { $($(#[$doc:meta])* $key:ident: $kind:ty,)* }) => {
        $(#[$about])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            $($(#[$doc])* #[serde(default)] pub $key: $kind,)*
        }

        impl From<&$name> for Configuration {
            fn from(section: &$name) -> Self {
                Self { $($key: section.$key.clone(),)* }
            }
        }
    };
}

sections_with_keys! {
    {
        /// How much to read.
        load: Load,
        /// Process these tables.
        tables: Vec<String>,
        /// Process the tables with these tags.
        tags: Vec<String>,
        /// Process the tables of these sources.
        sources: Vec<String>,
        /// Run these scripts.
        scripts: Vec<String>,
        /// Refresh the rows with these values in `company_column`, and keep all others.
        companies: Vec<String>,
        /// Leave out what the chosen tables use and are used by.
        no_deps: bool,
        /// Read no source.
        transform_only: bool,
        /// Compute no derived table, and run no script.
        load_only: bool,
        /// An unreachable source keeps its old rows, with a warning.
        skip_offline_sources: bool,
        /// In place of the model's limit.
        max_parallel_reads: Option<usize>,
        /// In place of the model's limit.
        max_parallel_writes: Option<usize>,
    }

    /// A named choice of what a refresh processes.
    Configuration {}

    /// A refresh that the server starts.
    Schedule {
        /// Minute, hour, day, month and weekday, in the model's zone.
        pub cron: String,
        /// With false, it runs only when asked to.
        pub enabled: Option<bool>,
        /// A configuration, to which this schedule's own keys add.
        pub configuration: Option<String>,
        /// The user that it runs as. By default, the unattended account.
        pub run_as: Option<String>,
        /// Logins for sources, in place of their own.
        #[serde(default)]
        pub credentials: IndexMap<String, Credentials>,
    }
}

impl Configuration {
    /// This with the choices of `named` added. A limit or a kind of load that is given here stands.
    pub fn adding(self, named: &Self) -> Self {
        Self {
            load: if self.load == Load::default() { named.load } else { self.load },
            tables: [self.tables, named.tables.clone()].concat(),
            tags: [self.tags, named.tags.clone()].concat(),
            sources: [self.sources, named.sources.clone()].concat(),
            scripts: [self.scripts, named.scripts.clone()].concat(),
            companies: [self.companies, named.companies.clone()].concat(),
            no_deps: self.no_deps || named.no_deps,
            transform_only: self.transform_only || named.transform_only,
            load_only: self.load_only || named.load_only,
            skip_offline_sources: self.skip_offline_sources || named.skip_offline_sources,
            max_parallel_reads: self.max_parallel_reads.or(named.max_parallel_reads),
            max_parallel_writes: self.max_parallel_writes.or(named.max_parallel_writes),
        }
    }

    /// Whether it names no table, tag, source or script.
    pub fn takes_all(&self) -> bool {
        [&self.tables, &self.tags, &self.sources, &self.scripts].iter().all(|names| names.is_empty())
    }
}

impl Schedule {
    pub fn is_enabled(&self) -> bool {
        self.enabled.unwrap_or(true)
    }

    /// The first time after `after` that it fires. A time that the clocks skip fires as they land, and one that
    /// they repeat fires once.
    pub fn next(&self, zone: Tz, after: DateTime<Utc>) -> Result<DateTime<Utc>, String> {
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(&self.cron).map_err(|error| format!("{error} Write it like \"30 2 * * *\""))?;
        let after = after.with_nanosecond(0).unwrap_or(after).with_timezone(&zone);
        cron.find_next_occurrence(&after, false).map(|next| next.to_utc()).map_err(|_| "it never fires".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_past_two_fires_once_a_day_over_both_clock_changes() {
        let (schedule, zone) = (Schedule { cron: "30 2 * * *".to_owned(), ..Schedule::default() }, Tz::Europe__Berlin);
        let start: DateTime<Utc> = "2024-12-31T12:00:00.5Z".parse().unwrap();
        let times = std::iter::successors(Some(start), |last| schedule.next(zone, *last).ok()).skip(1).take(365);
        let days: Vec<_> = times.map(|time| time.with_timezone(&zone).date_naive()).collect();
        assert_eq!(days, start.date_naive().iter_days().skip(1).take(365).collect::<Vec<_>>());
    }
}
