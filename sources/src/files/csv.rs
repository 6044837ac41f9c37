//! Delimited text files: finding the delimiter and the header, and reading the rows.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use csv::{ReaderBuilder, StringRecord};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use tidemill_model::{Cancel, Error, Result, TableDef};

use super::evidence::Evidence;
use super::listing::{Stamp, unreadable};
use super::{Content, File, FileColumn, Wanted};
use crate::Sink;
use crate::builder::BatchBuilder;

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
const SAMPLE_ROWS: usize = 200;
const COLUMNS_MAX: usize = 10_000;
/// Follows the file's last line. A quote that is never closed swallows it, and so is noticed.
const END: &str = "\n\u{4}end of file\u{4}\n";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Layout {
    pub delimiter: u8,
    /// Rows above the header that are not blank.
    pub title_rows: usize,
}

struct Rows<'a> {
    path: &'a Path,
    reader: csv::Reader<Box<dyn Read>>,
    row: StringRecord,
}

impl<'a> Rows<'a> {
    fn open(path: &'a Path, delimiter: u8, definition: &TableDef) -> Result<Self> {
        let known = |label: &String| {
            let unknown = || Error::model(format!("unknown encoding `{label}`; use a name such as \"windows-1252\""));
            encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown)
        };
        let encoding =
            definition.encoding.as_ref().map(known).transpose()?.filter(|encoding| *encoding != encoding_rs::UTF_8);
        let file = std::fs::File::open(path).map_err(unreadable(path))?;
        let text = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file);
        let input: Box<dyn Read> = Box::new(text.chain(END.as_bytes()));
        let reader = ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(1 << 16)
            .from_reader(input);
        Ok(Self { path, reader, row: StringRecord::new() })
    }

    /// The line on which the current row ends, less those that it spans.
    fn line(&self) -> u64 {
        self.row.position().map_or(1, csv::Position::line)
    }

    fn fault(&self, cause: impl std::fmt::Display) -> Error {
        Error::at_source(format!("{}, line {}: {cause}", self.path.display(), self.line()))
    }

    /// Moves to the next row that holds anything.
    fn advance(&mut self) -> Result<bool> {
        loop {
            match self.reader.read_record(&mut self.row) {
                Ok(has_row) if !has_row || self.row.as_slice() == END.trim_matches('\n') => return Ok(false),
                Ok(_) if self.row.as_slice().ends_with(END) => {
                    return Err(self.fault("a quote is opened and never closed"));
                }
                Ok(_) if self.row.as_slice().trim().is_empty() => {}
                Ok(_) => return Ok(true),
                Err(error) if matches!(error.kind(), csv::ErrorKind::Utf8 { .. }) => {
                    return Err(self.fault(
                        "the text is not UTF-8; save it so, or name its encoding, as in encoding = \"windows-1252\"",
                    ));
                }
                Err(error) => return Err(self.fault(error)),
            }
        }
    }

    /// The header's fields. Also leaves the reader at the header.
    fn header(&mut self, layout: Layout) -> Result<Vec<String>> {
        for _ in 0..=layout.title_rows {
            if !self.advance()? {
                return Err(unreadable(self.path)("the file has no header line"));
            }
        }
        match self.row.len() {
            _ if self.row.as_slice().contains('\0') => {
                Err(self.fault("this is not UTF-8 text; if it is UTF-16, set encoding = \"utf-16le\""))
            }
            ..=COLUMNS_MAX => Ok(self.row.iter().map(str::to_owned).collect()),
            _ => Err(self.fault(format!("the header has more than {COLUMNS_MAX} columns"))),
        }
    }

    /// Moves to the next data row. Empty fields past the header's, or those of unnamed last columns, may be missing or spare.
    fn advance_within(&mut self, header: &[String]) -> Result<bool> {
        if !self.advance()? {
            return Ok(false);
        }
        let (found, expected) = (self.row.len(), header.len());
        let is_blank = |field: &str| field.trim().is_empty();
        if found == expected
            || (self.row.iter().skip(expected).all(is_blank) && header.iter().skip(found).all(|name| is_blank(name)))
        {
            return Ok(true);
        }
        Err(self.fault(format!(
            "the row has {found} field(s) and the header has {expected}; correct the row, or set `delimiter` or `skip_rows` if the header was misread"
        )))
    }
}

