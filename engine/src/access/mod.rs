//! Who may do what on a store's server: users, tokens, grants and secrets.

mod grants;
mod password;
mod secrets;
mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_model::{Error, ErrorKind, Result, suggestion};
use tidemill_refresh::Clock;

pub use self::grants::Grants;
pub use self::password::{Verifier, random_text};
pub use self::secrets::Secrets;
pub use self::tokens::{Identity, Token};

const ACCOUNTS: &str = "accounts";
/// The user that a schedule without `run_as` runs as.
pub const UNATTENDED: &str = "unattended";
/// In place of a model's name, for a right on every model.
pub const EVERY_MODEL: &str = "*";

/// What a user may do with a model. Each right holds those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Right {
    /// Query it, and see its history.
    Reader,
    /// Publish, schedule, refresh, pause and cancel.
    Contributor,
    /// Delete and restore it, and see everyone's usage of it.
    Administrator,
}

impl Right {
    /// Its name in lower case.
    pub fn word(self) -> &'static str {
        ["reader", "contributor", "administrator"][self as usize]
    }
}

/// A login.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct User {
    /// An administrator of the server and of every model, whose own models need no grants.
    pub is_admin: bool,
    /// Where the user is told of trouble, as an owner.
    pub email: Option<String>,
    /// By model, or [`EVERY_MODEL`].
    pub rights: BTreeMap<String, Right>,
    /// The most queries at once. By default, 256.
    pub max_queries: Option<usize>,
    /// The most memory for their queries together. By default, all that the server has for queries.
    pub max_memory_bytes: Option<usize>,
    verifier: Option<Verifier>,
    /// Tells this user from a removed one of the same name.
    id: String,
}

impl User {
    /// The user's right on `model`, if any.
    pub fn right(&self, model: &str) -> Option<Right> {
        let granted = self.rights.get(model).max(self.rights.get(EVERY_MODEL)).copied();
        if self.is_admin { Some(Right::Administrator) } else { granted }
    }

    /// Keeps what a login is checked against, and never the password itself.
    pub fn set_password(&mut self, password: &str) -> Result<()> {
        self.verifier = Some(Verifier::new(password)?);
        Ok(())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub users: BTreeMap<String, User>,
    /// By the hash of the token.
    tokens: BTreeMap<String, Token>,
    /// The nonces of short-lived tokens that were ended early, until they would have expired.
    given_up: BTreeMap<String, DateTime<Utc>>,
    pub grants: BTreeMap<String, Grants>,
    pub schedules_enabled: bool,
    /// Signs short-lived tokens.
    key: String,
}

impl Default for Ledger {
    fn default() -> Self {
        let unattended = User { rights: [(EVERY_MODEL.to_owned(), Right::Contributor)].into(), ..User::default() };
        let (tokens, given_up, grants) = Default::default();
        Self {
            users: [(UNATTENDED.to_owned(), unattended)].into(),
            tokens,
            given_up,
            grants,
            schedules_enabled: true,
            key: String::new(),
        }
    }
}

impl Ledger {
    fn user(&mut self, name: &str) -> Result<&mut User> {
        let hint = suggestion(name, self.users.keys().map(String::as_str));
        self.users
            .get_mut(name)
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no user `{name}`: {hint}")))
    }
}

/// A store's users, tokens and grants. A change reaches running servers at their next request.
#[derive(Clone)]
pub struct Accounts {
    files: tidemill_storage::Store,
    clock: Clock,
    known: Arc<Mutex<Option<Marked>>>,
}

/// A ledger, and the mark of the file that it was read from.
type Marked = ([u8; 32], Arc<Ledger>);

impl Accounts {
    pub(crate) fn new(files: tidemill_storage::Store, clock: Clock) -> Self {
        Self { files, clock, known: Arc::default() }
    }

