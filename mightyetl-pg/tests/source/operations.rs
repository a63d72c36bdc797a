//! Leaving a pipeline running: lost slots, failover, standbys, taking over and cleaning up.

use std::sync::{Arc, Mutex};

use mightyetl_core::testkit::Recorded;
use mightyetl_core::{Batch, Checkpoint, Context, Durable, Holds, Phase, Pipeline, Result, Target, async_trait};
use mightyetl_pg::{Mode, PgSource};
use mightyetl_test_servers::{Postgres, Proxy, eventually};

use crate::support::*;

const ITEMS: &str = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')";

/// Asserts that the pipeline refuses to go on, and that starting again makes the target right.
async fn refuses_until_started_again(case: &Case, cause: &str) {
    let before = case.seen();
    assert_says(&case.fails(case.source()).await, cause, "mightyetl run FILE --again");
    assert_eq!(case.seen(), before);
    within(case.pipeline(case.source()).again().until_caught_up().run()).await.unwrap();
    case.db.execute("INSERT INTO t VALUES (-1, 'after')");
    case.run(case.source()).await;
    assert!(case.mirrors("t"));
}

#[tokio::test(flavor = "multi_thread")]
async fn p10_a_dropped_recreated_or_advanced_slot_stops_the_pipeline() {
    let drop = "SELECT pg_drop_replication_slot(current_database());";
    for (change, cause) in [
        (drop.into(), "is gone"),
        (format!("{drop} SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')"), "re-created"),
        ("SELECT pg_replication_slot_advance(current_database(), pg_current_wal_lsn())".into(), "past the checkpoint"),
    ] {
        let case = Case::new(ITEMS);
        case.run(case.source()).await;
        case.db.execute(&format!("DELETE FROM t; INSERT INTO t VALUES (2); {change}"));
        refuses_until_started_again(&case, cause).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn p10_the_time_until_a_slot_is_lost_shows_and_its_loss_stops_the_pipeline() {
    // The limit exists from 13 on.
    let version = Postgres::shared().version().max(15);
    let server = Postgres::builder().version(version).setting("max_slot_wal_keep_size", "32MB").start();
    let case = Case::on(server.database(), ITEMS);
    case.run(case.source()).await;
    let (writer, stopped) = (case.session("").await, case.pipeline(case.source()));
    let write = async {
        loop {
            writer.batch_execute("UPDATE t SET v = 'b'; SELECT pg_sleep(0.01)").await.unwrap();
        }
    };
    let log = tokio::select! { log = stopped.log_status() => log.unwrap().unwrap(), () = write => unreachable!() };
    assert!(log.bytes_left > Some(16 << 20) && log.seconds_left > Some(1.0) && log.retained_bytes > 0, "{log:?}");

    case.db.execute(&"UPDATE t SET v = 'c'; SELECT pg_switch_wal(); CHECKPOINT;".repeat(6));
    assert_eq!(stopped.log_status().await.unwrap().unwrap().bytes_left, Some(0));
    refuses_until_started_again(&case, "invalidated").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn p11_another_server_or_a_restored_backup_is_refused() {
    let server = Postgres::builder().start();
    let mut case = Case::on(server.database(), ITEMS);
    case.run(case.source()).await;
    let name = case.db.name().to_owned();
    let original = std::mem::replace(&mut case.db, server.backup().existing_database(&name));
    refuses_until_started_again(&case, "restored backup").await;

    let other = Postgres::builder().start();
    other.database().execute(&format!("CREATE DATABASE {name}"));
    case.db = other.existing_database(&name);
    case.db.execute(ITEMS);
    assert_eq!(original.name(), case.db.name());
    refuses_until_started_again(&case, "another source").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn p11_a_server_restored_with_its_slot_is_refused_even_once_its_log_has_grown() {
    for (writes, cause) in [(0, "log ends at"), (5000, "not the one that was read")] {
        let (server, saved) = (Postgres::builder().start(), tempfile::tempdir().unwrap());
        let case = Case::on(server.database(), ITEMS);
        case.run(case.source()).await;
        let copy = |from: &std::path::Path, to: &std::path::Path| {
            server.stop();
            let script = r#"find "$2" -mindepth 1 -delete && cp -a "$1/." "$2""#;
            assert!(
                std::process::Command::new("sh")
                    .args(["-c", script, "sh"])
                    .args([from, to])
                    .status()
                    .unwrap()
                    .success()
            );
            server.start_again();
        };
        copy(&server.data_dir(), saved.path());
        case.db.execute("INSERT INTO t SELECT generate_series(2, 2000)");
        case.run(case.source()).await;
        copy(saved.path(), &server.data_dir());
        case.db.execute(&format!("INSERT INTO t SELECT g, 'other' FROM generate_series(2, {writes}) g"));
        refuses_until_started_again(&case, cause).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn p11_a_failover_slot_carries_on_after_a_promotion_but_not_past_the_fork() {
    for standby_is_current in [true, false] {
        let primary = Postgres::builder().version(18).start();
        let mut case = Case::on(primary.database(), ITEMS);
        let standby = primary.standby(&[("hot_standby_feedback", "on")]);
        let (name, replica) = (case.db.name().to_owned(), standby.existing_database(case.db.name()));
        let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port(), primary.port());
        let url = case.db.url().replace(&format!("127.0.0.1:{}", primary.port()), &hosts);
        replica.execute(&format!(
            "SELECT format('ALTER SYSTEM SET primary_conninfo = %L', current_setting('primary_conninfo') || ' dbname={name}') \\gexec
            SELECT pg_reload_conf()"
        ));
        let handle = case.start(PgSource::new(&url)).await;
        case.db.execute("INSERT INTO t VALUES (2, 'before')");
        case.await_change("insert t (2,before)");
        replica.execute("ALTER SYSTEM SET sync_replication_slots = on; SELECT pg_reload_conf()");
        eventually("the slot is on the standby", || {
            // The standby's copy of the slot lasts only once the primary's has moved past it.
            case.db.execute("SELECT txid_current(); SELECT pg_log_standby_snapshot(), pg_sleep(0.2)");
            replica.value("SELECT count(*) FROM pg_replication_slots WHERE NOT temporary") == "1"
        });

        if standby_is_current {
            primary.stop();
            standby.promote();
        } else {
            standby.promote();
            case.db.execute("INSERT INTO t VALUES (3, 'only on the old primary')");
            case.await_change("insert t (3,only on the old primary)");
            primary.crash();
        }
        let _old = std::mem::replace(&mut case.db, replica);
        case.db.execute("INSERT INTO t VALUES (4, 'after')");
        if standby_is_current {
            case.await_change("insert t (4,after)");
            assert_eq!(case.seen().len(), 3);
            handle.stop().await.unwrap();
            assert_eq!(case.run(PgSource::new(&url)).await, [""; 0]);
        } else {
            assert_says(&within(handle.wait()).await.unwrap_err(), "was promoted at", "--again");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_instance_stands_by_and_takes_over_from_one_that_went_silent() {
    let case = Case::new(ITEMS);
    let proxy = Proxy::to(case.db.server().port());
    let first = case.start(PgSource::new(case.db.url_at(proxy.port()))).await;
    let second = case.pipeline(case.source()).spawn();
    eventually("it stands by", || second.status().phase == Phase::Standby);
    case.db.execute("INSERT INTO t VALUES (2, 'first')");
    case.await_change("insert t (2,first)");
    assert_eq!(second.status().rows_read, 0);

    proxy.silence();
    _ = within(first.stop()).await;
    case.db.execute("INSERT INTO t VALUES (3, 'second')");
    case.await_change("insert t (3,second)");
    assert_eq!(case.seen(), ["read t (1,a)", "insert t (2,first)", "insert t (3,second)"]);
    second.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn another_tools_slot_is_taken_over_with_the_least_privileges_and_never_dropped() {
    let case = Case::new(&format!(
        "{ITEMS}; CREATE PUBLICATION dbz_publication FOR ALL TABLES; COMMENT ON PUBLICATION dbz_publication IS 'theirs'"
    ));
    let (slot, url) = (case.db.name(), case.role("REPLICATION"));
    case.db.execute(&format!(
        "SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput');
        CREATE TABLE unlisted AS SELECT 1 AS n; INSERT INTO t VALUES (2, 'waiting')"
    ));
    let source =
        |url: &str| PgSource::new(url).mode(Mode::Follow).tables(["t"]).slot(slot).publication("dbz_publication");
    assert_eq!(case.run(source(&url)).await, ["insert t (2,waiting)"]);

    case.pipeline(source(&case.db.url())).copy_again("t").await.unwrap();
    let done = case.pipeline(source(&case.db.url())).remove().await.unwrap();
    assert!(done.len() == 2 && done.iter().all(|line| line.starts_with("left")), "{done:?}");
    assert_eq!(case.leftovers(), "1 slots, 1 publications");
    assert_eq!(case.db.value("SELECT obj_description(oid, 'pg_publication') FROM pg_publication"), "theirs");
}

#[tokio::test(flavor = "multi_thread")]
async fn removing_takes_what_the_pipeline_made_and_waits_for_it_to_stop() {
    let case = Case::new(ITEMS);
    let handle = case.start(case.source()).await;
    assert_says(&case.pipeline(case.source()).remove().await.unwrap_err(), "is running", "stop");
    handle.stop().await.unwrap();
    assert_eq!(case.pipeline(case.source()).remove().await.unwrap().len(), 2);
    assert_eq!(case.leftovers(), "0 slots, 0 publications");

    // Under the user's own publication only the checkpoint knows who made the slot.
    let case = Case::new(&format!("{ITEMS}; CREATE PUBLICATION p FOR TABLE t; GRANT SELECT ON t TO PUBLIC"));
    let url = case.role("REPLICATION");
    assert_eq!(case.run(PgSource::new(&url).publication("p")).await, ["read t (1,a)"]);
    case.pipeline(PgSource::new(&url).publication("p")).remove().await.unwrap();
    assert_eq!(case.leftovers(), "0 slots, 1 publications");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_check_lists_every_problem_and_changes_nothing() {
    let case = Case::new(&format!("{ITEMS}; CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)"));
    let source = PgSource::new(case.role("")).tables(["t", "scratch", "ordres"]);
    let problems = case.pipeline(source).check().await;
    for expected in
        ["REPLICATION", "GRANT CREATE", "ordres does not exist", "GRANT SELECT", "SET LOGGED", "only its owner"]
    {
        assert!(problems.iter().any(|problem| problem.to_string().contains(expected)), "{expected}: {problems:#?}");
    }
    assert!(problems.iter().all(|problem| problem.remedy().is_some()));
    assert!(case.pipeline(case.source()).check().await.is_empty());
    assert_eq!(case.leftovers(), "0 slots, 0 publications");
}

#[tokio::test(flavor = "multi_thread")]
async fn targets_without_a_position_each_get_a_copy_and_leave_no_slot() {
    #[derive(Clone, Default)]
    struct Cache(Arc<Mutex<Vec<Recorded>>>);

    #[async_trait]
    impl Target for Cache {
        async fn open(&mut self, _: &Context) -> Result<Holds> {
            Ok(Holds::NoPosition)
        }
        async fn write(&mut self, batch: &Batch) -> Result<()> {
            self.0.lock().unwrap().extend(batch.iter().map(Recorded::from));
            Ok(())
        }
        async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
            Ok(Durable::now())
        }
    }

    let (case, caches) = (Case::new(ITEMS), [Cache::default(), Cache::default()]);
    let proxy = Proxy::to(case.db.server().port());
    let start = |cache: &Cache| {
        Pipeline::new(case.db.name(), PgSource::new(case.db.url_at(proxy.port()))).to(cache.clone()).spawn()
    };
    let handles = caches.each_ref().map(start);
    let await_equal = |table: &str| {
        let equal =
            |cache: &Cache| replay(&cache.0.lock().unwrap(), table) == rows(&case.db, &format!("TABLE {table}"));
        eventually("both caches are equal to the table", || caches.iter().all(equal));
    };
    await_equal("t");
    case.db.execute("CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1); INSERT INTO t VALUES (2)");
    await_equal("u");
    proxy.cut();
    case.db.execute("DELETE FROM t WHERE id = 1");
    await_equal("t");
    for handle in handles {
        handle.stop().await.unwrap();
    }
    eventually("no slot is left", || case.leftovers().starts_with("0 slots"));
}
