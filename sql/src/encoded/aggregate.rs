//! Groups: an array indexed by the combined code where that is small enough, else a hash table on it.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::GroupValues;
use tidemill_storage::SegmentReader;
use tidemill_storage::values::batch_with;

use super::BATCH_ROWS;
use super::accumulate::{Cells, Outcome};
use super::cache::Results;
use super::compile::{Compiler, Environment, THIN_FOR_LOOKUPS, THIN_FOR_VECTORS};
use super::cursor::{ALWAYS, Cursor, Values};
use super::distinct::{Counted, Seen};
use super::gather::Projection;
use super::kernels::{self, Lanes};
use super::keys::{Keys, interner};
use super::program::{IntMap, Sink};
use crate::measures::Partial;

/// An array of up to this many groups is always used; a larger one only if there are rows to fill it.
const SMALL_ARRAY_GROUPS: f64 = 16_384.0;
const GROUPS_PER_ROW_MAX: f64 = 3.0;
const ARRAY_CELLS_MAX: u64 = 1 << 28;
/// Up to this many cells are kept four times, so that neighbouring rows seldom wait for each other's stores.
const COPIED_CELLS_MAX: usize = 512;
const COPIES: usize = 4;
/// Leaves room in a combined code for the number of the uncoded keys.
const COMBINATIONS_MAX: u64 = 1 << 62;
const COMBINATIONS_MAX_WITH_UNCODED: u64 = 1 << 31;

enum Finish {
    Cells(Outcome),
    Distinct(usize),
}

struct Layout {
    keys: Keys,
    /// The keys that have no code, and their types.
    uncoded: Option<(Projection, Vec<DataType>)>,
    is_array: bool,
    copies: usize,
    cells: Cells,
    counted: Vec<Counted>,
    results: Vec<Finish>,
    /// Whether failed rows must be removed before anything is computed.
    needs_thinning: bool,
}

/// One thread's groups.
struct Groups {
    layout: Arc<Layout>,
    environment: Arc<Environment>,
    /// In an array, the groups' copies and then one more group for the rows that failed.
    cells: Vec<i64>,
    numbers: IntMap<u32>,
    /// The combined code of each numbered group.
    codes: Vec<i64>,
    interner: Option<Box<dyn GroupValues>>,
    seen: Vec<Seen>,
    reserved_bytes: usize,
    /// Lent out while a block is added, so that no shared count of references is touched.
    lent: Option<(Arc<Layout>, Box<Lanes<u32>>)>,
    vectors: Vec<Values>,
    interned: Vec<usize>,
}

impl Layout {
    fn new(compiler: &mut Compiler<'_>, partial: &Partial, schema: &SchemaRef) -> Result<Self> {
        let mut keys = compiler.keys(&partial.groups, COMBINATIONS_MAX);
        if !keys.uncoded.is_empty() && keys.combinations > COMBINATIONS_MAX_WITH_UNCODED {
            keys = compiler.keys(&partial.groups, COMBINATIONS_MAX_WITH_UNCODED);
        }
        let (exprs, types): (Vec<_>, _) =
            keys.uncoded.iter().map(|at| (partial.groups[*at].clone(), schema.field(*at).data_type().clone())).unzip();
        let uncoded =
            (!exprs.is_empty()).then(|| compiler.projection(&exprs)).transpose()?.map(|projection| (projection, types));
        let (mut cells, mut distinct, mut results) = (Cells::default(), Vec::new(), Vec::new());
        for measure in &partial.measures {
            results.push(if measure.is_distinct {
                Finish::Distinct(distinct.len())
            } else {
                Finish::Cells(cells.add(measure, compiler)?)
            });
            distinct.extend(measure.is_distinct.then_some(&measure.argument));
        }
        let array_cells = keys.combinations.saturating_mul(cells.stride() as u64);
        let is_filled =
            keys.combinations as f64 <= SMALL_ARRAY_GROUPS.max(compiler.estimated_rows() * GROUPS_PER_ROW_MAX);
        let is_array = uncoded.is_none() && is_filled && array_cells <= ARRAY_CELLS_MAX;
        let counted = distinct
            .into_iter()
            .map(|expr| compiler.counted(expr, is_array.then_some(keys.combinations)))
            .collect::<Result<Vec<_>>>()?;
        let copies = if is_array && counted.is_empty() && array_cells <= COPIED_CELLS_MAX as u64 { COPIES } else { 1 };
        Ok(Self {
            needs_thinning: compiler.decodes || !is_array || !counted.is_empty(),
            keys,
            uncoded,
            is_array,
            copies,
            cells,
            counted,
            results,
        })
    }

