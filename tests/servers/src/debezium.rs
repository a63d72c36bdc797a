use std::time::{Duration, Instant};

use crate::sandbox::Sandbox;
use crate::tools::java;
use crate::{Database, Kafka, MySqlDatabase, eventually, unique};

/// What the engine cannot do without. All else keeps Debezium's default.
const PROPERTIES: &str = "
    offset.storage=org.apache.kafka.connect.storage.MemoryOffsetBackingStore
    errors.max.retries=0
    database.hostname=127.0.0.1
";

/// A database that Debezium has a connector for.
pub trait Captured {
    /// The properties that its connector cannot do without, in a job of this name.
    fn properties(&self, job: &str) -> String;

    /// Whether a connector reads its log.
    fn is_followed(&self) -> bool;
}

impl Captured for Database {
    fn properties(&self, job: &str) -> String {
        let (port, password, database) = (self.server().port(), self.server().password(), self.name());
        format!(
            "connector.class=io.debezium.connector.postgresql.PostgresConnector
            plugin.name=pgoutput
            slot.name={job}
            database.user=postgres
            database.port={port}
            database.password={password}
            database.dbname={database}\n"
        )
    }

    fn is_followed(&self) -> bool {
        let streaming = "SELECT 1 FROM pg_stat_replication JOIN pg_stat_activity a USING (pid, application_name)
            WHERE datname = current_database() AND application_name LIKE 'Debezium%' AND sent_lsn IS NOT NULL";
        !self.query(streaming).is_empty()
    }
}

/// On MySQL, and with no other reader of the server's binlog.
impl Captured for MySqlDatabase {
    fn properties(&self, _: &str) -> String {
        let (port, password, database) = (self.server().port(), self.server().password(), self.name());
        format!(
            "connector.class=io.debezium.connector.mysql.MySqlConnector
            schema.history.internal=io.debezium.relational.history.MemorySchemaHistory
            include.schema.changes=false
            database.server.id=1
            database.user=root
            database.port={port}
            database.password={password}
            database.include.list={database}\n"
        )
    }

    fn is_followed(&self) -> bool {
        !self.query("SELECT 1 FROM information_schema.PROCESSLIST WHERE COMMAND LIKE 'Binlog Dump%'").is_empty()
    }
}

/// A real Debezium connector with Kafka Connect's JSON converter, writing to a broker.
///
/// Properties are the connector's, except those under `key.converter.`, `value.converter.` and `producer.`.
/// `topic.prefix` must be given. Missing topics are created.
pub struct Debezium {
    sandbox: Sandbox,
}

/// What a job took from the connector's first batch to the broker's last acknowledgement.
pub struct Drained {
    /// On the clock.
    pub seconds: f64,
    /// Of the whole JVM.
    pub cpu_seconds: f64,
}

impl Debezium {
    /// Starts the connector, and waits until it has finished its snapshot and streams.
    pub fn start(db: &impl Captured, kafka: &Kafka, properties: &[(&str, &str)]) -> Self {
        let debezium = Self::launch(true, &[]);
        debezium.stream(db, kafka, properties);
        debezium
    }

    /// Starts an idle JVM for benchmarks, with a large heap and the collector with the best throughput.
    pub fn full_speed() -> Self {
        Self::launch(false, &["-Xms4g", "-Xmx4g", "-Xmn3g", "-XX:+UseParallelGC"])
    }

    /// Replaces the current job, and waits until the new one streams.
    pub fn stream(&self, db: &impl Captured, kafka: &Kafka, properties: &[(&str, &str)]) {
        self.submit(db, kafka, properties);
        eventually("Debezium to stream", || {
            self.assert_running();
            db.is_followed()
        });
    }

    /// Runs a job until the broker has `records` records, tombstones included, and ends it.
    pub fn drain(&self, db: &impl Captured, kafka: &Kafka, properties: &[(&str, &str)], records: u64) -> Drained {
        let (earlier, start) = (self.log().len(), Instant::now());
        self.submit(db, kafka, &[properties, &[("harness.records", &records.to_string())]].concat());
        loop {
            std::thread::sleep(Duration::from_millis(100));
            self.assert_running();
            let log = self.log().split_off(earlier);
            let figures = |line: &str| {
                let (seconds, cpu_seconds) = line.strip_prefix("drained ")?.strip_suffix('\n')?.split_once(' ')?;
                Some(Drained { seconds: seconds.parse().ok()?, cpu_seconds: cpu_seconds.parse().ok()? })
            };
            if let Some(drained) = log.split_inclusive('\n').find_map(figures) {
                self.end_job();
                return drained;
            }
            assert!(start.elapsed().as_secs() < 900, "Debezium sent fewer than {records} records. Its log:\n{log}");
        }
    }

    /// Ends the current job and leaves the JVM idle.
    pub fn end_job(&self) {
        self.command("");
    }

    /// Panics with Debezium's log if it has failed.
    pub fn assert_running(&self) {
        self.sandbox.assert_running();
    }

    /// The JVM's process id.
    pub fn pid(&self) -> u32 {
        self.sandbox.pid()
    }

    /// The warnings and errors that Debezium has logged.
    pub fn log(&self) -> String {
        self.sandbox.log()
    }

    fn launch(quick: bool, options: &[&str]) -> Self {
        let sandbox = Sandbox::new("debezium", "KILL");
        sandbox.start(java("debezium", quick).args(options).args(["-Duser.timezone=UTC", "Harness"]), |_| true);
        Self { sandbox }
    }

    fn submit(&self, db: &impl Captured, kafka: &Kafka, properties: &[(&str, &str)]) {
        let (name, brokers) = (unique("debezium"), kafka.brokers());
        let defaults = [("name", &*name), ("producer.bootstrap.servers", &brokers)];
        let mut text = format!("{PROPERTIES}{}", db.properties(&name));
        for (name, value) in defaults.iter().chain(properties) {
            text += &format!("{name}={}\n", value.replace('\\', "\\\\").replace('\n', "\\n"));
        }
        self.command(&self.sandbox.write(&name, &text).display().to_string());
    }

    fn command(&self, line: &str) {
        let earlier = self.log().len();
        self.sandbox.tell(line);
        eventually("Debezium to answer", || {
            self.assert_running();
            self.log()[earlier..].lines().any(|line| line == "accepted")
        });
    }
}
