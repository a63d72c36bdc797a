//! Search filters, from their text (RFC 4515) to their encoding (RFC 4511).

use std::fmt::Write;

use mightyetl_core::{Error, Result};

use super::ber::{SEQUENCE, STRING, Writer};

const MOST_DEPTH: usize = 64;

/// Escapes text so that a filter takes it as a value, whatever it holds.
///
/// ```
/// use mightyetl_connectors::ldap::escape_filter_value;
///
/// assert_eq!(format!("(ou={})", escape_filter_value("R&D (*)")), r"(ou=R&D \28\2a\29)");
/// ```
pub fn escape_filter_value(value: &str) -> String {
    let mut escaped = String::new();
    for character in value.chars() {
        match character {
            '*' | '(' | ')' | '\\' | '\0' => _ = write!(escaped, "\\{:02x}", character as u8),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// An encoded filter.
pub(in crate::ldap) struct Filter(pub(super) Vec<u8>);

impl Filter {
    /// Matches every entry.
    pub(in crate::ldap) fn any() -> Self {
        Self::parse("objectClass=*").expect("it is a filter")
    }

    /// A single comparison may lack its parentheses.
    pub(in crate::ldap) fn parse(text: &str) -> Result<Self> {
        let (text, mut out) = (text.trim(), Writer::default());
        let parsed = match text.starts_with('(') {
            true => filter(text, &mut out, 0).and_then(|rest| rest.is_empty().then_some(()).ok_or("text follows it")),
            false => comparison(text, &mut out),
        };
        parsed.map(|()| Self(out.0)).map_err(|why| {
            Error::config(format!("`filter` is not an LDAP filter: {why}")).with_remedy(
                r"write one such as (&(objectClass=person)(ou=R&D)), with \28 \29 \2a \5c for ( ) * \ in a value",
            )
        })
    }
}

type Parsed<T> = Result<T, &'static str>;

/// Encodes the filter at the start of `text`, and returns the rest.
fn filter<'a>(text: &'a str, out: &mut Writer, depth: usize) -> Parsed<&'a str> {
    if depth > MOST_DEPTH {
        return Err("it is nested more than 64 deep");
    }
    let text = text.strip_prefix('(').ok_or("an opening parenthesis is missing")?;
    let rest = match text.bytes().next() {
        Some(b'!') => out.nested(0xa2, |out| filter(text[1..].trim_start(), out, depth + 1))?,
        Some(sign @ (b'&' | b'|')) => out.nested(if sign == b'&' { 0xa0 } else { 0xa1 }, |out| {
            let mut rest = text[1..].trim_start();
            while rest.starts_with('(') {
                rest = filter(rest, out, depth + 1)?;
            }
            Parsed::Ok(rest)
        })?,
        _ => {
            let (inside, rest) = text.split_at(text.find(')').unwrap_or(text.len()));
            comparison(inside, out)?;
            rest
        }
    };
    rest.strip_prefix(')').map(str::trim_start).ok_or("a closing parenthesis is missing")
}

fn comparison(text: &str, out: &mut Writer) -> Parsed<()> {
    let (left, right) = text.split_once('=').ok_or("a comparison has no =")?;
    if let Some(left) = left.strip_suffix(':') {
        return out.nested(0xa9, |out| extensible(left, right, out));
    }
    let ordering = [('>', 0xa5), ('<', 0xa6), ('~', 0xa8)];
    let ordering = ordering.into_iter().find_map(|(sign, tag)| Some((left.strip_suffix(sign)?, tag)));
    let (attribute, tag) = ordering.unwrap_or((left, 0xa3));
    let attribute = name(attribute)?;
    if ordering.is_some() || !right.contains('*') {
        return out.nested(tag, |out| {
            out.bytes(STRING, attribute);
            value(right).map(|value| out.bytes(STRING, value))
        });
    }
    if right.bytes().all(|byte| byte == b'*') {
        out.bytes(0x87, attribute);
        return Ok(());
    }
    let last = right.matches('*').count();
    let tag = |index| 0x80 + u8::from(index > 0) + u8::from(index == last);
    let mut parts = right.split('*').enumerate().filter(|(_, part)| !part.is_empty());
    out.nested(0xa4, |out| {
        out.bytes(STRING, attribute);
        out.nested(SEQUENCE, |out| parts.try_for_each(|(index, part)| value(part).map(|it| out.bytes(tag(index), it))))
    })
}

/// `attribute:dn:rule`, of which any part may be missing.
fn extensible(left: &str, right: &str, out: &mut Writer) -> Parsed<()> {
    let mut parts = left.split(':').peekable();
    let attribute = parts.next().filter(|attribute| !attribute.is_empty());
    let (in_dn, rule) = (parts.next_if(|part| part.eq_ignore_ascii_case("dn")).is_some(), parts.next());
    if parts.next().is_some() || attribute.or(rule).is_none() {
        return Err("a match with := needs an attribute or one rule");
    }
    for (tag, part) in [(0x81, rule), (0x82, attribute)] {
        part.map(name).transpose()?.into_iter().for_each(|name| out.bytes(tag, name));
    }
    out.bytes(0x83, value(right)?);
    if in_dn {
        out.boolean(0x84, true);
    }
    Ok(())
}

fn name(text: &str) -> Parsed<&str> {
    let is_name = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.;_".contains(&byte));
    is_name.then_some(text).ok_or("a comparison does not start with an attribute's name")
}

fn value(text: &str) -> Parsed<Vec<u8>> {
    let (mut bytes, mut value) = (text.bytes(), Vec::new());
    while let Some(byte) = bytes.next() {
        let mut digit = || bytes.next().and_then(|digit| char::from(digit).to_digit(16));
        value.push(match byte {
            b'\\' => digit().zip(digit()).map(|(high, low)| (high * 16 + low) as u8).ok_or("a \\ lacks its digits")?,
            b'*' | b'(' | b')' => return Err("a value has a character that must be escaped"),
            _ => byte,
        });
    }
    Ok(value)
}
