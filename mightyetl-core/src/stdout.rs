//! The target that prints.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde::Deserialize;

use crate::json::write_string;
use crate::{Batch, Change, Checkpoint, Context, Durable, Error, Holds, Op, Result, Table, Target};

const BUFFER_BYTES: usize = 64 << 10;

/// Prints a line of JSON for each change. It keeps no position, so alone it starts afresh with each run.
///
/// A change is `{"op":"update","table":"public.orders","before":null,"after":{"id":1}}`, with rows as
/// [`Row::write_json`](crate::Row::write_json) has them. Of a finite source's rows it prints just the row.
#[derive(Deserialize)]
#[serde(default)]
pub struct Stdout {
    #[serde(skip)]
    sink: Arc<Mutex<dyn Write + Send>>,
    #[serde(skip)]
    lines: Vec<u8>,
    #[serde(skip)]
    finite: bool,
    /// The latest table and its name as JSON.
    #[serde(skip)]
    named: Option<(Arc<Table>, Vec<u8>)>,
}

impl Default for Stdout {
    fn default() -> Self {
        Self::new()
    }
}

impl Stdout {
    /// The target for this process's standard output.
    pub fn new() -> Self {
        Self { sink: Arc::new(Mutex::new(io::stdout())), lines: Vec::new(), finite: false, named: None }
    }

    fn add(&mut self, change: Change<'_>) {
        match (change.op(), change.after()) {
            (op, _) if op.is_notice() => return,
            // A copy that starts again first empties its tables, which a list of rows has no need of.
            (Op::Truncate, _) if self.finite => return,
            (Op::Read | Op::Insert, Some(row)) if self.finite => row.write_json(&mut self.lines),
            _ => self.add_envelope(change),
        }
        self.lines.push(b'\n');
    }

    fn add_envelope(&mut self, change: Change<'_>) {
        self.named.take_if(|(table, _)| !Arc::ptr_eq(table, change.table()));
        let (_, name) = self.named.get_or_insert_with(|| {
            let mut name = Vec::new();
            write_string(&change.table().name.to_string(), &mut name);
            (change.table().clone(), name)
        });
        for part in [b"{\"op\":\"", change.op().as_str().as_bytes(), b"\",\"table\":", name] {
            self.lines.extend_from_slice(part);
        }
        for (key, row) in [(",\"before\":", change.before()), (",\"after\":", change.after())] {
            self.lines.extend_from_slice(key.as_bytes());
            match row {
                Some(row) => row.write_json(&mut self.lines),
                None => self.lines.extend_from_slice(b"null"),
            }
        }
        self.lines.push(b'}');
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
        self.finite = pipeline.catalog().finite;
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
    use crate::{Catalog, Cell, Column, Pipeline, TableName, Type};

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
