//! MySQL's tables in the Postgres target.

use mightyetl_connectors::mysql::{Mode, MySqlSource, ZeroDates};
use mightyetl_core::{DeadLetters, ErrorKind, LetterFile, Pipeline};
use mightyetl_pg::{PgTarget, SchemaChanges};
use mightyetl_test_servers::{Database, Flavour, MySqlDatabase, Postgres, unique};

use crate::support::on_both;

fn copy(db: &MySqlDatabase, target: &Database) -> Pipeline {
    let source = MySqlSource::new(db.url()).mode(Mode::Copy).zero_dates(ZeroDates::Null);
    Pipeline::new(&unique("copy"), source).to(PgTarget::new(target.url()))
}

fn lines(target: &Database, query: &str) -> Vec<String> {
    let line =
        |row: Vec<Option<String>>| row.iter().map(|it| it.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join(" ");
    target.query(query).into_iter().map(line).collect()
}

/// A MySQL type, a value, the Postgres type, and the value there.
const TYPES: [[&str; 4]; 22] = [
    ["tinyint(1)", "2", "smallint", "2"],
    ["smallint unsigned", "65535", "integer", "65535"],
    ["mediumint", "-8388608", "integer", "-8388608"],
    ["int(10) unsigned zerofill", "42949", "bigint", "42949"],
    ["bigint unsigned", "18446744073709551615", "numeric(20,0)", "18446744073709551615"],
    ["decimal(30,4)", "-12345678901234567890.5", "numeric(30,4)", "-12345678901234567890.5000"],
    ["float", "1.5", "real", "1.5"],
    ["double", "0.1", "double precision", "0.1"],
    ["bit(5)", "b'101'", "bit(5)", "00101"],
    ["year", "2155", "smallint", "2155"],
    ["date", "'1000-01-01'", "date", "1000-01-01"],
    ["time(1)", "'-838:59:58.5'", "interval", "-838:59:58.5"],
    ["datetime(6)", "'9999-12-31 23:59:59.999999'", "timestamp(6) without time zone", "9999-12-31 23:59:59.999999"],
    ["timestamp", "'2024-05-01 10:00:00'", "timestamp(0) with time zone", "2024-05-01 10:00:00+00"],
    ["char(5) CHARSET latin1", "'€'", "character varying(5)", "€"],
    ["varchar(9)", r"'it''s \\😀'", "character varying(9)", r"it's \😀"],
    ["varchar(9)", "'NULL'", "character varying(9)", "NULL"],
    ["mediumtext", "('a')", "text", "a"],
    ["binary(3)", "x'ff00'", "bytea", r"\xff0000"],
    ["varbinary(3)", "x'ff0041'", "bytea", r"\xff0041"],
    ["enum('it''s','a,b')", "'a,b'", "text", "a,b"],
    ["set('a','b','c')", "'a,c'", "text", "a,c"],
];

#[tokio::test]
async fn every_type_arrives_whole_and_so_does_its_default() {
    on_both(async |db| {
        let columns =
            TYPES.iter().enumerate().map(|(at, [ty, value, ..])| format!("c{at} {ty} NOT NULL DEFAULT {value}"));
        db.execute(&format!("CREATE TABLE t ({}); INSERT INTO t () VALUES ()", columns.collect::<Vec<_>>().join(", ")));
        db.execute("CREATE TABLE empty_t LIKE t");
        let target = Postgres::shared().database();
        copy(&db, &target).run().await.unwrap();
        let types = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = 'public.t'::regclass AND attnum > 0 ORDER BY attnum";
        assert_eq!(lines(&target, types), TYPES.map(|it| it[2]));
        target.execute("INSERT INTO t DEFAULT VALUES; INSERT INTO empty_t DEFAULT VALUES");
        assert_eq!(lines(&target, "TABLE t UNION ALL TABLE empty_t"), vec![TYPES.map(|it| it[3]).join(" "); 3]);
    })
    .await;
}

#[tokio::test]
async fn keys_indexes_rules_and_numbering_are_carried() {
    on_both(async |db| {
        let long = "x".repeat(60);
        db.execute(&format!(
            "SET sql_mode = '';
            CREATE TABLE owners (id bigint unsigned AUTO_INCREMENT PRIMARY KEY, name varchar(20), bio text, doc json,
                made timestamp(3) NOT NULL DEFAULT CURRENT_TIMESTAMP(3), born date NOT NULL DEFAULT '0000-00-00',
                UNIQUE KEY name (name), KEY bio (bio(5), id DESC), FULLTEXT KEY words (bio));
            CREATE TABLE pets (id int AUTO_INCREMENT NOT NULL, owner bigint unsigned, name varchar(20), legs int,
                pairs int AS (legs DIV 2), UNIQUE KEY id (id), KEY name (name), KEY {long}1 (legs), KEY {long}2 (owner),
                CONSTRAINT owned FOREIGN KEY (owner) REFERENCES owners (id) ON DELETE CASCADE,
                CONSTRAINT sound CHECK (legs BETWEEN 0 AND 8 AND name <> 'it''s'));
            INSERT INTO owners (id, name, doc) VALUES (7, 'Ann', '{{\"a\": 1}}'); INSERT INTO pets (id, owner, legs) VALUES (3, 7, 4)"
        ));
        let target = Postgres::shared().database();
        let job = copy(&db, &target);
        let again = Pipeline::new(job.name(), MySqlSource::new(db.url()).mode(Mode::Copy).zero_dates(ZeroDates::Null));
        job.run().await.unwrap();
        let json = if db.flavour() == Flavour::MySql { "jsonb" } else { "json" };
        assert_eq!(lines(&target, "SELECT id, pg_typeof(doc), doc, born FROM owners"), [format!(r#"7 {json} {{"a": 1}} NULL"#)]);
        assert_eq!(lines(&target, "TABLE pets"), ["3 7 NULL 4 2"]);
        let indexes = r"SELECT regexp_replace(indexdef, 'CREATE |INDEX | ON .* btree|xxx+_\w+', '', 'g') COLLATE ucs_basic
            FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1";
        let expected = [
            "UNIQUE owners__name (name)",
            "UNIQUE owners_pkey (id)",
            "UNIQUE pets__id (id)",
            r#"owners__bio ("substring"(bio, 1, 5), id DESC)"#,
            "pets__ (legs)",
            "pets__ (owner)",
            "pets__name (name)",
        ];
        assert_eq!(lines(&target, indexes), expected);

        let cutover = again.to(PgTarget::new(target.url())).cutover().await.unwrap();
        assert!(cutover.is_safe(), "{cutover:?}");
        assert_eq!(target.value("INSERT INTO owners DEFAULT VALUES RETURNING id || ' ' || (made IS NOT NULL)"), "8 true");
        assert_eq!(target.value("INSERT INTO pets DEFAULT VALUES RETURNING id"), "4");
        assert!(target.try_query("INSERT INTO pets (legs) VALUES (9)").unwrap_err().contains("sound"));
        assert_eq!(target.value("DELETE FROM owners; SELECT count(*) FROM pets WHERE id = 3"), "0");
    })
    .await;
}

/// The server's catalog prints both labels as `?`.
#[tokio::test]
async fn an_emoji_in_a_label_survives_the_binlog() {
    on_both(async |db| {
        db.execute("CREATE TABLE t (id int PRIMARY KEY, e enum('?', '😀'), s set('😀', '?'))");
        let (target, name) = (Postgres::shared().database(), unique("labels"));
        for values in ["(1, 2, 3)", "(2, 2, 3), (3, 1, 1)"] {
            db.execute(&format!("INSERT INTO t VALUES {values}"));
            let job = Pipeline::new(&name, MySqlSource::new(db.url())).to(PgTarget::new(target.url()));
            job.until_caught_up().run().await.unwrap();
        }
        assert_eq!(lines(&target, "TABLE t ORDER BY id"), ["1 😀 😀,?", "2 😀 😀,?", "3 ? 😀"]);
    })
    .await;
}

/// M16.
#[tokio::test]
async fn a_nul_rejects_exactly_its_record() {
    on_both(async |db| {
        db.execute(
            r#"CREATE TABLE t (id int PRIMARY KEY, body text, doc json);
            INSERT INTO t VALUES (1, 'a', NULL), (2, CONCAT('secret', CHAR(0), 'b'), NULL), (3, 'c', '"\\\\u0000"'),
                (4, 'd', '"secret\\u0000"'), (5, 'e', NULL)"#,
        );
        let error = copy(&db, &Postgres::shared().database()).run().await.unwrap_err();
        assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("body")), "{error}");
        assert!(error.cause().contains("NUL") && !error.to_string().contains("secret"), "{error}");

        let (target, folder) = (Postgres::shared().database(), tempfile::tempdir().unwrap());
        let letters = folder.path().join("letters.jsonl");
        let job = copy(&db, &target).dead_letters(DeadLetters::new(LetterFile::new(&letters)).max_share(1.0));
        job.state(folder.path()).run().await.unwrap();
        // MariaDB's JSON is text, and so is the `json` that it becomes.
        let (kept, rejected) = if db.flavour() == Flavour::MySql { ("1 3 5", 2) } else { ("1 3 4 5", 1) };
        assert_eq!(lines(&target, "SELECT id FROM t ORDER BY id").join(" "), kept);
        let letters = std::fs::read_to_string(letters).unwrap();
        assert_eq!(letters.lines().filter(|letter| letter.contains("NUL")).count(), rejected, "{letters}");
    })
    .await;
}

#[tokio::test]
async fn changes_to_columns_and_keys_are_followed_as_far_as_allowed() {
    on_both(async |db| {
        db.execute("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, a varchar(2), b int); INSERT INTO t VALUES (1, 'x', 5)");
        let (target, name) = (Postgres::shared().database(), unique("follow"));
        let run = async |changes| {
            let job = Pipeline::new(&name, MySqlSource::new(db.url()));
            job.to(PgTarget::new(target.url()).schema_changes(changes)).until_caught_up().run().await
        };
        run(SchemaChanges::Additive).await.unwrap();
        db.execute(
            "ALTER TABLE t MODIFY id bigint unsigned AUTO_INCREMENT, MODIFY a varchar(9), ADD c int NOT NULL DEFAULT 7 AFTER id;
            INSERT INTO t VALUES (18446744073709551610, 8, 'longer', 6)",
        );
        run(SchemaChanges::Additive).await.unwrap();
        assert_eq!(lines(&target, "TABLE t ORDER BY id"), ["1 x 5 7", "18446744073709551610 longer 6 8"]);

        db.execute(
            "ALTER TABLE t RENAME COLUMN a TO z, DROP b, DROP PRIMARY KEY, ADD PRIMARY KEY (id, c);
            INSERT INTO t VALUES (1, 9, 'y')",
        );
        let error = run(SchemaChanges::Additive).await.unwrap_err();
        assert!(error.remedy().unwrap().contains(r#"DROP COLUMN "b""#), "{error}");
        run(SchemaChanges::All).await.unwrap();
        let rows = lines(&target, "SELECT id, c, z FROM t ORDER BY id, c");
        assert_eq!(rows, ["1 7 x", "1 9 y", "18446744073709551610 8 longer"]);
    })
    .await;
}
