//! The frame of every small stored file: a line `tidemill FORMAT CHECKSUM`, then one JSON value on each line.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemill_model::{Error, ErrorKind, Result};

use crate::row_id::checksum;

/// The version of the store's format.
pub(crate) const FORMAT: u32 = 1;

pub(crate) fn damaged(place: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("{place} is damaged: {cause}"))
}

pub(crate) fn line(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::bug)
}

pub(crate) fn seal(lines: &[Vec<u8>]) -> Vec<u8> {
    let body = lines.join(&b'\n');
    [format!("tidemill {FORMAT} {:016x}\n", checksum(&body)).into_bytes(), body].concat()
}

/// Checks the whole file, and parses line `index` of its body.
pub(crate) fn open<T: DeserializeOwned>(bytes: &[u8], index: usize, place: &str) -> Result<T> {
    let (header, body) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1));
    match String::from_utf8_lossy(header).split_whitespace().collect::<Vec<_>>()[..] {
        ["tidemill", format, ..] if format.parse().is_ok_and(|format: u32| format > FORMAT) => Err(Error::model(
            format!("{place} has store format {format}, and this tidemill reads format {FORMAT}; upgrade tidemill"),
        )),
        ["tidemill", format, sum] if format == FORMAT.to_string() && sum == format!("{:016x}", checksum(body)) => {
            let line = body.splitn(index + 1, |byte| *byte == b'\n').last().unwrap_or_default();
            let value = serde_json::Deserializer::from_slice(line).into_iter().next();
            value.ok_or_else(|| damaged(place, "it is cut short"))?.map_err(|error| damaged(place, error))
        }
        _ => Err(damaged(place, "its checksum does not match")),
    }
}
