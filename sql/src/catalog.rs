//! The schema `public`: a version's tables, and its views, which are planned when a query first names them.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use chrono_tz::Tz;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::{Constraint, Constraints, DataFusionError, Result, TableReference, plan_err};
use datafusion::datasource::ViewTable;
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::{LogicalPlan, TableType};
use parking_lot::Mutex;
use tidemill_model::graph::Definitions;
use tidemill_model::{Error, TableDef, measures, suggestion};
use tidemill_sources::Context;
use tidemill_storage::values::schema;
use tidemill_storage::{Files, Store, Version};

use crate::error::{external, from_datafusion};
use crate::functions::Functions;
use crate::live::{Live, Sources};
use crate::parse::{self, Spellings};
use crate::security::Guard;
use crate::syntax::NAME_END;
use crate::table::{self, ModelTable, Rows};

/// Everything is found by its folded name.
#[derive(Debug)]
pub(crate) struct Catalog {
    pub store: Store,
    pub version: Option<Arc<Version>>,
    pub tables: HashMap<String, ModelTable>,
    /// Each view's name as it is spelled, and its query.
    pub views: HashMap<String, (String, String)>,
    pub functions: Functions,
    /// For each table and planned view, the columns that SQL sees folded.
    spellings: Mutex<HashMap<String, Spellings>>,
    /// The stored names, as they are spelled, that SQL sees folded.
    pub folded: HashSet<String>,
    planned: Mutex<HashMap<String, Arc<dyn TableProvider>>>,
    /// The session holds the catalog.
    pub state: OnceLock<Weak<SessionState>>,
    /// Set for a viewer who does not see everything.
    pub guard: Option<Guard>,
}

/// A statement's plan, before it is analyzed.
pub(crate) struct Logical {
    pub plan: LogicalPlan,
    /// The names to give its columns.
    pub names: Vec<String>,
    pub is_explained: bool,
}

impl Catalog {
    /// What an `earlier` catalog has opened stays open.
    pub fn new(
        store: &Store,
        version: Option<Arc<Version>>,
        files: &Arc<Files>,
        context: &Context,
        zone: Tz,
        earlier: Option<&Self>,
    ) -> tidemill_model::Result<Self> {
        let (tables, views, functions, spellings, folded, planned, state) = Default::default();
        let mut catalog = Self {
            store: store.clone(),
            version: version.clone(),
            tables,
            views,
            functions,
            spellings,
            folded,
            planned,
            state,
            guard: None,
        };
        let Some(manifest) = version.as_ref().map(|version| &version.manifest) else { return Ok(catalog) };
        let (sources, mut distinct) = (Arc::new(Sources::new(&manifest.model, context.clone())), HashSet::new());
        for (name, stored) in &manifest.tables {
            let (schema, key) = (table::folded(&schema(&stored.columns, zone.name())), name.to_ascii_lowercase());
            let mut own = Spellings::new();
            for (field, column) in schema.fields().iter().zip(&stored.columns) {
                if *field.name() == column.name {
                    distinct.insert(column.name.clone());
                } else {
                    own.insert(field.name().clone(), column.name.clone());
                }
            }
            let added = stored.definition.lookups.keys().chain(stored.definition.calculated.keys());
            own.extend(added.map(|name| (name.to_ascii_lowercase(), name.clone())));
            catalog.folded.extend(own.values().cloned().chain([name.clone()]));
            catalog.spellings.get_mut().insert(key.clone(), own);
            let live = stored
                .definition
                .has_live_rows()
                .then(|| Live::new(name, stored, &sources).map(Arc::new))
                .transpose()?;
            let owner = store.place(name);
            let before = earlier.and_then(|earlier| earlier.tables.get(&key)).map(|table| table.rows.as_ref());
            let rows = Arc::new(Rows::new(owner, schema, stored.segments(), files, &stored.key, before));
            // A live row may be a stored one that has moved.
            let is_primary = !stored.key.is_empty()
                && live.is_none()
                && stored.segments().all(|segment| stored.key.iter().all(|at| segment.chunks[*at].nulls == 0));
            let constraints = Constraints::new_unverified(Vec::from_iter(
                is_primary.then(|| Constraint::PrimaryKey(stored.key.clone())),
            ));
            catalog.tables.insert(key, ModelTable { name: name.clone(), rows, live, constraints });
        }
        let Definitions { views, functions, .. } = Definitions::of(&manifest.model)?;
        catalog.folded.extend(views.keys().cloned());
        catalog.folded.retain(|name| !distinct.contains(name) && *name != name.to_ascii_lowercase());
        catalog.views = views.into_iter().map(|(name, (sql, _))| (name.to_ascii_lowercase(), (name, sql))).collect();
        catalog.functions = functions;
        Ok(catalog)
    }

    /// This catalog without what `guard` hides.
    pub fn guarded(&self, guard: Guard) -> Self {
        let (mut tables, mut views, hidden) = (self.tables.clone(), self.views.clone(), &guard.policy.hidden);
        tables.retain(|name, _| !hidden.contains(name));
        views.retain(|name, _| !hidden.contains(name));
        Self {
            store: self.store.clone(),
            version: self.version.clone(),
            tables,
            views,
            functions: self.functions.clone(),
            spellings: Mutex::new(self.spellings.lock().clone()),
            folded: self.folded.clone(),
            planned: Mutex::default(),
            state: OnceLock::new(),
            guard: Some(guard),
        }
    }

