//! What must hold before anything is published: all SQL of the model plans, calculated columns compute,
//! each lookup has one row to find, and no check returns a row.

use std::collections::{BTreeMap, HashSet};

use arrow::array::RecordBatch;
use tidemill_model::graph::Kind;
use tidemill_model::syntax::{identifier, sql_name};
use tidemill_model::{Error, ErrorKind, Result, TableMode};
use tidemill_storage::manifest::{Segment, Table, Tables};

use crate::journal::within;
use crate::run::Running;
use crate::transform::Scope;

const SHOWN_ROWS_MAX: usize = 3;

/// For each check that has passed, the digest of its inputs.
pub(crate) type Passed = BTreeMap<String, String>;

fn left_out(error: Error) -> Error {
    Error::new(error.kind(), format!("this run leaves it out, and would break it for later runs: {error}"))
}

fn shown(batch: &RecordBatch) -> Result<String> {
    let texts = tidemill_sql::output::formatters(batch).map_err(Error::bug)?;
    let row = |row: usize| {
        let values = batch.schema_ref().fields().iter().zip(&texts);
        let values = values.map(|(field, text)| {
            format!("{} = {:.80}", field.name(), text.value(row).try_to_string().unwrap_or_default())
        });
        format!("({})", values.collect::<Vec<_>>().join(", "))
    };
    Ok((0..batch.num_rows().min(SHOWN_ROWS_MAX)).map(row).collect::<Vec<_>>().join(", "))
}

