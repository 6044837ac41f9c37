//! What the model needs to know of SQL: that it is of a size to work on, and which names it uses.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use sqlparser::ast::{self, Expr, Ident, ObjectName, Statement, Visit, Visitor};
use sqlparser::dialect::GenericDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

pub const SQL_BYTES_MAX: usize = 4 << 20;
/// Operators in one chain, such as `a OR b OR …` or `… UNION …`, each of which makes the tree one deeper.
const CHAIN_MAX: usize = 2000;
const JOINS_MAX: usize = 200;
const NESTING_MAX: usize = 200;
pub const RECURSION_MAX: usize = 3 * NESTING_MAX;

fn check_size(tokens: &[TokenWithSpan]) -> Result<(), String> {
    // For each open parenthesis: the operators since the last comma, and the set operations.
    let (mut levels, mut joins) = (vec![(0, 0)], 0);
    for token in tokens {
        let last = levels.len() - 1;
        match &token.token {
            Token::LParen | Token::LBracket => levels.push((0, 0)),
            Token::RParen | Token::RBracket if last > 0 => drop(levels.pop()),
            Token::Comma => levels[last].0 = 0,
            Token::SemiColon if last == 0 => (levels[0], joins) = ((0, 0), 0),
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
            return Err(format!(
                "the SQL is too deep: at most {NESTING_MAX} nested brackets, {JOINS_MAX} joins and {CHAIN_MAX} operators in a chain"
            ));
        }
    }
    Ok(())
}

/// Splits text into tokens, unless it is too long or too deep to work on.
pub fn tokens(sql: &str) -> Result<Vec<TokenWithSpan>, String> {
    if sql.len() > SQL_BYTES_MAX {
        return Err(format!("the SQL is longer than {} MB", SQL_BYTES_MAX >> 20));
    }
    let mut tokens =
        Tokenizer::new(&GenericDialect, sql).tokenize_with_location().map_err(|error| described(error.into()))?;
    check_size(&tokens)?;
    for token in &mut tokens {
        // The parser would take a column named `top` for the start of `SELECT TOP 5`, which DataFusion lacks anyway.
        if let Token::Word(word) = &mut token.token
            && word.keyword == Keyword::TOP
        {
            word.keyword = Keyword::NoKeyword;
        }
    }
    Ok(tokens)
}

pub fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&GenericDialect).with_recursion_limit(RECURSION_MAX).with_tokens_with_locations(tokens)
}

pub fn described(error: ParserError) -> String {
    error.to_string().replace("sql parser error", "syntax error")
}

pub fn query(sql: &str) -> Result<Box<ast::Query>, String> {
    match <[_; 1]>::try_from(parser(tokens(sql)?).parse_statements().map_err(described)?) {
        Ok([Statement::Query(query)]) => Ok(query),
        _ => Err("the SQL must be one SELECT".to_owned()),
    }
}

pub fn expression(tokens: Vec<TokenWithSpan>) -> Result<Expr, String> {
    let mut parser = parser(tokens);
    parser.parse_expr().and_then(|expr| parser.expect_token(&Token::EOF).map(|_| expr)).map_err(described)
}

/// The tokens of `text`, each with its bytes.
pub fn placed<'a>(text: &'a str, tokens: &'a [TokenWithSpan]) -> impl Iterator<Item = (&'a Token, Range<usize>)> {
    let (mut chars, mut place, mut offset) = (text.chars(), (1, 1), 0);
    tokens.iter().map(move |token| {
        let start = offset;
        while place < (token.span.end.line, token.span.end.column)
            && let Some(c) = chars.next()
        {
            place = if c == '\n' { (place.0 + 1, 1) } else { (place.0, place.1 + 1) };
            offset += c.len_utf8();
        }
        (&token.token, start..offset)
    })
}

/// Splits off the statements that a semicolon ends, and returns them with the rest. An open quote ends nothing.
pub fn split(text: &str) -> (Vec<String>, String) {
    let (mut statements, mut start, mut tokens) = (Vec::new(), 0, Vec::new());
    if text.contains(';') {
        drop(Tokenizer::new(&GenericDialect, text).tokenize_with_location_into_buf(&mut tokens));
    }
    for (_, Range { start: end, .. }) in placed(text, &tokens).filter(|(token, _)| **token == Token::SemiColon) {
        statements.push(text[start..end].to_owned());
        start = text.len().min(end + 1);
    }
    statements.retain(|statement| !is_blank(statement));
    (statements, text[start..].to_owned())
}

/// Whether there are only spaces and comments.
pub fn is_blank(text: &str) -> bool {
    !text.trim_start().starts_with(char::is_alphabetic)
        && Tokenizer::new(&GenericDialect, text)
            .tokenize()
            .is_ok_and(|tokens| tokens.iter().all(|token| matches!(token, Token::Whitespace(_))))
}

