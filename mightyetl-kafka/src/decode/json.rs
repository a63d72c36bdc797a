//! Finds the parts of JSON text without copying them. A value is passed on as the text that it was written as.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use mightyetl_core::{Error, Result};

/// A place in a text. Unlike a slice, it can be kept from one record to the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Span(usize, usize);

impl Span {
    #[inline]
    pub(super) fn of(self, text: &str) -> &str {
        &text[self.0..self.1]
    }
}

/// An object's member. Its name is without the quotes, and still has its escapes.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) name: Span,
    pub(super) value: Span,
}

/// An object whose members have been found.
#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    pub(super) text: &'a str,
    pub(super) members: &'a [Member],
}

impl<'a> Object<'a> {
    /// Each member's name and JSON.
    #[inline]
    pub(super) fn iter(self) -> impl ExactSizeIterator<Item = (Cow<'a, str>, &'a str)> + Clone {
        self.members.iter().map(move |member| (unescaped(member.name.of(self.text)), member.value.of(self.text)))
    }

    pub(super) fn get(self, name: &str) -> Option<&'a str> {
        self.members.iter().find(|it| it.name.of(self.text) == name).map(|it| it.value.of(self.text))
    }
}

pub(super) struct Parser<'a> {
    text: &'a str,
    jiter: Jiter<'a>,
}

impl<'a> Parser<'a> {
    #[inline]
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, jiter: Jiter::new(text.as_bytes()) }
    }

    /// Passes over the next value.
    #[inline]
    pub(super) fn skip(&mut self) -> Result<Span> {
        let peek = self.jiter.peek().map_err(malformed)?;
        let start = self.jiter.current_index();
        self.jiter.known_skip(peek).map_err(malformed)?;
        Ok(Span(start, self.jiter.current_index()))
    }

    /// Passes over the next value. If it is an object, `member` gets each name, and passes over the value.
    #[inline]
    pub(super) fn object(&mut self, mut member: impl FnMut(&mut Self, Span) -> Result<()>) -> Result<Span> {
        if self.jiter.peek().map_err(malformed)? != Peek::Object {
            return self.skip();
        }
        let (start, bytes) = (self.jiter.current_index(), self.text.as_bytes());
        let mut from = start;
        let mut has_member = self.jiter.next_object_bytes().map_err(malformed)?.is_some();
        while has_member {
            // Only spaces and one mark lie on either side of the name's quotes.
            let around = &bytes[from..self.jiter.current_index()];
            let open = around.iter().position(|&byte| byte == b'"').unwrap_or_default();
            let close = around.iter().rposition(|&byte| byte == b'"').unwrap_or_default();
            member(self, Span(from + open + 1, from + close))?;
            from = self.jiter.current_index();
            has_member = self.jiter.next_key_bytes().map_err(malformed)?.is_some();
        }
        Ok(Span(start, self.jiter.current_index()))
    }

    /// Passes over the next value, and lists its members if it is an object.
    #[inline]
    pub(super) fn members(&mut self, found: &mut Vec<Member>) -> Result<Span> {
        found.clear();
        self.object(|parser, name| parser.skip().map(|value| found.push(Member { name, value })))
    }

    #[inline]
    pub(super) fn finish(&mut self) -> Result<()> {
        self.jiter.finish().map_err(malformed)
    }
}

/// Reads a whole text that has to be an object.
pub(super) fn object<'a>(text: &'a str, found: &'a mut Vec<Member>) -> Result<Object<'a>> {
    let mut parser = Parser::new(text);
    let is_object = parser.members(found)?.of(text).starts_with('{');
    parser.finish()?;
    if is_object { Ok(Object { text, members: found }) } else { Err(no_object()) }
}

/// Gives `take` the JSON of each item of an array.
pub(super) fn items(text: &str, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let mut parser = Parser::new(text);
    let mut next = parser.jiter.next_array().map_err(|_| Error::record("the value is not an array"))?;
    while next.is_some() {
        take(parser.skip()?.of(text))?;
        next = parser.jiter.array_step().map_err(malformed)?;
    }
    Ok(())
}

/// The text of a value that a parser has passed over, if it is a string.
#[inline]
pub(super) fn string(json: &str) -> Option<Cow<'_, str>> {
    inside(json).map(unescaped)
}

/// What is between a string's quotes.
#[inline]
pub(super) fn inside(json: &str) -> Option<&str> {
    json.strip_prefix('"')?.strip_suffix('"')
}

#[inline]
fn unescaped(inside: &str) -> Cow<'_, str> {
    match inside.contains('\\') {
        true => serde_json::from_str(&format!("\"{inside}\"")).map_or(Cow::Borrowed(inside), Cow::Owned),
        false => Cow::Borrowed(inside),
    }
}

/// Appends the text of a string with escapes, with no allocation of its own.
pub(super) fn unescape(json: &str, out: &mut String, tape: &mut Vec<u8>) -> Result<()> {
    let mut jiter = Jiter::with_tape(json.as_bytes(), std::mem::take(tape));
    out.push_str(jiter.next_str().map_err(malformed)?);
    *tape = jiter.into_tape();
    Ok(())
}

pub(super) fn no_object() -> Error {
    Error::record("the record is not a JSON object").with_remedy("write it as {\"key\": value}")
}

#[cold]
fn malformed(error: JiterError) -> Error {
    match error.error_type {
        JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => {
            Error::record("the record is nested over 200 levels deep").with_remedy("flatten it")
        }
        cause => Error::record(format!("the record is not valid JSON: {cause} at its byte {}", error.index + 1))
            .with_remedy("correct its producer, or set `dead_letters` to keep such records aside"),
    }
}