impl Running<'_> {
    /// Whether `sql` had to be run, and if it returned rows, the first of them.
    pub fn offending_rows(
        &self,
        scope: &Scope<'_>,
        key: String,
        sql: &str,
        passed: &mut Passed,
    ) -> Result<(bool, Option<String>)> {
        let digest = scope.digest(sql)?;
        let is_known =
            digest.is_some() && digest.as_ref() == self.published.and_then(|manifest| manifest.passed.get(&key));
        passed.extend(digest.map(|digest| (key, digest)));
        if is_known {
            return Ok((false, None));
        }
        let first = scope.start(sql)?.1.find(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        Ok((true, first.map(|batch| shown(&batch?)).transpose()?))
    }

    pub fn check_unique(
        &self,
        scope: &Scope<'_>,
        name: &str,
        columns: &[String],
        user: &str,
        passed: &mut Passed,
    ) -> Result<()> {
        let (table, schema) = (sql_name(name), scope.describe(&format!("SELECT * FROM {}", sql_name(name)))?);
        let spelled = |name: &String| {
            identifier(
                schema
                    .fields()
                    .iter()
                    .map(|field| field.name())
                    .find(|own| own.eq_ignore_ascii_case(name))
                    .unwrap_or(name),
            )
        };
        let columns: Vec<String> = columns.iter().map(spelled).collect();
        let (list, filled) = (columns.join(", "), columns.join(" IS NOT NULL AND "));
        let sql = format!("SELECT {list} FROM {table} WHERE {filled} IS NOT NULL GROUP BY {list} HAVING count(*) > 1");
        match self.offending_rows(scope, format!("unique {table} {list}"), &sql, passed)?.1 {
            Some(rows) => Err(Error::new(
                ErrorKind::CheckFailed,
                format!("`{name}` has several rows with {rows}, and {user} needs one"),
            )),
            None => Ok(()),
        }
    }

    /// Computes the calculated columns of the rows that are new, or of all if the columns are.
    fn compute_added_columns(&self, name: &str, table: &Table, tables: &Tables) -> Result<()> {
        let before = self.published.and_then(|manifest| manifest.tables.get(name));
        let is_alike =
            |before: &&Table| before.definition == before.definition.with_added_columns_of(&table.definition);
        let inputs = self.choice.graph.relation(name).map(|at| self.choice.inputs(at)).unwrap_or_default();
        // Calculated columns also go by the model's functions, and by the values that are looked up.
        let is_unmoved = self.published.is_some_and(|old| {
            let rows = |tables: &Tables, name: &String| {
                Vec::from_iter(tables.get(name).into_iter().flat_map(Table::segments).map(Segment::content))
            };
            let looked_in = inputs.iter().filter(|_| !table.definition.lookups.is_empty());
            (&old.model.scripts, &old.model.views) == (&self.choice.model.scripts, &self.choice.model.views)
                && looked_in.into_iter().all(|input| rows(&old.tables, input) == rows(tables, input))
        });
        let known: HashSet<u128> = before
            .filter(|before| is_unmoved && is_alike(before))
            .into_iter()
            .flat_map(Table::segments)
            .map(|segment| segment.content_of(0..segment.chunks.len()))
            .collect();
        let mut new = table.clone();
        new.partitions
            .iter_mut()
            .for_each(|partition| partition.segments.retain(|segment: &Segment| !known.contains(&segment.content())));
        let is_edited = before.map_or(table.definition.has_added_columns(), |before| !is_alike(&before));
        if !is_edited && (new.rows() == 0 || table.definition.calculated.is_empty()) {
            return Ok(());
        }
        self.journal.step(name, "transform", |task| {
            let edit = is_edited && before.is_some();
            task.did(
                "transform",
                if edit {
                    "its calculated columns or lookups changed"
                } else {
                    "calculated columns of new rows or values"
                },
            );
            new.definition.mode = TableMode::Import;
            new.definition.incremental = None;
            task.add_rows(new.rows() as usize);
            let inputs = inputs.into_iter().filter_map(|name| Some((name.clone(), tables.get(name)?.clone())));
            let scope = self.queries.on(
                &self.choice.model,
                inputs.chain([(name.to_owned(), new)]).collect(),
                &self.options.cancel,
            )?;
            for column in table.definition.calculated.keys() {
                let sql = format!("SELECT count({}) FROM {}", sql_name(column), sql_name(name));
                scope
                    .start(&sql)
                    .and_then(|(_, mut batches)| batches.try_for_each(|batch| batch.map(drop)))
                    .map_err(within("calculated column", column))?;
            }
            Ok(())
        })
    }

    /// Returns the checks that have passed.
    pub fn check_all(&self, tables: &Tables) -> Result<Passed> {
        let (choice, mut passed) = (self.choice, Passed::new());
        let definitions = &choice.graph.definitions;
        let has_columns = |table: &Table| table.definition.has_added_columns();
        let had_columns = self.published.is_some_and(|manifest| manifest.tables.values().any(has_columns));
        if definitions.views.is_empty()
            && definitions.exports.is_empty()
            && choice.model.checks.is_empty()
            && choice.model.relationships.is_empty()
            && choice.model.measures.is_empty()
            && choice.model.roles.is_empty()
            && choice.derived.len() == tables.values().filter(|table| table.definition.is_derived()).count()
            && !tables.values().any(has_columns)
            && !had_columns
        {
            return Ok(passed);
        }
        let scope = self.queries.on(&choice.model, tables.clone(), &self.options.cancel)?;
        for (name, table) in tables {
            if has_columns(table) {
                scope.describe(&format!("SELECT * FROM {}", sql_name(name)))?;
            }
            for (column, lookup) in &table.definition.lookups {
                self.check_unique(&scope, &lookup.table, lookup.to(), "a lookup", &mut passed)
                    .map_err(within("lookup", column))
                    .map_err(within("table", name))?;
            }
            self.compute_added_columns(name, table, tables)?;
        }
        let is_reshaped = self.published.is_none_or(|manifest| {
            manifest.model != choice.model
                || tables
                    .iter()
                    .any(|(name, table)| manifest.tables.get(name).is_none_or(|old| old.columns != table.columns))
        });
        self.check_semantics(&scope, tables, is_reshaped, &mut passed)?;
        for (at, node) in choice.graph.nodes.iter().enumerate().filter(|(_, node)| node.kind >= Kind::Derived) {
            let (name, inputs) = (&node.name, choice.inputs(at));
            let missing = inputs.iter().find(|input| !tables.contains_key(**input));
            let can_be_planned =
                missing.is_none() && is_reshaped && !(self.options.load_only && self.published.is_none());
            match node.kind {
                Kind::Check => self.journal.step(name, "check", |task| {
                    if let Some(input) = missing.or_else(|| inputs.iter().find(|input| choice.behind.contains(**input)))
                    {
                        task.did("skipped", format!("this run leaves out table `{input}`"));
                        return if can_be_planned {
                            scope.describe(&choice.model.checks[name].sql).map(drop).map_err(left_out)
                        } else {
                            Ok(())
                        };
                    }
                    match self.offending_rows(
                        &scope,
                        format!("check {name}"),
                        &choice.model.checks[name].sql,
                        &mut passed,
                    )? {
                        (_, Some(rows)) => {
                            task.did("failed", "it returned rows");
                            return Err(Error::new(
                                ErrorKind::CheckFailed,
                                format!("it returned rows, so nothing was published: {rows}"),
                            ));
                        }
                        (true, None) => task.did("passed", "it returned no rows"),
                        (false, None) => task.did("skipped", "its inputs have not changed"),
                    }
                    Ok(())
                })?,
                _ if !can_be_planned => {}
                Kind::Derived if choice.derived.contains(name) || !tables.contains_key(name) => {}
                Kind::Derived => {
                    let sql = choice.model.tables[name].sql.as_deref().unwrap_or_default();
                    scope.describe(sql).map_err(left_out).map_err(within("table", name))?;
                }
                Kind::View => drop(scope.describe(&format!("SELECT * FROM {}", sql_name(name)))?),
                _ => {
                    let mut exports = definitions.exports.get(name).into_iter().flatten();
                    exports
                        .try_for_each(|export| scope.describe(&export.sql).map(drop))
                        .map_err(within("script", name))?;
                }
            }
        }
        Ok(passed)
    }
}
