//! Decimals of any size, from JSON's numbers.

use mightyetl_core::value::{self, Invalid};

const INVALID: Invalid = Invalid("decimal");

/// Appends digits that may have an exponent, or a name for what is not finite.
pub(super) fn digits(text: &str, out: &mut String) -> Result<(), Invalid> {
    let text = match text {
        "NAN" => "NaN",
        "POSITIVE_INFINITY" => "Infinity",
        "NEGATIVE_INFINITY" => "-Infinity",
        _ => text,
    };
    let Some((mantissa, exponent)) = text.split_once(['e', 'E']) else {
        return value::decimal(text).map(|_| out.push_str(text));
    };
    let Some(value::Extended::Finite(number)) = value::decimal(mantissa)? else { return Err(INVALID) };
    let scale = exponent.parse().ok().and_then(|exponent| number.scale().checked_sub(exponent)).ok_or(INVALID)?;
    out.extend(mantissa.starts_with('-').then_some('-'));
    let start = out.len();
    out.extend(mantissa.chars().filter(char::is_ascii_digit).skip_while(|&digit| digit == '0'));
    out.extend((out.len() == start).then_some('0'));
    value::place_point(start, scale, out)
}
