//! The in-memory replica behind a real Postgres.

use std::time::Duration;

use mightyetl::postgres::Lsn;
use mightyetl::replica::{Map, Snapshot};
use mightyetl::{ErrorKind, PgSource, Phase, Pipeline, Replica};
use mightyetl_test_servers::{Database, Postgres, Proxy, eventually, unique};
use serde::Deserialize;

/// Each body is stored out of line, so an update that leaves it alone does not log it.
const PAGES: &str = "
    CREATE TABLE pages (id int PRIMARY KEY, slug text NOT NULL, body text NOT NULL);
    ALTER TABLE pages ALTER body SET STORAGE EXTERNAL;
    INSERT INTO pages SELECT id, 'p' || id, repeat('x', 10000 + id) FROM generate_series(1, 3) id";

#[derive(Deserialize)]
struct Page {
    slug: String,
    #[serde(alias = "content")]
    body: String,
    #[serde(default)]
    extra: usize,
}

/// The length of each page, by its slug.
type Lengths = Map<String, usize>;

fn database() -> Database {
    let db = Postgres::shared().database();
    db.execute(PAGES);
    db
}

fn pipeline(name: &str, url: &str, mut replica: Replica) -> (Pipeline, Lengths) {
    let map = replica.map_with("public.pages", |page: Page| Some((page.slug, page.body.len() + page.extra)));
    (Pipeline::new(name, PgSource::new(url).tables(["public.pages"])).to(replica), map)
}

/// What the map has once it reflects `sql`.
async fn after(db: &Database, sql: &str, map: &Lengths) -> Vec<String> {
    db.execute(sql);
    let lsn: Lsn = db.value("SELECT pg_current_wal_lsn()").parse().unwrap();
    list(&tokio::time::timeout(Duration::from_secs(120), map.wait_for(lsn)).await.unwrap().unwrap())
}

fn list(snapshot: &Snapshot<String, usize>) -> Vec<String> {
    let mut pages: Vec<_> = snapshot.iter().map(|(slug, length)| format!("{slug} {length}")).collect();
    pages.sort();
    pages
}

