//! Dates, times and intervals, from counts and from ISO 8601, in canonical text. Nothing is rounded.

use std::fmt::Write;

use mightyetl_core::value::{self, Extended, Interval, Invalid, Timestamp};

/// Units, in nanoseconds.
pub(super) const MICRO: i64 = 1000;
pub(super) const MILLI: i64 = 1000 * MICRO;
pub(super) const DAY: i64 = 86_400_000 * MILLI;

const MICROS_IN_DAY: i64 = DAY / MICRO;
/// The days that Postgres has dates for. Writers spell the infinities in several ways, all outside of these.
const DAYS: std::ops::RangeInclusive<i128> = -2_440_588..=2_145_042_905;

pub(super) fn micros(count: i128, unit: i64) -> Result<i128, Invalid> {
    match unit {
        MICRO => Ok(count),
        1 if count % 1000 == 0 => Ok(count / 1000),
        1 => Err(Invalid("number of whole microseconds")),
        _ => count.checked_mul((unit / MICRO).into()).ok_or(Invalid("count of time")),
    }
}

pub(super) fn date(days: i128, out: &mut String) {
    if DAYS.contains(&days) {
        value::write_date(days as i32, out);
    } else {
        out.push_str(if days < 0 { "-infinity" } else { "infinity" });
    }
}

pub(super) fn time(micros: i128, out: &mut String) -> Result<(), Invalid> {
    let micros = u64::try_from(micros).ok().filter(|&micros| micros <= MICROS_IN_DAY as u64);
    micros.map(|micros| value::write_time(micros.into(), out)).ok_or(Invalid("time"))
}

/// The infinity that a count stands for, in a timestamp or an interval.
pub(super) fn infinity(count: i128) -> Option<&'static str> {
    match i64::try_from(count) {
        Ok(i64::MAX | 9_223_372_036_825_200_000) => Some("infinity"),
        Ok(i64::MIN | -9_223_372_036_832_400_000) => Some("-infinity"),
        _ => None,
    }
}

pub(super) fn timestamp(micros: i128, zone: &str, out: &mut String) -> Result<(), Invalid> {
    let days = micros.div_euclid(MICROS_IN_DAY.into());
    DAYS.contains(&days).then_some(()).ok_or(Invalid("timestamp"))?;
    value::write_timestamp(
        Timestamp { days: days as i32, micros: (micros - days * i128::from(MICROS_IN_DAY)) as i64 },
        zone,
        out,
    );
    Ok(())
}

/// Reads `2024-05-01T10:00:00.500Z` or a cell's text. `zone` is `+00` for a type that needs an offset, or empty.
pub(super) fn iso_timestamp(text: &str, zone: &str, out: &mut String) -> Result<(), Invalid> {
    if matches!(text, "infinity" | "-infinity") {
        out.push_str(text);
        return Ok(());
    }
    let start = out.len();
    let (text, era) = text.strip_suffix(" BC").map_or((text, ""), |text| (text, " BC"));
    let (day, clock) = text.split_once(['T', ' ']).ok_or(Invalid("timestamp"))?;
    let era = iso_day(day, out)?.unwrap_or(era);
    out.push(' ');
    match (iso_clock(clock, out), zone) {
        ("", "+00") => return Err(Invalid("timestamp with an offset")),
        ("" | "+00" | "+00:00", _) | (_, "+00") => out.push_str(era),
        _ => return Err(Invalid("timestamp without an offset")),
    }
    let Extended::Finite(at) = value::timestamp(&out[start..])? else { return Err(Invalid("timestamp")) };
    out.truncate(start);
    value::write_timestamp(at, zone, out);
    Ok(())
}

pub(super) fn iso_date(text: &str, out: &mut String) -> Result<(), Invalid> {
    let start = out.len();
    if text == "-infinity" {
        out.push_str(text);
    } else if let Some(era) = iso_day(text.strip_suffix('Z').unwrap_or(text), out)? {
        out.push_str(era);
    }
    value::date(&out[start..]).map(drop)
}

pub(super) fn iso_time(text: &str, is_zoned: bool, out: &mut String) -> Result<(), Invalid> {
    let start = out.len();
    iso_clock(if is_zoned { text } else { text.strip_suffix('Z').unwrap_or(text) }, out);
    if is_zoned { value::time_tz(&out[start..]).map(drop) } else { value::time(&out[start..]).map(drop) }
}

/// Appends a date without its era, which it returns if the year has a sign or is zero.
fn iso_day(text: &str, out: &mut String) -> Result<Option<&'static str>, Invalid> {
    if !text.starts_with('-') && !text.starts_with("0000-") {
        out.push_str(text.strip_prefix('+').unwrap_or(text));
        return Ok(None);
    }
    let (year, rest) = text.trim_start_matches('-').split_once('-').ok_or(Invalid("date"))?;
    _ = write!(out, "{:04}-{rest}", u64::from(year.parse::<u32>().map_err(|_| Invalid("date"))?) + 1);
    Ok(Some(" BC"))
}

/// Appends a time of day without the last zeros of its fraction, and its offset, which it returns.
fn iso_clock<'t>(text: &'t str, out: &mut String) -> &'t str {
    let (time, offset) = text.split_at(text.find(['Z', '+', '-']).unwrap_or(text.len()));
    let offset = if offset == "Z" { "+00" } else { offset };
    out.push_str(if time.contains('.') { time.trim_end_matches('0').trim_end_matches('.') } else { time });
    out.push_str(offset);
    offset
}

/// Reads `P1Y2M3DT4H5M6.789S`, each part with its own sign, or a cell's text.
pub(super) fn iso_interval(text: &str, out: &mut String) -> Result<(), Invalid> {
    let Some(parts) = text.strip_prefix('P') else { return value::interval(text).map(|_| out.push_str(text)) };
    let read = || {
        let (days, time) = parts.split_once('T').unwrap_or((parts, ""));
        let mut sums = [0i128; 3];
        for (text, is_time) in [(days, false), (time, true)] {
            for part in text.split_inclusive(|c: char| c.is_ascii_alphabetic()) {
                let (count, unit) = part.split_at_checked(part.len() - 1)?;
                let (whole, fraction) = count.split_once('.').unwrap_or((count, ""));
                let (sum, factor) = match (unit, is_time, fraction.trim_end_matches('0').len()) {
                    ("Y", false, 0) => (0, 12),
                    ("M", false, 0) => (0, 1),
                    ("W", false, 0) => (1, 7),
                    ("D", false, 0) => (1, 1),
                    ("H", true, 0) => (2, 3_600_000_000),
                    ("M", true, 0) => (2, 60_000_000),
                    ("S", true, ..=6) => (2, 1_000_000),
                    _ => return None,
                };
                let mut digits = fraction.chars().chain(['0'; 6]).take(6);
                let micros = i128::from(digits.try_fold(0, |sum, digit| Some(sum * 10 + digit.to_digit(10)?))?);
                let micros = if whole.starts_with('-') { -micros } else { micros };
                sums[sum] += i128::from(whole.parse::<i64>().ok()?) * factor + micros;
            }
        }
        let [months, days, micros] = sums;
        Some(Interval { months: months.try_into().ok()?, days: days.try_into().ok()?, micros: micros.try_into().ok()? })
    };
    value::write_interval(read().ok_or(Invalid("interval"))?, out);
    Ok(())
}
