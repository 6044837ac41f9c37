//! The keys of a `[sources.NAME]` section.

use std::time::Duration;

use chrono_tz::Tz;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::definition::optional_zone;
use crate::{Apply, Interval};

/// A database or a folder of files.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceDef {
    /// A database's URL, sqlite:PATH or a folder. ${VAR} is expanded at each use.
    pub url: String,
    /// Where the password is kept. For an object store it is the secret key, and for a web server without a user a token.
    pub password: Option<Password>,
    /// An ADBC driver, by name or as a shared library, which is given `url` as its URI.
    pub driver: Option<String>,
    /// For an object store or an ADBC driver, such as `endpoint` or `region`. ${VAR} is expanded.
    #[serde(default)]
    pub options: IndexMap<String, String>,
    /// Take no credential from the environment or the home folder unless the model names it, and read no file outside
    /// the source's folder.
    #[serde(default)]
    pub confined: bool,
    /// The most reads of this source at once.
    pub max_parallel_reads: Option<usize>,
    /// What its zoneless timestamps mean. By default, the model's wall clock.
    #[serde(default, deserialize_with = "optional_zone")]
    #[schemars(with = "Option<String>")]
    pub time_zone: Option<Tz>,
    /// How long the source may stay silent.
    pub timeout: Option<Interval>,
    /// How often a refresh tries again when the source is out of reach.
    pub retries: Option<u32>,
    /// What an incremental load does to this source's watermark tables.
    pub on_incremental: Option<Apply>,
    /// What a quick load does to them.
    pub on_quick: Option<Apply>,
}

impl SourceDef {
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(600), Interval::duration)
    }

    pub fn retries(&self) -> u32 {
        self.retries.unwrap_or(3)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Postgres,
    Mysql,
    SqlServer,
    Sqlite,
    Adbc,
    Files,
}

impl SourceDef {
    /// The connector that this asks for, once its URL is expanded to `url`. The message never repeats the URL, which may
    /// hold a password.
    pub fn kind(&self, url: &str) -> Result<SourceKind, String> {
        match url.split_once("://").map(|(scheme, _)| scheme) {
            _ if self.driver.is_some() => Ok(SourceKind::Adbc),
            _ if url.starts_with("sqlite:") => Ok(SourceKind::Sqlite),
            Some("postgres" | "postgresql") => Ok(SourceKind::Postgres),
            Some("mysql" | "mariadb") => Ok(SourceKind::Mysql),
            Some("sqlserver" | "mssql") => Ok(SourceKind::SqlServer),
            None if url.contains("password=") || url.contains("host=") => {
                Err("write the connection as a URL, like postgres://USER@HOST/DATABASE".to_owned())
            }
            Some("file" | "http" | "https" | "s3" | "gs" | "az") | None => Ok(SourceKind::Files),
            Some(scheme) => Err(format!(
                "`{scheme}://` sources need an ADBC `driver`; built in are postgres://, mysql://, sqlserver://, sqlite:PATH, a folder, https://, s3://, gs:// and az://"
            )),
        }
    }
}

/// Where a password is kept.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Password {
    /// An environment variable.
    Env(String),
    /// A file, relative to the model file.
    File(String),
    /// A name given to `tidemill secret set`.
    Secret(String),
}

impl<'de> Deserialize<'de> for Password {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Serde's own message would quote a literal password.
        let entries = IndexMap::<String, String>::deserialize(deserializer).unwrap_or_default();
        match entries.first().filter(|_| entries.len() == 1) {
            Some((place, name)) if place == "env" => Ok(Self::Env(name.clone())),
            Some((place, path)) if place == "file" => Ok(Self::File(path.clone())),
            Some((place, name)) if place == "secret" => Ok(Self::Secret(name.clone())),
            _ => Err(de::Error::custom(
                "a password may not stand in the model file; write password = { env = \"NAME\" }, { file = \"PATH\" } or { secret = \"NAME\" }",
            )),
        }
    }
}

/// A login that takes the place of a source's own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    /// By default, the user in the source's URL.
    pub user: Option<String>,
    /// Where the password is kept.
    pub password: Option<Password>,
}
