//! `init`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use crate::Result;
use crate::arguments::Common;
use crate::output::printable;

#[derive(Args)]
pub struct Init {
    /// A database's URL, a SQLite file, a folder or file of data, a model.bim, or a TMDL folder
    origin: String,
    /// The file to write, or - for standard output [default: NAME.toml, after the database]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The ADBC driver that reads the URL
    #[arg(long)]
    driver: Option<String>,
}

impl Init {
    pub async fn run(self, common: &Common) -> Result {
        let mut origin = self.origin;
        // Paths in a model start from its file.
        if self.output.as_ref().and_then(|file| file.parent()).is_some_and(|folder| !folder.as_os_str().is_empty()) {
            let (scheme, path) = origin.split_at(if origin.starts_with("sqlite:") { "sqlite:".len() } else { 0 });
            origin = std::fs::canonicalize(path).map_or(origin.clone(), |path| format!("{scheme}{}", path.display()));
        }
        let starter = common.store(None)?.starter(&origin, self.driver.as_deref()).await?;
        starter.notes.iter().for_each(|note| eprintln!("note: {}", printable(note)));
        let file = self.output.unwrap_or_else(|| format!("{}.toml", starter.name).into());
        if file.as_os_str() == "-" {
            return Ok(std::io::stdout().write_all(starter.text.as_bytes())?);
        }
        let written = std::fs::File::create_new(&file).and_then(|mut made| made.write_all(starter.text.as_bytes()));
        written.map_err(|error| format!("cannot write {}: {error}; choose another with --output", file.display()))?;
        eprintln!("wrote {0}; next, run `tidemill refresh {0}`", file.display());
        Ok(())
    }
}
