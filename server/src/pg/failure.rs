//! Errors with PostgreSQL's codes, which clients act on.

use pgwire::messages::response::ErrorResponse;
use tidemill::{Error, ErrorKind};

#[derive(Debug)]
pub struct Failure {
    pub code: &'static str,
    pub message: String,
}

pub type Outcome<T = ()> = Result<T, Failure>;

pub const PROTOCOL: &str = "08P01";
pub const UNSUPPORTED: &str = "0A000";
pub const BAD_VALUE: &str = "22023";
pub const SYNTAX: &str = "42601";
pub const CANCELLED: &str = "57014";
pub const LIMIT: &str = "54000";
/// The client has gone, and is told nothing.
pub const LOST: &str = "08006";

/// The planner's errors have no codes, only words.
const BY_WORDS: [(&str, &str); 14] = [
    ("syntax error", SYNTAX),
    ("read-only", "25006"),
    ("there is no table", "42P01"),
    ("no such table", "42P01"),
    ("No field named", "42703"),
    ("no such column", "42703"),
    ("Invalid function", "42883"),
    ("no such function", "42883"),
    ("division by zero", "22012"),
    ("overflow", "22003"),
    ("Cast error", "22P02"),
    ("more memory", "53200"),
    ("the SQL is", LIMIT),
    ("not supported", UNSUPPORTED),
];

impl Failure {
    pub fn new(code: &'static str, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn response(&self, severity: &str) -> ErrorResponse {
        let message: String = self.message.chars().filter(|c| *c != '\0').take(4000).collect();
        ErrorResponse::new(vec![
            (b'S', severity.into()),
            (b'V', severity.into()),
            (b'C', self.code.into()),
            (b'M', message),
        ])
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let code = match error.kind() {
            ErrorKind::Query | ErrorKind::Model => {
                BY_WORDS.iter().find(|(words, _)| message.contains(words)).map_or("42000", |(_, code)| code)
            }
            ErrorKind::Unauthenticated => "28P01",
            ErrorKind::Denied => "42501",
            ErrorKind::NotFound => "3D000",
            ErrorKind::Conflict => "55000",
            ErrorKind::Discarded => "40001",
            ErrorKind::Busy => "53300",
            ErrorKind::Cancelled => CANCELLED,
            ErrorKind::Damaged => "XX001",
            ErrorKind::Bug => "XX000",
            _ => "58000",
        };
        Self { code, message }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(LOST, error)
    }
}

impl From<pgwire::error::PgWireError> for Failure {
    fn from(error: pgwire::error::PgWireError) -> Self {
        Self::new(PROTOCOL, error)
    }
}

impl From<arrow::error::ArrowError> for Failure {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::new("22000", error)
    }
}
