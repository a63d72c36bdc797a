//! What a table's changes add up to for each key, with no I/O.
//!
//! A warehouse applies a whole commit in one pass, so a change of key cannot wait for its turn as it does in a
//! database. A value that was never sent is instead traced back to the row that had it before the first change.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};

use mightyetl_core::apply::Cells;
use mightyetl_core::{Cell, Change, Op};

/// What becomes of the row with one key.
pub(crate) struct Fate<'a> {
    /// The last change of it.
    pub(crate) last: Change<'a>,
    /// The row. A deleted one may have only its key.
    pub(crate) row: Cells<'a>,
    pub(crate) kind: Kind<'a>,
}

pub(crate) enum Kind<'a> {
    /// It is added or overwritten. A cell that is still unchanged is one that a new row left out, and is NULL.
    Put,
    /// It is removed, if it is there.
    Delete,
    /// Its unchanged cells are those of the row that had the key of `from` before all the changes, or else of the row
    /// with its own key. If neither is there, it is left out.
    Patch { from: Cells<'a> },
}

/// Some of a row's cells, to compare it by.
struct Key<'a, 'k>(Cells<'a>, &'k [usize]);

impl Hash for Key<'_, '_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.1.iter().for_each(|&index| self.0.cell(index).value().hash(state));
    }
}

impl PartialEq for Key<'_, '_> {
    fn eq(&self, other: &Self) -> bool {
        self.1.iter().all(|&index| self.0.cell(index) == other.0.cell(index))
    }
}

impl Eq for Key<'_, '_> {}

/// Adds up the changes of rows under one definition, to one fate for each key, in the order of their first changes.
///
/// Without a key, a delete stands for one of the rows that equal it, and has been set off against any equal new row.
pub(crate) fn net<'a>(changes: &[Change<'a>], key: &[usize]) -> Vec<Fate<'a>> {
    let Some(width) = changes.first().map(|change| change.table().columns.len()) else { return Vec::new() };
    if key.is_empty() {
        return without_key(changes, width);
    }
    let mut fates = Vec::<Fate<'a>>::with_capacity(changes.len());
    let mut places = HashMap::<Key<'a, '_>, usize>::with_capacity(changes.len());
    let is_whole = |row: &Cells<'_>| (0..width).all(|index| row.cell(index) != Cell::Unchanged);
    for &last in changes {
        let (old, new) = rows(last);
        let moves = old
            .as_ref()
            .zip(new.as_ref())
            .is_some_and(|(old, new)| key.iter().any(|&index| old.cell(index) != new.cell(index)));
        let written = new.map(|row| {
            if last.op() != Op::Update || is_whole(&row) {
                return Fate { last, row, kind: Kind::Put };
            }
            let from = old.clone().unwrap_or_else(|| row.clone());
            let place = |row: &Cells<'a>| places.get(&Key(row.clone(), key)).map(|&place| &fates[place]);
            let is_there = |fate: &&Fate<'_>| !matches!(fate.kind, Kind::Delete);
            // Where a replay overlaps the copy, the row may have been copied under its new key already.
            match place(&from).map(|fate| Some(fate).filter(is_there).or_else(|| place(&row).filter(is_there))) {
                None => match place(&row).filter(is_there).filter(|_| moves) {
                    Some(earlier) => patched(earlier, last, &row, width),
                    None => Fate { last, row, kind: Kind::Patch { from } },
                },
                Some(Some(earlier)) => patched(earlier, last, &row, width),
                Some(None) if place(&row).is_some() => Fate { last, row, kind: Kind::Delete },
                Some(None) => Fate { last, kind: Kind::Patch { from: row.clone() }, row },
            }
        });
        let removed = old.filter(|_| moves || written.is_none()).map(|row| Fate { last, row, kind: Kind::Delete });
        for fate in removed.into_iter().chain(written) {
            match places.entry(Key(fate.row.clone(), key)) {
                Entry::Occupied(place) => fates[*place.get()] = fate,
                Entry::Vacant(place) => {
                    place.insert(fates.len());
                    fates.push(fate);
                }
            }
        }
    }
    fates
}

/// An earlier fate after an update to `later`.
fn patched<'a>(earlier: &Fate<'a>, last: Change<'a>, later: &Cells<'a>, width: usize) -> Fate<'a> {
    let fill = |index| Some(later.cell(index)).filter(|&it| it != Cell::Unchanged).unwrap_or(earlier.row.cell(index));
    let cells: Box<[_]> = (0..width).map(fill).collect();
    let kind = match &earlier.kind {
        Kind::Patch { from } if cells.contains(&Cell::Unchanged) => Kind::Patch { from: from.clone() },
        _ => Kind::Put,
    };
    Fate { last, row: Cells::Filled(cells), kind }
}