    /// The cells of one copy of the array.
    fn array_cells(&self) -> usize {
        if self.is_array { self.keys.combinations as usize * self.cells.stride() } else { 0 }
    }
}

impl Groups {
    fn new(layout: &Arc<Layout>, environment: &Arc<Environment>) -> Result<Self> {
        let cells = layout.array_cells() * layout.copies + if layout.is_array { layout.cells.stride() } else { 0 };
        environment.memory.try_grow(cells * 8)?;
        Ok(Self {
            layout: Arc::clone(layout),
            environment: Arc::clone(environment),
            cells: vec![0; cells],
            numbers: IntMap::default(),
            codes: Vec::new(),
            interner: layout.uncoded.as_ref().map(|(_, types)| interner(types.iter().cloned())).transpose()?,
            seen: layout
                .counted
                .iter()
                .map(|counted| counted.start(layout.keys.combinations as usize, environment))
                .collect::<Result<_>>()?,
            reserved_bytes: 0,
            lent: None,
            vectors: Vec::new(),
            interned: Vec::new(),
        })
    }

    /// Numbers the groups of `codes`, and makes room for the new ones.
    fn number(&mut self, codes: &[i64], out: &mut [u32]) -> Result<()> {
        let mut last = None;
        for (out, code) in out.iter_mut().zip(codes) {
            *out = match last {
                Some((known, number)) if known == *code => number,
                _ => *self.numbers.entry(*code).or_insert_with(|| {
                    self.codes.push(*code);
                    self.codes.len() as u32 - 1
                }),
            };
            last = Some((*code, *out));
        }
        let cells = self.codes.len() * self.layout.cells.stride();
        if cells > i32::MAX as usize {
            return exec_err!("too many groups");
        }
        self.cells.resize(cells, 0);
        let bytes = self.numbers.allocation_size()
            + 8 * (self.cells.capacity() + self.codes.capacity())
            + self.interner.as_ref().map_or(0, |interner| interner.size());
        if bytes > self.reserved_bytes {
            self.environment
                .memory
                .try_grow(bytes * 3 / 2 - std::mem::replace(&mut self.reserved_bytes, bytes * 3 / 2))?;
        }
        Ok(())
    }

    fn number_rows(&mut self, layout: &Layout, cursor: &mut Cursor<'_>, out: &mut [u32]) -> Result<()> {
        let mut codes = cursor.new_values();
        layout.keys.combine_wide(cursor, &mut codes[..out.len()])?;
        if let Some(((keys, _), interner)) = layout.uncoded.as_ref().zip(self.interner.as_mut()) {
            interner.intern(&keys.evaluate(cursor)?, &mut self.interned)?;
            codes
                .iter_mut()
                .zip(&self.interned)
                .for_each(|(code, interned)| *code += *interned as i64 * layout.keys.combinations as i64);
        }
        self.number(&codes[..out.len()], out)?;
        cursor.recycle_values(codes);
        Ok(())
    }

