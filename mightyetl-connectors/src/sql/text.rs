//! Turns a user's query into one statement, with a parameter for each `{{ field }}`.

use mightyetl_core::{Error, Part, Result};

use super::database::Dialect;

/// Stands for a field while the text is scanned. No system allows it in SQL.
const FIELD: char = '\0';

/// A statement without a semicolon.
#[derive(Debug, PartialEq)]
pub(super) struct Statement {
    pub(super) sql: String,
    /// The field of each parameter.
    pub(super) fields: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Code,
    Comment,
    /// Text in single quotes.
    Literal,
    /// A quoted name, or text whose quoting is special.
    Opaque,
}

impl Statement {
    pub(super) fn parse<'p>(parts: impl IntoIterator<Item = Part<'p>>, dialect: &Dialect) -> Result<Self> {
        let (mut text, mut names) = (String::new(), Vec::new());
        for part in parts {
            match part {
                Part::Text(piece) if piece.contains(FIELD) => return Err(Error::config("the query holds a zero byte")),
                Part::Text(piece) => text.push_str(piece),
                Part::Field(name) => {
                    text.push(FIELD);
                    names.push(name);
                }
            }
        }
        let mut statement = Self { sql: String::new(), fields: Vec::new() };
        let (mut rest, mut names, mut ended) = (text.as_str(), names.into_iter(), false);
        while !rest.is_empty() {
            let (token, length) = next_token(rest, dialect)?;
            let (piece, later) = rest.split_at(length);
            rest = later;
            let names: Vec<_> = names.by_ref().take(piece.matches(FIELD).count()).collect();
            if piece == ";" || ended && (token == Token::Comment || piece.trim().is_empty()) {
                ended = true;
            } else if ended {
                return Err(Error::config("the query has more than one statement").with_remedy("write one SELECT"));
            } else {
                statement.push(token, piece, &names, dialect)?;
            }
        }
        statement.sql = statement.sql.trim().into();
        Ok(statement)
    }

    fn push(&mut self, token: Token, piece: &str, names: &[&str], dialect: &Dialect) -> Result<()> {
        let mut parameter = |name: &str| {
            self.fields.push(name.into());
            dialect.place(self.fields.len())
        };
        let sql = match (token, names) {
            (_, []) => piece.into(),
            (Token::Comment, _) => piece.replace(FIELD, ""),
            // The spaces keep it from joining a name or a number.
            (Token::Code, [name, ..]) => format!(" {} ", parameter(name)),
            (Token::Literal, [name]) if piece == "'\0'" => format!(" {} ", parameter(name)),
            (Token::Literal, _) => {
                let mut texts = piece.split(FIELD);
                let first = texts.next().unwrap_or_default();
                let (function, and) = if dialect.is_mysql { ("CONCAT", ", ") } else { ("", " || ") };
                let joined =
                    names.iter().zip(texts).map(|(name, text)| format!("'{and}{}{and}'{text}", parameter(name)));
                format!(" {function}({first}{}) ", joined.collect::<String>())
            }
            (Token::Opaque, [name, ..]) => {
                return Err(Error::config(format!("{{{{ {name} }}}} is inside a quoted name or a special string"))
                    .with_remedy("a field can only be a value: write it bare, or in single quotes"));
            }
        };
        self.sql.push_str(&sql);
        Ok(())
    }
}

/// What starts the text, and how long that is.
fn next_token(text: &str, dialect: &Dialect) -> Result<(Token, usize)> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let first = text.chars().next().expect("the text is not empty");
    let dollar_tag = || text[1..].split_once('$').map(|(tag, _)| tag).filter(|tag| tag.chars().all(is_word));
    let starts_comment = match text.strip_prefix("--") {
        Some(rest) => !dialect.is_mysql || rest.chars().next().is_none_or(char::is_whitespace),
        None => dialect.is_mysql && first == '#',
    };
    let (token, length) = if starts_comment {
        (Token::Comment, Some(text.find('\n').unwrap_or(text.len())))
    } else if text.starts_with("/*") {
        (Token::Comment, comment_length(text, dialect.postgres_strings))
    } else if first == '\'' {
        (Token::Literal, quoted_length(text, 1, '\'', dialect.is_mysql))
    } else if let Some(&(_, close)) = dialect.name_quotes.iter().find(|(open, _)| *open == first) {
        (Token::Opaque, quoted_length(text, 1, close, dialect.is_mysql && close == '"'))
    } else if "bBeEnNxX".contains(first) && text[1..].starts_with('\'') {
        (
            Token::Opaque,
            quoted_length(text, 2, '\'', dialect.is_mysql || dialect.postgres_strings && "eE".contains(first)),
        )
    } else if dialect.postgres_strings
        && first == '$'
        && let Some(tag) = dollar_tag()
    {
        let (quote, body) = text.split_at(tag.len() + 2);
        (Token::Opaque, body.find(quote).map(|end| end + 2 * quote.len()))
    } else if is_word(first) {
        (Token::Code, Some(text.find(|c| !is_word(c) && c != '$').unwrap_or(text.len())))
    } else {
        (Token::Code, Some(first.len_utf8()))
    };
    Ok((token, length.ok_or_else(|| Error::config("the query has a quote or a comment that is not closed"))?))
}

fn quoted_length(text: &str, start: usize, close: char, backslashes: bool) -> Option<usize> {
    let mut chars = text.char_indices().skip(start).peekable();
    while let Some((at, c)) = chars.next() {
        if c == '\\' && backslashes {
            chars.next();
        } else if c == close && chars.next_if(|&(_, next)| next == close).is_none() {
            return Some(at + 1);
        }
    }
    None
}

fn comment_length(text: &str, nests: bool) -> Option<usize> {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        match text.as_bytes().get(at..at + 2)? {
            b"*/" => (at, depth) = (at + 2, depth - 1),
            b"/*" if nests => (at, depth) = (at + 2, depth + 1),
            _ => at += 1,
        }
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use mightyetl_core::Template;

    use super::*;
    use crate::sql::postgres::DIALECT;

    fn parse(query: &str) -> Result<(String, String)> {
        let statement = Statement::parse(Template::parse(query)?.parts(), &DIALECT)?;
        Ok((statement.sql.split_whitespace().collect::<Vec<_>>().join(" "), statement.fields.join(",")))
    }

    #[test]
    fn fields_become_parameters_wherever_a_value_can_stand() {
        for (query, sql, fields) in [
            ("a = {{ x }} AND b = '{{ y }}'; -- {{ z }}", "a = $1 AND b = $2", "x,y"),
            ("a LIKE '%{{ x }}''s {{ x }}'", "a LIKE ('%' || $1 || '''s ' || $2 || '')", "x,x"),
            ("/* it's /* {{ z }} */ ; */ {{ x }}0", "/* it's /* */ ; */ $1 0", "x"),
            (r#"E'\';' || $a$ ';$$ $a$ || "b';" || {{ é }};;"#, r#"E'\';' || $a$ ';$$ $a$ || "b';" || $1"#, "é"),
            (r"'\' || a$b$ || {{ x }}", r"'\' || a$b$ || $1", "x"),
        ] {
            assert_eq!(parse(query).unwrap(), (sql.into(), fields.into()));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for (query, cause) in [
            (r#"FROM "{{ x }}""#, "quoted name"),
            ("E'{{ x }}'", "special string"),
            ("$$ {{ x }} $$", "special string"),
            ("SELECT 1; SELECT 2", "more than one"),
            ("SELECT '{{ x }}", "not closed"),
        ] {
            assert!(parse(query).unwrap_err().cause().contains(cause), "{query}");
        }
    }
}