fn slots(db: &Database) -> String {
    db.value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()")
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_are_read_back_with_their_unchanged_large_values() {
    let db = database();
    let (pipeline, map) = pipeline(&unique("map"), &db.url(), Replica::new());
    let running = pipeline.spawn();
    assert_eq!(list(&map.ready().await.unwrap()), ["p1 10001", "p2 10002", "p3 10003"]);

    let sql = "UPDATE pages SET id = 9, slug = 'moved' WHERE id = 1; DELETE FROM pages WHERE id = 2";
    assert_eq!(after(&db, sql, &map).await, ["moved 10001", "p3 10003"]);
    for round in 0..20 {
        let sql = format!("UPDATE pages SET slug = 'r{round}' WHERE id = 3");
        assert_eq!(after(&db, &sql, &map).await, ["moved 10001".into(), format!("r{round} 10003")]);
    }
    assert_eq!(after(&db, "CREATE TABLE unread AS SELECT 1", &map).await.len(), 2);
    assert_eq!(after(&db, "TRUNCATE pages", &map).await.len(), 0);

    running.stop().await.unwrap();
    eventually("the temporary slot to go", || slots(&db) == "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unsaved_replica_shows_what_it_missed_while_it_was_cut_off() {
    let db = database();
    let proxy = Proxy::to(db.server().port());
    let (pipeline, map) = pipeline(&unique("map"), &db.url_at(proxy.port()), Replica::new());
    let running = pipeline.spawn();
    map.ready().await.unwrap();
    for id in 1..=3 {
        proxy.cut();
        assert_eq!(after(&db, &format!("DELETE FROM pages WHERE id = {id}"), &map).await.len(), 3 - id);
    }
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_saved_replica_resumes_without_a_copy() {
    let (db, name, folder) = (database(), unique("map"), tempfile::tempdir().unwrap());
    let start = || pipeline(&name, &db.url(), Replica::saved(folder.path().join("pages")));
    start().0.until_caught_up().run().await.unwrap();

    let (pipeline, map) = start();
    db.execute("UPDATE pages SET slug = 'offline' WHERE id = 1");
    let running = pipeline.spawn();
    assert_eq!(after(&db, "DELETE FROM pages WHERE id = 2", &map).await, ["offline 10001", "p3 10003"]);
    running.stop().await.unwrap();
    assert!(running.status().copies.is_empty());

    start().0.remove().await.unwrap();
    assert_eq!((slots(&db).as_str(), folder.path().read_dir().unwrap().count()), ("0", 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_move_together_while_one_is_copied_again() {
    let (db, name, folder) = (Postgres::builder().start().database(), unique("map"), tempfile::tempdir().unwrap());
    db.execute(PAGES);
    db.execute("CREATE TABLE edits (id int PRIMARY KEY)");
    let start = || {
        let mut replica = Replica::saved(folder.path().join("pages"));
        let pages = replica.map_with("public.pages", |page: Page| Some((page.slug, page.body.len())));
        let edits = replica.map("public.edits", |edit: &(i32,)| edit.0);
        (Pipeline::new(&name, PgSource::new(db.url())).to(replica), pages, edits)
    };
    let (pipeline, pages, edits) = start();
    let running = pipeline.spawn();
    running.caught_up().await.unwrap();

    // An open transaction keeps the copy from its snapshot, while the log goes on without the table.
    let holder = mightyetl::postgres::Settings::parse(&db.url()).unwrap().connect().await.unwrap();
    holder.batch_execute("BEGIN; SELECT txid_current()").await.unwrap();
    start().0.copy_again("public.pages").await.unwrap();
    eventually("the copy to start", || running.status().phase == Phase::Copying);
    let written = || running.status().rows_written["replica"];
    let before = written();
    db.execute("BEGIN; DELETE FROM pages WHERE id = 1; INSERT INTO edits VALUES (1); COMMIT");
    eventually("the other table's change to arrive", || written() > before);
    assert_eq!((pages.snapshot().len(), edits.snapshot().len()), (3, 0));

    holder.batch_execute("COMMIT").await.unwrap();
    assert_eq!((after(&db, "", &pages).await.len(), edits.snapshot().len()), (2, 1));
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_type_change_that_rewrites_no_row_still_reaches_them() {
    let (db, mut replica) = (Postgres::shared().database(), Replica::new());
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, at timestamp);
        INSERT INTO t VALUES (1, '2024-05-01'), (2, '0044-03-15 BC'), (3, '-infinity')",
    );
    let map = replica.map_with("public.t", |(id, at): (usize, String)| Some((at, id)));
    let running = Pipeline::new(&unique("map"), PgSource::new(db.url())).to(replica).spawn();
    map.ready().await.unwrap();
    for (id, ty) in [(4, "timestamptz"), (5, "timestamp")] {
        let sql = format!("BEGIN; ALTER TABLE t ALTER at TYPE {ty}; INSERT INTO t VALUES ({id}, now()); COMMIT");
        let seen = after(&db, &sql, &map).await;
        assert_eq!(
            seen,
            Vec::from_iter(db.query("SELECT at || ' ' || id FROM t ORDER BY 1").into_iter().flatten().flatten())
        );
    }
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_follow_alter_table() {
    let (db, folder) = (database(), tempfile::tempdir().unwrap());
    let (pipeline, map) = pipeline(&unique("map"), &db.url(), Replica::saved(folder.path().join("pages")));
    let running = pipeline.spawn();
    map.ready().await.unwrap();

    let sql = "ALTER TABLE pages RENAME body TO content; ALTER TABLE pages ADD extra int NOT NULL DEFAULT 100;
        UPDATE pages SET slug = 'new' WHERE id = 1";
    assert_eq!(after(&db, sql, &map).await, ["new 10101", "p2 10102", "p3 10103"]);
    let sql = "BEGIN; ALTER TABLE pages ALTER extra TYPE bigint USING id * 1000;
        DELETE FROM pages WHERE id = 1; COMMIT";
    assert_eq!(after(&db, sql, &map).await, ["p2 12002", "p3 13003"]);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_map_of_a_table_that_the_source_does_not_read_is_refused() {
    let (db, mut replica) = (database(), Replica::new());
    let misspelt = replica.map("pages", |page: &Page| page.slug.clone());
    let refusal = pipeline(&unique("map"), &db.url(), replica).0.run().await.unwrap_err();
    assert!(refusal.kind() == ErrorKind::Config && refusal.remedy().unwrap().contains("public.pages"), "{refusal}");
    assert!(misspelt.ready().await.is_err());
}
