use std::time::Duration;

use mightyetl_core::admission::{Admission, Code};
use mightyetl_pg::batches::Loader;
use mightyetl_test_servers::Postgres;

use crate::support::{Fixture, KEY, ONE, SERIAL, Stage, batch, code, pool};

#[tokio::test]
async fn what_a_cancelled_caller_wrote_is_not_committed_by_the_next() {
    for records in [1, 500] {
        let (f, (body, _)) = (Fixture::with(SERIAL, |one| one.connections(1)).await, batch("r", records));
        f.hold(Stage::Write).await;
        tokio::select! {
            outcome = f.loader.load_once("p", KEY, &body) => panic!("{outcome:?}"),
            () = f.until_waiting(1) => f.release().await,
        }
        assert!(!f.loader.load_once("p", KEY, ONE).await.unwrap().replayed);

        let left_open = "BEGIN; INSERT INTO processed_data (data) VALUES ('left open')";
        f.database.get().await.unwrap().batch_execute(left_open).await.unwrap();
        f.loader.load(ONE).await.unwrap();
        assert_eq!(f.rows().await, ["ID:a,", "ID:a,"]);
    }
}

#[tokio::test]
async fn connections_are_reused_until_they_die() {
    let f = Fixture::with(SERIAL, |one| one.connections(1)).await;
    let backend = async || -> i32 {
        f.database.get().await.unwrap().query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0)
    };
    let first = backend().await;
    f.loader.load(ONE).await.unwrap();
    assert_eq!(backend().await, first);
    f.execute(&format!("SELECT pg_terminate_backend({first})")).await;
    f.until(&format!("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = {first}")).await;
    f.loader.load(ONE).await.unwrap();
    assert_ne!(backend().await, first);
    assert_eq!(f.rows().await.len(), 2);
}

#[tokio::test]
async fn the_wait_for_a_connection_is_bounded() {
    let f = Fixture::with(SERIAL, |one| one.connections(1).timeout(Duration::from_secs(1))).await;
    let _held = f.database.get().await.unwrap();
    let (loaded, other) = tokio::join!(f.loader.load(ONE), f.database.get());
    assert_eq!(code(loaded), Code::TargetUnavailable);
    assert!(other.unwrap_err().is_transient());
}

#[tokio::test]
async fn no_call_waits_for_ever_on_a_silent_server() {
    let f = Fixture::with(SERIAL, |quick| quick.timeout(Duration::from_secs(1))).await;
    let held = f.database.get().await.unwrap();
    f.loader.load(ONE).await.unwrap();
    f.proxy.silence();
    let (own, loaded) = tokio::join!(held.batch_execute("SELECT 1"), f.loader.load(ONE));
    assert!(own.is_err());
    loaded.unwrap();
    assert_eq!(f.rows().await.len(), 2);
}

#[tokio::test]
async fn a_stopped_server_is_unavailable_until_it_is_back() {
    let db = Postgres::builder().start().database();
    let database = pool(&db.url());
    database.migrate_batches().await.unwrap();
    let loader = Loader::new(database, Admission::default());
    db.server().stop();
    assert_eq!(code(loader.load(ONE).await), Code::TargetUnavailable);
    db.server().start_again();
    loader.load(ONE).await.unwrap();
    assert_eq!(db.value("SELECT data FROM processed_data"), "ID:a,");
}
