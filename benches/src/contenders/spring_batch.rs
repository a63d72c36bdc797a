//! The Spring Batch job in `spring-batch/`, in a JVM that earlier runs have warmed.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout};

use mightyetl_test_servers::{MySqlDatabase, java};

use crate::process::{Process, Usage, peak_rss_mib};

pub struct SpringBatch {
    jvm: Process,
    jobs: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl SpringBatch {
    /// With a large heap and the collector with the best throughput.
    pub fn start() -> Self {
        let mut command = java("spring-batch", false);
        command.args(["-Xms4g", "-Xmx4g", "-Xmn3g", "-XX:+UseParallelGC", "-Duser.timezone=UTC", "Migration"]);
        let (jvm, jobs, answers) = Process::spawn_piped(&mut command);
        Self { jvm, jobs, answers: BufReader::new(answers) }
    }

    /// The JVM's start, the connections and the job repository's tables are left out.
    pub fn migrate(&mut self, source: &MySqlDatabase, target: &MySqlDatabase, threads: usize) -> Usage {
        writeln!(self.jobs, "{} {} {threads}", url(source), url(target)).expect("the JVM has ended");
        let mut answer = String::new();
        self.answers.read_line(&mut answer).expect("cannot read from the JVM");
        let figures: Vec<f64> = answer.split_whitespace().filter_map(|figure| figure.parse().ok()).collect();
        let [seconds, cpu_seconds] = figures[..] else { panic!("the Spring Batch job failed: {answer}") };
        Usage { seconds, cpu_seconds, rss_mib: peak_rss_mib(self.jvm.id()).expect("the JVM has ended") }
    }
}

fn url(db: &MySqlDatabase) -> String {
    let (port, password) = (db.server().port(), db.server().password());
    format!("jdbc:mariadb://127.0.0.1:{port}/{}?user=root&password={password}", db.name())
}
