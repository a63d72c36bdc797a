//! Floats as PHP's `json_encode` prints them.

use std::io::Write;

/// A decimal of no more digits is the shortest spelling of its nearest float.
const EXACT_DIGITS: usize = 15;

/// Appends the fewest digits that read back as the same float. What JSON has no number for becomes a string.
#[inline]
pub(super) fn write_float(written: &[u8], out: &mut Vec<u8>) -> Option<()> {
    if is_shortest(written.strip_prefix(b"-").unwrap_or(written)) {
        out.extend_from_slice(written);
        return Some(());
    }
    // Rust would also read such words as `infinity`.
    let is_numeral = written.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-'));
    if !is_numeral && !matches!(written, b"NAN" | b"INF" | b"-INF") {
        return None;
    }
    match str::from_utf8(written).ok()?.parse::<f64>().ok()? {
        f64::INFINITY => out.extend_from_slice(b"\"Infinity\""),
        f64::NEG_INFINITY => out.extend_from_slice(b"\"-Infinity\""),
        number if number.is_nan() => out.extend_from_slice(b"\"NaN\""),
        number => {
            out.extend(number.is_sign_negative().then_some(b'-'));
            write_size(number.abs(), out);
        }
    }
    Some(())
}

#[inline]
fn is_shortest(size: &[u8]) -> bool {
    let (whole, rest) = size.split_at(size.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let is_fraction = matches!(rest, [b'.', digits @ .., b'1'..=b'9'] if digits.iter().all(u8::is_ascii_digit));
    size.len() <= EXACT_DIGITS
        && matches!(whole, [b'0'] | [b'1'..=b'9', ..])
        && (rest.is_empty() || is_fraction)
        && !size.starts_with(b"0.0000")
}

fn write_size(size: f64, out: &mut Vec<u8>) {
    if size == 0.0 || (1e-4..1e17).contains(&size) && size.fract() == 0.0 {
        _ = write!(out, "{size}");
        return;
    }
    let mut buffer = zmij::Buffer::new();
    let shortest = buffer.format_finite(size);
    if (1e-4..1e17).contains(&size) {
        return out.extend_from_slice(shortest.as_bytes());
    }
    // Just below 1e-4, zmij has no exponent yet.
    let (digits, exponent) = match shortest.strip_prefix("0.0000") {
        Some(digits) => (digits, "-5"),
        None => shortest.split_once('e').expect("a float of this size has an exponent"),
    };
    let (first, rest) = digits.split_at(1);
    let rest = if rest.is_empty() { "0" } else { rest.trim_start_matches('.') };
    let sign = if exponent.starts_with(['+', '-']) { "" } else { "+" };
    _ = write!(out, "{first}.{rest}e{sign}{exponent}");
}
