//! Queries on one version of a model.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{CatalogProvider, MemoryCatalogProvider, MemorySchemaProvider, SchemaProvider};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Constraint, Constraints, Result, TableReference, plan_err};
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};
use datafusion::physical_plan::{displayable, execute_stream};
use datafusion::prelude::SessionConfig;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tidemill_model::{Error, suggestion};
use tidemill_sources::Context;
use tidemill_storage::values::{batch_with, schema};
use tidemill_storage::{Files, Store, Version};

use crate::encoded::Cache;
use crate::error::{external, from_datafusion};
use crate::live::{self, Live, Sources};
use crate::operator::{BatchStream, Shared, is_light, physical};
use crate::parse::{self, Spellings};
use crate::rewrite::{Rewriter, Scope};
use crate::semantics;
use crate::syntax::NAME_END;
use crate::system::{self, System};
use crate::table::{self, ModelTable, Rows};

const CATALOG: &str = "tidemill";
/// The cache may take this part of the queries' memory, on top of it.
const CACHE_SHARE: usize = 16;
const PLANS_MAX: usize = 512;
const PLANNED_SQL_BYTES_MAX: usize = 64 << 10;

/// The memory and threads that all queries of a process share.
#[derive(Debug, Clone)]
pub struct Resources {
    environment: Arc<RuntimeEnv>,
    shared: Arc<Shared>,
}

impl Resources {
    pub fn new(memory_bytes: usize, threads: usize) -> tidemill_model::Result<Self> {
        let environment =
            RuntimeEnvBuilder::new().with_memory_pool(Arc::new(FairSpillPool::new(memory_bytes))).build_arc();
        Ok(Self {
            environment: environment.map_err(from_datafusion)?,
            shared: Arc::new(Shared { threads, cache: Cache::new(memory_bytes / CACHE_SHARE) }),
        })
    }
}

/// How to run a query. No option changes its answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct QueryOptions {
    /// Use nothing that remembers a result or part of one.
    pub no_cache: bool,
    /// Decode every row and leave all the work to DataFusion, as a check on the encoded operator.
    pub plain: bool,
}

/// A query's result.
pub struct Batches {
    pub schema: SchemaRef,
    pub stream: BoxStream<'static, tidemill_model::Result<RecordBatch>>,
}

/// A logical plan that is ready to run, and the names to give its columns.
#[derive(Clone)]
struct Planned {
    plan: LogicalPlan,
    names: Vec<String>,
    is_explained: bool,
}

pub struct Session {
    state: SessionState,
    store: Store,
    version: Option<Arc<Version>>,
    files: Arc<Files>,
    tables: HashMap<String, Arc<Rows>>,
    /// For each table by its folded name, the columns that SQL sees folded.
    spellings: HashMap<String, Spellings>,
    /// The stored names, as they are spelled, that SQL sees folded.
    folded: HashSet<String>,
    plans: Mutex<HashMap<(String, QueryOptions), Planned>>,
}

impl Session {
    /// Without a version, only the system tables can be read. What an `earlier` session has opened stays open.
    pub fn new(
        store: &Store,
        version: Option<Version>,
        context: &Context,
        resources: &Resources,
        earlier: Option<&Self>,
    ) -> tidemill_model::Result<Self> {
        Self::build(store, version.map(Arc::new), context, resources, earlier).map_err(from_datafusion)
    }

