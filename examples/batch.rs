//! Stores a batch exactly once, however often this runs. Needs `DATABASE_URL`.
use mightyetl::admission::Admission;
use mightyetl::postgres::Settings;
use mightyetl::postgres::batches::{Database, Loader};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let database = Database::new(Settings::parse(&std::env::var("DATABASE_URL")?)?);
    database.migrate_batches().await?;
    let loader = Loader::new(database, Admission::default());

    let batch = br#"[{"id": "inv-7", "name": "Desk lamp", "amount": "48.125"}, {"id": "inv-8", "amount": 3}]"#;
    let loaded = loader.load_once("billing", "invoices-2031-000042", batch).await?;
    println!("{}\n{}", if loaded.replayed { "Stored before:" } else { "Stored now:" }, loaded.response);
    Ok(())
}
