//! What steps make of tables, and the names that they check.

use super::*;
use crate::Catalog;
use crate::steps::*;
use crate::structure::{Generated, Index, Structure, UserType, UserTypeKind};

fn named(name: &str) -> Arc<Table> {
    let (schema, name) = name.split_once('.').unwrap();
    Arc::new(Table { name: TableName::new(schema, name), ..Table::clone(&table("id email", &[0])) })
}

fn problems(step: impl Transform, tables: &[&str]) -> String {
    let catalog = Catalog { tables: tables.iter().map(|name| named(name)).collect(), ..Catalog::default() };
    let (_, problems) = reshape(&catalog, &[fused([Box::new(step) as _])]);
    problems.iter().map(ToString::to_string).collect()
}

#[test]
fn a_definition_keeps_what_still_holds_and_nothing_of_a_masked_value() {
    let mut source = Table::clone(&table("mood id note n", &[1]));
    for (id, column) in (1..).zip(&mut source.columns) {
        (column.id, column.declared_type) = (Some(id), "character varying(9)".into());
    }
    let mood = &mut source.columns[0];
    (mood.ty, mood.declared_type) = (Type::Enum { labels: vec!["secret".into()] }, "s.mood".into());
    (mood.default, mood.backfill) = (Some("'secret'::s.mood".into()), Some("secret".into()));
    source.columns[3].backfill = Some(" 7".into());
    let index = |definition: &str| Index::new("i", false, definition);
    let generated = |expression: &str| Generated {
        id: 9,
        name: format!("g{}", expression.len()),
        declared_type: "text".into(),
        expression: expression.into(),
    };
    source.structure = Arc::new(Structure {
        types: vec![UserType { name: TableName::new("s", "mood"), kind: UserTypeKind::Enum(vec!["secret".into()]) }],
        indexes: ["USING btree (id, note)", "USING btree (lower(note))", "USING btree (id) WHERE (mood = 'secret')"]
            .map(index)
            .into(),
        generated: ["mood = 'secret'", "lower(id)"].map(generated).into(),
        ..Structure::default()
    });
    let steps = fused([
        Box::new(Mask::new().redact("mood")) as _,
        Box::new(Rename::new().column("NOTE", "Remark").rename_table("t", "u")) as _,
        Box::new(Cast::new().column("n", Type::Int64)) as _,
    ]);
    let result = steps.reshape(&Arc::new(source)).unwrap().unwrap();

    assert!(!format!("{result:?}").contains("secret"), "{result:?}");
    let columns =
        result.columns.iter().map(|it| (&*it.name, it.id.unwrap(), &*it.declared_type, it.backfill.as_deref()));
    let varchar = "character varying(9)";
    let expected =
        [("mood", 1, "", Some("***")), ("id", 2, varchar, None), ("Remark", 3, varchar, None), ("n", 4, "", Some("7"))];
    assert_eq!(columns.collect::<Vec<_>>(), expected);
    assert_eq!(
        result.structure.indexes,
        [r#"USING btree (id, "Remark")"#, r#"USING btree (lower("Remark"))"#].map(index)
    );
    assert_eq!(result.structure.generated, [generated("lower(id)")]);
    let selected = Select::new(["id", "n"]).reshape(&result).unwrap().unwrap();
    assert_eq!((&selected.key[..], selected.structure.generated.len()), (&[0][..], 0));

    let gone = batch(&Arc::new(Table::new(TableName::new("s", "t"), [])), &["drop"]);
    assert_eq!(now(run(&*steps, gone)).unwrap().tables[0].name, TableName::new("s", "u"));
    assert_eq!(source_table("s.u", &[steps]), "s.t");
}

#[test]
fn columns_can_swap_names_but_not_share_one() {
    let swap = fused([Box::new(step::<Rename>("columns: {a: b, b: a}")) as _, Box::new(Select::new(["a", "b"])) as _]);
    expect(&*swap, &table("a b", &[]), &[("read|1|2", "read|2|1")]);
    expect(&Rename::new().column("a", "b"), &table("a b", &[]), &[("schema", "!one name")]);
}

#[test]
fn two_tables_never_get_one_name() {
    assert!(
        problems(Rename::new().rename_table("t", "all.t"), &["a.t", "b.t"]).contains("both a.t and b.t the name all.t")
    );
    assert!(problems(Rename::new().rename_table("t", "u"), &["a.t", "a.u"]).contains("both"));
    assert_eq!(problems(step::<Rename>("tables: {t: u, u: t}"), &["a.t", "a.u", "b.t"]), "");
}

#[test]
fn a_misspelt_name_is_found_with_a_suggestion() {
    let tables = ["s.orders", "s.users"];
    assert!(problems(Mask::new().table("usres").redact("email"), &tables).contains("did you mean `users`?"));
    assert!(problems(Rename::new().rename_table("s.Orders", "x"), &tables).contains("did you mean `s.orders`?"));
    assert!(problems(DropColumns::new(["emial"]), &tables).contains("did you mean `email`?"));
    assert_eq!(problems(DropColumns::new(["EMAIL"]).table("users"), &tables), "");
    assert_eq!(problems(Mask::new(), &tables).matches("nothing to do").count(), 1);
}

#[test]
fn without_a_catalog_a_misspelt_table_is_found_as_rows_come() {
    let passes = |scope: &str, table: &str| {
        let step = fused([Box::new(Mask::new().table(scope).redact("email")) as _]);
        assert!(reshape(&Catalog { finite: true, ..Catalog::default() }, std::slice::from_ref(&step)).1.is_empty());
        now(run(&*step, batch(&named(table), &["read|1|a"]))).is_ok()
    };
    assert!(!passes("usres", "s.users") && !passes("Users", "s.users"));
    assert!(passes("users", "s.users") && passes("users", "s.orders") && passes("users_1", "s.users_2"));
}
