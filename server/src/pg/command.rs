//! What a statement asks of the connection. Queries are passed on, and everything else is answered here.

use sqlparser::tokenizer::Token;
use tidemill_model::syntax::{self, quoted};

use super::catalog;
use super::failure::{Failure, Outcome, SYNTAX, UNSUPPORTED};
use super::settings::Values;

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    Empty,
    /// Of the model.
    Query(String),
    /// Of `pg_catalog` or `information_schema`.
    Catalog(String),
    /// With any isolation level.
    Begin(Option<String>),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    Set {
        name: String,
        value: String,
        is_local: bool,
    },
    /// Without a name, all settings.
    Reset(Option<String>, &'static str),
    Show(String),
    DiscardAll,
    Deallocate(Option<String>),
    Declare {
        name: String,
        query: Box<Command>,
        is_binary: bool,
        is_held: bool,
    },
    /// With `None`, all rows.
    Fetch(String, Option<usize>),
    Close(Option<String>),
    /// Does nothing, and has this tag.
    Ignored(&'static str),
}

/// The words, numbers and quoted texts of a statement. Words that were not quoted are folded.
fn words<'a>(tokens: impl Iterator<Item = &'a Token>) -> Vec<String> {
    let (mut words, mut joins) = (Vec::<String>::new(), false);
    for token in tokens {
        let word = match token {
            Token::Word(word) if word.quote_style.is_none() => word.value.to_ascii_lowercase(),
            Token::Word(word) => word.value.clone(),
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) | Token::Number(text, _) => {
                text.clone()
            }
            Token::Eq => "to".to_owned(),
            Token::Period | Token::Minus => token.to_string(),
            _ => continue,
        };
        match words.last_mut().filter(|_| joins || *token == Token::Period) {
            Some(last) => last.push_str(&word),
            None => words.push(word),
        }
        joins = matches!(token, Token::Period | Token::Minus);
    }
    words
}

fn isolation(words: &[&str]) -> Option<String> {
    let level = &words[words.iter().position(|word| *word == "level")? + 1..];
    Some(level[..level.len().min(if level.first() == Some(&"serializable") { 1 } else { 2 })].join(" "))
}

fn set(words: &[&str], is_local: bool) -> Option<Command> {
    let to = |name: &str, value: String| Command::Set { name: name.to_owned(), value, is_local };
    Some(match words {
        ["session", "characteristics", ..] => {
            isolation(words).map_or(Command::Ignored("SET"), |level| to("default_transaction_isolation", level))
        }
        ["transaction", ..] => isolation(words).map_or(Command::Ignored("SET"), |value| Command::Set {
            name: "transaction_isolation".to_owned(),
            value,
            is_local: true,
        }),
        ["session", "authorization", "default"] => Command::Ignored("SET"),
        ["session", "authorization", user] => to("session_authorization", (*user).to_owned()),
        ["session", rest @ ..] => return set(rest, false),
        ["local", rest @ ..] => return set(rest, true),
        ["time", "zone", "default" | "local"] => Command::Reset(Some("timezone".to_owned()), "SET"),
        ["time", "zone", zone] => to("timezone", (*zone).to_owned()),
        ["names", encoding] => to("client_encoding", (*encoding).to_owned()),
        ["role", role] => to("role", (*role).to_owned()),
        [name, "to", "default"] => Command::Reset(Some((*name).to_owned()), "SET"),
        [name, "to", values @ ..] => to(name, values.join(", ")),
        _ => return None,
    })
}

fn setting(words: &[&str]) -> String {
    match words {
        ["time", "zone"] => "timezone".to_owned(),
        ["transaction", "isolation", "level"] => "transaction_isolation".to_owned(),
        _ => words.join("_"),
    }
}

fn fetch(words: &[&str]) -> Outcome<Command> {
    let mut words: Vec<&str> = words.to_vec();
    let name = words.pop().unwrap_or_default().to_owned();
    words.retain(|word| !["forward", "next", "from", "in"].contains(word));
    match words[..] {
        [] => Ok(Some(1)),
        ["all"] => Ok(None),
        [count] => count.parse().map(Some).map_err(drop),
        _ => Err(()),
    }
    .map(|count| Command::Fetch(name, count))
    .map_err(|()| Failure::new(UNSUPPORTED, "a cursor only moves forward"))
}

/// Who asks, for `current_user` and the like.
pub struct Names<'a> {
    pub user: &'a str,
    pub database: &'a str,
    pub process_id: i32,
    pub settings: &'a Values,
}