    fn add_block(&mut self, layout: &Layout, cursor: &mut Cursor<'_>, places: &mut Lanes<u32>) -> Result<()> {
        let is_one_group = layout.is_array && layout.keys.are_same_by_bounds(cursor)?;
        cursor.thin(if layout.needs_thinning {
            ALWAYS
        } else if is_one_group {
            THIN_FOR_VECTORS
        } else {
            THIN_FOR_LOOKUPS
        });
        let (stride, places) = (layout.cells.stride() as u32, &mut places[..cursor.len]);
        let count_distinct = |seen: &mut [Seen], cursor: &mut Cursor<'_>, groups: &[u32]| {
            layout.counted.iter().zip(seen).try_for_each(|(counted, seen)| counted.add(seen, cursor, groups))
        };
        // Distinct counts go by a group's number, and cells by its place.
        let factor = if layout.is_array && layout.counted.is_empty() { stride } else { 1 };
        if layout.is_array {
            let (shared, is_all) = layout.keys.shared_code(cursor)?;
            if is_all {
                count_distinct(&mut self.seen, cursor, &[shared as u32])?;
                return layout.cells.add_to_one(
                    cursor,
                    &mut self.vectors,
                    &mut self.cells[shared as usize * stride as usize..],
                );
            }
            kernels::start_places(
                places,
                shared as u32 * factor,
                if layout.copies > 1 { layout.array_cells() as u32 } else { 0 },
            );
            layout.keys.add_varied(cursor, factor, places)?;
        } else {
            self.number_rows(layout, cursor, places)?;
        }
        count_distinct(&mut self.seen, cursor, places)?;
        if factor != stride {
            places.iter_mut().for_each(|place| *place *= stride);
        }
        if let Some(mask) = &cursor.mask {
            kernels::replace_failing(places, &mask[..], self.cells.len() as u32 - stride);
        }
        layout.cells.add_to_each(cursor, &mut self.vectors, places, &mut self.cells)
    }

    fn fold_copies(&mut self) {
        let (layout, len) = (&self.layout, self.layout.array_cells());
        if layout.is_array {
            let (first, copies) = self.cells.split_at_mut(len);
            copies.chunks(len).take(layout.copies - 1).for_each(|copy| layout.cells.merge(first, copy));
            self.cells.truncate(len);
        }
    }

    fn merge(&mut self, mut other: Self) -> Result<()> {
        let (layout, mut numbers) = (Arc::clone(&self.layout), vec![0; other.codes.len()]);
        if let Some((own, others)) = self.interner.as_mut().zip(other.interner.as_mut()).filter(|_| !numbers.is_empty())
        {
            own.intern(&others.emit(EmitTo::All)?, &mut self.interned)?;
            let combinations = layout.keys.combinations as i64;
            other.codes.iter_mut().for_each(|code| {
                *code = *code % combinations + self.interned[(*code / combinations) as usize] as i64 * combinations
            });
        }
        if layout.is_array {
            layout.cells.merge(&mut self.cells, &other.cells);
        } else {
            self.number(&other.codes, &mut numbers)?;
            let stride = layout.cells.stride();
            numbers.iter().zip(other.cells.chunks(stride)).for_each(|(number, cells)| {
                layout.cells.merge(&mut self.cells[*number as usize * stride..][..stride], cells)
            });
        }
        let renumber = |group: u32| numbers.get(group as usize).copied().unwrap_or(group);
        self.seen.iter_mut().zip(other.seen).for_each(|(seen, other)| seen.merge(other, renumber));
        Ok(())
    }

    fn into_batches(
        mut self,
        has_groups: bool,
        schema: SchemaRef,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let (layout, stride) = (Arc::clone(&self.layout), self.layout.cells.stride());
        let rows = self.cells.iter().step_by(stride).zip(0..);
        let groups: Vec<u32> = rows.filter(|(rows, _)| **rows > 0 || !has_groups).map(|(_, group)| group).collect();
        let counts: Vec<Vec<i64>> = layout
            .counted
            .iter()
            .zip(&self.seen)
            .map(|(counted, seen)| counted.counts(seen, self.cells.len() / stride))
            .collect();
        let uncoded = self
            .interner
            .take()
            .filter(|_| !groups.is_empty())
            .map(|mut interner| interner.emit(EmitTo::All))
            .transpose()?;
        let batches = (0..groups.len()).step_by(BATCH_ROWS).map(move |start| {
            let groups = &groups[start..groups.len().min(start + BATCH_ROWS)];
            let codes: Vec<u64> = groups
                .iter()
                .map(|group| self.codes.get(*group as usize).map_or((*group).into(), |code| *code as u64))
                .collect();
            let mut keys = layout.keys.decode(&codes)?;
            if let Some(uncoded) = &uncoded {
                let numbers =
                    UInt32Array::from_iter_values(codes.iter().map(|code| (code / layout.keys.combinations) as u32));
                for (position, values) in layout.keys.uncoded.iter().zip(uncoded) {
                    keys.push((*position, take(values, &numbers, None)?));
                }
            }
            keys.sort_unstable_by_key(|(position, _)| *position);
            let results =
                layout.results.iter().zip(&schema.fields()[keys.len()..]).map(|(finish, field)| match finish {
                    Finish::Cells(outcome) => layout.cells.result(outcome, &self.cells, groups, field.data_type()),
                    Finish::Distinct(at) => Ok(Arc::new(Int64Array::from_iter_values(
                        groups.iter().map(|group| counts[*at][*group as usize]),
                    )) as ArrayRef),
                });
            let arrays = keys.into_iter().map(|(_, array)| Ok(array)).chain(results).collect::<Result<_>>()?;
            // The closure holds the reservation for as long as it holds the cells.
            let _ = &self.environment;
            Ok(batch_with(&schema, arrays, groups.len())?)
        });
        Ok(batches)
    }
}

