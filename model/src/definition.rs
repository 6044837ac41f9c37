//! What a model file says. Every version stores its model in this form, so nothing here may hold a secret.
//!
//! The comments on the keys are also the descriptions in the JSON Schema.

use std::time::Duration;

use chrono_tz::Tz;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::calendar::count_and_unit;
use crate::measures::Measure;
use crate::relationships::Relationship;
use crate::roles::Role;
use crate::{Configuration, Schedule, SourceDef, TableDef, suggestion};

/// A tidemill model.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// The model's folder in the store, and its database on the server.
    pub name: String,
    /// The zone of calendar periods, schedules and SQL.
    #[serde(default = "utc", deserialize_with = "zone")]
    #[schemars(with = "String")]
    pub time_zone: Tz,
    /// Mail addresses, user names and webhook URLs that the server tells of trouble.
    #[serde(default)]
    pub owners: Vec<String>,
    /// The owners are told when the last refresh is older than this.
    pub stale_after: Option<Interval>,
    /// The most reads at once, over all sources.
    pub max_parallel_reads: Option<usize>,
    /// The most segments that are written, and derived tables that are computed, at once.
    pub max_parallel_writes: Option<usize>,
    /// An unreachable source keeps its old rows, with a warning.
    #[serde(default)]
    pub skip_offline_sources: bool,
    /// Where rows come from.
    #[serde(default)]
    pub sources: IndexMap<String, SourceDef>,
    /// Imported and derived tables.
    pub tables: IndexMap<String, TableDef>,
    /// Named queries, which are not stored.
    #[serde(default)]
    pub views: IndexMap<String, Sql>,
    /// CREATE VIEW, CREATE FUNCTION and COPY … TO statements.
    #[serde(default)]
    pub scripts: IndexMap<String, Sql>,
    /// Queries that fail the refresh if they return a row.
    #[serde(default)]
    pub checks: IndexMap<String, Sql>,
    /// How tables join.
    #[serde(default)]
    pub relationships: IndexMap<String, Relationship>,
    /// Named aggregates.
    #[serde(default)]
    pub measures: IndexMap<String, Measure>,
    /// With any, a reader sees only what their roles allow.
    #[serde(default)]
    pub roles: IndexMap<String, Role>,
    /// Named choices of what a refresh processes.
    #[serde(default)]
    pub configurations: IndexMap<String, Configuration>,
    /// When the server refreshes.
    #[serde(default)]
    pub schedules: IndexMap<String, Schedule>,
}

/// A view, script or check.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sql {
    /// SQL over the model's tables and views.
    pub sql: String,
}

impl Model {
    /// Whether the two differ at most in keys that no stored row and no answer depends on.
    pub fn differs_only_in_scheduling(&self, other: &Self) -> bool {
        let Self { owners, stale_after, configurations, schedules, .. } = other.clone();
        Self { owners, stale_after, configurations, schedules, ..self.clone() } == *other
    }

    /// The model file's JSON Schema.
    pub fn json_schema() -> serde_json::Value {
        let settings = schemars::generate::SchemaSettings::draft07();
        settings.into_generator().into_root_schema_for::<Self>().to_value()
    }
}

/// A length of time, as in "30 seconds", "10 minutes", "2 hours" or "1 day".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Interval {
    pub seconds: u64,
}

impl Interval {
    pub fn duration(self) -> Duration {
        Duration::from_secs(self.seconds)
    }
}

const UNITS: [(&str, u64); 4] = [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400)];

impl TryFrom<String> for Interval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let seconds = count_and_unit(&text)
            .and_then(|(count, unit)| Some(u64::from(count) * UNITS.iter().find(|(name, _)| *name == unit)?.1))
            .filter(|seconds| *seconds <= 36_600 * 86_400);
        seconds.map(|seconds| Self { seconds }).ok_or_else(|| {
            format!("`{text}` is not a number of seconds, minutes, hours or days up to 100 years; write it like \"10 minutes\"")
        })
    }
}

impl From<Interval> for String {
    fn from(Interval { seconds }: Interval) -> Self {
        let (unit, length) = UNITS.into_iter().rfind(|(_, length)| seconds % length == 0).unwrap_or(UNITS[0]);
        format!("{} {unit}{}", seconds / length, if seconds == length { "" } else { "s" })
    }
}

fn utc() -> Tz {
    Tz::UTC
}

fn zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tz, D::Error> {
    Ok(optional_zone(deserializer)?.unwrap_or(Tz::UTC))
}

pub(crate) fn optional_zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Tz>, D::Error> {
    let Some(name) = Option::<String>::deserialize(deserializer)? else { return Ok(None) };
    name.parse().map(Some).map_err(|_| {
        let hint = suggestion(&name, chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name()));
        let hint = if hint.ends_with('?') { &hint } else { "use a name such as \"Europe/Berlin\"" };
        de::Error::custom(format!("unknown time zone `{name}`: {hint}"))
    })
}
