//! The `attributes` step.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::condition::Condition;
use super::derive::{Cells, Derived, Formula, LACKING, When, ldap_boolean};
use super::fused::{Step, step};
use super::options::{Named, require_work};
use super::plan::Planner;
use super::repeated::{self, array_of};
use super::{Template, sieve};
use crate::{Cell, Error, Result, Type, value};

/// Builds columns that may have several values, as a directory's attributes do. They become text, or arrays of it.
///
/// It splits, removes, gives defaults, sets, adds and joins, in that order. Values that differ only in case are one.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Attributes {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// The conditions, by column, of the rows that it is for. Default: every row.
    #[serde(default)]
    when: Named<Condition>,
    /// The separator at which each column's text is split into values.
    #[serde(default)]
    split: Named<String>,
    /// The values that each column loses.
    #[serde(default)]
    remove: Named<Templates>,
    /// The values of each column in rows that have none.
    #[serde(default)]
    default: Named<Templates>,
    /// The only values of each column, such as `{{ givenName }} {{ sn }}`.
    #[serde(default)]
    set: Named<Templates>,
    /// The values that each column gains.
    #[serde(default)]
    add: Named<Templates>,
    /// The separator with which each column's values are joined into one.
    #[serde(default)]
    join: Named<String>,
}

/// One template, or a list.
#[derive(Clone, Debug)]
struct Templates(Vec<Template>);

impl Attributes {
    /// Changes nothing so far.
    pub fn new() -> Self {
        Default::default()
    }

    /// Limits it to the rows that meet a condition as they come in, and any others that are set.
    pub fn when(mut self, column: impl Into<String>, condition: Condition) -> Self {
        self.when.0.push((column.into(), condition));
        self
    }

    /// Splits a column's text into values, without the spaces around them.
    pub fn split(mut self, column: impl Into<String>, separator: impl Into<String>) -> Self {
        self.split.0.push((column.into(), separator.into()));
        self
    }

    /// Removes values from a column.
    pub fn remove(mut self, column: impl Into<String>, values: impl IntoIterator<Item = Template>) -> Self {
        self.remove.0.push((column.into(), Templates(Vec::from_iter(values))));
        self
    }

    /// Gives values to the rows that have none in a column. It is `default` in a descriptor.
    pub fn or_default(mut self, column: impl Into<String>, values: impl IntoIterator<Item = Template>) -> Self {
        self.default.0.push((column.into(), Templates(Vec::from_iter(values))));
        self
    }

    /// Makes these a column's only values.
    pub fn set(mut self, column: impl Into<String>, values: impl IntoIterator<Item = Template>) -> Self {
        self.set.0.push((column.into(), Templates(Vec::from_iter(values))));
        self
    }

    /// Adds the values that a column lacks.
    pub fn add(mut self, column: impl Into<String>, values: impl IntoIterator<Item = Template>) -> Self {
        self.add.0.push((column.into(), Templates(Vec::from_iter(values))));
        self
    }

    /// Joins a column's values into one.
    pub fn join(mut self, column: impl Into<String>, separator: impl Into<String>) -> Self {
        self.join.0.push((column.into(), separator.into()));
        self
    }

    /// Each column with what is done to it, in order.
    fn jobs(&self) -> impl Iterator<Item = (&String, Verb, &[Template])> {
        let lists = [
            (&self.remove, Verb::Remove),
            (&self.default, Verb::Default),
            (&self.set, Verb::Set),
            (&self.add, Verb::Add),
        ];
        let lists = lists
            .into_iter()
            .flat_map(|(list, verb)| list.0.iter().map(move |(name, it)| (name, verb.clone(), &*it.0)));
        let split = self.split.0.iter().map(|(name, separator)| (name, Verb::Split(separator.clone()), &[][..]));
        let join = self.join.0.iter().map(|(name, separator)| (name, Verb::Join(separator.clone()), &[][..]));
        split.chain(lists).chain(join)
    }
}

step!(Attributes, "attributes");

