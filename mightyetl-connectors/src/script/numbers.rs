//! Numbers that are exact or an error. Left alone, Rhai rounds past 28 digits and finds `"7" > 5` false.

use rhai::{Dynamic, Engine, INT, ImmutableString};
use rust_decimal::Decimal;

use super::program::{Outcome, refuse};
use super::values::Verbatim;

/// The number that a text spells, if every digit of it can be held.
pub(super) fn exact(text: &str) -> Option<Decimal> {
    let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let mut number = Decimal::from_str_exact(digits).ok()?;
    match u32::try_from(i64::from(number.scale()) - i64::from(exponent.parse::<i32>().ok()?)) {
        Ok(scale) => number.set_scale(scale).ok().map(|()| number),
        Err(_) => {
            let power = 10_i128.checked_pow(exponent.parse::<u32>().ok()? - number.scale())?;
            Decimal::try_from_i128_with_scale(number.mantissa().checked_mul(power)?, 0).ok()
        }
    }
}

fn add(a: Decimal, b: Decimal) -> Option<Decimal> {
    a.checked_add(b).filter(|sum| sum.scale() >= a.normalize().scale().max(b.normalize().scale()) || a == -b)
}

fn subtract(a: Decimal, b: Decimal) -> Option<Decimal> {
    add(a, -b)
}

fn multiply(a: Decimal, b: Decimal) -> Option<Decimal> {
    if a.is_zero() || b.is_zero() {
        return Some(Decimal::ZERO);
    }
    let factors = |prime: i128| {
        let count =
            |n: i128| std::iter::successors(Some(n), |n| Some(n / prime)).take_while(|n| n % prime == 0).count();
        (count(a.mantissa()) + count(b.mantissa())) as u32
    };
    let trailing_zeros = || factors(2).min(factors(5));
    let places = a.scale() + b.scale();
    a.checked_mul(b).filter(|it| !it.is_zero() && (it.scale() == places || it.scale() + trailing_zeros() >= places))
}

pub(super) fn register(engine: &mut Engine) {
    // Fast operators cannot be replaced.
    engine.set_fast_operators(false);
    let operators: [(&str, fn(_, _) -> _); 3] = [("+", add), ("-", subtract), ("*", multiply)];
    for (symbol, operator) in operators {
        let apply = move |a: Decimal, b: Decimal| -> Outcome<Decimal> {
            operator(a, b).ok_or_else(|| refuse("the result has over 28 digits: round() the operands first"))
        };
        engine.register_fn(symbol, apply);
        engine.register_fn(symbol, move |a: Decimal, b: INT| apply(a, b.into()));
        engine.register_fn(symbol, move |a: INT, b: Decimal| apply(a.into(), b));
        engine.register_fn(format!("{symbol}="), move |a: &mut Decimal, b: Decimal| apply(*a, b).map(|it| *a = it));
        engine.register_fn(format!("{symbol}="), move |a: &mut Decimal, b: INT| apply(*a, b.into()).map(|it| *a = it));
    }
    engine.register_fn("parse_decimal", |text: &str| -> Outcome<Decimal> {
        exact(text.trim()).ok_or_else(|| refuse("parse_decimal() was given no number, or one of over 28 digits"))
    });

    let mixed = || -> Outcome<bool> { Err(refuse("it compares text with a number: use parse_decimal() on the text")) };
    let long = |other: Dynamic, if_null: bool| -> Outcome<bool> {
        other.is_unit().then_some(if_null).ok_or_else(|| refuse("it compares a value that it can only pass on"))
    };
    for symbol in ["==", "!=", "<", "<=", ">", ">="] {
        engine.register_fn(symbol, move |_: ImmutableString, _: INT| mixed());
        engine.register_fn(symbol, move |_: ImmutableString, _: Decimal| mixed());
        engine.register_fn(symbol, move |_: INT, _: ImmutableString| mixed());
        engine.register_fn(symbol, move |_: Decimal, _: ImmutableString| mixed());
        engine.register_fn(symbol, move |_: Verbatim, other: Dynamic| long(other, symbol == "!="));
        engine.register_fn(symbol, move |other: Dynamic, _: Verbatim| long(other, symbol == "!="));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_exact_or_refused() {
        let read = |text| exact(text).map(|number| number.to_string());
        for (text, number) in [("1.50", "1.50"), ("1.5e3", "1500"), ("-15E-3", "-0.015"), ("1.25e+1", "12.5")] {
            assert_eq!(read(text).as_deref(), Some(number));
        }
        for text in ["NaN", "", "1e29", "1e-29", "1e2147483647", "1e-2147483648", "0.12345678901234567890123456789"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn arithmetic_never_rounds() {
        let number = |text| exact(text).unwrap();
        let (third, tiny) = (number("0.3333333333333333333333333333"), number("1e-20"));
        assert_eq!(multiply(third, number("1000")), Some(number("333.3333333333333333333333333")));
        assert_eq!(subtract(third, third), Some(Decimal::ZERO));
        assert_eq!([multiply(third, number("1.19")), multiply(tiny, tiny), add(third, number("1000"))], [None; 3]);
    }
}
