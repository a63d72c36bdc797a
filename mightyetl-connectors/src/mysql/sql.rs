//! Names and values as they are written in MySQL's SQL.

use mightyetl_core::TableName;

pub(crate) fn ident(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Names with commas between them.
pub(crate) fn idents(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    names.into_iter().map(|name| ident(name.as_ref())).collect::<Vec<_>>().join(", ")
}

pub(crate) fn table(name: &TableName) -> String {
    match name.schema.as_str() {
        "" => ident(&name.name),
        database => format!("{}.{}", ident(database), ident(&name.name)),
    }
}

/// A string for a session of ours, in which a backslash escapes.
pub(crate) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''").replace('\0', "\\0"))
}

/// The string that `sql` starts with, as the server prints one, and what follows it.
pub(crate) fn unquote(sql: &str) -> Option<(String, &str)> {
    let (mut chars, mut text) = (sql.strip_prefix('\'')?.chars(), String::new());
    loop {
        text.push(match chars.next()? {
            '\'' if chars.as_str().starts_with('\'') => chars.next()?,
            '\'' => return Some((text, chars.as_str())),
            '\\' => match chars.next()? {
                '0' => '\0',
                'n' => '\n',
                'r' => '\r',
                'Z' => '\x1a',
                other => other,
            },
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_literal_reads_back() {
        for text in ["", "it's", "''", "a\\", "\\'", "a\0b\n"] {
            assert_eq!(unquote(&format!("{},x", literal(text))), Some((text.to_owned(), ",x")));
        }
        assert_eq!(unquote("'open"), None);
        assert_eq!(table(&TableName::new("a`b", "c.d")), "`a``b`.`c.d`");
    }
}
