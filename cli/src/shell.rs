//! `query` without SQL: a prompt on a terminal, else the statements on standard input.

use std::io::IsTerminal;
use std::time::Instant;

use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Editor};
use tidemill::{Model, QueryOptions};
use tidemill_model::syntax;

use crate::completion::Names;
use crate::output::Format;
use crate::{Result, query};

const HISTORY_MAX: usize = 2000;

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
    eprintln!(
        "End a statement with `;`. Tab completes names, \\timing turns times off, Ctrl-C stops a query, and Ctrl-D leaves."
    );
    let config = Config::builder().completion_type(CompletionType::List).max_history_size(HISTORY_MAX)?.build();
    let (mut editor, mut pending, mut shows_time) =
        (Editor::<Names, FileHistory>::with_config(config)?, String::new(), true);
    let measures = model.measures().await?.into_iter().map(|(name, _)| name).collect();
    editor.set_helper(Some(Names { tables: model.tables().await?, measures }));
    // The shell works as well without a history.
    let history = std::env::home_dir().map(|home| home.join(".tidemill_history"));
    history.iter().for_each(|file| drop(editor.load_history(file)));
    loop {
        match editor.readline(&format!("{}{} ", model.name(), if pending.is_empty() { ">" } else { "…" })) {
            Ok(line)
                if pending.is_empty()
                    && ["\\q", "quit", "exit", ".quit"].contains(&line.trim().trim_end_matches(';')) =>
            {
                return Ok(());
            }
            Ok(line) if line.trim() == "\\timing" => shows_time = !shows_time,
            Ok(line) => pending += &(line + "\n"),
            Err(ReadlineError::Interrupted) => pending.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        let (complete, rest) = syntax::split(&pending);
        pending = if syntax::is_blank(&rest) { String::new() } else { rest };
        for statement in complete {
            editor.add_history_entry(format!("{};", statement.trim()))?;
            history.iter().for_each(|file| drop(editor.append_history(file)));
            tokio::select! {
                outcome = timed(model, &statement, options, format, shows_time) => outcome.unwrap_or_else(|error| eprintln!("error: {error}")),
                _ = tokio::signal::ctrl_c() => eprintln!("cancelled"),
            }
        }
    }
}
