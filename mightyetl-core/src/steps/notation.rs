//! How each locale writes numbers and dates.

use jiff::civil::Date;

use super::moment::{Order, two_digits};
use super::names::suggest;
use crate::{Error, Result};

const SPACES: &[char] = &['\u{a0}', '\u{202f}', ' '];

/// Tags, the decimal mark, the marks between groups of digits with the written one first, and the form of a date.
type Listed = (&'static [&'static str], char, &'static [char], Order, char);

/// Countries that share a language may write otherwise, so a tag that is not listed is never guessed at.
#[rustfmt::skip]
const LOCALES: &[Listed] = &[
    (&["en-US"], '.', &[','], Order::Mdy, '/'),
    (&["en-GB", "en-AU", "en-IE", "en-NZ", "en-IN", "es-MX"], '.', &[','], Order::Dmy, '/'),
    (&["en-CA"], '.', &[','], Order::Ymd, '-'),
    (&["ja", "ja-JP", "zh", "zh-CN", "zh-TW"], '.', &[','], Order::Ymd, '/'),
    (&["de", "de-DE", "da", "da-DK", "ro", "ro-RO", "tr", "tr-TR"], ',', &['.'], Order::Dmy, '.'),
    (&["de-AT"], ',', &['.', '\u{a0}', '\u{202f}', ' '], Order::Dmy, '.'),
    (&["de-CH", "it-CH"], '.', &['’', '\''], Order::Dmy, '.'),
    (&["es", "es-ES", "es-AR", "it", "it-IT", "pt", "pt-BR"], ',', &['.'], Order::Dmy, '/'),
    (&["el", "el-GR", "id", "id-ID", "nl-BE"], ',', &['.'], Order::Dmy, '/'),
    (&["nl", "nl-NL"], ',', &['.'], Order::Dmy, '-'),
    (&["fr", "fr-FR", "fr-BE", "pt-PT"], ',', SPACES, Order::Dmy, '/'),
    (&["fr-CA", "sv", "sv-SE"], ',', SPACES, Order::Ymd, '-'),
    (&["cs", "cs-CZ", "fi", "fi-FI", "nb", "nb-NO"], ',', SPACES, Order::Dmy, '.'),
    (&["pl", "pl-PL", "ru", "ru-RU", "uk", "uk-UA"], ',', SPACES, Order::Dmy, '.'),
];

/// One locale's way of writing.
#[derive(Clone, Copy)]
pub(super) struct Notation {
    point: char,
    group_marks: &'static [char],
    /// The digits in each group but the last, which has three.
    group: usize,
    pub(super) order: Order,
    separator: char,
}

impl Notation {
    pub(super) fn of(tag: &str) -> Result<Self> {
        let tag = tag.replace('_', "-");
        let found = LOCALES.iter().find(|(tags, ..)| tags.iter().any(|known| known.eq_ignore_ascii_case(&tag)));
        let &(_, point, group_marks, order, separator) = found.ok_or_else(|| {
            let known = LOCALES.iter().flat_map(|(tags, ..)| tags.iter().copied());
            Error::config(format!("the locale `{tag}` is not known")).with_remedy(format!(
                "{}, or name one that writes alike, such as en-US, en-GB, de or fr",
                suggest(&tag, known)
            ))
        })?;
        Ok(Self { point, group_marks, group: if tag.eq_ignore_ascii_case("en-IN") { 2 } else { 3 }, order, separator })
    }

    /// Appends a number as a decimal cell. Groups have to be whole, or the 1.5 of another locale would become 15.
    pub(super) fn read_number(self, text: &str, out: &mut String) -> Result<()> {
        let invalid = || {
            Error::record("the value is not a number as its locale writes one")
                .with_remedy("correct the value, or `from`")
        };
        let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let negative = text.strip_prefix(['-', '−']);
        let text = negative.or(text.strip_prefix('+')).unwrap_or(text);
        let point = text.char_indices().find(|&(_, c)| c == self.point);
        let (whole, fraction) = point.map_or((text, ""), |(at, _)| (&text[..at], &text[at + 1..]));
        if whole.len() + fraction.len() == 0 || !is_digits(fraction) {
            return Err(invalid());
        }
        out.extend((negative.is_some() && text.bytes().any(|byte| matches!(byte, b'1'..=b'9'))).then_some('-'));
        if is_digits(whole) {
            out.push_str(Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0"));
        } else {
            let mut groups = whole.split(self.group_marks).enumerate().peekable();
            while let Some((nth, group)) = groups.next() {
                let fits = match (nth, groups.peek()) {
                    (0, _) => (1..=3).contains(&group.len()) && !group.starts_with('0'),
                    (_, Some(_)) => group.len() == self.group || group.len() == 3,
                    (_, None) => group.len() == 3,
                };
                if !fits || !is_digits(group) {
                    return Err(invalid());
                }
                out.push_str(group);
            }
        }
        if !fraction.is_empty() {
            out.push('.');
            out.push_str(fraction);
        }
        Ok(())
    }

    /// Rewrites the decimal cell that `out` holds.
    pub(super) fn write_number(self, out: &mut String) {
        let (cell, start) = (out.len(), usize::from(out.starts_with('-')));
        if !out[start..].starts_with(|c: char| c.is_ascii_digit()) {
            return;
        }
        let point = out.find('.').unwrap_or(cell);
        for at in 0..cell {
            let follows_group = at > start && at + 3 <= point && (point - at - 3).is_multiple_of(self.group);
            out.extend(follows_group.then_some(self.group_marks[0]));
            out.push(if at == point { self.point } else { char::from(out.as_bytes()[at]) });
        }
        out.drain(..cell);
    }

    pub(super) fn write_date(self, date: Date, out: &mut String) {
        let year = [(date.year() / 100) as i8, (date.year() % 100) as i8];
        let (month, day) = ([date.month()], [date.day()]);
        let parts: [&[i8]; 3] = match self.order {
            Order::Ymd => [&year, &month, &day],
            Order::Dmy => [&day, &month, &year],
            Order::Mdy => [&month, &day, &year],
        };
        for (nth, part) in parts.into_iter().enumerate() {
            out.extend((nth > 0).then_some(self.separator));
            part.iter().for_each(|&digits| two_digits(digits, out));
        }
    }
}