/// Writes in the values that only the connection knows, and drops `pg_catalog.` from types and functions.
fn for_the_model(sql: &str, tokens: &[(&Token, std::ops::Range<usize>)], names: &Names<'_>) -> String {
    let (mut text, mut copied) = (String::new(), 0);
    for (at, (token, place)) in tokens.iter().enumerate() {
        let Token::Word(word) = token else { continue };
        let next = |ahead: usize, wanted: Token| {
            tokens.get(at + ahead).filter(|(token, _)| **token == wanted).map(|(_, place)| place.end)
        };
        let call = next(1, Token::LParen).and(next(2, Token::RParen));
        let follows =
            |back: usize, text: &str| at >= back && tokens[at - back].0.to_string().eq_ignore_ascii_case(text);
        let is_name = || follows(1, "as") || follows(1, ".") && !follows(2, "pg_catalog");
        let (value, end) = match word.value.to_ascii_lowercase().as_str() {
            _ if word.quote_style.is_some() => continue,
            "pg_catalog" => (String::new(), next(1, Token::Period)),
            "current_user" | "session_user" => (quoted(names.user), Some(place.end)),
            "current_database" => (quoted(names.database), call),
            "version" => (catalog::VERSION.to_owned(), call),
            "pg_backend_pid" => (names.process_id.to_string(), call),
            "current_setting" => {
                let Some((Token::SingleQuotedString(name), _)) = tokens.get(at + 2) else { continue };
                let Ok(value) = names.settings.get(&name.to_ascii_lowercase()) else { continue };
                (quoted(value), next(1, Token::LParen).and(next(3, Token::RParen)))
            }
            "current_schema" => (quoted("public"), call.or(Some(place.end))),
            _ => continue,
        };
        if let Some(end) = end.filter(|_| !is_name()) {
            text.extend([&sql[copied..place.start], &value]);
            copied = end;
        }
    }
    text + &sql[copied..]
}

impl Command {
    /// The tag of a statement that gave `rows`.
    pub fn tag(&self, rows: usize) -> String {
        if matches!(self, Self::Show(_)) { "SHOW".to_owned() } else { format!("SELECT {rows}") }
    }

    pub fn of(sql: &str, names: &Names<'_>) -> Outcome<Self> {
        let tokens = syntax::tokens(sql).map_err(tidemill::Error::model)?;
        let tokens: Vec<_> = syntax::placed(sql, &tokens)
            .filter(|(token, _)| !matches!(token, Token::Whitespace(_) | Token::SemiColon))
            .collect();
        let words = words(tokens.iter().map(|(token, _)| *token).take(64));
        let (words, named) = (Vec::from_iter(words.iter().map(String::as_str)), |name: &str| {
            Some(name.to_owned()).filter(|name| name != "all")
        });
        Ok(match &words[..] {
            _ if tokens.is_empty() => Self::Empty,
            ["begin" | "start", rest @ ..] => Self::Begin(isolation(rest)),
            ["commit" | "end", ..] => Self::Commit,
            ["rollback", rest @ .., name] if rest.contains(&"to") => Self::RollbackTo((*name).to_owned()),
            ["rollback" | "abort", ..] => Self::Rollback,
            ["savepoint", name] => Self::Savepoint((*name).to_owned()),
            ["release", .., name] => Self::Release((*name).to_owned()),
            ["set", rest @ ..] => {
                set(rest, false).ok_or_else(|| Failure::new(SYNTAX, "syntax error: write SET name TO value"))?
            }
            ["reset", rest @ ..] => Self::Reset(named(&setting(rest)), "RESET"),
            ["show", "all"] => {
                Self::Catalog("SELECT name, setting, short_desc AS description FROM pg_settings".to_owned())
            }
            ["show", first, ..] if !["tables", "columns", "functions", "full", "extended"].contains(first) => {
                Self::Show(setting(&words[1..]))
            }
            ["discard", "all"] => Self::DiscardAll,
            ["discard", _] => Self::Ignored("DISCARD"),
            ["unlisten", ..] => Self::Ignored("UNLISTEN"),
            [word @ ("copy" | "listen" | "notify" | "move"), ..] => {
                return Err(Failure::new(UNSUPPORTED, format!("{} is not supported", word.to_uppercase())));
            }
            ["deallocate", .., name] => Self::Deallocate(named(name)),
            ["close", name] => Self::Close(named(name)),
            ["fetch", rest @ ..] => fetch(rest)?,
            ["declare", name, rest @ ..] => {
                let is_for = |(token, _): &&(&Token, _)| matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("for"));
                let query = tokens
                    .iter()
                    .find(is_for)
                    .map(|(_, place)| &sql[place.end..])
                    .filter(|_| !rest.contains(&"declare"));
                let query = Box::new(Self::of(
                    query.ok_or_else(|| Failure::new(SYNTAX, "syntax error: write DECLARE name CURSOR FOR query"))?,
                    names,
                )?);
                let options = &rest[..rest.iter().position(|word| *word == "for").unwrap_or(0)];
                Self::Declare {
                    name: (*name).to_owned(),
                    query,
                    is_binary: options.contains(&"binary"),
                    is_held: options.contains(&"with"),
                }
            }
            _ if catalog::is_asked_by(tokens.iter().map(|(token, _)| *token)) => Self::Catalog(sql.to_owned()),
            _ => Self::Query(for_the_model(sql, &tokens, names)),
        })
    }
}
