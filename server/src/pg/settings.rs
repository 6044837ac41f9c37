//! One connection's settings. Three have an effect: the time zone, the timeout and `tidemill.no_cache`.
//! Others are only remembered, unless a client would then misread its results.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono_tz::Tz;

use super::failure::{BAD_VALUE, Failure, LIMIT, Outcome, UNSUPPORTED};

pub const SERVER_VERSION: &str = "15.0";
const SETTINGS_MAX: usize = 200;
const VALUE_BYTES_MAX: usize = 4096;

/// The client is told of these whenever they change.
const REPORTED: [&str; 11] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "integer_datetimes",
    "IntervalStyle",
    "is_superuser",
    "server_encoding",
    "server_version",
    "session_authorization",
    "standard_conforming_strings",
    "TimeZone",
];

/// No SET changes these. With each is what else a client may ask for, and get the same.
const FIXED: [(&str, &str, &[&str]); 14] = [
    ("client_encoding", "UTF8", &["utf-8", "unicode", "sql_ascii"]),
    ("datestyle", "ISO, MDY", &["iso", "iso, ymd", "iso, dmy", "iso,mdy"]),
    ("intervalstyle", "postgres", &[]),
    ("bytea_output", "hex", &[]),
    ("standard_conforming_strings", "on", &["true"]),
    ("integer_datetimes", "on", &[]),
    ("is_superuser", "off", &[]),
    ("server_encoding", "UTF8", &[]),
    ("server_version", SERVER_VERSION, &[]),
    ("server_version_num", "150000", &[]),
    ("max_identifier_length", "63", &[]),
    ("max_index_keys", "32", &[]),
    ("lc_collate", "C", &[]),
    ("role", "none", &[]),
];

const STARTING: [(&str, &str); 10] = [
    ("application_name", ""),
    ("search_path", "public"),
    ("extra_float_digits", "1"),
    ("client_min_messages", "notice"),
    ("default_table_access_method", "heap"),
    ("default_transaction_isolation", "read committed"),
    ("transaction_isolation", "read committed"),
    ("default_transaction_read_only", "on"),
    ("transaction_read_only", "on"),
    ("tidemill.no_cache", "off"),
];

/// By folded name.
#[derive(Clone, PartialEq)]
pub struct Values(pub BTreeMap<String, String>);

pub struct Settings {
    pub current: Values,
    /// As they were when the connection began.
    initial: Values,
    reported: BTreeMap<&'static str, String>,
}

/// An offset is east of Greenwich, as in `SET TIME ZONE 2`; in a name such as `GMT+02:00` POSIX has it west.
fn zone(text: &str) -> Option<Tz> {
    let (offset, is_posix) = ["GMT", "UTC"]
        .iter()
        .find_map(|name| text.strip_prefix(name))
        .map_or((text, text.contains(':')), |rest| (rest, true));
    let hours = offset.trim_end_matches(":00").parse::<i8>().ok();
    let name =
        hours.map_or(text.to_owned(), |hours| format!("Etc/GMT{:+}", i16::from(hours) * if is_posix { 1 } else { -1 }));
    chrono_tz::TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(&name))
}

const UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)];

fn milliseconds(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let length = if unit.is_empty() { 1 } else { UNITS.iter().find(|(name, _)| *name == unit)?.1 };
    Some(number.trim().parse::<f64>().ok()? * length as f64)
        .filter(|time| (0.0..=f64::from(i32::MAX)).contains(time))
        .map(|time| time as u64)
}

fn shown_time(milliseconds: u64) -> String {
    let unit = UNITS.iter().find(|(_, length)| milliseconds > 0 && milliseconds.is_multiple_of(*length));
    unit.map_or("0".to_owned(), |(name, length)| format!("{}{name}", milliseconds / length))
}

impl Values {
    pub fn get(&self, name: &str) -> Outcome<&str> {
        let value = self.0.get(&name.to_ascii_lowercase()).map(String::as_str);
        value.ok_or_else(|| Failure::new("42704", format!("unrecognized configuration parameter \"{name}\"")))
    }

