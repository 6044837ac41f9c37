//! Secrets, sealed with ChaCha20-Poly1305 under a key that is kept outside the store.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use tidemill_model::{Error, ErrorKind, Result};

use super::password::{hashed, random_bytes, random_text};

const SECRETS: &str = "secrets";
const VALUE_BYTES_MAX: usize = 64 << 10;

/// By name: the nonce and the sealed value.
type Sealed = BTreeMap<String, String>;

/// A store's secrets. A model names one as `password = { secret = "NAME" }`; nothing gives a value back.
#[derive(Debug, Clone)]
pub struct Secrets {
    files: tidemill_storage::Store,
    key_file: Option<PathBuf>,
}

impl Secrets {
    pub(crate) fn new(files: tidemill_storage::Store, key_file: Option<PathBuf>) -> Self {
        Self { files, key_file }
    }

    fn key_file(&self) -> Result<PathBuf> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let folder = variable("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")));
        let file = self
            .key_file
            .clone()
            .or(variable("TIDEMILL_KEY_FILE"))
            .or(folder.map(|folder| folder.join("tidemill/key")));
        file.ok_or_else(|| Error::model("there is no home folder for the key of the secrets; set TIDEMILL_KEY_FILE"))
    }

    fn key(&self, may_make: bool) -> Result<LessSafeKey> {
        let path = self.key_file()?;
        let failed =
            |error: std::io::Error| Error::io(format_args!("the key of the secrets, {}", path.display()), error);
        if may_make && !path.exists() {
            let folder = std::path::absolute(&path).map_err(failed)?.with_file_name("");
            // A temporary file is for its owner alone.
            let mut file = std::fs::create_dir_all(&folder)
                .and_then(|()| tempfile::NamedTempFile::new_in(&folder))
                .map_err(failed)?;
            writeln!(file, "{}{}", random_text()?, random_text()?)
                .and_then(|()| file.as_file().sync_all())
                .map_err(failed)?;
            // If another process got there first, its key is the one.
            drop(file.persist_noclobber(&path));
        }
        let text = std::fs::read(&path).map_err(failed)?;
        if text.trim_ascii().len() < 32 {
            return Err(failed(std::io::Error::other("it must hold at least 32 random characters")));
        }
        UnboundKey::new(&CHACHA20_POLY1305, &hashed(text.trim_ascii())).map(LessSafeKey::new).map_err(Error::bug)
    }

    /// Stores a secret, in place of any of that name. The first one makes the key.
    pub fn set(&self, name: &str, value: &str) -> Result<()> {
        tidemill_model::check_name(name).map_err(|fault| Error::from(fault).within("secret"))?;
        if !(1..=VALUE_BYTES_MAX).contains(&value.len()) {
            return Err(Error::model("a secret must be 1 byte to 64 KB long"));
        }
        let (nonce, mut sealed) = (random_bytes::<NONCE_LEN>()?, value.as_bytes().to_vec());
        self.key(true)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut sealed)
            .map_err(Error::bug)?;
        self.files.update(SECRETS, |all: &mut Sealed| {
            all.insert(name.to_owned(), BASE64.encode([&nonce[..], &sealed].concat()));
            Ok(())
        })
    }

    /// The names of the secrets.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.files.document::<Sealed>(SECRETS)?.into_keys().collect())
    }

    /// Removes a secret.
    pub fn remove(&self, name: &str) -> Result<()> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no secret `{name}`"));
        self.files.update(SECRETS, |all: &mut Sealed| all.remove(name).map(drop).ok_or_else(missing))
    }
}

impl tidemill_sources::Secrets for Secrets {
    fn reveal(&self, name: &str) -> Result<String> {
        let missing = || Error::model(format!("there is no secret `{name}`; store it with `tidemill secret set`"));
        let (stored, key) =
            (self.files.document::<Sealed>(SECRETS)?.remove(name).ok_or_else(missing)?, self.key(false)?);
        let open = || {
            let mut bytes = BASE64.decode(&stored).ok()?;
            let (nonce, sealed) = bytes.split_first_chunk_mut()?;
            String::from_utf8(
                key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), sealed).ok()?.to_vec(),
            )
            .ok()
        };
        let file = self.key_file()?;
        open().ok_or_else(|| {
            Error::model(format!("secret `{name}` was not sealed with the key in {}; set it again", file.display()))
        })
    }
}