/// All statements, the last of which needs no semicolon.
pub fn statements(text: &str) -> Vec<String> {
    let (mut statements, rest) = split(text.trim_start_matches('\u{feff}'));
    statements.extend(Some(rest).filter(|rest| !is_blank(rest)));
    statements
}

/// A name in double quotes.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A name of the model file as SQL finds it, whatever its case.
pub fn sql_name(name: &str) -> String {
    identifier(&name.to_ascii_lowercase())
}

/// Text in single quotes.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn folded(name: &Ident) -> String {
    name.value.to_ascii_lowercase()
}

/// The names that some SQL uses, folded.
#[derive(Debug, Default)]
pub struct Names {
    /// Without those that a WITH defines. A schema other than `public` stays in front.
    pub tables: BTreeSet<String>,
    pub functions: BTreeSet<String>,
    pub columns: BTreeSet<String>,
    pub has_query: bool,
    scopes: Vec<Scope>,
}

/// The names that an open query's WITH has defined so far, and where each of its names is defined.
type Scope = (Vec<String>, Vec<(*const ast::Query, String)>);

impl Names {
    pub fn of(tree: &impl Visit) -> Self {
        let mut names = Self::default();
        _ = tree.visit(&mut names);
        names
    }
}

impl Visitor for Names {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        self.has_query = true;
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        let later: Vec<_> = tables.map(|table| (&raw const *table.query, folded(&table.alias.name))).collect();
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        self.scopes.push((later.iter().filter(|_| is_recursive).map(|(_, name)| name.clone()).collect(), later));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        self.scopes.pop();
        if let Some((defined, later)) = self.scopes.last_mut() {
            defined.extend(later.iter().find(|(own, _)| std::ptr::eq(*own, query)).map(|(_, name)| name.clone()));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &ast::TableFactor) -> ControlFlow<()> {
        if let ast::TableFactor::Table { name, args: None, .. } = table {
            let name = match &parts(name)[..] {
                [only] if self.scopes.iter().any(|(defined, _)| defined.contains(only)) => None,
                [.., schema, name] if schema == "public" => Some(name.clone()),
                other => Some(other.join(".")),
            };
            self.tables.extend(name);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::Function(function) => self.functions.extend(parts(&function.name).pop()),
            Expr::Identifier(name) => self.columns.extend([folded(name)]),
            Expr::CompoundIdentifier(names) => self.columns.extend(names.last().map(folded)),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

pub fn parts(name: &ObjectName) -> Vec<String> {
    name.0.iter().filter_map(|part| part.as_ident()).map(folded).collect()
}

/// Whether `new` is `old` with more columns in its outermost SELECT, and so gives the same rows.
pub fn only_adds_columns(old: &str, new: &str) -> bool {
    let divided = |sql: &str| {
        let mut query = query(sql).ok().filter(|query| query.order_by.is_none())?;
        let ast::SetExpr::Select(select) = query.body.as_mut() else { return None };
        let is_ungrouped = matches!(&select.group_by, ast::GroupByExpr::Expressions(keys, _) if keys.is_empty());
        let columns = (select.distinct.is_none() && is_ungrouped).then(|| std::mem::take(&mut select.projection))?;
        Some((columns, query))
    };
    divided(old)
        .zip(divided(new))
        .is_some_and(|((before, old), (after, new))| old == new && before.iter().all(|column| after.contains(column)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn semicolons_in_text_and_comments_end_nothing() {
        let (statements, rest) = split("SELECT 'é;' -- no;\n;; SELECT 2; SELECT 'open;");
        assert_eq!(statements, ["SELECT 'é;' -- no;\n", " SELECT 2"]);
        assert_eq!(rest, " SELECT 'open;");
    }

    #[test]
    fn a_with_hides_a_table_only_after_its_own_definition() {
        let sql =
            "WITH Sales AS (SELECT * FROM sales), b AS (SELECT * FROM sales, c) SELECT * FROM b, public.d, range(3)";
        assert_eq!(Vec::from_iter(Names::of(&query(sql).unwrap()).tables), ["c", "d", "sales"]);
        let sql = "WITH RECURSIVE t AS (SELECT 1 UNION ALL SELECT * FROM t) SELECT * FROM t";
        assert!(Names::of(&query(sql).unwrap()).tables.is_empty());
    }

    #[test]
    fn an_added_column_is_told_from_other_edits() {
        let old = "SELECT a, b FROM t WHERE d >= :RangeStart AND d < :RangeEnd";
        assert!(only_adds_columns(old, &old.replace("a, b", "a,\n c + 1 AS c, b")));
        assert!(!only_adds_columns(old, &old.replace("a, b", "a, c AS b")));
        assert!(!only_adds_columns(old, &format!("{old} AND a > 0")));
    }
}
