//! The check for targets.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Script;
use super::fault::Fault;
use crate::{Batch, Cell, Column, Context, Holds, Op, Pipeline, Table, TableName, Target, Type};

/// What a target promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    /// It commits data and checkpoint together, and shuts out an older writer.
    ExactlyOnce,
    /// It may repeat changes after a fault.
    AtLeastOnce,
}

/// What a reader of a target sees of the table that the check writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Every change, in order for each `id`: the row's `id` and its new `value`, which is `None` for a delete.
    Changes(Vec<(i64, Option<String>)>),
    /// The current rows, as `value` by `id`.
    Rows(BTreeMap<i64, String>),
}

/// The changes of each batch, and whether its transaction goes on in the next.
type Step = (&'static [(Op, i64, Option<&'static str>)], bool);

const SCRIPT: [Step; 4] = [
    (&[(Op::Insert, 1, Some("a")), (Op::Insert, 2, Some("b")), (Op::Update, 1, Some("c"))], false),
    (&[(Op::Insert, 3, Some("d")), (Op::Delete, 2, None)], true),
    (&[(Op::Update, 3, Some("é\t\"\\")), (Op::Insert, 4, Some(""))], false),
    (&[(Op::Insert, 2, Some("f")), (Op::Delete, 4, None), (Op::Update, 1, Some("g"))], false),
];
const LANE: &str = "script";

/// Checks that a target keeps its guarantee through crashes and lost replies.
///
/// Each run has a new name. `make` builds the target for the pipeline of that name, as a restarted process would. The
/// pipeline writes the table `kit.NAME`, with a 64-bit key `id` and a text `value`. `read` says what a reader of the
/// target now sees of that table, which may not exist yet.
///
/// # Panics
/// If the target breaks its guarantee.
pub async fn check_target<T: Target>(
    guarantee: Guarantee,
    make: impl Fn(&str) -> T,
    read: impl AsyncFn(&str) -> Contents,
) {
    let state = tempfile::tempdir().expect("a temporary folder");
    Fault::at_every_step(async |fault| {
        let name = fault.name.as_str();
        let pipeline = || Pipeline::new(name, script(name)).state(state.path()).to(fault.before(make(name)));
        while !fault.survived_by(pipeline()).await {
            if guarantee == Guarantee::ExactlyOnce {
                let mut target = make(name);
                let held = open(&mut target, name).await;
                let whole = target.splits_transactions() || boundaries().any(|boundary| boundary == held);
                assert!(whole, "the target holds half a transaction {fault}");
                compare(read(name).await, held, guarantee, &format!("beside its checkpoint {fault}"));
                target.close().await;
            }
        }
        compare(read(name).await, changes().count(), guarantee, &format!("at the end {fault}"));
    })
    .await;

    if guarantee == Guarantee::ExactlyOnce {
        let name = &Fault::none().name;
        let (mut older, mut newer) = (make(name), make(name));
        open(&mut older, name).await;
        open(&mut newer, name).await;
        let late = async {
            older.write(&script(name).0[0]).await?;
            older.commit(&Default::default()).await?.await
        };
        assert!(late.await.is_err(), "an older writer could commit after a newer one had opened");
        older.close().await;
        newer.close().await;
        compare(read(name).await, 0, guarantee, "after an older writer was shut out");
    }
}

/// Opens a target, and returns how many of the script's changes its checkpoint accounts for.
async fn open(target: &mut impl Target, name: &str) -> usize {
    match target.open(&Context::new(name)).await.expect("the target opens") {
        Holds::Checkpoint(held) => held.get(LANE).map_or(0, |position| position.offset.0 as usize),
        other => panic!("an exactly-once target keeps its own checkpoint, but this one answers {other:?}"),
    }
}

fn changes() -> impl Iterator<Item = (i64, Option<String>)> {
    SCRIPT.iter().flat_map(|(changes, _)| *changes).map(|&(_, id, value)| (id, value.map(Into::into)))
}

fn boundaries() -> impl Iterator<Item = usize> {
    let ends = (0..=SCRIPT.len()).filter(|&end| end == 0 || !SCRIPT[end - 1].1);
    ends.map(|end| SCRIPT[..end].iter().map(|(changes, _)| changes.len()).sum())
}

fn script(name: &str) -> Script {
    let columns = [Column::new("id", Type::Int64).required(), Column::new("value", Type::Text)];
    let table = Arc::new(Table::new(TableName::new("kit", name), columns).with_key([0]));
    let mut offsets = 1..;
    let batches = SCRIPT.map(|(changes, mid_transaction)| {
        let mut batch = Batch::new(LANE);
        for (&(op, id, value), offset) in changes.iter().zip(&mut offsets) {
            let id = id.to_string();
            let cells = [Cell::Value(&id), value.map_or(Cell::Unchanged, Cell::Value)];
            batch.push(op, &table, offset, cells).expect("the script is well formed");
        }
        batch.set_mid_transaction(mid_transaction);
        batch
    });
    Script(batches.into())
}

/// Asserts that a reader sees the script's first `count` changes.
fn compare(seen: Contents, count: usize, guarantee: Guarantee, when: &str) {
    let mut expected: Vec<_> = changes().take(count).collect();
    let rows = |changes: &[(i64, Option<String>)]| -> BTreeMap<i64, String> {
        let last: BTreeMap<_, _> = changes.iter().cloned().collect();
        last.into_iter().filter_map(|(id, value)| Some((id, value?))).collect()
    };
    match seen {
        Contents::Rows(seen) => assert_eq!(seen, rows(&expected), "the target's rows are wrong {when}"),
        Contents::Changes(mut seen) => {
            assert_eq!(rows(&seen), rows(&expected), "the target's changes end in the wrong rows {when}");
            if guarantee == Guarantee::AtLeastOnce {
                let mut distinct = std::collections::BTreeSet::new();
                seen.retain(|change| distinct.insert(change.clone()));
            }
            seen.sort_by_key(|&(id, _)| id);
            expected.sort_by_key(|&(id, _)| id);
            assert_eq!(seen, expected, "the target's changes are wrong {when}");
        }
    }
}
