//! Floats as Postgres prints them.

use std::fmt::{LowerExp, Write};
use std::iter::repeat_n;
use std::str::FromStr;

/// Appends the text of a [`Float32`](crate::Type::Float32).
#[inline]
pub fn write_float32(number: f32, out: &mut String) {
    let bits = number.to_bits();
    let binary = Binary { mantissa: u64::from(bits & 0x7f_ffff | 1 << 23), exponent: (bits >> 23 & 0xff) as i32 - 150 };
    float(number, number.abs(), binary, 6, out);
}

/// Appends the text of a [`Float64`](crate::Type::Float64).
#[inline]
pub fn write_float64(number: f64, out: &mut String) {
    let bits = number.to_bits();
    let binary = Binary { mantissa: bits & ((1 << 52) - 1) | 1 << 52, exponent: (bits >> 52 & 0x7ff) as i32 - 1075 };
    float(number, number.abs(), binary, 15, out);
}

/// `mantissa` times two to the `exponent`, for a normal float.
#[derive(Clone, Copy)]
struct Binary {
    mantissa: u64,
    exponent: i32,
}

/// Appends the fewest digits that are nearer to this float than to any other. Beyond `plain` digits in front of the
/// point, it has an exponent.
fn float<F>(number: F, magnitude: F, binary: Binary, plain: i32, out: &mut String)
where
    F: zmij::Float + Into<f64> + LowerExp + FromStr + PartialEq + Copy,
{
    let wide: f64 = number.into();
    if wide.is_nan() {
        return out.push_str("NaN");
    }
    out.extend(wide.is_sign_negative().then_some('-'));
    if wide.is_infinite() {
        return out.push_str("Infinity");
    }
    let mut decimal = Digits::of(zmij::Buffer::new().format_finite(magnitude));
    // Others accept digits that lie exactly between two floats, as 1e23 does. Postgres takes more digits then.
    if decimal.is_halfway(binary) {
        let longer = (decimal.len() - 1..17).map(|places| format!("{magnitude:.0$e}", places as usize));
        let mut exact = longer.filter(|text| text.parse().ok() == Some(magnitude)).map(|text| Digits::of(&text));
        decimal = exact.find(|digits| !digits.is_halfway(binary)).unwrap_or(decimal);
    }
    match decimal.leading_power() {
        power if (-4..plain).contains(&power) => decimal.plain(out),
        power => {
            decimal.mantissa(out);
            _ = write!(out, "e{power:+03}");
        }
    }
}

/// `digits` times ten to the `exponent`. The last digit is no zero, unless it is the only one.
#[derive(Clone, Copy, Debug)]
pub struct Digits {
    digits: u64,
    /// The power of ten that the last digit stands for.
    pub exponent: i32,
}

impl Digits {
    /// Reads what a float's formatter wrote for a number without a sign.
    pub fn of(text: &str) -> Self {
        let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let mut digits =
            whole.bytes().chain(fraction.bytes()).fold(0, |digits, digit| digits * 10 + u64::from(digit & 15));
        let mut exponent = if digits == 0 { 0 } else { exponent.parse().unwrap_or(0) - fraction.len() as i32 };
        while digits != 0 && digits.is_multiple_of(10) {
            (digits, exponent) = (digits / 10, exponent + 1);
        }
        Self { digits, exponent }
    }

    fn len(self) -> i32 {
        self.digits.checked_ilog10().unwrap_or(0) as i32 + 1
    }

    /// The power of ten that the first digit stands for.
    pub fn leading_power(self) -> i32 {
        self.len() + self.exponent - 1
    }

    /// Appends it without an exponent.
    pub fn plain(self, out: &mut String) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(self.digits);
        match self.leading_power() + 1 {
            _ if self.exponent >= 0 => {
                out.push_str(digits);
                out.extend(repeat_n('0', self.exponent as usize));
            }
            whole @ 1.. => out.extend([&digits[..whole as usize], ".", &digits[whole as usize..]]),
            zeros => {
                out.push_str("0.");
                out.extend(repeat_n('0', -zeros as usize));
                out.push_str(digits);
            }
        }
    }

    /// Appends the digits, with a point after the first.
    pub fn mantissa(self, out: &mut String) {
        Self { exponent: 1 - self.len(), ..self }.plain(out);
    }

    /// Whether it is exactly between `float` and a neighbour. Shortest digits can be so only if they are an integer.
    fn is_halfway(self, float: Binary) -> bool {
        if self.digits == 0 || !(0..=23).contains(&self.exponent) {
            return false;
        }
        let product = u128::from(self.digits) * 5u128.pow(self.exponent as u32);
        let (odd, twos) = (product >> product.trailing_zeros(), product.trailing_zeros() as i32 + self.exponent);
        let mantissa = u128::from(float.mantissa);
        // Below a power of two, floats are twice as dense.
        (twos == float.exponent - 1 && odd.abs_diff(2 * mantissa) == 1)
            || (twos == float.exponent - 2 && mantissa.is_power_of_two() && odd == 4 * mantissa - 1)
    }
}
