//! Text with `{{ field }}` placeholders.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de};

use super::names::find_column;
use crate::{Cell, Error, Result, Row};

/// Text in which `{{ field }}` stands for a column of the incoming record.
///
/// `{{ "{{" }}` is the text in the quotes. Nothing is escaped here, as only the user of a template knows its place.
///
/// ```
/// use mightyetl_core::{Part, Template};
///
/// let template = Template::parse("/users/{{ id }}")?;
/// assert!(template.parts().eq([Part::Text("/users/"), Part::Field("id")]));
/// # Ok::<_, mightyetl_core::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Template {
    /// Each field with the text before it.
    fields: Vec<(String, String)>,
    tail: String,
}

/// A piece of a [`Template`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// Literal text, never empty.
    Text(&'a str),
    /// The name of a column.
    Field(&'a str),
}

impl Template {
    /// Reads a template. An error does not repeat the text, which may hold a secret.
    pub fn parse(mut text: &str) -> Result<Self> {
        let refuse = |cause| {
            Error::config(cause).with_remedy(r#"write a field as {{ name }}, and literal braces as {{ "{{" }}"#)
        };
        let mut template = Self::default();
        while let Some(start) = text.find("{{") {
            // In `{{{ a }}}` the outer braces are text.
            let start = start + text[start + 2..].bytes().take_while(|&byte| byte == b'{').count();
            template.tail.push_str(&text[..start]);
            let inside = text[start + 2..].trim_start();
            if let Some((literal, rest)) = inside.strip_prefix('"').and_then(|quoted| quoted.split_once('"'))
                && let Some(rest) = rest.trim_start().strip_prefix("}}")
            {
                template.tail.push_str(literal);
                text = rest;
                continue;
            }
            let closed = inside.split_once("}}").filter(|(name, _)| !name.contains("{{"));
            let (name, rest) = closed.ok_or_else(|| refuse("a `{{` in the template is not closed"))?;
            if name.is_empty() {
                return Err(refuse("a field in the template has no name"));
            }
            template.fields.push((std::mem::take(&mut template.tail), name.trim_end().into()));
            text = rest;
        }
        template.tail.push_str(text);
        Ok(template)
    }

    /// Its literal text and its fields, in order.
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> + Clone {
        let parts = self.fields.iter().flat_map(|(text, field)| [Part::Text(text), Part::Field(field)]);
        parts.chain([Part::Text(&self.tail)]).filter(|part| *part != Part::Text(""))
    }

    /// The names of its fields, in order and with repeats.
    pub fn fields(&self) -> impl Iterator<Item = &str> + Clone {
        self.fields.iter().map(|(_, field)| field.as_str())
    }

    /// Appends the text for `row`, with each value appended by `escape`. NULL is left out.
    ///
    /// A field that the table lacks is a fatal error, and one that the source did not send is the record's.
    pub fn render(&self, row: Row<'_>, mut escape: impl FnMut(&str, &mut String), out: &mut String) -> Result<()> {
        for (text, field) in &self.fields {
            out.push_str(text);
            match row.cell(find_column(row.table(), field)?) {
                Cell::Value(value) => escape(value, out),
                Cell::Null => {}
                Cell::Unchanged => return Err(super::unsent(field)),
            }
        }
        out.push_str(&self.tail);
        Ok(())
    }
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

/// Shows only the fields: the text may hold a secret.
impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Template").field(&self.fields().collect::<Vec<_>>()).finish()
    }
}

impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?)
            .map_err(|error| de::Error::custom(format!("{}: {}", error.cause(), error.remedy().unwrap_or_default())))
    }
}

impl JsonSchema for Template {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Template".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use super::Part::{Field, Text};
    use super::*;

    #[test]
    fn fields_are_told_from_text() {
        let template = Template::parse(r#"{{a}}{{ first name }} {{{ b }}} {{ "{{" }}1}}"#).unwrap();
        let parts: Vec<_> = template.parts().collect();
        assert_eq!(parts, [Field("a"), Field("first name"), Text(" {"), Field("b"), Text("} {{1}}")]);
        for text in ["{{ a", "{{ }}", "{{ a {{ b }}"] {
            assert!(Template::parse(text).is_err(), "{text}");
        }
    }
}
