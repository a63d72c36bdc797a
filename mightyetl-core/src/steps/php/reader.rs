//! Reads what PHP's `serialize` wrote, and writes JSON as it goes.
//!
//! Nothing is built in between. A reference is followed by reading its value again from the input, which leaves the
//! output free to be [rearranged](super::members) when an array turns out not to be what its first keys promised.

use std::io::Write;
use std::ops::Range;

use super::charset::Strings;
use super::float::write_float;
use super::members::{self, Key, Member};
use crate::json::write_string;

/// More than MySQL's JSON can have, and little enough for a task's stack in an unoptimised build.
pub(super) const MOST_DEPTH: usize = 128;
/// References may repeat this many times a value's length, within these bounds.
const EXPANSION: usize = 100;
const EXPANSION_BYTES: Range<usize> = 1 << 20..64 << 20;

/// Why a value has no JSON.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    CutOff,
    Expected(&'static str),
    Length,
    Count,
    Trailing,
    Overflow,
    Encoding,
    Clash,
    NoReferent,
    UnsureReferent,
    Cycle,
    Depth,
    Expansion,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fault {
    pub(super) cause: Cause,
    /// How many bytes come before it.
    pub(super) at: usize,
}

type Read<T> = Result<T, Fault>;

/// Stands for the start of an array or object that has not ended yet.
const OPEN: usize = usize::MAX;

/// Memory that serves one value after another.
#[derive(Default)]
pub(super) struct Scratch {
    /// Where each value that a reference may name starts in the input.
    numbered: Vec<usize>,
    /// Those of all open arrays and objects.
    members: Vec<Member>,
    decoded: String,
}

impl Scratch {
    /// How far the last reading got, in values.
    pub(super) fn progress(&self) -> usize {
        self.numbered.len()
    }
}

pub(super) struct Reader<'a> {
    input: &'a [u8],
    at: usize,
    strings: Strings<'a>,
    class_key: Option<&'a str>,
    scratch: &'a mut Scratch,
    out: &'a mut Vec<u8>,
    /// Whether a reference is being followed, whose values have their numbers already.
    repeating: bool,
    /// How many bytes references may still repeat.
    allowance: usize,
    /// The highest number that is sure to mean to us what it meant to PHP.
    sure: usize,
    /// The first reference, and whether a key came twice. PHP never writes both, and its versions differ on reading it.
    first_reference: Option<usize>,
    overwrote: bool,
}

impl<'a> Reader<'a> {
    /// Replaces `out` with the JSON of `input`.
    pub(super) fn convert(
        input: &'a [u8],
        strings: Strings<'a>,
        class_key: Option<&'a str>,
        scratch: &'a mut Scratch,
        out: &'a mut Vec<u8>,
    ) -> Read<()> {
        out.clear();
        scratch.numbered.clear();
        scratch.members.clear();
        let mut reader = Self {
            input,
            at: 0,
            strings,
            class_key,
            scratch,
            out,
            repeating: false,
            allowance: input.len().saturating_mul(EXPANSION).clamp(EXPANSION_BYTES.start, EXPANSION_BYTES.end),
            sure: usize::MAX,
            first_reference: None,
            overwrote: false,
        };
        reader.value(0)?;
        match reader.first_reference {
            _ if reader.at < input.len() => Err(reader.fault(Cause::Trailing)),
            Some(at) if reader.overwrote => Err(Fault { cause: Cause::UnsureReferent, at }),
            _ => Ok(()),
        }
    }

    fn value(&mut self, depth: usize) -> Read<()> {
        let start = self.at;
        match self.input[start..] {
            [b's', b':', ..] => {
                self.at += 2;
                let text = self.counted(b'"', b"\";")?;
                self.write_text(text)?;
            }
            [b'i', b':', ..] => {
                let number = self.integer()?;
                self.write_integer(number, start + 2..self.at - 1);
            }
            [b'b', b':', bit @ (b'0' | b'1'), b';', ..] => {
                self.at += 4;
                self.out.extend_from_slice(if bit == b'1' { b"true" } else { b"false" });
            }
            [b'N', b';', ..] => {
                self.at += 2;
                self.out.extend_from_slice(b"null");
            }
            [b'd', b':', ref rest @ ..] => {
                let length = rest.iter().position(|&byte| byte == b';').ok_or_else(|| self.cut_off())?;
                self.at += 2;
                write_float(&rest[..length], self.out).ok_or_else(|| self.fault(Cause::Expected("a float")))?;
                self.at += length + 1;
            }
            [b'a', b':', ..] => return self.container(false, depth),
            [b'O', b':', ..] => return self.container(true, depth),
            [b'R' | b'r', b':', ..] => return self.reference(depth),
            [b'E', b':', ..] => {
                self.at += 2;
                let case = self.counted(b'"', b"\";")?;
                self.write_text(case)?;
            }
            [b'C', b':', ..] => self.opaque()?,
            [] | [b's' | b'i' | b'b' | b'N' | b'd' | b'a' | b'O' | b'R' | b'r' | b'E' | b'C'] => {
                return Err(self.cut_off());
            }
            [b'b', b':'] | [b'b', b':', _] => return Err(self.cut_off()),
            [b'}', ..] if depth > 0 => return Err(self.fault(Cause::Count)),
            _ => return Err(self.fault(Cause::Expected("a serialized PHP value"))),
        }
        self.number(start);
        Ok(())
    }

