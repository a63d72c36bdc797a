//! The servers' character sets, and how each becomes Unicode.

use std::borrow::Cow;

use encoding_rs::*;
use mightyetl_core::Error;

use super::number;

#[derive(Debug)]
pub(crate) struct Charset {
    pub(crate) name: &'static str,
    /// The most bytes that a character takes.
    pub(crate) width: u32,
    decoding: Decoding,
}

#[derive(Debug)]
enum Decoding {
    Utf8,
    Ascii,
    Utf32,
    /// A standard encoding, with the characters that the servers read as others.
    Like(&'static Encoding, &'static [(char, char)]),
    Unsupported,
}

use Decoding::{Ascii, Like, Unsupported, Utf8, Utf32};

const fn set(name: &'static str, width: u32, decoding: Decoding) -> Charset {
    Charset { name, width, decoding }
}

static CHARSETS: [Charset; 41] = [
    set("utf8mb4", 4, Utf8),
    set("utf8mb3", 3, Utf8),
    // Only the labels of an ENUM or a SET are both binary and text.
    set("binary", 1, Utf8),
    set("ascii", 1, Ascii),
    set("ucs2", 2, Like(UTF_16BE, &[])),
    set("utf16", 4, Like(UTF_16BE, &[])),
    set("utf16le", 4, Like(UTF_16LE, &[])),
    set("utf32", 4, Utf32),
    // Its five unassigned bytes are C1 controls, so the text can always be turned back into the bytes.
    set("latin1", 1, Like(WINDOWS_1252, &[])),
    set("latin2", 1, Like(ISO_8859_2, &[])),
    set("latin5", 1, Like(WINDOWS_1254, &[])),
    set("latin7", 1, Like(ISO_8859_13, &[])),
    set("cp1250", 1, Like(WINDOWS_1250, &[])),
    set("cp1251", 1, Like(WINDOWS_1251, &[])),
    set("cp1256", 1, Like(WINDOWS_1256, &[])),
    set("cp1257", 1, Like(WINDOWS_1257, &[])),
    set("cp866", 1, Like(IBM866, &[])),
    set("greek", 1, Like(ISO_8859_7, &[])),
    set("hebrew", 1, Like(ISO_8859_8, &[])),
    set("koi8r", 1, Like(KOI8_R, &[])),
    set("koi8u", 1, Like(KOI8_U, &[])),
    set("macroman", 1, Like(MACINTOSH, &[])),
    set("tis620", 1, Like(WINDOWS_874, &[])),
    set("cp932", 2, Like(SHIFT_JIS, &[])),
    set("sjis", 2, Like(SHIFT_JIS, &[])),
    set("ujis", 3, Like(EUC_JP, &[])),
    set("eucjpms", 3, Like(EUC_JP, &[])),
    set("euckr", 2, Like(EUC_KR, &[])),
    set("gb2312", 2, Like(GBK, &[])),
    set("gbk", 2, Like(GBK, &[])),
    set("gb18030", 4, Like(GB18030, &[])),
    set("big5", 2, Like(BIG5, &[])),
    set("armscii8", 1, Unsupported),
    set("cp850", 1, Unsupported),
    set("cp852", 1, Unsupported),
    set("dec8", 1, Unsupported),
    set("geostd8", 1, Unsupported),
    set("hp8", 1, Unsupported),
    set("keybcs2", 1, Unsupported),
    set("macce", 1, Unsupported),
    set("swe7", 1, Unsupported),
];

