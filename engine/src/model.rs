use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use tidemill_model::{Error, Result};
use tidemill_refresh::{RefreshOptions, RefreshReport, Refresher, Step, Verification};
use tidemill_sources::Context;
use tidemill_sql::{QueryOptions, Resources, Session};

use crate::{Rows, Store, threads};

const MODEL_FILE_BYTES_MAX: u64 = 16 << 20;

/// A model in a store. Clones are cheap, and share what has been loaded.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    refresher: Refresher,
    resources: Resources,
    /// On the version that the last query read.
    session: Mutex<Option<Arc<Session>>>,
}

/// What [`Model::rollback`] did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rollback {
    /// The older version whose rows are now published.
    pub restored: u64,
    /// The number that its copy has.
    pub version: u64,
}

fn read_text(file: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    let mut decoded = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .build(std::fs::File::open(file)?)
        .take(MODEL_FILE_BYTES_MAX);
    decoded.read_to_string(&mut text)?;
    if decoded.limit() == 0 { Err(std::io::Error::other("it is larger than 16 MB")) } else { Ok(text) }
}

impl Model {
    pub(crate) fn open(store: &Store, file: &Path) -> Result<Self> {
        let unreadable = |error| Error::model(format!("cannot read the model file {}: {error}", file.display()));
        let model = tidemill_model::Model::parse(&read_text(file).map_err(unreadable)?, &file.display().to_string())?;
        let base = std::path::absolute(file).map_err(unreadable)?.with_file_name("");
        let refresher = Refresher {
            store: tidemill_storage::Store::new(&store.root, &model.name),
            context: Context { base, model_zone: model.time_zone, compile_filter: tidemill_sql::compile_filter },
            clock: Arc::clone(&store.clock),
            model,
        };
        Ok(Self(Arc::new(Shared { refresher, resources: store.resources.clone(), session: Mutex::default() })))
    }

    /// The model's `name`.
    pub fn name(&self) -> &str {
        &self.0.refresher.model.name
    }

    async fn apart<T: Send + 'static>(
        &self,
        options: &RefreshOptions,
        work: impl FnOnce(&Refresher, &RefreshOptions) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (shared, options) =
            (Arc::clone(&self.0), RefreshOptions { cancel: options.cancel.child(), ..options.clone() });
        let _guard = options.cancel.on_drop();
        threads::apart(move || work(&shared.refresher, &options)).await
    }

    /// Reads what has changed at the sources, and publishes it as one new version, or nothing at all.
    /// It waits for any other refresh of the model. Dropping the future cancels it.
    pub async fn refresh(&self, options: &RefreshOptions) -> Result<RefreshReport> {
        self.apart(options, Refresher::refresh).await
    }

    /// What [`Self::refresh`] would do, and the SQL that it would send. No row is read and nothing is written.
    pub async fn dry_run(&self, options: &RefreshOptions) -> Result<Vec<Step>> {
        self.apart(options, Refresher::dry_run).await
    }

    /// Compares each partition with the source, and checks its checksums. With `repair`, reloads those that differ.
    /// Of the options, the choice of tables, `discard_archive`, `cancel` and `progress` apply.
    pub async fn verify(&self, repair: bool, options: &RefreshOptions) -> Result<Verification> {
        self.apart(options, move |refresher, options| refresher.verify(repair, options)).await
    }

    /// Publishes a copy of version `to`, or else of the one before the published one.
    /// Of the options, `cancel` and `progress` apply.
    pub async fn rollback(&self, to: Option<u64>, options: &RefreshOptions) -> Result<Rollback> {
        let (restored, version) =
            self.apart(options, move |refresher, options| refresher.rollback(to, options)).await?;
        Ok(Rollback { restored, version })
    }

    fn session(&self) -> Result<Arc<Session>> {
        let Shared { refresher: Refresher { store, context, .. }, resources, session } = &*self.0;
        let latest = store.versions()?.pop();
        let mut session = session.lock().unwrap_or_else(PoisonError::into_inner);
        match session.as_ref().filter(|session| session.version() == latest) {
            Some(current) => Ok(Arc::clone(current)),
            None => {
                let next = Session::new(store, store.latest()?, context, resources, session.as_deref())?;
                Ok(Arc::clone(session.insert(Arc::new(next))))
            }
        }
    }

    /// Runs one SQL statement on the published version. The rows are those of that version, whatever lands while
    /// they are read.
    pub async fn query(&self, sql: &str) -> Result<Rows> {
        self.query_with(sql, QueryOptions::default()).await
    }

    /// As [`Self::query`], with options.
    pub async fn query_with(&self, sql: &str, options: QueryOptions) -> Result<Rows> {
        let (model, sql) = (self.clone(), sql.to_owned());
        Rows::start(async move { model.session()?.query(&sql, options, (model.0.refresher.clock)()).await }).await
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Model").field(&self.name()).finish()
    }
}
