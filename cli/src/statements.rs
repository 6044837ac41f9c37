//! Where one SQL statement ends and the next begins.

use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

/// Splits off the statements that a semicolon ends, and returns them with the rest. An open quote ends nothing.
pub fn split(text: &str) -> (Vec<String>, String) {
    let (mut statements, mut start, mut tokens) = (Vec::new(), 0, Vec::new());
    drop(Tokenizer::new(&GenericDialect, text).tokenize_with_location_into_buf(&mut tokens));
    let line_starts: Vec<usize> = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
    for token in tokens.iter().filter(|token| token.token == Token::SemiColon) {
        let line = line_starts[token.span.start.line as usize - 1];
        let end = text[line..]
            .char_indices()
            .nth(token.span.start.column as usize - 1)
            .map_or(text.len(), |(at, _)| line + at);
        statements.push(text[start..end].to_owned());
        start = text.len().min(end + 1);
    }
    statements.retain(|statement| !is_blank(statement));
    (statements, text[start..].to_owned())
}

/// Whether there are only spaces and comments.
pub fn is_blank(text: &str) -> bool {
    Tokenizer::new(&GenericDialect, text)
        .tokenize()
        .is_ok_and(|tokens| tokens.iter().all(|token| matches!(token, Token::Whitespace(_))))
}

/// All statements, the last of which needs no semicolon.
pub fn all(text: &str) -> Vec<String> {
    let (mut statements, rest) = split(text.trim_start_matches('\u{feff}'));
    statements.extend(Some(rest).filter(|rest| !is_blank(rest)));
    statements
}

#[cfg(test)]
mod tests {
    #[test]
    fn semicolons_in_text_and_comments_end_nothing() {
        let (statements, rest) = super::split("SELECT 'é;' -- no;\n;; SELECT 2; SELECT 'open;");
        assert_eq!(statements, ["SELECT 'é;' -- no;\n", " SELECT 2"]);
        assert_eq!(rest, " SELECT 'open;");
    }
}
