//! What a rule does to one value and to its column. Batches and pipelines share it.

use std::fmt;
use std::sync::Arc;

use unicode_properties::{GeneralCategory, UnicodeGeneralCategory};

use super::numeral::Numeral;
use crate::{Column, Error, Result, Type};

/// The bounds of an amount that is written as text.
const MOST_DIGITS: i64 = 38;
const MOST_SCALE: i64 = 18;
/// What Postgres allows before the point.
const MOST_WHOLE_DIGITS: i64 = 131_072;
/// What Postgres lets a column declare.
const MOST_PRECISION: i32 = 1000;

type Function = dyn Fn(&str) -> Result<String> + Send + Sync;

/// A function from one value's text to another's.
#[derive(Clone)]
pub(crate) enum Edit {
    Upper,
    Lower,
    /// Rounds text that anyone may have written, if it is an amount within the bounds.
    RoundText(u8),
    /// Rounds the cell of a numeric column, whatever its size.
    RoundNumber(u8),
    Own(Arc<Function>),
}

impl Edit {
    pub(crate) fn is_case(&self) -> bool {
        matches!(self, Self::Upper | Self::Lower)
    }

    /// Edits the value that `out` holds from `start` on. Only a rule of the user's, or rare text, allocates.
    #[inline]
    pub(crate) fn replace(&self, out: &mut String, start: usize, scratch: &mut String) -> Result<()> {
        match self {
            Self::Upper if out[start..].is_ascii() => out[start..].make_ascii_uppercase(),
            Self::Lower if out[start..].is_ascii() => out[start..].make_ascii_lowercase(),
            _ => {
                scratch.clear();
                self.append(&out[start..], scratch)?;
                out.truncate(start);
                out.push_str(scratch);
            }
        }
        Ok(())
    }

    /// Appends the edited value.
    #[inline]
    pub(super) fn append(&self, text: &str, out: &mut String) -> Result<()> {
        match self {
            Self::Upper => upper(text, out),
            Self::Lower => lower(text, out),
            Self::RoundText(places) => round_text(text, *places, out)?,
            Self::RoundNumber(places) => round_number(text, *places, out)?,
            Self::Own(function) => out.push_str(&function(text)?),
        }
        Ok(())
    }

    /// Gives `column` a type that holds every result, and returns the edit for its cells.
    pub(crate) fn fit(&self, column: &mut Column) -> Result<Self> {
        let (edit, ty) = match (self, &column.ty) {
            (Self::Own(_), _) => return Ok(self.clone()),
            (_, Type::Text | Type::Enum { .. } | Type::Uuid | Type::Other(_)) => (self.clone(), Type::Text),
            (Self::Upper | Self::Lower, _) => return Err(Error::fatal("only text has a case to change")),
            (&Self::RoundText(places) | &Self::RoundNumber(places), ty) => {
                (Self::RoundNumber(places), rounded_type(ty, places)?)
            }
        };
        column.ty = ty;
        // Even text may outgrow its declared length: `ß` becomes `SS`.
        column.declared_type.clear();
        (column.default, column.numbering, column.native) = (None, None, None);
        Ok(edit)
    }
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Upper => f.write_str("upper"),
            Self::Lower => f.write_str("lower"),
            Self::RoundText(places) | Self::RoundNumber(places) => write!(f, "round({places})"),
            Self::Own(_) => f.write_str("rule"),
        }
    }
}

fn rounded_type(ty: &Type, places: u8) -> Result<Type> {
    let (precision, scale) = match *ty {
        Type::Int16 => (5, 0),
        Type::Int32 => (10, 0),
        Type::Int64 => (19, 0),
        Type::Decimal(Some((precision, scale))) => (i32::from(precision), i32::from(scale)),
        Type::Decimal(None) | Type::Float32 | Type::Float64 | Type::Money { .. } => return Ok(Type::Decimal(None)),
        _ => return Err(Error::fatal("only a number or text can be rounded")),
    };
    // Dropping places can carry into a new digit: 99.995 becomes 100.00.
    let precision = (precision - scale).max(0) + i32::from(scale > places.into()) + i32::from(places);
    Ok(Type::Decimal((precision <= MOST_PRECISION).then_some((precision as u16, places.into()))))
}

/// Appends what `str::to_uppercase` returns.
#[inline]
pub(crate) fn upper(text: &str, out: &mut String) {
    if text.is_ascii() {
        let start = out.len();
        out.push_str(text);
        out[start..].make_ascii_uppercase();
    } else {
        out.extend(text.chars().flat_map(char::to_uppercase));
    }
}

/// Appends what `str::to_lowercase` returns.
fn lower(text: &str, out: &mut String) {
    if text.is_ascii() {
        let start = out.len();
        out.push_str(text);
        out[start..].make_ascii_lowercase();
    } else if text.contains('Σ') {
        // The one letter whose lower case depends on its neighbours.
        out.push_str(&text.to_lowercase());
    } else {
        out.extend(text.chars().flat_map(char::to_lowercase));
    }
}