impl Charset {
    pub(crate) fn utf8() -> &'static Self {
        &CHARSETS[0]
    }

    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        let name = if name == "utf8" { "utf8mb3" } else { name };
        CHARSETS.iter().find(|charset| charset.name == name)
    }

    /// The set of the collation with this number, which is all that the binlog and a result say.
    pub(crate) fn of_collation(id: u64) -> Option<&'static Self> {
        // MariaDB numbers a NO PAD collation 1024 above its twin.
        Self::named(match if (1024..2048).contains(&id) { id - 1024 } else { id } {
            45 | 46 | 224..=247 | 255..=323 | 608..=610 | 2304..=2559 => "utf8mb4",
            33 | 76 | 83 | 192..=215 | 223 | 576..=578 | 2048..=2303 => "utf8mb3",
            35 | 90 | 128..=151 | 159 | 640..=642 | 2560..=2815 => "ucs2",
            54 | 55 | 101..=124 | 672..=674 | 2816..=3071 => "utf16",
            60 | 61 | 160..=183 | 736..=738 | 3072..=3327 => "utf32",
            56 | 62 => "utf16le",
            63 => "binary",
            11 | 65 => "ascii",
            5 | 8 | 15 | 31 | 47..=49 | 94 => "latin1",
            2 | 9 | 21 | 27 | 77 => "latin2",
            30 | 78 => "latin5",
            20 | 41 | 42 | 79 => "latin7",
            26 | 34 | 44 | 66 | 99 => "cp1250",
            14 | 23 | 50..=52 => "cp1251",
            57 | 67 => "cp1256",
            29 | 58 | 59 => "cp1257",
            36 | 68 => "cp866",
            25 | 70 => "greek",
            16 | 71 => "hebrew",
            7 | 74 => "koi8r",
            22 | 75 => "koi8u",
            39 | 53 => "macroman",
            18 | 89 => "tis620",
            95 | 96 => "cp932",
            13 | 88 => "sjis",
            12 | 91 => "ujis",
            97 | 98 => "eucjpms",
            19 | 85 => "euckr",
            24 | 86 => "gb2312",
            28 | 87 => "gbk",
            248..=250 => "gb18030",
            1 | 84 => "big5",
            32 | 64 => "armscii8",
            4 | 80 => "cp850",
            40 | 81 => "cp852",
            3 | 69 => "dec8",
            92 | 93 => "geostd8",
            6 | 72 => "hp8",
            37 | 73 => "keybcs2",
            38 | 43 => "macce",
            10 | 82 => "swe7",
            _ => return None,
        })
    }

    pub(crate) fn is_supported(&self) -> bool {
        !matches!(self.decoding, Unsupported)
    }

    pub(crate) fn is_binary(&self) -> bool {
        self.name == "binary"
    }

    /// The text, in `bytes` or in `out`, which is empty. If the bytes are no text, `out` has them in hex.
    #[inline]
    pub(crate) fn decode<'a>(&self, bytes: &'a [u8], out: &'a mut String) -> Option<&'a str> {
        let in_place = match self.decoding {
            Utf8 => true,
            Like(encoding, _) if !encoding.is_ascii_compatible() => false,
            Ascii | Like(..) => bytes.is_ascii(),
            Utf32 | Unsupported => false,
        };
        if in_place && let Ok(text) = str::from_utf8(bytes) {
            return Some(text);
        }
        if self.convert(bytes, out).is_some() {
            return Some(out);
        }
        out.clear();
        number::hex(bytes, out);
        None
    }

    fn convert(&self, bytes: &[u8], out: &mut String) -> Option<()> {
        match self.decoding {
            Utf8 | Ascii | Unsupported => None,
            Utf32 => {
                let (units, []) = bytes.as_chunks() else { return None };
                units.iter().try_for_each(|&unit| char::from_u32(u32::from_be_bytes(unit)).map(|unit| out.push(unit)))
            }
            Like(encoding, changes) => {
                let mut decoder = encoding.new_decoder_without_bom_handling();
                out.reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len())?);
                let (result, _) = decoder.decode_to_string_without_replacement(bytes, out, true);
                let change = |from: char| changes.iter().find(|change| change.0 == from).map(|change| change.1);
                if !changes.is_empty() && out.chars().any(|from| change(from).is_some()) {
                    *out = out.chars().map(|from| change(from).unwrap_or(from)).collect();
                }
                (result == DecoderResult::InputEmpty).then_some(())
            }
        }
    }

    /// A statement's text. Its literals may hold any bytes, and they do not matter.
    pub(crate) fn decode_statement<'a>(&self, bytes: &'a [u8]) -> Cow<'a, str> {
        match self.decoding {
            Like(encoding, _) if encoding.is_ascii_compatible() => encoding.decode_without_bom_handling(bytes).0,
            _ => String::from_utf8_lossy(bytes),
        }
    }

    /// The error for bytes that are no text.
    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        Error::record(format!("the value has bytes that are no character of {}", self.name))
            .with_remedy("correct the value, or give the column the character set that its bytes are in")
    }
}
