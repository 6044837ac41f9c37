//! Passwords, kept as SCRAM-SHA-256 verifiers (RFC 5802). A verifier checks a login and cannot be used for one.

use std::num::NonZeroU32;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use tidemill_model::{Error, Result};

/// PostgreSQL's default. Its clients pay this for each connection.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
const PASSWORD_BYTES_MAX: usize = 1024;

pub(super) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map(|()| bytes)
        .map_err(|_| Error::io("random numbers", "the system gives none"))
}

/// 192 random bits, as text that is safe in a URL and on a command line.
pub fn random_text() -> Result<String> {
    Ok(BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<24>()?).replace(['-', '_'], "x"))
}

pub(super) fn signed(key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message).as_ref().to_vec()
}

pub(super) fn hashed(bytes: &[u8]) -> Vec<u8> {
    digest::digest(&digest::SHA256, bytes).as_ref().to_vec()
}

/// Takes as long wherever the two differ.
pub(super) fn same(a: &[u8], b: &[u8]) -> bool {
    hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, a), b"", &signed(b, b"")).is_ok() && a.len() == b.len()
}

/// What a password is checked against.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Verifier {
    /// For the client to derive its keys with.
    pub salt: Vec<u8>,
    /// Likewise.
    pub iterations: NonZeroU32,
    /// Checks the client's proof.
    pub stored_key: Vec<u8>,
    /// Signs the server's answer.
    pub server_key: Vec<u8>,
}

impl Verifier {
    pub(super) fn new(password: &str) -> Result<Self> {
        if !(1..=PASSWORD_BYTES_MAX).contains(&password.len()) {
            return Err(Error::model(format!("a password must be 1 to {PASSWORD_BYTES_MAX} bytes long")));
        }
        Ok(Self::derived(password, random_bytes::<16>()?.to_vec(), ITERATIONS))
    }

    /// One that accepts nothing and looks the same each time, so that a login does not tell who is a user.
    pub(super) fn decoy(key: &str, user: &str) -> Self {
        let salt = signed(key.as_bytes(), format!("salt of {user}").as_bytes())[..16].to_vec();
        Self { salt, iterations: ITERATIONS, stored_key: vec![0; 32], server_key: vec![0; 32] }
    }

    fn derived(password: &str, salt: Vec<u8>, iterations: NonZeroU32) -> Self {
        let (prepared, mut salted) = (stringprep::saslprep(password).unwrap_or(password.into()), [0; 32]);
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, prepared.as_bytes(), &mut salted);
        Self {
            salt,
            iterations,
            stored_key: hashed(&signed(&salted, b"Client Key")),
            server_key: signed(&salted, b"Server Key"),
        }
    }

    pub(super) fn accepts(&self, password: &str) -> bool {
        password.len() <= PASSWORD_BYTES_MAX
            && same(&Self::derived(password, self.salt.clone(), self.iterations).stored_key, &self.stored_key)
    }
}

impl std::fmt::Debug for Verifier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Verifier")
    }
}