impl Sink for Groups {
    fn block(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        let (layout, mut places) = self.lent.take().unwrap_or_else(|| (Arc::clone(&self.layout), Lanes::new()));
        let outcome = self.add_block(&layout, cursor, &mut places);
        self.lent = Some((layout, places));
        outcome
    }
}

pub(super) async fn run(
    mut compiler: Compiler<'_>,
    partial: &Partial,
    schema: &SchemaRef,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
    let layout = Arc::new(Layout::new(&mut compiler, partial, schema)?);
    let program = Arc::new(compiler.finish());
    let sinks = (0..program.threads()).map(|_| Groups::new(&layout, &program.environment)).collect::<Result<_>>()?;
    let mut parts = program.run(sinks).await?;
    parts.iter_mut().for_each(Groups::fold_copies);
    let mut all = parts.swap_remove(0);
    parts.into_iter().try_for_each(|other| all.merge(other))?;
    all.into_batches(!partial.groups.is_empty(), Arc::clone(schema))
}

/// Gives each segment groups of its own.
struct BySegment {
    layout: Arc<Layout>,
    schema: SchemaRef,
    groups: Option<Groups>,
    results: Results,
}

impl Sink for BySegment {
    const MORSEL_BLOCKS: usize = tidemill_storage::SEGMENT_ROWS_MAX;

    fn block(&mut self, cursor: &mut Cursor<'_>) -> Result<()> {
        match &mut self.groups {
            Some(groups) => groups.block(cursor),
            None => self.groups.insert(Groups::new(&self.layout, &cursor.program.environment)?).block(cursor),
        }
    }

    fn end_morsel(&mut self, reader: &SegmentReader) -> Result<()> {
        let Some(mut groups) = self.groups.take() else { return Ok(()) };
        groups.fold_copies();
        self.results.insert(
            reader.segment.content(),
            groups.into_batches(true, Arc::clone(&self.schema))?.collect::<Result<_>>()?,
        );
        Ok(())
    }
}

/// The groups of each segment that has any.
pub(super) async fn run_by_segment(
    mut compiler: Compiler<'_>,
    partial: &Partial,
    schema: &SchemaRef,
) -> Result<Results> {
    let layout = Arc::new(Layout::new(&mut compiler, partial, schema)?);
    let program = Arc::new(compiler.finish());
    let sink = |_| BySegment {
        layout: Arc::clone(&layout),
        schema: Arc::clone(schema),
        groups: None,
        results: Results::new(),
    };
    Ok(program
        .run((0..program.threads()).map(sink).collect())
        .await?
        .into_iter()
        .flat_map(|sink| sink.results)
        .collect())
}
