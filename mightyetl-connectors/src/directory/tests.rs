use std::sync::Arc;

use mightyetl_core::value::Verb;
use mightyetl_core::{Batch, Cell, Column, Op, Result, Table, TableName, Type};

use super::{Action, Entry, EntryRows, RowEntries};

fn shown(entry: &Entry) -> String {
    let former = entry.former_dn.iter().map(|former| format!(" from {former}"));
    let attributes = entry.attributes().map(|attribute| {
        let values: Vec<_> = attribute.values().map(|value| value.escape_ascii().to_string()).collect();
        format!(" {} {}[{}]", attribute.verb.as_str(), attribute.name, values.join("|"))
    });
    format!("{:?} {}{}", entry.action, entry.dn, former.chain(attributes).collect::<String>())
}

fn entry_of(op: Op, columns: &[(&str, Type)], key: usize, cells: &[Cell<'_>]) -> Result<String> {
    let columns = columns.iter().map(|(name, ty)| Column::new(*name, ty.clone()));
    let table = Arc::new(Table::new(TableName::new("", "t"), columns).with_key([key]));
    let (mut batch, mut entry) = (Batch::new("log"), Entry::default());
    batch.push(op, &table, 1, cells.iter().copied())?;
    RowEntries::default().read(batch.iter().next().unwrap(), &mut entry).map(|()| shown(&entry))
}

#[test]
fn values_get_the_spelling_of_ldap() {
    let array = Type::Array { element: Box::new(Type::Text), delimiter: b',' };
    for (name, ty, text, expected) in [
        ("a", Type::Bool, "t", "TRUE"),
        ("a", Type::Date, "2020-10-10", "20201010000000Z"),
        ("a", Type::TimestampTz { precision: 6 }, "2024-05-01 10:00:00.5+02", "20240501080000.5Z"),
        ("a", Type::Bytes, r"\x00ff", r"\x00\xff"),
        ("a", Type::Json, r#"["x", 1.50, null, false, ""]"#, "x|1.50|FALSE"),
        ("a", Type::Text, "", ""),
        ("a", array.clone(), r#"{x,NULL,"","y z"}"#, "x|y z"),
        ("member", array, r#"{cn=x,""}"#, "cn=x|"),
    ] {
        let entry = entry_of(Op::Read, &[("DN", Type::Text), (name, ty)], 0, &["dc=x".into(), text.into()]);
        assert_eq!(entry.unwrap(), format!("Read dc=x replace {name}[{expected}]"));
    }
    let endless = entry_of(Op::Read, &[("dn", Type::Text), ("a", Type::Date)], 0, &["dc=x".into(), "infinity".into()]);
    assert!(endless.unwrap_err().cause().contains("1 to 9999"));
}

#[test]
fn a_former_name_is_never_guessed() {
    let columns = [("dn", Type::Text), ("id", Type::Int32)];
    let update =
        |key, cells: &[&str]| entry_of(Op::Update, &columns, key, &Vec::from_iter(cells.iter().map(|&it| it.into())));
    assert_eq!(update(0, &["dc=b", "1"]).unwrap(), "Modify dc=b replace id[1]");
    assert_eq!(update(1, &["dc=a", "1", "dc=b", "1"]).unwrap(), "Modify dc=b from dc=a replace id[1]");
    assert!(update(1, &["dc=b", "1"]).unwrap_err().cause().contains("did not send"));
    assert!(entry_of(Op::Delete, &columns, 1, &[Cell::Unchanged, "1".into()]).is_err());
}

#[test]
fn a_table_that_cannot_hold_entries_is_refused() {
    for (names, cause) in
        [(["a", "b", "c"], "no column `dn`"), (["dn", "a b", "c"], "no attribute"), (["dn", "cn", "CN"], "two")]
    {
        let table = Table::new(TableName::default(), names.map(|name| Column::new(name, Type::Text)));
        assert!(RowEntries::check(&table).unwrap_err().cause().contains(cause), "{cause}");
    }
}

#[test]
fn single_values_change_in_order_and_leave_their_cell_alone() {
    let (mut entry, mut rows, mut batch) = (Entry::default(), EntryRows::new(TableName::default()), Batch::new("log"));
    entry.start(Action::Modify, "cn=g");
    let parts: [(_, _, &[u8]); 4] = [
        (Verb::Delete, "member", b"cn=a"),
        (Verb::Replace, "o", b"x"),
        (Verb::Add, "photo", b"a"),
        (Verb::Add, "MEMBER", b"cn=A"),
    ];
    for (verb, name, value) in parts {
        entry.push_attribute(verb, name);
        entry.push_value(value);
    }
    rows.push(&entry, &mut batch, 1.into(), 0).unwrap();
    let change = batch.iter().next().unwrap();
    assert!(change.after().unwrap().cells().take(4).eq(["cn=g".into(), Cell::Unchanged, "x".into(), Cell::Unchanged]));
    RowEntries::default().read(change, &mut entry).unwrap();
    assert_eq!(shown(&entry), "Modify cn=g replace o[x] delete member[cn=a] add photo[a] add member[cn=A]");
    assert!(!entry.is_whole);
}
