//! Decimals of any size, from Kafka Connect's binary form and from JSON's numbers.

use std::fmt::Write;
use std::iter::repeat_n;

use mightyetl_core::value::{self, Invalid};

const INVALID: Invalid = Invalid("decimal");
/// What Postgres allows before the point.
const MOST_PLACES: u32 = 131_072;
/// Holds every digit that Postgres allows. Converting takes the square of the length.
const MOST_BYTES: usize = 61_240;

/// Appends a big-endian two's complement, divided by 10 to the power of `scale`. It uses `bytes` up.
pub(crate) fn unscaled(bytes: &mut [u8], scale: i32, out: &mut String) -> Result<(), Invalid> {
    (1..=MOST_BYTES).contains(&bytes.len()).then_some(()).ok_or(INVALID)?;
    if bytes[0] >= 0x80 {
        out.push('-');
        let mut carry = true;
        for byte in bytes.iter_mut().rev() {
            (*byte, carry) = (!*byte).overflowing_add(carry.into());
        }
    }
    let (start, number) = (out.len(), |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u128::from(byte)));
    if bytes.len() <= 16 {
        out.push_str(itoa::Buffer::new().format(number(bytes)));
    } else {
        const BASE: u128 = 10u128.pow(19);
        let mut groups = Vec::<u64>::new();
        for limb in bytes.rchunks(8).rev() {
            let mut carry = number(limb);
            for group in &mut groups {
                let sum = (u128::from(*group) << 64) + carry;
                (*group, carry) = ((sum % BASE) as u64, sum / BASE);
            }
            while carry > 0 {
                groups.push((carry % BASE) as u64);
                carry /= BASE;
            }
        }
        _ = write!(out, "{}", groups.pop().unwrap_or_default());
        groups.iter().rev().for_each(|group| _ = write!(out, "{group:019}"));
    }
    place_point(start, scale, out)
}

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
    place_point(start, scale, out)
}

/// Divides the digits from `start` on by 10 to the power of `scale`.
fn place_point(start: usize, scale: i32, out: &mut String) -> Result<(), Invalid> {
    (scale.unsigned_abs() <= MOST_PLACES).then_some(()).ok_or(INVALID)?;
    let places = scale.unsigned_abs() as usize;
    if scale > 0 {
        let zeros = (places + 1).saturating_sub(out.len() - start);
        match "00000000000000000000".get(..zeros) {
            Some(zeros) => out.insert_str(start, zeros),
            None => out.insert_str(start, &"0".repeat(zeros)),
        }
        out.insert(out.len() - places, '.');
    } else if &out[start..] != "0" {
        out.extend(repeat_n('0', places));
    }
    Ok(())
}
