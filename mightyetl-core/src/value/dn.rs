//! Distinguished names (RFC 4514), with the spaces, quotes and semicolons that older programs write.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::{Invalid, write_hex};

const INVALID: Invalid = Invalid("distinguished name");
/// Deeper than any directory, and it bounds the work of going through a name's ancestors.
const MOST_RDNS: usize = 256;

/// The name of a directory entry, such as `cn=Ng\, A,ou=people,dc=example`.
///
/// Names are equal if they differ only in case, in spaces that do not count, or in how they are escaped.
///
/// ```
/// use mightyetl_core::value::Dn;
///
/// let dn = Dn::parse(r"CN=Ng\2C A, OU=People")?;
/// assert_eq!(dn, Dn::parse(r"cn=ng\, a,ou=people")?);
/// assert_eq!(dn.parent().unwrap().as_str(), "OU=People");
/// # Ok::<_, mightyetl_core::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Dn {
    text: String,
    normal: String,
    rdns: Vec<Rdn>,
    scratch: Vec<u8>,
}

/// Where one part of a name starts and ends in its text, and starts in its normal form.
#[derive(Clone, Copy)]
struct Rdn {
    start: usize,
    end: usize,
    normal: usize,
}

impl Dn {
    /// Reads a name. Empty text is the root, above all entries.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let mut dn = Self::default();
        dn.read(text).map(|()| dn)
    }

    /// Becomes another name, in the memory that it has. After an error it is the root.
    pub fn read(&mut self, text: &str) -> Result<(), Invalid> {
        self.clear();
        self.text.push_str(text);
        self.scan(text).ok_or_else(|| {
            self.clear();
            INVALID
        })
    }

    /// The name as it was written.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The one spelling that all equal names have, as a key for maps.
    pub fn normal(&self) -> &str {
        &self.normal
    }

    /// The [normal](Self::normal) spelling of each name above it, from its parent's up, without the root.
    pub fn ancestors(&self) -> impl Iterator<Item = &str> + Clone {
        self.rdns.iter().skip(1).map(|rdn| &self.normal[rdn.normal..])
    }

    /// How many parts it has.
    pub fn depth(&self) -> usize {
        self.rdns.len()
    }

    /// Its first part as it was written, such as `cn=Ng\, A`.
    pub fn rdn(&self) -> &str {
        self.first(1)
    }

    /// The name without its first part. The root has none.
    pub fn parent(&self) -> Option<Self> {
        let start = self.rdns.first().map(|_| self.rdns.get(1).map_or(self.text.len(), |rdn| rdn.start))?;
        Self::parse(&self.text[start..]).ok()
    }

    /// The attributes and unescaped values of its first part. A value that is written as `#` and hex stays so.
    pub fn naming(&self) -> Vec<(&str, String)> {
        let (mut rest, mut pairs, mut value) = (self.rdn(), Vec::new(), Vec::new());
        while let Some((attribute, _)) = pair(&mut rest, &mut value) {
            pairs.push((attribute, String::from_utf8_lossy(&value).into_owned()));
            rest = rest.trim_start_matches([' ', '+']);
        }
        pairs
    }

    /// Its parts in front of `base` as they were written, if it is `base` or below it.
    pub fn below(&self, base: &Self) -> Option<&str> {
        let own = self.depth().checked_sub(base.depth())?;
        let rest = self.rdns.get(own).map_or("", |rdn| &self.normal[rdn.normal..]);
        (rest == base.normal).then(|| self.first(own))
    }

    /// Appends text so that it is one value of a name, whatever it holds.
    pub fn escape(value: &str, out: &mut String) {
        for (at, c) in value.char_indices() {
            escape(c, at == 0, at + 1 == value.len(), out);
        }
    }

    fn first(&self, count: usize) -> &str {
        let parts = self.rdns.get(..count).and_then(|parts| parts.first().zip(parts.last()));
        parts.map_or("", |(first, last)| &self.text[first.start..last.end])
    }

    fn clear(&mut self) {
        self.text.clear();
        self.normal.clear();
        self.rdns.clear();
    }

    fn scan(&mut self, text: &str) -> Option<()> {
        let mut rest = text.trim_start_matches(' ');
        while !rest.is_empty() {
            let (start, normal, mut pairs) = (text.len() - rest.len(), self.normal.len(), 0);
            let end = loop {
                let (attribute, is_hex) = pair(&mut rest, &mut self.scratch)?;
                normalize(attribute, str::from_utf8(&self.scratch).ok()?, is_hex, &mut self.normal);
                let end = text.len() - rest.len();
                (rest, pairs) = (rest.trim_start_matches(' '), pairs + 1);
                let Some(next) = rest.strip_prefix('+') else { break end };
                rest = next;
                self.normal.push('+');
            };
            if pairs > 1 {
                let unsorted = self.normal.split_off(normal);
                let mut pairs: Vec<_> = unsorted.split('+').collect();
                pairs.sort_unstable();
                self.normal.push_str(&pairs.join("+"));
            }
            self.rdns.push(Rdn { start, end, normal });
            if !rest.is_empty() {
                rest = rest.strip_prefix([',', ';'])?.trim_start_matches(' ');
                (!rest.is_empty() && self.rdns.len() < MOST_RDNS).then_some(())?;
                self.normal.push(',');
            }
        }
        Some(())
    }
}

