//! The `sqlite` target.

use std::sync::Arc;

use mightyetl_connectors::sqlite::SqliteTarget;
use mightyetl_core::testkit::{Contents, Guarantee, Script, check_target};
use mightyetl_core::{Cell, Column, ErrorKind, ExistingRows, Table, TableName, Transaction, Type};
use mightyetl_pg::PgSource;

use super::*;

fn table(columns: &[(&str, Type)], key: &[usize]) -> Arc<Table> {
    let columns = columns.iter().map(|(name, ty)| Column::new(*name, ty.clone()));
    Arc::new(Table::new(TableName::new("", "t"), columns).with_key(key.iter().copied()))
}

/// Cells are between commas, with `-` for NULL and `?` for unchanged.
fn batch(table: &Arc<Table>, overlaps_copy: bool, changes: &[(Op, &str)]) -> Batch {
    let (mut batch, mut transaction) = (Batch::new("log"), Transaction::default());
    transaction.overlaps_copy = overlaps_copy;
    batch.begin(transaction);
    for (offset, &(op, cells)) in (1..).zip(changes) {
        let cells = cells.split_terminator(',').map(|cell| match cell {
            "-" => Cell::Null,
            "?" => Cell::Unchanged,
            text => Cell::Value(text),
        });
        batch.push(op, table, offset, cells).unwrap();
    }
    batch
}

async fn load(db: &Db, existing_rows: ExistingRows, batch: Batch) -> Result<()> {
    let target = SqliteTarget::new(db.path()).existing_rows(existing_rows);
    Pipeline::new("job", Script(vec![batch])).to(target).run().await.map(drop)
}

fn pairs(db: &Db) -> Vec<String> {
    db.texts("SELECT id || ' ' || ifnull(v, '-') FROM t ORDER BY 1")
}

#[tokio::test]
async fn it_passes_the_kit() {
    let folder = tempfile::tempdir().unwrap();
    let read = async |name: &str| {
        let db = Connection::open(folder.path().join(name)).unwrap();
        let Ok(mut rows) = db.prepare(&format!("SELECT id, value FROM \"kit.{name}\"")) else {
            return Contents::Rows(Default::default());
        };
        Contents::Rows(rows.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap).collect())
    };
    check_target(Guarantee::ExactlyOnce, |name| SqliteTarget::new(folder.path().join(name)), read).await;
}

#[tokio::test]
async fn it_follows_a_postgres_database() {
    let source = Db::postgres(
        "CREATE TABLE t (id int PRIMARY KEY, v text, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, 'a', repeat('x', 9000)), (2, 'b', ''), (3, 'c', '');
        CREATE TABLE loose (n numeric, v text); ALTER TABLE loose REPLICA IDENTITY FULL;
        INSERT INTO loose VALUES (1.0, NULL), (1.0, NULL), (1.00, NULL), (2, 'b')",
    );
    let (Db::Postgres(server), copy) = (&source, Db::sqlite("")) else { unreachable!() };
    let rows = "SELECT id || v || length(big) FROM t UNION ALL SELECT n || coalesce(v, '-') FROM loose";
    for (change, query) in [
        ("", rows),
        (
            "UPDATE t SET id = 9, v = 'moved' WHERE id = 1; DELETE FROM t WHERE id = 2;
            DELETE FROM loose WHERE ctid = '(0,1)'; UPDATE loose SET v = 'c' WHERE n::text = '1.00'",
            rows,
        ),
        (
            "ALTER TABLE t ADD w int DEFAULT 7; UPDATE t SET w = 8 WHERE id = 3; TRUNCATE loose",
            "SELECT id || v || w FROM t UNION ALL SELECT 'left' FROM loose",
        ),
        ("ALTER TABLE t RENAME v TO u; INSERT INTO t VALUES (4, 'd')", "SELECT id || u FROM t"),
    ] {
        source.execute(change);
        let job = Pipeline::new(server.name(), PgSource::new(source.url())).to(SqliteTarget::new(copy.path()));
        job.until_caught_up().run().await.unwrap();
        let [mut expected, mut found] = [&source, &copy].map(|db| db.texts(query));
        expected.sort();
        found.sort();
        assert_eq!(found, expected, "after {change}");
    }
}

#[tokio::test]
async fn changes_that_overlap_a_copy_converge() {
    let db = Db::sqlite("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c'), (4, 'd')");
    let changes = [
        (Op::Insert, "1,new"),
        (Op::Update, "2,?,3,?"),
        (Op::Update, "4,?,5,?"),
        (Op::Update, "6,?,7,g"),
        (Op::Update, "8,?"),
        (Op::Delete, "9,?"),
    ];
    let table = table(&[("id", Type::Int32), ("v", Type::Text)], &[0]);
    load(&db, ExistingRows::Refuse, batch(&table, true, &changes)).await.unwrap();
    assert_eq!(pairs(&db), ["1 new", "3 c", "5 d", "7 g"]);
    assert_eq!(db.texts("SELECT tbl_name FROM sqlite_schema WHERE name LIKE 'mightyetl t %'"), ["t"]);
}

