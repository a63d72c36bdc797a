//! pgloader, tuned to read and write in parallel.

use std::fs;
use std::process::Command;

use mightyetl_test_servers::{Database, MySqlDatabase, installed};

use crate::process::{Process, Usage};

/// Creates the tables, loads them and builds their keys. Its whole life is counted.
pub fn migrate(source: &MySqlDatabase, target: &Database) -> Usage {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let (file, from, to, schema) = (folder.path().join("migrate.load"), source.url(), target.url(), source.name());
    let commands = format!(
        "LOAD DATABASE FROM {from} INTO {to}
        WITH workers = 4, concurrency = 2, multiple readers per thread, prefetch rows = 10000
        ALTER SCHEMA '{schema}' RENAME TO 'public';"
    );
    fs::write(&file, commands).expect("cannot write pgloader's commands");
    let mut command = Command::new(installed("pgloader").join("pgloader"));
    Process::spawn(command.arg("--quiet").arg("--root-dir").arg(folder.path()).arg(file)).wait()
}
