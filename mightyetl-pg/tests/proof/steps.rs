//! Comparing the source's rows as the steps leave them.

use mightyetl_core::steps::{Cast, Condition, DropColumns, Filter, Mask, Rename};
use mightyetl_core::{DeadLetters, Type};
use mightyetl_pg::Mode;

use crate::support::{NONE, Pair, findings, within};

#[tokio::test(flavor = "multi_thread")]
async fn renamed_filtered_and_converted_rows_are_verified_repaired_and_numbered() {
    let pair = Pair::new(
        "CREATE TABLE old (owner_id serial PRIMARY KEY, n text, state text, secret text);
        INSERT INTO old (n, state, secret) SELECT '0' || g, CASE WHEN g % 2 = 0 THEN 'on' END, 's' FROM generate_series(1, 9) g",
    );
    let pipeline = || {
        (pair.pipeline().transform(Filter::new().column("state", Condition::new().equals("on"))))
            .transform(Cast::new().column("n", Type::Int32))
            .transform(DropColumns::new(["secret"]))
            .transform(Rename::new().column("owner_id", "product_id").rename_table("old", "new"))
    };
    let running = pipeline().spawn();
    within(running.caught_up()).await.unwrap();
    let equal = within(pipeline().verify()).await.unwrap();
    assert_eq!((equal.passed(), equal.tables[0].rows, &*equal.tables[0].key[0]), (true, 4, "product_id"));

    pair.target
        .execute("UPDATE new SET product_id = 3 WHERE product_id = 2; UPDATE new SET n = 0 WHERE product_id = 4");
    let expected = ["old missing 2 repaired", "old extra 3 repaired", "old different 4 repaired"];
    assert_eq!(findings(&within(pipeline().repair()).await.unwrap()), expected);
    assert_eq!(
        pair.target.value("SELECT string_agg(product_id || ':' || n, ' ' ORDER BY n) FROM new"),
        "2:2 4:4 6:6 8:8"
    );

    let cutover = within(pipeline().cutover()).await.unwrap();
    assert!(cutover.is_safe(), "{cutover:?}");
    assert_eq!(pair.target.value("INSERT INTO new DEFAULT VALUES RETURNING product_id"), "10");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_masked_key_is_compared_and_never_shown() {
    let schema = "CREATE TABLE t (email text PRIMARY KEY, n text); INSERT INTO t VALUES ('a@x', '1'), ('b@x', '2')";
    let pair = Pair { mode: Mode::Copy, ..Pair::new(schema) };
    let pipeline = || {
        let masked = pair.pipeline().transform(Mask::new().hash("email").key("0123456789abcdef"));
        masked.transform(Cast::new().column("n", Type::Int32))
    };
    within(pipeline().run()).await.unwrap();
    assert_eq!(findings(&within(pipeline().verify()).await.unwrap()), NONE);
    let hashed = pair.target.value("DELETE FROM t WHERE n = 2 RETURNING email");
    pair.source.execute("INSERT INTO t VALUES ('c@x', 'three')");
    let repaired = within(pipeline().repair()).await.unwrap();
    assert_eq!(findings(&repaired), ["t missing  rejected".into(), format!("t missing {hashed} repaired")]);
    assert!(!repaired.tables[0].differences[0].rejected.as_ref().unwrap().to_string().contains("c@x"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rejected_row_is_missing_and_a_repair_keeps_its_earlier_version() {
    let pair = Pair::new("CREATE TABLE t (id int PRIMARY KEY, n text); INSERT INTO t VALUES (1, '1'), (2, 'two')");
    let state = tempfile::tempdir().unwrap();
    let pipeline = || {
        let pipeline = pair.pipeline().state(state.path()).dead_letters(DeadLetters::default());
        pipeline.transform(Cast::new().column("n", Type::Int32))
    };
    within(pipeline().until_caught_up().run()).await.unwrap();
    pair.source.execute("UPDATE t SET n = 'one' WHERE id = 1");
    within(pipeline().until_caught_up().run()).await.unwrap();

    let verification = within(pipeline().repair()).await.unwrap();
    assert_eq!(findings(&verification), ["t missing 2 rejected", "t missing 1 rejected"]);
    let table = &verification.tables[0];
    assert_eq!((table.passed(), table.missing, table.rejected), (false, 2, 2));
    assert!(table.differences[0].rejected.as_ref().unwrap().cause().starts_with("step 1 (cast)"));
    assert_eq!(pair.target.value("SELECT n FROM t"), "1");
}
