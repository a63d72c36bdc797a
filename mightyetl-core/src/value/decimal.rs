//! Decimals of any size.

use std::fmt::Write;
use std::iter::repeat_n;

use super::{Extended, Invalid};

/// What Postgres allows before and after the point. Converting to binary takes the square of the length.
const MOST_DIGITS: usize = 131_072 + 16_383;
/// What Postgres allows before the point.
const MOST_PLACES: u32 = 131_072;
/// Holds every digit that Postgres allows. Converting takes the square of the length.
const MOST_BYTES: usize = 61_240;
const INVALID: Invalid = Invalid("decimal");

/// A finite decimal, with its digits as they were written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decimal<'a> {
    negative: bool,
    whole: &'a str,
    fraction: &'a str,
}

/// Reads `-12.50`, `Infinity` or `-Infinity`. `NaN` is `None`.
pub fn decimal(text: &str) -> Result<Option<Extended<Decimal<'_>>>, Invalid> {
    match text {
        "NaN" => return Ok(None),
        "Infinity" => return Ok(Some(Extended::Infinity)),
        "-Infinity" => return Ok(Some(Extended::MinusInfinity)),
        _ => {}
    }
    let digits = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let valid = (1..=MOST_DIGITS).contains(&(whole.len() + fraction.len()))
        && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    let negative = digits.len() < text.len();
    valid.then_some(Some(Extended::Finite(Decimal { negative, whole, fraction }))).ok_or(INVALID)
}

impl Decimal<'_> {
    /// How many digits follow the point: 2 for `1.50`.
    pub fn scale(self) -> i32 {
        self.fraction.len() as i32
    }

    /// The least scale that holds it exactly: 1 for `1.50`, -2 for `100`, and 0 for zero.
    pub fn least_scale(self) -> i32 {
        let zeros = self.digits().rev().position(|digit| digit != 0);
        zeros.map_or(0, |zeros| self.scale() - zeros as i32)
    }

    /// Appends the number times 10 to the power of `scale`, as the shortest big-endian two's complement.
    ///
    /// A scale that would drop a digit other than zero is an error.
    pub fn unscaled(self, scale: i32, out: &mut Vec<u8>) -> Result<(), Invalid> {
        let count = self.whole.len() as i64 + i64::from(scale);
        let count = usize::try_from(count).unwrap_or(0);
        if count > MOST_DIGITS || self.digits().skip(count).any(|digit| digit != 0) {
            return Err(Invalid("decimal of its column's scale"));
        }
        let digits = self.digits().chain(std::iter::repeat(0)).take(count);
        let start = out.len();
        if count <= 38 {
            out.extend(digits.fold(0, |sum, digit| sum * 10 + u128::from(digit)).to_be_bytes());
        } else {
            out.push(0);
            out.extend(limbs(digits).iter().rev().flat_map(|limb| limb.to_be_bytes()));
        }
        let number = &mut out[start..];
        if self.negative {
            let mut carry = true;
            for byte in number.iter_mut().rev() {
                (*byte, carry) = (!*byte).overflowing_add(carry.into());
            }
        }
        let repeats_sign = |pair: &&[u8]| matches!(pair, [0, 0..0x80] | [0xff, 0x80..=0xff]);
        let padding = number.windows(2).take_while(repeats_sign).count();
        out.drain(start..start + padding);
        Ok(())
    }

    fn digits(self) -> impl DoubleEndedIterator<Item = u8> {
        self.whole.bytes().chain(self.fraction.bytes()).map(|byte| byte - b'0')
    }
}

/// The number in base 2^64, least significant first.
fn limbs(digits: impl Iterator<Item = u8>) -> Vec<u64> {
    let mut digits = digits.peekable();
    let mut limbs = Vec::new();
    while digits.peek().is_some() {
        let chunk = digits.by_ref().take(19);
        let (mut carry, factor) =
            chunk.fold((0, 1u64), |(sum, factor), digit| (sum * 10 + u64::from(digit), factor * 10));
        for limb in &mut limbs {
            (*limb, carry) = u64::carrying_mul(*limb, factor, carry);
        }
        limbs.extend((carry > 0).then_some(carry));
    }
    limbs
}

/// Appends a big-endian two's complement, divided by 10 to the power of `scale`. It uses `bytes` up.
pub fn write_unscaled(bytes: &mut [u8], scale: i32, out: &mut String) -> Result<(), Invalid> {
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

/// Divides the digits from `start` on by 10 to the power of `scale`.
pub fn place_point(start: usize, scale: i32, out: &mut String) -> Result<(), Invalid> {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn finite(text: &str) -> Decimal<'_> {
        let Ok(Some(Extended::Finite(number))) = decimal(text) else { panic!("{text} is not finite") };
        number
    }

    fn unscaled(text: &str, scale: i32) -> Result<Vec<u8>, Invalid> {
        let mut out = Vec::new();
        finite(text).unscaled(scale, &mut out).map(|()| out)
    }

    #[test]
    fn t3_non_finite_numbers_are_kept_and_other_words_refused() {
        assert_eq!(decimal("NaN"), Ok(None));
        assert_eq!(decimal("-Infinity"), Ok(Some(Extended::MinusInfinity)));
        for text in ["", "-", ".", "1.2.3", "1e5", "--1", "one", &"1".repeat(MOST_DIGITS + 1)] {
            assert_eq!(decimal(text), Err(INVALID));
        }
    }

    #[test]
    fn t4_scale_is_kept_and_may_be_negative() {
        assert_eq!((finite("1.50").scale(), finite("1.50").least_scale()), (2, 1));
        assert_eq!((finite("100").least_scale(), finite("0.00").least_scale()), (-2, 0));
        assert_eq!(unscaled("12300", -2).unwrap(), [123]);
        assert_eq!(unscaled("0", -2).unwrap(), [0]);
        assert!(unscaled("1.25", 1).is_err());
        let two_to_the_192 = "6277101735386680763835789423207666416102355444464034512896";
        assert_eq!(unscaled(two_to_the_192, 0).unwrap(), [&[1][..], &[0; 24]].concat());
        assert_eq!(unscaled(&format!("-{two_to_the_192}"), 0).unwrap(), [&[0xff][..], &[0; 24]].concat());
    }

    proptest! {
        #![proptest_config(super::super::tests::seeded())]

        #[test]
        fn unscaled_bytes_are_the_shortest_twos_complement(number in any::<i128>(), shift in 0u32..128, padding in 0usize..45) {
            let number = number >> shift;
            let digits = format!("{}{:03}", "0".repeat(padding), number.unsigned_abs());
            let (whole, fraction) = digits.split_at(digits.len() - 2);
            let text = format!("{}{whole}.{fraction}", if number < 0 { "-" } else { "" });
            let bits = 129 - if number < 0 { number.leading_ones() } else { number.leading_zeros() };
            prop_assert_eq!(unscaled(&text, 2).unwrap(), &number.to_be_bytes()[16 - bits.div_ceil(8) as usize..]);
        }
    }
}
