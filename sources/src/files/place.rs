//! Where files lie: in a folder, on a web server or in an object store. Each is read from a plain local file, so one
//! that is remote or compressed is first copied to a temporary one.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};
use tidemill_model::{Cancel, Error, Result, SourceDef, TableFormat};

use super::listing::{self, Stamp};
use super::remote::{Bucket, Site};
use crate::Login;

/// Real data does not shrink this much.
const EXPANSION_MAX: u64 = 2000;
const ANY_EXPANSION_BYTES: u64 = 256 << 20;
const COMPRESSIONS: [&str; 5] = ["gz", "zst", "zstd", "bz2", "zip"];

pub(super) enum Place {
    Folder { path: PathBuf, is_confined: bool },
    Site(Site),
    Bucket(Bucket),
}

/// A file's plain bytes.
pub(super) enum Local {
    Own(PathBuf),
    Copy(TempPath),
}

impl Local {
    pub fn path(&self) -> &Path {
        match self {
            Self::Own(path) => path,
            Self::Copy(path) => path,
        }
    }
}

/// A name's extension, and its compression if it has one.
fn extensions(name: &str) -> (String, Option<&'static str>) {
    let name = name.split('?').next().unwrap_or(name).to_lowercase();
    let mut parts = name.rsplit('.');
    let last = parts.next().unwrap_or_default();
    let compression = COMPRESSIONS.into_iter().find(|known| *known == last);
    (compression.map_or(last, |_| parts.next().unwrap_or_default()).to_owned(), compression)
}

pub(super) fn format_of(name: &str) -> Option<TableFormat> {
    match extensions(name) {
        (extension, _) if ["csv", "tsv", "txt", "psv", "tab"].contains(&extension.as_str()) => Some(TableFormat::Csv),
        (extension, _) if ["parquet", "pq", "parq"].contains(&extension.as_str()) => Some(TableFormat::Parquet),
        (extension, _) if ["jsonl", "ndjson", "json"].contains(&extension.as_str()) => Some(TableFormat::Jsonl),
        (extension, _) if ["xlsx", "xlsm", "xlsb", "xls", "ods"].contains(&extension.as_str()) => {
            Some(TableFormat::Excel)
        }
        (_, Some("zip")) => Some(TableFormat::Csv),
        _ => None,
    }
}

pub(super) fn temporary(
    mut bytes: impl Read,
    cancel: &Cancel,
    failed: impl Fn(std::io::Error) -> Error,
) -> Result<TempPath> {
    let (mut file, mut buffer) =
        (NamedTempFile::new().map_err(|error| Error::io("a temporary file", error))?, vec![0; 1 << 18]);
    loop {
        match cancel.check().and(bytes.read(&mut buffer).map_err(&failed))? {
            0 => return Ok(file.into_temp_path()),
            count => std::io::Write::write_all(&mut file, &buffer[..count])
                .map_err(|error| Error::io("a temporary file", error))?,
        }
    }
}

fn decompressed(path: &Path, compression: &str, cancel: &Cancel) -> Result<TempPath> {
    let failed = |error: std::io::Error| Error::at_source(format!("it cannot be decompressed: {error}"));
    let (file, mut archive) = (BufReader::new(std::fs::File::open(path).map_err(failed)?), None);
    let limit = ANY_EXPANSION_BYTES + path.metadata().map_err(failed)?.len().saturating_mul(EXPANSION_MAX);
    let plain: Box<dyn Read> = match compression {
        "gz" => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        "bz2" => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        "zip" => {
            let archive = archive.insert(zip::ZipArchive::new(file).map_err(|error| failed(error.into()))?);
            let count = archive.len();
            let is_data = |at: &usize| {
                archive
                    .by_index_raw(*at)
                    .is_ok_and(|entry| entry.is_file() && !entry.name_raw().starts_with(b"__MACOSX"))
            };
            let entries: Vec<usize> = (0..count).filter(is_data).collect();
            let [only] = entries[..] else {
                return Err(Error::at_source(format!(
                    "it holds {} files, and can be read only if it holds one",
                    entries.len()
                )));
            };
            Box::new(archive.by_index(only).map_err(|error| failed(error.into()))?)
        }
        _ => Box::new(zstd::Decoder::with_buffer(file).map_err(failed)?),
    };
    let mut plain = plain.take(limit);
    let copy = temporary(&mut plain, cancel, failed)?;
    if plain.limit() == 0 {
        Err(Error::at_source(format!("it expands more than {EXPANSION_MAX} times; decompress it yourself")))
    } else {
        Ok(copy)
    }
}

impl Place {
    pub fn new(url: &str, definition: &SourceDef, login: Login, base: &Path) -> Result<Self> {
        Ok(match url.split_once("://").map(|(scheme, _)| scheme) {
            None | Some("file") => {
                Self::Folder { path: crate::local_path(url, "file:", base), is_confined: definition.confined }
            }
            Some("http" | "https") => Self::Site(Site::new(url, definition, login)?),
            Some(_) => Self::Bucket(Bucket::new(url, definition, login)?),
        })
    }

    pub fn check_present(&self) -> Result<()> {
        if let Self::Folder { path, .. } = self { crate::check_present(path) } else { Ok(()) }
    }

    /// A file as messages name it. A URL may hold a password.
    pub fn shown(&self, name: &str) -> String {
        if let Self::Folder { path, .. } = self {
            path.join(name).display().to_string()
        } else {
            name.split('?').next().unwrap_or(name).to_owned()
        }
    }

    /// The files that `pattern` names, in order. Each comes with its copy, if it had to be fetched to get its stamp.
    pub fn list(&self, pattern: &str, cancel: &Cancel) -> Result<Vec<(String, Stamp, Option<TempPath>)>> {
        let found = match self {
            Self::Folder { path, is_confined } => {
                let found = listing::matching(path, pattern)?;
                found
                    .iter()
                    .filter(|_| *is_confined)
                    .try_for_each(|(name, _)| listing::check_inside(path, name))
                    .map(|()| found)?
            }
            Self::Site(site) => {
                return site
                    .look(pattern, cancel)
                    .map(|(stamp, copy)| vec![(pattern.to_owned(), stamp, copy)])
                    .map_err(|error| error.within(self.shown(pattern)));
            }
            Self::Bucket(bucket) => bucket.matching(pattern, cancel)?,
        };
        Ok(found.into_iter().map(|(name, stamp)| (name, stamp, None)).collect())
    }

    pub fn fetch(&self, name: &str, stamp: Stamp, fetched: Option<TempPath>, cancel: &Cancel) -> Result<Local> {
        let whole = match (self, fetched) {
            (_, Some(copy)) => Local::Copy(copy),
            (Self::Folder { path, .. }, _) => Local::Own(path.join(name)),
            (Self::Site(site), _) => Local::Copy(site.fetch(name, stamp, cancel)?),
            (Self::Bucket(bucket), _) => Local::Copy(bucket.fetch(name, stamp, cancel)?),
        };
        extensions(name)
            .1
            .map_or(Ok(None), |compression| decompressed(whole.path(), compression, cancel).map(Some))
            .map(|plain| plain.map_or(whole, Local::Copy))
    }

    /// Files have no snapshot, so a read counts only if the file is as it was listed.
    pub fn check_unchanged(&self, name: &str, stamp: Stamp) -> Result<()> {
        if let Self::Folder { path, .. } = self { stamp.check(Stamp::of(&path.join(name)).ok()) } else { Ok(()) }
    }
}
