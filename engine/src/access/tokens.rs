//! From a password or a token to an [`Identity`].
//!
//! A lasting token is random, and the store keeps its hash. A short-lived one is signed, and nothing keeps it.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tidemill_model::roles::Viewer;
use tidemill_model::{Error, ErrorKind, Result};

use super::password::{hashed, same, signed};
use super::{Accounts, Ledger, User, Verifier, random_text};

const LASTING: &str = "tm_";

/// Who asks. Their rights are looked up at each request.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    user: String,
    user_id: String,
    expires_at: Option<DateTime<Utc>>,
    /// Those of its lasting token.
    attributes: BTreeMap<String, String>,
    /// For a token that the user has issued: the one model that it may query, and as whom.
    pub(crate) scope: Option<(String, Viewer)>,
}

impl Identity {
    /// The user's name. For a token that an application has issued, it is that application's.
    pub fn name(&self) -> &str {
        &self.user
    }

    /// Whom a model's roles take this for.
    pub fn viewer(&self) -> Viewer {
        let own = || Viewer { name: self.user.clone(), role: None, attributes: self.attributes.clone() };
        self.scope.as_ref().map_or_else(own, |(_, viewer)| viewer.clone())
    }

    /// Whom limits are counted for: the user, or one of an application's viewers.
    pub fn payer(&self) -> (String, Option<Viewer>) {
        (self.user.clone(), self.scope.as_ref().map(|(_, viewer)| viewer.clone()))
    }

    /// When its token ends, if it does.
    pub fn expires_at(&self) -> Option<DateTime<Utc>> {
        self.expires_at
    }
}

/// A lasting token, without its text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Token {
    /// What it is listed and removed by.
    pub name: String,
    /// Whose rights it has.
    pub user: String,
    /// What roles' filters get from `attribute('NAME')`.
    pub attributes: BTreeMap<String, String>,
    /// When it was made.
    pub created_at: DateTime<Utc>,
    /// When it ends, if it does.
    pub expires_at: Option<DateTime<Utc>>,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    identity: Identity,
    /// Makes each token differ, so that one can be given up alone.
    nonce: String,
}

fn refused(what: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, what)
}

impl Ledger {
    fn identity(&self, name: &str, expires_at: Option<DateTime<Utc>>) -> Option<Identity> {
        self.users.get(name).map(|user| Identity {
            user: name.to_owned(),
            user_id: user.id.clone(),
            expires_at,
            attributes: BTreeMap::new(),
            scope: None,
        })
    }

    /// A new password ends the tokens that were signed under the old one.
    fn signature(&self, user: &str, claims: &str) -> Vec<u8> {
        let salt =
            self.users.get(user).and_then(|user| user.verifier.as_ref()).map_or(&[][..], |verifier| &verifier.salt);
        signed(&signed(self.key.as_bytes(), salt), claims.as_bytes())
    }

    pub(crate) fn user_of(&self, identity: &Identity, now: DateTime<Utc>) -> Result<&User> {
        if identity.expires_at.is_some_and(|end| end <= now) {
            return Err(refused("the token has expired"));
        }
        let user = self.users.get(&identity.user).filter(|user| user.id == identity.user_id);
        user.ok_or_else(|| refused("the user has been removed"))
    }
}

impl Accounts {
    /// The identity of a user, for a program that has checked the login itself.
    pub fn identity(&self, user: &str) -> Result<Identity> {
        self.ledger()?
            .identity(user, None)
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no user `{user}`")))
    }

    /// What a SCRAM exchange for `user` starts from, whether or not there is such a user.
    pub fn verifier(&self, user: &str) -> Result<Verifier> {
        let ledger = self.ledger()?;
        Ok(ledger
            .users
            .get(user)
            .and_then(|user| user.verifier.clone())
            .unwrap_or_else(|| Verifier::decoy(&ledger.key, user)))
    }

