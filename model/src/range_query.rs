//! `:RangeStart` and `:RangeEnd` in a user's SQL.
//!
//! `SELECT * FROM s WHERE s.day >= :RangeStart AND s.day < :RangeEnd` becomes a template with one hole,
//! which any predicate on `s.day` can fill: a range, several, or `IS NULL`.

use std::ops::Range;

use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer};

#[derive(Debug, Clone)]
pub struct RangeQuery {
    text: String,
    /// Each pair's place in `text`, and its column as written.
    holes: Vec<(Range<usize>, String)>,
}

#[derive(PartialEq)]
enum Piece {
    Start,
    End,
    Other(Token),
}

type Pieces = Vec<(Piece, Range<usize>)>;

/// The tokens that matter, with their byte ranges. A closing semicolon is left out.
fn pieces(text: &str) -> Result<Pieces, String> {
    let tokens =
        Tokenizer::new(&PostgreSqlDialect {}, text).tokenize_with_location().map_err(|error| error.to_string())?;
    let mut pieces = Pieces::new();
    for (token, Range { start, end }) in crate::syntax::placed(text, &tokens) {
        let after_colon = matches!(pieces.last(), Some((Piece::Other(Token::Colon), colon)) if colon.end == start);
        let bound = [("RangeStart", Piece::Start), ("RangeEnd", Piece::End)]
            .into_iter()
            .find(|(name, _)| after_colon && text[start..end].eq_ignore_ascii_case(name));
        match (bound, token) {
            (Some((_, piece)), _) => {
                pieces.pop();
                pieces.push((piece, start - 1..end));
            }
            (None, Token::Whitespace(_)) => {}
            (None, other) => pieces.push((Piece::Other(other.clone()), start..end)),
        }
    }
    while pieces.pop_if(|(piece, _)| *piece == Piece::Other(Token::SemiColon)).is_some() {}
    if pieces.iter().any(|(piece, _)| *piece == Piece::Other(Token::SemiColon)) {
        return Err("the SQL must be one statement".to_owned());
    }
    Ok(pieces)
}

fn is_keyword(piece: &Piece, keywords: &[Keyword]) -> bool {
    matches!(piece, Piece::Other(Token::Word(word)) if keywords.contains(&word.keyword))
}

/// Matches `a.b.column OP :Bound` that ends at `at`; returns the index of its first piece.
fn comparison(pieces: &Pieces, at: usize, column: &str) -> Option<usize> {
    let operator = match pieces.get(at)?.0 {
        Piece::Start => Token::GtEq,
        Piece::End => Token::Lt,
        Piece::Other(_) => return None,
    };
    let mut first = at.checked_sub(2)?;
    let named = matches!(&pieces[first].0, Piece::Other(Token::Word(word)) if word.value.eq_ignore_ascii_case(column));
    while first >= 2 && pieces[first - 1].0 == Piece::Other(Token::Period) {
        first -= 2;
    }
    (named && pieces[at - 1].0 == Piece::Other(operator)).then_some(first)
}

/// Matches both comparisons, the first of which ends at `at`; returns the pair's first and last piece.
fn pair(pieces: &Pieces, at: usize, column: &str) -> Option<(usize, usize)> {
    let first = comparison(pieces, at, column)?;
    let last = at + 2 + (at - first);
    let joined = comparison(pieces, last, column)? == at + 2
        && is_keyword(&pieces[at + 1].0, &[Keyword::AND])
        && pieces[at].0 != pieces[last].0;
    let before = &pieces[first.checked_sub(1)?].0;
    let opens = *before == Piece::Other(Token::LParen)
        || is_keyword(before, &[Keyword::WHERE, Keyword::AND, Keyword::ON, Keyword::HAVING]);
    let closes = pieces.get(last + 1).is_none_or(|(after, _)| {
        matches!(after, Piece::Other(Token::RParen | Token::Word(_))) && !is_keyword(after, &[Keyword::AT, Keyword::IS])
    });
    (joined && opens && closes).then_some((first, last))
}

impl RangeQuery {
    /// Finds the pairs on `column`. Without a column, the query may not use the bounds at all.
    pub fn parse(text: &str, column: Option<&str>) -> Result<Self, String> {
        let pieces = pieces(text)?;
        let refusal = || match column {
            Some(column) => format!(
                "`query` must hold exactly `{column} >= :RangeStart AND {column} < :RangeEnd`, and use the bounds \
                 nowhere else: any other comparison loses or doubles the rows on a boundary"
            ),
            None => "`query` uses :RangeStart or :RangeEnd, which need an [incremental] section".to_owned(),
        };
        let (mut holes, mut at) = (Vec::new(), 0);
        while let Some((piece, _)) = pieces.get(at) {
            if !matches!(piece, Piece::Other(_)) {
                let (first, last) = column.and_then(|column| pair(&pieces, at, column)).ok_or_else(refusal)?;
                let start = pieces[first].1.start;
                holes.push((start..pieces[last].1.end, text[start..pieces[at - 2].1.end].to_owned()));
                at = last;
            }
            at += 1;
        }
        if column.is_some() && holes.is_empty() {
            return Err(refusal());
        }
        Ok(Self { text: text[..pieces.last().map_or(0, |(_, last)| last.end)].to_owned(), holes })
    }

    /// The query with `predicate(column as written)` in each pair's place.
    pub fn fill(&self, predicate: impl Fn(&str) -> String) -> String {
        let mut filled = self.text.clone();
        for (place, column) in self.holes.iter().rev() {
            filled.replace_range(place.clone(), &format!("({})", predicate(column)));
        }
        filled
    }

    /// `text` with a literal in the place of each bound, however the bounds are used.
    pub fn bind(text: &str, start: &str, end: &str) -> Result<String, String> {
        let pieces = pieces(text)?;
        let mut bound = text[..pieces.last().map_or(0, |(_, last)| last.end)].to_owned();
        for (piece, place) in pieces.into_iter().rev() {
            match piece {
                Piece::Start => bound.replace_range(place, start),
                Piece::End => bound.replace_range(place, end),
                Piece::Other(_) => {}
            }
        }
        Ok(bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pair_is_replaced_and_text_is_left_alone() {
        let sql = "SELECT ':RangeStart é' FROM t WHERE x::int = 1 AND t.\"Day\">=:rangestart\n AND t.\"Day\" < :RangeEnd; -- :RangeEnd";
        let filled = RangeQuery::parse(sql, Some("Day")).unwrap().fill(|column| format!("{column} IS NULL"));
        assert_eq!(filled, "SELECT ':RangeStart é' FROM t WHERE x::int = 1 AND (t.\"Day\" IS NULL)");
    }

    #[test]
    fn other_comparisons_are_refused() {
        for condition in [
            "true",
            "d >= :RangeStart",
            "d >= :RangeStart AND d <= :RangeEnd",
            "d > :RangeStart AND d < :RangeEnd",
            "d BETWEEN :RangeStart AND :RangeEnd",
            "d >= :RangeStart OR d < :RangeEnd",
            "d >= :RangeStart AND d < :RangeEnd + 1",
            "NOT d >= :RangeStart AND d < :RangeEnd",
            "e >= :RangeStart AND e < :RangeEnd",
        ] {
            assert!(
                RangeQuery::parse(&format!("SELECT * FROM t WHERE {condition}"), Some("d")).is_err(),
                "{condition}"
            );
        }
    }
}
