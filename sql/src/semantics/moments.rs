//! Timestamps in microseconds, from the year 1 to 9999, on the clock of any zone.

use std::sync::Arc;

use chrono::{Datelike, NaiveDate};
use chrono_tz::Tz;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, TimestampMicrosecondArray, timezone};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, TimeUnit, TimestampMicrosecondType as Micros};
use datafusion::common::{Result, exec_datafusion_err, exec_err, plan_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use tidemill_model::calendar::Grain;
use tidemill_model::zone::{self, MICROS_PER_DAY, MICROS_PER_SECOND};

use super::function::Kernel;

pub(crate) const TIMEZONE: &str = "timezone";

pub(super) fn timestamp(zone: Option<Tz>) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, zone.map(|zone| zone.name().into()))
}

/// Maps timestamps by what a text argument says of each. `read` is called once for each run of equal texts.
fn map_by_text<T>(
    arguments: &[ColumnarValue],
    rows: usize,
    read: impl Fn(&str) -> Result<T>,
    map: impl Fn(&T, i64) -> i64,
) -> Result<TimestampMicrosecondArray> {
    let is_constant = matches!(arguments[0], ColumnarValue::Scalar(_));
    let (texts, values) = (
        cast(&arguments[0].to_array(if is_constant { 1 } else { rows })?, &DataType::Utf8)?,
        arguments[1].to_array(rows)?,
    );
    let (texts, values) = (texts.as_string::<i32>(), values.as_primitive::<Micros>());
    if is_constant && texts.is_valid(0) {
        return read(texts.value(0)).map(|read| values.unary(|value| map(&read, value)));
    }
    let pairs = texts.iter().cycle().zip(values).map(|(text, value)| text.zip(value));
    pairs.map(|pair| pair.map(|(text, value)| Ok(map(&read(text)?, value))).transpose()).collect()
}

/// `timezone(zone, value)`, which is `value AT TIME ZONE zone`: an instant's wall time there, or a wall time's instant.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Timezone {
    session_zone: Tz,
    signature: Signature,
}

pub(super) fn timezone(session_zone: Tz) -> Arc<ScalarUDF> {
    Arc::new(Timezone { session_zone, signature: Signature::user_defined(Volatility::Immutable) }.into())
}

fn named_zone(name: &str) -> Result<timezone::Tz> {
    if name.starts_with(['+', '-']) {
        return exec_err!(
            "PostgreSQL and ISO 8601 read the sign of '{name}' in opposite ways; name a zone, such as 'Europe/Berlin'"
        );
    }
    let known =
        || chrono_tz::TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(name))?.name().parse().ok();
    name.parse().ok().or_else(known).ok_or_else(|| exec_datafusion_err!("unknown time zone '{name}'"))
}

