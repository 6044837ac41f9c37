use std::fmt::Display;

/// What the caller should do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Fix the model file or the options.
    Model,
    /// Fix the SQL.
    Query,
    /// Fix the source or its data.
    Source,
    /// A value has more digits than the type that was learned for its column: refresh to widen it.
    Outgrown,
    /// The source is out of reach for now: try again later.
    Unavailable,
    /// The source's file or folder is not there.
    Offline,
    /// The source stopped answering within its `timeout`.
    Stalled,
    /// Archived rows would be lost: decide whether to discard them.
    WouldLoseArchive,
    /// Another writer committed first: run again.
    Conflict,
    /// The definition was replaced or checked out while the refresh ran, so nothing was published.
    Discarded,
    /// A check returned rows: fix the data or the check.
    CheckFailed,
    /// The password or token is wrong or has expired: log in again.
    Unauthenticated,
    /// The user may not do this, or this server does not: ask an administrator.
    Denied,
    /// There is no such model, run or user.
    NotFound,
    /// A limit on what may run at once was reached: try again later.
    Busy,
    /// A stored file is damaged: repair or roll back.
    Damaged,
    /// The operating system refused a read or write.
    Io,
    /// The caller cancelled the work.
    Cancelled,
    /// A fault in tidemill.
    Bug,
}

/// Any failure, with a message that names the thing and the place.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    is_echo: bool,
}

/// The result of anything in tidemill that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), is_echo: kind == ErrorKind::Cancelled }
    }

    #[doc(hidden)]
    pub fn model(message: impl Display) -> Self {
        Self::new(ErrorKind::Model, message)
    }

    #[doc(hidden)]
    pub fn denied(message: impl Display) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    #[doc(hidden)]
    pub fn at_source(message: impl Display) -> Self {
        Self::new(ErrorKind::Source, message)
    }

    #[doc(hidden)]
    pub fn bug(message: impl Display) -> Self {
        Self::new(ErrorKind::Bug, format!("internal error: {message}"))
    }

    #[doc(hidden)]
    pub fn panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::bug(message.unwrap_or("a panic"))
    }

    #[doc(hidden)]
    pub fn io(place: impl Display, cause: impl Display) -> Self {
        Self::new(ErrorKind::Io, format!("{place}: {cause}"))
    }

    /// What the caller should do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// A copy for other work that fails because of this.
    #[doc(hidden)]
    pub fn echo(&self) -> Self {
        Self { is_echo: true, ..self.clone() }
    }

    /// Whether the cause lies in other work, whose own error says more.
    #[doc(hidden)]
    pub fn is_echo(&self) -> bool {
        self.is_echo
    }

    /// Puts the place in front of the message.
    pub fn within(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

/// The tail of a "not found" message: the nearest name, or else the first few.
pub fn suggestion<'a>(wanted: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED_MAX: usize = 24;
    let known: Vec<&str> = known.into_iter().collect();
    let wanted: String = wanted.to_lowercase().chars().take(200).collect();
    let nearest = known.iter().map(|name| (strsim::damerau_levenshtein(&wanted, &name.to_lowercase()), name)).min();
    match nearest {
        Some((distance, name)) if distance <= (wanted.len() / 3).max(1) => format!("did you mean `{name}`?"),
        Some(_) => {
            let more = if known.len() > LISTED_MAX { ", …" } else { "" };
            format!("choose from {}{more}", known[..known.len().min(LISTED_MAX)].join(", "))
        }
        None => "there are none".to_owned(),
    }
}
