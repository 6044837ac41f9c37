//! Calculated columns and lookups, as a plan over the stored table. They are never stored, so they cannot be stale,
//! and they cover live and archived rows alike.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::{Column, Constraint, Constraints, DFSchema, JoinType, Result, TableReference, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::{find_aggregate_exprs, find_window_exprs};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, try_cast};
use datafusion::prelude::SessionConfig;
use datafusion::sql::sqlparser::ast::ExprWithAlias;
use tidemill_model::{Error, Lookup, graph, suggestion};

use crate::catalog::Catalog;
use crate::error::{external, from_datafusion};
use crate::table::ModelTable;
use crate::{parse, semantics};

pub(crate) fn scan(name: &str, table: Arc<dyn TableProvider>) -> Result<LogicalPlanBuilder> {
    LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(table), None)
}

/// The position of a column that the model file names.
pub(crate) fn position(schema: &DFSchema, name: &str) -> Result<usize> {
    let names = || schema.fields().iter().map(|field| field.name().as_str());
    let found = names().position(|own| own == name).or_else(|| names().position(|own| own.eq_ignore_ascii_case(name)));
    found.map_or_else(|| plan_err!("there is no column `{name}`: {}", suggestion(name, names())), Ok)
}

pub(crate) fn column(schema: &DFSchema, name: &str) -> Result<Expr> {
    Ok(Expr::Column(Column::from(schema.qualified_field(position(schema, name)?))))
}

/// Labels each instant with `zone`, which casts to dates and the like then go by.
pub(crate) fn labelled(plan: LogicalPlanBuilder, zone: &str) -> Result<LogicalPlanBuilder> {
    let columns = plan.schema().iter().map(|(table, field)| {
        let own = Expr::Column(Column::from((table, field)));
        match field.data_type() {
            DataType::Timestamp(unit, Some(_)) => {
                cast(own, DataType::Timestamp(*unit, Some(zone.into()))).alias(field.name())
            }
            _ => own,
        }
    });
    let columns: Vec<Expr> = columns.collect();
    plan.project(columns)
}

impl Catalog {
    fn calculated(&self, sql: &str, schema: &DFSchema, state: &SessionState) -> Result<Expr> {
        let expr = parse::expression(sql, |name| self.folded.contains(name), &self.functions)?;
        let expr = state.create_logical_expr_from_sql_expr(ExprWithAlias { expr, alias: None }, schema)?;
        if !(find_aggregate_exprs([&expr]).is_empty() && find_window_exprs([&expr]).is_empty()) || expr.is_volatile() {
            return plan_err!("it must depend on its own row alone; use a derived table");
        }
        Ok(expr)
    }

    /// The rows that `lookup` looks in.
    async fn looked_in(&self, own: &ModelTable, lookup: &Lookup) -> Result<LogicalPlanBuilder> {
        let name = lookup.table.to_ascii_lowercase();
        self.require(&name)?;
        let wanted = || lookup.to().iter().chain(&lookup.column);
        let stored = self.tables.get(&name).filter(|table| {
            let has = |column: &String| {
                table.rows.schema.fields().iter().any(|field| field.name().eq_ignore_ascii_case(column))
            };
            table.name == own.name || wanted().all(has)
        });
        let Some(stored) = stored else {
            return scan(&name, self.table(&name).await?.ok_or_else(|| external(Error::bug("a table is gone")))?);
        };
        if self.guard.as_ref().is_some_and(|guard| guard.touches(&name)) {
            return self.visible(stored).await;
        }
        // Each refresh proves this, and with it the optimizer drops a lookup that a query does not use.
        let schema = DFSchema::try_from(Arc::clone(&stored.rows.schema))?;
        let unique = lookup.to().iter().map(|name| position(&schema, name)).collect::<Result<_>>()?;
        let constraints = Constraints::new_unverified(vec![Constraint::Unique(unique)]);
        scan(&name, Arc::new(ModelTable { constraints, ..stored.clone() }))
    }

    async fn look_up(
        &self,
        own: &ModelTable,
        plan: LogicalPlanBuilder,
        name: &str,
        lookup: &Lookup,
    ) -> Result<(LogicalPlanBuilder, Expr)> {
        let lookup =
            &Lookup { column: Some(lookup.column.clone().unwrap_or_else(|| name.to_owned())), ..lookup.clone() };
        let other = self.looked_in(own, lookup).await?.alias(TableReference::bare(format!("lookup {name}")))?;
        let value = column(other.schema(), lookup.column.as_deref().unwrap_or(name))?;
        let mut conditions = Vec::new();
        for (on, to) in lookup.on.iter().zip(lookup.to()) {
            let kind = |schema: &DFSchema, name| position(schema, name).map(|at| schema.field(at).data_type().clone());
            let (ours, theirs) = (kind(plan.schema(), on)?, kind(other.schema(), to)?);
            // The keys that are looked in keep their type: as numbers, '1' and '01' would be one key twice.
            let own = column(plan.schema(), on)?;
            let own =
                if ours == theirs || ours.is_numeric() && theirs.is_numeric() { own } else { try_cast(own, theirs) };
            conditions.push(own.eq(column(other.schema(), to)?));
        }
        Ok((plan.join_on(other.build()?, JoinType::Left, conditions)?, value))
    }

    pub async fn with_added_columns(&self, table: &ModelTable) -> Result<LogicalPlan> {
        let name = table.name.to_ascii_lowercase();
        let mut plan = self.visible(table).await?;
        let (Some(definition), Some(version), session) = (self.definition(table), &self.version, self.state()?) else {
            return plan.build();
        };
        // A column's values are the same for every client, whatever zone its connection is in.
        let (zone, asked) = (version.manifest.model.time_zone, session.config_options().execution.time_zone.clone());
        let asked = asked.filter(|asked| asked != zone.name());
        let state = match asked {
            Some(_) => Arc::new(semantics::state(zone, SessionConfig::new(), |builder| builder)?),
            None => session,
        };
        for added in graph::added_columns(definition).map_err(|fault| external(fault.into()))? {
            if asked.is_some() {
                plan = labelled(plan, zone.name())?.alias(TableReference::bare(name.clone()))?;
            }
            let (lookup, columns) = (definition.lookups.get(added), plan.schema().columns());
            let earlier = self.guard.as_ref().map(|guard| (guard.policy.hides(&name, added), plan.clone()));
            let extended = async {
                if position(plan.schema(), added).is_ok() {
                    return plan_err!("the table has a column of that name already");
                }
                let (plan, value) = match lookup {
                    Some(lookup) => self.look_up(table, plan, added, lookup).await?,
                    None => self
                        .calculated(&definition.calculated[added], plan.schema(), &state)
                        .map(|value| (plan, value))?,
                };
                let value = value.alias(added.to_ascii_lowercase());
                plan.project(columns.into_iter().map(Expr::Column).chain([value]))?
                    .alias(TableReference::bare(name.clone()))
            };
            let what = if lookup.is_some() { "lookup" } else { "calculated column" };
            plan = match (extended.await, earlier) {
                // What is computed from something hidden is hidden too.
                (Err(_), Some((_, earlier))) | (_, Some((true, earlier))) => earlier,
                (outcome, _) => outcome
                    .map_err(|error| external(from_datafusion(error).within(format_args!("{what} `{added}`"))))?,
            };
        }
        if let Some(asked) = asked {
            let analyzed = state.analyzer().execute_and_check(plan.build()?, state.config_options(), |_, _| {})?;
            plan = labelled(LogicalPlanBuilder::new(analyzed), &asked)?;
        }
        plan.build()
    }
}
