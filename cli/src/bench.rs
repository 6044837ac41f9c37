//! `bench`: times named queries from their SQL text to their last row.

use std::path::Path;
use std::time::Instant;

use futures::TryStreamExt;
use futures::future::try_join_all;
use sqlparser::dialect::GenericDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use tidemill::{Model, QueryOptions};
use tidemill_model::syntax;
use tidemill_storage::Columns;

use crate::Result;
use crate::output::Format;

struct Query {
    name: String,
    sql: String,
    rows: usize,
    milliseconds: Vec<f64>,
}

/// A query needs no semicolon: a comment line ends it, if it is whole and another begins.
fn split_at_names(text: &str) -> Vec<String> {
    let is_whole = |text: &str| Parser::parse_sql(&GenericDialect, text).is_ok_and(|statements| statements.len() == 1);
    let starts_query = |text: &str| {
        Parser::new(&GenericDialect)
            .try_with_sql(text)
            .is_ok_and(|mut parser| parser.parse_one_of_keywords(&[Keyword::SELECT, Keyword::WITH]).is_some())
    };
    let (mut queries, mut start) = (Vec::new(), 0);
    for (at, _) in text.match_indices("\n--") {
        if is_whole(&text[start..at]) && starts_query(&text[at..]) {
            queries.push(text[std::mem::replace(&mut start, at)..at].to_owned());
        }
    }
    queries.push(text[start..].to_owned());
    queries
}

/// A query's name is the last comment line before it.
fn read_queries(file: &Path) -> Result<Vec<Query>> {
    let text = std::fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    let query = |sql: String| {
        let heading = sql
            .lines()
            .map(str::trim)
            .take_while(|line| line.is_empty() || line.starts_with("--"))
            .filter_map(|line| line.strip_prefix("--"))
            .last();
        let name = heading
            .ok_or_else(|| format!("{}: no `-- name` line comes before `{:.60}`", file.display(), sql.trim()))?;
        Ok(Query { name: name.trim().to_owned(), sql, rows: 0, milliseconds: Vec::new() })
    };
    let queries = syntax::statements(&text)
        .iter()
        .flat_map(|text| split_at_names(text))
        .map(query)
        .collect::<Result<Vec<_>>>()?;
    if queries.is_empty() { Err(format!("{} holds no query", file.display()).into()) } else { Ok(queries) }
}

async fn time(model: &Model, query: &Query, options: QueryOptions) -> Result<(usize, f64)> {
    let started = Instant::now();
    let rows = async {
        model
            .query_with(&query.sql, options)
            .await?
            .try_fold(0, |rows, batch| async move { Ok(rows + batch.num_rows()) })
            .await
    };
    let rows = rows.await.map_err(|error| error.within(format_args!("query `{}`", query.name)))?;
    Ok((rows, started.elapsed().as_secs_f64() * 1000.0))
}

pub async fn run(
    model: &Model,
    file: &Path,
    options: QueryOptions,
    clients: usize,
    runs: usize,
    format: Format,
) -> Result {
    let mut queries = read_queries(file)?;
    for query in &mut queries {
        query.rows = time(model, query, options).await?.0;
    }
    let (listed, started) = (&queries, Instant::now());
    // Each client starts at another query, as a dashboard's tiles do.
    let client = |client: usize| async move {
        let mut times = Vec::new();
        for at in (client..client + listed.len()).flat_map(|at| std::iter::repeat_n(at % listed.len(), runs)) {
            times.push((at, time(model, &listed[at], options).await?.1));
        }
        Result::Ok(times)
    };
    let times = try_join_all((0..clients).map(client)).await?.concat();
    eprintln!("{:.1} queries a second with {clients} client(s)", times.len() as f64 / started.elapsed().as_secs_f64());
    times.into_iter().for_each(|(at, milliseconds)| queries[at].milliseconds.push(milliseconds));
    queries.iter_mut().for_each(|query| query.milliseconds.sort_by(f64::total_cmp));
    let rank = |query: &Query, share: f64| {
        query.milliseconds[((query.milliseconds.len() as f64 * share).ceil() as usize).saturating_sub(1)]
    };
    let columns = Columns::of(&queries)
        .text("name", |query| &query.name)
        .figure("median_ms", |query| rank(query, 0.5))
        .figure("p95_ms", |query| rank(query, 0.95))
        .count("row_count", |query| query.rows as u64);
    format.print_batch(&columns.batch()?)
}
