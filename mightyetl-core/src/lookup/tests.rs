use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::*;
use crate::testkit::{Recorded, Recorder, Script};
use crate::{Cell, Column, ErrorKind, Feed, Op, Pipeline, Resume, Source, TableName, Type};

#[derive(Default)]
struct Counts {
    calls: AtomicUsize,
    running: AtomicUsize,
    most_running: AtomicUsize,
}

/// Finds the JSON array that it is asked for. The earlier a lookup starts, the longer it takes.
struct Echo(Arc<Counts>);

#[async_trait]
impl Lookup for Echo {
    async fn find(&self, values: Row<'_>) -> Result<Found> {
        let call = self.0.calls.fetch_add(1, SeqCst) as u64;
        self.0.most_running.fetch_max(self.0.running.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(Duration::from_millis(100 - call)).await;
        self.0.running.fetch_sub(1, SeqCst);
        let asked = values.cell(0).value().unwrap_or("[]");
        let objects: Vec<serde_json::Value> = serde_json::from_str(asked).map_err(|_| Error::record("no array"))?;
        Ok(Found::Json(objects.iter().map(ToString::to_string).collect()))
    }
}

fn table() -> Arc<Table> {
    let columns = [Column::new("id", Type::Int64), Column::new("ask", Type::Text)];
    Arc::new(Table::new(TableName::new("s", "t"), columns).with_key([0]))
}

fn reads(asks: &[&'static str]) -> Vec<(Op, Cell<'static>)> {
    asks.iter().map(|&ask| (Op::Read, ask.into())).collect()
}

/// Runs changes with the ids 1, 2 and so on, and shows the outcome without the column `ask`.
async fn run(options: LookupOptions, changes: &[(Op, Cell<'_>)]) -> (Result<Vec<String>>, Arc<Counts>) {
    let (mut batch, table, counts) = (Batch::new("log"), table(), Arc::<Counts>::default());
    for (id, &(op, ask)) in (1..).zip(changes) {
        batch.push(op, &table, id, [Cell::Value(&id.to_string()), ask]).unwrap();
    }
    let (step, recorder) = (LookupStep::new("echo", ["ask"], Echo(counts.clone()), options), Recorder::default());
    let outcome = Pipeline::new("test", Script(vec![batch])).transform(step).to(recorder.clone()).run().await;
    let show = |change: &Recorded| {
        let cells = change.columns.iter().zip(change.after.iter().chain(&change.before));
        let cells = cells.filter(|(name, _)| *name != "ask");
        let cells = cells.map(|(name, cell)| format!(" {name}={}", cell.as_deref().unwrap_or("NULL")));
        format!("{}{}", change.op.as_str(), cells.collect::<String>())
    };
    (outcome.map(|_| recorder.changes().iter().map(show).collect()), counts)
}

async fn refusal(options: LookupOptions, changes: &[(Op, Cell<'_>)]) -> String {
    let error = run(options, changes).await.0.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Record, "{error}");
    error.to_string()
}

#[tokio::test(start_paused = true)]
async fn lookups_overlap_within_their_bound_and_keep_their_order() {
    let asks = reads(&[r#"[{"a":1}]"#, "[]", r#"[{"b":"x"}]"#, r#"[{"a":2,"id":4}]"#, "[]"]);
    let (rows, counts) = run(LookupOptions::new().concurrency(3), &asks).await;
    let expected = ["1 a=1 b=NULL", "2 a=NULL b=NULL", "3 a=NULL b=x", "4 a=2 b=NULL", "5 a=NULL b=NULL"];
    assert_eq!(rows.unwrap(), expected.map(|row| format!("read id={row}")));
    assert_eq!((counts.calls.load(SeqCst), counts.most_running.load(SeqCst)), (5, 3));
}

#[tokio::test(start_paused = true)]
async fn the_cache_shares_lookups_under_way_and_forgets_by_count_and_age() {
    let asks = reads(&[r#"[{"a":1}]"#, r#"[{"a":1}]"#, "[]", r#"[{"a":1}]"#]);
    let one_by_one = LookupOptions::new().concurrency(1);
    for (options, calls) in [
        (LookupOptions::new(), 4),
        (LookupOptions::new().cache(9), 2),
        (one_by_one.clone().cache(1), 3),
        (one_by_one.cache(9).cache_ttl(Duration::from_millis(150)), 3),
    ] {
        let (rows, counts) = run(options, &asks).await;
        assert_eq!(rows.unwrap(), ["read id=1 a=1", "read id=2 a=1", "read id=3 a=NULL", "read id=4 a=1"]);
        assert_eq!(counts.calls.load(SeqCst), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn several_rows_never_share_a_key() {
    let two = reads(&[r#"[{"n":1},{"n":2}]"#]);
    assert!(refusal(LookupOptions::new(), &two).await.contains("share one key"));
    assert!(refusal(LookupOptions::new().many(Many::Reject), &two).await.contains("more than one"));
    assert!(refusal(LookupOptions::new().key(["id", "m"]), &two).await.contains("has no value"));
    assert_eq!(run(LookupOptions::new().many(Many::First), &two).await.0.unwrap(), ["read id=1 n=1"]);
    for key in [&["id", "n"][..], &[]] {
        let options = LookupOptions::new().key(key.iter().copied());
        assert_eq!(run(options.clone(), &two).await.0.unwrap(), ["read id=1 n=1", "read id=1 n=2"]);
        assert!(refusal(options, &[(Op::Delete, Cell::Unchanged)]).await.contains("cannot name the rows"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_found_column_never_replaces_an_incoming_one() {
    let other_id = reads(&[r#"[{"id":7,"n":1}]"#]);
    assert!(refusal(LookupOptions::new(), &other_id).await.contains("has already"));
    assert_eq!(run(LookupOptions::new().prefix("x_"), &other_id).await.0.unwrap(), ["read id=1 x_id=7 x_n=1"]);
    assert_eq!(run(LookupOptions::new().columns(["m", "n"]), &other_id).await.0.unwrap(), ["read id=1 m=NULL n=1"]);
    assert_eq!(run(LookupOptions::new().table("other"), &other_id).await.0.unwrap(), ["read id=1"]);
}

#[tokio::test(start_paused = true)]
async fn changes_keep_a_target_right() {
    let changes = [
        (Op::Insert, r#"[{"a":1}]"#.into()),
        (Op::Insert, "[]".into()),
        (Op::Update, "[]".into()),
        (Op::Delete, "never asked".into()),
        (Op::Update, Cell::Unchanged),
    ];
    let (rows, counts) = run(LookupOptions::new(), &changes).await;
    let kept = ["insert id=2 a=NULL", "update id=3 a=NULL", "delete id=4 a=<unchanged>", "update id=5 a=<unchanged>"];
    assert_eq!(rows.unwrap()[1..], kept);
    assert_eq!(counts.calls.load(SeqCst), 3);
    let dropping = LookupOptions::new().no_match(NoMatch::Drop);
    let dropped = ["insert id=1 a=1", "delete id=3 a=<unchanged>", "delete id=4 a=<unchanged>"];
    assert_eq!(run(dropping.clone(), &changes[..4]).await.0.unwrap(), dropped);
    assert!(refusal(dropping, &changes).await.contains("did not send"));
    assert!(refusal(LookupOptions::new().no_match(NoMatch::Reject), &changes).await.contains("finds nothing"));
    assert!(refusal(LookupOptions::new(), &reads(&["[]", "bad"])).await.contains("no array"));
}

#[tokio::test]
async fn the_source_is_asked_for_small_batches() {
    struct Expects(usize);

    #[async_trait]
    impl Source for Expects {
        async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
            assert_eq!(out.context().limits().batch_rows, self.0);
            Ok(())
        }
    }
    let step = || LookupStep::new("echo", ["ask"], Echo(Arc::default()), LookupOptions::new());
    for (step, rows) in [(step(), 128), (step().paced(5.0), 10)] {
        Pipeline::new("test", Expects(rows)).transform(step).to(Recorder::default()).run().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_looks_up_the_first_value_of_an_attribute() {
    let columns = [Column::new("dn", Type::Text), Column::new("ask", crate::steps::repeated::array_of(Type::Text))];
    let table = Arc::new(Table::new(TableName::new("s", "t"), columns).with_key([0]));
    let (mut batch, recorder) = (Batch::new("log"), Recorder::default());
    batch.push(Op::Read, &table, 1, ["cn=a", r#"{"[{\"n\":7}]",[]}"#]).unwrap();
    let step = LookupStep::new("echo", ["ask"], Echo(Arc::default()), LookupOptions::new());
    Pipeline::new("test", Script(vec![batch])).transform(step).to(recorder.clone()).run().await.unwrap();
    assert_eq!(recorder.changes()[0].after[2].as_deref(), Some("7"));
}
