//! From SQL text to one read-only statement, with names matched whatever their case.

use std::collections::HashMap;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::syntax;

pub(crate) const READ_ONLY: &str = "queries are read-only: only SELECT, EXPLAIN, DESCRIBE and SHOW can be run";
const SQL_BYTES_MAX: usize = 4 << 20;
/// Operators in one chain, such as `a OR b OR …` or `… UNION …`, each of which makes the tree one deeper.
const CHAIN_MAX: usize = 2000;
const JOINS_MAX: usize = 200;
const NESTING_MAX: usize = 200;

/// The spelling of each stored name that SQL sees folded, by its folded form.
pub(crate) type Spellings = HashMap<String, String>;

pub(crate) struct Parsed {
    pub statement: Statement,
    /// The folded names that the text quoted or gave as aliases, with the spelling that it used.
    pub written: Spellings,
}

fn check_size(tokens: &[TokenWithSpan]) -> Result<()> {
    // For each open parenthesis: the operators since the last comma, and the set operations.
    let (mut levels, mut joins) = (vec![(0, 0)], 0);
    for token in tokens {
        let last = levels.len() - 1;
        match &token.token {
            Token::LParen | Token::LBracket => levels.push((0, 0)),
            Token::RParen | Token::RBracket if last > 0 => drop(levels.pop()),
            Token::Comma => levels[last].0 = 0,
            Token::Word(word) => match word.keyword {
                Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT => levels[last] = (0, levels[last].1 + 1),
                Keyword::WHEN => levels[last].0 = levels[last].0.min(CHAIN_MAX / 2),
                Keyword::JOIN => joins += 1,
                Keyword::AND
                | Keyword::OR
                | Keyword::IS
                | Keyword::AT
                | Keyword::LIKE
                | Keyword::ILIKE
                | Keyword::IN
                | Keyword::COLLATE => levels[last].0 += 1,
                _ => {}
            },
            Token::Whitespace(_) | Token::Number(..) | Token::SingleQuotedString(_) | Token::Period => {}
            _ => levels[last].0 += 1,
        }
        if levels.len() > NESTING_MAX
            || joins > JOINS_MAX
            || levels.iter().map(|(operators, sets)| operators + sets).sum::<usize>() > CHAIN_MAX
        {
            return plan_err!(
                "the SQL is too deep: at most {NESTING_MAX} nested brackets, {JOINS_MAX} joins and {CHAIN_MAX} operators in a chain"
            );
        }
    }
    Ok(())
}

/// Splits text into tokens, and folds the quoted names that are stored with capitals.
pub(crate) fn tokens(sql: &str, is_folded: impl Fn(&str) -> bool) -> Result<(Vec<TokenWithSpan>, Spellings)> {
    if sql.len() > SQL_BYTES_MAX {
        return plan_err!("the SQL is longer than {} MB", SQL_BYTES_MAX >> 20);
    }
    let mut tokens = Tokenizer::new(&GenericDialect, sql)
        .tokenize_with_location()
        .map_err(|error| DataFusionError::from(ParserError::from(error)))?;
    check_size(&tokens)?;
    let (mut written, mut follows_as) = (Spellings::new(), false);
    for token in tokens.iter_mut().filter(|token| !matches!(token.token, Token::Whitespace(_))) {
        let Token::Word(word) = &mut token.token else {
            follows_as = false;
            continue;
        };
        // The parser would take a column named `top` for the start of `SELECT TOP 5`, which DataFusion lacks anyway.
        if word.keyword == Keyword::TOP {
            word.keyword = Keyword::NoKeyword;
        }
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

fn correct(statement: &mut Statement) -> Result<()> {
    use ast::Statement::{Explain, ExplainTable, Query, ShowColumns, ShowFunctions, ShowTables};
    match statement {
        Statement::Explain(explain) => correct(&mut explain.statement),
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
            syntax::correct(inner.as_mut())
        }
        _ => plan_err!("{READ_ONLY}"),
    }
}

pub(crate) fn parse(sql: &str, is_folded: impl Fn(&str) -> bool) -> Result<Parsed> {
    let (tokens, written) = tokens(sql, is_folded)?;
    let mut statements =
        DFParserBuilder::new(tokens).with_recursion_limit(3 * NESTING_MAX).build()?.parse_statements()?;
    let (Some(mut statement), None) = (statements.pop_front(), statements.pop_front()) else {
        return plan_err!("give exactly one SQL statement");
    };
    correct(&mut statement)?;
    Ok(Parsed { statement, written })
}