    /// Checks a password.
    pub fn log_in(&self, user: &str, password: &str) -> Result<Identity> {
        if self.verifier(user)?.accepts(password) {
            self.identity(user)
        } else {
            Err(refused("the user name or the password is wrong"))
        }
    }

    /// Checks a token of either kind.
    pub fn log_in_by_token(&self, text: &str) -> Result<Identity> {
        let ledger = self.ledger()?;
        let lasting = || {
            let token = ledger.tokens.get(&BASE64.encode(hashed(text.as_bytes())))?;
            Some(Identity { attributes: token.attributes.clone(), ..ledger.identity(&token.user, token.expires_at)? })
        };
        let short_lived = || {
            let (claims, signature) = text.split_once('.')?;
            let Claims { identity, nonce } = serde_json::from_slice(&BASE64.decode(claims).ok()?).ok()?;
            let is_signed = same(&BASE64.decode(signature).ok()?, &ledger.signature(&identity.user, claims));
            (is_signed && !ledger.key.is_empty() && !ledger.given_up.contains_key(&nonce)).then_some(identity)
        };
        let identity = if text.starts_with(LASTING) { lasting() } else { short_lived() };
        let identity = identity.ok_or_else(|| refused("the token is not valid"))?;
        ledger.user_of(&identity, self.now()).map(|_| identity.clone())
    }

    /// A token for `identity` that ends after `lifetime`, or when the user's password changes.
    pub fn sign(&self, identity: &Identity, lifetime: TimeDelta) -> Result<String> {
        let end = self.now() + lifetime;
        let identity =
            Identity { expires_at: Some(identity.expires_at.map_or(end, |own| own.min(end))), ..identity.clone() };
        let user = identity.user.clone();
        let claims =
            BASE64.encode(serde_json::to_vec(&Claims { identity, nonce: random_text()? }).map_err(Error::bug)?);
        Ok(format!("{claims}.{}", BASE64.encode(self.ledger()?.signature(&user, &claims))))
    }

    /// Ends a short-lived token early. Any other text is ignored.
    pub fn give_up(&self, text: &str) -> Result<()> {
        let claims =
            text.split_once('.').and_then(|(claims, _)| serde_json::from_slice(&BASE64.decode(claims).ok()?).ok());
        let Some(Claims { identity, nonce }) = claims.filter(|_| self.log_in_by_token(text).is_ok()) else {
            return Ok(());
        };
        self.update(|ledger| {
            ledger.given_up.retain(|_, end| *end > self.now());
            ledger.given_up.extend(identity.expires_at.map(|end| (nonce, end)));
            Ok(())
        })
    }

    /// Makes a lasting token with the rights of `user`. Its text is given only this once.
    pub fn create_token(
        &self,
        name: &str,
        user: &str,
        lifetime: Option<TimeDelta>,
        attributes: BTreeMap<String, String>,
    ) -> Result<String> {
        let (text, created_at) = (format!("{LASTING}{}", random_text()?), self.now());
        let token = Token {
            name: name.to_owned(),
            user: user.to_owned(),
            attributes,
            created_at,
            expires_at: lifetime.map(|time| created_at + time),
        };
        self.update(|ledger| {
            ledger.user(user)?;
            if ledger.tokens.values().any(|token| token.name == name) {
                return Err(Error::new(ErrorKind::Conflict, format!("there is a token `{name}` already")));
            }
            ledger.tokens.insert(BASE64.encode(hashed(text.as_bytes())), token);
            Ok(text)
        })
    }

    /// The lasting tokens.
    pub fn tokens(&self) -> Result<Vec<Token>> {
        let mut tokens: Vec<Token> = self.ledger()?.tokens.values().cloned().collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tokens)
    }

    /// Ends a lasting token.
    pub fn remove_token(&self, name: &str) -> Result<()> {
        self.update(|ledger| match ledger.tokens.extract_if(.., |_, token| token.name == name).count() {
            0 => Err(Error::new(ErrorKind::NotFound, format!("there is no token `{name}`"))),
            _ => Ok(()),
        })
    }
}
