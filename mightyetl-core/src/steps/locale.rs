//! The `locale` step.

use std::collections::HashMap;

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use schemars::JsonSchema;
use serde::Deserialize;

use super::convert::{self, has_offset, is_infinite, lacks_offset};
use super::edit;
use super::fused::{Step, step};
use super::moment::{self, Moment, Order};
use super::notation::Notation;
use super::options::{Named, require_work};
use super::plan::{Made, Planner};
use crate::{Error, Result, Type};

/// Reads numbers and dates as one locale writes them and writes them as another does, moves times between zones, and
/// translates language codes.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Locale {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// The locale that text is written in, such as `de-DE`. Default: plain numbers, and dates with the year first.
    from: Option<String>,
    /// The locale to write text in. Default: none, so that the columns become numbers, dates and timestamps.
    to: Option<String>,
    /// Columns of numbers.
    #[serde(default)]
    numbers: Vec<String>,
    /// Columns of dates.
    #[serde(default)]
    dates: Vec<String>,
    /// Columns of dates with a time of day.
    #[serde(default)]
    timestamps: Vec<String>,
    /// The zone of timestamps that have no offset, such as `Europe/Berlin`.
    from_zone: Option<String>,
    /// The zone whose local time timestamps become.
    to_zone: Option<String>,
    /// What a local time means that occurs twice, as clocks go back.
    #[serde(default)]
    ambiguous: Ambiguous,
    /// Columns of language codes.
    #[serde(default)]
    languages: Vec<String>,
    /// What each language code becomes.
    #[serde(default)]
    codes: Named<String>,
}

/// What a local time means that occurs twice, as clocks go back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ambiguous {
    /// The row is rejected.
    #[default]
    Reject,
    /// The first of the two.
    Earlier,
    /// The second of the two.
    Later,
}

impl Locale {
    /// Converts nothing so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the locale that text is written in, such as `de-DE`.
    pub fn from(self, locale: impl Into<String>) -> Self {
        Self { from: Some(locale.into()), ..self }
    }

    /// Names the locale to write text in. Without one, the columns become numbers, dates and timestamps.
    pub fn to(self, locale: impl Into<String>) -> Self {
        Self { to: Some(locale.into()), ..self }
    }

    /// Converts a column of numbers.
    pub fn number(mut self, column: impl Into<String>) -> Self {
        self.numbers.push(column.into());
        self
    }

    /// Converts a column of dates.
    pub fn date(mut self, column: impl Into<String>) -> Self {
        self.dates.push(column.into());
        self
    }

    /// Converts a column of dates with a time of day.
    pub fn timestamp(mut self, column: impl Into<String>) -> Self {
        self.timestamps.push(column.into());
        self
    }

    /// Names the zone of timestamps that have no offset, such as `Europe/Berlin`.
    #[allow(clippy::wrong_self_convention, reason = "it is named after its key")]
    pub fn from_zone(self, zone: impl Into<String>) -> Self {
        Self { from_zone: Some(zone.into()), ..self }
    }

    /// Names the zone whose local time timestamps become.
    pub fn to_zone(self, zone: impl Into<String>) -> Self {
        Self { to_zone: Some(zone.into()), ..self }
    }

    /// Says what a local time means that occurs twice.
    pub fn ambiguous(self, ambiguous: Ambiguous) -> Self {
        Self { ambiguous, ..self }
    }

    /// Translates a column of language codes by the [`code`](Self::code)s.
    pub fn language(mut self, column: impl Into<String>) -> Self {
        self.languages.push(column.into());
        self
    }

    /// Says what a language code becomes. Case does not count, and `_` is `-`.
    pub fn code(mut self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.codes.0.push((old.into(), new.into()));
        self
    }

    fn converter(&self) -> Result<Converter> {
        let zone = |name: &str| {
            TimeZone::get(name).map_err(|_| {
                Error::config(format!("the time zone `{name}` is not known")).with_remedy(
                    "name one such as Europe/Berlin or UTC, and see that the system has its tzdata package",
                )
            })
        };
        Ok(Converter {
            from: self.from.as_deref().map(Notation::of).transpose()?,
            to: self.to.as_deref().map(Notation::of).transpose()?,
            from_zone: self.from_zone.as_deref().map(zone).transpose()?,
            to_zone: self.to_zone.as_deref().map(zone).transpose()?,
            ambiguous: self.ambiguous,
        })
    }

    /// The codes by their folded form. A code that others become stays as it is, unless it is listed.
    fn lookup(&self) -> Result<HashMap<String, String>> {
        let folded = |code: &str| {
            let mut folded = String::new();
            fold(code, &mut folded);
            folded
        };
        let mut codes = HashMap::new();
        for (old, new) in &self.codes.0 {
            if codes.insert(folded(old), new.clone()).is_some_and(|other| other != *new) {
                return Err(Error::config(format!("`codes` lists `{old}` twice, in another spelling"))
                    .with_remedy("remove one"));
            }
        }
        self.codes.values().for_each(|new| _ = codes.entry(folded(new)).or_insert_with(|| new.clone()));
        Ok(codes)
    }
}

step!(Locale, "locale");