#[tokio::test]
async fn rows_that_are_there_stay_unless_told_otherwise() {
    let table = table(&[("V", Type::Text), ("ID", Type::Text)], &[]);
    for (existing_rows, row, expected) in [
        (ExistingRows::Refuse, "c,3", Err("already has rows")),
        (ExistingRows::Append, "c,3", Ok(&["1 a", "2 b", "3 c"][..])),
        (ExistingRows::Append, "c,2", Err("UNIQUE")),
        (ExistingRows::Upsert, "c,2", Ok(&["1 a", "2 c"])),
        (ExistingRows::Replace, "c,3", Ok(&["3 c"])),
    ] {
        let db = Db::sqlite(
            "CREATE TABLE T (id integer PRIMARY KEY ON CONFLICT REPLACE, v text, own DEFAULT 5 NOT NULL);
            INSERT INTO t (id, v) VALUES (1, 'a'), (2, 'b')",
        );
        let loaded = load(&db, existing_rows, batch(&table, false, &[(Op::Read, row)])).await;
        assert_eq!(pairs(&db), expected.unwrap_or(&["1 a", "2 b"]));
        assert_eq!(loaded.is_ok(), expected.is_ok());
        assert!(loaded.err().zip(expected.err()).is_none_or(|(error, cause)| error.cause().contains(cause)));
    }
}

#[tokio::test]
async fn a_value_is_stored_as_it_is_or_rejected() {
    for (declared, ty, text, stored) in [
        ("INTEGER", Type::Text, "42", Some("42")),
        ("INTEGER", Type::Text, "007", None),
        ("STRING", Type::Text, "12e3", None),
        ("STRING", Type::Text, "1.10", None),
        ("DATE", Type::Date, "2024-05-01", Some("'2024-05-01'")),
        ("DECIMAL(5, 2)", Type::Decimal(None), "1.50", Some("1.5")),
        ("NUMERIC", Type::Decimal(None), "9007199254740993.00", Some("9007199254740993")),
        ("NUMERIC", Type::Decimal(None), "0.12345678901234567890", None),
        ("INTEGER", Type::Decimal(None), "18446744073709551616", None),
        ("REAL", Type::Int64, "9007199254740993", None),
        ("REAL", Type::Float64, "NaN", Some("'NaN'")),
        ("", Type::Decimal(None), "1.50", Some("'1.50'")),
        ("TEXT", Type::Bytes, r"\x00ff", Some("X'00FF'")),
    ] {
        let db = Db::sqlite(&format!("CREATE TABLE t (v {declared})"));
        let loaded =
            load(&db, ExistingRows::Refuse, batch(&table(&[("v", ty)], &[]), false, &[(Op::Read, text)])).await;
        assert_eq!(db.texts("SELECT quote(v) FROM t"), Vec::from_iter(stored), "{text} as {declared}");
        assert_eq!(loaded.err().map(|error| error.kind()), stored.is_none().then_some(ErrorKind::Record));
    }
}

#[tokio::test]
async fn a_missing_key_is_not_made_up() {
    let rows = batch(&table(&[("id", Type::Int64), ("v", Type::Text)], &[0]), false, &[(Op::Read, "-,a")]);
    assert_eq!(load(&Db::sqlite(""), ExistingRows::Refuse, rows).await.unwrap_err().kind(), ErrorKind::Record);
}

#[tokio::test]
async fn check_peek_and_remove_create_nothing_and_keep_the_rows() {
    let (db, job) = (Db::Sqlite(tempfile::tempdir().unwrap()), Context::new("job"));
    let target = SqliteTarget::new(db.path());
    assert!(target.check(&job).await.is_empty() && target.peek(&job).await.unwrap().is_none());
    assert!(target.remove(&job).await.unwrap().is_empty() && !db.path().exists());
    assert!(SqliteTarget::new(db.path().join("a.db")).check(&job).await[0].cause().contains("does not exist"));

    let rows = batch(&table(&[("id", Type::Int64), ("v", Type::Text)], &[0]), false, &[(Op::Read, "1,a")]);
    load(&db, ExistingRows::Refuse, rows).await.unwrap();
    assert!(target.peek(&job).await.unwrap().unwrap().is_finished());
    db.execute("UPDATE mightyetl_checkpoints SET format = 2");
    assert!(target.peek(&job).await.unwrap_err().cause().contains("format 2"));
    assert_eq!(target.remove(&job).await.unwrap().len(), 1);
    assert!(target.peek(&job).await.unwrap().is_none());
    assert_eq!(pairs(&db), ["1 a"]);
}

#[tokio::test]
async fn strings_among_values_of_other_types_lose_their_quotes() {
    let (db, table) = (Db::sqlite(""), table(&[("id", Type::Int32), ("v", Type::Json)], &[0]));
    let rows = batch(&table, false, &[(Op::Read, "1,\"A1\""), (Op::Read, "2,7")]);
    load(&db, ExistingRows::Refuse, rows).await.unwrap();
    assert_eq!(pairs(&db), ["1 A1", "2 7"]);
}
