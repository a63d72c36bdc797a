//! Appends JSON exactly as Kafka Connect's converter writes it: a key's bytes decide its partition.

use std::fmt::{Debug, UpperExp};
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub(crate) trait Json {
    fn raw(&mut self, json: &str);
    fn integer(&mut self, number: impl itoa::Integer);
    fn optional(&mut self, number: Option<u64>);
    fn float(&mut self, number: impl Copy + Into<f64> + Debug + UpperExp);
    fn string(&mut self, text: &str);
    fn base64(&mut self, bytes: &[u8]);
    /// Ends an object or an array whose every item was followed by a comma.
    fn close(&mut self, bracket: u8);
}

impl Json for Vec<u8> {
    #[inline]
    fn raw(&mut self, json: &str) {
        self.extend_from_slice(json.as_bytes());
    }

    #[inline]
    fn integer(&mut self, number: impl itoa::Integer) {
        self.raw(itoa::Buffer::new().format(number));
    }

    #[inline]
    fn optional(&mut self, number: Option<u64>) {
        match number {
            Some(number) => self.integer(number),
            None => self.raw("null"),
        }
    }

    /// Java's notation: `1.0`, `0.001`, `1.0E-4`, `1.5E7`.
    fn float(&mut self, number: impl Copy + Into<f64> + Debug + UpperExp) {
        let wide: f64 = number.into();
        if wide.is_nan() {
            self.string("NaN");
        } else if wide.is_infinite() {
            self.string(if wide > 0.0 { "Infinity" } else { "-Infinity" });
        } else if wide == 0.0 || (1e-3..1e7).contains(&wide.abs()) {
            _ = write!(self, "{number:?}");
        } else {
            let after_first_digit = self.len() + 1 + usize::from(wide < 0.0);
            _ = write!(self, "{number:E}");
            if self[after_first_digit] == b'E' {
                self.splice(after_first_digit..after_first_digit, *b".0");
            }
        }
    }

    #[inline]
    fn string(&mut self, text: &str) {
        self.push(b'"');
        match classes(text.as_bytes()) {
            0 => self.raw(text),
            QUOTING => escape_quoting(text.as_bytes(), self),
            _ => escape_all(text, self),
        }
        self.push(b'"');
    }

    fn base64(&mut self, bytes: &[u8]) {
        self.push(b'"');
        let start = self.len();
        self.resize(start + bytes.len().div_ceil(3) * 4, 0);
        STANDARD.encode_slice(bytes, &mut self[start..]).expect("there is room for four characters per three bytes");
        self.push(b'"');
    }

    #[inline]
    fn close(&mut self, bracket: u8) {
        self.pop_if(|last| *last == b',');
        self.push(bracket);
    }
}

/// A quote or a backslash.
const QUOTING: u8 = 1;
/// A control character, or the start of a character of four bytes.
const RARE: u8 = 2;

const fn class(byte: u8) -> u8 {
    (((byte == b'"') | (byte == b'\\')) as u8 * QUOTING) | ((byte.wrapping_sub(0x20) >= 0xd0) as u8 * RARE)
}

static CLASSES: [u8; 256] = {
    let (mut classes, mut byte) = ([0; 256], 0);
    while byte < 256 {
        classes[byte] = class(byte as u8);
        byte += 1;
    }
    classes
};

/// The classes of all bytes, or-ed together.
#[inline]
fn classes(text: &[u8]) -> u8 {
    let Some(last) = text.last_chunk::<16>() else {
        return text.iter().fold(0, |found, &byte| found | CLASSES[usize::from(byte)]);
    };
    // Each chunk is a few vector instructions. The last overlaps the one before.
    let mut found = last.map(class);
    for chunk in text.as_chunks::<16>().0 {
        found = std::array::from_fn(|lane| found[lane] | class(chunk[lane]));
    }
    found.into_iter().fold(0, |all, lane| all | lane)
}

/// Puts a backslash before quotes and backslashes. A JSON document is full of them, so it does not branch on them.
fn escape_quoting(text: &[u8], out: &mut Vec<u8>) {
    for chunk in text.chunks(127) {
        let (mut escaped, mut length) = ([b'\\'; 256], 0u8);
        for &byte in chunk {
            length += CLASSES[usize::from(byte)] & QUOTING;
            escaped[usize::from(length)] = byte;
            length += 1;
        }
        out.extend_from_slice(&escaped[..usize::from(length)]);
    }
}

fn escape_all(mut text: &str, out: &mut Vec<u8>) {
    while let Some(at) = text.bytes().position(|byte| class(byte) == RARE) {
        escape_quoting(&text.as_bytes()[..at], out);
        let mut rest = text[at..].chars();
        match rest.next().unwrap_or_default() {
            '\n' => out.raw("\\n"),
            '\r' => out.raw("\\r"),
            '\t' => out.raw("\\t"),
            '\x08' => out.raw("\\b"),
            '\x0c' => out.raw("\\f"),
            other => other.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04X}")),
        }
        text = rest.as_str();
    }
    escape_quoting(text.as_bytes(), out);
}

/// JSON that is put together once, to be copied many times.
pub(super) fn build(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut json = Vec::new();
    write(&mut json);
    String::from_utf8(json).expect("JSON is UTF-8")
}

pub(crate) fn quote(text: &str) -> String {
    build(|json| json.string(text))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn k3_strings_and_floats_have_the_bytes_that_java_writes() {
        assert_eq!(quote("é\u{1f}\u{7f}😀/\n"), "\"é\\u001F\u{7f}\\uD83D\\uDE00/\\n\"");
        let floats = [1.0, -0.0, 0.001, 0.0001, 9_999_999.5, 1e7, -1e22, 1.25e-300];
        let written = floats.map(|number| build(|json| json.float(number)));
        assert_eq!(written, ["1.0", "-0.0", "0.001", "1.0E-4", "9999999.5", "1.0E7", "-1.0E22", "1.25E-300"]);
        assert_eq!(build(|json| json.float(0.1f32)), "0.1");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn strings_read_back(text in "([ !#a\\]ï\u{ffff}]{0,12}(?s:.)[\\x00-\\x22\\\\]?){0,4}") {
            prop_assert_eq!(serde_json::from_str::<String>(&quote(&text)).unwrap(), text);
        }

        #[test]
        fn floats_read_back(number in prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL) {
            prop_assert_eq!(build(|json| json.float(number)).parse::<f64>().unwrap(), number);
        }
    }
}
