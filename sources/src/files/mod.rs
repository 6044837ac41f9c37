//! A folder of Parquet and CSV files. Each file is examined once, when it is new or has changed; what it holds is
//! kept in the table's notes, so that later refreshes open only the files that they need.

mod csv;
mod evidence;
mod listing;
mod parquet;

use std::collections::BTreeMap;
use std::path::PathBuf;

use arrow::compute::filter_record_batch;
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};
use tidemill_model::{Cancel, Column, ColumnType, Error, Result, TableDef, find_column};
use tidemill_storage::values::{UTC, schema};

use self::evidence::{Evidence, Habits};
use self::listing::{Format, Stamp};
use crate::predicate::{include, scan_and_filter};
use crate::relation::overrides;
use crate::text_values::Spelling;
use crate::{Connector, Context, Known, Predicate, Read, Reader, RowFilter, Sink, Slice, View};

#[derive(Clone)]
pub(crate) struct Folder {
    path: PathBuf,
    context: Context,
    zone: Tz,
    model_zone: Tz,
    is_confined: bool,
}

struct FolderView {
    folder: Folder,
    readers: usize,
    clock: i64,
    cancel: Cancel,
}

/// What is known of one file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct File {
    stamp: Stamp,
    columns: Vec<FileColumn>,
    /// `None` for Parquet.
    layout: Option<csv::Layout>,
    /// The parts that can be read on their own.
    parts: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct FileColumn {
    name: String,
    content: Content,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Content {
    /// `kind` is `None` for a column that has no type, being all NULL.
    Typed {
        kind: Option<ColumnType>,
        bounds: Option<Bounds>,
    },
    Text(Evidence),
}

/// A column's least and greatest value, and whether it holds NULL.
type Bounds = (i64, i64, bool);

impl Folder {
    pub fn new(path: PathBuf, context: &Context, zone: Tz, model_zone: Tz, is_confined: bool) -> Self {
        Self { path, context: context.clone(), zone, model_zone, is_confined }
    }
}

impl Connector for Folder {
    fn snapshot(&self, readers: usize, cancel: &Cancel) -> Result<Box<dyn View>> {
        crate::check_present(&self.path)?;
        Ok(Box::new(FolderView {
            folder: self.clone(),
            readers,
            clock: crate::machine_clock(),
            cancel: cancel.clone(),
        }))
    }
}

impl View for FolderView {
    fn clock(&self) -> i64 {
        self.clock
    }

    fn readers(&self) -> usize {
        self.readers
    }

    fn table(&self, definition: &TableDef, known: Known<'_>) -> Result<Box<dyn Reader>> {
        let pattern = definition
            .from
            .as_ref()
            .ok_or_else(|| Error::model("files cannot run a `query`; name them with `from`"))?;
        let mut noted: BTreeMap<String, File> =
            known.notes.and_then(|notes| Deserialize::deserialize(notes).ok()).unwrap_or_default();
        let mut table = Table {
            folder: self.folder.clone(),
            definition: definition.clone(),
            files: Vec::new(),
            columns: Vec::new(),
            spellings: Vec::new(),
            filter: None,
            warnings: Vec::new(),
        };
        for (name, stamp) in listing::matching(&self.folder.path, pattern)? {
            if self.folder.is_confined {
                listing::check_inside(&self.folder.path, &name)?;
            }
            let file = match noted.remove(&name).filter(|file| file.stamp == stamp) {
                Some(file) => file,
                None => table.examine(&name, stamp, &self.cancel)?,
            };
            table.add(name, file);
        }
        table.choose_types(known)?;
        if let Some(filter) = &definition.filter {
            let compiled =
                (self.folder.context.compile_filter)(filter, &schema(&table.columns, UTC), self.folder.model_zone);
            table.filter = Some(compiled.map_err(|error| error.within("`filter`"))?);
        }
        Ok(Box::new(table))
    }
}

struct Member {
    name: String,
    file: File,
    /// For each of the table's columns that the file has, its position there.
    places: BTreeMap<usize, usize>,
}

struct Table {
    folder: Folder,
    definition: TableDef,
    files: Vec<Member>,
    columns: Vec<Column>,
    spellings: Vec<Spelling>,
    filter: Option<RowFilter>,
    warnings: Vec<String>,
}

impl Table {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path.join(name)
    }

    fn examine(&mut self, name: &str, stamp: Stamp, cancel: &Cancel) -> Result<File> {
        let path = self.path(name);
        let file = match Format::of(&path)? {
            Format::Parquet => parquet::examine(&path, stamp)?,
            Format::Csv => csv::examine(&path, stamp, &self.definition, cancel)?,
        };
        if let Some(skipped) =
            file.layout.map(|layout| layout.title_rows).filter(|rows| *rows > 0 && self.definition.skip_rows.is_none())
        {
            self.warnings.push(format!(
                "{}: {skipped} line(s) above the header were taken for a title; `skip_rows` settles it",
                path.display()
            ));
        }
        Ok(file)
    }

    /// Matches the file's columns to the table's by name.
    fn add(&mut self, name: String, file: File) {
        let mut places = BTreeMap::new();
        for (place, own) in file.columns.iter().enumerate() {
            let column = find_column(&self.columns, &own.name)
                .ok()
                .filter(|column| !places.contains_key(column))
                .unwrap_or_else(|| {
                    self.columns.push(Column::new(&own.name, ColumnType::Text));
                    self.columns.len() - 1
                });
            places.insert(column, place);
        }
        self.files.push(Member { name, file, places });
    }

    fn contents(&self, column: usize) -> impl Iterator<Item = (&Member, &Content)> {
        self.files
            .iter()
            .filter_map(move |member| Some((member, &member.file.columns[*member.places.get(&column)?].content)))
    }

    /// All that the CSV files show of a column.
    fn evidence(&self, column: usize) -> Option<Evidence> {
        let found = self.contents(column).filter_map(|(member, content)| match content {
            Content::Text(evidence) => Some(evidence.clone().found_in(&self.path(&member.name))),
            Content::Typed { .. } => None,
        });
        found.reduce(Evidence::merge)
    }

    fn choose_types(&mut self, known: Known<'_>) -> Result<()> {
        let definition = &self.definition;
        let evidence: Vec<Option<Evidence>> = (0..self.columns.len()).map(|column| self.evidence(column)).collect();
        let has_semicolons =
            self.files.iter().any(|member| member.file.layout.is_some_and(|layout| layout.delimiter == b';'));
        let habits = Habits::of(evidence.iter().flatten(), definition, has_semicolons);
        let policy = definition.incremental.as_ref();
        let ordered = policy
            .map(|policy| &policy.column)
            .or(definition.watermark.as_ref())
            .and_then(|name| find_column(&self.columns, name).ok());
        for (at, given) in overrides(definition, &self.columns)?.into_iter().enumerate() {
            let name = self.columns[at].name.clone();
            let is_used = definition.keeps_column(&name);
            // Rows that stay stored hold a learned type to at least what it was.
            let stored = known.learned(&name).filter(|_| ordered.is_some());
            let mut spelling = Spelling { decimal_mark: b'.', date_order: None, zone: self.folder.zone };
            let mut kind = None;
            if let Some(evidence) = evidence[at].as_ref().filter(|_| is_used || definition.filter.is_some()) {
                let verdict = evidence.verdict(
                    given.as_ref().or(stored.filter(|kind| **kind == ColumnType::Text)),
                    &habits,
                    &mut spelling,
                );
                kind = verdict.map_err(|doubt| Error::at_source(format!("column `{name}`: {doubt}")))?;
                if ordered == Some(at) && given.is_none() && kind == Some(ColumnType::Text) {
                    return Err(Error::at_source(format!(
                        "column `{name}` must hold dates or whole numbers: {}",
                        evidence.why_text()
                    )));
                }
                if given.is_none() && evidence.has_strays() {
                    self.warnings.push(format!("column `{name}` is mostly numbers or dates, but is stored as text: {}; correct the file, or set its type in `types`", evidence.why_text()));
                }
            }
            for (member, content) in self.contents(at).filter(|_| given.is_none() && is_used) {
                let Content::Typed { kind: Some(own), .. } = content else { continue };
                let wider = kind.as_ref().map_or(own.clone(), |kind: &ColumnType| kind.widen(own));
                if wider == ColumnType::Text && evidence[at].is_none() && kind.as_ref().is_some_and(|kind| kind != own)
                {
                    let path = self.path(&member.name);
                    return Err(Error::at_source(format!(
                        "{}: column `{name}` is {own} here and {} in the files before; set its type with `types`",
                        path.display(),
                        kind.unwrap_or(wider)
                    )));
                }
                kind = Some(wider);
            }
            let is_learned = given.is_none() && (evidence[at].is_some() || kind.is_none());
            let widened = kind.iter().chain(stored.filter(|_| is_learned)).cloned().reduce(|a, b| a.widen(&b));
            let blank = if policy.is_some() && ordered == Some(at) { ColumnType::Date } else { ColumnType::Text };
            self.columns[at] = Column { learned: is_learned, ..Column::new(name, given.or(widened).unwrap_or(blank)) };
            self.spellings.push(spelling);
        }
        Ok(())
    }

    fn bounds(&self, member: &Member, column: usize) -> Option<Bounds> {
        let kind = &self.columns[column].kind;
        match &member.file.columns[*member.places.get(&column)?].content {
            Content::Typed { kind: own, bounds } => bounds.filter(|_| own.as_ref() == Some(kind)),
            Content::Text(evidence) => evidence.bounds(kind, &self.spellings[column]),
        }
    }

    /// The files that may hold rows that pass `filter`, each with the number of its first part.
    fn needed<'a>(&'a self, filter: &'a Predicate) -> impl Iterator<Item = (&'a Member, u64)> {
        let numbered = self
            .files
            .iter()
            .scan(0, |next, member| Some((member, std::mem::replace(next, *next + member.file.parts))));
        numbered.filter(move |(member, _)| filter.may_pass(&|column| self.bounds(member, column)))
    }

    fn scan(&self, read: &Read, columns: &[usize], sink: Sink<'_>) -> Result<()> {
        self.require(columns)?;
        let Slice(parts) = read.slice.clone().unwrap_or(Slice(0..u64::MAX));
        for (member, first) in self.needed(&read.filter) {
            let own_parts = parts.start.saturating_sub(first)..parts.end.saturating_sub(first).min(member.file.parts);
            if own_parts.is_empty() {
                continue;
            }
            let path = self.path(&member.name);
            let wanted: Vec<Wanted<'_>> = columns
                .iter()
                .map(|at| Wanted {
                    at: *at,
                    place: member.places[at],
                    column: &self.columns[*at],
                    spelling: self.spellings[*at],
                })
                .collect();
            let outcome = match member.file.layout {
                Some(layout) => csv::scan(&path, layout, &self.definition, &wanted, sink),
                None => parquet::scan(&path, own_parts, &read.filter, &wanted, sink),
            };
            member.file.stamp.check_unchanged(&path)?;
            outcome?;
        }
        Ok(())
    }
}

