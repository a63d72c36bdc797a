//! Appends JSON exactly as Kafka Connect's converter writes it: a key's bytes decide its partition.

use std::fmt::{Debug, UpperExp};
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub(super) trait Json {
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
    fn string(&mut self, mut text: &str) {
        self.push(b'"');
        while let Some(at) = first_to_escape(text.as_bytes()) {
            self.extend_from_slice(&text.as_bytes()[..at]);
            let mut rest = text[at..].chars();
            match rest.next().unwrap_or_default() {
                '"' => self.raw("\\\""),
                '\\' => self.raw("\\\\"),
                '\n' => self.raw("\\n"),
                '\r' => self.raw("\\r"),
                '\t' => self.raw("\\t"),
                '\x08' => self.raw("\\b"),
                '\x0c' => self.raw("\\f"),
                other => other.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(self, "\\u{unit:04X}")),
            }
            text = rest.as_str();
        }
        self.raw(text);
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

/// Finds a quote, a backslash, a control character or a character of four bytes, eight bytes at a time.
#[inline]
fn first_to_escape(text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    // A borrow can flag a byte wrongly, but only above one that is flagged rightly.
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let (words, tail) = text.as_chunks();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let flags = (below(word, 0x20) | equal(word, b'"') | equal(word, b'\\') | below(!word, 0x10)) & (ONES << 7);
        if flags != 0 {
            return Some(index * 8 + flags.trailing_zeros() as usize / 8);
        }
    }
    tail.iter().position(|byte| matches!(byte, ..0x20 | b'"' | b'\\' | 0xf0..)).map(|at| words.len() * 8 + at)
}

/// JSON that is put together once, to be copied many times.
pub(super) fn build(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut json = Vec::new();
    write(&mut json);
    String::from_utf8(json).expect("JSON is UTF-8")
}

pub(super) fn quote(text: &str) -> String {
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
