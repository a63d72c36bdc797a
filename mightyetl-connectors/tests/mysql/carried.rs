//! Indexes and constraints on their way through a migration's steps.

use std::time::Duration;

use mightyetl_connectors::mysql::{Mode, MySqlSource, MySqlTarget};
use mightyetl_core::steps::{Cast, Condition, Filter, Key, Rename, Validate};
use mightyetl_core::{DeadLetters, Pipeline, Type};
use mightyetl_pg::{PgSource, PgTarget};
use mightyetl_test_servers::{Database, Flavour, MySql, Postgres};

use crate::support::on_both;

/// It reads alike in every engine.
const LEGACY: &str = "
    CREATE TABLE tbl_users (uid int PRIMARY KEY, mail varchar(40), age int DEFAULT 7, code varchar(9) DEFAULT '1',
        CONSTRAINT one_mail UNIQUE (mail), CONSTRAINT one_code UNIQUE (code), CONSTRAINT born CHECK (age >= 0));
    CREATE TABLE tbl_meta (id int PRIMARY KEY, owner_id int, CONSTRAINT one_owner UNIQUE (owner_id),
        CONSTRAINT owned FOREIGN KEY (owner_id) REFERENCES tbl_users (uid) ON DELETE CASCADE);
    CREATE TABLE notes (id int PRIMARY KEY, author int, code varchar(9),
        CONSTRAINT written FOREIGN KEY (author) REFERENCES tbl_users (uid),
        CONSTRAINT coded FOREIGN KEY (code) REFERENCES tbl_users (code));
    INSERT INTO tbl_users VALUES (1, 'a', 1, '1'), (2, 'b', 2, '01'); INSERT INTO tbl_meta VALUES (1, 1);";

/// Each with the rule that refuses it.
const REFUSED: [(&str, &str); 5] = [
    ("customers VALUES (9, 'a', 1, 9)", "one_mail"),
    ("customers VALUES (9, 'z', -1, 9)", "born"),
    ("details VALUES (9, 1)", "one_owner"),
    ("details VALUES (9, 9)", "owned"),
    ("notes VALUES (9, 9, NULL)", "written"),
];

async fn within<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(150), Box::pin(work)).await.expect("it hangs")
}

/// Why Postgres refuses a row.
fn refusing_rule(db: &Database, row: &str) -> String {
    db.execute(&format!(
        "CREATE OR REPLACE FUNCTION refusal() RETURNS text LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO {row}; RETURN 'taken'; EXCEPTION WHEN OTHERS THEN RETURN SQLERRM; END $$"
    ));
    db.value("SELECT refusal()")
}

fn migrated(pipeline: Pipeline) -> Pipeline {
    pipeline
        .transform(Rename::new().rename_table("tbl_users", "customers").rename_table("tbl_meta", "details"))
        .transform(Rename::new().table("customers").column("uid", "id").column("mail", "Email").column("age", "years"))
        .transform(Rename::new().table("details").column("owner_id", "customer_id"))
        .transform(Filter::new().table("details").column("id", Condition::new().forbidden(["5"])))
        .transform(Cast::new().table("customers").column("code", Type::Int32))
}

/// Returns what is left out, sorted and without the tables' schema.
async fn cut_over(pipeline: Pipeline) -> Vec<String> {
    let cutover = within(pipeline.cutover()).await.unwrap();
    assert!(cutover.is_safe(), "{cutover:?}");
    let mut lines: Vec<_> = cutover.left_out.iter().map(|line| line.split_once('.').unwrap().1.to_owned()).collect();
    lines.sort();
    lines
}

