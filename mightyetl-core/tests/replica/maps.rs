//! What readers see.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use mightyetl_core::replica::{Event, Map, Total};
use mightyetl_core::testkit::{Recorder, Script};
use mightyetl_core::{
    Batch, Checkpoint, Context, Durable, ErrorKind, Feed, Holds, Offset, Op, Pipeline, Replica, Result, Resume, Source,
    Table, Target, async_trait,
};
use rust_decimal::Decimal;
use serde::Deserialize;

use crate::support::{Driver, LANE, NULL, SAME, contents, table};

#[derive(Deserialize)]
struct Note {
    id: i64,
    body: String,
}

fn notes() -> Arc<Table> {
    table("notes", &[(1, "id"), (2, "body")])
}

fn bodies(replica: &mut Replica, table: &str) -> Map<i64, String> {
    replica.map_with(table, |note: Note| Some((note.id, note.body)))
}

async fn with_notes(rows: &[&[&str]]) -> (Driver, Map<i64, String>) {
    let mut replica = Replica::new();
    let map = bodies(&mut replica, "s.notes");
    let mut driver = Driver::open(replica).await.unwrap();
    driver.copy(&notes(), rows).await;
    (driver, map)
}

fn pairs<const N: usize>(pairs: [(i64, &str); N]) -> Vec<(i64, String)> {
    pairs.map(|(id, body)| (id, body.into())).into()
}

#[tokio::test]
async fn readers_see_whole_transactions_across_tables_and_keep_their_snapshot() {
    let (mut replica, other) = (Replica::new(), table("other", &[(1, "id"), (2, "body")]));
    let (first, second) = (bodies(&mut replica, "s.notes"), bodies(&mut replica, "s.other"));
    let mut driver = Driver::open(replica).await.unwrap();
    driver.copy(&notes(), &[&["1", "a"]]).await;
    assert!(!first.is_ready() && first.get(&1).is_none() && first.ready().now_or_never().is_none());
    driver.copy(&other, &[&["1", "a"]]).await;
    let before = first.ready().await.unwrap();

    driver.write(Op::Update, &notes(), &["1", "b"]).await.unwrap();
    driver.write(Op::Update, &other, &["1", "b"]).await.unwrap();
    assert_eq!(*first.get(&1).unwrap(), "a");
    driver.end().await.unwrap();
    let after = first.snapshot();
    assert_eq!([after.get(&1).unwrap(), after.of(&second).get(&1).unwrap()], ["b", "b"]);
    assert_eq!([before.get(&1).unwrap(), before.of(&second).get(&1).unwrap()], ["a", "a"]);
    assert_eq!(after.position().get(LANE).unwrap().offset, driver.count().into());
}

#[tokio::test]
async fn old_contents_and_position_stay_until_a_new_copy_is_ready() {
    let (mut driver, map) = with_notes(&[&["1", "old"]]).await;
    let (lane, next) = (Checkpoint::left_behind_lane(&notes().name), Offset::from(1000));
    driver.at.set(lane.clone(), Some(Offset::default().into()));
    driver.at.set(LANE.into(), Some(next.into()));
    driver.end().await.unwrap();
    assert!(map.wait_for((LANE.into(), next)).now_or_never().is_none());

    driver.start_copy(&notes()).await;
    driver.at.set(lane, None);
    driver.apply(Op::Read, &notes(), &["2", "new"]).await;
    assert_eq!(contents(&map), pairs([(1, "old")]));
    driver.apply(Op::Ready, &notes(), &[]).await;
    assert_eq!(map.wait_for((LANE.into(), next)).await.unwrap().get(&2).unwrap(), "new");
    assert_eq!(map.snapshot().len(), 1);

    driver.apply(Op::Truncate, &notes(), &[]).await;
    assert!(map.snapshot().is_empty());
}

#[tokio::test]
async fn a_waiter_nudges_the_source_and_fails_when_the_pipeline_ends() {
    let (mut replica, pipeline) = (Replica::new(), Context::new("test"));
    let map = bodies(&mut replica, "s.notes");
    replica.open(&pipeline).await.unwrap();
    let end = async {
        pipeline.nudged().await;
        pipeline.nudged().await;
        drop(replica);
    };
    let (waited, ()) = tokio::join!(map.wait_for((LANE.into(), 1.into())), end);
    assert!(waited.unwrap_err().cause().contains("has ended"));
    assert!(map.ready().await.is_err() && map.subscribe(1).next().await.is_none());
}

#[tokio::test]
async fn an_unchanged_value_survives_a_mapping_that_drops_it() {
    #[derive(Deserialize)]
    struct Page {
        state: String,
        body: String,
    }
    let (mut replica, pages) = (Replica::new(), table("pages", &[(1, "state"), (2, "id"), (3, "body")]));
    let map = replica.map_with("s.pages", |page: Page| (page.state == "live").then_some((page.body.len(), ())));
    let mut driver = Driver::open(replica).await.unwrap();
    driver.copy(&pages, &[&["draft", "1", "large"]]).await;
    driver.apply(Op::Update, &pages, &[SAME, "1", SAME, "live", "2", SAME]).await;
    assert_eq!(contents(&map), [(5, ())]);
    driver.apply(Op::Delete, &pages, &[SAME, "2", SAME]).await;
    assert_eq!(contents(&map), []);
}

