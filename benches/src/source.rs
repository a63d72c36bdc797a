//! A Postgres loaded with a workload, which any number of runs can read.

use std::process::Command;
use std::time::Duration;

use mightyetl_test_servers::{Database, Postgres, Proxy, eventually, unique};

use crate::workload::{Condition, Workload, script};

/// Nothing but the reader may make the server work during a run.
pub const SETTINGS: [(&str, &str); 4] =
    [("shared_buffers", "1GB"), ("autovacuum", "off"), ("max_wal_size", "20GB"), ("checkpoint_timeout", "1d")];

pub struct Source {
    pub db: Database,
    pub workload: Workload,
    /// The published tables, with their schemas.
    pub tables: Vec<String>,
    /// Where the workload ends in the WAL.
    pub end: String,
    proxy: Option<Proxy>,
}

impl Source {
    pub fn load(workload: &Workload) -> Self {
        Self::load_with(workload, &[])
    }

    pub fn load_with(workload: &Workload, settings: &[(&str, &str)]) -> Self {
        let mut builder = Postgres::builder().version(18);
        for (name, value) in SETTINGS.iter().chain(settings) {
            builder = builder.setting(name, value);
        }
        let db = if workload.condition == Condition::Tls { builder.tls() } else { builder }.start().database();
        db.execute(script!("schema"));
        for script in workload.scripts {
            db.execute(&format!("\\set rows {}\n{script}", workload.rows));
        }
        let end = db.value("SELECT pg_current_wal_lsn()");
        db.execute("CHECKPOINT");
        // Keeps the kernel from writing the workload out in the middle of someone's run.
        Command::new("sync").arg("-f").arg(db.server().data_dir()).status().expect("cannot run sync");

        let tables = db.query("SELECT schemaname || '.' || tablename FROM pg_publication_tables");
        let proxy = (workload.condition == Condition::Delay).then(|| Proxy::to(db.server().port()));
        proxy.iter().for_each(|proxy| proxy.delay(Duration::from_millis(10)));
        Self { db, workload: *workload, tables: tables.into_iter().flatten().flatten().collect(), end, proxy }
    }

    pub fn port(&self) -> u16 {
        self.proxy.as_ref().map_or(self.db.server().port(), Proxy::port)
    }

    pub fn sslmode(&self) -> &'static str {
        if self.workload.condition == Condition::Tls { "require" } else { "disable" }
    }

    pub fn url(&self) -> String {
        format!("{}?sslmode={}", self.db.url_at(self.port()), self.sslmode())
    }

    /// Names a run's pipeline, topics and slot. For a backlog, that slot is made here, at the backlog's start.
    pub fn begin_run(&self) -> String {
        let name = unique("run");
        if !self.workload.copy {
            let copy =
                format!("SELECT pg_copy_logical_replication_slot(slot_name, '{name}') FROM pg_replication_slots");
            self.db.value(&copy);
        }
        name
    }

    pub fn end_run(&self) {
        let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name LIKE 'run%'";
        eventually("the run's slot to be released", || self.db.try_query(drop).is_ok());
    }
}
