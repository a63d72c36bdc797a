//! A value in the form in which it is compared.
//!
//! A form takes away only what the target's type is known to add or to forget, such as the zeros that fill a scale.
//! None rounds, cuts or folds case. A text that a form cannot read is compared as it is.

use std::hash::{DefaultHasher, Hasher};

use jiter::{Jiter, JiterResult, Peek};

use super::Storage;
use crate::Type;
use crate::value::{self, Extended, Token};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Form {
    Exact,
    /// Its sign, significant digits and exponent. A boolean is 0 or 1.
    Number,
    /// Its bits, as two servers may choose other digits for one float.
    Float32,
    Float64,
    /// Without trailing spaces.
    Padded,
    /// A date or a timestamp, in UTC.
    Instant,
    /// A time of day or an interval.
    Span,
    /// Without spacing, escapes and the order of keys.
    Json,
    Array(Box<Form>, u8),
}

/// What precedes a value, so that none passes for one of another kind.
const NULL: u8 = 0;
const READ: u8 = 1;
const TEXT: u8 = 2;

impl Form {
    /// For values of type `given` in a target's column.
    pub(super) fn between(given: &Type, held: &Storage) -> Self {
        Self::of(given, &held.ty, held.rewrites)
    }

    fn of(given: &Type, held: &Type, rewrites: bool) -> Self {
        let both = |test: fn(&Type) -> bool| test(given) && test(held);
        match (given, held) {
            (Type::Array { element: given, .. }, Type::Array { element: held, delimiter }) => {
                match Self::of(given, held, rewrites) {
                    Self::Exact => Self::Exact,
                    element => Self::Array(element.into(), *delimiter),
                }
            }
            (_, Type::Text) if rewrites => Self::Padded,
            (_, Type::Json) if rewrites => Self::Json,
            (Type::Float32, Type::Float32) => Self::Float32,
            (Type::Float64, Type::Float64) => Self::Float64,
            (Type::Decimal(_), Type::Decimal(None)) => Self::Exact,
            _ if both(is_integer) => Self::Exact,
            _ if both(is_number) => Self::Number,
            _ if both(|ty| matches!(ty, Type::Date | Type::Timestamp { .. } | Type::TimestampTz { .. })) => {
                Self::Instant
            }
            _ if both(|ty| matches!(ty, Type::Time { .. } | Type::Interval)) => Self::Span,
            _ => Self::Exact,
        }
    }

    /// Appends a cell, in such a way that the cells of a row can be told apart.
    #[inline]
    pub(super) fn write(&self, cell: Option<&str>, out: &mut Vec<u8>) {
        let Some(mut text) = cell else { return out.push(NULL) };
        let start = out.len();
        match self {
            Self::Exact => {}
            Self::Padded => text = text.trim_end_matches(' '),
            _ => {
                out.push(READ);
                if self.read(text, out).is_some() {
                    return;
                }
                out.truncate(start);
            }
        }
        out.push(TEXT);
        counted(text.as_bytes(), out);
    }

    fn read(&self, text: &str, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Exact | Self::Padded => return None,
            Self::Number => number(text.as_bytes(), out)?,
            Self::Float32 => out.extend(text.parse::<f32>().ok()?.to_le_bytes()),
            Self::Float64 => out.extend(text.parse::<f64>().ok()?.to_le_bytes()),
            Self::Instant => {
                let (days, micros) = match value::timestamp(text) {
                    Ok(at) => finite(at).map(|at| (at.days, at.micros))?,
                    Err(_) => (finite(value::date(text).ok()?)?, 0),
                };
                out.extend(days.to_le_bytes());
                out.extend(micros.to_le_bytes());
            }
            Self::Span => {
                let span = finite(value::interval(text).ok()?)?;
                [span.months.into(), span.days.into(), span.micros].iter().for_each(|it| out.extend(it.to_le_bytes()));
            }
            Self::Json => json(text, out).ok()?,
            Self::Array(element, delimiter) => {
                let bounds = &text[..text.find('{')?];
                counted(bounds.as_bytes(), out);
                for token in value::array(text, *delimiter) {
                    match token.ok()? {
                        Token::Open => out.push(b'{'),
                        Token::Close => out.push(b'}'),
                        Token::Null => out.push(NULL),
                        Token::Element(text) => element.write(Some(&text), out),
                    }
                }
            }
        }
        Some(())
    }

    /// A key's text as a report shows it, and as either end can search for it.
    pub(super) fn key<'t>(&self, text: &'t str) -> &'t str {
        match self {
            Self::Padded => text.trim_end_matches(' '),
            Self::Number if text.contains('.') && !text.contains(['e', 'E']) => {
                text.trim_end_matches('0').trim_end_matches('.')
            }
            _ => text,
        }
    }
}