impl Step for Attributes {
    fn verify(&self) -> Result<()> {
        if let Some((name, _)) = self.split.0.iter().find(|(_, separator)| separator.is_empty()) {
            return Err(Error::config("the separator is empty").in_column(name).with_remedy(r#"set one, such as ";""#));
        }
        sieve::verify_each(&self.when)?;
        require_work(self.jobs().count(), "`set`, `default`, `add`, `remove`, `split` or `join`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        // Planned first, so that it sees a row as that came in.
        let when = Arc::new(When::new(&self.when, planner)?);
        for (name, verb, templates) in self.jobs() {
            let index = match verb {
                Verb::Default | Verb::Set | Verb::Add => planner.table.find_column(name).ok(),
                _ => Some(planner.table.find_column(name)?),
            };
            index.map(|index| planner.refuse_key(index, "build a name with a `dn` step")).transpose()?;
            let is_for_all = self.when.0.is_empty();
            let replaces = verb == Verb::Set && is_for_all;
            let own = index
                .filter(|_| !replaces)
                .map(|index| (planner.input(index), planner.table.columns[index].ty.clone()));
            if own.as_ref().is_some_and(|(_, ty)| !is_as_text(repeated::element(ty).unwrap_or(ty))) {
                return Err(Error::fatal("the column's values are not text")
                    .in_column(name)
                    .with_remedy("`cast` it to text in a step before"));
            }
            let may_repeat = own.as_ref().is_some_and(|(_, ty)| matches!(ty, Type::Array { .. } | Type::Json));
            let repeats = match verb {
                Verb::Split(_) | Verb::Add => true,
                Verb::Join(_) => may_repeat && !is_for_all,
                Verb::Remove => may_repeat,
                Verb::Default | Verb::Set => may_repeat || templates.len() > 1,
            };
            let formulas = templates.iter().map(|it| Formula::new(it, planner)).collect::<Result<Vec<_>>>()?;
            let mut inputs: Vec<_> = formulas.iter().flat_map(Formula::inputs).chain(when.inputs()).collect();
            inputs.extend(own.iter().map(|(input, _)| input.clone()));
            if verb != Verb::Default {
                planner.require_all_values(&inputs);
            }
            index.filter(|_| replaces).into_iter().for_each(|index| planner.forget_changes([index]));
            let job = Job {
                verb,
                formulas,
                when: when.clone(),
                own: own.map(|(input, ty)| (input.slot, ty)),
                may_hide_values: planner.has_entries && !replaces,
                repeats,
            };
            let slot = planner.derive(inputs, move |cells, out| job.run(cells, out));
            planner.assign(index, name, slot, if repeats { array_of(Type::Text) } else { Type::Text });
        }
        Ok(())
    }
}

/// Whether a directory spells its values as their cells do.
fn is_as_text(ty: &Type) -> bool {
    !matches!(ty, Type::Bool | Type::Bytes | Type::Date | Type::Timestamp { .. } | Type::TimestampTz { .. })
}

#[derive(Clone, PartialEq)]
enum Verb {
    Split(String),
    Remove,
    Default,
    Set,
    Add,
    Join(String),
}

/// What is done to one column.
struct Job {
    verb: Verb,
    formulas: Vec<Formula>,
    when: Arc<When>,
    /// The column's slot and type, if it is there and its values count.
    own: Option<(usize, Type)>,
    /// Whether an entry may have values of an attribute that is no column, as in a file of only changes.
    may_hide_values: bool,
    repeats: bool,
}

/// The values of one cell.
#[derive(Default)]
struct Values {
    text: String,
    places: Vec<Range<usize>>,
    rendered: String,
}

impl Job {
    fn run(&self, cells: Cells<'_, '_>, out: &mut String) -> Result<Derived> {
        thread_local!(static VALUES: RefCell<Values> = RefCell::default());
        let own = match &self.own {
            Some((slot, _)) => cells(*slot),
            None if self.may_hide_values => cells(LACKING),
            None => Cell::Null,
        };
        let is_unsent = own == Cell::Unchanged;
        VALUES.with_borrow_mut(|values| {
            values.clear();
            if let (Some((_, ty)), Some(text)) = (&self.own, own.value()) {
                repeated::for_each(ty, text, |value| values.push(value))?;
            }
            let is_needless = match self.verb {
                Verb::Default => is_unsent || values.iter().any(|value| !value.trim_start().is_empty()),
                Verb::Split(_) | Verb::Join(_) => is_unsent || values.places.is_empty(),
                Verb::Remove | Verb::Add => is_unsent,
                Verb::Set => false,
            };
            match if is_needless { Ok(false) } else { self.when.holds(cells)? } {
                Err(slot) => return Ok(Derived::Unsent(slot)),
                Ok(false) if is_unsent => return Ok(Derived::Unchanged),
                Ok(false) => {}
                Ok(true) => match self.formulas.iter().find_map(|formula| formula.unsent(cells)) {
                    Some(slot) => return Ok(Derived::Unsent(slot)),
                    None => self.change(values, cells)?,
                },
            }
            Ok(values.write(self.repeats, out))
        })
    }

    fn change(&self, values: &mut Values, cells: Cells<'_, '_>) -> Result<()> {
        let (count, mut rendered) = (values.places.len(), std::mem::take(&mut values.rendered));
        match &self.verb {
            Verb::Split(separator) => {
                for index in 0..count {
                    values.text[values.places[index].clone()].clone_into(&mut rendered);
                    let parts = rendered.split(separator).map(str::trim);
                    parts.filter(|part| !part.is_empty()).for_each(|part| values.push(part));
                }
                values.places.drain(..count);
                values.dedup();
            }
            Verb::Join(separator) => {
                rendered.clear();
                rendered.extend(values.iter().flat_map(|value| [separator.as_str(), value]).skip(1));
                values.clear();
                values.push(&rendered);
            }
            Verb::Default | Verb::Set => values.clear(),
            Verb::Remove | Verb::Add => {}
        }
        for formula in &self.formulas {
            rendered.clear();
            let has_value = formula.render(cells, |value, out| out.push_str(value), |_| Ok(()), &mut rendered)?;
            let is_same = |value: &str| folded(value).eq(folded(&rendered));
            match self.verb {
                _ if !has_value => {}
                Verb::Remove => values.places.retain(|place| !is_same(&values.text[place.clone()])),
                _ if values.iter().any(is_same) => {}
                _ => values.push(&rendered),
            }
        }
        values.rendered = rendered;
        Ok(())
    }
}

fn folded(text: &str) -> impl Iterator<Item = char> {
    text.chars().flat_map(char::to_lowercase)
}

impl Values {
    fn clear(&mut self) {
        self.text.clear();
        self.places.clear();
    }

    fn push(&mut self, value: &str) {
        self.places.push(self.text.len()..self.text.len() + value.len());
        self.text.push_str(value);
    }

    fn iter(&self) -> impl Iterator<Item = &str> {
        self.places.iter().map(|place| &self.text[place.clone()])
    }

    /// Keeps the first of equal values. A server refuses an entry that has one twice.
    fn dedup(&mut self) {
        let folded = |place: &Range<usize>| folded(&self.text[place.clone()]);
        self.places.sort_unstable_by(|a, b| folded(a).cmp(folded(b)).then(a.start.cmp(&b.start)));
        self.places.dedup_by(|a, b| folded(a).eq(folded(b)));
        self.places.sort_unstable_by_key(|place| place.start);
    }

    fn write(&self, repeats: bool, out: &mut String) -> Derived {
        for (nth, value) in self.iter().enumerate() {
            if repeats {
                out.push(if nth == 0 { '{' } else { ',' });
                value::write_element(value, out);
            } else {
                out.push_str(value);
            }
        }
        out.extend(repeats.then_some('}'));
        if self.places.is_empty() { Derived::Null } else { Derived::Text }
    }
}

impl<'de> Deserialize<'de> for Templates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> Visitor<'de> for OneOrMany {
            type Value = Templates;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text in quotes, or a list of texts")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Templates, E> {
                Template::deserialize(de::value::StrDeserializer::new(text)).map(|one| Templates(vec![one]))
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Templates, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Templates, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Templates, E> {
                self.visit_str(ldap_boolean(flag))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Templates, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Templates)
            }
        }
        deserializer.deserialize_any(OneOrMany)
    }
}

impl JsonSchema for Templates {
    fn schema_name() -> Cow<'static, str> {
        "Templates".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "integer", "boolean", "array"], "items": { "type": ["string", "number"] } })
    }
}
