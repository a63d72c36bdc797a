//! Which tables, columns and rows the user asked for.

use std::borrow::Cow;
use std::fmt;

use regex_lite::{Regex, RegexBuilder};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Error, Result, TableName};

/// A table, or the tables that a pattern matches, and which of their columns and rows to read.
///
/// A name is `schema.table`, or `table` in Postgres's `public` or in the database of a MySQL URL. `*` matches any
/// text. A part in double quotes is taken exactly; any other also matches its lower-case form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tables {
    name: String,
    /// The columns to read, if not all.
    pub columns: Option<Vec<String>>,
    /// The SQL condition on the rows to read.
    pub filter: Option<String>,
}

impl Tables {
    /// Every column and row of the tables that `name` matches.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), columns: None, filter: None }
    }

    /// Reads only these columns, which must include the key.
    pub fn columns(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Reads only the rows for which this SQL condition holds. In Postgres, following them takes version 15.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filter = Some(condition.into());
        self
    }
}

impl<S: AsRef<str>> From<S> for Tables {
    fn from(name: S) -> Self {
        Self::new(name.as_ref())
    }
}

/// Some of the columns and rows of a table.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Long {
    /// The table's name, or a pattern.
    name: String,
    /// The columns to read, which must include the key. Default: all.
    columns: Option<Vec<String>>,
    /// An SQL condition on the rows to read.
    filter: Option<String>,
}

impl JsonSchema for Tables {
    fn schema_name() -> Cow<'static, str> {
        "Tables".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [String::json_schema(generator), Long::json_schema(generator)] })
    }
}

impl<'de> Deserialize<'de> for Tables {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An untagged enum would hide which key was misspelt.
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Tables;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table's name, or a map with `name`, `columns` and `filter`")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Tables, E> {
                Ok(Tables::new(name))
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Tables, M::Error> {
                let Long { name, columns, filter } = Long::deserialize(MapAccessDeserializer::new(map))?;
                Ok(Tables { name, columns, filter })
            }
        }

        deserializer.deserialize_any(Either)
    }
}

/// One part of a name: literal pieces with a `*` between each two.
#[derive(Debug)]
struct Part {
    pieces: Vec<String>,
    quoted: bool,
}

impl Part {
    fn matches(&self, text: &str, fold: bool) -> bool {
        let piece = |index: usize| match fold && !self.quoted {
            true => self.pieces[index].to_ascii_lowercase(),
            false => self.pieces[index].clone(),
        };
        let last = self.pieces.len() - 1;
        let Some(mut rest) = text.strip_prefix(&piece(0)) else { return false };
        for index in 1..last {
            let Some((_, after)) = rest.split_once(&piece(index)) else { return false };
            rest = after;
        }
        if last == 0 { rest.is_empty() } else { rest.ends_with(&piece(last)) }
    }
}

/// A table's name, or a pattern of names, as [`Tables`] describes them.
#[derive(Debug)]
pub struct Pattern {
    schema: Part,
    name: Part,
}

impl Pattern {
    /// Reads a name. One without a schema is in `default_schema`.
    pub fn parse(text: &str, default_schema: &str) -> Result<Self> {
        let new_part = || Part { pieces: vec![String::new()], quoted: false };
        let (mut schema, mut part, mut in_quotes) = (None, new_part(), false);
        let mut chars = text.trim().chars().peekable();
        let mut well_formed = true;
        while let Some(c) = chars.next() {
            match c {
                '"' if !in_quotes || chars.next_if_eq(&'"').is_none() => (in_quotes, part.quoted) = (!in_quotes, true),
                '.' if !in_quotes => well_formed &= schema.replace(std::mem::replace(&mut part, new_part())).is_none(),
                '*' if !in_quotes => part.pieces.push(String::new()),
                c => part.pieces.last_mut().expect("a part has a piece").push(c),
            }
        }
        let schema = schema.unwrap_or_else(|| Part { pieces: vec![default_schema.into()], quoted: true });
        if !well_formed || in_quotes || schema.pieces == [""] || part.pieces == [""] {
            return Err(Error::config(format!("{text:?} is not a table's name"))
                .with_remedy("write schema.table, with double quotes around a part that holds a dot or a star"));
        }
        Ok(Self { schema, name: part })
    }

    fn is_name(&self) -> bool {
        self.schema.pieces.len() == 1 && self.name.pieces.len() == 1
    }

    /// Whether it takes in this table.
    pub fn matches(&self, table: &TableName) -> bool {
        self.matches_as(table, false) || self.matches_as(table, true)
    }

    fn matches_as(&self, table: &TableName, fold: bool) -> bool {
        self.schema.matches(&table.schema, fold) && self.name.matches(&table.name, fold)
    }

    /// The one table that a name means. `"Orders"` wins over `orders` where both exist.
    pub fn pick<'t, T>(&self, tables: &'t [T], name: impl Fn(&T) -> &TableName) -> Option<&'t T> {
        [false, true].into_iter().find_map(|fold| tables.iter().find(|table| self.matches_as(name(table), fold)))
    }
}

/// One entry of `tables`.
#[derive(Debug)]
pub struct Rule {
    /// The names that it takes in.
    pub pattern: Pattern,
    /// The entry as it was written.
    pub tables: Tables,
}

impl Rule {
    /// Whether it names one table, which must then exist.
    pub fn is_name(&self) -> bool {
        self.pattern.is_name()
    }

