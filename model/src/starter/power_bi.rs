//! A first model from a Power BI model: its tables, refresh policies, relationships and simple measures.

use serde_json::Value;

use super::power_query::{Origin, Query};
use super::{Side, Starter, plain_name};
use crate::syntax::sql_name;
use crate::{Error, Result};

fn list<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    object[key].as_array().map_or(&[], Vec::as_slice)
}

/// A `model.bim` keeps a long text as a list of lines, and TMDL keeps every value as text.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(lines) => Vec::from_iter(lines.iter().map(text)).join("\n"),
        Value::Object(_) => text(&value["expression"]),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// A table that is carried over.
struct Table<'a> {
    json: &'a Value,
    name: String,
    query: Query,
    origin: Origin,
}

impl Table<'_> {
    /// The source's name for the column, unless Power BI computes it.
    fn column(&self, column: &Value) -> Option<String> {
        let name =
            Some(text(&column["sourceColumn"])).filter(|name| !name.is_empty() && column["expression"].is_null())?;
        Some(self.query.original(&name))
    }
}

fn find(tables: &[Table<'_>], table: &str, column: &str) -> Option<Side> {
    let is_named = |json: &Value, name: &str| text(&json["name"]).eq_ignore_ascii_case(name);
    let table = tables.iter().find(|known| is_named(known.json, table))?;
    let column = list(table.json, "columns").iter().find(|own| is_named(own, column)).and_then(|own| table.column(own));
    Some((table.name.clone(), Vec::from_iter(column)))
}

/// The table and the SQL of a DAX measure that is one aggregate of one column.
fn aggregate(tables: &[Table<'_>], dax: &str) -> Option<(String, String)> {
    let (function, argument) = dax.trim().strip_suffix(')')?.split_once('(')?;
    let (table, column) =
        argument.trim().strip_suffix(']').and_then(|text| text.split_once('[')).unwrap_or((argument, ""));
    let (table, columns) = find(tables, table.trim().trim_matches('\''), column)?;
    let sql = match (function.trim().to_lowercase().as_str(), &columns[..]) {
        ("countrows", []) if column.is_empty() => "count(*)".to_owned(),
        (same @ ("sum" | "min" | "max" | "count"), [column]) => format!("{same}({})", sql_name(column)),
        ("average", [column]) => format!("avg({})", sql_name(column)),
        // DAX counts the blank as a value.
        ("distinctcount", [column]) => {
            format!("count(DISTINCT {0}) + max(CASE WHEN {0} IS NULL THEN 1 ELSE 0 END)", sql_name(column))
        }
        _ => return None,
    };
    Some((table, sql))
}

impl Starter {
    fn left(&mut self, what: impl std::fmt::Display) {
        self.note(format_args!("not carried over: {what}"));
    }

    fn window(&mut self, Table { json, name, query, origin }: &Table<'_>) {
        let policy = &json["refreshPolicy"];
        let Some(column) = query.range_column().filter(|_| origin.query.is_none()) else {
            return self.left(format_args!(
                "the refresh policy of `{name}`, whose date column is not plain to see; it is reloaded whole"
            ));
        };
        self.section(&["tables", name, "incremental"]);
        self.set("column", query.original(&column));
        for (key, start) in [("archive", "rollingWindow"), ("refresh", "incremental")] {
            let [count, grain] =
                ["Periods", "Granularity"].map(|end| text(&policy[format!("{start}{end}")]).to_lowercase());
            self.set(key, format!("{count} {grain}{}", if count == "1" { "" } else { "s" }));
        }
        let (is_hybrid, polling) =
            (text(&policy["mode"]).eq_ignore_ascii_case("hybrid"), text(&policy["pollingExpression"]));
        match Query::new(&polling).greatest_column() {
            Some(stamp) if stamp != column => self.set("detect_changes", query.original(&stamp)),
            _ if polling.is_empty() => {}
            _ => self.left(format_args!("the polling expression of `{name}`; write it in SQL as `poll`")),
        }
        if is_hybrid {
            self.set("real_time", true);
        }
        match text(&policy["incrementalPeriodsOffset"]).parse::<i64>().unwrap_or(0) {
            0 => {}
            -1 if is_hybrid => {}
            -1 => self.set("complete_periods_only", true),
            offset => self.left(format_args!(
                "the offset of {offset} periods of `{name}`; its window ends today, and later rows are kept too"
            )),
        }
    }

    fn table(&mut self, table: &Table<'_>, source: &str) {
        let Table { json, name, query, origin } = table;
        self.section(&["tables", name]);
        self.set("source", source);
        for (key, value) in [("from", &origin.from), ("query", &origin.query), ("sheet", &origin.sheet)] {
            value.iter().for_each(|value| self.set(key, value.as_str()));
        }
        let (steps, mut columns) = (query.other_steps(json["refreshPolicy"].is_object()), Vec::new());
        for column in list(json, "columns").iter().filter(|column| text(&column["type"]) != "rowNumber") {
            let own = text(&column["name"]);
            match table.column(column) {
                Some(original) if original != own => {
                    self.left(format_args!("the name `{own}` for the column `{name}.{original}`"))
                }
                Some(_) => {}
                None => {
                    self.left(format_args!("the calculated column `{name}.{own}`; write it in SQL under `calculated`"))
                }
            }
            columns.extend(table.column(column).filter(|column| !columns.contains(column)));
        }
        if query.reads_by_its_own_rules() {
            self.left(format_args!("the types, locale and encoding that `{name}` is read with; where they differ, set `types` or `encoding`"));
        }
        if !steps.is_empty() {
            self.left(format_args!("steps of `{name}`, so its rows may differ: {}", steps.join(", ")));
        } else if !columns.is_empty() {
            let needed = [
                query.range_column(),
                Query::new(&text(&json["refreshPolicy"]["pollingExpression"])).greatest_column(),
            ];
            for column in needed.into_iter().flatten().map(|column| query.original(&column)) {
                columns.extend(Some(column).filter(|column| !columns.contains(column)));
            }
            self.set("columns", columns);
        }
        if json["refreshPolicy"].is_object() {
            self.window(table);
        } else if list(json, "partitions").iter().any(|partition| text(&partition["mode"]) == "directQuery") {
            self.set("mode", "direct");
        } else if list(json, "partitions").len() > 1 {
            self.left(format_args!("the partitions of `{name}` after the first"));
        }
    }

    fn measures(&mut self, model: &Value, tables: &[Table<'_>]) {
        let mut names = Vec::new();
        for measure in list(model, "tables").iter().flat_map(|table| list(table, "measures")) {
            let (own, dax) = (text(&measure["name"]), text(&measure["expression"]));
            let Some((table, sql)) = aggregate(tables, &dax) else {
                self.left(format_args!("the measure `{own}` = {dax:.200}"));
                continue;
            };
            let name = plain_name(&own, |name| names.iter().any(|known| known == name));
            self.section(&["measures", &name]);
            self.set("table", table);
            self.set("sql", sql);
            names.push(name);
        }
    }

    /// A role shows no row of a filtered table until its filter is written in SQL.
    fn roles(&mut self, model: &Value, tables: &[Table<'_>]) {
        for role in list(model, "roles") {
            let name = text(&role["name"]);
            self.section(&["roles", &name, "filters"]);
            self.left(format_args!(
                "the members and DAX filters of role `{name}`; until they are written, readers see nothing"
            ));
            for permission in list(role, "tablePermissions") {
                self.comment(text(&permission["filterExpression"]) + &text(&permission["expression"]));
                find(tables, &text(&permission["name"]), "")
                    .into_iter()
                    .for_each(|(table, _)| self.set(&table, "false"));
            }
        }
    }
}

pub fn from_power_bi(name: &str, database: &Value) -> Result<Starter> {
    let (model, mut starter, mut tables) = (&database["model"], Starter::named(name), Vec::<Table<'_>>::new());
    let shared =
        Vec::from_iter(list(model, "expressions").iter().map(|own| (text(&own["name"]), Query::new(&text(own)))));
    for json in list(model, "tables") {
        let own = text(&json["name"]);
        let steps = Some(&json["refreshPolicy"]["sourceExpression"]).filter(|steps| !steps.is_null());
        let query = Query::new(&text(steps.unwrap_or(&json["partitions"][0]["source"])))
            .with_shared(&shared)
            .with_shared(&shared);
        let name = plain_name(&own, |name| tables.iter().any(|known| known.name == name));
        match query.origin() {
            Some(origin) => tables.push(Table { json, name, query, origin }),
            None if own.starts_with("LocalDateTable_") || own.starts_with("DateTableTemplate_") => {}
            None => {
                starter.left(format_args!("the table `{own}`, which is calculated or has a source of another kind"))
            }
        }
        list(json, "hierarchies")
            .iter()
            .chain(list(json, "hierarchys"))
            .for_each(|own| starter.left(format_args!("the hierarchy `{}`", text(&own["name"]))));
    }
    if tables.is_empty() {
        return Err(Error::model(format!(
            "it has no table from a database or a file that tidemill reads. {}",
            starter.notes.join("; ")
        )));
    }
    let (mut sources, mut own_sources) = (Vec::<(&str, String)>::new(), Vec::new());
    for url in tables.iter().map(|table| table.origin.url.as_str()) {
        if !sources.iter().any(|(known, _)| *known == url) {
            let last = url.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
            let name = plain_name(last, |name| sources.iter().any(|(_, known)| known == name));
            starter.section(&["sources", &name]);
            starter.set("url", url);
            if url.contains("${DB_USER}") {
                starter.text += "password = { env = \"DB_PASSWORD\" }\n";
                starter.note(format_args!(
                    "Power BI keeps no login in a model; for source `{name}`, set DB_USER and DB_PASSWORD"
                ));
            }
            sources.push((url, name));
        }
        own_sources.extend(sources.iter().find(|(known, _)| *known == url).map(|(_, name)| name.clone()));
    }
    tables.iter().zip(own_sources).for_each(|(table, source)| starter.table(table, &source));
    let mut links = Vec::new();
    for link in
        list(model, "relationships").iter().filter(|link| !text(&link["toTable"]).starts_with("LocalDateTable_"))
    {
        let [from, to] =
            ["from", "to"].map(|side| ["Table", "Column"].map(|part| text(&link[format!("{side}{part}")])));
        let [many, one] =
            [&from, &to].map(|[table, column]| find(&tables, table, column).filter(|(_, columns)| columns.len() == 1));
        let shown = format!("the relationship from {} to {}", from.join("."), to.join("."));
        match many.zip(one).filter(|_| text(&link["toCardinality"]) != "many") {
            Some((many, one)) => links.push((many, one, text(&link["isActive"]) != "false")),
            None => starter.left(&shown),
        }
        if text(&link["crossFilteringBehavior"]) == "bothDirections" {
            starter.left(format_args!("filtering in both directions on {shown}"));
        }
    }
    starter.relationships(links);
    starter.measures(model, &tables);
    starter.roles(model, &tables);
    for kind in ["perspectives", "cultures", "cultureInfos"].into_iter().filter(|kind| !list(model, kind).is_empty()) {
        starter.left(format_args!("the model's {kind}"));
    }
    starter.suggest_schedule();
    Ok(starter)
}
