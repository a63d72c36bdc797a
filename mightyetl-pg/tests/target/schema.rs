//! Making tables, and following or refusing changes to them.

use std::time::Duration;

use fastrand::Rng;
use mightyetl_core::{Error, Pipeline, Result};
use mightyetl_pg::{PgSource, PgTarget, SchemaChanges, Settings};
use mightyetl_test_servers::{Database, Postgres, eventually};

const ITEMS: &str = "CREATE TABLE t (id int PRIMARY KEY, a varchar(3), b int); INSERT INTO t VALUES (1, 'x', 10)";
const COLUMNS: &str = "SELECT attrelid::regclass::text, attname::text, format_type(atttypid, atttypmod)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND nspname !~ '^(pg_|information_schema|mightyetl)' AND attnum > 0 AND NOT attisdropped
    ORDER BY 1, 2";
const INDEXES: &str = "SELECT indexdef FROM pg_indexes WHERE schemaname !~ '^(pg_|mightyetl)' ORDER BY 1";

struct Pair {
    source: Database,
    target: Database,
    changes: SchemaChanges,
}

impl Pair {
    async fn copied(schema: &str, changes: SchemaChanges) -> Self {
        let pair = Self { source: Postgres::shared().database(), target: Postgres::shared().database(), changes };
        pair.after(schema).await.unwrap();
        pair.assert_equal();
        pair
    }

    fn pipeline(&self) -> Pipeline {
        let target = PgTarget::new(self.target.url()).schema_changes(self.changes);
        Pipeline::new(self.source.name(), PgSource::new(self.source.url())).to(target)
    }

    /// Changes the source while the pipeline is stopped, and runs it until it has caught up.
    async fn after(&self, changes: &str) -> Result<()> {
        self.source.execute(changes);
        let run = self.pipeline().until_caught_up().spawn();
        let ended = tokio::time::timeout(Duration::from_secs(150), run.wait()).await;
        let sessions = "SELECT datname, state, wait_event, backend_xid, left(query, 80) FROM pg_stat_activity WHERE state <> 'idle'";
        ended
            .map_err(|_| Error::fatal(format!("it hangs: {:?}\n{:?}", run.status(), self.source.query(sessions))))?
            .map(drop)
    }

    /// Expects a stop, runs the statements that it names, and expects the pipeline to resume.
    async fn stops_until_mended(&self, changes: &str) -> Error {
        let error = self.after(changes).await.unwrap_err();
        self.target.execute(error.remedy().unwrap().split_once("pipeline: ").unwrap_or_else(|| panic!("{error}")).1);
        self.after("SELECT").await.unwrap();
        self.assert_equal();
        error
    }

    fn contents(db: &Database) -> (Vec<Vec<Option<String>>>, Vec<String>) {
        let columns = db.query(COLUMNS);
        let mut tables: Vec<_> = columns.iter().filter_map(|column| column[0].clone()).collect();
        tables.dedup();
        let rows = tables.iter().map(|table| {
            db.value(&format!(
                "SELECT coalesce(jsonb_agg(to_jsonb(r) ORDER BY to_jsonb(r)::text), '[]') FROM {table} r"
            ))
        });
        (columns.clone(), rows.collect())
    }

    #[track_caller]
    fn assert_equal(&self) {
        assert_eq!(Self::contents(&self.target), Self::contents(&self.source));
    }

