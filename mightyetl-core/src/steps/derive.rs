//! What the steps share that make one cell of several, for only some rows.

use super::condition::{Condition, Test};
use super::options::Named;
use super::pass::judge;
use super::plan::{Input, Planner};
use super::repeated::for_each;
use super::{Part, Template, sieve};
use crate::{Cell, Result, Type};

/// A row's cells by their slots. One is unchanged only in an update or a delete.
pub(super) type Cells<'r, 'c> = &'r dyn Fn(usize) -> Cell<'c>;

/// The slot of any column that the table lacks.
pub(super) const LACKING: usize = usize::MAX;

pub(super) type Derivation = Box<dyn Fn(Cells<'_, '_>, &mut String) -> Result<Derived> + Send + Sync>;

/// What a [`Derivation`] makes of a row.
pub(super) enum Derived {
    /// What it appended to its buffer.
    Text,
    Null,
    /// The cell in this slot.
    Copy(usize),
    /// The value stays whatever a target has.
    Unchanged,
    /// It needs the cell in this slot, which the source did not send.
    Unsent(usize),
}

/// A step's `when`: the rows that it is for.
pub(super) struct When(Vec<(Input, Test)>);

impl When {
    pub(super) fn new(conditions: &Named<Condition>, planner: &Planner) -> Result<Self> {
        sieve::tests(conditions, planner).map(Self)
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = Input> {
        self.0.iter().map(|(input, _)| input.clone())
    }

    /// Whether the step is for a row, or else the slot of the unsent cell on which that hangs.
    pub(super) fn holds(&self, cells: Cells<'_, '_>) -> Result<Result<bool, usize>> {
        Ok(judge(&self.0, false, cells)?.map_err(|input| input.slot))
    }
}

/// A [`Template`] for one table.
pub(super) struct Formula {
    /// Each field with the text before it.
    fields: Vec<(String, Input, Type)>,
    tail: String,
}

impl Formula {
    pub(super) fn new(template: &Template, planner: &Planner) -> Result<Self> {
        let (mut fields, mut tail) = (Vec::new(), String::new());
        for part in template.parts() {
            match part {
                Part::Text(text) => tail.push_str(text),
                Part::Field(name) => {
                    let index = planner.table.find_column(name)?;
                    let ty = planner.table.columns[index].ty.clone();
                    fields.push((std::mem::take(&mut tail), planner.input(index), ty));
                }
            }
        }
        Ok(Self { fields, tail })
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = Input> {
        self.fields.iter().map(|(_, input, _)| input.clone())
    }

    /// The slot of a field that the source did not send.
    pub(super) fn unsent(&self, cells: Cells<'_, '_>) -> Option<usize> {
        self.fields.iter().map(|(_, input, _)| input.slot).find(|&slot| cells(slot) == Cell::Unchanged)
    }

    /// Appends its text, with the first value of each field appended by `write`, and returns whether it is a constant
    /// or some field has a value. `lacks` hears of each that has none but blanks.
    pub(super) fn render(
        &self,
        cells: Cells<'_, '_>,
        write: fn(&str, &mut String),
        mut lacks: impl FnMut(&Input) -> Result<()>,
        out: &mut String,
    ) -> Result<bool> {
        let (start, mut has_value, mut had_value) = (out.len(), self.fields.is_empty(), true);
        // A field that is missing between two spaces leaves one.
        let literal = |text: &str, had_value: bool, out: &mut String| {
            let is_spaced = out.len() == start || out.ends_with(' ');
            out.push_str(if !had_value && is_spaced { text.trim_start_matches(' ') } else { text });
        };
        for (text, input, ty) in &self.fields {
            literal(text, had_value, out);
            had_value = false;
            if let Some(cell) = cells(input.slot).value() {
                for_each(ty, cell, |value| {
                    if !had_value && !value.trim_start().is_empty() {
                        had_value = true;
                        write(if *ty == Type::Bool { ldap_boolean(value == "t") } else { value }, out);
                    }
                })?;
            }
            has_value |= had_value;
            if !had_value {
                lacks(input)?;
            }
        }
        literal(&self.tail, had_value, out);
        if !had_value && self.tail.is_empty() {
            out.truncate(start + out[start..].trim_end_matches(' ').len());
        }
        Ok(has_value)
    }
}

pub(super) fn ldap_boolean(flag: bool) -> &'static str {
    if flag { "TRUE" } else { "FALSE" }
}
