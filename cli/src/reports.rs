//! The library's reports as rows.

use std::io::Write;

use arrow::array::RecordBatch;
use tidemill::{Change, Dependency, Finding, Model, Part, Rollback, Step, TableReport};
use tidemill_storage::Columns;

use crate::Result;
use crate::output::Format;

pub fn refresh(tables: &[TableReport]) -> tidemill::Result<RecordBatch> {
    Columns::of(tables)
        .text("table_name", |table| &table.table_name)
        .text("action", |table| &table.action)
        .text("reason", |table| &table.reason)
        .count("rows_read", |table| table.rows_read)
        .count("partitions_changed", |table| table.partitions_changed)
        .figure("seconds", |table| table.seconds)
        .batch()
}

pub fn verify(findings: &[Finding]) -> tidemill::Result<RecordBatch> {
    Columns::of(findings)
        .text("table_name", |finding| &finding.table_name)
        .text("partition", |finding| &finding.partition)
        .text("status", |finding| format!("{:?}", finding.status).to_lowercase())
        .count("stored_rows", |finding| finding.stored_rows)
        .count("source_rows", |finding| finding.source_rows)
        .count("missing_rows", |finding| finding.missing_rows)
        .count("changed_rows", |finding| finding.changed_rows)
        .count("extra_rows", |finding| finding.extra_rows)
        .some_text("detail", |finding| finding.detail.as_ref())
        .batch()
}

pub fn print_rollback(done: Rollback, model: &Model, format: Format) -> Result {
    format.print_batch(
        &Columns::of(&[done])
            .count("version", |done| done.version)
            .count("restored_version", |done| done.restored)
            .batch()?,
    )?;
    if model.state()?.paused.is_some() {
        eprintln!("the model's schedules are paused until `tidemill resume`");
    }
    Ok(())
}

pub fn print_changes(changes: &[Change], format: Format) -> Result {
    let columns = Columns::of(changes)
        .text("kind", |change| &change.kind)
        .text("name", |change| &change.name)
        .text("change", |change| change.change)
        .some_text("key", |change| change.key.as_ref())
        .some_text("published", |change| change.before.as_ref())
        .some_text("working_copy", |change| change.after.as_ref())
        .text("effect", |change| &change.effect);
    if changes.is_empty() {
        eprintln!("the model file is as it was published");
    }
    format.print_batch(&columns.batch()?)
}

/// With a `name`, only that part and its neighbours.
pub fn print_dependencies(mut all: Vec<Dependency>, name: Option<String>, as_mermaid: bool, format: Format) -> Result {
    if let Some(name) = name {
        let is_it = |part: &Part| part.name.eq_ignore_ascii_case(&name);
        all.retain(|own| is_it(&own.part) || as_mermaid && own.uses.iter().chain(&own.used_by).any(is_it));
        all.first().ok_or_else(|| format!("the model has nothing named `{name}`"))?;
    }
    if as_mermaid {
        return Ok(write!(std::io::stdout(), "{}", tidemill::mermaid(&all))?);
    }
    let names = |parts: &[Part]| Vec::from_iter(parts.iter().map(|part| part.name.as_str())).join(", ");
    let columns = Columns::of(&all).text("name", |own| &own.part.name).text("kind", |own| own.part.kind.word());
    format
        .print_batch(&columns.text("uses", |own| names(&own.uses)).text("used_by", |own| names(&own.used_by)).batch()?)
}

/// Statements are too long for a table's cell, so that format gets a script instead.
pub fn print_steps(steps: &[Step], format: Format) -> Result {
    if format != Format::Table {
        let columns = Columns::of(steps)
            .text("table_name", |step| &step.table_name)
            .text("action", |step| step.action)
            .text("reason", |step| &step.reason)
            .text("partitions", |step| step.partitions.join(" "))
            .some_text("sql", |step| step.sql.as_ref());
        return format.print_batch(&columns.batch()?);
    }
    let mut out = std::io::stdout().lock();
    for Step { table_name, action, reason, partitions, sql, .. } in steps {
        let names = match &partitions[..] {
            [first, .., last] if partitions.len() > 12 => format!("{} partitions, {first} to {last}", partitions.len()),
            few => few.join(", "),
        };
        writeln!(out, "-- {table_name}: {action} {names} ({reason})")?;
        sql.iter().try_for_each(|sql| writeln!(out, "{sql}{}", if sql.starts_with("--") { "" } else { ";" }))?;
    }
    Ok(())
}
