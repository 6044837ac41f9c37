//! Scripts. Their views and functions are part of the definition; their files appear once the run has succeeded.

use std::io::BufWriter;
use std::path::PathBuf;

use tempfile::NamedTempFile;
use tidemill_model::graph::Kind;
use tidemill_model::script::Export;
use tidemill_model::{Error, Result};
use tidemill_sql::output::ResultWriter;
use tidemill_storage::manifest::Tables;

use crate::journal::Task;
use crate::run::Running;
use crate::transform::Scope;

/// A whole file beside its place. It is deleted if it is dropped.
pub(crate) struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    pub fn deliver(self) -> Result<()> {
        self.file.persist(&self.path).map(drop).map_err(|error| Error::io(self.path.display(), error))
    }
}

impl Running<'_> {
    fn stage(&self, export: &Export, scope: &Scope<'_>, task: Task<'_>) -> Result<Staged> {
        let path = self.refresher.context.base.join(&export.path);
        let failed = |error: Box<dyn std::error::Error + Send + Sync>| Error::io(path.display(), error);
        let (schema, batches) = scope.start(&export.sql)?;
        let file = tidemill_storage::staged_beside(&path).map_err(|error| failed(error.into()))?;
        let mut writer = ResultWriter::new(BufWriter::new(file.as_file()), export.format, &schema).map_err(failed)?;
        for batch in batches {
            let batch = batch?;
            writer.write(&batch).map_err(failed)?;
            task.add_rows(batch.num_rows());
        }
        writer.finish().map(drop).and_then(|()| Ok(file.as_file().sync_all()?)).map_err(failed)?;
        Ok(Staged { file, path })
    }

    /// Runs scripts on the run's `tables`, or else on the published ones.
    pub fn run_scripts(&self, names: &[String], tables: Option<&Tables>) -> Result<Vec<Staged>> {
        let (choice, none, mut staged) = (self.choice, Tables::new(), Vec::new());
        let tables = tables.or(self.published.map(|manifest| &manifest.tables)).unwrap_or(&none);
        for name in names {
            self.journal.step(name, "script", |task| {
                let inputs = choice.graph.find(Kind::Script, name).map(|at| choice.inputs(at)).unwrap_or_default();
                let missing = inputs
                    .iter()
                    .find(|input| !tables.contains_key(**input))
                    .filter(|_| !self.options.scripts.contains(name));
                match (choice.graph.definitions.exports.get(name), missing) {
                    (None, _) => task.did("defined", "its views and functions are part of the model"),
                    _ if self.options.no_publish && self.published.is_some() => {
                        task.did("skipped", "a draft exports nothing")
                    }
                    (_, Some(input)) => task.did("skipped", format!("table `{input}` has not been loaded yet")),
                    (Some(exports), None) => {
                        let scope = self.queries.on(&choice.model, tables.clone(), &self.options.cancel)?;
                        task.did(
                            "exported",
                            Vec::from_iter(exports.iter().map(|export| export.path.as_str())).join(", "),
                        );
                        exports
                            .iter()
                            .try_for_each(|export| self.stage(export, &scope, task).map(|file| staged.push(file)))?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(staged)
    }
}
