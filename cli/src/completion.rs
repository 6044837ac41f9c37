//! What the Tab key offers in the shell.

use std::collections::BTreeSet;

use rustyline::completion::Completer;
use tidemill::Listed;
use tidemill_model::syntax::identifier;

const WORDS: &str =
    "SELECT FROM WHERE GROUP ORDER HAVING LIMIT JOIN LEFT USING DISTINCT BETWEEN EXPLAIN DESCRIBE SHOW TABLES";

pub struct Names {
    pub tables: Vec<Listed>,
    pub measures: Vec<String>,
}

impl Completer for Names {
    type Candidate = String;

    fn complete(&self, line: &str, at: usize, _: &rustyline::Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        fn last_word(text: &str) -> (&str, &str) {
            text.split_at(text.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len())
        }
        let (before, typed) = last_word(&line[..at]);
        let owner = before.strip_suffix('.').map(|text| last_word(text).1.to_lowercase());
        let is_owner = |name: &str| owner.as_deref() == Some(&name.to_lowercase());
        // After an alias, any table may be meant.
        let is_known = self.tables.iter().any(|table| is_owner(&table.name) || is_owner(table.schema));
        let mut names = BTreeSet::new();
        for table in &self.tables {
            let is_public = table.schema == "public";
            names.extend((is_owner(table.schema) || is_public && owner.is_none()).then_some(table.name.as_str()));
            if is_owner(&table.name) || is_public && !is_known {
                names.extend(table.columns.fields().iter().map(|field| field.name().as_str()));
            }
        }
        names.extend(
            WORDS
                .split(' ')
                .chain(["system"])
                .chain(self.measures.iter().map(String::as_str))
                .filter(|_| owner.is_none()),
        );
        let written = |name: &str| if last_word(name).0.is_empty() { name.to_owned() } else { identifier(name) };
        Ok((
            before.len(),
            names
                .into_iter()
                .filter(|name| name.to_lowercase().starts_with(&typed.to_lowercase()))
                .map(written)
                .collect(),
        ))
    }
}

impl rustyline::hint::Hinter for Names {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Names {}

impl rustyline::validate::Validator for Names {}

impl rustyline::Helper for Names {}
