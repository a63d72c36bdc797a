//! Types, names, changes of definition, and tables that cannot be written to.

use super::*;

fn altered(table: &Table, alter: impl FnOnce(&mut Vec<Column>)) -> Arc<Table> {
    let mut table = table.clone();
    alter(&mut table.columns);
    Arc::new(table)
}

#[tokio::test]
async fn python_reads_each_type_and_its_filters_miss_no_row() {
    let list = Type::Array { element: Type::Int32.into(), delimiter: b',' };
    let columns = [
        ("id", Type::Int16),
        ("a b", Type::Text),
        ("sum", Type::Decimal(Some((38, 2)))),
        ("ratio", Type::Float64),
        ("day", Type::Date),
        ("local", Type::Timestamp { precision: 6 }),
        ("at", Type::TimestampTz { precision: 6 }),
        ("list", list),
        ("raw", Type::Bytes),
    ];
    let (lake, t) = (Lake::new(), table("größe 1/2", &columns, &[0]));
    let long = "é".repeat(200);
    let row = format!(
        "1,{long},123456789012345678901234567890123456.78,NaN,0001-01-01,9999-12-31 23:59:59.999999,\
         1969-12-31 23:59:59.000001+00,{{7}},\\x00ff"
    );
    let mut target = opened(lake.target()).await;
    commit(&mut target, &[batch(&t, &[(Op::Read, &row), (Op::Read, "2,-,-,-,-,-,-,-,-")])]).await.unwrap();
    commit(&mut target, &[batch(&t, &[(Op::Update, "1,?,?,?,?,?,?,?,?,3,?,?,?,?,?,?,?,?")])]).await.unwrap();
    let seen = lake.python(
        "t = DeltaTable('größe 1~2F2')
row = t.to_pyarrow_table(filters=[('id', '=', 3)]).to_pylist()[0]
print(len(t.to_pyarrow_table()), *row.values(), sep='|')
print([len(t.to_pyarrow_table(filters=[(c, '=', row[c])])) for c in ['a b', 'sum', 'day', 'local', 'at']])",
    );
    let expected = format!(
        "2|3|{long}|123456789012345678901234567890123456.78|nan|0001-01-01|9999-12-31 23:59:59.999999|\
         1969-12-31 23:59:59.000001+00:00|[7]|b'\\x00\\xff'\n[1, 1, 1, 1, 1]"
    );
    assert_eq!(seen, expected);
}

#[tokio::test]
async fn a_mirror_follows_its_sources_columns() {
    let (lake, mut t) = (Lake::new(), pairs("t"));
    commit(&mut opened(lake.target()).await, &[batch(&t, &[(Op::Read, "1,a")])]).await.unwrap();
    let files = lake.files("t").await;
    let mut step = async |alter: &dyn Fn(&mut Vec<Column>), changes: &[(Op, &str)]| {
        t = altered(&t, alter);
        let changes = [&[(Op::Schema, "")], changes].concat();
        commit(&mut opened(lake.target()).await, &[batch(&t, &changes)]).await?;
        Result::<_>::Ok(lake.rows("t").await)
    };
    let new = |name: &str, ty, id, backfill: Option<&str>| {
        let mut column = Column::new(name, ty);
        (column.id, column.backfill) = (Some(id), backfill.map(Into::into));
        column
    };

    let rows =
        step(&|it| it.push(new("at", Type::Timestamp { precision: 6 }, 3, None)), &[(Op::Insert, "2,b,-")]).await;
    assert_eq!(rows.unwrap(), ["1,a,-", "2,b,-"]);
    assert!(lake.files("t").await.is_superset(&files), "a column without a default rewrites nothing");
    let rows = step(&|it| it.push(new("n", Type::Decimal(Some((4, 2))), 4, Some("1.25"))), &[]).await;
    assert_eq!(rows.unwrap(), ["1,a,-,1.25", "2,b,-,1.25"]);
    let rename_and_widen = |it: &mut Vec<Column>| (it[0].ty, it[1].name) = (Type::Int64, "w".into());
    let rows = step(&rename_and_widen, &[(Op::Update, "2,?,?,?,5000000000,?,?,?")]).await;
    assert_eq!(rows.unwrap(), ["1,a,-,1.25", "5000000000,b,-,1.25"]);
    let rows = step(&|it| drop(it.remove(1)), &[(Op::Insert, "3,-,2.00")]).await;
    assert_eq!(rows.unwrap(), ["1,a,-,1.25", "3,-,-,2.00", "5000000000,b,-,1.25"]);
    let rows = step(&|it| it.push(new("w", Type::Bool, 5, Some("t"))), &[]).await;
    assert_eq!(rows.unwrap()[0], "1,true,-,1.25");

    // The source has rounded its values, so only a new copy will do.
    step(&|it| it[2].ty = Type::Decimal(Some((4, 1))), &[]).await.unwrap();
    let error = step(&|_| (), &[(Op::Ready, "")]).await.unwrap_err();
    assert!(error.cause().contains("from changes alone"), "{error}");
    let rows = step(&|_| (), &[(Op::Truncate, ""), (Op::Read, "1,-,1.3,f"), (Op::Ready, "")]).await;
    assert_eq!(rows.unwrap(), ["1,false,-,1.3"]);

    // Nor does a column that was left out for a while come back with its values.
    step(&|it| drop(it.pop()), &[(Op::Update, "1,-,1.4")]).await.unwrap();
    let error = step(&|it| it.push(new("w", Type::Bool, 5, None)), &[(Op::Ready, "")]).await.unwrap_err();
    assert!(error.cause().contains("from changes alone"), "{error}");
}

