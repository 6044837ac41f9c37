//! Writing a first model file: from what a source offers, or from a Power BI model.

mod power_bi;
mod power_query;
mod survey;
mod tmdl;

use std::fmt::Display;

use toml::Value;

pub use self::power_bi::from_power_bi;
pub use self::survey::{Surveyed, date_column, from_survey};
pub use self::tmdl::tmdl_as_json;

/// A model file to start from.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Starter {
    /// The model's name.
    pub name: String,
    /// The file's text.
    pub text: String,
    /// What its author should know or do. Each is also a comment in the text.
    pub notes: Vec<String>,
}

/// A name that SQL can use without quotes, and that is not among `taken`.
fn plain_name(text: &str, taken: impl Fn(&str) -> bool) -> String {
    let words = Vec::from_iter(text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()));
    let name: String = words.join("_").to_lowercase().chars().take(24 + 36 * usize::from(text.is_ascii())).collect();
    let name = if name.starts_with(char::is_alphabetic) { name } else { format!("t_{name}") };
    (1..)
        .map(|count| if count == 1 { name.clone() } else { format!("{name}_{count}") })
        .find(|name| !taken(name))
        .unwrap_or(name)
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_bare { name.to_owned() } else { text(name) }
}

/// A string on one line.
fn text(value: &str) -> String {
    serde_json::Value::from(value).to_string().replace('\u{7f}', "\\u007F")
}

impl Starter {
    fn named(name: &str) -> Self {
        let mut starter = Self { name: plain_name(name, |_| false), ..Self::default() };
        starter
            .comment("A tidemill model. `tidemill refresh FILE` loads it, and `tidemill schema` describes every key.");
        starter.set("name", starter.name.clone());
        starter.comment("time_zone = \"Europe/Berlin\"   # days, schedules and SQL go by it; the default is UTC");
        starter
    }

    fn comment(&mut self, line: impl Display) {
        self.text += &format!("# {}\n", line.to_string().replace(char::is_control, " "));
    }

    fn note(&mut self, line: impl Display) {
        self.comment(&line);
        self.notes.push(line.to_string());
    }

    fn section(&mut self, path: &[&str]) {
        self.text += &format!("\n[{}]\n", Vec::from_iter(path.iter().map(|name| key(name))).join("."));
    }

    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.text += &format!("{} = {}\n", key(name), value.into());
    }

    /// Writes relationships between `(table, columns)`. A second one between two tables is inactive.
    fn relationships(&mut self, links: Vec<(Side, Side, bool)>) {
        let mut written = Vec::<(String, &Side, &Side, bool)>::new();
        for (from, to, is_active) in &links {
            let name = plain_name(&format!("{}_{}", from.0, from.1.join("_")), |name| {
                written.iter().any(|known| known.0 == name)
            });
            self.section(&["relationships", &name]);
            for (word, (table, columns)) in [("from", from), ("to", to)] {
                let mut names = Vec::from_iter(columns.iter().map(|column| Value::from(format!("{table}.{column}"))));
                self.set(word, if names.len() == 1 { names.remove(0) } else { names.into() });
            }
            let is_active =
                *is_active && !written.iter().any(|known| known.3 && (&known.1.0, &known.2.0) == (&from.0, &to.0));
            if !is_active {
                self.set("active", false);
            }
            written.push((name, from, to, is_active));
        }
    }

    fn suggest_schedule(&mut self) {
        self.text += "\n";
        ["`tidemill serve` refreshes by schedules:", "[schedules.hourly]", "cron = \"0 * * * *\""]
            .into_iter()
            .for_each(|line| self.comment(line));
    }
}

type Side = (String, Vec<String>);
