//! What a model file says. Every version stores its model in this form, so nothing here may hold a secret.

use std::time::Duration;

use chrono_tz::Tz;
use indexmap::IndexMap;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::calendar::{Periods, count_and_unit};
use crate::{ColumnType, suggestion};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub name: String,
    #[serde(default = "utc", deserialize_with = "zone")]
    pub time_zone: Tz,
    #[serde(default)]
    pub owners: Vec<String>,
    pub sources: IndexMap<String, SourceDef>,
    pub tables: IndexMap<String, TableDef>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceDef {
    pub url: String,
    pub password: Option<Password>,
    pub max_parallel_reads: Option<usize>,
    #[serde(default, deserialize_with = "optional_zone")]
    pub time_zone: Option<Tz>,
    pub timeout: Option<Interval>,
    pub retries: Option<u32>,
    pub on_incremental: Option<Apply>,
    pub on_quick: Option<Apply>,
}

impl SourceDef {
    /// How long the source may stay silent.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.map_or(600, |timeout| timeout.seconds))
    }

    pub fn retries(&self) -> u32 {
        self.retries.unwrap_or(3)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Postgres,
    Sqlite,
    Files,
}

impl SourceKind {
    /// The connector that a URL asks for. The message never repeats the URL, which may hold a password.
    pub fn of(url: &str) -> Result<Self, String> {
        match url.split_once("://").map(|(scheme, _)| scheme) {
            _ if url.starts_with("sqlite:") => Ok(Self::Sqlite),
            Some("postgres" | "postgresql") => Ok(Self::Postgres),
            None if url.contains("password=") || url.contains("host=") => {
                Err("write the connection as a URL, like postgres://USER@HOST/DATABASE".to_owned())
            }
            Some("file") | None => Ok(Self::Files),
            Some(scheme) => {
                Err(format!("`{scheme}://` sources are not supported; use postgres://, sqlite:PATH or a folder"))
            }
        }
    }
}

/// Where a password is kept.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Password {
    Env(String),
    File(String),
}

impl<'de> Deserialize<'de> for Password {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Serde's own message would quote a literal password.
        let entries = IndexMap::<String, String>::deserialize(deserializer).unwrap_or_default();
        match entries.first().filter(|_| entries.len() == 1) {
            Some((place, name)) if place == "env" => Ok(Self::Env(name.clone())),
            Some((place, path)) if place == "file" => Ok(Self::File(path.clone())),
            _ => Err(de::Error::custom(
                "a password may not stand in the model file; write password = { env = \"NAME\" } or { file = \"PATH\" }",
            )),
        }
    }
}

/// What a watermark load does with the rows that it reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Apply {
    AddAndUpdate,
    AddOnly,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableMode {
    #[default]
    Import,
    Direct,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableDef {
    pub source: String,
    pub from: Option<String>,
    pub query: Option<String>,
    pub key: Option<Vec<String>>,
    #[serde(default)]
    pub tags: Vec<String>,
    pub columns: Option<Vec<String>>,
    pub filter: Option<String>,
    #[serde(default)]
    pub types: IndexMap<String, ColumnType>,
    #[serde(default)]
    pub mode: TableMode,
    pub incremental: Option<Incremental>,
    pub watermark: Option<String>,
    pub lookback: Option<Interval>,
    pub on_incremental: Option<Apply>,
    pub on_quick: Option<Apply>,
    pub delimiter: Option<char>,
    pub decimal_mark: Option<char>,
    pub date_order: Option<DateOrder>,
    pub encoding: Option<String>,
    pub skip_rows: Option<usize>,
}

impl TableDef {
    /// Whether `columns` names the column, or is not given.
    pub fn keeps_column(&self, name: &str) -> bool {
        self.columns.as_ref().is_none_or(|names| names.iter().any(|kept| kept.eq_ignore_ascii_case(name)))
    }

    /// Whether queries read some or all of the table's rows from the source.
    pub fn has_live_rows(&self) -> bool {
        self.mode == TableMode::Direct || self.incremental.as_ref().is_some_and(|policy| policy.real_time)
    }

    /// How long after it was read a range of the watermark is checked again.
    pub fn lookback(&self) -> Duration {
        Duration::from_secs(self.lookback.map_or(86_400, |lookback| lookback.seconds))
    }
}

/// How to read a date such as 03/04/2025.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    Dmy,
    Mdy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ArchiveDeletes {
    #[default]
    Keep,
    Follow,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Incremental {
    pub column: String,
    pub archive: Periods,
    pub refresh: Periods,
    pub detect_changes: Option<String>,
    pub poll: Option<String>,
    #[serde(default)]
    pub archive_deletes: ArchiveDeletes,
    #[serde(default)]
    pub complete_periods_only: bool,
    #[serde(default)]
    pub real_time: bool,
}

/// A length of time, as in `"30 seconds"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Interval {
    pub seconds: u64,
}

impl TryFrom<String> for Interval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const UNITS: [(&str, u64); 4] = [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400)];
        let seconds = count_and_unit(&text)
            .and_then(|(count, unit)| Some(u64::from(count) * UNITS.iter().find(|(name, _)| *name == unit)?.1))
            .filter(|seconds| *seconds <= 36_600 * 86_400);
        seconds.map(|seconds| Self { seconds }).ok_or_else(|| {
            format!("`{text}` is not a number of seconds, minutes, hours or days up to 100 years; write it like \"10 minutes\"")
        })
    }
}

impl From<Interval> for String {
    fn from(interval: Interval) -> Self {
        format!("{} seconds", interval.seconds)
    }
}

fn utc() -> Tz {
    Tz::UTC
}

fn zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tz, D::Error> {
    Ok(optional_zone(deserializer)?.unwrap_or(Tz::UTC))
}

fn optional_zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Tz>, D::Error> {
    let Some(name) = Option::<String>::deserialize(deserializer)? else { return Ok(None) };
    name.parse().map(Some).map_err(|_| {
        let hint = suggestion(&name, chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name()));
        let hint = if hint.ends_with('?') { &hint } else { "use a name such as \"Europe/Berlin\"" };
        de::Error::custom(format!("unknown time zone `{name}`: {hint}"))
    })
}
