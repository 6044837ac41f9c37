//! The differences between two definitions, key by key.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Model;

/// One difference between the published definition and the working copy.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// `model`, `source`, `table`, `view`, `check` and so on.
    pub kind: String,
    /// The section's name.
    pub name: String,
    /// `added`, `removed` or `changed`; or `affected`, for a table that an edit elsewhere reaches.
    pub change: &'static str,
    /// The key that changed.
    pub key: Option<String>,
    /// Its published value.
    pub before: Option<String>,
    /// Its value in the working copy.
    pub after: Option<String>,
    /// What the next refresh does about it.
    pub effect: String,
}

impl Change {
    #[doc(hidden)]
    pub fn new(kind: &str, name: &str, change: &'static str) -> Self {
        let (kind, name) = (kind.to_owned(), name.to_owned());
        Self { kind, name, change, key: None, before: None, after: None, effect: String::new() }
    }
}

/// The keys that are set, by their dotted paths.
fn flattened(value: &Value, path: &str, keys: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(members) => {
            let dot = if path.is_empty() { "" } else { "." };
            members.iter().for_each(|(key, value)| flattened(value, &format!("{path}{dot}{key}"), keys));
        }
        Value::Null => {}
        Value::String(text) => drop(keys.insert(path.to_owned(), text.clone())),
        other => drop(keys.insert(path.to_owned(), other.to_string())),
    }
}

/// Each section by its kind and name.
fn sections(model: &Model) -> BTreeMap<(String, String), BTreeMap<String, String>> {
    let mut sections = BTreeMap::<_, BTreeMap<_, _>>::new();
    let Ok(Value::Object(keys)) = serde_json::to_value(model) else { return sections };
    for (key, value) in &keys {
        let Value::Object(named) = value else {
            flattened(value, key, sections.entry(("model".to_owned(), model.name.clone())).or_default());
            continue;
        };
        for (name, section) in named {
            flattened(section, "", sections.entry((key.trim_end_matches('s').to_owned(), name.clone())).or_default());
        }
    }
    sections
}

pub fn changes(published: Option<&Model>, working: &Model) -> Vec<Change> {
    let (mut old, mut changes) = (published.map(sections).unwrap_or_default(), Vec::new());
    for (section, new) in sections(working) {
        let (kind, name) = &section;
        let Some(mut old) = old.remove(&section) else {
            changes.push(Change::new(kind, name, "added"));
            continue;
        };
        let mut pairs: Vec<_> = new.into_iter().map(|(key, after)| (old.remove(&key), Some(after), key)).collect();
        pairs.extend(old.into_iter().map(|(key, before)| (Some(before), None, key)));
        changes.extend(pairs.into_iter().filter(|(before, after, _)| before != after).map(|(before, after, key)| {
            Change { key: Some(key), before, after, ..Change::new(kind, name, "changed") }
        }));
    }
    changes.extend(old.keys().map(|(kind, name)| Change::new(kind, name, "removed")));
    changes
}

pub(crate) fn first_differing_key(a: &impl serde::Serialize, b: &impl serde::Serialize) -> Option<String> {
    let [a, b] = [serde_json::to_value(a).ok()?, serde_json::to_value(b).ok()?].map(|value| {
        let mut keys = BTreeMap::new();
        flattened(&value, "", &mut keys);
        keys
    });
    a.keys().chain(b.keys()).find(|key| a.get(*key) != b.get(*key)).cloned()
}
