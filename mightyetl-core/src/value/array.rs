//! Arrays and hstores, which share their quoting.

use std::borrow::Cow;

use super::Invalid;

/// Postgres allows six. The limit lets a caller recurse.
const MOST_DIMENSIONS: u8 = 32;

/// One step through an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// The start of the array, or of an array inside it.
    Open,
    /// The end of the array that was opened last.
    Close,
    /// A NULL element.
    Null,
    /// An element, unquoted, in the text form of the element type.
    Element(Cow<'a, str>),
}

/// Reads `{1,NULL,"a b"}`, nested up to 32 deep. Bounds in front, as in `[0:1]={7,8}`, are passed over.
///
/// The first token is `Open` and the last is its `Close`, unless an error ends them early.
pub fn array(text: &str, delimiter: u8) -> Tokens<'_> {
    let bounded = text.strip_prefix('[').and_then(|text| text.split_once("]="));
    Tokens { rest: bounded.map_or(text, |(_, rest)| rest), delimiter, depth: 0, state: State::Start }
}

/// The elements of an [`array()`] that are not NULL, whatever their depth.
pub fn elements(text: &str, delimiter: u8) -> impl Iterator<Item = Result<Cow<'_, str>, Invalid>> + Clone {
    array(text, delimiter).filter_map(|token| match token {
        Ok(Token::Element(element)) => Some(Ok(element)),
        Ok(_) => None,
        Err(invalid) => Some(Err(invalid)),
    })
}

/// Appends one element of an array, in quotes where Postgres would put them. The delimiter is a comma.
pub fn write_element(text: &str, out: &mut String) {
    let is_special = |byte| matches!(byte, b'{' | b'}' | b',' | b'"' | b'\\' | b' ' | b'\t'..=b'\r');
    if !text.is_empty() && !text.bytes().any(is_special) && !text.eq_ignore_ascii_case("NULL") {
        return out.push_str(text);
    }
    out.push('"');
    let mut start = 0;
    for (at, _) in text.bytes().enumerate().filter(|(_, byte)| matches!(byte, b'"' | b'\\')) {
        out.push_str(&text[start..at]);
        out.push('\\');
        start = at;
    }
    out.push_str(&text[start..]);
    out.push('"');
}

/// The tokens of an [`array()`].
#[derive(Clone)]
pub struct Tokens<'a> {
    rest: &'a str,
    delimiter: u8,
    depth: u8,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Start,
    Opened,
    AfterItem,
    Done,
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Result<Token<'a>, Invalid>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.state != State::Done).then(|| {
            self.token().ok_or_else(|| {
                self.state = State::Done;
                Invalid("array")
            })
        })
    }
}

impl<'a> Tokens<'a> {
    fn token(&mut self) -> Option<Token<'a>> {
        if self.state != State::Start
            && let Some(rest) = self.rest.strip_prefix('}')
        {
            (self.rest, self.depth) = (rest, self.depth - 1);
            self.state = if self.depth == 0 { State::Done } else { State::AfterItem };
            return (self.depth > 0 || rest.is_empty()).then_some(Token::Close);
        }
        let delimiter = char::from(self.delimiter);
        if self.state == State::AfterItem {
            self.rest = self.rest.strip_prefix(delimiter)?;
        }
        if let Some(rest) = self.rest.strip_prefix('{') {
            (self.rest, self.depth, self.state) = (rest, self.depth + 1, State::Opened);
            return (self.depth <= MOST_DIMENSIONS).then_some(Token::Open);
        }
        if self.state == State::Start {
            return None;
        }
        self.state = State::AfterItem;
        if self.rest.starts_with('"') {
            return quoted(&mut self.rest).map(Token::Element);
        }
        let element;
        (element, self.rest) = self.rest.split_at(self.rest.find([delimiter, '}', '{', '"', '\\'])?);
        match element {
            "" => None,
            "NULL" => Some(Token::Null),
            _ => Some(Token::Element(element.into())),
        }
    }
}

