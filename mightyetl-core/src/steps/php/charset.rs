//! Finds the bytes that PHP counted.
//!
//! A string's length is in the bytes that the application had. Since then the connection, or a conversion of the
//! column, may have turned them into others, and the source has decoded those. Under a wrong guess a string that is not
//! ASCII ends in the wrong place, so the lengths themselves tell which guess is right. The stored bytes go first.

use std::ops::Range;

use encoding_rs::{DecoderResult, EncoderResult, Encoding, UTF_8, WINDOWS_1252};

use super::reader::{Fault, Reader, Scratch};

/// How the strings inside a value become text.
#[derive(Clone, Copy)]
pub(super) enum Strings<'a> {
    /// The input is this text.
    Within(&'a str),
    In(&'static Encoding),
    /// Applications fill latin1 columns with either, and real Windows-1252 text is hardly ever valid UTF-8.
    Utf8OrLatin1,
}

impl<'a> Strings<'a> {
    #[inline]
    pub(super) fn decode<'t>(self, input: &'t [u8], string: Range<usize>, buffer: &'t mut String) -> Option<&'t str>
    where
        'a: 't,
    {
        let bytes = &input[string.clone()];
        match self {
            Self::Within(text) => text.get(string),
            Self::In(encoding) if encoding == UTF_8 || bytes.is_ascii() => str::from_utf8(bytes).ok(),
            Self::In(encoding) => decode(encoding, bytes, buffer),
            Self::Utf8OrLatin1 => str::from_utf8(bytes).ok().or_else(|| decode(WINDOWS_1252, bytes, buffer)),
        }
    }
}

/// An encoding by its usual label or by MySQL's name, if PHP's syntax is ASCII in it.
pub(super) fn encoding(name: &str) -> Option<&'static Encoding> {
    let label = match name {
        "utf8mb3" | "utf8mb4" => "utf-8",
        "cp932" => "shift_jis",
        "ujis" | "eucjpms" => "euc-jp",
        "euckr" => "euc-kr",
        "koi8r" => "koi8-r",
        "koi8u" => "koi8-u",
        "latin7" => "iso-8859-13",
        "macroman" => "macintosh",
        "tis620" => "tis-620",
        label => label,
    };
    Encoding::for_label_no_replacement(label.as_bytes()).filter(|encoding| encoding.is_ascii_compatible())
}

/// Memory that serves one value after another.
#[derive(Default)]
pub(super) struct Buffers {
    reader: Scratch,
    pub(super) bytes: Vec<u8>,
    text: String,
}

/// Converts the values of one column.
pub(super) struct Converter {
    /// Each an encoding that may give back PHP's bytes, and how to read the strings in them. UTF-8 changes nothing.
    guesses: Vec<(&'static Encoding, Strings<'static>)>,
    declared: Option<&'static Encoding>,
    class_key: Option<String>,
}

impl Converter {
    /// For a column that is `stored` in one encoding, and whose strings the user may have `declared` to be in another.
    pub(super) fn new(
        stored: Option<&'static Encoding>,
        declared: Option<&'static Encoding>,
        class_key: Option<String>,
    ) -> Self {
        let (mut guesses, stored) = (Vec::new(), stored.unwrap_or(UTF_8));
        // MySQL's default was latin1, so that is what a column in UTF-8 was most likely converted from.
        for carrier in [Some(stored), Some(UTF_8), declared, (stored == UTF_8).then_some(WINDOWS_1252)] {
            let Some(carrier) = carrier.filter(|it| !guesses.iter().any(|(known, _)| known == it)) else { continue };
            let usual = if carrier == WINDOWS_1252 { Strings::Utf8OrLatin1 } else { Strings::In(carrier) };
            guesses.push((carrier, declared.map_or(usual, Strings::In)));
        }
        Self { guesses, declared, class_key }
    }

    /// Replaces `out` with the JSON of a text column's value.
    #[inline]
    pub(super) fn text(&self, text: &str, buffers: &mut Buffers, out: &mut Vec<u8>) -> Result<(), Fault> {
        let (class_key, reader) = (self.class_key.as_deref(), &mut buffers.reader);
        if text.is_ascii() {
            return Reader::convert(text.as_bytes(), Strings::Within(text), class_key, reader, out);
        }
        let mut furthest: Option<(usize, Fault)> = None;
        for &(carrier, strings) in &self.guesses {
            let (input, strings) = match carrier == UTF_8 {
                true => (text.as_bytes(), Strings::Within(text)),
                false if encode(carrier, text, &mut buffers.bytes, &mut buffers.text) => (&buffers.bytes[..], strings),
                false => continue,
            };
            let Err(fault) = Reader::convert(input, strings, class_key, reader, out) else { return Ok(()) };
            if furthest.is_none_or(|(progress, _)| reader.progress() > progress) {
                furthest = Some((reader.progress(), fault));
            }
        }
        Err(furthest.expect("UTF-8 is always tried").1)
    }

    /// The same for the value of a binary column in `buffers.bytes`, which nothing has converted.
    pub(super) fn bytes(&self, buffers: &mut Buffers, out: &mut Vec<u8>) -> Result<(), Fault> {
        let strings = Strings::In(self.declared.unwrap_or(UTF_8));
        Reader::convert(&buffers.bytes, strings, self.class_key.as_deref(), &mut buffers.reader, out)
    }
}

/// Returns whether `bytes` now stand for exactly this text.
fn encode(encoding: &'static Encoding, text: &str, bytes: &mut Vec<u8>, buffer: &mut String) -> bool {
    let mut encoder = encoding.new_encoder();
    bytes.clear();
    bytes.reserve(encoder.max_buffer_length_from_utf8_without_replacement(text.len()).unwrap_or_default());
    let (result, _) = encoder.encode_from_utf8_to_vec_without_replacement(text, bytes, true);
    // Some of the larger sets give two characters one code.
    result == EncoderResult::InputEmpty && (encoding.is_single_byte() || decode(encoding, bytes, buffer) == Some(text))
}

fn decode<'t>(encoding: &'static Encoding, bytes: &[u8], text: &'t mut String) -> Option<&'t str> {
    let mut decoder = encoding.new_decoder_without_bom_handling();
    text.clear();
    text.reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len())?);
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, text, true);
    (result == DecoderResult::InputEmpty).then_some(text)
}
