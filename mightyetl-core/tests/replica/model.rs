//! Random changes, copies, lost connections and restarts, against a plain model.

use std::collections::BTreeMap;
use std::path::Path;

use futures_util::FutureExt;
use mightyetl_core::replica::{Event, Map, Subscription, Total, Totals};
use mightyetl_core::{Op, Replica};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rust_decimal::Decimal;

use crate::support::{Driver, NULL, SAME, contents, table};

/// Texts that look like the stored form.
const BODIES: [&str; 6] = ["", "-", "1:", "#1", "é\n", NULL];

/// An id, an amount in cents and the index of a body.
type Row = (u8, i8, usize);
type Value = (u8, Decimal, Option<String>);

#[derive(Clone, Debug)]
enum Step {
    /// Inserts or updates a row, which leaves its body out.
    Put(Row),
    Move(u8, u8),
    Delete(u8),
    Log(usize),
    Unlog(usize),
    End,
    Truncate,
    Copy,
    Save,
    Reconnect,
    Restart,
    Listen,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..12_u8, any::<i8>(), 0..BODIES.len()).prop_map(Step::Put),
        2 => (0..12_u8, 0..12_u8).prop_map(|(from, to)| Step::Move(from, to)),
        2 => (0..12_u8).prop_map(Step::Delete),
        4 => (0..BODIES.len()).prop_map(Step::Log),
        2 => (0..BODIES.len()).prop_map(Step::Unlog),
        6 => Just(Step::End),
        3 => Just(Step::Listen),
        3 => Just(Step::Save),
        1 => Just(Step::Truncate),
        1 => Just(Step::Copy),
        1 => Just(Step::Reconnect),
        1 => Just(Step::Restart),
    ]
}

#[derive(Clone, Default)]
struct Model {
    rows: BTreeMap<u8, Row>,
    log: [u64; BODIES.len()],
    count: u64,
}

fn body(index: usize) -> Option<String> {
    Some(BODIES[index].to_owned()).filter(|body| body != NULL)
}

/// Leaves some rows out, and gives several the same key.
fn mapping(value: Value) -> Option<(u8, Value)> {
    (value.1 < Decimal::ONE).then_some((value.0 % 5, value))
}

struct Process {
    driver: Driver,
    map: Map<u8, Value>,
    totals: Totals<Option<String>>,
    lines: Totals<Option<String>>,
    subscription: Subscription<u8, Value>,
    heard: BTreeMap<u8, Value>,
}

impl Process {
    async fn start(path: &Path) -> Self {
        let mut replica = Replica::saved(path);
        let (map, log) = (replica.map_with("s.rows", mapping), replica.map("s.log", |_: &(Option<String>,)| ()));
        let totals = replica.totals(&map, |value| (value.2.clone(), value.1));
        let lines = replica.totals(&log, |line| (line.0.clone(), 0));
        let (subscription, driver) = (map.subscribe(8), Driver::open(replica).await.unwrap());
        Self { driver, map, totals, lines, subscription, heard: BTreeMap::new() }
    }

    fn assert_shows(&self, model: &Model) {
        let values = model.rows.values().map(|&(id, cents, text)| (id, Decimal::new(cents.into(), 2), body(text)));
        let (mut keys, mut totals) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Total>::new());
        for (key, value) in values.filter_map(mapping) {
            let total = totals.entry(value.2.clone()).or_default();
            (total.count, total.sum) = (total.count + 1, total.sum + value.1);
            keys.entry(key).or_default().push(value);
        }
        let snapshot = self.map.snapshot();
        let seen = snapshot.iter().map(|(key, _)| (*key, snapshot.get_all(key).cloned().collect()));
        assert_eq!(BTreeMap::from_iter(seen), keys);
        assert!(keys.iter().all(|(key, values)| snapshot.get(key) == values.first()));
        assert_eq!(BTreeMap::from_iter(snapshot.totals(&self.totals).iter().map(|(g, t)| (g.clone(), t))), totals);
        assert_eq!(std::array::from_fn(|line| snapshot.totals(&self.lines).get(&body(line)).count), model.log);
    }

    fn listen(&mut self) {
        while let Some(event) = tokio::task::unconstrained(self.subscription.next()).now_or_never() {
            match event.unwrap() {
                Event::Loaded(all) | Event::Lagged(all) => {
                    self.heard = all.iter().map(|(key, value)| (*key, value.clone())).collect();
                }
                Event::Changed { key, old, new } => {
                    assert_eq!(self.heard.remove(&key).as_ref(), old.as_deref());
                    self.heard.extend(new.map(|new| (key, Value::clone(&new))));
                }
            }
        }
        assert_eq!(Vec::from_iter(self.heard.clone()), contents(&self.map));
    }
}

