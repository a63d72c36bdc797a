//! What steps do to one version of a table.
//!
//! A row is a list of slots: first the source's cells, and then one for each task's result. So selecting, dropping and
//! renaming only choose among slots, and cost nothing for a row.

use std::sync::Arc;

use super::condition::Test;
use super::derive::{Cells, Derivation, Derived};
use super::fused::{Step, applies};
use super::repeated;
use super::structure::{Touched, hold_back, with_late_rules};
use crate::{Column, Error, Result, Table, Type};

/// What an edit makes of a value.
pub(super) enum Made {
    /// What it appended to its buffer.
    Text,
    /// The value as it was.
    Same,
    Null,
}

pub(super) type Function = Arc<dyn Fn(&str, &mut String) -> Result<Made> + Send + Sync>;

/// A slot, with its column's name for errors.
#[derive(Clone)]
pub(super) struct Input {
    pub(super) slot: usize,
    pub(super) name: String,
}

pub(super) enum Work {
    Edit(Input, Function),
    /// Fields, each with the text before it, and the text after the last.
    Compute(Vec<(String, Input)>, String),
    /// Makes a cell of those of its inputs.
    Derive(Vec<Input>, Derivation),
    Validate(Input, Arc<Test>),
    Filter {
        tests: Vec<(Input, Test)>,
        any: bool,
    },
    /// Makes these the key.
    Key(Vec<Input>),
}

pub(super) struct Task {
    /// The place of its step among those that are fused, and that step's `type`.
    pub(super) step: (usize, &'static str),
    pub(super) work: Work,
    /// The slots of the key before the task.
    pub(super) key: Vec<usize>,
    /// Those, and the slots that are made of a key alone: what an update without an old row leaves as it was.
    pub(super) steady: Vec<usize>,
    /// The columns before the task.
    pub(super) columns: Vec<Input>,
}

pub(super) struct Plan {
    pub(super) tasks: Vec<Task>,
    /// The slot of each column of the result.
    pub(super) outputs: Vec<usize>,
    /// `None` if that is the source's table, which a plan must not keep alive.
    result: Option<Arc<Table>>,
}

impl Plan {
    #[inline]
    pub(super) fn result<'t>(&'t self, source: &'t Arc<Table>) -> &'t Arc<Table> {
        self.result.as_ref().unwrap_or(source)
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.result.is_none()
    }
}

/// A plan that steps add to, one after the other.
pub(super) struct Planner {
    /// The table as the steps so far leave it.
    pub(super) table: Table,
    pub(super) touched: Touched,
    pub(super) slots: Vec<usize>,
    steady: Vec<usize>,
    width: usize,
    tasks: Vec<Task>,
    step: (usize, &'static str),
    /// The slots that show the source's key.
    of_key: Vec<usize>,
    pub(super) masks_key: bool,
    /// Whether the source's rows are directory entries.
    pub(super) has_entries: bool,
    /// Whether an edit is for each value of an array.
    pub(super) edits_each: bool,
}

impl Planner {
    pub(super) fn new(source: &Table) -> Self {
        let table = Table { structure: Arc::new(with_late_rules(&source.structure)), ..source.clone() };
        let width = source.columns.len();
        let (slots, of_key) = ((0..width).collect(), source.key.clone());
        Self {
            table,
            touched: Touched::default(),
            slots,
            width,
            tasks: Vec::new(),
            step: (0, ""),
            of_key,
            masks_key: false,
            steady: Vec::new(),
            has_entries: repeated::has_entries(source),
            edits_each: false,
        }
    }

    pub(super) fn add(&mut self, place: usize, step: &dyn Step) -> Result<()> {
        step.verify()?;
        if applies(step, &self.table.name) {
            self.step = (place, step.kind());
            let before = self.table.clone();
            step.plan(self)?;
            step.rename(&mut self.table.name);
            let touched = std::mem::take(&mut self.touched);
            if self.table != before || !touched.edited.is_empty() {
                self.table.structure = Arc::new(touched.remaining(&self.table));
            }
        }
        Ok(())
    }

    pub(super) fn finish(mut self, source: &Table, finite: bool) -> Plan {
        // Any task may reject a change. The rows of a finite source have no older versions.
        let were_held = !source.structure.late_indexes.is_empty() || !source.structure.late_constraints.is_empty();
        if were_held || !finite && !self.tasks.is_empty() {
            hold_back(Arc::make_mut(&mut self.table.structure));
        }
        // Columns that swap their names leave an equal table.
        let is_same = self.table == *source && self.slots.iter().copied().eq(0..self.width);
        Plan { tasks: self.tasks, outputs: self.slots, result: (!is_same).then(|| Arc::new(self.table)) }
    }

    /// The indexes of columns, none of which may be named twice.
    pub(super) fn find_each<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Result<Vec<usize>> {
        let mut found = Vec::new();
        for name in names {
            let index = self.table.find_column(name)?;
            if found.contains(&index) {
                return Err(Error::config("a column is named twice").in_column(name).with_remedy("name it once"));
            }
            found.push(index);
        }
        Ok(found)
    }

    pub(super) fn input(&self, index: usize) -> Input {
        Input { slot: self.slots[index], name: self.table.columns[index].name.clone() }
    }

