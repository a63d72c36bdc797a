//! Numbers as people and JSON write them, read digit by digit so that nothing is lost at any size.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

/// Further than any digit that is ever printed, and too near for a sum to overflow.
const FARTHEST_EXPONENT: i64 = 1 << 40;

/// A decimal such as `+.5` or `12.50e-3`. A [`Decimal`](crate::value::Decimal) has only a cell's canonical form.
pub(crate) struct Numeral<'a> {
    pub(crate) negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Numeral<'a> {
    /// Reads an optional sign, digits with at most one point, and an optional exponent.
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        let (negative, rest) = sign(text.as_bytes());
        let (whole, rest) = digits(rest);
        let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), digits);
        let exponent = match rest {
            [] => 0,
            [b'e' | b'E', rest @ ..] => {
                let (negative, rest) = sign(rest);
                let (digits @ [_, ..], []) = digits(rest) else { return None };
                let size =
                    digits.iter().fold(0, |sum, digit| FARTHEST_EXPONENT.min(sum * 10 + i64::from(digit - b'0')));
                if negative { -size } else { size }
            }
            _ => return None,
        };
        (whole.len() + fraction.len() > 0).then_some(Self { negative, whole, fraction, exponent })
    }

    /// The digits after the point, minus the exponent.
    pub(crate) fn scale(&self) -> i64 {
        self.fraction.len() as i64 - self.exponent
    }

    /// The digit that counts 10 to this power.
    #[inline]
    pub(crate) fn digit(&self, power: i64) -> u8 {
        let written = match power - self.exponent {
            place @ 0.. => usize::try_from(self.whole.len() as i64 - 1 - place).ok().map(|index| &self.whole[index]),
            place => usize::try_from(-1 - place).ok().and_then(|index| self.fraction.get(index)),
        };
        written.map_or(0, |digit| digit - b'0')
    }

    /// The powers of 10 from its last to its first digit other than zero. Zero has none.
    pub(crate) fn powers(&self) -> Option<RangeInclusive<i64>> {
        let all = || self.whole.iter().chain(self.fraction);
        let leading = all().position(|&digit| digit != b'0')? as i64;
        let trailing = all().rev().position(|&digit| digit != b'0')? as i64;
        Some(trailing - self.scale()..=self.exponent + self.whole.len() as i64 - 1 - leading)
    }

    /// Compares the numbers, however they are written.
    pub(super) fn compare(&self, other: &Self) -> Ordering {
        let (Some(ours), Some(theirs)) = (self.powers(), other.powers()) else {
            let sign = |number: &Self| number.powers().map_or(0, |_| if number.negative { -1 } else { 1 });
            return sign(self).cmp(&sign(other));
        };
        let size = ours.end().cmp(theirs.end()).then_with(|| {
            let powers = || (*ours.start().min(theirs.start())..=*ours.end()).rev();
            powers().map(|power| self.digit(power)).cmp(powers().map(|power| other.digit(power)))
        });
        other.negative.cmp(&self.negative).then(if self.negative { size.reverse() } else { size })
    }

    /// Appends it with exactly `places` places, ties away from zero, and no exponent, `+` or negative zero.
    ///
    /// The caller bounds its size.
    pub(crate) fn round(&self, places: impl Into<i64>, out: &mut String) {
        let last = -places.into();
        // Rounding up raises the lowest digit that is not 9, and clears those below it.
        let raised = (self.digit(last - 1) >= 5).then(|| (last..).find(|&power| self.digit(power) != 9)).flatten();
        let digit = |power| match raised {
            Some(raised) if power < raised => '0',
            _ => char::from(b'0' + self.digit(power) + u8::from(raised == Some(power))),
        };
        let highest = self.powers().map(|powers| *powers.end()).max(raised).filter(|&highest| highest >= last);
        out.extend((self.negative && highest.is_some()).then_some('-'));
        out.extend((0..highest.unwrap_or(0).max(0) + 1).rev().map(digit));
        out.extend((last < 0).then_some('.'));
        out.extend((last..0).rev().map(digit));
    }
}

fn sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    }
}

fn digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}
