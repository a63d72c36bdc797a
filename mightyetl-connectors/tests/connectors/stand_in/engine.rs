//! One DuckDB for all tests, which takes other dialects through sqlglot.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use serde_json::json;

/// A result, as text.
pub type Rows = Vec<Vec<Option<String>>>;

/// The process, which ends when its input does.
pub struct Engine(Mutex<(Child, BufReader<ChildStdout>)>);

impl Engine {
    /// Tests keep out of each other's way by having a schema each.
    pub fn shared() -> &'static Self {
        static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
            let mut python = Command::new(mightyetl_test_servers::installed("python").join("python"));
            python.args(["-c", include_str!("engine.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = python.spawn().unwrap();
            let output = BufReader::new(child.stdout.take().unwrap());
            Engine(Mutex::new((child, output)))
        });
        &ENGINE
    }

    /// Runs statements in one of sqlglot's dialects, and returns the last one's rows, or the error.
    pub async fn run(&'static self, dialect: &str, sql: &str) -> Result<Rows, String> {
        let request = json!([dialect, sql]).to_string() + "\n";
        let exchange = move || {
            let ((child, output), mut answer) = (&mut *self.0.lock().unwrap(), String::new());
            child.stdin.as_mut().unwrap().write_all(request.as_bytes()).unwrap();
            output.read_line(&mut answer).unwrap();
            serde_json::from_str(&answer).expect("the engine answers")
        };
        tokio::task::spawn_blocking(exchange).await.unwrap()
    }
}