    /// The name or pattern as it was written.
    pub fn text(&self) -> &str {
        &self.tables.name
    }
}

/// Regular expressions of which one must match a whole name. None at all let every name pass.
#[derive(Debug, Default)]
struct Sieve(Vec<Regex>);

impl Sieve {
    fn new(regexes: &[String]) -> Result<Self> {
        let whole = |text: &String| {
            // Alone first, or `a)|(b` would slip out of the anchors.
            let built = Regex::new(text)
                .and_then(|_| RegexBuilder::new(&format!("^(?:{text})$")).case_insensitive(true).build());
            built.map_err(|error| {
                Error::config(format!("{text:?} is not a regular expression: {error}"))
                    .with_remedy("correct it; look-around and back-references are not supported")
            })
        };
        regexes.iter().map(whole).collect::<Result<_>>().map(Self)
    }

    fn passes(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|regex| regex.is_match(name))
    }
}

/// The tables that a source reads.
#[derive(Debug)]
pub struct Selection {
    /// The entries of `tables`, in order.
    pub rules: Vec<Rule>,
    excluded: Vec<Pattern>,
    schemas: Sieve,
    tables: Sieve,
}

impl Selection {
    /// The tables that `tables` names, and those that its patterns match and `exclude` does not. No `tables` means all.
    pub fn new(tables: &[Tables], exclude: &[String], default_schema: &str) -> Result<Self> {
        let parse = |text: &str| Pattern::parse(text, default_schema);
        let everything = [Tables::new("*.*")];
        let rules = if tables.is_empty() { &everything[..] } else { tables }.iter();
        Ok(Self {
            rules: rules
                .map(|tables| Ok(Rule { pattern: parse(&tables.name)?, tables: tables.clone() }))
                .collect::<Result<_>>()?,
            excluded: exclude.iter().map(|text| parse(text)).collect::<Result<_>>()?,
            schemas: Sieve::default(),
            tables: Sieve::default(),
        })
    }

    /// Narrows its patterns by regular expressions for `schema` and for `schema.table`.
    pub fn matching(self, schemas: &[String], tables: &[String]) -> Result<Self> {
        Ok(Self { schemas: Sieve::new(schemas)?, tables: Sieve::new(tables)?, ..self })
    }

    /// The index of the first pattern that takes in a table.
    pub fn pattern_for(&self, table: &TableName) -> Option<usize> {
        let rule = self.rules.iter().position(|rule| !rule.is_name() && rule.pattern.matches(table));
        rule.filter(|_| !self.excluded.iter().any(|pattern| pattern.matches(table))).filter(|_| {
            self.schemas.passes(&table.schema) && self.tables.passes(&format!("{}.{}", table.schema, table.name))
        })
    }

    /// The rule for a table that may no longer exist.
    pub fn rule_for(&self, table: &TableName) -> Option<&Rule> {
        let named = |fold| self.rules.iter().find(|rule| rule.is_name() && rule.pattern.matches_as(table, fold));
        named(false).or_else(|| named(true)).or_else(|| Some(&self.rules[self.pattern_for(table)?]))
    }

    /// The entries that are patterns, as they were written.
    pub fn patterns(&self) -> Vec<String> {
        self.rules.iter().filter(|rule| !rule.is_name()).map(|rule| rule.text().to_owned()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_patterns_match_what_a_person_means() {
        for (pattern, schema, name, matches) in [
            ("orders", "public", "orders", true),
            ("orders", "sales", "orders", false),
            ("Public.ORDERS", "public", "orders", true),
            ("public.Orders", "public", "Orders", true),
            (r#"public."Orders""#, "public", "orders", false),
            (r#""Sales.EU"."Or""der""#, "Sales.EU", "Or\"der", true),
            ("*.order*_20*", "eu", "order_lines_2024", true),
            ("*.a*a", "eu", "a", false),
            (r#"public."a*""#, "public", "ab", false),
        ] {
            let parsed = Pattern::parse(pattern, "public").unwrap();
            assert_eq!(parsed.matches(&TableName::new(schema, name)), matches, "{pattern}");
        }
    }

    #[test]
    fn regular_expressions_match_whole_names_in_any_case() {
        let everything = Selection::new(&[], &[], "public").unwrap();
        let selection = everything.matching(&["public|sales".into()], &[r".*\.orders?".into()]).unwrap();
        for (schema, name, selected) in [
            ("public", "orders", true),
            ("Sales", "ORDER", true),
            ("public", "orders_old", false),
            ("public_old", "orders", false),
            ("presales", "orders", false),
        ] {
            assert_eq!(selection.pattern_for(&TableName::new(schema, name)).is_some(), selected, "{schema}.{name}");
        }
        assert!(Sieve::new(&["a)|(b".into()]).is_err());
    }

    #[test]
    fn a_displayed_name_parses_back() {
        let name = TableName::new("Sales.EU", "Or\"d*er");
        let pattern = Pattern::parse(&name.to_string(), "public").unwrap();
        assert!(pattern.is_name() && pattern.matches(&name));
    }

    #[test]
    fn a_malformed_name_is_refused() {
        for text in ["", "a.", ".a", "a.b.c", "\"a"] {
            assert!(Pattern::parse(text, "public").is_err(), "{text:?}");
        }
    }
}
