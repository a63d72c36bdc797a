//! Reading the Parquet that pyarrow and DuckDB write.

use mightyetl_connectors::file::{FileStep, FileTarget};
use mightyetl_core::testkit::check_source;
use mightyetl_core::{Context, Source, Type};

use super::*;

/// Runs Python in the folder.
pub(super) fn python(folder: &Folder, program: &str) -> String {
    mightyetl_test_servers::python(&format!(
        r#"
import os, datetime as dt, decimal, duckdb, pyarrow as pa, pyarrow.parquet as pq
os.chdir({:?})
db = duckdb.connect(config={{"autoinstall_known_extensions": False}})
def write(name, options={{}}, **columns): pq.write_table(pa.table(columns), name, **options)
{program}"#,
        folder.path("")
    ))
}

async fn read(folder: &Folder, name: &str) -> Result<Vec<String>> {
    rows(FileSource::new(folder.path(name))).await
}

async fn types(folder: &Folder, name: &str) -> Vec<Type> {
    let catalog = FileSource::new(folder.path(name)).open(&Context::new("test")).await.unwrap();
    catalog.tables[0].columns.iter().map(|column| column.ty.clone()).collect()
}

#[tokio::test]
async fn every_type_of_pyarrow_is_read_exactly() {
    let cases = [
        ("True, pa.bool_()", "t"),
        ("-128, pa.int8()", "-128"),
        ("2**32 - 1, pa.uint32()", "4294967295"),
        ("2**64 - 1, pa.uint64()", "18446744073709551615"),
        ("1.5, pa.float16()", "1.5"),
        ("0.1, pa.float32()", "0.1"),
        ("float('-inf'), pa.float64()", "-Infinity"),
        ("decimal.Decimal('-0.05'), pa.decimal128(5, 3)", "-0.050"),
        ("decimal.Decimal('9' * 50 + '.5'), pa.decimal256(60, 1)", &format!("{}.5", "9".repeat(50))),
        ("'', pa.string()", ""),
        ("'é', pa.large_string()", "é"),
        ("'a', pa.dictionary(pa.int8(), pa.string())", "a"),
        (r"b'\x00\xff', pa.binary()", r"\x00ff"),
        ("b'ab', pa.binary(2)", r"\x6162"),
        ("bytes(range(16)), pa.uuid()", "00010203-0405-0607-0809-0a0b0c0d0e0f"),
        ("'[1.0]', pa.json_()", "[1.0]"),
        ("None, pa.null()", "∅"),
        ("-719528, pa.date32()", "0001-01-01 BC"),
        ("86400000, pa.date64()", "1970-01-02"),
        ("3600500, pa.time32('ms')", "01:00:00.5"),
        ("1, pa.time64('ns')", "00:00:00.000000001"),
        ("-1, pa.timestamp('s')", "1969-12-31 23:59:59"),
        ("1, pa.timestamp('us', 'Asia/Tokyo')", "1970-01-01 00:00:00.000001+00"),
        ("-1, pa.timestamp('ns', 'UTC')", "1969-12-31 23:59:59.999999999+00"),
        ("-90000500, pa.duration('ms')", "-25:00:00.5"),
        ("['a b', None, 'NULL', ''], pa.list_(pa.string())", r#"{"a b",NULL,"NULL",""}"#),
        ("[], pa.large_list(pa.int32())", "{}"),
        ("[1], pa.list_view(pa.int32())", "{1}"),
        ("[[1], [], None], pa.list_(pa.list_(pa.int32()))", "[[1],[],null]"),
        (
            "{'a': [True], 'b': None}, pa.struct([('a', pa.list_(pa.bool_())), ('b', pa.string())])",
            r#"{"a":[true],"b":null}"#,
        ),
        (r#"[(1, 'x"')], pa.map_(pa.int32(), pa.string())"#, r#"{"1":"x\""}"#),
    ];
    let (folder, list) = (Folder::new(), cases.map(|(case, _)| format!("({case})")).join(","));
    let program = format!(
        "columns = {{str(n): pa.array([value, None], type) for n, (value, type) in enumerate([{list}])}}
for codec in ['none', 'snappy', 'gzip', 'lz4', 'zstd']: write(codec + '.parquet', {{'compression': codec}}, **columns)
write('fixed.parquet', v=pa.array([[1, 2], [3, None]], pa.list_(pa.int16(), 2)))"
    );
    python(&folder, &program);
    for codec in ["none", "snappy", "gzip", "lz4", "zstd"] {
        let rows = read(&folder, &format!("{codec}.parquet")).await.unwrap();
        let values = |row: &String| row.split('|').map(|it| it.split_once('=').unwrap().1.to_owned()).collect();
        let rows: Vec<Vec<_>> = rows.iter().map(values).collect();
        assert_eq!(rows, [cases.map(|(_, text)| text), cases.map(|_| "∅")]);
    }
    assert_eq!(read(&folder, "fixed.parquet").await.unwrap(), ["v={1,2}", "v={3,NULL}"]);
}

#[tokio::test]
async fn intervals_infinities_and_old_timestamps_are_not_altered() {
    let folder = Folder::new();
    python(
        &folder,
        r#"
db.execute("""copy (select interval '14 months 3 days 1.5 seconds' i, [interval '2 days'] l, 'infinity'::date d,
    '-infinity'::timestamp t, '{"a":1}'::json j, 'b'::enum('a', 'b') e) to 'duck.parquet'""")
int96 = {'use_deprecated_int96_timestamps': True, 'store_schema': False}
write('spark.parquet', int96, at=[dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31, 0, 0, 0, 5)])
write('impala.parquet', int96, at=pa.array([1001], pa.timestamp('ns')))
write('nanos-1.parquet', at=pa.array([1000], pa.timestamp('ns')))
write('nanos-2.parquet', at=pa.array([None] * 5000 + [10**9 + 10], pa.timestamp('ns')))"#,
    );
    let duck = r#"i=1 year 2 mons 3 days 00:00:01.5|l={"2 days"}|d=infinity|t=-infinity|j={"a":1}|e=b"#;
    assert_eq!(read(&folder, "duck.parquet").await.unwrap(), [duck]);
    assert_eq!(types(&folder, "duck.parquet").await[4..], [Type::Json, Type::Text]);
    let spark = ["at=0001-01-01 00:00:00", "at=9999-12-31 00:00:00.000005"];
    assert_eq!(read(&folder, "spark.parquet").await.unwrap(), spark);
    assert_eq!(read(&folder, "impala.parquet").await.unwrap(), ["at=1970-01-01 00:00:00.000001001"]);
    assert_eq!(types(&folder, "nanos-1.parquet").await, [Type::Timestamp { precision: 6 }]);
    assert_eq!(types(&folder, "nanos-*.parquet").await, [Type::Text]);
    assert_eq!(read(&folder, "nanos-2.parquet").await.unwrap()[5000], "at=1970-01-01 00:00:01.00000001");
}

#[tokio::test]
async fn files_make_one_table_that_resumes_from_any_row() {
    let folder = Folder::new();
    python(
        &folder,
        "
write('a-1.parquet', {'row_group_size': 2}, id=pa.array([1, 2, 3], pa.int16()), v=[None] * 3)
write('a-2.parquet', id=pa.array([], pa.int32()))
write('a-3.parquet', v=[True, False], id=[4, 5], late=['x', None])
write('b-1.parquet', id=[1])
write('b-2.parquet', id=['1'])
write('long.parquet', {'row_group_size': 2500}, n=range(6000), text=['é' * (n % 700) for n in range(6000)])",
    );
    let changes = check_source(async |_| || FileSource::new(folder.path("a-*.parquet"))).await;
    assert_eq!(changes.iter().filter(|change| change.op == Op::Read).count(), 5);
    assert_eq!(types(&folder, "a-*.parquet").await, [Type::Int64, Type::Bool, Type::Text]);
    assert_eq!(read(&folder, "a-*.parquet").await.unwrap()[2..4], ["id=3|v=∅|late=<unchanged>", "id=4|v=t|late=x"]);
    assert_says(read(&folder, "b-*.parquet").await, &["b-2.parquet", "another type", "column id"]);
    let long = (0..6000).map(|n| format!("n={n}|text={}", "é".repeat(n % 700)));
    assert!(read(&folder, "long.parquet").await.unwrap().into_iter().eq(long));

    let (records, recorder) = (FileSource::new(folder.write("keys.csv", "key\n1\n")), Recorder::default());
    let step = FileStep::new(folder.path("b-{{ key }}.parquet")).build().unwrap();
    Pipeline::new("test", records).transform(step).to(recorder.clone()).run().await.unwrap();
    assert_eq!(shown(&recorder), ["key=1|id=1"]);
}

#[tokio::test]
async fn what_cannot_be_read_is_refused_with_its_place() {
    let folder = Folder::new();
    python(
        &folder,
        "
write('bad.parquet', id=[1, 2, 3], doc=pa.array(['1', '{', '3'], pa.json_()))
write('other.parquet', id=[7, 2, 3], doc=pa.array(['1', '2', '3'], pa.json_()))
write('brotli.parquet', {'compression': 'brotli'}, id=[1])
pq.write_table(pa.table([[1], [2]], names=['a', 'a']), 'twice.parquet')",
    );
    let whole = fs::read(folder.path("bad.parquet")).unwrap();
    folder.write("cut.parquet", &whole[..whole.len() - 9]);
    folder.write("text.parquet", "id\n1\n");
    folder.write("a.parquet.gz", gzip(&whole));
    for (name, part) in [
        ("cut.parquet", "cannot read"),
        ("text.parquet", "as Parquet"),
        ("a.parquet.gz", "gzipped"),
        ("brotli.parquet", "Brotli"),
        ("twice.parquet", "two columns"),
    ] {
        assert_says(read(&folder, name).await, &[part]);
    }
    assert_says(rows(FileSource::new(folder.path("other.parquet")).max_record_bytes(1)).await, &["`max_record_bytes`"]);

    let run = || {
        let pipeline = Pipeline::new("test", FileSource::new(folder.path("bad.parquet")));
        pipeline.to(FileTarget::new(folder.path("out.csv"))).limits(|limits| limits.batch_rows = 1).run()
    };
    assert_says(run().await, &["JSON", "column doc", "bad.parquet, row 2"]);
    fs::rename(folder.path("other.parquet"), folder.path("bad.parquet")).unwrap();
    assert_says(run().await, &["has changed", "--again"]);
}
