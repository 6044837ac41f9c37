//! Refreshing the rows of some companies and keeping all others. It moves no window and no bookmark, so the next
//! refresh of all companies misses nothing.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use tidemill_model::{Apply, Column, Error, Load, Result, find_column};
use tidemill_sources::Predicate;
use tidemill_storage::manifest::Segment;
use tidemill_storage::row_id::{RowId, row_ids};
use tidemill_storage::values::{UTC, arrow_type, strict_cast};

use crate::keys::{self, Keys};
use crate::plan::Treatment;
use crate::table::Work;
use crate::watermark::remembered;
use crate::window::beyond_refresh;

pub(crate) struct Companies {
    pub column: usize,
    values: ArrayRef,
    ids: Vec<RowId>,
}

impl Companies {
    pub fn new(columns: &[Column], name: &str, wanted: &[String]) -> Result<Self> {
        let column = find_column(columns, name).map_err(|error| error.within("`company_column`"))?;
        let kind = &columns[column].kind;
        let values = strict_cast(&StringArray::from(wanted.to_vec()), &arrow_type(kind, UTC))
            .map_err(|_| Error::model(format!("`{name}` is {kind}, and --company gives `{}`", wanted.join("`, `"))))?;
        Ok(Self { column, ids: row_ids(&[Arc::clone(&values)])?, values })
    }

    pub fn predicate(&self) -> Predicate {
        Predicate::In(vec![self.column], vec![Arc::clone(&self.values)])
    }

    /// Rows are judged here too, since a source may take `acme ` for `ACME`.
    pub fn holds(&self, values: &ArrayRef) -> Result<Vec<bool>> {
        Ok(row_ids(&[Arc::clone(values)])?.iter().map(|id| self.ids.contains(id)).collect())
    }
}

impl Work<'_> {
    /// `segments` with only the rows of the companies, or with only the others.
    fn part(&self, segments: &[Segment], companies: &Companies, of_companies: bool) -> Result<Vec<Segment>> {
        let mut part = segments.to_vec();
        for segment in &mut part {
            let mut hidden = Vec::new();
            self.stored.scan(segment, &[companies.column], None, |batch, rows| {
                let judged = rows.into_iter().zip(companies.holds(batch.column(0))?);
                hidden.extend(judged.filter(|(_, holds)| *holds != of_companies).map(|(row, _)| row));
                Ok(())
            })?;
            self.stored.delete(segment, hidden, self.writer)?;
        }
        Ok(part)
    }

    /// Keys that the companies no longer have here have moved to other days or another company, or are deleted.
    fn follow_vanished(&mut self, vanished: &Keys) -> Result<()> {
        let moved = self.look_up(vanished, &self.stored.all_columns(), &Predicate::ALWAYS)?;
        let mut deleted = vanished.positions();
        for batch in &moved {
            row_ids(&crate::stored::project(batch, &self.table.key))?.iter().for_each(|id| _ = deleted.remove(id));
        }
        self.upsert(moved, Apply::AddAndUpdate)?;
        let Some(deleted) = vanished.keeping(|key| deleted.contains_key(&vanished.ids[key]))? else { return Ok(()) };
        self.delete(&Vec::from_iter(self.locate(&deleted, |_| true)?.into_iter().map(|(place, _)| place)))
    }

    fn reload_companies(&mut self, companies: &Companies) -> Result<()> {
        let spans = self.plan.spans(Treatment::Load);
        let reloaded = (0..self.plan.pieces.len()).filter(|at| self.plan.pieces[*at].1 == Treatment::Load);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for (at, loaded) in reloaded.zip(self.load(&spans, false, |_| Ok(()))?) {
            let stored = &self.table.partitions[at].segments;
            let own = self.part(stored, companies, true)?;
            if self.stored.same_rows(&own, &loaded)? {
                continue;
            }
            if self.table.key.is_empty() {
                *self.touch(at) = [self.part(stored, companies, false)?, loaded].concat();
            } else {
                old.extend(own);
                new.extend(loaded);
            }
        }
        keys::confirm_unique(&self.table, &self.stored, &Vec::from_iter(&new), &self.options.cancel)?;
        let vanished = Keys::of(&self.keys_beyond(&old, &new)?)?;
        self.upsert_segments(new, Apply::AddAndUpdate)?;
        vanished.map_or(Ok(()), |vanished| self.follow_vanished(&vanished))
    }

    /// Returns the reason to report.
    pub fn refresh_companies(&mut self, companies: &Companies, apply: Apply) -> Result<String> {
        let marks = self.stamp.zip(self.table.watermark.as_ref()).filter(|_| self.options.load != Load::Full);
        let marks = marks.map(|(column, watermark)| remembered(self.relation, column, watermark));
        let archive =
            self.axis.as_ref().zip(self.plan.window).map(|(axis, window)| beyond_refresh(axis, &window).predicate());
        if marks.is_none() || archive.is_some() {
            self.reload_companies(companies)?;
        }
        match (marks, archive) {
            (Some(marks), Some(archive)) => {
                self.fetch_and_upsert(marks.predicate().and(archive), Apply::AddAndUpdate)?
            }
            (Some(marks), None) if self.table.key.is_empty() => self.fetch_and_match(&marks, apply)?,
            (Some(marks), None) => self.fetch_and_upsert(marks.predicate(), apply)?,
            (None, _) => false,
        };
        let segments = Vec::from_iter(self.table.segments().cloned());
        let mut is_found = vec![false; companies.ids.len()];
        for segment in segments.iter().rev() {
            self.stored.scan(segment, &[companies.column], None, |batch, _| {
                let ids = row_ids(batch.columns())?;
                companies.ids.iter().zip(&mut is_found).for_each(|(id, is_found)| *is_found |= ids.contains(id));
                Ok(())
            })?;
            if !is_found.contains(&false) {
                break;
            }
        }
        for (name, _) in self.options.companies.iter().zip(is_found).filter(|(_, is_found)| !is_found) {
            self.task.warn(format!("it has no rows of company `{name}`"));
        }
        if let Some(window) =
            self.plan.window.filter(|window| !window.keeps_future && !self.plan.definition.has_live_rows())
        {
            self.task.warn(format!(
                "rows from {} on wait for a refresh of all companies, which moves the window",
                window.import_end
            ));
        }
        Ok(format!("the rows of {}", self.options.companies.join(", ")))
    }
}
