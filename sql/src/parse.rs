//! From SQL text to one read-only statement, with names matched whatever their case.

use std::collections::HashMap;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use tidemill_model::syntax as text;

use crate::functions::{self, Functions};
use crate::syntax;

pub(crate) const READ_ONLY: &str = "queries are read-only: only SELECT, EXPLAIN, DESCRIBE and SHOW can be run";

/// The spelling of each stored name that SQL sees folded, by its folded form.
pub(crate) type Spellings = HashMap<String, String>;

pub(crate) struct Parsed {
    pub statement: Statement,
    /// The folded names that the text quoted or gave as aliases, with the spelling that it used.
    pub written: Spellings,
}

/// Splits text into tokens, and folds the quoted names that are stored with capitals.
fn tokens(sql: &str, is_folded: impl Fn(&str) -> bool) -> Result<(Vec<TokenWithSpan>, Spellings)> {
    let mut tokens = text::tokens(sql).map_err(DataFusionError::Plan)?;
    let (mut written, mut follows_as) = (Spellings::new(), false);
    for token in tokens.iter_mut().filter(|token| !matches!(token.token, Token::Whitespace(_))) {
        let Token::Word(word) = &mut token.token else {
            follows_as = false;
            continue;
        };
        let lower = word.value.to_ascii_lowercase();
        if word.quote_style.is_some() && is_folded(&word.value) {
            written.insert(lower.clone(), std::mem::replace(&mut word.value, lower));
        } else if follows_as && (word.quote_style.is_none() || word.value == lower) {
            written.insert(lower.clone(), lower);
        }
        follows_as = word.keyword == Keyword::AS;
    }
    Ok((tokens, written))
}

fn correct(statement: &mut Statement, functions: &Functions) -> Result<()> {
    use ast::Statement::{Explain, ExplainTable, Query, ShowColumns, ShowFunctions, ShowTables};
    match statement {
        Statement::Explain(explain) => correct(&mut explain.statement, functions),
        Statement::Statement(inner)
            if matches!(
                **inner,
                Query(_)
                    | Explain { .. }
                    | ExplainTable { .. }
                    | ShowTables { .. }
                    | ShowColumns { .. }
                    | ShowFunctions { .. }
            ) =>
        {
            syntax::correct(inner.as_mut())?;
            functions::expand(inner.as_mut(), functions)
        }
        _ => plan_err!("{READ_ONLY}"),
    }
}

pub(crate) fn expression(sql: &str, is_folded: impl Fn(&str) -> bool, functions: &Functions) -> Result<ast::Expr> {
    let mut expr = text::expression(tokens(sql, is_folded)?.0).map_err(DataFusionError::Plan)?;
    syntax::correct(&mut expr)?;
    functions::expand(&mut expr, functions).map(|()| expr)
}

pub(crate) fn parse(sql: &str, is_folded: impl Fn(&str) -> bool, functions: &Functions) -> Result<Parsed> {
    let (tokens, written) = tokens(sql, is_folded)?;
    let mut statements =
        DFParserBuilder::new(tokens).with_recursion_limit(text::RECURSION_MAX).build()?.parse_statements()?;
    let (Some(mut statement), None) = (statements.pop_front(), statements.pop_front()) else {
        return plan_err!("give exactly one SQL statement");
    };
    correct(&mut statement, functions)?;
    Ok(Parsed { statement, written })
}
