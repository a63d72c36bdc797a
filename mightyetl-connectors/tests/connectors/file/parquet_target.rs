//! Writing Parquet.

use std::sync::Arc;

use mightyetl_connectors::file::FileTarget;
use mightyetl_core::testkit::{Contents, Guarantee, Script, check_target};
use mightyetl_core::{Batch, Cell, Column, Table, TableName, Type};

use super::parquet::python;
use super::target::{Rows, finite, script, table};
use super::*;

fn typed(types: impl IntoIterator<Item = Type>) -> Arc<Table> {
    let columns = types.into_iter().enumerate().map(|(n, ty)| Column::new(format!("c{n}"), ty));
    Arc::new(Table::new(TableName::new("", "t"), columns))
}

fn files(folder: &Folder) -> Vec<String> {
    let names = fs::read_dir(folder.path("")).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

#[tokio::test]
async fn pyarrow_and_duckdb_read_every_type_and_so_does_the_source() {
    let list = |element| Type::Array { element: Box::new(element), delimiter: b',' };
    let widest = format!("-{}.99", "9".repeat(36));
    let cases = [
        (Type::Bool, "t", "bool", "true"),
        (Type::Int16, "-32768", "int16", "-32768"),
        (Type::Int64, "9223372036854775807", "int64", "9223372036854775807"),
        (Type::Float32, "NaN", "float", "nan"),
        (Type::Float64, "0.1", "double", "0.1"),
        (Type::Decimal(Some((1, 0))), "-9", "decimal128(1, 0)", "-9"),
        (Type::Decimal(Some((38, 2))), &widest, "decimal128(38, 2)", &widest),
        (Type::Decimal(None), "NaN", "string", "NaN"),
        (Type::Money { scale: 2 }, "-0.50", "decimal128(19, 2)", "-0.50"),
        (Type::Text, "", "string", ""),
        (Type::Bytes, r"\x41ff", "binary", r"A\xFF"),
        (Type::Date, "0001-01-01", "date32[day]", "0001-01-01"),
        (Type::Time { precision: 6 }, "24:00:00", "string", "24:00:00"),
        (Type::Timestamp { precision: 6 }, "9999-12-31 23:59:59.999999", "timestamp[us]", "9999-12-31 23:59:59.999999"),
        (
            Type::TimestampTz { precision: 6 },
            "1969-12-31 23:59:59.5+00",
            "timestamp[us, tz=UTC]",
            "1969-12-31 23:59:59.5+00",
        ),
        (list(Type::Int32), "{1,NULL}", "list<element: int32>", "[1, NULL]"),
    ];
    let (folder, t, mut batch) = (Folder::new(), typed(cases.iter().map(|case| case.0.clone())), Batch::new("log"));
    batch.push(Op::Read, &t, 1, cases.iter().map(|case| case.1)).unwrap();
    batch.push(Op::Read, &t, 2, cases.iter().map(|_| Cell::Null)).unwrap();
    let source = Rows { script: Script(vec![batch]), finishes: true };
    Pipeline::new("test", source).to(FileTarget::new(folder.path("a.parquet"))).run().await.unwrap();

    let seen = python(
        &folder,
        r#"
db.execute("set timezone = 'UTC'")
rows = db.execute("select columns(*)::varchar from 'a.parquet'").fetchall()
for type, value, null in zip(pq.read_table('a.parquet').schema.types, *rows): print(type, value, null, sep='|')"#,
    );
    let expected: Vec<_> = cases.iter().map(|(.., ty, value)| format!("{ty}|{value}|None")).collect();
    assert_eq!(seen.lines().collect::<Vec<_>>(), expected);
    let written = cases.iter().enumerate().map(|(n, case)| format!("c{n}={}", case.1)).collect::<Vec<_>>().join("|");
    assert_eq!(rows(FileSource::new(folder.path("a.parquet"))).await.unwrap()[0], written);
}

#[tokio::test]
async fn rows_appear_at_the_end_and_once_after_a_kill() {
    let (folder, old, new) = (Folder::new(), table("t", &["id"]), table("t", &["v", "id"]));
    let changes: [(_, _, &[&str]); 3] =
        [(Op::Read, &old, &["1"]), (Op::Read, &old, &["é"]), (Op::Read, &new, &["x", "3"])];
    let target = || FileTarget::new(folder.path("a.parquet"));
    assert_says(finite(&changes[..2], false, target()).run().await, &["interrupted"]);
    assert!(files(&folder).is_empty());

    // What a later release has to go on from.
    let (spool, stored) =
        (".a.parquet.mightyetl/1.partial", "mightyetl spool 1\n\x01\0\0\0\x01\0\0\x001\x01\0\0\0\x02\0\0\0é");
    assert_eq!(folder.read(spool), stored);
    assert!(folder.read(".a.parquet.mightyetl/ledger.json").contains(r#""header":["[\"id\",\"Text\"]"]"#));
    folder.write(spool, format!("{stored}\x01\0\0\0half a ro"));
    folder.write(".a.parquet.mightyetl/2.partial", "PAR1 and half a file");

    finite(&changes, true, target()).run().await.unwrap();
    let read = || rows(FileSource::new(folder.path("a.parquet")));
    assert_eq!(read().await.unwrap(), ["id=1|v=∅", "id=é|v=∅", "id=3|v=x"]);
    assert!(!folder.path(spool).exists());
    finite(&[(Op::Schema, &old, &[])], true, target()).again().run().await.unwrap();
    assert!(read().await.unwrap().is_empty());
    finite(&[], true, target()).again().run().await.unwrap();
    assert!(read().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_value_or_type_that_the_file_cannot_hold_is_refused() {
    let (folder, dates, texts) = (Folder::new(), typed([Type::Date]), typed([Type::Text]));
    let target = |name| FileTarget::new(folder.path(name));
    let infinite: [(_, _, &[&str]); 1] = [(Op::Read, &dates, &["infinity"])];
    assert_says(finite(&infinite, true, target("a.parquet")).run().await, &["infinity", "column c0", "`cast`"]);
    let stream = |name| Pipeline::new("test", script(&infinite)).to(target(name)).run();
    assert_says(stream("{{ table }}.parquet").await, &["infinity", "column c0"]);
    assert_says(stream("b.parquet").await, &["{{ table }}"]);
    let retyped: [(_, _, &[&str]); 2] = [(Op::Read, &dates, &["2024-05-01"]), (Op::Read, &texts, &["x"])];
    assert_says(finite(&retyped, true, target("c.parquet")).run().await, &["a column changes", "column c0"]);
    assert!(files(&folder).is_empty());
}

#[tokio::test]
async fn a_stream_is_written_exactly_once() {
    let folder = Folder::new();
    let make = |name: &str| FileTarget::new(folder.path(&format!("{name}/{{{{ table }}}}.parquet")));
    let read = async |name: &str| {
        let recorder = Recorder::default();
        let source = FileSource::new(folder.path(&format!("{name}/*.parquet")));
        if let Err(error) = Pipeline::new("read", source).to(recorder.clone()).run().await {
            assert!(error.cause().starts_with("no file matches"), "{error}");
        }
        let rows = recorder.changes().into_iter().filter(|change| change.op == Op::Read);
        Contents::Changes(
            rows.map(|row| (row.after[0].as_ref().unwrap().parse().unwrap(), row.after[1].clone())).collect(),
        )
    };
    check_target(Guarantee::ExactlyOnce, make, read).await;
}

#[tokio::test]
async fn a_streams_files_keep_every_kind_of_change_in_order() {
    let (folder, old, new) = (Folder::new(), table("t", &["id"]), table("t", &["id", "v"]));
    let (mut first, mut second) = (Batch::new("log"), Batch::new("log"));
    first.push(Op::Insert, &old, 1, ["1"]).unwrap();
    first.push(Op::Update, &new, 2, ["1".into(), Cell::Unchanged, "2".into(), Cell::Unchanged]).unwrap();
    first.push(Op::Delete, &old, 3, ["2"]).unwrap();
    second.push(Op::Truncate, &old, 4, [""; 0]).unwrap();
    let target = FileTarget::new(folder.path("{{ table }}.parquet"));
    Pipeline::new("test", Script(vec![first, second])).to(target).run().await.unwrap();
    assert_eq!(files(&folder).len(), 4);
    let seen = python(
        &folder,
        "for name in sorted(os.listdir())[1:]:
    print(*(pq.read_table(name).to_pylist()[0].get(it, '-') for it in ['_op', 'id', 'v', '_before', '_unchanged']))",
    );
    let expected = [
        "insert 1 - None None",
        r#"update 2 None {"id":"1"} ["v"]"#,
        "delete 2 - None None",
        "truncate None - None None",
    ];
    assert_eq!(seen.lines().collect::<Vec<_>>(), expected);
}