    #[inline]
    fn number(&mut self, start: usize) {
        if !self.repeating {
            self.scratch.numbered.push(start);
        }
    }

    fn container(&mut self, is_object: bool, depth: usize) -> Read<()> {
        if depth == MOST_DEPTH {
            return Err(self.fault(Cause::Depth));
        }
        let (start, number) = (self.at, self.scratch.numbered.len());
        let (opening, first) = (self.out.len(), self.scratch.members.len());
        self.number(OPEN);
        self.at += 2;
        self.out.push(b'{');
        if is_object {
            let class = self.counted(b'"', b"\":")?;
            if let Some(class_key) = self.class_key {
                write_string(class_key, self.out);
                let name = opening + 1..self.out.len();
                self.out.push(b':');
                self.write_text(class)?;
                self.scratch.members.push(Member { key: Key::Class, value: name.end + 1..self.out.len(), name });
            }
        }
        let count = self.digits()?;
        self.expect(b":{", "`:{`")?;

        // The members so far whose keys are their places. They are written without names, as in a list.
        let mut listed = 0;
        for place in 0..count {
            let key = self.key()?;
            if self.out.len() > opening + 1 {
                self.out.push(b',');
            }
            let mut name = self.out.len()..self.out.len();
            if !is_object && listed == place && key == Key::Index(place as i64) {
                listed += 1;
            } else {
                self.write_name(&key, is_object)?;
                name.end = self.out.len();
                self.out.push(b':');
            }
            let value = self.out.len();
            self.value(depth + 1)?;
            self.scratch.members.push(Member { key, name, value: value..self.out.len() });
        }
        match self.input.get(self.at) {
            Some(b'}') => self.at += 1,
            Some(b'i' | b's') => return Err(self.fault(Cause::Count)),
            Some(_) => return Err(self.fault(Cause::Expected("`}`"))),
            None => return Err(self.cut_off()),
        }

        let members = &mut self.scratch.members[first..];
        if !is_object && listed == count {
            self.out[opening] = b'[';
            self.out.push(b']');
        } else if listed == 0 && members::are_distinct(members, self.out) {
            self.out.push(b'}');
        } else {
            let rewritten = members::rewrite(members, is_object, self.input, self.strings, opening, self.out);
            self.overwrote |= rewritten.map_err(|cause| Fault { cause, at: start })?;
        }
        self.scratch.members.truncate(first);
        if !self.repeating {
            self.scratch.numbered[number] = start;
        }
        Ok(())
    }

    #[inline]
    fn key(&mut self) -> Read<Key> {
        match self.input[self.at..] {
            [b's', b':', ..] => {
                self.at += 2;
                let text = self.counted(b'"', b"\";")?;
                Ok(Key::of(self.input, text))
            }
            [b'i', b':', ..] => self.integer().map(Key::Index),
            [] | [b's' | b'i'] => Err(self.cut_off()),
            [b'}', ..] => Err(self.fault(Cause::Count)),
            _ => Err(self.fault(Cause::Expected("an integer or a string as a key"))),
        }
    }

    #[inline]
    fn write_name(&mut self, key: &Key, is_object: bool) -> Read<()> {
        match key {
            Key::Text(text) if is_object => self.write_text(members::property(self.input, text.clone()).1),
            Key::Text(text) => self.write_text(text.clone()),
            Key::Index(index) => {
                _ = write!(self.out, "\"{index}\"");
                Ok(())
            }
            Key::Class => unreachable!("no input has this key"),
        }
    }

