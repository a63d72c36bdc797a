//! A whole pipeline with no server: `cargo run --example hello`.
use mightyetl::{Batch, Column, Op, Pipeline, Stdout, Table, TableName, Type, testkit::Script};

#[tokio::main]
async fn main() -> mightyetl::Result<()> {
    let people = Table::new(TableName::new("demo", "people"), [Column::new("name", Type::Text)]).into();
    let mut batch = Batch::new("log");
    batch.push(Op::Insert, &people, 1, ["ada"])?;
    batch.push(Op::Insert, &people, 2, ["grace"])?;

    let shout = mightyetl::map(|change, out| out.edit(change, "name", |name| Ok(name.to_uppercase())));
    Pipeline::new("hello", Script(vec![batch])).transform(shout).to(Stdout::new()).run().await?;
    Ok(())
}
