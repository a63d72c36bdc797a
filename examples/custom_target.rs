//! A target of your own: it appends each new row to `rows.jsonl`, at least once. Needs `SOURCE_URL`.
use mightyetl::{Batch, Checkpoint, Context, Durable, Error, Holds, PgSource, Pipeline, Result, Target, async_trait};
use tokio::{fs::File, io::AsyncWriteExt};

struct Journal(File);

#[async_trait]
impl Target for Journal {
    async fn open(&mut self, _: &Context) -> Result<Holds> {
        Ok(Holds::StateFolder) // The engine keeps the checkpoint for us.
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        let mut lines = Vec::new();
        for row in batch.iter().filter_map(|change| change.after()) {
            row.write_json(&mut lines);
            lines.push(b'\n');
        }
        self.0.write_all(&lines).await.map_err(Error::fatal)
    }

    async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
        self.0.flush().await.map_err(Error::fatal)?;
        self.0.sync_data().await.map_err(Error::fatal)?;
        Ok(Durable::now())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let journal = Journal(File::options().create(true).append(true).open("rows.jsonl").await?);
    Pipeline::new("journal", PgSource::new(std::env::var("SOURCE_URL")?)).to(journal).run().await?;
    Ok(())
}
