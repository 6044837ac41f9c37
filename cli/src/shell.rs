//! `query` without SQL: a prompt on a terminal, else the statements on standard input.

use std::io::IsTerminal;
use std::time::Instant;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tidemill::{Model, QueryOptions};

use crate::output::Format;
use crate::{Result, query, statements};

pub async fn run(model: &Model, options: QueryOptions, format: Format) -> Result {
    if !std::io::stdin().is_terminal() {
        for statement in statements::all(&std::io::read_to_string(std::io::stdin())?) {
            query(model, &statement, options, format).await?;
        }
        return Ok(());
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
        let (complete, rest) = statements::split(&pending);
        pending = if statements::is_blank(&rest) { String::new() } else { rest };
        for statement in complete {
            editor.add_history_entry(format!("{};", statement.trim()))?;
            let started = Instant::now();
            tokio::select! {
                outcome = query(model, &statement, options, format) => match outcome {
                    Ok(()) => eprintln!("({:.1} ms)", started.elapsed().as_secs_f64() * 1000.0),
                    Err(error) => eprintln!("error: {error}"),
                },
                _ = tokio::signal::ctrl_c() => eprintln!("cancelled"),
            }
        }
    }
}
