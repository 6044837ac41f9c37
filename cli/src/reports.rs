//! The library's reports as rows.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, RecordBatch, StringArray, UInt64Array};
use tidemill::{Finding, Rollback, Step, TableReport};

use crate::Result;
use crate::output::Format;

pub fn texts<T, S: AsRef<str>>(rows: &[T], value: impl Fn(&T) -> Option<S>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<StringArray>())
}

pub fn counts<T>(rows: &[T], value: impl Fn(&T) -> u64) -> ArrayRef {
    Arc::new(UInt64Array::from_iter_values(rows.iter().map(value)))
}

/// Rounded to three places.
pub fn figures<T>(rows: &[T], value: impl Fn(&T) -> f64) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(rows.iter().map(|row| (value(row) * 1000.0).round() / 1000.0)))
}

pub fn refresh(tables: &[TableReport]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        ("table_name", texts(tables, |table| Some(table.table_name.clone()))),
        ("action", texts(tables, |table| Some(table.action.clone()))),
        ("reason", texts(tables, |table| Some(table.reason.clone()))),
        ("rows_read", counts(tables, |table| table.rows_read)),
        ("partitions_changed", counts(tables, |table| table.partitions_changed)),
        ("seconds", figures(tables, |table| table.seconds)),
    ])?)
}

pub fn verify(findings: &[Finding]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        ("table_name", texts(findings, |finding| Some(finding.table_name.clone()))),
        ("partition", texts(findings, |finding| Some(finding.partition.clone()))),
        ("status", texts(findings, |finding| Some(format!("{:?}", finding.status).to_lowercase()))),
        ("stored_rows", counts(findings, |finding| finding.stored_rows)),
        ("source_rows", counts(findings, |finding| finding.source_rows)),
        ("missing_rows", counts(findings, |finding| finding.missing_rows)),
        ("changed_rows", counts(findings, |finding| finding.changed_rows)),
        ("extra_rows", counts(findings, |finding| finding.extra_rows)),
        ("detail", texts(findings, |finding| finding.detail.clone())),
    ])?)
}

pub fn rollback(done: Rollback) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter([
        ("version", counts(&[done], |done| done.version)),
        ("restored_version", counts(&[done], |done| done.restored)),
    ])?)
}

/// Statements are too long for a table's cell, so that format gets a script instead.
pub fn print_steps(steps: &[Step], format: Format) -> Result {
    if format != Format::Table {
        return format.print_batch(&RecordBatch::try_from_iter([
            ("table_name", texts(steps, |step| Some(step.table_name.clone()))),
            ("action", texts(steps, |step| Some(step.action))),
            ("reason", texts(steps, |step| Some(step.reason.clone()))),
            ("partitions", texts(steps, |step| Some(step.partitions.join(" ")))),
            ("sql", texts(steps, |step| step.sql.clone())),
        ])?);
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