/// Reads the keys and values of `"a"=>"1", "b"=>NULL`. An error ends them.
pub fn hstore(mut text: &str) -> impl Iterator<Item = Result<(Cow<'_, str>, Option<Cow<'_, str>>), Invalid>> {
    fn pair<'a>(text: &mut &'a str) -> Option<(Cow<'a, str>, Option<Cow<'a, str>>)> {
        let key = quoted(text)?;
        *text = text.strip_prefix("=>")?;
        let value = match text.strip_prefix("NULL") {
            Some(rest) => {
                *text = rest;
                None
            }
            None => Some(quoted(text)?),
        };
        if !text.is_empty() {
            *text = text.strip_prefix(", ")?;
        }
        Some((key, value))
    }
    std::iter::from_fn(move || {
        (!text.is_empty()).then(|| {
            pair(&mut text).ok_or_else(|| {
                text = "";
                Invalid("hstore")
            })
        })
    })
}

/// Takes a string in double quotes, with backslash escapes, off the front of `text`.
fn quoted<'a>(text: &mut &'a str) -> Option<Cow<'a, str>> {
    let mut rest = text.strip_prefix('"')?;
    let mut unescaped = String::new();
    loop {
        let (plain, special) = rest.split_at(rest.bytes().position(|byte| matches!(byte, b'"' | b'\\'))?);
        let mut chars = special.chars();
        if chars.next() == Some('"') {
            *text = chars.as_str();
            return Some(if unescaped.is_empty() { plain.into() } else { (unescaped + plain).into() });
        }
        unescaped.push_str(plain);
        unescaped.push(chars.next()?);
        rest = chars.as_str();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Token::{Close, Null, Open};
    use super::*;

    fn read(text: &str, delimiter: u8) -> Result<Vec<Token<'_>>, Invalid> {
        array(text, delimiter).collect()
    }

    fn element(text: &str) -> Token<'_> {
        Token::Element(text.into())
    }

    #[test]
    fn t7_elements_nesting_and_delimiters_stay_apart() {
        let four = [Open, element("NULL"), Null, element(""), element("a,b"), Close];
        assert_eq!(read(r#"{"NULL",NULL,"","a,b"}"#, b',').unwrap(), four);
        assert_eq!(read("{}", b',').unwrap(), [Open, Close]);
        let nested = [Open, Open, element("1"), Close, Open, element("2"), Close, Close];
        assert_eq!(read("[0:1][1:1]={{1},{2}}", b',').unwrap(), nested);
        assert_eq!(read("{(1,1),(0,0);NULL}", b';').unwrap(), [Open, element("(1,1),(0,0)"), Null, Close]);
    }

    #[test]
    fn malformed_or_too_deep_arrays_are_refused() {
        let deep = "{".repeat(33) + &"}".repeat(33);
        for text in ["", "1", "}", "{", "{1", "{1,}", "{,1}", "{1}}", "{1}x", "{\"a}", "{\"a\"b}", "{a\"b\"}", &deep] {
            assert_eq!(read(text, b','), Err(Invalid("array")), "{text}");
        }
    }

    #[test]
    fn an_hstore_keeps_null_apart_from_its_name() {
        let pairs: Result<Vec<_>, _> = hstore(r#""a\""=>"NULL", ""=>NULL"#).collect();
        assert_eq!(pairs.unwrap(), [("a\"".into(), Some("NULL".into())), ("".into(), None)]);
        assert_eq!(hstore("").count(), 0);
        assert_eq!(hstore("a=>b").collect::<Vec<_>>(), [Err(Invalid("hstore"))]);
    }

    proptest! {
        #![proptest_config(super::super::tests::seeded())]

        #[test]
        fn written_elements_read_back(text in "NULL|null|[a,{}\"\\\\é \n]{0,6}") {
            let mut written = String::from("{NULL,");
            write_element(&text, &mut written);
            written.push('}');
            prop_assert_eq!(elements(&written, b',').collect::<Result<Vec<_>, _>>().unwrap(), [text]);
        }

        #[test]
        fn quoted_elements_read_back(items in prop::collection::vec(prop::option::of("[a,{}\"\\\\é ]{0,6}"), 0..6)) {
            let quote = |item: &String| format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""));
            let written: Vec<_> = items.iter().map(|item| item.as_ref().map_or("NULL".into(), quote)).collect();
            let text = format!("{{{}}}", written.join(","));
            let inner = items.iter().map(|item| item.as_deref().map_or(Null, element));
            let expected: Vec<_> = [Open].into_iter().chain(inner).chain([Close]).collect();
            prop_assert_eq!(read(&text, b',').unwrap(), expected);
        }
    }
}
