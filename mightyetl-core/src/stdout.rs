//! The target that prints.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Batch, Change, Checkpoint, Context, Durable, Error, Holds, JsonChanges, Result, Target};

const BUFFER_BYTES: usize = 64 << 10;

/// Prints a line of JSON for each change. It keeps no position, so alone it starts afresh with each run.
///
/// Each line is as [`JsonChanges`] has it.
#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct Stdout {
    #[serde(skip)]
    sink: Arc<Mutex<dyn Write + Send>>,
    #[serde(skip)]
    lines: Vec<u8>,
    #[serde(skip)]
    json: JsonChanges,
}

impl Default for Stdout {
    fn default() -> Self {
        Self::new()
    }
}

impl Stdout {
    /// The target for this process's standard output.
    pub fn new() -> Self {
        Self { sink: Arc::new(Mutex::new(io::stdout())), lines: Vec::new(), json: JsonChanges::default() }
    }

    fn add(&mut self, change: Change<'_>) {
        if self.json.write(change, &mut self.lines) {
            self.lines.push(b'\n');
        }
    }

    /// Writes on a thread of its own, since a full pipe blocks.
    async fn flush(&mut self) -> Result<()> {
        let (sink, lines) = (self.sink.clone(), std::mem::replace(&mut self.lines, Vec::with_capacity(BUFFER_BYTES)));
        let written = tokio::task::spawn_blocking(move || {
            let mut sink = sink.lock().expect("nothing panics under this lock");
            sink.write_all(&lines).and_then(|()| sink.flush())
        });
        written.await.map_err(Error::fatal)?.map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Error::fatal("standard output was closed")
                .with_remedy("keep the program that reads it running until the pipeline ends"),
            _ => Error::fatal(format!("cannot write to standard output: {error}"))
                .with_remedy("send it to a file or a program that can take it"),
        })
    }
}

#[async_trait]
impl Target for Stdout {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.lines.clear();
        self.json = JsonChanges::new(pipeline.catalog());
        Ok(Holds::NoPosition)
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        batch.iter().for_each(|change| self.add(change));
        if self.lines.len() >= BUFFER_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
        if !self.lines.is_empty() {
            self.flush().await?;
        }
        Ok(Durable::now())
    }

    fn guards_rows(&self) -> bool {
        true
    }

    fn name(&self) -> &str {
        "stdout"
    }

    fn splits_transactions(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testkit::Script;
    use crate::{Catalog, Cell, Column, Op, Pipeline, Table, TableName, Type};

    fn batch(ops: &[Op]) -> Batch {
        let columns = [Column::new("id", Type::Int32), Column::new("body", Type::Text)];
        let table = Arc::new(Table::new(TableName::new("s", "t"), columns));
        let mut batch = Batch::new("log");
        for &op in ops {
            let cells = match op {
                Op::Schema | Op::Truncate => vec![],
                Op::Delete => vec!["1".into(), Cell::Unchanged],
                _ => vec!["1".into(), "a".into()],
            };
            batch.push(op, &table, 1, cells).unwrap();
        }
        batch
    }

    async fn printed(finite: bool, ops: &[Op]) -> String {
        let sink = Arc::new(Mutex::new(Vec::new()));
        let mut stdout = Stdout { sink: sink.clone(), ..Stdout::new() };
        let mut context = Context::new("test");
        context.catalog = Arc::new(Catalog { finite, ..Catalog::default() });
        stdout.open(&context).await.unwrap();
        stdout.write(&batch(ops)).await.unwrap();
        assert!(sink.lock().unwrap().is_empty());
        stdout.commit(&Checkpoint::default()).await.unwrap().await.unwrap();
        String::from_utf8(sink.lock().unwrap().clone()).unwrap()
    }

    #[tokio::test]
    async fn a_stream_prints_changes() {
        let expected = r#"{"op":"read","table":"s.t","before":null,"after":{"id":1,"body":"a"}}
{"op":"delete","table":"s.t","before":{"id":1},"after":null}
{"op":"truncate","table":"s.t","before":null,"after":null}
"#;
        assert_eq!(printed(false, &[Op::Schema, Op::Read, Op::Delete, Op::Truncate]).await, expected);
    }

    #[tokio::test]
    async fn a_finite_source_prints_rows() {
        assert_eq!(printed(true, &[Op::Schema, Op::Truncate, Op::Read]).await, "{\"id\":1,\"body\":\"a\"}\n");
    }

    #[tokio::test]
    async fn a_closed_pipe_ends_the_run_with_nothing_confirmed() {
        let (_, writer) = io::pipe().unwrap();
        let stdout = Stdout { sink: Arc::new(Mutex::new(writer)), ..Stdout::new() };
        let handle = Pipeline::new("test", Script(vec![batch(&[Op::Insert])])).to(stdout).spawn();
        assert_eq!(handle.wait().await.unwrap_err().cause(), "standard output was closed");
        assert!(handle.status().rows_written.is_empty());
    }
}
