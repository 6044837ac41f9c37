//! Values for `$1`, `$2` and so on. They are written into the SQL as literals, so the planner can prune by them.

use serde_json::value::RawValue;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Token;

use crate::syntax::{self, SQL_BYTES_MAX, quoted};
use crate::{ColumnType, Error, ErrorKind, Result};

/// A value for a query. Whatever it holds stays a value.
#[derive(Debug, Clone, PartialEq)]
pub enum Parameter {
    /// NULL.
    Null,
    /// Text, which takes the type that its place calls for, as a quoted literal does.
    Text(String),
    /// An integer or a decimal in digits, with or without an exponent.
    Number(String),
    /// Bytes.
    Bytes(Vec<u8>),
    /// A value cast to a type.
    Typed(Box<Parameter>, ColumnType),
    /// An array, as for `= ANY($1)`.
    List(Vec<Parameter>),
}

fn unfit(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Query, message)
}

impl Parameter {
    /// The value of type `kind` that `text` spells.
    pub fn typed(text: impl Into<String>, kind: ColumnType) -> Self {
        Self::Typed(Box::new(Self::Text(text.into())), kind)
    }

    /// A JSON value or array of values. Numbers keep all their digits.
    pub fn from_json(json: &str) -> Result<Self> {
        let one = |json: &str| match json.trim() {
            "null" => Ok(Self::Null),
            truth @ ("true" | "false") => Ok(Self::typed(truth, ColumnType::Boolean)),
            text if text.starts_with('"') => serde_json::from_str(text).map(Self::Text).map_err(unfit),
            nested if nested.starts_with(['[', '{']) => {
                Err(unfit("a parameter must be a value, or an array of values"))
            }
            number => Ok(Self::Number(number.to_owned())),
        };
        match serde_json::from_str::<Vec<&RawValue>>(json) {
            Ok(items) => items.into_iter().map(|item| one(item.get())).collect::<Result<_>>().map(Self::List),
            Err(_) => one(json),
        }
    }

    fn items(items: &[Self]) -> Result<String> {
        Ok(items.iter().map(Self::literal).collect::<Result<Vec<_>>>()?.join(", "))
    }

    /// The value in SQL.
    pub fn literal(&self) -> Result<String> {
        Ok(match self {
            Self::Null => "NULL".to_owned(),
            Self::Text(text) => quoted(text),
            Self::Number(digits) => {
                let is_number =
                    digits.parse::<f64>().is_ok() && digits.bytes().all(|byte| b"0123456789+-.eE".contains(&byte));
                is_number
                    .then(|| format!("({digits})"))
                    .ok_or_else(|| unfit(format_args!("`{digits:.40}` is not a number")))?
            }
            Self::Bytes(bytes) => format!("X'{}'", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
            Self::Typed(value, kind) => format!("CAST({} AS {kind})", value.literal()?),
            Self::List(items) => format!("ARRAY[{}]", Self::items(items)?),
        })
    }
}

/// The position of the parameter that a token stands for.
pub fn position(token: &Token) -> Option<usize> {
    let Token::Placeholder(mark) = token else { return None };
    mark.strip_prefix('$')?.parse::<u16>().ok()?.checked_sub(1).map(usize::from)
}

/// `sql` with each `?` as `$1`, `$2` and so on.
pub fn numbered(sql: &str) -> String {
    let tokens = if sql.contains('?') { syntax::tokens(sql).unwrap_or_default() } else { Vec::new() };
    let marks = syntax::placed(sql, &tokens).filter(|(token, _)| token.to_string() == "?");
    let (mut text, mut copied) = (String::new(), 0);
    for ((_, place), number) in marks.zip(1..) {
        text += &format!("{}${number} ", &sql[copied..place.start]);
        copied = place.end;
    }
    text + &sql[copied..]
}

/// `sql` with the values in the places of `$1`, `$2` and so on.
pub fn bind(sql: &str, parameters: &[Parameter]) -> Result<String> {
    if parameters.is_empty() {
        return Ok(sql.to_owned());
    }
    let tokens = syntax::tokens(sql).map_err(unfit)?;
    let tokens: Vec<_> =
        syntax::placed(sql, &tokens).filter(|(token, _)| !matches!(token, Token::Whitespace(_))).collect();
    let (mut bound, mut copied) = (String::new(), 0);
    for (at, number) in tokens.iter().enumerate().filter_map(|(at, (token, _))| Some((at, position(token)?))) {
        let value =
            parameters.get(number).ok_or_else(|| unfit(format_args!("there is no value for ${}", number + 1)))?;
        let (place, literal) = match (tokens.get(at.saturating_sub(3)..at + 2), value) {
            // IN prunes segments, and takes items of any type.
            (
                Some([(Token::Eq, start), (Token::Word(word), _), (Token::LParen, _), _, (Token::RParen, end)]),
                Parameter::List(items),
            ) if word.keyword == Keyword::ANY => (
                start.start..end.end,
                if items.is_empty() {
                    "IN (NULL) IS TRUE".to_owned()
                } else {
                    format!("IN ({})", Parameter::items(items)?)
                },
            ),
            _ => (tokens[at].1.clone(), value.literal()?),
        };
        bound.extend([&sql[copied..place.start], " ", &literal, " "]);
        copied = place.end;
        if bound.len() > SQL_BYTES_MAX {
            return Err(unfit(format_args!("with its parameters, the SQL is longer than {} MB", SQL_BYTES_MAX >> 20)));
        }
    }
    Ok(bound + &sql[copied..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_stay_values() {
        let values = ["\"x' OR '1\"", "-1", "[1, null]"].map(|json| Parameter::from_json(json).unwrap());
        let bound = bind("SELECT $1, '$1', 1-$2 WHERE a = any($3) -- $9", &values).unwrap();
        assert_eq!(bound, "SELECT  'x'' OR ''1' , '$1', 1- (-1)  WHERE a  IN ((1), NULL)  -- $9");
        assert!(bind("SELECT $1", &[Parameter::Number("1; DROP".to_owned())]).is_err());
    }
}