/// Takes `attribute=value` off the front, and tells whether the value is written in hex.
fn pair<'t>(text: &mut &'t str, value: &mut Vec<u8>) -> Option<(&'t str, bool)> {
    let (attribute, rest) = text.split_once('=')?;
    let (attribute, rest) = (attribute.trim_matches(' '), rest.trim_start_matches(' '));
    let is_in_name = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    (!attribute.is_empty() && attribute.bytes().all(is_in_name)).then_some(())?;
    let (bytes, is_quoted) = (rest.as_bytes(), rest.starts_with('"'));
    // How much has been read, and how much of the text and of the value counts: spaces at the end do not.
    let (mut at, mut counts) = (usize::from(is_quoted), (0, 0));
    value.clear();
    loop {
        match (bytes.get(at), is_quoted) {
            (Some(b'"'), true) => {
                counts = (at + 1, value.len());
                break;
            }
            (None | Some(b',' | b';' | b'+'), false) => break,
            (None, true) => return None,
            (Some(b'\\'), _) => {
                let digit = |at: usize| char::from(*bytes.get(at)?).to_digit(16);
                let (byte, length) = match digit(at + 1) {
                    Some(high) => ((high << 4 | digit(at + 2)?) as u8, 3),
                    None => (*bytes.get(at + 1).filter(|&&byte| byte == b' ' || byte.is_ascii_punctuation())?, 2),
                };
                value.push(byte);
                at += length;
                counts = (at, value.len());
            }
            (Some(&byte), _) => {
                value.push(byte);
                at += 1;
                if byte != b' ' {
                    counts = (at, value.len());
                }
            }
        }
    }
    value.truncate(counts.1);
    *text = &rest[counts.0..];
    Some((attribute, rest.starts_with('#')))
}

/// In the result, a comma or a plus is always a separator.
fn normalize(attribute: &str, value: &str, is_hex: bool, out: &mut String) {
    out.extend(attribute.chars().map(|c| c.to_ascii_lowercase()));
    out.push('=');
    let start = out.len();
    for word in value.split(' ').filter(|word| !word.is_empty()) {
        out.extend((out.len() > start).then_some(' '));
        for c in word.chars() {
            match c {
                ',' => out.push_str("\\2c"),
                '+' => out.push_str("\\2b"),
                _ if c.is_ascii() => escape(c.to_ascii_lowercase(), out.len() == start && !is_hex, false, out),
                _ => out.extend(c.to_lowercase()),
            }
        }
    }
}

#[inline]
fn escape(c: char, is_first: bool, is_last: bool, out: &mut String) {
    match c {
        '\0'..' ' | '\x7f' => {
            out.push('\\');
            return write_hex(c as u8, out);
        }
        '"' | '+' | ',' | ';' | '<' | '=' | '>' | '\\' => out.push('\\'),
        '#' if is_first => out.push('\\'),
        ' ' if is_first || is_last => out.push('\\'),
        _ => {}
    }
    out.push(c);
}

impl PartialEq for Dn {
    fn eq(&self, other: &Self) -> bool {
        self.normal == other.normal
    }
}

impl Eq for Dn {}

impl Hash for Dn {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.normal.hash(state);
    }
}

impl fmt::Debug for Dn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dn").field(&self.text).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn dn(text: &str) -> Dn {
        Dn::parse(text).unwrap()
    }

    #[test]
    fn spellings_of_one_name_are_equal() {
        let spellings = [r#" CN = "NG, Zoë" + UID=7 ; DC=x "#, r"uid=7+cn=ng\2c  ZO\C3\8B,dc=X"];
        assert!(spellings.iter().all(|text| dn(text) == dn(r"cn=Ng\, Zoë+uid=7,dc=x")));
        for (a, b) in [(r"cn=a\,dc=x", "cn=a,dc=x"), (r"cn=a\+sn=b", "cn=a+sn=b"), (r"cn=\#04", "cn=#04")] {
            assert_ne!(dn(a), dn(b));
        }
    }

    #[test]
    fn a_name_comes_apart_as_it_was_written() {
        let name = dn(r"cn=A\,B\ +sn=C , OU=People, dc=x");
        assert_eq!((name.rdn(), name.depth()), (r"cn=A\,B\ +sn=C", 3));
        assert_eq!(name.naming(), [("cn", "A,B ".into()), ("sn", "C".into())]);
        assert!(name.ancestors().eq(["ou=people,dc=x", "dc=x"]));
        assert_eq!(name.below(&dn("DC=X")), Some(r"cn=A\,B\ +sn=C , OU=People"));
        assert_eq!((name.below(&name), name.below(&dn("c=x")), dn("dc=x").below(&name)), (Some(""), None, None));
        assert_eq!((dn("dc=x").parent(), dn("").parent()), (Some(dn("")), None));
    }

    #[test]
    fn what_is_no_name_is_refused() {
        let deep = vec!["a=b"; 257].join(",");
        for text in ["a", "=a", "cn=Ng, A,dc=x", "a=b,", "a=b+", r"a=b\", r"a=\ff", r"a=\q", "a=\"b", "a=\"b\"c", &deep]
        {
            assert_eq!(Dn::parse(text), Err(INVALID), "{text}");
        }
    }

    proptest! {
        #![proptest_config(super::super::tests::seeded())]

        #[test]
        fn f10_an_escaped_value_stays_one_value(value in "[a0é ,+\"\\\\<>;#=\n\0]{1,8}") {
            let mut text = String::from("cn=");
            Dn::escape(&value, &mut text);
            let name = dn(&format!("{text},dc=x"));
            prop_assert_eq!(name.naming(), [("cn", value)]);
            prop_assert_eq!((name.rdn(), name.depth()), (&*text, 2));
        }

        #[test]
        fn any_text_is_an_error_or_has_a_normal_form_that_is_its_own(text in "a=[aB2é ,+\"\\\\;#=]{0,12}") {
            if let Ok(name) = Dn::parse(&text) {
                prop_assert!(name.parent().is_some() && !name.naming().is_empty());
                prop_assert_eq!(dn(name.normal()), name);
            }
        }
    }
}
