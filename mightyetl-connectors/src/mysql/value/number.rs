//! Decimals, bits and bytes as Postgres prints them.

/// Appends `\x0aff`.
#[inline]
pub(crate) fn hex(bytes: &[u8], out: &mut String) {
    out.push_str("\\x");
    hex_digits(bytes, out);
}

/// Appends `0aff`.
#[inline]
pub(crate) fn hex_digits(bytes: &[u8], out: &mut String) {
    let digit = |half: u8| char::from(b"0123456789abcdef"[usize::from(half)] & 0x7f);
    out.reserve(bytes.len() * 2);
    for byte in bytes {
        out.push(digit(byte >> 4));
        out.push(digit(byte & 15));
    }
}

/// Appends the last `width` bits of a big-endian number.
pub(super) fn bits(bytes: &[u8], width: u8, out: &mut String) {
    let number = bytes.iter().fold(0u64, |number, &byte| number << 8 | u64::from(byte));
    out.extend((0..width.min(64)).rev().map(|bit| if number >> bit & 1 == 1 { '1' } else { '0' }));
}

/// A decimal without the zeros that ZEROFILL puts in front, and without a sign if it is zero.
#[inline]
pub(super) fn without_zerofill(text: &str) -> &str {
    match text.as_bytes() {
        [b'0', b'0'..=b'9', ..] => without_zerofill(&text[1..]),
        [b'-', digits @ ..] if digits.iter().all(|digit| matches!(digit, b'0' | b'.')) => &text[1..],
        _ => text,
    }
}