impl ScalarUDFImpl for Timezone {
    fn name(&self) -> &str {
        TIMEZONE
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match types {
            [_, DataType::Timestamp(_, zone)] => {
                Ok(vec![DataType::Utf8, DataType::Timestamp(TimeUnit::Microsecond, zone.clone())])
            }
            [_, other] if other.is_string() || matches!(other, DataType::Date32 | DataType::Null) => {
                Ok(vec![DataType::Utf8, timestamp(Some(self.session_zone))])
            }
            _ => plan_err!("AT TIME ZONE takes a timestamp and the name of a zone"),
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(timestamp(matches!(types.get(1), Some(DataType::Timestamp(_, None))).then_some(self.session_zone)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let shift = if args.return_type() == &timestamp(None) { zone::to_wall } else { zone::to_instant };
        Ok(ColumnarValue::Array(Arc::new(
            map_by_text(&args.args, args.number_rows, named_zone, shift)?.with_data_type(args.return_type().clone()),
        )))
    }
}

/// `date_trunc(unit, value)`. DataFusion's works in nanoseconds, and so only from 1678 to 2261.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Truncate;

enum Unit {
    Micros(i64),
    Days(fn(NaiveDate) -> NaiveDate),
}

fn unit(name: &str) -> Result<Unit> {
    Ok(match name.to_lowercase().trim_end_matches('s') {
        "microsecond" => Unit::Micros(1),
        "millisecond" => Unit::Micros(1000),
        "second" => Unit::Micros(MICROS_PER_SECOND),
        "minute" => Unit::Micros(60 * MICROS_PER_SECOND),
        "hour" => Unit::Micros(3600 * MICROS_PER_SECOND),
        "day" => Unit::Days(|day| day),
        "week" => Unit::Days(|day| Grain::Day.shift(day, -(day.weekday().num_days_from_monday() as i32))),
        "month" => Unit::Days(|day| Grain::Month.start_of(day)),
        "quarter" => Unit::Days(|day| Grain::Quarter.start_of(day)),
        "year" => Unit::Days(|day| Grain::Year.start_of(day)),
        "decade" => Unit::Days(|day| Grain::Year.shift(Grain::Year.start_of(day), -day.year().rem_euclid(10))),
        _ => return exec_err!("date_trunc has no unit '{name}'; choose from microsecond to decade"),
    })
}

impl Kernel for Truncate {
    fn name(&self) -> &'static str {
        "date_trunc"
    }

    fn return_type(&self, arguments: &[DataType]) -> DataType {
        arguments[1].clone()
    }

    fn run(&self, arguments: &[ColumnarValue], rows: usize, result: &DataType) -> Result<ArrayRef> {
        let zone =
            if let DataType::Timestamp(_, Some(name)) = result { Some(name.parse::<timezone::Tz>()?) } else { None };
        let truncate = |unit: &Unit, value: i64| {
            let wall = zone.as_ref().map_or(value, |zone| zone::to_wall(zone, value));
            match unit {
                // A repeated hour stays two hours.
                Unit::Micros(micros) => value.saturating_sub(wall.rem_euclid(*micros)),
                Unit::Days(start_of) => {
                    let midnight = zone::date_time(wall)
                        .map_or(wall, |moment| zone::epoch_day(start_of(moment.date())) * MICROS_PER_DAY);
                    zone.as_ref().map_or(midnight, |zone| zone::to_instant(zone, midnight))
                }
            }
        };
        Ok(Arc::new(map_by_text(arguments, rows, unit, truncate)?.with_data_type(result.clone())))
    }
}

/// Text as a timestamp, or as an instant on the given clock. Arrow's cast wants seconds, and fails at clock changes.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct ParseTimestamp(pub Option<Tz>);

impl Kernel for ParseTimestamp {
    fn name(&self) -> &'static str {
        "parse_timestamp"
    }

    fn return_type(&self, _: &[DataType]) -> DataType {
        timestamp(self.0)
    }

    fn run(&self, arguments: &[ColumnarValue], rows: usize, result: &DataType) -> Result<ArrayRef> {
        let parse = |text: &str| {
            tidemill_sources::timestamp(text, self.0).ok_or_else(|| {
                exec_datafusion_err!("'{text:.80}' is not a timestamp; write it like '2025-03-01 14:05:00'")
            })
        };
        let texts = cast(&arguments[0].to_array(rows)?, &DataType::Utf8View)?;
        let values: TimestampMicrosecondArray =
            texts.as_string_view().iter().map(|text| text.map(parse).transpose()).collect::<Result<_>>()?;
        Ok(Arc::new(values.with_data_type(result.clone())))
    }
}

/// A PostgreSQL template, such as `YYYY-MM`, in the `%Y-%m` notation of DataFusion's functions.
pub(super) fn strftime(template: &str) -> Result<String> {
    const PATTERNS: [(&str, &str); 24] = [
        ("FMMonth", "%B"),
        ("FMDay", "%A"),
        ("FMMM", "%-m"),
        ("FMDD", "%-d"),
        ("FMHH12", "%-I"),
        ("Month", "%B"),
        ("Mon", "%b"),
        ("Day", "%A"),
        ("Dy", "%a"),
        ("YYYY", "%Y"),
        ("IYYY", "%G"),
        ("YY", "%y"),
        ("MM", "%m"),
        ("DDD", "%j"),
        ("DD", "%d"),
        ("HH24", "%H"),
        ("HH12", "%I"),
        ("HH", "%I"),
        ("MI", "%M"),
        ("SS", "%S"),
        ("MS", "%3f"),
        ("US", "%6f"),
        ("IW", "%V"),
        ("Q", "%q"),
    ];
    let (mut format, mut rest, mut is_quoted) = (String::new(), template, false);
    while let Some(next) = rest.chars().next() {
        // The case of a name's pattern asks for that case.
        let matches = |(pattern, _): &&(&str, &str)| {
            rest.starts_with(pattern)
                || (*pattern == pattern.to_uppercase() && rest.starts_with(&pattern.to_lowercase()))
        };
        let (taken, written) =
            match PATTERNS.iter().chain(&[("AM", "%p"), ("PM", "%p")]).find(matches).filter(|_| !is_quoted) {
                Some((pattern, written)) => (pattern.len(), *written),
                None if next == '"' => (1, ""),
                None if next.is_alphanumeric() && !is_quoted && next != 'T' => {
                    return plan_err!("the template '{template}' is not understood from '{rest}' on");
                }
                None => (next.len_utf8(), &rest[..next.len_utf8()]),
            };
        is_quoted ^= next == '"';
        format += written;
        rest = &rest[taken..];
    }
    Ok(format)
}
