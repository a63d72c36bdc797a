/// Data in a source, and what must come out of it.
#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// Whether it runs without being named.
    pub usual: bool,
    /// Run in turn after `schema.sql`. They create the publication `p`, and a slot if there is a backlog.
    /// The cases on MySQL and MariaDB run theirs in their own way.
    pub scripts: &'static [&'static str],
    /// The changes or rows, apart from the one in the table `done`. Scripts see this as `:rows`.
    pub rows: u64,
    pub deletes: u64,
    /// Whether the rows are read from the tables and not from a slot.
    pub copy: bool,
    pub condition: Condition,
}

/// What makes a run harder than plain loopback does.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Plain,
    /// Postgres is reached over TLS.
    Tls,
    /// Postgres is a round trip of 20 ms away.
    Delay,
    /// The broker freezes for a while, once the first records have reached it.
    Stall,
}

/// The text of a script in `workloads/`.
macro_rules! script {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/workloads/", $name, ".sql"))
    };
}
pub(crate) use script;

pub const INSERTS: Workload = Workload::backlog("inserts", &[script!("backlog_inserts")], 1_000_000);
pub const WIDE: Workload = Workload::backlog("wide", &[script!("backlog_wide")], 100_000);
pub const LARGE: Workload = Workload::backlog("large", &[script!("backlog_large")], 5_000);
pub const UUID: Workload = Workload::backlog("uuid", &[script!("backlog_uuid")], 1_000_000);
pub const TABLES: Workload = Workload::backlog("tables", &[script!("backlog_tables")], 500_000);

impl Workload {
    pub const fn backlog(name: &'static str, scripts: &'static [&'static str], rows: u64) -> Self {
        Self { name, usual: true, scripts, rows, deletes: 0, copy: false, condition: Condition::Plain }
    }

    pub const fn existing(name: &'static str, rows: u64) -> Self {
        Self { copy: true, ..Self::backlog(name, &[script!("existing")], rows) }
    }

    /// The rows that a backlog of inserts leaves in its tables.
    pub const fn copied(self, name: &'static str) -> Self {
        Self { name, copy: true, ..self }
    }

    pub const fn under(self, name: &'static str, condition: Condition) -> Self {
        Self { name, condition, ..self }
    }

    pub const fn on_request(self) -> Self {
        Self { usual: false, ..self }
    }

    /// The events that it gives, without tombstones.
    pub const fn events(&self) -> u64 {
        self.rows + 1
    }
}
