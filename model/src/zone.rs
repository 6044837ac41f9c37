//! Wall clocks and instants, both as microseconds since 1970.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Offset, TimeZone};
use chrono_tz::Tz;

use crate::ColumnType;

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
/// 0001-01-01 and 9999-12-31, in days since 1970. They stand in for infinite dates.
pub const FIRST_DAY: i64 = -719_162;
pub const LAST_DAY: i64 = 2_932_896;
pub const FIRST_MICRO: i64 = FIRST_DAY * MICROS_PER_DAY;
pub const LAST_MICRO: i64 = (LAST_DAY + 1) * MICROS_PER_DAY - 1;

pub fn date_time(micros: i64) -> Option<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|moment| moment.naive_utc())
}

#[inline]
pub fn epoch_day(date: NaiveDate) -> i64 {
    date.to_epoch_days().into()
}

fn offset_at(zone: &impl TimeZone, instant: i64) -> i64 {
    let offset = date_time(instant).map_or(0, |utc| zone.offset_from_utc_datetime(&utc).fix().local_minus_utc());
    i64::from(offset) * MICROS_PER_SECOND
}

/// What the clocks in `zone` show at `instant`.
pub fn to_wall(zone: &impl TimeZone, instant: i64) -> i64 {
    instant.saturating_add(offset_at(zone, instant))
}

/// The instant that `wall` names. As in PostgreSQL, a repeated time is its later instant,
/// and a skipped time is read with the offset from before the change.
pub fn to_instant(zone: &impl TimeZone, wall: i64) -> i64 {
    let later = date_time(wall).and_then(|local| zone.offset_from_local_datetime(&local).latest());
    wall.saturating_sub(match later {
        Some(offset) => i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND,
        None => offset_at(zone, wall.saturating_sub(MICROS_PER_DAY)),
    })
}

/// The earliest wall time that [`to_instant`] puts at or after `instant`: a bound that cuts
/// zoneless values where `instant` cuts their instants.
pub fn wall_bound(zone: &impl TimeZone, instant: i64) -> i64 {
    let candidates = [-MICROS_PER_DAY, 0, MICROS_PER_DAY]
        .map(|shift| instant.saturating_add(offset_at(zone, instant.saturating_add(shift))));
    if let Some(exact) = candidates.into_iter().filter(|wall| to_instant(zone, *wall) == instant).min() {
        return exact;
    }
    // The instant lies in the first run of a repeated hour, which no wall time names.
    let (mut low, mut high) = (candidates[2].min(candidates[0]), candidates[2].max(candidates[0]));
    while low < high {
        let middle = low + (high - low) / 2;
        if to_instant(zone, middle) >= instant { high = middle } else { low = middle + 1 }
    }
    low
}

/// The first value of a partition column that belongs to `day` in the model's zone.
pub fn day_start(day: NaiveDate, kind: &ColumnType, zone: Tz) -> i64 {
    let midnight = epoch_day(day).saturating_mul(MICROS_PER_DAY);
    match kind {
        ColumnType::Date => epoch_day(day),
        ColumnType::Timestamp => midnight,
        ColumnType::TimestampTz => {
            let first = date_time(midnight).and_then(|local| zone.from_local_datetime(&local).earliest());
            first.map_or_else(|| to_instant(&zone, midnight), |moment| moment.timestamp_micros())
        }
        _ => i64::from(day.year()) * 10_000 + i64::from(day.month() * 100 + day.day()),
    }
}

#[cfg(test)]
mod tests {
    use chrono_tz::Europe::Berlin;

    use super::*;

    fn micros(text: &str) -> i64 {
        text.parse::<NaiveDateTime>().unwrap().and_utc().timestamp_micros()
    }

    #[test]
    fn clock_changes_follow_postgresql() {
        assert_eq!(to_instant(&Berlin, micros("2025-03-30T02:30:00")), micros("2025-03-30T01:30:00"));
        assert_eq!(to_instant(&Berlin, micros("2025-10-26T02:30:00")), micros("2025-10-26T01:30:00"));
    }

    #[test]
    fn a_bound_cuts_wall_times_where_it_cuts_instants() {
        let quarter_hour = 900 * MICROS_PER_SECOND;
        for (start, step) in [("2025-10-25T22:00:00", 1), ("2025-03-29T22:00:00", 4)] {
            let times = || (0..32).map(|n| micros(start) + n * quarter_hour);
            for instant in times().step_by(step) {
                let bound = wall_bound(&Berlin, instant);
                assert!(times().all(|wall| (wall >= bound) == (to_instant(&Berlin, wall) >= instant)));
            }
        }
    }
}
