//! The migration, as an operator would run it. It panics unless every count and every entry is exact.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use mightyetl_test_servers::{Kafka, Ldap, unique};
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::Value;

use super::users::{self, Flaw, User};

const STATUSES: [&str; 5] = ["read", "transformed", "transformation_failed", "loaded", "loading_failed"];

/// Migrates `count` users with the `mightyetl` program at this path.
pub fn migrate(program: &Path, count: u64) {
    let (kafka, ldap, folder) = (Kafka::shared(), Ldap::builder().start(), tempfile::tempdir().unwrap());
    let (job, users) = (Job { program, folder: folder.path(), topic: unique("users") }, users::generate(count));
    let mut settings = format!(
        "KAFKA_BROKERS={}\nTOPIC={}\nLDAP_URL={}\nLDAP_CA_FILE={}\nLDAP_PASSWORD={}\nCOMMIT_INTERVAL=50ms\n",
        kafka.brokers(),
        job.topic,
        ldap.ldaps_url(),
        ldap.ca_file().display(),
        ldap.password(),
    );
    job.write("users.yaml", include_str!("users.yaml"));
    job.write(".env", &settings);
    job.write("users.ldif", &users::export(&users, false));
    let with = |flaw| users.iter().filter(|user| user.flaw == Some(flaw)).count() as u64;
    let (garbled, old_mail, contractors) = (with(Flaw::Garbled), with(Flaw::OldMail), with(Flaw::Contractor));
    // The unit of people is an entity too.
    let (all, untransformed) = (count + 1, garbled + old_mail);

    println!("== Extract, killed once");
    job.kill_under_way(kafka, &mut job.start("run --mode extract"), all);
    job.start("run --mode extract").expect_code(3);
    job.expect_counts([all - garbled, 0, garbled, 0, 0]);

    for (stage, counts) in [
        ("transform", [0, all - untransformed, untransformed, 0, 0]),
        ("load", [0, 0, untransformed, all - untransformed - contractors, contractors]),
    ] {
        println!("== The {stage} stage is killed, and two processes take it up");
        let words = format!("run --mode {stage}");
        let mut first = job.start(&words);
        job.kill_under_way(kafka, &mut first, all);
        [job.start(&words), job.start(&words)].into_iter().for_each(|process| process.expect_code(3));
        job.expect_counts(counts);
    }
    expect_directory(&ldap, users.iter().filter(|user| user.flaw.is_none()), 2);

    println!("== The three causes are put right, and the failed users are retried");
    job.write("users.ldif", &users::export(&users, true));
    settings += "MAIL_DOMAINS='example\\.org|old\\.test'\n";
    job.write(".env", &settings);
    ldap.add(&format!("dn: ou=contractors,{}\nobjectClass: organizationalUnit\nou: contractors\n", Ldap::BASE));
    job.start("retry").expect_code(0);
    job.expect_counts([0, 0, 0, all, 0]);
    expect_directory(&ldap, users.iter(), 3);

    let retried = users.iter().find(|user| user.flaw == Some(Flaw::OldMail)).expect("there are three users or more");
    let words = format!("status --key {}", retried.dn("dc=old,dc=test"));
    let history = job.ask(&words)["history"].as_array().unwrap().clone();
    let history: Vec<_> = history.iter().map(|passage| passage["migration_status"].as_str().unwrap()).collect();
    assert_eq!(history, ["read", "transformation_failed", "read", "transformed", "loaded"]);
    job.start(&words).expect_code(0);
    println!("== The directory has exactly the {count} users");
}

fn expect_directory<'u>(ldap: &Ldap, users: impl Iterator<Item = &'u User>, other_entries: usize) {
    let mut entries = ldap.entries(Ldap::BASE);
    users.for_each(|user| assert_eq!(entries.remove(&user.dn(Ldap::BASE)), Some(user.migrated())));
    assert_eq!(entries.len(), other_entries);
}

struct Job<'a> {
    program: &'a Path,
    folder: &'a Path,
    topic: String,
}

impl Job<'_> {
    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.join(name), text).unwrap();
    }

    /// `mightyetl VERB users.yaml REST...` for `"VERB REST..."`.
    fn command(&self, words: &str) -> Command {
        let (mut words, mut command) = (words.split(' '), Command::new(self.program));
        command.current_dir(self.folder).args(words.next()).arg("users.yaml").args(words);
        command.env("MIGHTYETL_LOG", "warn").stdin(Stdio::null());
        command
    }

    fn start(&self, words: &str) -> Process {
        println!("$ mightyetl {}", (words.to_owned() + " ").replacen(' ', " users.yaml ", 1));
        Process(self.command(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn ask(&self, words: &str) -> Value {
        let answer = self.command(words).arg("--json").output().unwrap();
        serde_json::from_slice(&answer.stdout).unwrap_or_else(|_| panic!("{answer:?}"))
    }

    fn expect_counts(&self, counts: [u64; 5]) {
        self.start("status").expect_code(0);
        let status = self.ask("status");
        assert_eq!(STATUSES.map(|name| status[name].as_u64().unwrap()), counts, "{status}");
    }

    /// Kills a stage once it has written about a quarter of its records, committed or not.
    fn kill_under_way(&self, kafka: &Kafka, process: &mut Process, records: u64) {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", kafka.brokers()).set("isolation.level", "read_uncommitted");
        let watcher: BaseConsumer = config.set("allow.auto.create.topics", "false").create().unwrap();
        let end = |partition| watcher.fetch_watermarks(&self.topic, partition, Duration::from_secs(1));
        let written = || (0..4).map(|partition| end(partition).map_or(0, |(_, end)| end as u64)).sum::<u64>();
        let enough = written() + records / 4;
        while written() < enough && process.0.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(2));
        }
        _ = process.0.kill();
        assert_eq!(process.end(), None, "it ended before it could be killed");
        println!("(killed)");
    }
}

/// Dropping it kills it.
struct Process(Child);

impl Process {
    /// Waits for it, and prints what it has said.
    fn end(&mut self) -> Option<i32> {
        print!("{}", std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap());
        print!("{}", std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap());
        self.0.wait().unwrap().code()
    }

    #[track_caller]
    fn expect_code(mut self, code: i32) {
        assert_eq!(self.end(), Some(code));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
