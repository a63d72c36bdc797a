//! The servers' character sets, and how each becomes Unicode.

use std::borrow::Cow;
use std::ops::RangeInclusive;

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
    /// A standard encoding. In the place of each character of the first string, the servers have that of the second.
    /// The codes in the ranges mean something else to them altogether, and are refused.
    Like(&'static Encoding, [&'static str; 2], &'static [RangeInclusive<u32>]),
    Unsupported,
}

use Decoding::{Ascii, Like, Unsupported, Utf8, Utf32};

const fn set(name: &'static str, width: u32, decoding: Decoding) -> Charset {
    Charset { name, width, decoding }
}

const fn like(encoding: &'static Encoding) -> Decoding {
    Like(encoding, ["", ""], &[])
}

/// Where Windows has signs, ISO has controls.
const CONTROLS: [&str; 2] = [
    "€‚ƒ„…†‡ˆ‰Š‹Œ‘’“”•–—˜™š›œŸ",
    "\u{80}\u{82}\u{83}\u{84}\u{85}\u{86}\u{87}\u{88}\u{89}\u{8a}\u{8b}\u{8c}\u{91}\
     \u{92}\u{93}\u{94}\u{95}\u{96}\u{97}\u{98}\u{99}\u{9a}\u{9b}\u{9c}\u{9f}",
];
const JIS: [&str; 2] =
    ["\u{ff3c}\u{ff5e}\u{2225}\u{ff0d}\u{ffe0}\u{ffe1}\u{ffe2}", "\u{5c}\u{301c}\u{2016}\u{2212}\u{a2}\u{a3}\u{ac}"];
const BIG5_SIGNS: [&str; 2] = [
    "\u{2215}\u{fe68}\u{ffe5}\u{2027}\u{ffe0}\u{ffe1}\u{fe51}\u{af}\u{ff5e}\u{2295}\u{2299}",
    "\u{ff0f}\u{ff3c}\u{a5}\u{2022}\u{a2}\u{a3}\u{ff64}\u{203e}\u{223c}\u{2641}\u{2609}",
];
/// The standard has since given these a character.
const GB18030_PRIVATE: &[RangeInclusive<u32>] = &[
    0xa3a0..=0xa3a0,
    0xa6d9..=0xa6df,
    0xa6ec..=0xa6ed,
    0xa6f3..=0xa6f3,
    0xfe59..=0xfe59,
    0xfe61..=0xfe61,
    0xfe66..=0xfe67,
    0xfe6d..=0xfe6d,
    0xfe7e..=0xfe7e,
    0xfe90..=0xfe90,
    0xfea0..=0xfea0,
];

static CHARSETS: [Charset; 41] = [
    set("utf8mb4", 4, Utf8),
    set("utf8mb3", 3, Utf8),
    // Only the labels of an ENUM or a SET are both binary and text.
    set("binary", 1, Utf8),
    set("ascii", 1, Ascii),
    set("ucs2", 2, like(UTF_16BE)),
    set("utf16", 4, like(UTF_16BE)),
    set("utf16le", 4, like(UTF_16LE)),
    set("utf32", 4, Utf32),
    // Its five unassigned bytes are C1 controls, so the text can always be turned back into the bytes.
    set("latin1", 1, like(WINDOWS_1252)),
    set("latin2", 1, like(ISO_8859_2)),
    set("latin5", 1, Like(WINDOWS_1254, CONTROLS, &[])),
    set("latin7", 1, like(ISO_8859_13)),
    set("cp1250", 1, like(WINDOWS_1250)),
    set("cp1251", 1, like(WINDOWS_1251)),
    set("cp1256", 1, like(WINDOWS_1256)),
    set("cp1257", 1, like(WINDOWS_1257)),
    set("cp866", 1, Like(IBM866, ["\u{2116}\u{a4}", "\u{207f}\u{b2}"], &[])),
    set("greek", 1, Like(ISO_8859_7, ["\u{2018}\u{2019}", "\u{2bd}\u{2bc}"], &[])),
    set("hebrew", 1, Like(ISO_8859_8, ["\u{af}", "\u{203e}"], &[])),
    set("koi8r", 1, like(KOI8_R)),
    set("koi8u", 1, Like(KOI8_U, ["\u{2219}\u{45e}\u{40e}", "\u{2022}\u{255d}\u{256c}"], &[])),
    set("macroman", 1, like(MACINTOSH)),
    set("tis620", 1, Like(WINDOWS_874, CONTROLS, &[])),
    set("cp932", 2, like(SHIFT_JIS)),
    set("sjis", 2, Like(SHIFT_JIS, JIS, &[])),
    set("ujis", 3, Like(EUC_JP, JIS, &[0xf5a1..=0xfefe, 0x8f_a2b7..=0x8f_a2b7])),
    set("eucjpms", 3, Like(EUC_JP, ["\u{a6}", "\u{ffe4}"], &[0xf5a1..=0xfefe])),
    set("euckr", 2, like(EUC_KR)),
    set("gb2312", 2, Like(GBK, ["\u{b7}\u{2014}", "\u{30fb}\u{2015}"], &[])),
    set("gbk", 2, like(GBK)),
    set("gb18030", 4, Like(GB18030, ["", ""], GB18030_PRIVATE)),
    set("big5", 2, Like(BIG5, BIG5_SIGNS, &[0xc6a1..=0xc8fe])),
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
            Like(encoding, ..) if !encoding.is_ascii_compatible() => false,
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
            Like(encoding, [standard, theirs], refused) => {
                if !refused.is_empty()
                    && codes(bytes, encoding).any(|code| refused.iter().any(|codes| codes.contains(&code)))
                {
                    return None;
                }
                let mut decoder = encoding.new_decoder_without_bom_handling();
                out.reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len())?);
                let (result, _) = decoder.decode_to_string_without_replacement(bytes, out, true);
                let change = |from: char| standard.chars().zip(theirs.chars()).find(|pair| pair.0 == from);
                if !standard.is_empty() && out.contains(|from| change(from).is_some()) {
                    *out = out.chars().map(|from| change(from).map_or(from, |pair| pair.1)).collect();
                }
                (result == DecoderResult::InputEmpty).then_some(())
            }
        }
    }

    /// A statement's text. Its literals may hold any bytes, and they do not matter.
    pub(crate) fn decode_statement<'a>(&self, bytes: &'a [u8]) -> Cow<'a, str> {
        match self.decoding {
            Like(encoding, ..) if encoding.is_ascii_compatible() => encoding.decode_without_bom_handling(bytes).0,
            _ => String::from_utf8_lossy(bytes),
        }
    }

    /// The error for bytes that are no text.
    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        Error::record(format!("the value has bytes that cannot be read as {}", self.name))
            .with_remedy("correct the value, or give the column the character set that its bytes are in")
    }
}

/// The codes of a text in which each is one byte of ASCII or two bytes. EUC-JP also has some of three.
fn codes(mut bytes: &[u8], encoding: &'static Encoding) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let len = match bytes.first()? {
            ..0x80 => 1,
            0x8f if encoding == EUC_JP => 3,
            _ => 2,
        };
        Some(bytes.split_off(..len)?.iter().fold(0, |code, &byte| code << 8 | u32::from(byte)))
    })
}
