//! The names in SQL that a server has printed for an index, a constraint or a generated column.

use std::ops::Range;

/// How SQL spells its names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    /// Keywords are in upper case, so a word in lower case is a name.
    Postgres,
    /// Postgres's SQL as a MySQL source writes it, with every name in quotes.
    Translated,
    MySql,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Column,
    /// The schema or the name of the table that a foreign key refers to.
    Parent,
    ParentColumn,
}

pub(super) struct Name {
    pub(super) text: String,
    pub(super) role: Role,
    pub(super) place: Range<usize>,
}

impl Dialect {
    /// That of a `definition` which has this `native` beside it.
    pub(super) fn beside(native: Option<&String>) -> Self {
        if native.is_some() { Self::Translated } else { Self::Postgres }
    }

    fn mark(self) -> char {
        if self == Self::MySql { '`' } else { '"' }
    }

    pub(super) fn quote(self, name: &str) -> String {
        let mark = self.mark();
        format!("{mark}{}{mark}", name.replace(mark, &format!("{mark}{mark}")))
    }

    /// Whether a name means this column. MySQL may print one in the case that it was typed in.
    pub(super) fn means(self, name: &str, column: &str) -> bool {
        name == column || self != Self::Postgres && name.to_lowercase() == column.to_lowercase()
    }

    /// The columns and the table that SQL refers to, in order. Functions, types, collations and the like are left out.
    pub(super) fn names(self, sql: &str) -> Vec<Name> {
        let (mut names, mut role, mut at) = (Vec::new(), Role::Column, 0);
        // Whether a value can start here. After a value, a name is an operator class or a further word of a type.
        let mut is_open = true;
        while let Some(first) = sql[at..].chars().next() {
            let (start, rest) = (at, &sql[at..]);
            let (name, length) = match first {
                '\'' => (None, quoted_length(rest, first, self == Self::MySql)),
                _ if first == self.mark() => {
                    let length = quoted_length(rest, first, false);
                    let inner = rest[1..length].strip_suffix(first).unwrap_or_default();
                    (Some(inner.replace(&format!("{first}{first}"), &first.to_string())), length)
                }
                _ if is_in_word(first) => {
                    let word = &rest[..rest.find(|c| !is_in_word(c)).unwrap_or(rest.len())];
                    let is_name = (first.is_lowercase() || first == '_') && !matches!(word, "true" | "false");
                    ((is_name && self == Self::Postgres).then(|| word.to_owned()), word.len())
                }
                _ => (None, first.len_utf8()),
            };
            at += length;
            let Some(text) = name else {
                match &rest[..length] {
                    " " => continue,
                    "REFERENCES" => role = Role::Parent,
                    "(" if role == Role::Parent => role = Role::ParentColumn,
                    ")" => role = Role::Column,
                    _ => {}
                }
                is_open = !matches!(&rest[..length], ")" | "." | "USING" | "COLLATE") && !sql[..at].ends_with("::");
                continue;
            };
            let is_other = self == Self::Postgres
                && (["(", ".", "=", " =>"].iter().any(|next| sql[at..].starts_with(next))
                    || sql[..start].ends_with("EXTRACT("));
            if role == Role::Parent || is_open && !is_other {
                names.push(Name { text, role, place: start..at });
            }
            is_open = false;
        }
        names
    }
}

/// SQL with some of its parts, which are in order, replaced.
pub(super) fn replaced(sql: &str, parts: impl IntoIterator<Item = (Range<usize>, String)>) -> String {
    let (mut out, mut at) = (String::new(), 0);
    for (place, new) in parts {
        out.extend([&sql[at..place.start], &new]);
        at = place.end;
    }
    out + &sql[at..]
}

/// The bytes of the string or name that `sql` starts with, its marks included.
fn quoted_length(sql: &str, mark: char, has_escapes: bool) -> usize {
    let mut chars = sql.char_indices().skip(1).peekable();
    while let Some((at, c)) = chars.next() {
        if c == '\\' && has_escapes {
            chars.next();
        } else if c == mark && chars.next_if(|(_, next)| *next == mark).is_none() {
            return at + 1;
        }
    }
    sql.len()
}

pub(super) fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_columns_and_parents_are_names() {
        use Dialect::*;
        for (dialect, sql, expected) in [
            (Postgres, r#"USING btree (lower(a) text_ops, "B""" COLLATE "C" DESC) WITH (fillfactor='70')"#, r#"a B""#),
            (Postgres, "CHECK (((a)::character varying <> 'it''s b\\'::s.mood) AND ((c).d IS NOT NULL))", "a c"),
            (Postgres, "CHECK ((EXTRACT(year FROM (a)::timestamp(3) with time zone) > s.f(days => b)) = true)", "a b"),
            (Postgres, "EXCLUDE USING gist (a WITH =, b WITH &&) WHERE (c[1:d])", "a b c d"),
            (Postgres, "FOREIGN KEY (a, b) REFERENCES s.t(c, d) ON DELETE SET NULL (b)", "a b @s @t .c .d b"),
            (Translated, r#"CHECK ("a" in (E'\\', '"b"') and lower("c") is null)"#, "a c"),
            (MySql, r"(`a``b`(10) DESC, (concat(`c`,_utf8mb4'\'`d`')))", "a`b c"),
            (MySql, "FOREIGN KEY (`a`) REFERENCES `t` (`b`)", "a @t .b"),
        ] {
            let shown = dialect.names(sql).into_iter().map(|name| match name.role {
                Role::Column => name.text,
                Role::Parent => format!("@{}", name.text),
                Role::ParentColumn => format!(".{}", name.text),
            });
            assert_eq!(shown.collect::<Vec<_>>().join(" "), expected, "{sql}");
        }
    }
}
