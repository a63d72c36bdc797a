//! Splits a logged statement into words, names and signs.

use std::borrow::Cow;

/// What decides where a string or a comment ends.
#[derive(Clone, Copy, Default)]
pub(super) struct Dialect {
    ansi_quotes: bool,
    literal_backslashes: bool,
    mariadb: bool,
}

impl Dialect {
    pub(super) fn new(sql_mode: u64, mariadb: bool) -> Self {
        Self { ansi_quotes: sql_mode & 4 != 0, literal_backslashes: sql_mode & 1 << 20 != 0, mariadb }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A keyword, a number or a name without quotes.
    Word(&'a str),
    /// A name in quotes.
    Name(Cow<'a, str>),
    /// A string, whose text does not matter.
    Literal,
    Sign(char),
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    pub(super) rest: &'a str,
    dialect: Dialect,
    /// Whether it is in a comment that the server runs.
    versioned: bool,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(sql: &'a str, dialect: Dialect) -> Self {
        Self { rest: sql, dialect, versioned: false }
    }

    fn skip_blanks(&mut self) {
        loop {
            let rest = self.rest.trim_start_matches(|blank| matches!(blank, ' ' | '\t'..='\r'));
            let after = |text: &'a str, end: &str| text.split_once(end).map_or("", |(_, after)| after);
            // A server that does not run a versioned comment logs it without its `!`.
            let versioned = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!").filter(|_| self.dialect.mariadb));
            self.rest = match (versioned, rest.as_bytes()) {
                (Some(inside), _) => {
                    self.versioned = true;
                    let digits = inside.bytes().take(6).take_while(u8::is_ascii_digit).count();
                    &inside[if digits < 5 { 0 } else { digits }..]
                }
                (_, [b'*', b'/', ..]) if self.versioned => {
                    self.versioned = false;
                    &rest[2..]
                }
                (_, [b'/', b'*', ..]) => after(&rest[2..], "*/"),
                (_, [b'#', ..] | [b'-', b'-'] | [b'-', b'-', ..=b' ', ..]) => after(rest, "\n"),
                _ => return self.rest = rest,
            };
        }
    }

    /// What is between the quote at the front and its partner.
    fn quoted(&mut self, quote: u8, escapes: bool) -> &'a str {
        let (text, mut at) = (self.rest, 1);
        while let Some(&byte) = text.as_bytes().get(at) {
            if byte == quote && text.as_bytes().get(at + 1) != Some(&quote) {
                self.rest = &text[at + 1..];
                return &text[1..at];
            }
            at += if byte == quote || (escapes && byte == b'\\') { 2 } else { 1 };
        }
        self.rest = "";
        &text[1..]
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_blanks();
        let in_word = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '\u{80}'..);
        Some(match self.rest.chars().next()? {
            quote @ ('`' | '"') if quote == '`' || self.dialect.ansi_quotes => {
                let (one, name) = (&self.rest[..1], self.quoted(quote as u8, false));
                Token::Name(if name.contains(quote) { name.replace(&one.repeat(2), one).into() } else { name.into() })
            }
            quote @ ('\'' | '"') => {
                self.quoted(quote as u8, !self.dialect.literal_backslashes);
                Token::Literal
            }
            first if in_word(first) => {
                let word;
                (word, self.rest) =
                    self.rest.split_at(self.rest.find(|next| !in_word(next)).unwrap_or(self.rest.len()));
                Token::Word(word)
            }
            sign => {
                self.rest = &self.rest[1..];
                Token::Sign(sign)
            }
        })
    }
}
