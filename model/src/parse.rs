//! From the text of a model file to a [`Model`], or to an error that shows the line.

use toml::de::{DeTable, DeValue};

use crate::{Error, Model, Result, suggestion};

impl Model {
    /// Parses and checks a model file. `origin` names the file in errors.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let model: Self = toml::from_str(text).map_err(|error| {
            located(text, origin, error.span().map_or(0, |span| span.start), &with_suggestion(error.message()))
        })?;
        model.check().map_err(|fault| located(text, origin, offset_of(text, &fault.path), &fault.message))?;
        Ok(model)
    }

    /// The `name` of a model file, however broken the rest of it is.
    pub fn name_in(text: &str) -> Option<String> {
        let line = text.trim_start_matches('\u{feff}').lines().take_while(|line| !line.trim_start().starts_with('['));
        line.filter_map(|line| line.parse::<toml::Table>().ok())
            .find_map(|keys| Some(keys.get("name")?.as_str()?.to_owned()))
    }
}

/// Serde lists every allowed name; the nearest one is more use.
fn with_suggestion(message: &str) -> String {
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    match quoted.split_first() {
        Some((found, known)) if message.starts_with("unknown ") && message.contains(", expected ") => {
            let what = if message.starts_with("unknown field") { "key" } else { "value" };
            format!("unknown {what} `{found}`: {}", suggestion(found, known.iter().copied()))
        }
        Some((key, _)) if message.starts_with("missing field") => format!("the key `{key}` is missing; add it"),
        _ => message.trim().to_owned(),
    }
}

/// Where the deepest key of `path` that the file holds is written.
fn offset_of(text: &str, path: &[String]) -> usize {
    let Ok(root) = DeTable::parse(text) else { return 0 };
    let (mut table, mut offset) = (root.get_ref(), 0);
    for step in path {
        let Some((key, value)) = table.iter().find(|(key, _)| key.get_ref() == step) else { break };
        offset = key.span().start;
        let DeValue::Table(inner) = value.get_ref() else { break };
        table = inner;
    }
    offset
}

fn located(text: &str, origin: &str, offset: usize, message: &str) -> Error {
    let number = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
    let line = text.lines().nth(number - 1).unwrap_or_default().trim();
    let may_hold_secret =
        ["pass", "://", "options", "secret", "token", "_key"].iter().any(|word| line.to_lowercase().contains(word));
    let shown: String = match line.split_once('=') {
        Some((key, _)) if may_hold_secret => format!("{}= …", key.split([':', '"']).next().unwrap_or_default()),
        None if may_hold_secret => "…".to_owned(),
        _ => line.chars().take(160).collect(),
    };
    Error::model(format!("{origin}, line {number}: {message}\n  {number} | {shown}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "name = 'shop'\n[sources.erp]\nurl = 'postgres://db/erp'\n";
    const TABLE: &str = "[tables.sales]\nsource = 'erp'\nfrom = 'sales'\n";

    fn error(more_source: &str, more_table: &str) -> String {
        Model::parse(&format!("{START}{more_source}{TABLE}{more_table}"), "m.toml").unwrap_err().to_string()
    }

    #[test]
    fn errors_show_the_line_and_the_way_out() {
        let window = |more: &str| error("", &format!("[tables.sales.incremental]\ncolumn = 'd'\n{more}"));
        for (message, expected) in [
            (error("", "colums = []"), "line 7: unknown key `colums`: did you mean `columns`?"),
            (error("", "mode = 'diret'"), "line 7: unknown value `diret`: did you mean `direct`?"),
            (error("", "types = { a = 'txt' }"), "line 7: unknown type `txt`: did you mean `text`?"),
            (error("", "query = 'SELECT 1'"), "line 7: table `sales`: give either `from` or `query`"),
            (error("time_zone = 'Europe/Berln'\n", ""), "line 4: unknown time zone `Europe/Berln`: did you mean"),
            (
                error("", "[tables.a]\nsql = 'SELECT * FROM b'\n[views.b]\nsql = 'SELECT * FROM A'"),
                "line 8: table `a`: these tables use each other in a cycle: a -> b -> a",
            ),
            (
                error("", "[tables.a]\nsql = 'SELECT * FROM sale'"),
                "line 8: table `a`: there is no table or view `sale`: did you mean `sales`?",
            ),
            (
                error("", "[tables.a]\nsql = 'SELECT 1'\nwatermark = 'x'"),
                "line 9: table `a`: `watermark` is for tables that are read",
            ),
            (error("", "calculated = { a = 'b + 1', b = 'a' }"), "columns use each other in a cycle: a -> b -> a"),
            (error("", "[scripts.s]\nsql = 'DROP TABLE sales'"), "line 8: script `s`: a script may hold"),
            (error("", "[scripts.s]\nsql = 'CREATE FUNCTION f(a int) RETURN f(a)'"), "cycle: f -> f"),
            (error("", "[schedules.s]\ncron = '61 * * * *'"), "line 8: schedule `s`: `cron`"),
            (error("", "[schedules.s]\ncron = '0 0 30 2 *'"), "it never fires"),
            (
                error("", "[schedules.s]\ncron = '@daily'\ntags = ['x']"),
                "line 9: schedule `s`: the model has no tag `x`",
            ),
            (error("", "[schedules.s]\ncron = '@daily'\nskip_loaded = true"), "line 9: unknown key `skip_loaded`"),
            (window("archive = '3 weeks'"), "line 9: `3 weeks` is not a number of days"),
            (window("archive = '90 days'\nrefresh = '1 month'"), "line 9: table `sales`: `archive` must count"),
            (window("archive = '1 year'\nrefresh = '1 day'\ndetect_changes = 'D'"), "line 11: table `sales`: `detect"),
        ] {
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_literal_password_is_refused_and_not_repeated() {
        for source in [
            "password = 'hunter2'\n",
            "[sources.b]\nurl = 'postgres://u:hunter2@db/erp'\n",
            "[sources.b]\nurl = 'postgres://u@db/erp?password=hunter2'\n",
        ] {
            let message = error(source, "");
            assert!(message.contains("env") && !message.contains("hunter2"), "{message}");
        }
    }
}
