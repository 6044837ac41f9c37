//! Readers whom roles apply to, the tokens that applications issue for them, and each user's limits.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use chrono::TimeDelta;
use parking_lot::Mutex;
use tidemill_model::{Error, ErrorKind, Model, Result};

use super::{Node, Service, no_such_model};
use crate::{Identity, Right, Viewer};

const USER_QUERIES_MAX: usize = 256;
const TOKEN_LASTS_MAX: TimeDelta = TimeDelta::hours(24);

/// By payer, the bytes that their running queries use. Each of those holds the count.
#[derive(Default)]
pub(super) struct Spending(Mutex<HashMap<(String, Option<Viewer>), Account>>);

#[derive(Default)]
struct Account {
    queries: Weak<()>,
    bytes: Arc<AtomicUsize>,
}

impl Node {
    /// `None` for a contributor, who could publish the model without its roles anyway.
    pub(super) fn viewer(&self, identity: &Identity, model: &str) -> Result<Option<Viewer>> {
        Ok((self.right(identity, model)? < Some(Right::Contributor)).then(|| identity.viewer()))
    }

    fn may_issue(&self, issuer: &Identity, model: &Model, role: Option<&String>) -> Result<bool> {
        let right = self.accounts.ledger()?.user_of(issuer, self.now())?.right(&model.name);
        let role = role.and_then(|role| model.roles.get(role));
        Ok(role.is_some_and(|role| {
            right >= Some(Right::Contributor) || role.issuers.iter().any(|name| name == issuer.name())
        }))
    }

    /// A reader without a role is not told that a secured model exists.
    pub(super) fn require_role(&self, identity: &Identity, model: &Model) -> Result<()> {
        let has_role = match &identity.scope {
            Some((_, viewer)) => self.may_issue(identity, model, viewer.role.as_ref())?,
            None if model.roles.is_empty() => true,
            None => self.viewer(identity, &model.name)?.is_none_or(|viewer| model.roles_of(&viewer).next().is_some()),
        };
        if has_role { Ok(()) } else { Err(no_such_model(&model.name)) }
    }

    /// Whether the user may see a model's history, sizes and graph, which tell of all its rows.
    pub(super) fn sees_all(&self, identity: &Identity, model: &str) -> Result<bool> {
        let Some(viewer) = self.viewer(identity, model)? else { return Ok(true) };
        // Before the first version, nothing says what the roles will hide.
        let entry = self.directory.last_known(model).filter(|_| identity.scope.is_none());
        Ok(self.right(identity, model)?.is_some()
            && entry.is_some_and(|entry| entry.model.policy(&viewer).is_ok_and(|policy| policy.is_none())))
    }

    pub(super) fn require_all(&self, identity: &Identity, model: &str) -> Result<()> {
        if self.require(identity, model, Right::Reader).and_then(|_| self.sees_all(identity, model))? {
            return Ok(());
        }
        self.open(identity, model, Right::Reader)?;
        Err(Error::denied("this would tell of rows that your role does not see"))
    }

    /// A place among the user's queries, which lasts until it is dropped, and their share of the memory.
    pub(super) fn seat(&self, identity: &Identity) -> Result<(Arc<()>, Option<tidemill_sql::Allowance>)> {
        let ledger = self.accounts.ledger()?;
        let (user, mut accounts) = (ledger.user_of(identity, self.now())?, self.spending.0.lock());
        accounts.retain(|_, account| account.queries.strong_count() > 0);
        let (account, most) =
            (accounts.entry(identity.payer()).or_default(), user.max_queries.unwrap_or(USER_QUERIES_MAX));
        if account.queries.strong_count() >= most {
            return Err(Error::new(ErrorKind::Busy, format!("you may run {most} queries at once; try again")));
        }
        let seat = account.queries.upgrade().unwrap_or_default();
        account.queries = Arc::downgrade(&seat);
        Ok((
            seat,
            user.max_memory_bytes
                .map(|bytes_max| tidemill_sql::Allowance { bytes_max, used: Arc::clone(&account.bytes) }),
        ))
    }
}

impl Service {
    /// Whether no role keeps anything of `model` from the user.
    pub fn sees_all(&self, identity: &Identity, model: &str) -> Result<bool> {
        self.node.sees_all(identity, model)
    }

    /// A token that can do nothing but query `model` as `viewer`, whose role must have `issuer` among its `issuers`.
    pub fn issue(&self, issuer: &Identity, model: &str, viewer: Viewer, lifetime: TimeDelta) -> Result<String> {
        let node = &self.node;
        node.require(issuer, model, Right::Reader)?;
        let entry = node.directory.entry(model)?.ok_or_else(|| no_such_model(model))?;
        if issuer.scope.is_some() || !node.may_issue(issuer, &entry.model, viewer.role.as_ref())? {
            node.require_role(issuer, &entry.model)?;
            return Err(Error::denied(format!(
                "`{model}` has no role `{}` that you may issue tokens for",
                viewer.role.unwrap_or_default()
            )));
        }
        if lifetime <= TimeDelta::zero() || lifetime > TOKEN_LASTS_MAX {
            return Err(Error::model("a token may last from 1 second to 24 hours"));
        }
        let mut identity = issuer.clone();
        identity.scope = Some((model.to_owned(), viewer));
        node.accounts.sign(&identity, lifetime)
    }
}
