//! How numbers, and the strings inside objects and arrays, are written in stored text.

use std::fmt::Write;

use crate::steps::numeral::Numeral;

/// Appends a JSON number. An integer keeps its digits. Any other is laid out as Java prints a `double`, unless that
/// would change its value: then it stays as it was written.
pub(super) fn number(token: &str, out: &mut String) {
    if !token.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E')) {
        return out.push_str(if token == "-0" { "0" } else { token });
    }
    match Numeral::parse(token).filter(|number| survives_binary64(token, number)) {
        Some(number) => lay_out(&number, out),
        None => out.push_str(token),
    }
}

/// Whether the shortest digits of the nearest binary64 are the number's own.
fn survives_binary64(token: &str, number: &Numeral<'_>) -> bool {
    let Some(powers) = number.powers() else { return true };
    match powers.end() - powers.start() + 1 {
        // Binary64 tells apart all numbers of 15 digits in its normal range.
        ..=15 if powers.end().abs() <= 300 => true,
        ..=17 => token.parse().is_ok_and(|nearest: f64| {
            Numeral::parse(zmij::Buffer::new().format(nearest)).is_some_and(|shortest| {
                shortest.powers().as_ref() == Some(&powers)
                    && powers.clone().all(|power| shortest.digit(power) == number.digit(power))
            })
        }),
        _ => false,
    }
}

fn lay_out(number: &Numeral<'_>, out: &mut String) {
    let (lowest, highest) = number.powers().map_or((0, 0), |powers| powers.into_inner());
    let exponent = if (-3..7).contains(&highest) { 0 } else { highest };
    let digit = |power| char::from(b'0' + number.digit(power));
    out.extend(number.negative.then_some('-'));
    out.extend((exponent..=highest.max(exponent)).rev().map(digit));
    out.push('.');
    out.extend((lowest.min(exponent - 1)..exponent).rev().map(digit));
    if exponent != 0 {
        _ = write!(out, "E{exponent}");
    }
}

/// Appends a JSON string. Unlike serde_json's, its escapes have upper-case hex digits.
pub(super) fn quoted(mut text: &str, out: &mut String) {
    out.push('"');
    while let Some(at) = text.bytes().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
        out.push_str(&text[..at]);
        match text.as_bytes()[at] {
            b'"' => out.push_str("\\\""),
            b'\\' => out.push_str("\\\\"),
            0x08 => out.push_str("\\b"),
            b'\t' => out.push_str("\\t"),
            b'\n' => out.push_str("\\n"),
            0x0c => out.push_str("\\f"),
            b'\r' => out.push_str("\\r"),
            other => _ = write!(out, "\\u{other:04X}"),
        }
        text = &text[at + 1..];
    }
    out.push_str(text);
    out.push('"');
}
