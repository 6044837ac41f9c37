//! The same interface for programs that are not asynchronous. Each method blocks until its namesake is done.

use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::StreamExt;
use tidemill_storage::parallel::block_on;

use crate::{
    Edition, Listed, QueryOptions, RefreshOptions, RefreshReport, Result, Rollback, Step, StoreOptions, Verification,
};

/// See [`crate::Store`].
#[derive(Debug, Clone)]
pub struct Store(crate::Store);

impl Store {
    /// See [`crate::Store::open`].
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        crate::Store::open(folder).map(Self)
    }

    /// See [`crate::Store::open_with`].
    pub fn open_with(folder: impl AsRef<Path>, options: StoreOptions) -> Result<Self> {
        crate::Store::open_with(folder, options).map(Self)
    }

    /// See [`crate::Store::model`].
    pub fn model(&self, file: impl AsRef<Path>) -> Result<Model> {
        self.0.model(file).map(Model)
    }

    /// See [`crate::Store::published`].
    pub fn published(&self, name: &str) -> Result<Model> {
        self.0.published(name).map(Model)
    }

    /// See [`crate::Store::published_from`].
    pub fn published_from(&self, file: impl AsRef<Path>) -> Result<Model> {
        self.0.published_from(file).map(Model)
    }
}

/// See [`crate::Model`].
#[derive(Debug, Clone)]
pub struct Model(crate::Model);

impl Model {
    /// See [`crate::Model::at`].
    pub fn at(&self, edition: Edition) -> Self {
        Self(self.0.at(edition))
    }

    /// See [`crate::Model::seen_by`].
    pub fn seen_by(&self, viewer: crate::Viewer) -> Self {
        Self(self.0.seen_by(viewer))
    }

    /// See [`crate::Model::ask`].
    pub fn ask(&self, question: &crate::Question) -> Result<Rows> {
        block_on(self.0.ask(question)).map(Rows)
    }

    /// See [`crate::Model::measures`].
    pub fn measures(&self) -> Result<Vec<(String, Option<String>)>> {
        block_on(self.0.measures())
    }

    /// See [`crate::Model::tables`].
    pub fn tables(&self) -> Result<Vec<Listed>> {
        block_on(self.0.tables())
    }

    /// See [`crate::Model::backup`].
    pub fn backup(&self, folder: impl AsRef<Path>, options: &RefreshOptions) -> Result<u64> {
        block_on(self.0.backup(folder, options))
    }

    /// See [`crate::Model::restore`].
    pub fn restore(&self, folder: impl AsRef<Path>, options: &RefreshOptions) -> Result<Rollback> {
        block_on(self.0.restore(folder, options))
    }

    /// See [`crate::Model::refresh`].
    pub fn refresh(&self, options: &RefreshOptions) -> Result<RefreshReport> {
        block_on(self.0.refresh(options))
    }

    /// See [`crate::Model::dry_run`].
    pub fn dry_run(&self, options: &RefreshOptions) -> Result<Vec<Step>> {
        block_on(self.0.dry_run(options))
    }

    /// See [`crate::Model::verify`].
    pub fn verify(&self, repair: bool, options: &RefreshOptions) -> Result<Verification> {
        block_on(self.0.verify(repair, options))
    }

    /// See [`crate::Model::rollback`].
    pub fn rollback(&self, to: Option<u64>, options: &RefreshOptions) -> Result<Rollback> {
        block_on(self.0.rollback(to, options))
    }

    /// See [`crate::Model::query`].
    pub fn query(&self, sql: &str) -> Result<Rows> {
        self.query_with(sql, QueryOptions::default())
    }

    /// See [`crate::Model::query_with`].
    pub fn query_with(&self, sql: &str, options: QueryOptions) -> Result<Rows> {
        block_on(self.0.query_with(sql, options)).map(Rows)
    }
}

/// The methods that never wait are those of the asynchronous form.
impl std::ops::Deref for Store {
    type Target = crate::Store;

    fn deref(&self) -> &crate::Store {
        &self.0
    }
}

/// The methods that never wait are those of the asynchronous form.
impl std::ops::Deref for Model {
    type Target = crate::Model;

    fn deref(&self) -> &crate::Model {
        &self.0
    }
}

/// A query's result, as an iterator of Arrow batches. Dropping it stops the query.
#[derive(Debug)]
pub struct Rows(crate::Rows);

impl Rows {
    /// The result's columns, which are known even if it has no rows.
    pub fn schema(&self) -> SchemaRef {
        self.0.schema()
    }
}

impl Iterator for Rows {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(self.0.next())
    }
}