    /// `R:` shares a variable and `r:` an object. Only the second has a number of its own.
    #[cold]
    fn reference(&mut self, depth: usize) -> Read<()> {
        let start = self.at;
        let fault = |cause| Fault { cause, at: start };
        self.first_reference.get_or_insert(start);
        self.at += 2;
        let number = self.digits()?;
        self.expect(b";", "`;`")?;
        let referent = match self.scratch.numbered.get(number.wrapping_sub(1)) {
            _ if number > self.sure => return Err(fault(Cause::UnsureReferent)),
            None => return Err(fault(Cause::NoReferent)),
            Some(&OPEN) => return Err(fault(Cause::Cycle)),
            Some(&referent) => referent,
        };
        let resume = (self.at, self.repeating);
        (self.at, self.repeating) = (referent, true);
        self.value(depth)?;
        self.allowance = self.allowance.checked_sub(self.at - referent).ok_or(fault(Cause::Expansion))?;
        (self.at, self.repeating) = resume;
        if self.input[start] == b'r' {
            self.number(referent);
        }
        Ok(())
    }

    /// An object whose class wrote its body. That may have used up any amount of numbers.
    #[cold]
    fn opaque(&mut self) -> Read<()> {
        self.at += 2;
        let (class, body) = (self.counted(b'"', b"\":")?, self.counted(b'{', b"}")?);
        self.sure = self.sure.min(self.scratch.numbered.len() + 1);
        self.out.extend_from_slice(b"{\"class\":");
        self.write_text(class)?;
        self.out.extend_from_slice(b",\"serialized\":");
        self.write_text(body)?;
        self.out.push(b'}');
        Ok(())
    }

    /// A length, a colon, and that many bytes between delimiters. The bytes may hold the delimiters too.
    #[inline]
    fn counted(&mut self, opening: u8, closing: &[u8]) -> Read<Range<usize>> {
        let start = self.at;
        let length = self.digits()?;
        self.expect(&[b':', opening], "a string after its length")?;
        let text = self.at..self.at.saturating_add(length);
        match self.input.get(text.end..) {
            Some(rest) if rest.starts_with(closing) => self.at = text.end + closing.len(),
            Some(rest) if !closing.starts_with(rest) => return Err(Fault { cause: Cause::Length, at: start }),
            _ => return Err(self.cut_off()),
        }
        Ok(text)
    }

    #[inline]
    fn digits(&mut self) -> Read<usize> {
        self.magnitude().map(|number| number.try_into().unwrap_or(usize::MAX))
    }

    #[inline]
    fn magnitude(&mut self) -> Read<u64> {
        let (start, mut number) = (self.at, 0u64);
        while let Some(digit @ b'0'..=b'9') = self.input.get(self.at) {
            number = number.saturating_mul(10).saturating_add((digit - b'0').into());
            self.at += 1;
        }
        match self.at {
            at if at == self.input.len() => Err(self.cut_off()),
            at if at == start => Err(self.fault(Cause::Expected("a digit"))),
            _ => Ok(number),
        }
    }

    /// From `i:` to `;`.
    #[inline]
    fn integer(&mut self) -> Read<i64> {
        let (at, sign) = (self.at + 2, self.input.get(self.at + 2));
        self.at = at + usize::from(matches!(sign, Some(b'-' | b'+')));
        let magnitude = i128::from(self.magnitude()?);
        self.expect(b";", "`;`")?;
        let number = if sign == Some(&b'-') { -magnitude } else { magnitude };
        number.try_into().map_err(|_| Fault { cause: Cause::Overflow, at })
    }

    #[inline]
    fn write_integer(&mut self, number: i64, written: Range<usize>) {
        match &self.input[written] {
            plain @ ([b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]) => self.out.extend_from_slice(plain),
            _ => _ = write!(self.out, "{number}"),
        }
    }

    #[inline]
    fn write_text(&mut self, text: Range<usize>) -> Read<()> {
        let at = text.start;
        let text = self.strings.decode(self.input, text, &mut self.scratch.decoded);
        write_string(text.ok_or(Fault { cause: Cause::Encoding, at })?, self.out);
        Ok(())
    }

    #[inline]
    fn expect(&mut self, bytes: &[u8], what: &'static str) -> Read<()> {
        match &self.input[self.at..] {
            rest if rest.starts_with(bytes) => self.at += bytes.len(),
            rest if bytes.starts_with(rest) => return Err(self.cut_off()),
            _ => return Err(self.fault(Cause::Expected(what))),
        }
        Ok(())
    }

    #[cold]
    fn fault(&self, cause: Cause) -> Fault {
        Fault { cause, at: self.at }
    }

    #[cold]
    fn cut_off(&self) -> Fault {
        Fault { cause: Cause::CutOff, at: self.input.len() }
    }
}