    fn build(
        store: &Store,
        version: Option<Arc<Version>>,
        context: &Context,
        resources: &Resources,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        // Segments that stay keep their mappings, and those of files that have gone are let go.
        let (files, mut tables) =
            (earlier.map_or_else(|| store.files(), |earlier| Arc::clone(&earlier.files)), HashMap::new());
        files.unmap();
        let zone = version.as_ref().map_or(context.model_zone, |version| version.manifest.model.time_zone);
        let (public, mut spellings, mut folded, mut distinct) =
            (MemorySchemaProvider::new(), HashMap::new(), HashSet::new(), HashSet::new());
        if let Some(version) = &version {
            let sources = Arc::new(Sources::new(version.manifest.model.sources.clone(), context.clone()));
            for (name, stored) in &version.manifest.tables {
                let schema = table::folded(&schema(&stored.columns, zone.name()));
                let mut own = Spellings::new();
                for (field, column) in schema.fields().iter().zip(&stored.columns) {
                    if *field.name() == column.name {
                        distinct.insert(column.name.clone());
                    } else {
                        own.insert(field.name().clone(), column.name.clone());
                    }
                }
                folded.extend(
                    own.values().cloned().chain(Some(name.clone()).filter(|name| *name != name.to_ascii_lowercase())),
                );
                spellings.insert(name.to_ascii_lowercase(), own);
                let live = stored
                    .definition
                    .has_live_rows()
                    .then(|| Live::new(name, stored, &sources).map(Arc::new))
                    .transpose()
                    .map_err(external)?;
                let (owner, before) = (
                    format!("{}/{name}", store.folder().display()),
                    earlier.and_then(|earlier| earlier.tables.get(name)),
                );
                let rows =
                    Arc::new(Rows::new(owner, schema, stored.segments(), &files, &stored.key, before.map(Arc::as_ref)));
                // A live row may be a stored one that has moved.
                let is_primary = !stored.key.is_empty()
                    && live.is_none()
                    && stored.segments().all(|segment| stored.key.iter().all(|at| segment.chunks[*at].nulls == 0));
                let constraints = Constraints::new_unverified(
                    is_primary.then(|| Constraint::PrimaryKey(stored.key.clone())).into_iter().collect(),
                );
                tables.insert(name.clone(), Arc::clone(&rows));
                public.register_table(
                    name.to_ascii_lowercase(),
                    Arc::new(ModelTable { name: name.clone(), rows, live, constraints }),
                )?;
            }
        }
        folded.retain(|name| !distinct.contains(name));
        let catalog = MemoryCatalogProvider::new();
        catalog.register_schema("public", Arc::new(public))?;
        catalog.register_schema(
            system::SCHEMA,
            Arc::new(System { store: store.clone(), version: version.clone(), zone }),
        )?;
        let config = SessionConfig::new()
            .with_default_catalog_and_schema(CATALOG, "public")
            .with_create_default_catalog_and_schema(false)
            .with_information_schema(true)
            .with_target_partitions(resources.shared.threads)
            .with_extension(Arc::clone(&resources.shared));
        let state =
            semantics::state(zone, config, |builder| builder.with_runtime_env(Arc::clone(&resources.environment)))?;
        state.catalog_list().register_catalog(CATALOG.to_owned(), Arc::new(catalog));
        Ok(Self { state, store: store.clone(), version, files, tables, spellings, folded, plans: Mutex::default() })
    }

    pub fn version(&self) -> Option<u64> {
        self.version.as_ref().map(|version| version.manifest.number)
    }

    /// Names the table that is missing, and returns the folded names of the model's tables that the statement reads.
    fn check_tables(&self, references: Vec<TableReference>) -> Result<Vec<String>> {
        let own = references.iter().filter(|reference| reference.schema().is_none_or(|schema| schema == "public"));
        let own: Vec<String> = own
            .map(|reference| reference.table().to_owned())
            .filter(|name| !self.state.table_functions().contains_key(name) || self.spellings.contains_key(name))
            .collect();
        match (own.iter().find(|name| !self.spellings.contains_key(*name)), &self.version) {
            (None, _) => Ok(own),
            (Some(_), None) => Err(external(self.store.unrefreshed())),
            (Some(name), Some(version)) => {
                plan_err!(
                    "there is no table `{name}`: {}",
                    suggestion(name, version.manifest.tables.keys().map(String::as_str))
                )
            }
        }
    }

