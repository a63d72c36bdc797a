//! DDL, which commits by itself, beside rows that must not.

use mightyetl_connectors::mysql::SchemaChanges;
use mightyetl_core::structure::{Index, Native, Structure};
use mightyetl_core::{Checkpoint, Context, Offset, Target};

use super::*;
use crate::support::on_both;

fn column(id: u32, name: &str, declared: &str) -> Column {
    let mut column = Column::new(name, Type::Text);
    (column.id, column.declared_type) = (Some(id), declared.into());
    column
}

fn unfinished(mut batch: Batch) -> Batch {
    batch.set_mid_transaction(true);
    batch
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_changes_inside_a_transaction_commits_no_part_of_it() {
    let mut added = column(3, "b", "text");
    (added.backfill, added.default) = (Some("it's old".into()), Some("'new'::text".into()));
    let old = table_of([column(2, "a", "character varying(1)")]);
    let new = table_of([column(2, "a", "character varying(3)"), added]);
    let batches = [
        batch(&old, 1, &[(Op::Insert, "1,a")]),
        unfinished(batch(&old, 2, &[(Op::Insert, "2,a")])),
        batch(&new, 3, &[(Op::Schema, ""), (Op::Insert, "3,abc,null")]),
    ];
    on_both(async |db| {
        play(&batches, &db).await.unwrap();
        db.execute("INSERT INTO t (id) VALUES (4)");
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,a,it's old", "2,a,it's old", "3,abc,null", "4,null,new"]);

        let mut target = MySqlTarget::new(db.url());
        db.execute("DROP TABLE t");
        target.open(&Context::new("by hand")).await.unwrap();
        target.write(&batches[1]).await.unwrap();
        assert!(target.write(&batches[2]).await.unwrap_err().is_transient());
        assert!(rows(&db, "SELECT b FROM t").is_empty());
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renamed_column_stops_with_its_statement_or_is_followed() {
    let old = table_of([column(2, "a", "text"), column(3, "b", "text")]);
    let new = table_of([column(2, "c", "text")]);
    let batches = [
        batch(&old, 1, &[(Op::Insert, "1,a,b")]),
        unfinished(batch(&old, 2, &[(Op::Insert, "2,a,b")])),
        batch(&new, 3, &[(Op::Insert, "3,c")]),
    ];
    on_both(async |db| {
        let error = play(&batches, &db).await.unwrap_err();
        assert_says(&error, "dropped or renamed", "RENAME COLUMN `a` TO `c`");
        obey(&error, &db);
        play(&batches, &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT *, c FROM t"), ["1,a,a", "2,a,a", "3,c,c"]);
    })
    .await;
    on_both(async |db| {
        run(script(&batches, MySqlTarget::new(db.url()).schema_changes(SchemaChanges::All))).await.unwrap();
        assert_eq!(rows(&db, "SELECT *, c FROM t"), ["1,a,a", "2,a,a", "3,c,c"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_table_stops_with_its_statement_or_is_followed() {
    let mut last = batch(&table(), 2, &[(Op::Insert, "2,a,b"), (Op::Drop, "")]);
    extend(&mut last, &table_of([]), 4, &[(Op::Schema, ""), (Op::Insert, "7")]);
    let batches = [unfinished(batch(&table(), 1, &[(Op::Insert, "1,a,b")])), last];
    on_both(async |db| {
        obey(&play(&batches, &db).await.unwrap_err(), &db);
        play(&batches, &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), ["7"]);
    })
    .await;
    on_both(async |db| {
        run(script(&batches, MySqlTarget::new(db.url()).schema_changes(SchemaChanges::All))).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), ["7"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_inferred_type_follows_later_values() {
    let typed = |a, b| table_of([Column::new("a", a), Column::new("b", b)]);
    let batches = [
        batch(&typed(Type::Text, Type::Text), 1, &[(Op::Read, "1,null,x")]),
        batch(&typed(Type::Int64, Type::Text), 2, &[(Op::Read, "2,5,7")]),
        batch(&typed(Type::Decimal(None), Type::Json), 3, &[(Op::Read, "3,1.50,7")]),
    ];
    on_both(async |db| {
        play(&batches, &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,null,\"x\"", "2,5,\"7\"", "3,1.50,7"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_table_fits_the_row_size_limit() {
    let lengths = (0..120)
        .map(|id| column(id, &format!("c{id}"), ["character varying(60)", "character varying(900)"][id as usize % 2]));
    let row = format!("1{}", format!(",{}", "😀".repeat(60)).repeat(120));
    let batches = [batch(&table_of(lengths), 1, &[(Op::Read, &row)])];
    on_both(async |db| {
        play(&batches, &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), [&*row]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_cannot_take_the_rows_is_refused() {
    on_both(async |db| {
        let rows = [batch(&table(), 1, &[(Op::Read, "1,a,b")])];
        db.execute("CREATE TABLE t (id int PRIMARY KEY, a text) ENGINE = MyISAM");
        assert_says(&play(&rows, &db).await.unwrap_err(), "MyISAM", "ENGINE = InnoDB");
        db.execute("ALTER TABLE t ENGINE = InnoDB");
        let error = play(&rows, &db).await.unwrap_err();
        assert_says(&error, "lacks a column", "ADD COLUMN `b`");
        obey(&error, &db);

        let namesake = Arc::new(Table::new(TableName::new("other", "t"), table().columns.clone()));
        let error = play(&[rows[0].clone(), batch(&namesake, 2, &[(Op::Read, "2,a,b")])], &db).await.unwrap_err();
        assert_says(&error, "would share the target's table t with s.t", "rename");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_table_is_truncated_for_a_new_copy_and_gets_its_indexes_back() {
    let mut table = Table::clone(&table());
    let mut structure = Structure::default();
    structure.indexes.push(Index::new("by_a", false, "USING btree (a)"));
    table.structure = structure.into();
    let table = Arc::new(table);
    let mut wipe = Batch::new("log");
    extend(&mut wipe, &table, 3, &[(Op::Truncate, ""), (Op::Read, "2,a,b")]);
    let batches =
        [batch(&table, 1, &[(Op::Read, "1,a,b"), (Op::Ready, "")]), wipe, batch(&table, 5, &[(Op::Ready, "")])];
    on_both(async |db| {
        let (mut target, mut at) = (MySqlTarget::new(db.url()), Checkpoint::default());
        target.open(&Context::new("p")).await.unwrap();
        for (step, (batch, indexes)) in batches.iter().zip([2, 1, 2]).enumerate() {
            target.write(batch).await.unwrap();
            if step == 1 {
                assert_eq!(db.value("SELECT count(*) FROM t"), "0");
            }
            at.set("log".into(), Some(Offset::from(step as u64).into()));
            target.commit(&at).await.unwrap().await.unwrap();
            assert_eq!(db.query("SHOW INDEX FROM t").len(), indexes);
            if step == 0 {
                db.execute(
                    "INSERT INTO t (id) WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 225)
                    SELECT a.i * 1000 + b.i FROM n a, n b",
                );
            }
        }
        assert_eq!(rows(&db, "SELECT * FROM t"), ["2,a,b"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_default_that_the_server_refuses_is_left_out() {
    let with_default = |name: &str, default: &str| {
        let (mut column, mut native) = (Column::new(name, Type::Text), Native::default());
        (native.column_type, native.default) = ("varchar(9)".into(), Some(default.into()));
        column.native = Some(native.into());
        column
    };
    let table = table_of([with_default("a", "(no_such_function())"), with_default("b", "'kept'")]);
    on_both(async |db| {
        play(&[batch(&table, 1, &[(Op::Read, "1,a,b")])], &db).await.unwrap();
        db.execute("INSERT INTO t (id) VALUES (2)");
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,a,b", "2,null,kept"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_key_waits_for_the_older_rows_that_break_it() {
    let keyed =
        |key: &[usize]| Arc::new(Table::new(table().name.clone(), table().columns.clone()).with_key(key.to_vec()));
    let first = batch(&keyed(&[]), 1, &[(Op::Insert, "1,a,x"), (Op::Insert, "1,a,x")]);
    let mut second = batch(&keyed(&[]), 3, &[(Op::Insert, "1,a,x"), (Op::Delete, "1,a,x"), (Op::Delete, "1,a,x")]);
    extend(&mut second, &keyed(&[0]), 6, &[(Op::Schema, ""), (Op::Insert, "2,b,x")]);
    // The target's rows would allow this key, and those that are still to come before it do not.
    let numbers = |key| {
        let columns = ["id", "n"].map(|name| Column::new(name, Type::Int32));
        Arc::new(Table::new(TableName::new("s", "u"), columns).with_key([key]))
    };
    let third = batch(&numbers(0), 8, &[(Op::Insert, "1,5")]);
    let fourth = unfinished(batch(&numbers(0), 9, &[(Op::Insert, "2,5"), (Op::Update, "2,6")]));
    let fifth = batch(&numbers(1), 11, &[(Op::Schema, ""), (Op::Insert, "2,7")]);
    let batches = [first, second, third, fourth, fifth];
    on_both(async |db| {
        assert!(play(&batches, &db).await.unwrap().rows_missing.is_empty());
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,a,x", "2,b,x"]);
        assert_eq!(rows(&db, "SELECT * FROM u"), ["1,5", "2,6", "2,7"]);
        let indexes = "SELECT table_name, index_name, column_name FROM information_schema.statistics
            WHERE table_schema = database() AND table_name IN ('t', 'u')";
        assert_eq!(rows(&db, indexes), ["t,PRIMARY,id", "u,PRIMARY,n"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn older_rows_get_a_new_column_s_value_whatever_it_holds() {
    const TEXT: &str = "é😀\\n'\n\"%_\\";
    let filled = |mut column: Column, value: &str| {
        column.backfill = Some(value.into());
        column
    };
    let (long, short) = (filled(column(2, "a", "text"), TEXT), filled(column(3, "b", "character varying(20)"), TEXT));
    let endless = filled(Column::new("until", Type::Date), "infinity");
    let new = table_of([long, short, endless]);
    let batches = [batch(&table_of([]), 1, &[(Op::Insert, "1")]), batch(&new, 2, &[(Op::Insert, "2,a,b,null")])];
    on_both(async |db| {
        obey(&play(&batches, &db).await.unwrap_err(), &db);
        play(&batches, &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), [&format!("1,{TEXT},{TEXT},infinity"), "2,a,b,null"]);
    })
    .await;
    on_both(async |db| {
        play(&batches[1..], &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), ["2,a,b,null"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn texts_become_json_also_within_their_batch() {
    let mut mixed = batch(&table_of([Column::new("a", Type::Text)]), 1, &[(Op::Read, "1,7")]);
    extend(&mut mixed, &table_of([Column::new("a", Type::Json)]), 2, &[(Op::Read, "2,7")]);
    on_both(async |db| {
        play(std::slice::from_ref(&mixed), &db).await.unwrap();
        assert_eq!(rows(&db, "SELECT * FROM t"), ["1,\"7\"", "2,7"]);
    })
    .await;
}
