//! Dates and times as Postgres prints them.

/// Appends `2024-05-01`.
#[inline]
pub(crate) fn date(year: u16, month: u8, day: u8, out: &mut String) {
    pair(u32::from(year) / 100, out);
    pair(u32::from(year) % 100, out);
    out.push('-');
    pair(month.into(), out);
    out.push('-');
    pair(day.into(), out);
}

/// Appends `10:00:00` or `838:59:59`.
#[inline]
pub(crate) fn clock(hours: u32, minute: u8, second: u8, out: &mut String) {
    pair(hours, out);
    out.push(':');
    pair(minute.into(), out);
    out.push(':');
    pair(second.into(), out);
}

/// Appends `.5`, or nothing for zero.
#[inline]
pub(crate) fn fraction(micros: u32, out: &mut String) {
    if micros != 0 {
        out.push('.');
        out.push_str(itoa::Buffer::new().format(1_000_000 + u64::from(micros))[1..].trim_end_matches('0'));
    }
}

/// Whether the calendar has this day. MySQL can also store zero in any part, and the 31st of any month.
#[inline]
pub(super) fn exists(year: u16, month: u8, day: u8) -> bool {
    let days = match month {
        1 | 3 | 5 | 7 | 8 | 10 | 12 => 31,
        4 | 6 | 9 | 11 => 30,
        2 => 28 + u8::from(year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400))),
        _ => 0,
    };
    year > 0 && (1..=days).contains(&day)
}

/// Appends at least two digits.
#[inline]
fn pair(number: u32, out: &mut String) {
    match number {
        ..100 => {
            out.push(char::from(b'0' + (number / 10) as u8));
            out.push(char::from(b'0' + (number % 10) as u8));
        }
        _ => out.push_str(itoa::Buffer::new().format(number)),
    }
}