fn is_integer(ty: &Type) -> bool {
    matches!(ty, Type::Int16 | Type::Int32 | Type::Int64)
}

pub(super) fn is_exact_number(ty: &Type) -> bool {
    is_integer(ty) || matches!(ty, Type::Decimal(_))
}

fn is_number(ty: &Type) -> bool {
    is_exact_number(ty)
        || matches!(
            ty,
            Type::Float32 | Type::Float64 | Type::Money { .. } | Type::Bool | Type::Bits { length: Some(1), .. }
        )
}

fn finite<T>(value: Extended<T>) -> Option<T> {
    if let Extended::Finite(value) = value { Some(value) } else { None }
}

#[inline]
pub(super) fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[inline]
fn counted(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}

fn number(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let text: &[u8] = match text {
        b"t" => b"1",
        b"f" => b"0",
        text => text,
    };
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (digits, mut exponent) = match unsigned.iter().position(|byte| matches!(byte, b'e' | b'E')) {
        Some(at) => (&unsigned[..at], i64::from(str::from_utf8(&unsigned[at + 1..]).ok()?.parse::<i32>().ok()?)),
        None => (unsigned, 0),
    };
    let (start, mut is_fraction) = (out.len(), false);
    for &byte in digits {
        match byte {
            b'.' if !is_fraction => is_fraction = true,
            b'0'..=b'9' => {
                exponent -= i64::from(is_fraction);
                out.extend((byte != b'0' || out.len() > start).then_some(byte));
            }
            _ => return None,
        }
    }
    while out[start..].last() == Some(&b'0') {
        out.pop();
        exponent += 1;
    }
    if out.len() == start {
        out.push(b'z');
    } else {
        out.push(if unsigned.len() < text.len() { b'-' } else { b'+' });
        out.extend(exponent.to_le_bytes());
    }
    Some(())
}

/// An object becomes the hashes of its members, in the order of their keys' hashes. Of a repeated key the last counts,
/// as it does in the servers. There is no recursion, since documents nest to any depth.
fn json(text: &str, out: &mut Vec<u8>) -> JiterResult<()> {
    enum Open {
        Array,
        /// Where it starts in `out` and in `members`, and its current key.
        Object(usize, usize, u64),
    }
    let (mut parser, mut open, mut members) = (Jiter::new(text.as_bytes()), Vec::new(), Vec::<(u64, u64)>::new());
    let mut next = Some(parser.peek()?);
    loop {
        next = match next {
            Some(Peek::Array) => {
                out.push(b'[');
                let first = parser.known_array()?;
                if first.is_some() {
                    open.push(Open::Array)
                } else {
                    out.push(b']')
                }
                first
            }
            Some(Peek::Object) => match parser.known_object()?.map(|key| hash(key.as_bytes())) {
                Some(key) => {
                    open.push(Open::Object(out.len(), members.len(), key));
                    Some(parser.peek()?)
                }
                None => {
                    out.push(b'o');
                    None
                }
            },
            Some(scalar) => {
                json_scalar(&mut parser, scalar, out)?;
                None
            }
            None => match open.last_mut() {
                None => return parser.finish(),
                Some(Open::Array) => {
                    let following = parser.array_step()?;
                    if following.is_none() {
                        open.pop();
                        out.push(b']');
                    }
                    following
                }
                Some(&mut Open::Object(start, first, ref mut key)) => {
                    members.push((*key, hash(&out[start..])));
                    out.truncate(start);
                    if let Some(following) = parser.next_key()? {
                        *key = hash(following.as_bytes());
                        Some(parser.peek()?)
                    } else {
                        members[first..].sort_by_key(|(key, _)| *key);
                        for repeated in members[first..].chunk_by(|a, b| a.0 == b.0) {
                            let (key, value) = repeated[repeated.len() - 1];
                            out.push(b':');
                            out.extend((u128::from(key) << 64 | u128::from(value)).to_le_bytes());
                        }
                        out.push(b'o');
                        members.truncate(first);
                        open.pop();
                        None
                    }
                }
            },
        };
    }
}