    /// Adds a task, and returns the slot of its result.
    pub(super) fn push(&mut self, work: Work) -> usize {
        let key: Vec<_> = self.table.key.iter().map(|&index| self.slots[index]).collect();
        let new: Vec<_> = key.iter().filter(|slot| !self.steady.contains(slot)).collect();
        self.steady.extend(new);
        let is_steady = |input: &Input| self.steady.contains(&input.slot);
        let is_steady = match &work {
            Work::Edit(input, _) => is_steady(input),
            Work::Compute(fields, _) => fields.iter().all(|(_, input)| is_steady(input)),
            Work::Derive(inputs, _) => inputs.iter().all(is_steady),
            _ => false,
        };
        let columns = (0..self.slots.len()).map(|index| self.input(index)).collect();
        self.tasks.push(Task { step: self.step, work, key, steady: self.steady.clone(), columns });
        let slot = self.width + self.tasks.len() - 1;
        self.steady.extend(is_steady.then_some(slot));
        slot
    }

    /// Adds a task that makes a cell of those of `inputs`, and returns its slot.
    pub(super) fn derive(
        &mut self,
        inputs: Vec<Input>,
        derive: impl Fn(Cells<'_, '_>, &mut String) -> Result<Derived> + Send + Sync + 'static,
    ) -> usize {
        self.push(Work::Derive(inputs, Box::new(derive)))
    }

    /// Makes these columns the key.
    pub(super) fn rekey(&mut self, key: Vec<usize>) {
        self.push(Work::Key(key.iter().map(|&index| self.input(index)).collect()));
        key.iter().for_each(|&index| self.table.columns[index].nullable = false);
        (self.table.key, self.touched.rekeyed) = (key, true);
    }

    /// Has each value of a column replaced, the one that its older rows have included.
    pub(super) fn edit(
        &mut self,
        index: usize,
        edit: impl Fn(&str, &mut String) -> Result<Made> + Send + Sync + 'static,
    ) -> Result<()> {
        let mut edit: Function = Arc::new(edit);
        self.edit_changes(self.table.columns[index].name.clone(), edit.clone());
        if self.edits_each {
            edit = Arc::new(repeated::of_each(edit));
        }
        let column = &mut self.table.columns[index];
        if let Some(backfill) = column.backfill.take() {
            let mut text = String::new();
            column.backfill = match edit(&backfill, &mut text) {
                Ok(Made::Text) => Some(text),
                Ok(Made::Same) => Some(backfill),
                Ok(Made::Null) => None,
                Err(error) => {
                    return Err(Error::fatal(format!(
                        "rows older than the column have its first default, and {}",
                        error.cause()
                    ))
                    .in_column(&column.name)
                    .with_remedy("change the step, or correct those rows and rewrite the table"));
                }
            };
        }
        self.touched.edited.push(column.name.clone());
        let slot = self.push(Work::Edit(self.input(index), edit));
        self.of_key.extend(self.shows_key(index).then_some(slot));
        self.slots[index] = slot;
        Ok(())
    }

    /// Whether a column is, or was made from, a column of the source's key.
    pub(super) fn shows_key(&self, index: usize) -> bool {
        self.of_key.contains(&self.slots[index])
    }

    /// Gives a column another type, and takes from it all that belonged to its former values.
    pub(super) fn retype(&mut self, index: usize, ty: Type) -> &mut Column {
        let column = &mut self.table.columns[index];
        self.touched.gone.push(column.name.clone());
        let Column { name, nullable, backfill, id, .. } = column.clone();
        *column = Column { nullable, backfill, id, ..Column::new(name, ty) };
        column
    }

    /// Puts a task's result into a column, or into a new one at the end.
    pub(super) fn assign(&mut self, index: Option<usize>, name: &str, slot: usize, ty: Type) {
        let Some(index) = index else {
            self.touched.gone.push(name.into());
            self.table.columns.push(Column::new(name, ty));
            return self.slots.push(slot);
        };
        let column = self.retype(index, ty);
        (column.nullable, column.backfill) = (true, None);
        self.slots[index] = slot;
    }

    /// Keeps these columns, in this order.
    pub(super) fn keep(&mut self, kept: &[usize]) -> Result<()> {
        if kept.is_empty() {
            return Err(Error::fatal("no column would be left").with_remedy("keep at least one"));
        }
        let gone: Vec<_> = (0..self.slots.len()).filter(|index| !kept.contains(index)).collect();
        self.forget_changes(gone.clone());
        for index in gone {
            self.refuse_key(index, "keep the column")?;
            self.touched.gone.push(self.table.columns[index].name.clone());
        }
        let table = &mut self.table;
        table.key = table.key.iter().filter_map(|key| kept.iter().position(|index| index == key)).collect();
        table.columns = kept.iter().map(|&index| table.columns[index].clone()).collect();
        self.slots = kept.iter().map(|&index| self.slots[index]).collect();
        Ok(())
    }

    /// Fails for a column of the key, which has to go on telling rows apart.
    pub(super) fn refuse_key(&self, index: usize, remedy: &str) -> Result<()> {
        match self.table.key.contains(&index) {
            false => Ok(()),
            true => Err(Error::fatal("on a key column this could give two rows one key, and so lose one")
                .in_column(&self.table.columns[index].name)
                .with_remedy(format!("{remedy}, or first choose another key or none with a `key` step"))),
        }
    }
}