#[tokio::test]
async fn rows_that_share_a_key_are_all_kept_whatever_their_order() {
    for rows in [[&["1", "x"][..], &["2", "x"]], [&["2", "x"], &["1", "x"]]] {
        let mut replica = Replica::new();
        let map = replica.map_with("s.notes", |note: Note| Some((note.body, note.id)));
        let mut driver = Driver::open(replica).await.unwrap();
        driver.copy(&notes(), &rows).await;
        assert_eq!(*map.get("x").unwrap(), 1);
        assert_eq!(map.snapshot().get_all("x").collect::<Vec<_>>(), [&1, &2]);
        driver.apply(Op::Delete, &notes(), &["1", SAME]).await;
        assert_eq!(*map.get("x").unwrap(), 2);
    }
}

#[tokio::test]
async fn a_keyless_table_loses_one_equal_row_at_a_time_and_needs_whole_old_rows() {
    let (mut replica, log) = (Replica::new(), table("log", &[(1, "a"), (2, "b")]));
    let map = replica.map("s.log", |row: &(String, Option<String>)| row.0.clone());
    let mut driver = Driver::open(replica).await.unwrap();
    driver.copy(&log, &[&["x", NULL][..]; 11]).await;
    for left in (0..11).rev() {
        driver.apply(Op::Delete, &log, &["x", NULL]).await;
        assert_eq!(map.snapshot().get_all("x").count(), left);
    }
    assert!(driver.write(Op::Delete, &log, &["x", NULL]).await.unwrap_err().cause().contains("lacks"));
    let refusal = driver.write(Op::Update, &log, &["x", "y"]).await.unwrap_err();
    assert!(refusal.remedy().unwrap().contains("REPLICA IDENTITY FULL"), "{refusal}");
}

#[tokio::test]
async fn changes_that_overlap_a_copy_upsert_and_may_miss_their_rows() {
    let (mut driver, map) = with_notes(&[&["1", "later"]]).await;
    driver.transaction.overlaps_copy = true;
    driver.apply(Op::Insert, &notes(), &["1", "earlier"]).await;
    driver.apply(Op::Update, &notes(), &["2", SAME]).await;
    driver.apply(Op::Delete, &notes(), &["2", SAME]).await;
    assert_eq!(contents(&map), pairs([(1, "earlier")]));

    driver.transaction.overlaps_copy = false;
    let refusal = driver.write(Op::Update, &notes(), &["2", SAME]).await.unwrap_err();
    assert_eq!((refusal.table(), refusal.column()), (Some("s.notes"), Some("body")));
}

