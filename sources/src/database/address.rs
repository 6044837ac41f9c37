//! The parts of a database's URL.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use tidemill_model::{Error, Result, suggestion};

use crate::Login;

pub(super) struct Address {
    pub host: String,
    pub port: Option<u16>,
    pub database: Option<String>,
    pub user: String,
    pub password: Option<String>,
    /// By folded name.
    pub parameters: BTreeMap<String, String>,
}

impl Address {
    /// `known` are the parameters that the URL may have.
    pub fn parse(url: &str, login: Login, known: &[&str]) -> Result<Self> {
        let scheme = url.split(':').next().unwrap_or_default();
        // The URL may hold a password.
        let url = url::Url::parse(url)
            .map_err(|error| Error::model(format!("{error}; write it like {scheme}://USER@HOST:PORT/DATABASE")))?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut parameters: BTreeMap<_, _> =
            url.query_pairs().map(|(name, value)| (name.to_lowercase(), value.into_owned())).collect();
        let password = login.password.or(parameters.remove("password")).or(url.password().map(decoded));
        if let Some(name) = parameters.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(Error::model(format!(
                "the URL has no parameter `{name}`: {}",
                suggestion(name, known.iter().copied())
            )));
        }
        Ok(Self {
            host: decoded(url.host_str().unwrap_or("localhost").trim_matches(['[', ']'])),
            port: url.port(),
            database: Some(decoded(url.path().trim_start_matches('/'))).filter(|name| !name.is_empty()),
            user: login.user.unwrap_or_else(|| decoded(url.username())),
            password,
            parameters,
        })
    }

    /// The position of a parameter's value among `choices`, if it is given.
    pub fn choice(&self, name: &str, choices: &[&str]) -> Result<Option<usize>> {
        let position = |value: &String| {
            let found = choices.iter().position(|choice| choice.eq_ignore_ascii_case(&value.replace('-', "_")));
            found.ok_or_else(|| Error::model(format!("`{name}` must be one of {}", choices.join(", "))))
        };
        self.parameters.get(name).map(position).transpose()
    }
}