async fn run(steps: Vec<Step>) {
    let (rows, log) = (table("rows", &[(1, "id"), (2, "amount"), (3, "body")]), table("log", &[(1, "line")]));
    let amount = |cents: i8| Decimal::new(cents.into(), 2).to_string();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("replica");
    let mut process = Process::start(&path).await;
    process.driver.copy(&rows, &[]).await;
    process.driver.copy(&log, &[]).await;
    process.driver.commit().await.unwrap();
    let mut now = Model { count: process.driver.count(), ..Model::default() };
    let (mut whole, mut saved) = (now.clone(), now.clone());

    for step in steps {
        let driver = &mut process.driver;
        match step {
            Step::Put((id, cents, text)) => {
                let old = now.rows.get(&id).map(|old| old.2);
                now.rows.insert(id, (id, cents, old.unwrap_or(text)));
                let (op, text) = if old.is_some() { (Op::Update, SAME) } else { (Op::Insert, BODIES[text]) };
                driver.write(op, &rows, &[&id.to_string(), &amount(cents), text]).await.unwrap();
            }
            Step::Move(from, to) if now.rows.contains_key(&from) && !now.rows.contains_key(&to) => {
                let (_, cents, text) = now.rows.remove(&from).unwrap();
                now.rows.insert(to, (to, cents, text));
                let cells = [&from.to_string(), SAME, SAME, &to.to_string(), &amount(cents), SAME];
                driver.write(Op::Update, &rows, &cells).await.unwrap();
            }
            Step::Delete(id) if now.rows.remove(&id).is_some() => {
                driver.write(Op::Delete, &rows, &[&id.to_string(), SAME, SAME]).await.unwrap();
            }
            Step::Log(line) => {
                now.log[line] += 1;
                driver.write(Op::Insert, &log, &[BODIES[line]]).await.unwrap();
            }
            Step::Unlog(line) if now.log[line] > 0 => {
                now.log[line] -= 1;
                driver.write(Op::Delete, &log, &[BODIES[line]]).await.unwrap();
            }
            Step::Move(..) | Step::Delete(_) | Step::Unlog(_) => {}
            Step::Truncate => {
                now.rows.clear();
                driver.write(Op::Truncate, &rows, &[]).await.unwrap();
            }
            Step::End | Step::Copy | Step::Save => {
                driver.end().await.unwrap();
                if matches!(step, Step::Copy) {
                    driver.start_copy(&rows).await;
                    for &(id, cents, text) in now.rows.values().rev() {
                        process.assert_shows(&now);
                        process.driver.apply(Op::Read, &rows, &[&id.to_string(), &amount(cents), BODIES[text]]).await;
                    }
                    process.driver.apply(Op::Ready, &rows, &[]).await;
                }
                now.count = process.driver.count();
                whole = now.clone();
                if matches!(step, Step::Save) {
                    process.driver.commit().await.unwrap();
                    saved = now.clone();
                }
            }
            Step::Reconnect => {
                driver.reopen().await.unwrap();
                (now, saved) = (whole.clone(), whole.clone());
                assert_eq!(driver.count(), now.count);
            }
            Step::Restart => {
                process = Process::start(&path).await;
                (now, whole) = (saved.clone(), saved.clone());
                assert_eq!(process.driver.count(), now.count);
            }
            Step::Listen => process.listen(),
        }
        process.assert_shows(&whole);
    }
    process.listen();
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn maps_totals_and_subscribers_agree_with_a_plain_model(steps in vec(step(), 0..120)) {
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(run(steps));
    }
}