fn round_text(text: &str, places: u8, out: &mut String) -> Result<()> {
    let text = text.trim_matches(|c| c <= ' ');
    if !text.is_ascii() {
        let plain: Option<String> = text.chars().map(to_ascii).collect();
        return round_text(&plain.ok_or_else(not_a_number)?, places, out);
    }
    let number = Numeral::parse(text).ok_or_else(not_a_number)?;
    let digits = number.powers().map_or(1, |powers| powers.end() + 1 + number.scale());
    if digits > MOST_DIGITS || number.scale().abs() > MOST_SCALE {
        return Err(Error::record(format!(
            "the number has more than {MOST_DIGITS} digits, or a scale outside -{MOST_SCALE} to {MOST_SCALE}"
        )));
    }
    number.round(places, out);
    Ok(())
}

fn round_number(text: &str, places: u8, out: &mut String) -> Result<()> {
    match Numeral::parse(text) {
        Some(number) if number.powers().is_none_or(|powers| *powers.end() < MOST_WHOLE_DIGITS) => {
            number.round(places, out);
        }
        None if matches!(text, "NaN" | "Infinity" | "-Infinity") => out.push_str(text),
        _ => return Err(not_a_number()),
    }
    Ok(())
}

/// ASCII as it is, and another script's decimal digit as an ASCII one. As in Java, none beyond U+FFFF counts.
fn to_ascii(c: char) -> Option<char> {
    match u32::from(c) {
        ..0x80 => Some(c),
        // A script's ten digits are in a row that starts at U+xxx0 or U+xxx6.
        code @ ..=0xffff if is_digit(code) => {
            char::from_digit(code % 16 - if is_digit(code & !15) { 0 } else { 6 }, 10)
        }
        _ => None,
    }
}

fn is_digit(code: u32) -> bool {
    char::from_u32(code).is_some_and(|c| c.general_category() == GeneralCategory::DecimalNumber)
}

#[cold]
fn not_a_number() -> Error {
    Error::record("the value is not a decimal number such as -1234.5")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rust_decimal::{Decimal, RoundingStrategy};

    use super::*;

    fn edited(edit: Edit, text: &str) -> Result<String> {
        let mut out = format!("é{text}");
        edit.replace(&mut out, 2, &mut "left over".into())?;
        Ok(out.strip_prefix('é').unwrap().into())
    }

    #[test]
    fn a_numeric_cell_may_have_any_size() {
        let round = |text: &str| edited(Edit::RoundNumber(2), text).unwrap();
        assert_eq!(round("0.66666666666666666667"), "0.67");
        assert_eq!(round("-1.5e-300"), "0.00");
        assert_eq!(round("1e+300"), format!("1{}.00", "0".repeat(300)));
        assert_eq!(round(&format!("{0}.{0}", "9".repeat(16_000))), format!("1{}.00", "0".repeat(16_000)));
        assert_eq!(["NaN", "Infinity", "-Infinity"].map(round), ["NaN", "Infinity", "-Infinity"]);
        assert!(edited(Edit::RoundNumber(2), "1e999999999").is_err());
    }

    #[test]
    fn every_script_counts_from_0_to_9() {
        let digits: String = ('\u{80}'..='\u{ffff}').filter_map(to_ascii).collect();
        assert_eq!(digits.len(), (0x80..=0xffff).filter(|&code| is_digit(code)).count());
        assert_eq!(digits, "0123456789".repeat(digits.len() / 10));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000)
        })]

        #[test]
        fn case_is_the_standard_librarys(text in "[a-zA-Z .]{0,8}|[aZ .ßΣσİﬁǅ]{0,8}|\\PC{0,8}") {
            prop_assert_eq!(edited(Edit::Upper, &text).unwrap(), text.to_uppercase());
            prop_assert_eq!(edited(Edit::Lower, &text).unwrap(), text.to_lowercase());
        }

        #[test]
        fn rounding_is_rust_decimals_in_every_spelling(
            digits in "-?([0-9]{1,20}|[0459]{1,8}|9{1,20})", scale in 0u32..=18, places in 0u8..7,
        ) {
            let number = Decimal::from_i128_with_scale(digits.parse().unwrap(), scale);
            let rounded = number.round_dp_with_strategy(places.into(), RoundingStrategy::MidpointAwayFromZero);
            let expected = format!("{:.*}", places.into(), rounded.normalize());
            for text in [number.to_string(), format!("{digits}e-{scale}")] {
                prop_assert_eq!(&edited(Edit::RoundText(places), &text).unwrap(), &expected);
                prop_assert_eq!(&edited(Edit::RoundNumber(places), &text).unwrap(), &expected);
            }
            prop_assert_eq!(edited(Edit::RoundText(places), &expected).unwrap(), expected);
        }

        #[test]
        fn the_largest_value_of_a_column_fits_its_rounded_type(precision in 1u16..30, scale in -5i16..35, places in 0u8..9) {
            let rounded = rounded_type(&Type::Decimal(Some((precision, scale))), places).unwrap();
            let Type::Decimal(Some((room, new_scale))) = rounded else { panic!("{rounded:?}") };
            let largest = edited(Edit::RoundNumber(places), &format!("{}e{}", "9".repeat(precision.into()), -scale)).unwrap();
            let needed = largest.replace('.', "").trim_start_matches('0').len();
            prop_assert!(room >= 1 && needed <= room.into() && new_scale == i16::from(places));
        }

        #[test]
        fn other_text_is_an_error_or_a_short_amount(text in "[-+.eE0-9 ٣é]{0,12}") {
            prop_assert!(edited(Edit::RoundText(2), &text).map_or(0, |amount| amount.len()) <= 60);
        }
    }
}
