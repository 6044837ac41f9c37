//! Power BI's TMDL files, read into the shape of a `model.bim`.

use std::iter::Peekable;

use serde_json::{Map, Value};

const DEPTH_MAX: usize = 32;

/// A tab, or four spaces, is one level.
fn level(line: &str) -> usize {
    line.chars()
        .map_while(|c| [(' ', 1), ('\t', 4)].into_iter().find(|(own, _)| *own == c))
        .map(|(_, width)| width)
        .sum::<usize>()
        / 4
}

/// A name, which may be in single quotes, and what follows it from one of `ends` on.
fn name_and_rest<'a>(text: &'a str, ends: &[char]) -> (String, &'a str) {
    let Some(mut rest) = text.strip_prefix('\'') else {
        let (name, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        return (name.trim().to_owned(), rest);
    };
    let mut name = String::new();
    while let Some((part, after)) = rest.split_once('\'') {
        name += part;
        let Some(after) = after.strip_prefix('\'') else { return (name, after.trim_start()) };
        (name, rest) = (name + "'", after);
    }
    (name + rest, "")
}

/// What follows a `=`: the rest of the line, or the lines below it from level `deeper` on.
fn expression<'a>(first: &str, lines: &mut Peekable<impl Iterator<Item = &'a str>>, deeper: usize) -> String {
    let below: Vec<&str> = match first {
        "```" => lines.take_while(|line| line.trim() != "```").collect(),
        "" => std::iter::from_fn(|| lines.next_if(|line| line.trim().is_empty() || level(line) >= deeper)).collect(),
        whole => vec![whole],
    };
    Vec::from_iter(below.into_iter().map(str::trim)).join("\n").trim().to_owned()
}

fn members<'a>(lines: &mut Peekable<impl Iterator<Item = &'a str>>, depth: usize, object: &mut Map<String, Value>) {
    while let Some(line) = lines.next_if(|line| line.trim().is_empty() || level(line) >= depth) {
        let text = line.trim();
        if text.is_empty() || text.starts_with("//") || depth > DEPTH_MAX {
            continue;
        }
        let (word, rest) = text.split_at(text.find([' ', ':', '=']).unwrap_or(text.len()));
        let (rest, mut inner) = (rest.trim_start(), Map::new());
        if let Some(value) = rest.strip_prefix(':').map(str::trim) {
            let unquoted = value
                .strip_prefix('"')
                .and_then(|value| value.strip_suffix('"'))
                .map(|value| value.replace("\"\"", "\""));
            object.insert(word.to_owned(), unquoted.unwrap_or_else(|| value.to_owned()).into());
            if let Some(side) = word.strip_suffix("Column").filter(|side| ["from", "to"].contains(side)) {
                let (table, column) = name_and_rest(value, &['.']);
                object.insert(format!("{side}Table"), table.into());
                object.insert(word.to_owned(), name_and_rest(column.trim_start_matches('.'), &[]).0.into());
            }
        } else if let Some(first) = rest.strip_prefix('=') {
            object.insert(word.to_owned(), expression(first.trim(), lines, level(line) + 1).into());
        } else if rest.is_empty() {
            members(lines, level(line) + 1, &mut inner);
            object.insert(word.to_owned(), if inner.is_empty() { true.into() } else { inner.into() });
        } else {
            let (name, rest) = name_and_rest(rest, &['=']);
            inner.insert("name".to_owned(), name.into());
            inner.extend(
                rest.strip_prefix('=')
                    .map(|first| ("expression".to_owned(), expression(first.trim(), lines, level(line) + 2).into())),
            );
            members(lines, level(line) + 1, &mut inner);
            if let Value::Array(known) = object.entry(format!("{word}s")).or_insert(Value::Array(Vec::new())) {
                known.push(inner.into());
            }
        }
    }
}

/// The model that the texts of a folder's files declare together.
pub fn tmdl_as_json(files: &[String]) -> Value {
    let mut model = Map::new();
    files.iter().for_each(|text| members(&mut text.lines().peekable(), 0, &mut model));
    serde_json::json!({ "model": model })
}
