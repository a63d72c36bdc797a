//! Applies what changes add up to: the files that hold their keys are rewritten without those rows, and the new rows
//! go to a new file. Rows that change often so gather in small files, which are cheap to rewrite.

use std::collections::{HashMap, HashSet};

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::SchemaRef;
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave;
use mightyetl_core::apply::Cells;
use mightyetl_core::{Cell, Change, Error, Result};

use super::files::{self, CHUNK_BYTES, arrow};
use super::layout::Plan;
use super::search::{Found, Identity, Wanted};
use super::store::Store;
use crate::warehouse::arrow::Columns;
use crate::warehouse::{Kind, net};

/// Returns how many updates did not find the row that they should have. `room` is for [`Store::search`].
pub(super) fn merge(store: &mut Store, plan: &mut Plan, changes: &[Change<'_>], room: usize) -> Result<u64> {
    let table = plan.table.clone();
    let is_keyed = !table.key.is_empty();
    let compared = if is_keyed { table.key.clone() } else { (0..table.columns.len()).collect() };
    let mut keys = plan.columns_of(&compared);
    let mut wanted = Wanted::new(keys.schema().clone(), 0, is_keyed);
    let fates = net(changes, &table.key);

    // Without a key, a new row replaces none.
    let replacing = fates.iter().filter(|fate| is_keyed || matches!(fate.kind, Kind::Delete));
    let own = want(&mut wanted, &mut keys, &compared, replacing.map(|fate| &fate.row))?;
    let patches = fates.iter().enumerate().filter_map(|(index, fate)| match &fate.kind {
        Kind::Patch { from } => Some((index, from)),
        _ => None,
    });
    let origins = want(&mut wanted, &mut keys, &compared, patches.clone().map(|(_, from)| from))?;
    let found = store.search(&mut wanted, room)?;

    let mut missing =
        if is_keyed || changes.iter().any(|it| it.transaction().overlaps_copy) { 0 } else { wanted.left() as u64 };
    let present: HashSet<_> = found.iter().flat_map(|found| &found.rows).map(|&(_, identity)| identity).collect();
    let mut heirs = HashMap::<Identity, Vec<&Cells<'_>>>::new();
    for ((index, _), origin) in patches.zip(origins) {
        let fate = &fates[index];
        match [origin, own[index]].into_iter().find(|identity| present.contains(identity)) {
            Some(donor) => heirs.entry(donor).or_default().push(&fate.row),
            None if !fate.last.transaction().overlaps_copy => missing += 1,
            None if origin == own[index] => {}
            None => return Err(Error::needs_copy(&table.name, "a row changed its key while its table was copied")),
        }
    }

    let schema = plan.rows.schema().clone();
    for found in found {
        rewrite(store, &schema, found, |store, old, removed| {
            let heirs = removed.iter().flat_map(|&(row, identity)| {
                heirs.remove(&identity).into_iter().flatten().map(move |cells| (row, cells))
            });
            let heirs: Vec<_> = heirs.collect();
            if heirs.is_empty() {
                return Ok(());
            }
            heirs.iter().try_for_each(|(_, cells)| plan.push(cells))?;
            let new = plan.rows.finish();
            let columns = plan.sources.iter().enumerate().map(|(column, source)| {
                let pick = |(index, &(row, cells)): (usize, &(usize, &Cells<'_>))| match source {
                    Some(source) if cells.cell(*source) == Cell::Unchanged => (1, row),
                    _ => (0, index),
                };
                let picks: Vec<_> = heirs.iter().enumerate().map(pick).collect();
                interleave(&[new.column(column), old.column(column)], &picks).map_err(arrow)
            });
            store.write(&files::batch(&schema, columns)?)
        })?;
    }
    for fate in fates.iter().filter(|fate| matches!(fate.kind, Kind::Put)) {
        plan.push(&fate.row)?;
        if plan.rows.size() >= CHUNK_BYTES {
            store.write(&plan.rows.finish())?;
        }
    }
    Ok(missing)
}

fn want<'a>(
    wanted: &mut Wanted,
    keys: &mut Columns,
    compared: &[usize],
    rows: impl Iterator<Item = &'a Cells<'a>>,
) -> Result<Vec<Identity>> {
    for row in rows {
        keys.push(compared.iter().map(|&index| row.cell(index)))?;
    }
    wanted.add(&keys.finish())
}

/// Replaces a file with one that lacks the rows that were found. `removing` sees them first, with their numbers.
pub(super) fn rewrite(
    store: &mut Store,
    schema: &SchemaRef,
    found: Found,
    mut removing: impl FnMut(&mut Store, &RecordBatch, &[(usize, Identity)]) -> Result<()>,
) -> Result<()> {
    let (mut rest, mut first) = (found.rows.into_iter().peekable(), 0);
    let mut sink = store.sink();
    files::read(&store.log.folder.clone(), &found.file, schema, |rows| {
        let end = first + rows.num_rows();
        let here = std::iter::from_fn(|| rest.next_if(|&(row, _)| row < end));
        let here: Vec<_> = here.map(|(row, identity)| (row - first, identity)).collect();
        first = end;
        if here.is_empty() {
            return sink.write(&rows);
        }
        removing(store, &rows, &here)?;
        let mut stays = vec![true; rows.num_rows()];
        here.iter().for_each(|&(row, _)| stays[row] = false);
        sink.write(&filter_record_batch(&rows, &BooleanArray::from(stays)).map_err(arrow)?)
    })?;
    store.intent.adds.extend(sink.finish()?);
    store.remove(found.file)
}