/// Chooses the delimiter that splits the first rows most evenly, and takes narrow rows at the top for a title.
fn find_layout(path: &Path, definition: &TableDef) -> Result<Layout> {
    let candidates = definition.delimiter.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter as u8]);
    let mut best = None;
    for delimiter in candidates {
        let (mut rows, mut shapes) = (Rows::open(path, delimiter, definition)?, Vec::new());
        while shapes.len() < SAMPLE_ROWS && rows.advance().unwrap_or(false) {
            let used = rows
                .row
                .iter()
                .enumerate()
                .filter(|(_, field)| !field.trim().is_empty())
                .last()
                .map_or(0, |(at, _)| at + 1);
            shapes.push((rows.row.len(), used));
        }
        let mut counts = BTreeMap::<usize, usize>::new();
        shapes.iter().for_each(|(fields, _)| *counts.entry(*fields).or_default() += 1);
        let (width, _) = counts.into_iter().max_by_key(|(_, count)| *count).unwrap_or_default();
        let widest = shapes.iter().filter(|(fields, _)| *fields == width).map(|(_, used)| *used).max().unwrap_or(0);
        let title_rows =
            definition.skip_rows.unwrap_or_else(|| shapes.iter().take_while(|(_, used)| used * 2 <= widest).count());
        let body = shapes.get(title_rows..).unwrap_or_default();
        let even_rows = body.iter().filter(|(fields, _)| *fields == body[0].0).count();
        let splits = body.first().is_some_and(|(fields, _)| *fields > 1) && body.len() * 2 >= title_rows;
        let score = (splits, if splits { even_rows } else { 0 }, if splits { body[0].0 } else { 0 });
        if best.is_none_or(|(best, _)| score > best) {
            best = Some((
                score,
                Layout { delimiter, title_rows: if splits { title_rows } else { definition.skip_rows.unwrap_or(0) } },
            ));
        }
    }
    best.map(|(_, layout)| layout).ok_or_else(|| Error::bug("no delimiter was tried"))
}

pub(super) fn examine(path: &Path, stamp: Stamp, definition: &TableDef, cancel: &Cancel) -> Result<File> {
    let layout = find_layout(path, definition)?;
    let mut rows = Rows::open(path, layout.delimiter, definition)?;
    let header = rows.header(layout)?;
    let mut evidence = vec![Evidence::default(); header.len()];
    let mut is_used: Vec<bool> = header.iter().map(|name| !name.trim().is_empty()).collect();
    while rows.advance_within(&header)? {
        cancel.check()?;
        for ((field, evidence), is_used) in rows.row.iter().zip(&mut evidence).zip(&mut is_used) {
            evidence.observe(field, rows.line());
            *is_used = *is_used || !field.trim().is_empty();
        }
    }
    let used = is_used.iter().rposition(|is_used| *is_used).map_or(0, |last| last + 1);
    let columns = header.iter().zip(evidence).take(used).enumerate().map(|(at, (name, evidence))| FileColumn {
        name: Some(name.trim())
            .filter(|name| !name.is_empty())
            .map_or_else(|| format!("column{}", at + 1), str::to_owned),
        content: Content::Text(evidence),
    });
    Ok(File { stamp, columns: columns.collect(), layout: Some(layout), parts: 1 })
}

pub(super) fn scan(
    path: &Path,
    layout: Layout,
    definition: &TableDef,
    wanted: &[Wanted<'_>],
    sink: Sink<'_>,
) -> Result<()> {
    let mut rows = Rows::open(path, layout.delimiter, definition)?;
    let header = rows.header(layout)?;
    // Whoever types a space after each comma of the header does so in the rows too.
    let is_padded = header.len() > 1 && header[1..].iter().all(|name| name.starts_with(' '));
    let mut batch = BatchBuilder::new(wanted.iter().map(|wanted| &wanted.column.kind));
    while rows.advance_within(&header)? {
        for (wanted, builder) in wanted.iter().zip(&mut batch.columns) {
            match rows.row.get(wanted.place).map(|field| if is_padded { field.trim() } else { field }) {
                None | Some("") => builder.push_null(),
                Some(field) => wanted.spelling.push(field, builder).map_err(|misfit| {
                    rows.fault(
                        misfit.error(wanted.column, format_args!("`{}`", field.chars().take(60).collect::<String>())),
                    )
                })?,
            }
        }
        if batch.end_row(rows.row.as_slice().len()) {
            batch.flush(sink)?;
        }
    }
    batch.flush(sink)
}
