//! Dates, times and intervals as Postgres prints them.

use std::fmt::Write;

use super::{Interval, Timestamp, civil};

/// Appends the text of the date that is `days` after 1970-01-01.
pub fn write_date(days: i32, out: &mut String) {
    let era = calendar(days, out);
    out.push_str(era);
}

/// Appends a time of day, or a span of any number of hours.
pub fn write_time(micros: i128, out: &mut String) {
    out.extend((micros < 0).then_some('-'));
    clock(micros.unsigned_abs(), out);
}

/// Appends the text of an interval.
pub fn write_interval(Interval { months, days, micros }: Interval, out: &mut String) {
    let (start, mut follows_minus) = (out.len(), false);
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if count != 0 {
            let (plus, plural) = (if follows_minus && count > 0 { "+" } else { "" }, if count == 1 { "" } else { "s" });
            _ = write!(out, "{plus}{count} {unit}{plural} ");
            follows_minus = count < 0;
        }
    }
    if micros == 0 && out.len() > start {
        out.pop();
    } else {
        out.extend((follows_minus && micros > 0).then_some('+'));
        write_time(micros.into(), out);
    }
}

/// Appends the text of a timestamp. `zone` is `+00` for a type with a zone, or empty.
pub fn write_timestamp(at: Timestamp, zone: &str, out: &mut String) {
    let era = calendar(at.days, out);
    out.push(' ');
    clock(at.micros as u128, out);
    out.push_str(zone);
    out.push_str(era);
}

/// Appends a date, and returns its era.
fn calendar(days: i32, out: &mut String) -> &'static str {
    let (year, month, day) = civil(days);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    padded(year, 4, out);
    for part in [month, day] {
        out.push('-');
        padded(part, 2, out);
    }
    era
}

fn clock(micros: u128, out: &mut String) {
    const HOUR: u128 = 3_600_000_000;
    let (hours, rest) = (micros / HOUR, (micros % HOUR) as u32);
    padded(hours, 2, out);
    for part in [rest / 60_000_000, rest / 1_000_000 % 60] {
        out.push(':');
        padded(part, 2, out);
    }
    if !rest.is_multiple_of(1_000_000) {
        out.push('.');
        padded(rest % 1_000_000, 6, out);
        out.truncate(out.trim_end_matches('0').len());
    }
}

#[inline]
fn padded(number: impl itoa::Integer, width: usize, out: &mut String) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number);
    out.push_str(&"000000"[..width.saturating_sub(digits.len())]);
    out.push_str(digits);
}