    pub fn set(&mut self, name: &str, value: &str) -> Outcome {
        let (name, invalid) = (name.to_ascii_lowercase(), || {
            Failure::new(BAD_VALUE, format!("invalid value for parameter \"{name}\": \"{value:.80}\""))
        });
        if let Some((_, fixed, alike)) = FIXED.iter().find(|(own, ..)| *own == name) {
            let is_alike =
                alike.iter().chain([fixed]).any(|other| other.eq_ignore_ascii_case(value.trim_matches('\'')));
            return if is_alike {
                Ok(())
            } else {
                Err(Failure::new(UNSUPPORTED, format!("\"{name}\" is always {fixed}")))
            };
        }
        let value = match name.as_str() {
            "timezone" => zone(value).ok_or_else(invalid)?.name().to_owned(),
            "statement_timeout" => shown_time(milliseconds(value).ok_or_else(invalid)?),
            "session_authorization" => return Err(Failure::new(UNSUPPORTED, "connect as the other user")),
            _ if value.len() + name.len() > VALUE_BYTES_MAX || self.0.len() >= SETTINGS_MAX => {
                return Err(Failure::new(
                    LIMIT,
                    format!("a connection may have {SETTINGS_MAX} settings of {VALUE_BYTES_MAX} bytes"),
                ));
            }
            _ => value.to_owned(),
        };
        if name == "default_transaction_isolation" {
            self.0.insert("transaction_isolation".to_owned(), value.clone());
        }
        self.0.insert(name, value);
        Ok(())
    }

    pub fn zone(&self) -> Tz {
        self.0.get("timezone").and_then(|name| name.parse().ok()).unwrap_or(Tz::UTC)
    }

    pub fn timeout(&self) -> Option<Duration> {
        milliseconds(self.0.get("statement_timeout")?).filter(|time| *time > 0).map(Duration::from_millis)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| ["on", "true", "1", "yes"].contains(&value.as_str()))
    }
}

impl Settings {
    pub fn new(user: &str, zone: Tz, timeout: Duration, mut given: BTreeMap<String, String>) -> Outcome<Self> {
        let timeout = shown_time(timeout.as_millis() as u64);
        let own = [("session_authorization", user), ("timezone", zone.name()), ("statement_timeout", &timeout)];
        let pairs = FIXED.iter().map(|(name, value, _)| (*name, *value)).chain(STARTING).chain(own);
        let mut current = Values(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect());
        let options = given.remove("options").unwrap_or_default();
        let options = options
            .split_whitespace()
            .filter_map(|option| option.trim_start_matches("-c").trim_start_matches("--").split_once('='));
        for (name, value) in options.chain(given.iter().map(|(name, value)| (name.as_str(), value.as_str()))) {
            current.set(name, value)?;
        }
        Ok(Self { initial: current.clone(), current, reported: BTreeMap::new() })
    }

    /// Resets one setting or all of them, also in the values that a transaction will leave.
    pub fn reset(&mut self, name: Option<&str>, lasting: Option<&mut Values>) {
        let is_reset = |own: &str| name.is_none_or(|name| name.eq_ignore_ascii_case(own));
        for Values(values) in lasting.into_iter().chain([&mut self.current]) {
            values.retain(|own, _| !is_reset(own));
            values.extend(self.initial.0.clone().into_iter().filter(|(own, _)| is_reset(own)));
        }
    }

    /// The reported settings that the client does not know yet.
    pub fn news(&mut self) -> Vec<(&'static str, String)> {
        let values = REPORTED.into_iter().filter_map(|name| Some((name, self.current.get(name).ok()?)));
        let news: Vec<_> = values
            .filter(|(name, value)| self.reported.get(name).is_none_or(|known| known != value))
            .map(|(name, value)| (name, value.to_owned()))
            .collect();
        self.reported.extend(news.clone());
        news
    }
}
