//! Decides what a run of changes calls for. It adds tasks to the head, and changes none of the user's tables.

use std::sync::Arc;

use mightyetl_core::apply::stale;
use mightyetl_core::{Batch, Column, Context, Error, ExistingRows, Op, Result, Table, TableName};

use super::layout::{Field, Layout, STEP};
use super::ledger::{LEDGER, Ledger, Record, Task, Work, number};
use super::sql::Sql;
use super::{Options, Warehouse};
use crate::warehouse::{Alteration, Mode, Run, Shape, net};

/// Rows that have to be in a change table before the head is saved.
pub(super) struct Load {
    pub(super) changes: Arc<Table>,
    pub(super) step: u64,
    pub(super) rows: Batch,
}

pub(super) struct Planner<'a> {
    pub(super) warehouse: &'a dyn Warehouse,
    pub(super) options: &'a Options,
    pub(super) pipeline: &'a Context,
    pub(super) ledger: &'a mut Ledger,
    pub(super) loads: Vec<Load>,
}

impl Options {
    /// The warehouse's table for one of the source's.
    pub(super) fn name(&self, source: &TableName, warehouse: &dyn Warehouse) -> Result<String> {
        let parts: Vec<_> =
            self.table.trim().split("{table}").map(|it| it.replace("{schema}", &source.schema)).collect();
        let name = warehouse.fold(&parts.join(&source.name));
        match name.eq_ignore_ascii_case(LEDGER) {
            true => Err(Error::fatal("the table's name is reserved").with_remedy("set `table` to another")),
            false => Ok(name),
        }
    }

    pub(super) fn key(&self, table: &Table) -> Result<Vec<usize>> {
        match self.mode {
            Mode::Append => Ok(Vec::new()),
            Mode::Mirror if self.keys.is_empty() => Ok(table.key.clone()),
            Mode::Mirror => self.keys.iter().map(|name| table.find_column(name)).collect(),
        }
    }

    /// Whether a table with other rows is emptied before it is filled.
    pub(super) fn empties_first(&self, has_key: bool) -> Result<bool> {
        if has_key && self.existing_rows == ExistingRows::Append {
            return Err(Error::fatal("the table already has rows, and a new row would overwrite the one with its key")
                .with_remedy("set `existing_rows` to upsert or replace"));
        }
        self.existing_rows.empties_first(has_key)
    }
}

/// The definition with the warehouse's names.
pub(super) fn folded(table: &Table, warehouse: &dyn Warehouse) -> Result<Table> {
    let mut folded = table.clone();
    folded.columns.iter_mut().for_each(|column| column.name = warehouse.fold(&column.name));
    match folded.columns.iter().any(|column| column.name.eq_ignore_ascii_case(STEP)) {
        true => Err(Error::fatal("the name is reserved").in_column(STEP).with_remedy("add a `rename` or `drop` step")),
        false => Ok(folded),
    }
}

pub(super) async fn has_rows(name: &str, warehouse: &dyn Warehouse) -> Result<bool> {
    Ok(!warehouse.execute(&format!("SELECT 1 FROM {} LIMIT 1", warehouse.table(name))).await?.is_empty())
}

pub(super) fn shared_table(name: &str, other: &TableName) -> Error {
    Error::fatal(format!("it would share the warehouse's table {name} with {other}"))
        .with_remedy("set `table` to a pattern, such as \"{table}\" or \"{schema}_{table}\"")
}