impl Step for Locale {
    fn verify(&self) -> Result<()> {
        let refuse = |cause: &str| Err(Error::config(cause).with_remedy("set both, or neither"));
        if self.languages.is_empty() != self.codes.0.is_empty() {
            return refuse("`languages` and `codes` go together");
        }
        if self.timestamps.is_empty() && (self.from_zone.is_some() || self.to_zone.is_some()) {
            return refuse("a time zone is set without `timestamps`");
        }
        self.converter().and(self.lookup())?;
        let count = self.numbers.len() + self.dates.len() + self.timestamps.len() + self.languages.len();
        require_work(count, "`numbers`, `dates`, `timestamps` or `languages`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let lists = [&self.numbers, &self.dates, &self.timestamps, &self.languages];
        let kinds = lists.iter().zip([Kind::Number, Kind::Date, Kind::Timestamp, Kind::Language]);
        let kinds = kinds.flat_map(|(list, kind)| list.iter().map(move |_| kind));
        for (index, kind) in planner.find_each(lists.into_iter().flatten())?.into_iter().zip(kinds) {
            planner.refuse_key(index, "convert a copy of it that `compute` makes")?;
            planner.per_value(index, |planner| {
                let (mut converter, from) = (self.converter()?, planner.table.columns[index].ty.clone());
                // Only text is in a locale. Any other cell has the one form of its type.
                converter.from = converter.from.filter(|_| from == Type::Text);
                let in_utc =
                    self.to_zone.is_none() && (self.from_zone.is_some() || matches!(from, Type::TimestampTz { .. }));
                let ty = match kind {
                    Kind::Number if self.to.is_none() => Type::Decimal(None),
                    Kind::Date if self.to.is_none() => Type::Date,
                    Kind::Timestamp if self.to.is_none() && in_utc => Type::TimestampTz { precision: 6 },
                    Kind::Timestamp if self.to.is_none() => Type::Timestamp { precision: 6 },
                    _ => Type::Text,
                };
                planner.retype(index, ty).nullable |= from == Type::Text;
                let codes = self.lookup()?;
                planner.edit(index, move |text, out| {
                    match (kind, text.trim()) {
                        (_, "") => return Ok(Made::Null),
                        (Kind::Date | Kind::Timestamp, text) if is_infinite(text) => out.push_str(text),
                        (Kind::Number, text) => converter.number(text, out)?,
                        (Kind::Date, text) => converter.write_date(converter.read(text)?.date()?, out),
                        (Kind::Timestamp, text) => converter.timestamp(text, in_utc, out)?,
                        (Kind::Language, text) => language(text, &codes, out)?,
                    }
                    Ok(Made::Text)
                })
            })?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Number,
    Date,
    Timestamp,
    Language,
}

struct Converter {
    from: Option<Notation>,
    to: Option<Notation>,
    from_zone: Option<TimeZone>,
    to_zone: Option<TimeZone>,
    ambiguous: Ambiguous,
}

impl Converter {
    fn number(&self, text: &str, out: &mut String) -> Result<()> {
        match self.from {
            Some(from) => from.read_number(text, out)?,
            None => convert::decimal(text, None, out)?,
        }
        self.to.inspect(|to| to.write_number(out));
        Ok(())
    }

    fn read(&self, text: &str) -> Result<Moment> {
        Moment::read(text, self.from.map_or(Order::Ymd, |from| from.order))
    }

    fn write_date(&self, date: jiff::civil::Date, out: &mut String) {
        match self.to {
            Some(to) => to.write_date(date, out),
            None => moment::write_date(date, out),
        }
    }

    fn timestamp(&self, text: &str, in_utc: bool, out: &mut String) -> Result<()> {
        let mut moment = self.read(text)?;
        if let (None, Some(zone)) = (moment.offset, &self.from_zone) {
            moment.offset = Some(self.offset_in(zone, moment.local)?.seconds());
        }
        let time = match (moment.utc()?, &self.to_zone) {
            (Some(utc), Some(zone)) => {
                let instant =
                    Offset::UTC.to_timestamp(utc).map_err(|_| convert::not("a time before the year 9999 ends"))?;
                moment::shifted(utc, zone.to_offset(instant).seconds())?
            }
            (Some(utc), None) if in_utc => utc,
            (Some(_), None) => return Err(has_offset()),
            (None, Some(_)) => return Err(lacks_offset()),
            (None, None) => moment.local,
        };
        self.write_date(time.date(), out);
        out.push(' ');
        moment::write_time(time.time(), out);
        out.extend(in_utc.then_some("+00"));
        Ok(())
    }

    fn offset_in(&self, zone: &TimeZone, local: DateTime) -> Result<Offset> {
        let name = || zone.iana_name().unwrap_or("its zone");
        match (zone.to_ambiguous_timestamp(local).offset(), self.ambiguous) {
            (AmbiguousOffset::Unambiguous { offset }, _)
            | (AmbiguousOffset::Fold { before: offset, .. }, Ambiguous::Earlier)
            | (AmbiguousOffset::Fold { after: offset, .. }, Ambiguous::Later) => Ok(offset),
            (AmbiguousOffset::Fold { .. }, Ambiguous::Reject) => {
                Err(Error::record(format!("the local time occurs twice in {}, as clocks go back", name()))
                    .with_remedy("write it with its offset, or set `ambiguous` to earlier or later"))
            }
            (AmbiguousOffset::Gap { .. }, _) => {
                Err(Error::record(format!("the local time does not exist in {}, as clocks go forward", name()))
                    .with_remedy("correct the value, or `from_zone`"))
            }
        }
    }
}

fn fold(code: &str, out: &mut String) {
    for (nth, part) in code.split('_').enumerate() {
        out.extend((nth > 0).then_some('-'));
        edit::upper(part, out);
    }
}

fn language(text: &str, codes: &HashMap<String, String>, out: &mut String) -> Result<()> {
    fold(text, out);
    let unknown = || Error::record("the language code is not in `codes`").with_remedy("correct it, or add it there");
    out.clone_from(codes.get(out.as_str()).ok_or_else(unknown)?);
    Ok(())
}
