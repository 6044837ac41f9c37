//! The rules of a model file that span several keys.

use crate::range_query::RangeQuery;
use crate::{Incremental, Model, SourceDef, SourceKind, TableDef, TableMode, suggestion};

pub(crate) struct Fault {
    /// The keys that lead to the line at fault.
    pub path: Vec<String>,
    pub message: String,
}

type Checked = Result<(), Fault>;

fn require(holds: bool, key: &str, message: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(fault(key, message.into())) }
}

fn fault(key: &str, message: String) -> Fault {
    Fault { path: key.split('.').map(str::to_owned).collect(), message }
}

fn inside(kind: &str, name: &str, checked: Checked) -> Checked {
    checked.map_err(|Fault { path, message }| Fault {
        path: [format!("{kind}s"), name.to_owned()].into_iter().chain(path).collect(),
        message: format!("{kind} `{name}`: {message}"),
    })
}

pub(crate) fn check(model: &Model) -> Checked {
    let name = &model.name;
    let is_folder_name = (1..=100).contains(&name.len())
        && name.chars().all(|c| c.is_alphanumeric() || " _-.".contains(c))
        && !name.starts_with(['.', ' ']);
    require(
        is_folder_name,
        "name",
        "`name` must be 1 to 100 letters, digits, spaces, `_`, `-` or `.`, and start with neither `.` nor a space",
    )?;
    require(!model.tables.is_empty(), "tables", "a model needs a table; add a [tables.NAME] section")?;
    for (name, source) in &model.sources {
        inside("source", name, check_source(source))?;
    }
    let mut seen = std::collections::HashSet::new();
    for (name, table) in &model.tables {
        let distinct = !name.is_empty() && seen.insert(name.to_ascii_lowercase());
        inside("table", name, require(distinct, "", "a table's name must differ from the others by more than case"))?;
        inside("table", name, check_table(model, table))?;
    }
    Ok(())
}

fn check_source(source: &SourceDef) -> Checked {
    require(
        !holds_literal_password(&source.url),
        "url",
        "a password may not stand in the URL; write password = { env = \"NAME\" } beside it",
    )?;
    SourceKind::of(&source.url).map_err(|message| fault("url", message))?;
    require(
        source.max_parallel_reads.is_none_or(|n| (1..=64).contains(&n)),
        "max_parallel_reads",
        "`max_parallel_reads` must be from 1 to 64",
    )?;
    require(source.retries() <= 20, "retries", "`retries` must be from 0 to 20")?;
    require(!source.timeout().is_zero(), "timeout", "`timeout` must be at least 1 second")
}

fn holds_literal_password(url: &str) -> bool {
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    let in_authority = url
        .split_once("://")
        .and_then(|(_, rest)| rest.rsplit_once('@'))
        .and_then(|(user, _)| user.split_once(':').filter(|(name, _)| !name.contains('/')))
        .is_some_and(|(_, password)| !is_variable(password) && !password.contains("?user="));
    let mut parameters = url.split(['?', '&', ' ']).filter_map(|pair| pair.strip_prefix("password="));
    in_authority || parameters.any(|password| !is_variable(password))
}

fn check_table(model: &Model, table: &TableDef) -> Checked {
    let Some(source) = model.sources.get(&table.source) else {
        let hint = suggestion(&table.source, model.sources.keys().map(String::as_str));
        return Err(fault("source", format!("there is no source `{}`: {hint}", table.source)));
    };
    require(table.from.is_some() != table.query.is_some(), "query", "give either `from` or `query`")?;
    require(
        table.columns.as_ref().is_none_or(|columns| !columns.is_empty()),
        "columns",
        "`columns` is empty; name some or remove it",
    )?;
    if !source.url.contains("${") && SourceKind::of(&source.url) == Ok(SourceKind::Files) {
        require(table.query.is_none(), "query", "files cannot run a `query`; name them with `from`")?;
    }
    let policies = [table.incremental.is_some(), table.watermark.is_some(), table.mode == TableMode::Direct];
    require(
        policies.into_iter().filter(|set| *set).count() <= 1,
        if table.watermark.is_some() { "watermark" } else { "mode" },
        "choose one of [incremental], `watermark` and mode = \"direct\"",
    )?;
    for (key, set) in [("on_incremental", table.on_incremental.is_some()), ("on_quick", table.on_quick.is_some())] {
        require(!set || table.watermark.is_some(), key, format!("`{key}` needs a `watermark`"))?;
    }
    require(
        table.delimiter.is_none_or(|c| c.is_ascii() && !"\"\r\n".contains(c)),
        "delimiter",
        "`delimiter` must be one ASCII character, such as \";\"",
    )?;
    require(
        table.decimal_mark.is_none_or(|c| ".,".contains(c)),
        "decimal_mark",
        "`decimal_mark` must be \".\" or \",\"",
    )?;
    if let Some(query) = &table.query {
        let column = table.incremental.as_ref().map(|policy| policy.column.as_str());
        RangeQuery::parse(query, column).map_err(|message| fault("query", message))?;
    }
    table.incremental.as_ref().map_or(Ok(()), check_policy)
}

fn check_policy(policy: &Incremental) -> Checked {
    let Incremental { archive, refresh, .. } = policy;
    require(
        archive.grain >= refresh.grain,
        "incremental.archive",
        format!("`archive` must count in periods at least as long as those of `refresh` ({refresh})"),
    )?;
    require(
        refresh.days() <= archive.days() * 1.02 + 1.0,
        "incremental.refresh",
        format!("`refresh` ({refresh}) is longer than `archive` ({archive}); shorten it or keep more"),
    )?;
    require(
        !policy.detect_changes.as_ref().is_some_and(|stamp| stamp.eq_ignore_ascii_case(&policy.column)),
        "incremental.detect_changes",
        "`detect_changes` must not be the partition column; name a column that changes with every edit",
    )?;
    require(
        policy.poll.is_none() || policy.detect_changes.is_none(),
        "incremental.poll",
        "give either `poll` or `detect_changes`",
    )?;
    match &policy.poll {
        Some(poll) => RangeQuery::bind(poll, "", "").map(drop).map_err(|message| fault("incremental.poll", message)),
        None => Ok(()),
    }
}