#[tokio::test(flavor = "multi_thread")]
async fn rules_follow_renames_from_mysql_to_postgres() {
    on_both(async |source| {
        let target = Postgres::shared().database();
        source.execute(LEGACY);
        let pipeline = || {
            migrated(Pipeline::new(source.name(), MySqlSource::new(source.url()).mode(Mode::Copy)))
                .to(PgTarget::new(target.url()))
        };
        within(pipeline().run()).await.unwrap();
        // A finite job needs no cutover for these.
        assert_eq!(target.value("SELECT count(*) FROM pg_indexes WHERE indexname ~ '__one_'"), "2");
        let left_out =
            ["customers without the index one_code, the default of code", "notes without the constraint coded"];
        assert_eq!(cut_over(pipeline()).await, left_out);
        for (row, rule) in REFUSED {
            let refusal = refusing_rule(&target, row);
            assert!(refusal.contains(rule), "{row}: {refusal}");
        }
        assert_eq!(target.value("INSERT INTO customers (id) VALUES (3) RETURNING years"), "7");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rules_follow_renames_from_a_postgres_stream_to_mysql() {
    on_both(async |target| {
        let source = Postgres::shared().database();
        source.execute(LEGACY);
        let pipeline =
            || migrated(Pipeline::new(source.name(), PgSource::new(source.url()))).to(MySqlTarget::new(target.url()));
        within(pipeline().until_caught_up().run()).await.unwrap();
        let left_out =
            ["customers without the constraint one_code, the default of code", "notes without the constraint coded"];
        assert_eq!(cut_over(pipeline()).await, left_out);
        assert_eq!(cut_over(pipeline()).await, left_out);
        for (row, rule) in REFUSED {
            let refusal = format!("{:?}", target.try_execute(&format!("INSERT INTO {row}")));
            assert!(refusal.contains(rule), "{row}: {refusal}");
        }
        assert_eq!(target.value("DELETE FROM customers; SELECT count(*) FROM details"), "0");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn mysqls_own_words_follow_renames_and_a_former_key_stays_unique() {
    let (source, target) = (MySql::shared(Flavour::MariaDb).database(), MySql::shared(Flavour::MySql).database());
    source.execute(LEGACY);
    source
        .execute("CREATE UNIQUE INDEX starts ON tbl_users (mail(2)); CREATE FULLTEXT INDEX words ON tbl_users (mail)");
    let pipeline = Pipeline::new(source.name(), MySqlSource::new(source.url()).mode(Mode::Copy));
    let pipeline = migrated(pipeline).transform(Key::new(["customer_id"]).table("details"));
    assert_eq!(cut_over(pipeline.to(MySqlTarget::new(target.url()))).await.len(), 2);
    target.execute("INSERT INTO customers VALUES (3, 'xx1', 1, 1)");
    let more = [("customers VALUES (9, 'xx2', 1, 1)", "starts"), ("details VALUES (1, 2)", "was_PRIMARY")];
    for (row, rule) in [REFUSED[1], REFUSED[3], REFUSED[4]].into_iter().chain(more) {
        let refusal = format!("{:?}", target.try_execute(&format!("INSERT INTO {row}")));
        assert!(refusal.contains(rule), "{row}: {refusal}");
    }
    assert_eq!(target.value("SELECT id FROM customers WHERE MATCH (Email) AGAINST ('xx1' IN BOOLEAN MODE)"), "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stale_row_holds_up_no_stream() {
    let (source, target) = (MySql::shared(Flavour::MariaDb).database(), Postgres::shared().database());
    source.execute("CREATE TABLE t (id int PRIMARY KEY, mail char(1) UNIQUE, n int); INSERT INTO t VALUES (1, 'a', 1)");
    let state = tempfile::tempdir().unwrap();
    let pipeline = || {
        (Pipeline::new(source.name(), MySqlSource::new(source.url())).state(state.path()))
            .dead_letters(DeadLetters::default())
            .transform(Validate::new().column("n", Condition::new().forbidden(["0"])))
            .to(PgTarget::new(target.url()))
    };
    within(pipeline().until_caught_up().run()).await.unwrap();
    source.execute("UPDATE t SET mail = 'b', n = 0; INSERT INTO t VALUES (2, 'a', 1)");
    within(pipeline().until_caught_up().run()).await.unwrap();
    assert_eq!(target.value("SELECT count(*) FROM t WHERE mail = 'a'"), "2");

    source.execute("UPDATE t SET n = 1");
    assert_eq!(cut_over(pipeline()).await, [""; 0]);
    assert!(refusing_rule(&target, "t VALUES (3, 'b', 1)").contains("t__mail"));
}
