//! Rows that the server refuses, and dead letters in a table.

use std::sync::Arc;

use mightyetl_core::testkit::Script;
use mightyetl_core::{
    Batch, Catalog, Context, DeadLetters, ErrorKind, Feed, Op, Pipeline, Result, Resume, Source, Table, async_trait,
};
use mightyetl_pg::{ExistingRows, PgLetters, PgTarget};
use mightyetl_test_servers::Database;

use crate::support::*;

const STRICT: &str =
    "CREATE TABLE t (id int PRIMARY KEY, a varchar(3) NOT NULL, b text CONSTRAINT ok CHECK (b <> 'bad'))";

fn letters(db: &Database) -> DeadLetters {
    DeadLetters::new(PgLetters::new(db.url()))
}

/// Enough rows for a COPY, of which five are refused, each for another reason.
fn load() -> Batch {
    let row = |id| match id {
        100 => "100,secret,b".into(),
        101 => "101,null,b".into(),
        500 => "500,a,bad".into(),
        700 => "7,dup,b".into(),
        900 => "900,a,nul\0".into(),
        _ => format!("{id},a,b"),
    };
    batch(&table(), 1, false, &(1..=1000).map(|id| (Op::Read, row(id))).collect::<Vec<_>>())
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_the_row_inside_a_copy_is_named() {
    let db = database(STRICT);
    let error = play([load()], PgTarget::new(db.url())).await.unwrap_err();
    assert_eq!((error.kind(), error.position(), error.column()), (ErrorKind::Record, Some("key id=100"), Some("a")));
    assert!(error.cause().starts_with("target postgres rejected") && !error.to_string().contains("secret"), "{error}");
    assert!(rows(&db, "TABLE t").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn refused_rows_wait_in_a_table_and_the_rest_are_written() {
    let db = database(STRICT);
    let pipeline =
        || Pipeline::new("load", Script(vec![load()])).to(PgTarget::new(db.url())).dead_letters(letters(&db));
    let status = run(pipeline()).await.unwrap();
    assert_eq!((status.rows_written["postgres"], status.rows_refused["postgres"], status.dead_letters), (995, 5, 5));
    assert_eq!(rows(&db, "SELECT count(*) FROM t"), ["995"]);

    db.execute("ALTER TABLE t ALTER a TYPE text, ALTER a DROP NOT NULL, DROP CONSTRAINT ok");
    let retried = pipeline().retry().await.unwrap();
    let left: Vec<_> = retried.left.iter().map(|error| error.position().unwrap()).collect();
    assert_eq!((retried.delivered, left), (3, vec!["key id=7", "key id=900"]));
    let mended = ["100,secret,b", "101,null,b", "500,a,bad", "7,a,b"];
    assert_eq!(rows(&db, "SELECT * FROM t WHERE id IN (7, 100, 101, 500)"), mended);
    assert_eq!(rows(&db, "SELECT count(*) FROM mightyetl.dead_letters"), ["2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retried_row_does_not_replace_a_later_one_under_a_key_that_only_the_target_knows() {
    let (db, keyless) = (database(STRICT), Arc::new(Table::clone(&table()).with_key([])));
    let pipeline = || {
        let file = batch(&keyless, 1, false, &[(Op::Read, "1,old,bad"), (Op::Read, "2,a,bad")]);
        let later = batch(&keyless, 3, false, &[(Op::Read, "1,new,b")]);
        let target = PgTarget::new(db.url()).existing_rows(ExistingRows::Upsert);
        Pipeline::new("file", Finite(Script(vec![file, later]))).to(target).dead_letters(letters(&db))
    };
    run(pipeline()).await.unwrap();
    db.execute("ALTER TABLE t DROP CONSTRAINT ok");
    assert_eq!(pipeline().retry().await.unwrap().left.len(), 1);
    assert_eq!(rows(&db, "TABLE t"), ["1,new,b", "2,a,bad"]);

    db.execute("UPDATE mightyetl.dead_letters SET letter = jsonb_set(letter::jsonb, '{overwrite}', 'true')");
    assert_eq!(pipeline().retry().await.unwrap().delivered, 1);
    assert_eq!(rows(&db, "TABLE t"), ["1,old,bad", "2,a,bad"]);
}

struct Finite(Script);

#[async_trait]
impl Source for Finite {
    async fn open(&mut self, _: &Context) -> Result<Catalog> {
        Ok(Catalog { finite: true, ..Default::default() })
    }

    async fn run(&mut self, from: Resume, out: &Feed) -> Result<()> {
        self.0.run(from, out).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_converges_around_refused_changes() {
    // The unique index keeps the changes of a key from being added up, so the server sees each.
    let unique = format!("{STRICT}; CREATE UNIQUE INDEX ON t (a)");
    for target in [STRICT, &unique] {
        let pair = Pair::new(TABLE, target);
        let pipeline = || pair.pipeline(pair.writer()).dead_letters(letters(&pair.target));
        run(pipeline()).await.unwrap();
        pair.source.execute(&format!(
            "INSERT INTO t VALUES (1, 'a', 'bad'), (2, 'b', 'bad'), (3, 'long', {LARGE}), (4, 'd', 'ok'), (5, 'e', 'bad');
             UPDATE t SET b = 'ok' WHERE id = 1; UPDATE t SET id = 40, b = 'bad' WHERE id = 4; DELETE FROM t WHERE id = 5"
        ));
        run(pipeline()).await.unwrap();
        pair.source.execute("UPDATE t SET b = 'ok' WHERE id IN (2, 40); UPDATE t SET a = 'c' WHERE id = 3");
        let status = run(pipeline()).await.unwrap();
        assert_eq!((status.dead_letters, status.rows_missing), (4, Default::default()));
        assert_eq!(rows(&pair.target, "TABLE t"), ["1,a,ok", "2,b,ok", "4,d,ok"]);

        let running = pipeline().spawn();
        running.caught_up().await.unwrap();
        assert_says(&pipeline().retry().await.unwrap_err(), "another instance", "stop it");
        running.stop().await.unwrap();

        pair.target.execute("ALTER TABLE t ALTER a TYPE text, DROP CONSTRAINT ok");
        let retried = pipeline().retry().await.unwrap();
        assert_eq!((retried.delivered, retried.left.len()), (4, 0), "{retried:?}");
        pair.source.execute("INSERT INTO t VALUES (6, 'f', 'ok')");
        run(pipeline()).await.unwrap();
        assert_eq!(rows(&pair.target, "TABLE t"), rows(&pair.source, "TABLE t"));
    }
}
