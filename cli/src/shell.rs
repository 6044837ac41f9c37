//! `query` without SQL: a prompt on a terminal, else the statements on standard input.

use std::io::IsTerminal;
use std::time::Instant;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tidemill::{Model, QueryOptions};
use tidemill_model::syntax;

use crate::output::Format;
use crate::{Result, query};

pub async fn timed(model: &Model, sql: &str, options: QueryOptions, format: Format, shows_time: bool) -> Result {
    let started = Instant::now();
    query(model, sql, options, format).await?;
    if shows_time {
        eprintln!("({:.1} ms)", started.elapsed().as_secs_f64() * 1000.0);
    }
    Ok(())
}

/// Runs each statement as soon as it is whole.
async fn run_input(model: &Model, options: QueryOptions, format: Format, shows_time: bool) -> Result {
    let mut pending = String::new();
    for line in std::io::stdin().lines() {
        let line = line?;
        pending += &format!("{}\n", line.trim_start_matches('\u{feff}'));
        if line.contains(';') {
            let complete;
            (complete, pending) = syntax::split(&pending);
            for statement in complete {
                timed(model, &statement, options, format, shows_time).await?;
            }
        }
    }
    if syntax::is_blank(&pending) { Ok(()) } else { timed(model, &pending, options, format, shows_time).await }
}

pub async fn run(model: &Model, options: QueryOptions, format: Format, shows_time: bool) -> Result {
    if !std::io::stdin().is_terminal() {
        return run_input(model, options, format, shows_time).await;
    }
    eprintln!("End a statement with `;`. SHOW TABLES lists the tables, Ctrl-C stops a query, and Ctrl-D leaves.");
    let (mut editor, mut pending) = (DefaultEditor::new()?, String::new());
    loop {
        match editor.readline(&format!("{}{} ", model.name(), if pending.is_empty() { ">" } else { "…" })) {
            Ok(line)
                if pending.is_empty()
                    && ["\\q", "quit", "exit", ".quit"].contains(&line.trim().trim_end_matches(';')) =>
            {
                return Ok(());
            }
            Ok(line) => pending += &(line + "\n"),
            Err(ReadlineError::Interrupted) => pending.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        let (complete, rest) = syntax::split(&pending);
        pending = if syntax::is_blank(&rest) { String::new() } else { rest };
        for statement in complete {
            editor.add_history_entry(format!("{};", statement.trim()))?;
            tokio::select! {
                outcome = timed(model, &statement, options, format, true) => outcome.unwrap_or_else(|error| eprintln!("error: {error}")),
                _ = tokio::signal::ctrl_c() => eprintln!("cancelled"),
            }
        }
    }
}