    pub(crate) fn ledger(&self) -> Result<Arc<Ledger>> {
        let mark = self.files.document_mark(ACCOUNTS);
        if let Some((_, ledger)) = self.known.lock().as_ref().filter(|(known, _)| Some(*known) == mark) {
            return Ok(Arc::clone(ledger));
        }
        let ledger = Arc::new(self.files.document::<Ledger>(ACCOUNTS)?);
        *self.known.lock() = mark.map(|mark| (mark, Arc::clone(&ledger)));
        Ok(ledger)
    }

    fn update<R>(&self, change: impl FnOnce(&mut Ledger) -> Result<R>) -> Result<R> {
        self.files.update(ACCOUNTS, |ledger: &mut Ledger| {
            if ledger.key.is_empty() {
                ledger.key = random_text()?;
            }
            change(ledger)
        })
    }

    fn now(&self) -> DateTime<Utc> {
        (self.clock)()
    }

    /// Every user, by name.
    pub fn users(&self) -> Result<BTreeMap<String, User>> {
        Ok(self.ledger()?.users.clone())
    }

    /// Adds a user, who has no password and no right until `describe` gives some.
    pub fn add_user(&self, name: &str, describe: impl FnOnce(&mut User) -> Result<()>) -> Result<()> {
        if !(1..=63).contains(&name.len()) || name.contains(|c: char| c.is_control() || c == ':') {
            return Err(Error::model("a user's name must be 1 to 63 bytes long, without `:` or control characters"));
        }
        let mut user = User { id: random_text()?, ..User::default() };
        describe(&mut user)?;
        self.update(|ledger| match ledger.users.insert(name.to_owned(), user) {
            Some(_) => Err(Error::new(ErrorKind::Conflict, format!("there is a user `{name}` already"))),
            None => Ok(()),
        })
    }

    /// Changes a user's password, address or rights.
    pub fn change_user(&self, name: &str, change: impl FnOnce(&mut User) -> Result<()>) -> Result<()> {
        self.update(|ledger| change(ledger.user(name)?))
    }

    /// Removes a user with their tokens. Their open connections are refused from their next statement on.
    pub fn remove_user(&self, name: &str) -> Result<()> {
        self.update(|ledger| {
            ledger.user(name)?;
            ledger.users.remove(name);
            ledger.tokens.retain(|_, token| token.user != name);
            Ok(())
        })
    }

    /// Makes sure that there is an administrator. With a `password`, that is `admin`'s from now on. Without one,
    /// returns the password that it made up, if it had to.
    pub fn ensure_admin(&self, password: Option<&str>) -> Result<Option<String>> {
        self.update(|ledger| {
            let is_set = |user: &User| {
                user.verifier
                    .as_ref()
                    .is_some_and(|verifier| password.is_none_or(|password| verifier.accepts(password)))
            };
            if ledger
                .users
                .iter()
                .any(|(name, user)| user.is_admin && (password.is_none() || name == "admin") && is_set(user))
            {
                return Ok(None);
            }
            let (made, id) = (random_text()?, random_text()?);
            let admin = ledger.users.entry("admin".to_owned()).or_insert(User { id, ..User::default() });
            admin.is_admin = true;
            admin.set_password(password.unwrap_or(&made))?;
            Ok(password.is_none().then_some(made))
        })
    }

    /// What each model's contributors may reach, by model.
    pub fn grants(&self) -> Result<BTreeMap<String, Grants>> {
        Ok(self.ledger()?.grants.clone())
    }

    /// Changes what the contributors of `model` may reach. It applies to what they publish from now on.
    pub fn change_grants(&self, model: &str, change: impl FnOnce(&mut Grants)) -> Result<()> {
        self.update(|ledger| {
            change(ledger.grants.entry(model.to_owned()).or_default());
            ledger.grants.retain(|_, grants| *grants != Grants::default());
            Ok(())
        })
    }

    /// Turns scheduled refresh on or off for every server of the store.
    pub fn enable_schedules(&self, enabled: bool) -> Result<()> {
        self.update(|ledger| {
            ledger.schedules_enabled = enabled;
            Ok(())
        })
    }
}
