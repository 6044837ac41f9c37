//! Results on standard output, as a table, CSV or JSON.

use std::io::{BufWriter, Stdout, Write};

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{FieldRef, SchemaRef};
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, DurationFormat, FormatOptions};
use comfy_table::{CellAlignment, Table};
use futures::StreamExt;
use tidemill::Rows;

use crate::Result;

/// A longer result is printed as several tables, so that it need not be held whole.
const TABLE_ROWS_MAX: usize = 10_000;
const TABLE_STYLE: &str = "     -+ |          ";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

impl Format {
    pub fn print_batch(self, batch: &RecordBatch) -> Result {
        let mut printer = Printer::start(self, batch.schema())?;
        printer.batch(batch)?;
        printer.finish()
    }

    pub async fn print_rows(self, mut rows: Rows) -> Result {
        let mut printer = Printer::start(self, rows.schema())?;
        while let Some(batch) = rows.next().await {
            printer.batch(&batch?)?;
        }
        printer.finish()
    }
}

struct Printer {
    format: Format,
    schema: SchemaRef,
    out: BufWriter<Stdout>,
    rows: usize,
    /// The rows of the table that is not printed yet.
    page: Vec<Vec<String>>,
}

/// An empty text is quoted, which tells it from NULL.
fn write_csv_field(out: &mut impl Write, text: &str) -> std::io::Result<()> {
    if text.is_empty() || text.bytes().any(|byte| b",\"\r\n".contains(&byte)) {
        write!(out, "\"{}\"", text.replace('"', "\"\""))
    } else {
        out.write_all(text.as_bytes())
    }
}

/// Keeps stored text from steering the terminal.
fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|c| if c.is_control() && c != '\n' { c.escape_default().collect() } else { vec![c] })
        .collect()
}

impl Printer {
    fn start(format: Format, schema: SchemaRef) -> Result<Self> {
        let mut out = BufWriter::with_capacity(1 << 16, std::io::stdout());
        if format == Format::Csv {
            for (at, field) in schema.fields().iter().enumerate() {
                out.write_all(if at == 0 { b"" } else { b"," })?;
                write_csv_field(&mut out, field.name())?;
            }
            writeln!(out)?;
        }
        Ok(Self { format, schema, out, rows: 0, page: Vec::new() })
    }

    fn batch(&mut self, batch: &RecordBatch) -> Result {
        let options = FormatOptions::new()
            .with_display_error(false)
            .with_null("NULL")
            .with_duration_format(DurationFormat::Pretty);
        let texts = batch
            .columns()
            .iter()
            .map(|array| ArrayFormatter::try_new(array, &options))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        match self.format {
            Format::Csv => self.csv(batch, &texts)?,
            Format::Json => self.json(batch, &texts)?,
            Format::Table => {
                for row in 0..batch.num_rows() {
                    if self.page.len() == TABLE_ROWS_MAX {
                        self.print_page()?;
                    }
                    self.page.push(
                        texts
                            .iter()
                            .map(|text| Ok(printable(&text.value(row).try_to_string()?)))
                            .collect::<Result<_>>()?,
                    );
                }
            }
        }
        self.rows += batch.num_rows();
        Ok(())
    }

    fn csv(&mut self, batch: &RecordBatch, texts: &[ArrayFormatter<'_>]) -> Result {
        let (nulls, mut field): (Vec<_>, _) =
            (batch.columns().iter().map(Array::logical_nulls).collect(), String::new());
        for row in 0..batch.num_rows() {
            for (at, (text, nulls)) in texts.iter().zip(&nulls).enumerate() {
                self.out.write_all(if at == 0 { b"" } else { b"," })?;
                if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                    field.clear();
                    text.value(row).write(&mut field)?;
                    write_csv_field(&mut self.out, &field)?;
                }
            }
            self.out.write_all(b"\n")?;
        }
        Ok(())
    }

    fn json(&mut self, batch: &RecordBatch, texts: &[ArrayFormatter<'_>]) -> Result {
        let (options, fields, mut line) =
            (EncoderOptions::default().with_explicit_nulls(true), self.schema.fields(), Vec::new());
        let mut encoders = fields
            .iter()
            .zip(batch.columns())
            .map(|(field, array)| make_encoder(field, array, &options))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        // Most parsers keep only one of two equal keys.
        let key = |(at, field): (usize, &FieldRef)| match fields[..at]
            .iter()
            .filter(|other| other.name() == field.name())
            .count()
        {
            0 => serde_json::to_string(field.name()),
            earlier => serde_json::to_string(&format!("{}:{earlier}", field.name())),
        };
        let names = fields.iter().enumerate().map(key).collect::<std::result::Result<Vec<_>, _>>()?;
        for row in 0..batch.num_rows() {
            line.clear();
            line.extend(if self.rows + row == 0 { &b"[\n{"[..] } else { b",\n{" });
            for (at, encoder) in encoders.iter_mut().enumerate() {
                write!(line, "{}{}:", if at == 0 { "" } else { "," }, names[at])?;
                if encoder.is_null(row) {
                    line.extend(b"null");
                    continue;
                }
                encoder.encode(row, &mut line);
                // JSON has no NaN or infinity, and Arrow would pass them off as NULL.
                if fields[at].data_type().is_floating() && line.ends_with(b"null") {
                    line.truncate(line.len() - 4);
                    write!(line, "\"{}\"", texts[at].value(row))?;
                }
            }
            line.push(b'}');
            self.out.write_all(&line)?;
        }
        Ok(())
    }

    fn print_page(&mut self) -> Result {
        let mut table = Table::new();
        table
            .load_preset(TABLE_STYLE)
            .set_header(self.schema.fields().iter().map(|field| printable(field.name())))
            .add_rows(self.page.drain(..));
        for (column, _) in
            table.column_iter_mut().zip(self.schema.fields()).filter(|(_, field)| field.data_type().is_numeric())
        {
            column.set_cell_alignment(CellAlignment::Right);
        }
        Ok(writeln!(self.out, "{}", table.trim_fmt())?)
    }

    fn finish(mut self) -> Result {
        match self.format {
            Format::Table => self.print_page()?,
            Format::Json => self.out.write_all(if self.rows == 0 { b"[]\n" } else { b"\n]\n" })?,
            Format::Csv => {}
        }
        Ok(self.out.flush()?)
    }
}