/// A column to read from one file.
struct Wanted<'a> {
    /// Its position in the table, and in the file.
    at: usize,
    place: usize,
    column: &'a Column,
    spelling: Spelling,
}

impl Reader for Table {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn require(&self, columns: &[usize]) -> Result<()> {
        for member in &self.files {
            if let Some(column) = columns.iter().find(|column| !member.places.contains_key(column)) {
                let (path, name) = (self.path(&member.name), &self.columns[*column].name);
                return Err(Error::at_source(format!(
                    "{} has no column `{name}`, which other files have; add it, or list the shared ones in `columns`",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    fn notes(&self) -> serde_json::Value {
        let files: BTreeMap<&str, &File> =
            self.files.iter().map(|member| (member.name.as_str(), &member.file)).collect();
        serde_json::to_value(files).unwrap_or_default()
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn explain(&self, read: &Read) -> String {
        let names: Vec<&str> = self.needed(&read.filter).map(|(member, _)| member.name.as_str()).collect();
        format!("-- reads {}", if names.is_empty() { "no file".to_owned() } else { names.join(", ") })
    }

    fn read(&self, read: &Read, cancel: &Cancel, sink: Sink<'_>) -> Result<Vec<u64>> {
        scan_and_filter(read, &read.filter, sink, |columns, sink| {
            let mut all = columns.to_vec();
            let tested = include(&mut all, self.filter.as_ref().map_or(&[], |filter| &filter.columns));
            self.scan(read, &all, &mut |batch| {
                cancel.check()?;
                let Some(filter) = &self.filter else { return sink(batch) };
                let keeps = (filter.keeps)(&batch.project(&tested).map_err(Error::bug)?)?;
                sink(filter_record_batch(&batch, &keeps).map_err(Error::bug)?)
            })
        })
    }

    fn slices(&self, filter: &Predicate, wanted: usize) -> Result<Vec<Slice>> {
        let parts: Vec<u64> =
            self.needed(filter).flat_map(|(member, first)| first..first + member.file.parts).collect();
        let runs = parts.chunks(parts.len().div_ceil(wanted).max(1));
        Ok(runs.map(|run| Slice(run[0]..run[run.len() - 1] + 1)).collect())
    }

    fn mark(&self, filter: &Predicate) -> Option<String> {
        let listed: Vec<_> = self.needed(filter).map(|(member, _)| (&member.name, member.file.stamp)).collect();
        Some(format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&serde_json::to_vec(&listed).ok()?)))
    }
}