#[tokio::test]
async fn a_history_keeps_what_was_sent_under_each_definition() {
    let (lake, old) = (Lake::new(), table("t", &[("id", Type::Int32), ("v", Type::Int32)], &[0]));
    let retyped = altered(&old, |it| it[1].ty = Type::Date);
    let renamed = altered(&retyped, |it| it[1].name = "w".into());
    let mut target = opened(lake.target().mode(Mode::Append)).await;
    for (t, row) in [(old, "1,7"), (retyped, "2,2024-05-01"), (renamed, "3,2024-05-02")] {
        commit(&mut target, &[batch(&t, &[(Op::Insert, row)])]).await.unwrap();
    }
    let ends = |row: &String| format!("{} {}", row.split(",insert").next().unwrap(), row.rsplit(',').next().unwrap());
    assert_eq!(Vec::from_iter(lake.rows("t").await.iter().map(ends)), ["1,7 -", "2,2024-05-01 -", "3,- 2024-05-02"]);

    let as_mirror = commit(&mut opened(lake.target()).await, &[batch(&pairs("t"), &[(Op::Delete, "1,?")])]).await;
    assert!(as_mirror.unwrap_err().cause().contains("other `mode`"));
}

#[tokio::test]
async fn a_table_that_it_could_damage_is_refused() {
    let lake = Lake::new();
    lake.python(
        "rows = pa.table({'id': pa.array([1], pa.int32()), 'v': ['a']})
write_deltalake('parted', rows, partition_by=['v'])
write_deltalake('grows', rows, configuration={'delta.appendOnly': 'true'})
write_deltalake('feed', rows, configuration={'delta.enableChangeDataFeed': 'true'})
write_deltalake('typed', pa.table({'id': [1.5]}))
write_deltalake('checked', rows)
DeltaTable('checked').alter.add_constraint({'small': 'id < 9'})
write_deltalake('future', rows)
open('future/_delta_log/%020d.json' % 1, 'w').write('{\"protocol\":{\"minReaderVersion\":1,\"minWriterVersion\":7,\"writerFeatures\":[\"inCommitTimestamp\"]}}')",
    );
    for (name, cause) in [
        ("parted", "partitions"),
        ("grows", "appendOnly"),
        ("feed", "enableChangeDataFeed"),
        ("typed", "double"),
        ("checked", "delta.constraints.small"),
        ("future", "inCommitTimestamp"),
    ] {
        let mut target = opened(lake.target()).await;
        let error = commit(&mut target, &[batch(&pairs(name), &[(Op::Delete, "1,?")])]).await.unwrap_err();
        assert!(error.cause().contains(cause) && error.remedy().is_some() && !error.is_transient(), "{error}");
    }
    let twins = ["t", "T"].map(|name| batch(&pairs(name), &[(Op::Insert, "1,a")]));
    assert!(commit(&mut opened(lake.target()).await, &twins).await.unwrap_err().cause().contains("kept apart"));
}