/// The old row and the new one, which takes what it leaves out from the old.
fn rows(change: Change<'_>) -> (Option<Cells<'_>>, Option<Cells<'_>>) {
    let old = change.before().map(Cells::Row);
    let new = change.after().map(|new| old.as_ref().map_or(Cells::Row(new), |old| old.updated(new)));
    (old, new)
}

fn without_key<'a>(changes: &[Change<'a>], width: usize) -> Vec<Fate<'a>> {
    let all: Vec<_> = (0..width).collect();
    let removes = changes.iter().any(|change| change.before().is_some());
    let (mut fates, mut added) = (Vec::new(), HashMap::<Key<'a, '_>, Vec<usize>>::new());
    for &last in changes {
        let (old, new) = rows(last);
        if let Some(row) = old {
            match added.get_mut(&Key(row.clone(), &all)).and_then(Vec::pop) {
                Some(place) => fates[place] = None,
                None => fates.push(Some(Fate { last, row, kind: Kind::Delete })),
            }
        }
        if let Some(row) = new {
            if removes {
                added.entry(Key(row.clone(), &all)).or_default().push(fates.len());
            }
            fates.push(Some(Fate { last, row, kind: Kind::Put }));
        }
    }
    fates.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use mightyetl_core::{Batch, Column, Table, TableName, Type};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn table() -> Arc<Table> {
        Arc::new(Table::new(TableName::new("", "t"), ["id", "a", "b"].map(|name| Column::new(name, Type::Text))))
    }

    proptest! {
        #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn fates_applied_at_once_equal_changes_applied_in_turn(
            steps in prop::collection::vec((0..5u8, 0..5u8, 0..6u8), 0..14),
        ) {
            let start = BTreeMap::from(["0", "1", "2"].map(|id| (id.to_owned(), [format!("a{id}"), format!("b{id}")])));
            let (table, mut rows, mut batch) = (table(), start.clone(), Batch::new("log"));
            for (offset, (id, other, how)) in (0u64..).zip(steps) {
                let (id, other, value) = (id.to_string(), other.to_string(), offset.to_string());
                let old_key = [Cell::Value(&id), Cell::Unchanged, Cell::Unchanged];
                let Some(mut row) = rows.remove(&id) else {
                    batch.push(Op::Insert, &table, offset, [id.as_str(), &value, &value]).unwrap();
                    rows.insert(id, [value.clone(), value]);
                    continue;
                };
                if how > 3 {
                    batch.push(Op::Delete, &table, offset, old_key).unwrap();
                    continue;
                }
                let new_id = if rows.contains_key(&other) { &id } else { &other };
                let mut new = [Cell::Value(new_id), Cell::Unchanged, Cell::Unchanged];
                for index in (0..2).filter(|index| how >> index & 1 == 1) {
                    (row[index], new[index + 1]) = (value.clone(), Cell::Value(&value));
                }
                let old = old_key.into_iter().filter(|_| *new_id != id);
                batch.push(Op::Update, &table, offset, old.chain(new)).unwrap();
                rows.insert(new_id.clone(), row);
            }
            let mut applied = start.clone();
            for Fate { row, kind, .. } in net(&batch.iter().collect::<Vec<_>>(), &[0]) {
                let id = row.cell(0).value().unwrap().to_owned();
                let value = |index: usize| match (row.cell(index), &kind) {
                    (Cell::Unchanged, Kind::Patch { from }) => start[from.cell(0).value().unwrap()][index - 1].clone(),
                    (cell, _) => cell.value().unwrap().to_owned(),
                };
                _ = if matches!(kind, Kind::Delete) { applied.remove(&id) } else { applied.insert(id, [1, 2].map(value)) };
            }
            prop_assert_eq!(applied, rows);
        }
    }

    #[test]
    fn without_a_key_a_delete_cancels_one_equal_new_row() {
        let (table, mut batch) = (table(), Batch::new("log"));
        for (op, id) in [(Op::Insert, "1"), (Op::Insert, "1"), (Op::Delete, "1"), (Op::Delete, "2")] {
            batch.push(op, &table, 1, [Some(id), None, None]).unwrap();
        }
        let fates = net(&batch.iter().collect::<Vec<_>>(), &[]);
        let fates: Vec<_> = fates.iter().map(|it| (it.row.cell(0).value(), matches!(it.kind, Kind::Put))).collect();
        assert_eq!(fates, [(Some("1"), true), (Some("2"), false)]);
    }
}
