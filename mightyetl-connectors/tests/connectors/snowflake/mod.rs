//! The Snowflake target against a strict stand-in, and against the emulator snowduck. Neither is Snowflake.

mod faults;
mod ingest;
mod service;
mod settings;
mod values;

use std::sync::Arc;

use mightyetl_connectors::snowflake::SnowflakeTarget;
use mightyetl_core::testkit::{Contents, Guarantee, Script, check_target};
use mightyetl_core::{Batch, Cell, Column, Op, Pipeline, Result, Table, TableName, Type};

use self::service::Snowflake;

async fn run(target: SnowflakeTarget, batches: impl Into<Vec<Batch>>) -> Result<()> {
    let state = tempfile::tempdir().unwrap();
    Pipeline::new("test", Script(batches.into())).state(state.path()).to(target).run().await.map(drop)
}

fn notes_table() -> Arc<Table> {
    let columns = [Column::new("id", Type::Int64), Column::new("note", Type::Text)];
    Arc::new(Table::new(TableName::new("public", "notes"), columns).with_key([0]))
}

/// Inserts into `notes`, each at the offset of its `id`.
fn notes<'a>(rows: impl IntoIterator<Item = (u64, &'a str)>) -> Batch {
    let (table, mut batch) = (notes_table(), Batch::new("log"));
    for (id, note) in rows {
        batch.push(Op::Insert, &table, id, [Cell::Value(&id.to_string()), Cell::Value(note)]).unwrap();
    }
    batch
}

/// The notes in order, or none if there is no such table.
async fn stored_notes(snowflake: &Snowflake) -> Vec<String> {
    let rows = snowflake.query("SELECT NOTE FROM $.NOTES ORDER BY ID").await.unwrap_or_default();
    rows.into_iter().flatten().flatten().collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_the_kit() {
    let snowflake = Snowflake::start().await;
    let read = async |name: &str| {
        let rows = snowflake.query(&format!("SELECT ID, VALUE FROM $.{name}")).await.unwrap_or_default();
        let row = |row: &Vec<Option<String>>| (row[0].as_ref().unwrap().parse().unwrap(), row[1].clone().unwrap());
        let contents = rows.iter().map(row).collect::<std::collections::BTreeMap<_, _>>();
        assert_eq!(contents.len(), rows.len(), "a key has two rows");
        Contents::Rows(contents)
    };
    check_target(Guarantee::ExactlyOnce, |_| snowflake.target(), read).await;
}
