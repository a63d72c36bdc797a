//! Debezium's encodings of dates and times.

use mightyetl_core::value::{self, Extended, Invalid};

use super::json::Json;

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// 30.4375 days.
const MONTH: i64 = 2_629_800 * SECOND;

pub(super) fn days(text: &str) -> Result<i32, Invalid> {
    Ok(match value::date(text)? {
        Extended::MinusInfinity => i32::MIN,
        Extended::Finite(days) => days,
        Extended::Infinity => i32::MAX,
    })
}

pub(super) fn since_1970(text: &str, unit: i64) -> Result<i128, Invalid> {
    Ok(match value::timestamp(text)? {
        // Debezium marks infinities differently in milliseconds and in microseconds.
        Extended::MinusInfinity if unit > 1 => -9_223_372_036_832_400_000,
        Extended::Infinity if unit > 1 => 9_223_372_036_825_200_000,
        Extended::MinusInfinity => i64::MIN.into(),
        Extended::Finite(at) => i128::from(at.days) * i128::from(DAY / unit) + i128::from(at.micros / unit),
        Extended::Infinity => i64::MAX.into(),
    })
}

pub(super) fn duration(text: &str) -> Result<i128, Invalid> {
    Ok(match value::interval(text)? {
        Extended::MinusInfinity => i64::MIN.into(),
        Extended::Finite(span) => {
            i128::from(span.months) * i128::from(MONTH)
                + i128::from(span.days) * i128::from(DAY)
                + i128::from(span.micros)
        }
        Extended::Infinity => i64::MAX.into(),
    })
}

/// Appends `"2024-05-01T10:00:00.000000Z"`, with at least `precision` digits of the fraction.
pub(super) fn iso_timestamp(text: &str, precision: u8, zone: &str, out: &mut Vec<u8>) -> Result<(), Invalid> {
    let Extended::Finite(at) = value::timestamp(text)? else {
        out.string(text);
        return Ok(());
    };
    out.push(b'"');
    iso_date(at.days, out);
    out.push(b'T');
    clock(at.micros, precision, out);
    out.raw(zone);
    out.push(b'"');
    Ok(())
}

/// Appends `2024-05-01`.
#[inline]
pub(crate) fn iso_date(days: i32, out: &mut Vec<u8>) {
    let (year, month, day) = value::civil(days);
    if !(0..=9999).contains(&year) {
        out.push(if year < 0 { b'-' } else { b'+' });
    }
    let year = i64::from(year).abs();
    if year > 9999 {
        out.integer(year / 10_000);
    }
    let [century, year, month, day] = [year / 100 % 100, year % 100, month.into(), day.into()].map(two_digits);
    out.extend_from_slice(&[century[0], century[1], year[0], year[1], b'-', month[0], month[1], b'-', day[0], day[1]]);
}

/// Appends `"10:00:00Z"`.
pub(super) fn utc_time(text: &str, out: &mut Vec<u8>) -> Result<(), Invalid> {
    let time = value::time_tz(text)?;
    out.push(b'"');
    clock((time.micros - i64::from(time.offset) * SECOND).rem_euclid(DAY), 0, out);
    out.raw("Z\"");
    Ok(())
}

/// Appends `10:00:00.5`, with at least `precision` digits of the fraction.
pub(crate) fn clock(micros: i64, precision: u8, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / SECOND, micros % SECOND);
    let [hour, minute, second] = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(two_digits);
    out.extend_from_slice(&[hour[0], hour[1], b':', minute[0], minute[1], b':', second[0], second[1], b'.']);
    let shortest = out.len() + usize::from(precision);
    out.extend_from_slice([fraction / 10_000, fraction / 100 % 100, fraction % 100].map(two_digits).as_flattened());
    while out.len() > shortest && out.pop_if(|digit| *digit == b'0').is_some() {}
    out.pop_if(|last| *last == b'.');
}

#[inline]
fn two_digits(number: i64) -> [u8; 2] {
    [b'0' + number as u8 / 10, b'0' + number as u8 % 10]
}