    /// Changes when the target's table is copied again.
    fn storage(&self) -> String {
        self.target.value("SELECT relfilenode FROM pg_class WHERE oid = 't'::regclass")
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn schemas_types_tables_and_indexes_are_made_as_the_source_has_them() {
    let pair = Pair::copied(
        r#"CREATE SCHEMA "Sales.EU"; CREATE SCHEMA kinds; CREATE TYPE kinds.mood AS ENUM ('it''s', 'ok');
        CREATE DOMAIN price AS numeric(8,2); CREATE TYPE pair AS (m kinds.mood[], p price); CREATE TYPE span AS RANGE (subtype = float8);
        CREATE TABLE "Sales.EU"."Or""der" (id serial CONSTRAINT "The key" PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED,
            "select" text COLLATE "C" NOT NULL DEFAULT 'a' UNIQUE, p pair, s span, n bigint GENERATED ALWAYS AS IDENTITY);
        CREATE INDEX partial ON "Sales.EU"."Or""der" (lower("select") DESC) WHERE id > 0; CREATE TABLE empty (id int PRIMARY KEY);
        INSERT INTO "Sales.EU"."Or""der" (p, s) VALUES (ROW('{ok}', 1.5), '[1,2)')"#,
        SchemaChanges::Stop,
    )
    .await;
    pair.after(r#"UPDATE "Sales.EU"."Or""der" SET id = 5, n = DEFAULT"#).await.unwrap();
    pair.assert_equal();
    assert_eq!(pair.target.query(INDEXES), pair.source.query(INDEXES));
    let declared = r#"SELECT column_name, is_nullable, collation_name, column_default FROM information_schema.columns
        WHERE table_schema = 'Sales.EU' AND column_name <> 'id' ORDER BY ordinal_position"#;
    assert_eq!(pair.target.query(declared), pair.source.query(declared));
}

#[tokio::test(flavor = "multi_thread")]
async fn p17_additions_are_followed_with_the_default_in_old_rows_and_no_new_copy() {
    let pair = Pair::copied(ITEMS, SchemaChanges::Additive).await;
    let storage = pair.storage();
    pair.target.execute("ALTER TABLE t ADD c int");
    pair.after(
        "ALTER TABLE t ADD c int NOT NULL DEFAULT 7, ADD d timestamptz DEFAULT now(), ADD e text[] DEFAULT '{\"a b\"}', ADD m money DEFAULT 5;
        ALTER TABLE t ALTER c DROP DEFAULT; INSERT INTO t (id, c) VALUES (2, 8); ALTER TABLE t ALTER a TYPE text;
        UPDATE t SET a = 'longer' WHERE id = 2; CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)",
    )
    .await
    .unwrap();
    pair.assert_equal();
    assert_eq!(pair.storage(), storage);
}

#[tokio::test(flavor = "multi_thread")]
async fn p17_a_rewrite_that_changes_values_ends_equal() {
    let pair = Pair::copied(ITEMS, SchemaChanges::Additive).await;
    pair.after(
        "ALTER TABLE t ALTER b TYPE numeric USING b * 100, ADD r float8 DEFAULT random(); INSERT INTO t VALUES (2)",
    )
    .await
    .unwrap();
    pair.assert_equal();
    assert_eq!(pair.target.query(INDEXES), pair.source.query(INDEXES));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_additive_does_not_follow_stops_with_the_statement_to_run() {
    let pair = Pair::copied(ITEMS, SchemaChanges::Additive).await;
    for (change, statement) in [
        ("UPDATE t SET b = 11; ALTER TABLE t RENAME b TO c; UPDATE t SET a = 'y'", r#"RENAME COLUMN "b" TO "c""#),
        ("ALTER TABLE t DROP a", r#"DROP COLUMN "a""#),
        ("ALTER TABLE t ALTER c TYPE text; INSERT INTO t VALUES (2, 'z')", r#"ALTER COLUMN "c" TYPE text"#),
        ("ALTER TABLE t RENAME TO u", r#"DROP TABLE "public"."t""#),
    ] {
        let error = pair.stops_until_mended(change).await;
        assert!(error.remedy().unwrap().contains(statement) && error.table() == Some("public.t"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stop_follows_nothing() {
    let pair = Pair::copied(
        &format!("CREATE TYPE mood AS ENUM ('a'); {ITEMS}; ALTER TABLE t ADD m mood"),
        SchemaChanges::Stop,
    )
    .await;
    for change in [
        "ALTER TABLE t ADD c int DEFAULT 7",
        "ALTER TABLE t ALTER a TYPE text",
        "ALTER TYPE mood ADD VALUE 'b'; UPDATE t SET m = 'b'",
        "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)",
    ] {
        pair.stops_until_mended(change).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn all_follows_drops_and_renames_and_keeps_the_values() {
    let pair = Pair::copied(ITEMS, SchemaChanges::All).await;
    let storage = pair.storage();
    for change in [
        "UPDATE t SET b = 11; ALTER TABLE t RENAME id TO code; INSERT INTO t VALUES (2)",
        "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b",
        "ALTER TABLE t DROP a; ALTER TABLE t RENAME b TO a; UPDATE t SET code = 3 WHERE code = 1",
    ] {
        pair.after(change).await.unwrap();
        pair.assert_equal();
    }
    assert_eq!(pair.storage(), storage);
    pair.after("ALTER TABLE t RENAME TO u").await.unwrap();
    pair.assert_equal();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_that_the_log_leaves_unclear_is_settled_by_a_new_copy() {
    let pair = Pair::copied(
        &format!("CREATE TYPE mood AS ENUM ('a'); {ITEMS}; ALTER TABLE t ADD m mood DEFAULT 'a'"),
        SchemaChanges::All,
    )
    .await;
    for change in [
        "INSERT INTO t VALUES (2, 'y', 20); ALTER TABLE t RENAME a TO c; INSERT INTO t VALUES (3); ALTER TABLE t RENAME c TO d",
        "INSERT INTO t VALUES (4); ALTER TYPE mood RENAME VALUE 'a' TO 'b'",
        "ALTER TYPE mood RENAME VALUE 'b' TO 'c'; ALTER TABLE t ADD z int",
        "INSERT INTO t VALUES (5); ALTER TABLE t DROP m, ADD m mood",
        "ALTER TABLE t ADD x int; UPDATE t SET x = 5; ALTER TABLE t RENAME x TO y; ALTER TABLE t ADD x int",
        "ALTER TABLE t ADD e int; UPDATE t SET e = 5; ALTER TABLE t DROP e; ALTER TABLE t ADD e int",
        "ALTER TABLE t ADD f int, ADD g int; UPDATE t SET f = 1, g = 2;
            ALTER TABLE t RENAME f TO h; ALTER TABLE t RENAME g TO f; ALTER TABLE t RENAME h TO g",
    ] {
        pair.after(change).await.unwrap();
        pair.assert_equal();
    }
    pair.target.execute("DROP TABLE t");
    pair.after("INSERT INTO t VALUES (6)").await.unwrap();
    pair.assert_equal();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_that_the_source_has_just_lifted_does_not_stop_its_rows() {
    let schema = "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL UNIQUE, m mood)";
    let pair = Pair::copied(schema, SchemaChanges::Additive).await;
    let handle = pair.pipeline().spawn();
    handle.caught_up().await.unwrap();
    pair.source.execute(
        "INSERT INTO t VALUES (1, 1); ALTER TABLE t DROP CONSTRAINT t_a_key; INSERT INTO t VALUES (2, 1);
        ALTER TABLE t ALTER a DROP NOT NULL; INSERT INTO t VALUES (3)",
    );
    // The log does not describe a table again for a new label.
    for (rows, change) in
        [("3", "SELECT"), ("4", "ALTER TYPE mood ADD VALUE 'b' BEFORE 'a'; INSERT INTO t VALUES (4, 4, 'b')")]
    {
        pair.source.execute(change);
        eventually("the rows", || {
            assert_ne!(handle.status().phase, mightyetl_core::Phase::Failed, "{:?}", handle.status().last_error);
            pair.target.value("SELECT count(*) FROM t") == rows
        });
    }
    pair.source.execute("CREATE INDEX later ON t (m)");
    eventually("the index", || pair.target.query(INDEXES) == pair.source.query(INDEXES));
    handle.stop().await.unwrap();
    pair.assert_equal();
}

/// A statement on some table and column, which need not exist.
fn random_statement(rng: &mut Rng) -> String {
    const WIDEST: [&str; 5] = ["bigint", "text", "numeric", "float8", "jsonb"];
    let (table, id, value) = (format!("t{}", rng.u8(..3)), rng.u8(..12), rng.u16(..));
    // A name keeps to one family of types, so that no change narrows a column.
    let kind = rng.usize(..WIDEST.len());
    let ([column, other], wider) = ([(); 2].map(|()| format!("c{kind}_{}", rng.u8(..2))), WIDEST[kind]);
    match rng.u8(..30) {
        0..9 => format!("INSERT INTO {table} (id) VALUES ({id})"),
        9..16 => format!("UPDATE {table} SET {column} = '{value}' WHERE id % 3 = {id} % 3"),
        16 => format!("UPDATE {table} SET id = {} WHERE id = {id}", rng.u8(..12)),
        17 | 18 => format!("DELETE FROM {table} WHERE id = {id}"),
        19 | 20 => format!("ALTER TABLE {table} ADD {column} {wider} DEFAULT '{value}'"),
        21 => format!("ALTER TABLE {table} ADD {column} {wider}"),
        22 => format!("ALTER TABLE {table} DROP {column}"),
        23 | 24 => format!("ALTER TABLE {table} RENAME {column} TO {other}"),
        25 => format!("ALTER TABLE {table} ALTER {column} TYPE {wider} USING ({column}::text || '0')::{wider}"),
        26 => format!("CREATE UNIQUE INDEX ON {table} ({column})"),
        27 => [
            format!("TRUNCATE {table}"),
            format!("DROP TABLE {table}"),
            format!("ALTER TABLE {table} ALTER {column} TYPE {wider}"),
        ][rng.usize(..3)]
        .clone(),
        _ => random_table(rng, &table, &[]),
    }
}

fn random_table(rng: &mut Rng, table: &str, narrow: &[(usize, &str)]) -> String {
    let columns: String = narrow.iter().map(|(kind, ty)| format!(", c{kind}_0 {ty}")).collect();
    match rng.u8(..3) {
        0 => format!("CREATE TABLE {table} (id int{columns}); ALTER TABLE {table} REPLICA IDENTITY FULL"),
        _ => format!("CREATE TABLE {table} (id int PRIMARY KEY{columns})"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_schemas_changes_and_ddl_end_equal() {
    let seeds = std::env::var("MIGHTYETL_TEST_SEEDS").map_or(6, |seeds| seeds.parse().unwrap());
    let check = async |seed: u64| {
        let mut rng = Rng::with_seed(seed);
        let narrow = [(0, "int"), (1, "varchar(9)"), (2, "numeric(9,1)"), (3, "real"), (4, "jsonb")];
        let tables: Vec<_> = (0..3).map(|table| random_table(&mut rng, &format!("t{table}"), &narrow)).collect();
        let pair = Pair::copied(&tables.join(";"), SchemaChanges::All).await;
        let session = Settings::parse(&pair.source.url()).unwrap().connect().await.unwrap();
        let mut history = Vec::new();
        for round in 0..4 {
            // Every other round is a backlog, whose definitions the catalog has left behind.
            let running = (round % 2 == 1).then(|| pair.pipeline().spawn());
            for _ in 0..60 {
                let statement = random_statement(&mut rng);
                history.extend(session.batch_execute(&statement).await.is_ok().then_some(statement));
                tokio::time::sleep(Duration::from_millis(if running.is_some() { 15 } else { 0 })).await;
            }
            let stopped = match running {
                Some(running) => running.stop().await.err().filter(|error| !error.is_transient()),
                None => None,
            };
            let context = format!("seed {seed}, round {round}, after\n{}", history.join(";\n"));
            if let Some(error) = stopped.or(pair.after("SELECT").await.err()) {
                panic!("{error}\n{context}");
            }
            assert_eq!(Pair::contents(&pair.target), Pair::contents(&pair.source), "{context}");
            history.push("-- caught up".into());
        }
    };
    for first in (0..seeds).step_by(3) {
        tokio::join!(check(first), check(first + 1), check(first + 2));
    }
}
