//! Random histories of a table, through random steps.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::steps::*;

type Rows = BTreeMap<String, Vec<String>>;

/// A row's key, the key that it gets unless it is deleted, and its new values.
fn writes() -> impl Strategy<Value = Vec<(u8, Option<u8>, [&'static str; 2])>> {
    let values = [(); 2].map(|()| prop::sample::select(vec!["1", " 2", "3", "30", "x", "~"]));
    prop::collection::vec((0..4u8, prop::option::weighted(0.85, prop_oneof![3 => Just(0), 1 => 0..4u8]), values), 1..25)
}

/// The changes that Postgres would send for `id a b`, where `b` is large, and the rows that are left.
fn history(writes: &[(u8, Option<u8>, [&str; 2])], whole_old_rows: bool, large: bool) -> (Vec<String>, Rows) {
    let (mut changes, mut rows) = (Vec::new(), Rows::new());
    for &(id, shift, [a, b]) in writes {
        let old = rows.remove(&id.to_string());
        let new_id = shift.map(|shift| ((id + shift) % 4).to_string()).filter(|id| !rows.contains_key(id));
        let new = new_id.map(|id| vec![id, a.into(), b.into()]);
        let sent = |old: &[String]| if whole_old_rows { old.join("|") } else { format!("{}|?|?", old[0]) };
        changes.extend(match (&old, &new) {
            (None, None) => None,
            (None, Some(new)) => Some(format!("insert|{}", new.join("|"))),
            (Some(old), None) => Some(format!("delete|{}", sent(old))),
            (Some(old), Some(new)) => {
                let before = if whole_old_rows || old[0] != new[0] { sent(old) + "|" } else { String::new() };
                Some(format!("update|{before}{}|{a}|{}", new[0], if large && old[2] == b { "?" } else { b }))
            }
        });
        rows.extend(new.map(|new| (new[0].clone(), new)));
    }
    (changes, rows)
}

fn build(choice: u8) -> Box<dyn Transform> {
    match choice {
        0 => Box::new(step::<Filter>("columns: {a: {allowed: ['1', '3', x]}}")),
        1 => Box::new(step::<Filter>("{any: true, columns: {id: {equals: '1'}, b: {pattern: '.0|x'}}}")),
        2 => Box::new(step::<Filter>("columns: {id: {forbidden: ['2']}}")),
        3 => Box::new(step::<Compute>("columns: {b: '{{ id }}{{ b }}'}")),
        4 => Box::new(step::<Rename>("columns: {a: b, b: a}")),
        5 => Box::new(step::<Mask>("redact: [b]")),
        6 => Box::new(step::<Select>("columns: [id, b, a]")),
        7 => Box::new(step::<Rules>("upper: [a]")),
        // These reject values.
        8 => Box::new(step::<Cast>("columns: {b: integer}")),
        9 => Box::new(step::<Validate>("columns: {a: {required: true, max: 3}}")),
        10 => Box::new(step::<Filter>("columns: {a: {min: 2}}")),
        _ => Box::new(step::<Key>("columns: [a]")),
    }
}

/// Applies changes as strictly as any target does.
fn replay(changes: &[String]) -> Rows {
    let mut rows = Rows::new();
    for change in changes {
        let (op, cells) = change.split_once('|').unwrap();
        let cells: Vec<_> = cells.split('|').map(String::from).collect();
        let old = rows.remove(&cells[0]);
        assert!(op.ends_with('*') || old.is_some() == matches!(op, "update" | "delete"), "{change} in {changes:?}");
        if !op.starts_with("delete") {
            let cell = |(index, cell): (usize, &String)| {
                if cell == "?" { &old.as_ref().unwrap()[index] } else { cell }.clone()
            };
            let new: Vec<_> = cells[cells.len() - 3..].iter().enumerate().map(cell).collect();
            assert!(rows.insert(new[0].clone(), new).is_none());
        }
    }
    rows
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn fused_equals_unfused(writes in writes(), whole: bool, choices in prop::collection::vec(0..12u8, 2..6)) {
        let table = table("id a b", &[0]);
        let together = fused(choices.iter().map(|&choice| build(choice)));
        let apart: Vec<_> = choices.iter().map(|&choice| fused([build(choice)])).collect();
        let shape = apart.iter().try_fold(table.clone(), |table, step| step.reshape(&table).ok().flatten());
        prop_assert_eq!(&together.reshape(&table).ok().flatten(), &shape);
        for change in history(&writes, whole, true).0.iter().filter(|_| shape.is_some()) {
            let outcome = |output: Result<Batch>| output.map(|output| shown(&output)).map_err(|error| error.to_string());
            let in_turn = apart.iter().try_fold(batch(&table, &[change]), |batch, step| now(run(&**step, batch)));
            prop_assert_eq!(outcome(now(run(&*together, batch(&table, &[change])))), outcome(in_turn), "{}", change);
        }
    }

    #[test]
    fn a_filtered_replica_equals_the_filtered_source(
        writes in writes(), whole: bool, large: bool, choices in prop::collection::vec(0..8u8, 0..4), filter in 0..3u8,
    ) {
        let (table, steps) = (table("id a b", &[0]), fused([filter].iter().chain(&choices).map(|&choice| build(choice))));
        let through = |changes: Vec<String>| {
            now(run(&*steps, batch(&table, &Vec::from_iter(changes.iter().map(String::as_str))))).map(|output| shown(&output))
        };
        let (changes, rows) = history(&writes, whole, large);
        let copied = through(rows.values().map(|row| format!("read|{}", row.join("|"))).collect()).unwrap();
        match through(changes) {
            Ok(streamed) => prop_assert_eq!(replay(&streamed), replay(&copied)),
            Err(error) => prop_assert!(large && !whole && error.cause().contains("did not send"), "{error}"),
        }
    }

    #[test]
    fn bounds_are_exact_for_numbers_of_any_spelling(a in any::<i64>(), step in -2i128..3, scale in 0u32..20) {
        let bound = format!("{a}e-{scale}");
        let value = rust_decimal::Decimal::from_i128_with_scale(i128::from(a) + step, scale);
        let filter = Filter::new().column("v", Condition::new().min(bound));
        let kept = now(run(&filter, batch(&table("v", &[]), &[&format!("read|{value}")]))).unwrap();
        prop_assert_eq!(kept.is_empty(), step < 0);
    }

    #[test]
    fn any_text_is_rejected_or_cast_to_a_form_that_casts_to_itself(
        text in "[-+0-9.eE é]{0,6}|(2024|0001|9999)[-/](1|02|12)[-/](1|29|31)([ T][012][0-9]:[0-5]9(:59(.9{1,9})?)?( pm)?(Z|[-+]1[0-9](:30)?)?)?",
    ) {
        for ty in ["smallint", "real", "decimal", "decimal(4,1)", "date", "time", "timestamp", "timestamptz", "uuid"] {
            let cast = step::<Cast>(&format!("columns: {{v: '{ty}'}}"));
            let once = |change: &str| now(run(&cast, batch(&table("v", &[]), &[change]))).map(|output| shown(&output).remove(0));
            if let Ok(change) = once(&format!("read|{text}")) {
                prop_assert_eq!(once(&change).unwrap(), change);
            }
        }
    }
}