    /// Also says whether the plan holds for as long as the version does.
    async fn plan(&self, sql: &str, options: QueryOptions, state: &Arc<SessionState>) -> Result<(Planned, bool)> {
        let parse::Parsed { statement, written } = parse::parse(sql, |name| self.folded.contains(name))?;
        let tables = self.check_tables(state.resolve_table_references(&statement)?)?;
        let plan = state.statement_to_plan(statement).await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)
            .or_else(|_| plan_err!("{}", parse::READ_ONLY))?;
        let (plan, is_explained) = match plan {
            LogicalPlan::Explain(explain) => (Arc::unwrap_or_clone(explain.plan), true),
            other => (other, false),
        };
        let spelled = |(table, field): (Option<&TableReference>, &Arc<datafusion::arrow::datatypes::Field>)| {
            let name = field.name().split(NAME_END).next().unwrap_or_default();
            let own = table.map(TableReference::table).filter(|table| self.spellings.contains_key(*table));
            let stored = || {
                own.map_or_else(
                    || tables.iter().find_map(|table| self.spellings[table].get(name)),
                    |own| self.spellings[own].get(name),
                )
            };
            written.get(name).filter(|_| own.is_none()).or_else(stored).map_or(name, String::as_str).to_owned()
        };
        let (names, is_lasting) = (plan.schema().iter().map(spelled).collect(), is_lasting(&plan));
        let optimized = live::prune(state.optimize(&plan)?, state).await?;
        let plan =
            Rewriter { scope: if options.plain { Scope::Plain } else { Scope::Everything }, caches: !options.no_cache }
                .rewrite(optimized)?;
        Ok((Planned { plan, names, is_explained }, is_lasting))
    }

    async fn run(&self, sql: &str, options: QueryOptions, now: DateTime<Utc>) -> Result<(SchemaRef, BatchStream)> {
        let start = |is_light: bool| {
            let mut state = self.state.clone();
            if is_light {
                state.config_mut().options_mut().execution.target_partitions = 1;
            }
            state.mark_start_execution();
            state.execution_props_mut().query_execution_start_time = Some(now);
            Arc::new(state)
        };
        let key = (sql.to_owned(), options);
        let known = self.plans.lock().get(&key).cloned();
        let Planned { plan, names, is_explained } = match known {
            Some(planned) => planned,
            None => {
                let (planned, is_lasting) = self.plan(sql, options, &start(false)).await?;
                let mut plans = self.plans.lock();
                if plans.len() == PLANS_MAX {
                    plans.clear();
                }
                plans.extend((is_lasting && sql.len() <= PLANNED_SQL_BYTES_MAX).then(|| (key, planned.clone())));
                planned
            }
        };
        let state = start(is_light(&plan));
        let executable = physical(&plan, &state).await?;
        if is_explained {
            let column = |values: [String; 2]| Arc::new(StringArray::from_iter_values(values)) as ArrayRef;
            let plans = [plan.display_indent().to_string(), displayable(executable.as_ref()).indent(false).to_string()];
            let batch = RecordBatch::try_from_iter([
                ("plan_type", column(["logical_plan", "physical_plan"].map(str::to_owned))),
                ("plan", column(plans)),
            ])?;
            return Ok((batch.schema(), futures::stream::iter([Ok(batch)]).boxed()));
        }
        let fields = executable
            .schema()
            .fields()
            .iter()
            .zip(names)
            .map(|(field, name)| field.as_ref().clone().with_name(name))
            .collect::<Vec<_>>();
        let schema = Arc::new(Schema::new(fields));
        let renamed = Arc::clone(&schema);
        let batches = execute_stream(executable, state.task_ctx())?.map(move |batch| {
            let (_, columns, rows) = batch?.into_parts();
            Ok(batch_with(&renamed, columns, rows)?)
        });
        Ok((schema, batches.boxed()))
    }

    /// Runs one statement. The result keeps the version whole until it is dropped.
    pub async fn query(&self, sql: &str, options: QueryOptions, now: DateTime<Utc>) -> Result<Batches, Error> {
        let (schema, stream) = self.run(sql, options, now).await.map_err(from_datafusion)?;
        let pinned = self.version.clone();
        Ok(Batches { schema, stream: stream.map_err(from_datafusion).inspect(move |_| _ = &pinned).boxed() })
    }
}

/// Whether no node of the plan, or of its subqueries, passes `test`.
pub(crate) fn has_none(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> bool {
    let searched = plan.apply_with_subqueries(|node| {
        Ok(if test(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    searched.is_ok_and(|outcome| outcome != TreeNodeRecursion::Stop)
}

/// Whether the plan depends on nothing but the version: not on the time or chance, nor on the system tables.
pub(crate) fn is_lasting(plan: &LogicalPlan) -> bool {
    let varies = |expr: &Expr| {
        Ok(matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable))
    };
    has_none(plan, |node| match node {
        LogicalPlan::TableScan(scan) => ModelTable::of(scan).is_none(),
        _ => node.expressions().iter().any(|expr| expr.exists(varies).unwrap_or(true)),
    })
}

/// Whether the plan gives the same rows each time that it runs.
pub(crate) fn is_repeatable(plan: &LogicalPlan) -> bool {
    has_none(plan, |node| matches!(node, LogicalPlan::Limit(_)) || node.expressions().iter().any(Expr::is_volatile))
}
