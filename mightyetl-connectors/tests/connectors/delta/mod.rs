//! The `delta` target. Its tables are read with delta-rs, and made and maintained with the Python package.

mod columns;
mod recovery;
mod rows;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use deltalake_core::arrow::util::display::{ArrayFormatter, FormatOptions};
use deltalake_core::{DeltaTableBuilder, DeltaTableError, ensure_table_uri};
use mightyetl_connectors::delta::{DeltaTarget, Mode};
use mightyetl_core::{
    Batch, Cell, Checkpoint, Column, Context, ExistingRows, Op, Result, Table, TableName, Target, Transaction, Type,
};
use mightyetl_test_servers::python;
use object_store::ObjectStoreExt;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

/// A table of the schema `s`, whose columns have their places as ids.
fn table(name: &str, columns: &[(&str, Type)], key: &[usize]) -> Arc<Table> {
    let columns = columns.iter().zip(1..).map(|((name, ty), id)| {
        let mut column = Column::new(*name, ty.clone());
        column.id = Some(id);
        column
    });
    Arc::new(Table::new(TableName::new("s", name), columns).with_key(key.iter().copied()))
}

fn pairs(name: &str) -> Arc<Table> {
    table(name, &[("id", Type::Int32), ("v", Type::Text)], &[0])
}

/// Cells are between commas, with `-` for NULL and `?` for unchanged.
fn batch_of(table: &Arc<Table>, overlaps_copy: bool, changes: &[(Op, impl AsRef<str>)]) -> Batch {
    let (mut batch, mut transaction) = (Batch::new("log"), Transaction::default());
    transaction.overlaps_copy = overlaps_copy;
    batch.begin(transaction);
    for (offset, (op, cells)) in (1..).zip(changes) {
        let cells = cells.as_ref().split_terminator(',').map(|cell| match cell {
            "-" => Cell::Null,
            "?" => Cell::Unchanged,
            text => Cell::Value(text),
        });
        batch.push(*op, table, offset, cells).unwrap();
    }
    batch
}

fn batch(table: &Arc<Table>, changes: &[(Op, &str)]) -> Batch {
    batch_of(table, false, changes)
}

async fn opened(mut target: DeltaTarget) -> DeltaTarget {
    target.open(&Context::new("job")).await.unwrap();
    target
}

async fn commit(target: &mut DeltaTarget, batches: &[Batch]) -> Result<()> {
    for batch in batches {
        target.write(batch).await?;
    }
    target.commit(&Checkpoint::default()).await?.await
}

/// A table's rows in order, with cells as [`batch`] takes them.
async fn read(table: DeltaTableBuilder) -> Vec<String> {
    let table = match table.load().await {
        Err(DeltaTableError::NotATable(_)) => return Vec::new(),
        table => table.unwrap(),
    };
    let (state, options, mut rows) = (table.snapshot().unwrap(), FormatOptions::new().with_null("-"), Vec::new());
    for file in state.log_data() {
        let content = table.object_store().get(&file.object_store_path()).await.unwrap().bytes().await.unwrap();
        for batch in ParquetRecordBatchReaderBuilder::try_new(content).unwrap().build().unwrap().map(Result::unwrap) {
            let column =
                |name: &str| batch.column_by_name(name).map(|it| ArrayFormatter::try_new(it, &options).unwrap());
            let columns: Vec<_> = state.schema().fields().map(|field| column(field.name())).collect();
            rows.extend((0..batch.num_rows()).map(|row| {
                let cells = columns.iter().map(|it| it.as_ref().map_or("-".into(), |it| it.value(row).to_string()));
                cells.collect::<Vec<_>>().join(",")
            }));
        }
    }
    rows.sort();
    rows
}

struct Lake(tempfile::TempDir);

impl Lake {
    fn new() -> Self {
        Self(tempfile::Builder::new().prefix("a lake").tempdir().unwrap())
    }

    fn target(&self) -> DeltaTarget {
        DeltaTarget::new(self.0.path()).commit_interval(Duration::ZERO)
    }

    fn folder(&self, table: &str) -> PathBuf {
        self.0.path().join("s").join(table)
    }

    fn delta(&self, table: &str) -> DeltaTableBuilder {
        DeltaTableBuilder::from_url(ensure_table_uri(self.folder(table).to_str().unwrap()).unwrap()).unwrap()
    }

    async fn rows(&self, table: &str) -> Vec<String> {
        read(self.delta(table)).await
    }

    async fn files(&self, table: &str) -> BTreeSet<String> {
        let table = self.delta(table).load().await.unwrap();
        table.snapshot().unwrap().log_data().iter().map(|file| file.path().into()).collect()
    }

    /// Runs a program in the folder of the schema `s`.
    fn python(&self, program: &str) -> String {
        let start = "import os, sys, pyarrow as pa\nfrom deltalake import DeltaTable, write_deltalake";
        let folder = self.0.path().join("s");
        std::fs::create_dir_all(&folder).unwrap();
        // The package can abort while the interpreter shuts down.
        python(&format!("{start}\nos.chdir({folder:?})\n{program}\nsys.stdout.flush()\nos._exit(0)")).trim().to_owned()
    }
}