#[tokio::test]
async fn rows_follow_added_renamed_and_dropped_columns() {
    type Cells = std::collections::BTreeMap<String, Option<String>>;
    let mut replica = Replica::new();
    let map = replica.map_with("s.notes", |row: Cells| Some(((), format!("{row:?}"))));
    let mut driver = Driver::open(replica).await.unwrap();
    driver.copy(&table("notes", &[(1, "a"), (2, "id"), (3, "b")]), &[&["gone", "1", "large"]]).await;

    let mut altered = Table::clone(&table("notes", &[(2, "id"), (3, "a"), (4, "b"), (5, "c")]));
    altered.columns[2].backfill = Some("filled".into());
    driver.apply(Op::Schema, &Arc::new(altered.clone()), &[]).await;
    let expected = r#"{"a": Some("large"), "b": Some("filled"), "c": None, "id": Some("1")}"#;
    assert_eq!(*map.get(&()).unwrap(), expected);

    // A default without a backfill may have given each row a value of its own.
    altered.columns.push(table("notes", &[(6, "d")]).columns[0].clone());
    altered.columns[4].default = Some("random()".into());
    driver.apply(Op::Schema, &Arc::new(altered.clone()), &[]).await;
    assert_eq!(*map.get(&()).unwrap(), expected);
    driver.apply(Op::Ready, &Arc::new(altered.clone()), &[]).await;
    assert!(map.get(&()).unwrap().contains(r#""d": None"#));

    (altered.columns[1].name, altered.columns[1].id) = ("z".into(), None);
    assert_eq!(driver.write(Op::Schema, &Arc::new(altered), &[]).await.unwrap_err().column(), Some("z"));
}

#[tokio::test]
async fn a_dropped_table_has_no_rows() {
    let (mut driver, map) = with_notes(&[&["1", "a"]]).await;
    driver.apply(Op::Drop, &table("notes", &[]), &[]).await;
    assert!(map.snapshot().is_empty());
}

#[tokio::test]
async fn a_row_that_does_not_fit_the_type_is_an_error_and_shows_nothing_of_its_transaction() {
    let (mut driver, map) = with_notes(&[]).await;
    driver.write(Op::Insert, &notes(), &["1", "a"]).await.unwrap();
    assert_eq!(driver.try_apply(Op::Insert, &notes(), &["2", NULL]).await.unwrap_err().column(), Some("body"));
    assert!(map.snapshot().is_empty());
}

#[tokio::test]
async fn totals_are_exact_or_an_error() {
    let (mut replica, sales) = (Replica::new(), table("sales", &[(1, "id"), (2, "amount")]));
    let map = replica.map("s.sales", |row: &(i64, Decimal)| row.0);
    let totals = replica.totals(&map, |row| ((), row.1));
    let mut driver = Driver::open(replica).await.unwrap();
    driver.copy(&sales, &[&["1", "0.1"], &["2", "0.2"], &["3", "0.0000000000000000000000000001"]]).await;
    driver.apply(Op::Delete, &sales, &["3", SAME]).await;
    assert_eq!(totals.get(&()), Total { count: 2, sum: Decimal::new(3, 1) });
    driver.apply(Op::Insert, &sales, &["3", "1000000"]).await;
    assert_eq!(totals.get(&()).sum, Decimal::new(10_000_003, 1));
    let rounded = driver.try_apply(Op::Insert, &sales, &["4", "0.0000000000000000000000000001"]).await;
    assert!(rounded.unwrap_err().cause().contains("28 digits"));
}

#[tokio::test]
async fn a_subscriber_gets_old_and_new_values_and_a_slow_one_is_told() {
    let (mut driver, map) = with_notes(&[&["1", "a"]]).await;
    let (mut quick, mut slow) = (map.subscribe(16), map.subscribe(2));
    for subscription in [&mut quick, &mut slow] {
        assert!(matches!(subscription.next().await, Some(Event::Loaded(all)) if all.len() == 1));
    }
    driver.apply(Op::Update, &notes(), &["1", "b"]).await;
    driver.apply(Op::Update, &notes(), &["1", SAME, "2", SAME]).await;
    for expected in [(1, Some("a"), Some("b")), (1, Some("b"), None), (2, None, Some("b"))] {
        let Some(Event::Changed { key, old, new }) = quick.next().await else { panic!("no change") };
        assert_eq!((key, old.as_deref().map(String::as_str), new.as_deref().map(String::as_str)), expected);
    }
    assert!(matches!(slow.next().await, Some(Event::Lagged(all)) if all.get(&2).is_some()));
    assert!(slow.next().now_or_never().is_none());

    driver.apply(Op::Truncate, &notes(), &[]).await;
    assert!(matches!(slow.next().await, Some(Event::Loaded(all)) if all.is_empty()));
    drop(driver);
    assert!(slow.next().await.is_none());
}

fn insert(id: u64) -> Batch {
    let mut batch = Batch::new(LANE);
    batch.push(Op::Insert, &notes(), id, [id.to_string().as_str(), "a"]).unwrap();
    batch
}

#[tokio::test]
async fn a_finite_source_is_ready_at_its_end() {
    let mut replica = Replica::new();
    let map = bodies(&mut replica, "s.notes");
    Pipeline::new("test", Script(vec![insert(1), insert(2)])).to(replica).run().await.unwrap();
    assert_eq!(map.ready().await.unwrap().len(), 2);
}

#[tokio::test]
async fn an_unsaved_replica_is_refused_beside_a_target_that_resumes() {
    let mut replica = Replica::new();
    bodies(&mut replica, "s.notes");
    let pipeline = Pipeline::new("test", Script(vec![insert(1)])).to(Recorder::default()).to(replica);
    let refusal = pipeline.run().await.unwrap_err();
    assert!(refusal.kind() == ErrorKind::Config && refusal.remedy().unwrap().contains("Replica::saved"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn readers_do_not_wait_for_a_save_and_the_source_does() {
    struct NeverSaves(Replica);

    #[async_trait]
    impl Target for NeverSaves {
        async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
            self.0.open(pipeline).await
        }
        async fn write(&mut self, batch: &Batch) -> Result<()> {
            self.0.write(batch).await
        }
        async fn reached(&mut self, at: &Checkpoint) -> Result<()> {
            self.0.reached(at).await
        }
        async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
            Ok(Durable::after(std::future::pending()))
        }
    }

    struct Steady(Map<i64, String>);

    #[async_trait]
    impl Source for Steady {
        async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
            for id in 1..=3 {
                let mut batch = insert(id);
                batch.push(Op::Ready, &notes(), id, [""; 0])?;
                out.send(batch).await?;
                assert_eq!(self.0.wait_for((LANE.into(), id.into())).await?.len() as u64, id);
                assert_eq!(out.durable().borrow().position(LANE), None);
            }
            Ok(())
        }
    }

    let mut replica = Replica::new();
    let map = bodies(&mut replica, "s.notes");
    let running = Pipeline::new("test", Steady(map.clone())).to(NeverSaves(replica)).run();
    assert!(tokio::time::timeout(Duration::from_secs(60), running).await.is_err());
    assert_eq!(map.snapshot().len(), 3);
}
