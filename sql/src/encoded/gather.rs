//! Decodes the rows that passed, and has DataFusion compute expressions on them.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Column, DFSchema, Result, internal_datafusion_err};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use tidemill_storage::SegmentReader;
use tidemill_storage::encoding::Picks;
use tidemill_storage::values::batch_with;

use super::compile::{Compiler, Environment};
use super::cursor::{ALWAYS, Cursor};
use crate::error::external;

/// Expressions, ready to be evaluated on the columns that they use.
pub(super) struct Formulas {
    pub columns: Vec<Column>,
    schema: SchemaRef,
    exprs: Vec<Arc<dyn PhysicalExpr>>,
}

impl Formulas {
    pub fn new(exprs: &[Expr], environment: &Environment) -> Result<Self> {
        let columns: Vec<Column> =
            exprs.iter().flat_map(Expr::column_refs).cloned().collect::<BTreeSet<_>>().into_iter().collect();
        let fields = columns.iter().map(|column| {
            environment
                .schema
                .qualified_field_from_column(column)
                .map(|(table, field)| (table.cloned(), Arc::clone(field)))
        });
        let schema = DFSchema::new_with_metadata(fields.collect::<Result<_>>()?, Default::default())?;
        let physical = |expr| {
            create_physical_expr(expr, &schema, environment.setting.state.execution_props(), &Default::default())
        };
        Ok(Self {
            exprs: exprs.iter().map(physical).collect::<Result<_>>()?,
            schema: Arc::clone(schema.inner()),
            columns,
        })
    }

    pub fn evaluate(&self, arrays: Vec<ArrayRef>, rows: usize) -> Result<Vec<ArrayRef>> {
        let batch = batch_with(&self.schema, arrays, rows)?;
        self.exprs.iter().map(|expr| expr.evaluate(&batch)?.into_array(rows)).collect()
    }
}

enum Input {
    Own(usize),
    /// The position of the coder in the projection's list, and the column's value for each code.
    Joined(usize, ArrayRef),
}

pub(super) struct Projection {
    formulas: Formulas,
    inputs: Vec<Input>,
    coders: Vec<usize>,
}

impl Compiler<'_> {
    pub fn projection(&mut self, exprs: &[Expr]) -> Result<Projection> {
        let (formulas, mut coders, mut inputs) = (Formulas::new(exprs, &self.environment)?, Vec::new(), Vec::new());
        for column in &formulas.columns {
            inputs.push(match self.own_column(column) {
                Some(own) => Input::Own(own),
                None => {
                    let (coder, values) = self
                        .joined_column(column)
                        .ok_or_else(|| internal_datafusion_err!("{column} is not exported"))?;
                    Input::Joined(crate::measures::position(&mut coders, coder), values)
                }
            });
        }
        self.decodes = true;
        Ok(Projection { formulas, inputs, coders })
    }
}

impl Projection {
    /// The expressions' values for the chosen rows.
    pub fn evaluate(&self, cursor: &mut Cursor<'_>) -> Result<Vec<ArrayRef>> {
        let mut gather = Gather::new(self);
        gather.push_chosen(cursor)?;
        gather.finish(cursor.reader())
    }
}

/// Collects rows of one segment, so that they are decoded together.
pub(super) struct Gather<P> {
    projection: P,
    picks: Picks,
    codes: Vec<Vec<u32>>,
}

impl<P: std::ops::Deref<Target = Projection>> Gather<P> {
    pub fn new(projection: P) -> Self {
        Self { picks: Picks::default(), codes: vec![Vec::new(); projection.coders.len()], projection }
    }

    pub fn len(&self) -> usize {
        self.picks.len()
    }

    /// Adds the rows that pass.
    pub fn push(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        cursor.thin(ALWAYS);
        self.push_chosen(cursor)
    }

    fn push_chosen(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        match cursor.rows() {
            Some(rows) => self.picks.push_some(cursor.block, rows.iter().copied()),
            None => self.picks.push_whole(cursor.block, cursor.len),
        }
        for (coder, codes) in self.projection.coders.iter().zip(&mut self.codes) {
            match cursor.code(*coder)? {
                Some(code) => codes.resize(self.picks.len(), code),
                None => codes.extend_from_slice(cursor.codes(*coder)),
            }
        }
        Ok(())
    }

    pub fn finish(&mut self, reader: &SegmentReader) -> Result<Vec<ArrayRef>> {
        let codes: Vec<UInt32Array> = self.codes.iter_mut().map(|codes| std::mem::take(codes).into()).collect();
        let arrays = self.projection.inputs.iter().map(|input| match input {
            Input::Own(column) => reader.chunk(*column).and_then(|chunk| chunk.decode(&self.picks)).map_err(external),
            Input::Joined(coder, values) => Ok(take(values, &codes[*coder], None)?),
        });
        let outputs = self.projection.formulas.evaluate(arrays.collect::<Result<_>>()?, self.picks.len());
        self.picks.clear();
        outputs
    }
}