impl Planner<'_> {
    pub(super) async fn plan(&mut self, run: &Run<'_>) -> Result<()> {
        let (table, warehouse) = (run.table, self.warehouse);
        let name = self.options.name(&table.name, warehouse)?;
        let known = self.ledger.head.tables.get(&name).cloned();
        let rival = known.as_ref().map(|it| &self.ledger.layouts[&it.layout].source).filter(|it| **it != table.name);
        match rival {
            Some(_) if run.is_dropped => return Ok(()),
            Some(rival) => return Err(shared_table(&name, rival)),
            None if run.is_dropped => {
                tracing::warn!(table = %table.name, "the table is gone from the source, and stays in the warehouse");
                self.ledger.head.tables.remove(&name);
                return Ok(());
            }
            None => {}
        }

        let mut record = match known {
            Some(record) => self.follow(&name, record, run).await?,
            None => self.adopt(&name, table).await?,
        };
        if !record.is_stale {
            self.admit(&name, &mut record, run).await?;
        } else if run.is_ready || run.truncate.is_some() || !run.rows.is_empty() {
            return Err(self.cannot_follow(&name, &record, table));
        }
        if !run.rows.is_empty() {
            let (step, layout) = (self.next_step(), &self.ledger.layouts[&record.layout]);
            let changes = layout.change_table(&record.layout, warehouse);
            let (rows, patches) = layout.rows(&changes, step, &net(&run.rows, &layout.key))?;
            self.loads.push(Load { changes, step, rows });
            self.add(&record, step, Work::Merge(patches));
        }
        self.ledger.head.tables.insert(name, record);
        Ok(())
    }

    /// Plans for a table that the pipeline has no record of, whether or not it exists.
    async fn adopt(&mut self, name: &str, table: &Table) -> Result<Record> {
        let (warehouse, existing) = (self.warehouse, self.warehouse.columns(name).await?);
        let mut shape = Shape::of(&folded(table, warehouse)?, |column| warehouse.column_type(column))?;
        for kept in shape.columns.iter_mut().filter(|kept| !existing.contains(&kept.name)) {
            let spelling = existing.iter().find(|name| name.to_lowercase() == kept.name.to_lowercase());
            kept.name = spelling.unwrap_or(&kept.name).clone();
        }
        // Rows of a table that was dropped in this very commit are still on their way.
        let is_pending = self.ledger.head.tasks.contains_key(name);
        let is_made = existing.is_empty() && !is_pending;
        let is_own = !is_pending && (is_made || !has_rows(name, warehouse).await?);
        let step = warehouse.fold(STEP);
        if existing.contains(&step) {
            // Whoever wrote them may have had a faster clock.
            let query = format!("SELECT max({}) FROM {}", warehouse.quote(&step), warehouse.table(name));
            self.ledger.head.step = self.ledger.head.step.max(number(&warehouse.execute(&query).await?));
        }
        let layout = self.lay_out(name, table, shape, None).await?;
        let record = Record { layout, is_made, is_own, is_stale: false };
        self.add(&record, 0, if is_made { Work::Create } else { Work::Extend });
        Ok(record)
    }

    /// Plans for the run's definition, or marks the table stale.
    async fn follow(&mut self, name: &str, mut record: Record, run: &Run<'_>) -> Result<Record> {
        let (table, warehouse) = (run.table, self.warehouse);
        let spell = |column: &Column| warehouse.column_type(column);
        let definition = folded(table, warehouse)?;
        let (shape, alterations) = self.ledger.layouts[&record.layout].shape.evolve(&definition, spell)?;
        record.is_stale |= alterations.iter().any(|alteration| match alteration {
            Alteration::Retype { column, from } => {
                from.is_empty() || warehouse.widen("", "", from, &spell(&table.columns[*column])).is_none()
            }
            _ => false,
        });
        let starts_over = run.truncate.is_some() || (record.is_stale && self.options.mode == Mode::Append);
        if starts_over && !self.ledger.head.tasks.contains_key(name) && warehouse.columns(name).await?.is_empty() {
            return self.adopt(name, table).await;
        }
        let keeps_rows = run.truncate.is_none_or(|truncate| truncate.starts_copy() && !record.is_own);
        if record.is_stale && record.is_made && !keeps_rows {
            record.layout = self.lay_out(name, table, Shape::of(&definition, spell)?, None).await?;
            [Work::Drop, Work::Create].into_iter().for_each(|work| self.add(&record, 0, work));
            return Ok(Record { is_stale: false, ..record });
        } else if record.is_stale {
            return Ok(record);
        }

        record.layout = self.lay_out(name, table, shape, Some(&record.layout)).await?;
        let mut fills = Vec::new();
        let adds = alterations.iter().any(|alteration| matches!(alteration, Alteration::Add(_)));
        for alteration in alterations {
            match alteration {
                Alteration::Rename { from, to } => self.add(&record, 0, Work::Rename { from, to }),
                Alteration::Retype { column, from } => self.add(&record, 0, Work::Widen { column, from }),
                Alteration::Fill(column) if self.options.mode == Mode::Mirror => fills.push(column),
                Alteration::Fill(_) | Alteration::Add(_) => {}
            }
        }
        if adds {
            self.add(&record, 0, Work::Extend);
        }
        for index in fills {
            let (column, step) = (&table.columns[index], self.next_step());
            let value = column.backfill.as_deref();
            value.map_or(Ok(()), |text| warehouse.check_value(column, text)).map_err(|error| {
                Error::fatal(format!("the new column's default cannot be carried: {}", error.cause()))
                    .in_column(&column.name)
                    .with_remedy("add a `cast` step that makes the column text")
            })?;
            let changes = self.ledger.layouts[&record.layout].change_table(&record.layout, warehouse);
            self.loads.push(Load { rows: Layout::backfill(&changes, step, index, value)?, changes, step });
            self.add(&record, step, Work::Fill(index));
        }
        Ok(record)
    }

    /// Plans the run's truncate, and deals with rows that are not the pipeline's.
    async fn admit(&mut self, name: &str, record: &mut Record, run: &Run<'_>) -> Result<()> {
        let (policy, is_finite) = (self.options.existing_rows, self.pipeline.catalog().finite);
        let has_key = !self.ledger.layouts[&record.layout].key.is_empty();
        // A job that adds to a table is run again to add more, so its own earlier rows count too.
        let adds = is_finite && matches!(policy, ExistingRows::Append | ExistingRows::Upsert);
        let is_filled =
            || is_finite || self.pipeline.is_copied(&run.table.name) || run.rows.iter().any(|it| it.op() == Op::Read);
        let empties = match run.truncate {
            Some(truncate) if truncate.starts_copy() && (adds || !record.is_own) => {
                let exists = !self.warehouse.columns(name).await?.is_empty();
                !exists || !has_rows(name, self.warehouse).await? || policy.empties_again(has_key)?
            }
            Some(_) => true,
            None if record.is_own || !is_filled() => false,
            None => self.options.empties_first(has_key)?,
        };
        if empties {
            let step = self.next_step();
            self.add(record, step, Work::Empty);
            record.is_own = true;
        }
        Ok(())
    }

    /// The layout for a definition: the `present` one if that fits, or else a new one with its change table.
    async fn lay_out(&mut self, name: &str, table: &Table, shape: Shape, present: Option<&str>) -> Result<String> {
        let field = |column: &Column| {
            let folded = self.warehouse.fold(&column.name).to_lowercase();
            let kept = shape.columns.iter().find(|kept| kept.name.to_lowercase() == folded);
            Field { name: kept.expect("a shape has each of its table's columns").name.clone(), ty: column.ty.clone() }
        };
        let (columns, key) = (table.columns.iter().map(field).collect(), self.options.key(table)?);
        let layout = Layout { source: table.name.clone(), name: name.into(), columns, key, shape };
        if let Some(present) = present.filter(|&present| self.ledger.layouts[present] == layout) {
            return Ok(present.into());
        }
        let changes = self.ledger.add(layout).await?;
        let create = Sql::new(self.warehouse, &changes, &self.ledger.layouts[&changes]).create_changes();
        self.warehouse.execute(&create).await.map(|_| changes)
    }

    fn cannot_follow(&self, name: &str, record: &Record, table: &Table) -> Error {
        let remedy = match self.options.mode {
            Mode::Mirror if record.is_made && record.is_own => return stale(table),
            Mode::Mirror => format!("run `mightyetl copy FILE {}`, and drop {name} in the warehouse", table.name),
            Mode::Append => format!("rename {name} in the warehouse, and the history goes on in a new table"),
        };
        Error::fatal("a column has a new type, or its name has passed to another, which the table cannot follow")
            .with_remedy(remedy)
    }

    fn add(&mut self, record: &Record, step: u64, work: Work) {
        let table = self.ledger.layouts[&record.layout].name.clone();
        self.ledger.head.tasks.entry(table).or_default().push_back(Task { layout: record.layout.clone(), step, work });
    }

    fn next_step(&mut self) -> u64 {
        self.ledger.head.step += 1;
        self.ledger.head.step
    }
}