fn json_scalar(parser: &mut Jiter<'_>, peek: Peek, out: &mut Vec<u8>) -> JiterResult<()> {
    match peek {
        Peek::Null => parser.known_null().map(|()| out.push(b'n')),
        Peek::True | Peek::False => parser.known_bool(peek).map(|it| out.push(if it { b't' } else { b'f' })),
        Peek::String => parser.known_str().map(|text| {
            out.push(b'"');
            counted(text.as_bytes(), out);
        }),
        _ => parser.known_number_bytes(peek).map(|text| {
            out.push(b'#');
            if number(text, out).is_none() {
                counted(text, out);
            }
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Texts are equal exactly if they are in one group.
    #[track_caller]
    fn assert_groups(form: &Form, groups: &[&[&str]]) {
        let written = |text: &str| {
            let mut out = Vec::new();
            form.write(Some(text), &mut out);
            out
        };
        let all = || groups.iter().enumerate().flat_map(|(group, texts)| texts.iter().map(move |text| (group, text)));
        for (group, text) in all() {
            for (other_group, other) in all() {
                assert_eq!(written(text) == written(other), group == other_group, "{text} and {other}");
            }
        }
    }

    #[test]
    fn numbers_lose_only_zeros() {
        let groups: &[&[&str]] = &[
            &["0", "0.00", "-0", "f"],
            &["1", "1.0", "t", "10e-1"],
            &["-1"],
            &["1000000", "1e+06", "1000000.00"],
            &["0.001", "1e-03"],
            &["18446744073709551615"],
            &["18446744073709551614"],
            &["1.000000000000000000000000000001"],
            &["NaN"],
            &["Infinity"],
        ];
        assert_groups(&Form::Number, groups);
        assert_groups(&Form::Float64, &[&["1e+23", "9.999999999999999e+22"], &["0"], &["-0"], &["NaN"]]);
    }

    #[test]
    fn times_keep_every_digit() {
        let groups: &[&[&str]] = &[
            &["2024-05-01", "2024-05-01 00:00:00", "2024-05-01 00:00:00+00"],
            &["2024-05-01 00:00:00.000001"],
            &["2024-05-01 00:00:00+02"],
            &["2024-05-01 BC"],
            &["infinity"],
            &["-infinity"],
        ];
        assert_groups(&Form::Instant, groups);
        assert_groups(&Form::Span, &[&["24:00:00", "24:00:00.0"], &["1 day"], &["-24:00:00"], &["24:00:00.000001"]]);
    }

    #[test]
    fn json_loses_only_its_spelling() {
        let deep = |inner: &str| format!("{}{inner}{}", "[{\"a\":".repeat(20_000), "}]".repeat(20_000));
        let groups: &[&[&str]] = &[
            &[r#"{"a":1,"b":[1.5,"é/"]}"#, r#"{"b": [1.50, "\u00e9\/"], "a": 1e0}"#, r#"{"a":2,"b":[1.5,"é/"],"a":1}"#],
            &[r#"{"a":1,"b":["é/",1.5]}"#],
            &[r#"{"A":1,"b":[1.5,"é/"]}"#],
            &[r#"{"a":"1","b":[1.5,"é/"]}"#],
            &[r#"{"b":1,"a":[1.5,"é/"]}"#],
            &["[[],[]]"],
            &["[[[]]]"],
            &["[{},{}]"],
            &["[1,2]"],
            &["[12]"],
            &["null"],
            &["\"null\""],
            &["9007199254740993"],
            &["9007199254740992"],
            &["{"],
        ];
        assert_groups(&Form::Json, groups);
        assert_groups(&Form::Json, &[&[&deep("1"), &deep(" 1")], &[&deep("2")]]);
    }

    #[test]
    fn text_and_arrays_keep_case_and_shape() {
        assert_groups(&Form::Padded, &[&["a", "a  "], &["A"], &[" a"], &["a\t"]]);
        let groups: &[&[&str]] = &[&["{1,NULL}", "{1.0,NULL}"], &["{{1},{NULL}}"], &["[0:1]={1,NULL}"], &["{1,0}"]];
        assert_groups(&Form::Array(Form::Number.into(), b','), groups);
    }
}