    pub fn model(&self) -> Option<&tidemill_model::Model> {
        self.guard
            .as_ref()
            .map(|guard| &guard.model)
            .or(self.version.as_ref().map(|version| &version.manifest.model))
            .map(|model| &**model)
    }

    pub fn state(&self) -> Result<Arc<SessionState>> {
        self.state.get().and_then(Weak::upgrade).ok_or_else(|| external(Error::bug("a catalog outlived its session")))
    }

    pub fn definition(&self, table: &ModelTable) -> Option<&TableDef> {
        Some(&self.version.as_ref()?.manifest.tables.get(&table.name)?.definition)
    }

    /// The names of the tables and then of the views, as they are spelled.
    pub fn names(&self) -> Vec<&str> {
        let mut tables: Vec<&str> = self.tables.values().map(|table| table.name.as_str()).collect();
        let mut views: Vec<&str> = self.views.values().map(|(name, _)| name.as_str()).collect();
        [&mut tables, &mut views].into_iter().for_each(|names| names.sort_unstable());
        [tables, views].concat()
    }

    pub fn require(&self, name: &str) -> Result<()> {
        match &self.version {
            _ if self.table_exist(name) => Ok(()),
            None => Err(external(self.store.unrefreshed())),
            Some(version)
                if self.guard.is_none()
                    && version.manifest.model.tables.keys().any(|own| own.eq_ignore_ascii_case(name)) =>
            {
                plan_err!("table `{name}` has not been loaded yet; refresh it")
            }
            Some(_) => plan_err!("there is no table `{name}`: {}", suggestion(name, self.names())),
        }
    }

    pub async fn plan(&self, sql: &str, state: &SessionState) -> Result<Logical> {
        let expanded = self.model().map_or(Ok(sql.into()), |model| measures::expand(model, sql));
        let parse::Parsed { statement, written } = parse::parse(
            &expanded.map_err(DataFusionError::Plan)?,
            |name| self.folded.contains(name),
            &self.functions,
        )?;
        let references = state.resolve_table_references(&statement)?;
        let own = references.iter().filter(|reference| reference.schema().is_none_or(|schema| schema == "public"));
        let tables: Vec<&str> = own
            .map(TableReference::table)
            .filter(|name| !state.table_functions().contains_key(*name) || self.table_exist(name))
            .collect();
        tables.iter().try_for_each(|name| self.require(name))?;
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
        if is_explained && self.guard.is_some() {
            return Err(external(Error::denied("EXPLAIN would tell of rows that your role does not see")));
        }
        let spellings = self.spellings.lock();
        let spelled = |(table, field): (Option<&TableReference>, &Arc<datafusion::arrow::datatypes::Field>)| {
            let name = field.name().split(NAME_END).next().unwrap_or_default();
            let own = table.and_then(|table| spellings.get(table.table()));
            let stored = || {
                own.map_or_else(
                    || tables.iter().find_map(|table| spellings.get(*table)?.get(name)),
                    |own| own.get(name),
                )
            };
            written.get(name).filter(|_| own.is_none()).or_else(stored).map_or(name, String::as_str).to_owned()
        };
        Ok(Logical { names: plan.schema().iter().map(spelled).collect(), plan, is_explained })
    }

    async fn view(&self, name: &str, sql: &str) -> Result<LogicalPlan> {
        let Logical { plan, names, .. } = self.plan(sql, &*self.state()?).await?;
        crate::session::check_distinct(&names).map_err(external)?;
        let fields = plan.schema().fields().iter().map(|field| field.name().clone());
        self.spellings.lock().insert(name.to_owned(), fields.zip(names).collect());
        Ok(plan)
    }
}

#[async_trait]
impl SchemaProvider for Catalog {
    fn table_names(&self) -> Vec<String> {
        self.names().into_iter().map(str::to_ascii_lowercase).collect()
    }

    fn table_exist(&self, name: &str) -> bool {
        self.tables.contains_key(name) || self.views.contains_key(name)
    }

    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        Ok(self
            .table_exist(name)
            .then(|| if self.views.contains_key(name) { TableType::View } else { TableType::Base }))
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if let Some(known) = self.planned.lock().get(name) {
            return Ok(Some(Arc::clone(known)));
        }
        let (plan, place) = match (self.tables.get(name), self.views.get(name)) {
            (Some(table), _)
                if self.definition(table).is_some_and(TableDef::has_added_columns)
                    || self.guard.as_ref().is_some_and(|guard| guard.touches(name)) =>
            {
                (self.with_added_columns(table).await, format!("table `{}`", table.name))
            }
            (Some(table), _) => return Ok(Some(Arc::new(table.clone()))),
            (None, Some((spelled, sql))) => {
                let hidden = || external(Error::denied("it uses something that your role does not see"));
                let plan =
                    self.view(name, sql).await.map_err(|error| if self.guard.is_some() { hidden() } else { error });
                (plan, format!("view `{spelled}`"))
            }
            (None, None) => return Ok(None),
        };
        let plan = plan.map_err(|error| external(from_datafusion(error).within(place)))?;
        let view: Arc<dyn TableProvider> = Arc::new(ViewTable::new(plan, None));
        self.planned.lock().insert(name.to_owned(), Arc::clone(&view));
        Ok(Some(view))
    }
}
