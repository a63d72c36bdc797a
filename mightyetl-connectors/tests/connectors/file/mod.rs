//! Files as a source, a step and a target.

mod layouts;
mod ldif;
mod ldif_target;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "parquet")]
mod parquet_target;
mod source;
mod step;
mod target;

use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use mightyetl_connectors::file::FileSource;
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Op, Pipeline, Result};
use tempfile::TempDir;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    fn read(&self, name: &str) -> String {
        let (bytes, mut text) = (fs::read(self.path(name)).unwrap(), String::new());
        if !name.ends_with(".gz") {
            return String::from_utf8(bytes).unwrap();
        }
        MultiGzDecoder::new(&*bytes).read_to_string(&mut text).unwrap();
        text
    }
}

fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Each row as `name=value|name=value`, with NULL as `∅`.
fn shown(recorder: &Recorder) -> Vec<String> {
    let rows = recorder.changes().into_iter().filter(|change| change.op == Op::Read);
    rows.map(|row| {
        let cells = row.columns.iter().zip(&row.after);
        cells.map(|(name, cell)| format!("{name}={}", cell.as_deref().unwrap_or("∅"))).collect::<Vec<_>>().join("|")
    })
    .collect()
}

async fn rows(source: FileSource) -> Result<Vec<String>> {
    let recorder = Recorder::default();
    Pipeline::new("test", source).to(recorder.clone()).run().await?;
    Ok(shown(&recorder))
}

async fn rows_of(name: &str, contents: impl AsRef<[u8]>, set: fn(FileSource) -> FileSource) -> Result<Vec<String>> {
    let folder = Folder::new();
    rows(set(FileSource::new(folder.write(name, contents)))).await
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.expect_err(parts[0]).to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} is not in: {message}");
}
