//! A pipeline that also prints to a pipe. It so goes only as far as the test has read, which puts each fault in the
//! phase that it is meant for on a machine of any speed.

use std::io::{self, BufRead, BufReader};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, sleep};
use std::time::Duration;

use mightyetl_test_servers::eventually;
use serde_json::Value;

use crate::support::{Job, Running};

pub struct Throttled {
    running: Running,
    lines: Receiver<String>,
}

impl Throttled {
    pub fn start(job: &Job) -> Self {
        let ((reader, writer), (sender, lines)) = (io::pipe().unwrap(), mpsc::sync_channel(0));
        thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { running: job.start_with("run", |command| _ = command.stdout(writer)), lines }
    }

    pub fn next(&self) -> Value {
        let line = self.lines.recv_timeout(Duration::from_secs(120));
        serde_json::from_str(&line.unwrap_or_else(|_| panic!("no output: {}", self.running.stderr()))).unwrap()
    }

    /// Lets `count` changes pass, and says whether the last was part of the copy.
    pub fn pass(&self, count: usize) -> bool {
        (1..count).for_each(|_| _ = self.next());
        matches!(self.next()["op"].as_str(), Some("read" | "truncate"))
    }

    /// Lets the pipeline run until it has noticed a broken link, and then until it delivers again.
    pub fn recover(&mut self) {
        eventually("the broken link to be noticed", || {
            self.running.assert_alive();
            let noticed = || self.running.stderr().contains("trying again");
            while !noticed() && self.lines.recv_timeout(Duration::from_millis(20)).is_ok() {}
            noticed()
        });
        // More than the pipe can have held.
        self.pass(1000);
    }

    pub fn kill(mut self, after_ms: u64) {
        sleep(Duration::from_millis(after_ms));
        self.running.assert_alive();
        self.running.kill();
    }
}
