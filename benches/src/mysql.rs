//! MySQL and MariaDB servers for a benchmark.

use std::process::Command;

use mightyetl_test_servers::{Flavour, MySql, MySqlBuilder, MySqlDatabase};

/// As much memory as Postgres gets, and a redo log that a load does not outrun.
fn builder(flavour: Flavour) -> MySqlBuilder {
    let builder = MySql::builder(flavour).option("innodb-buffer-pool-size", "1G");
    match flavour {
        Flavour::MySql => builder.option("innodb-redo-log-capacity", "2G"),
        Flavour::MariaDb => builder.option("innodb-log-file-size", "2G").option("skip-log-bin", ""),
    }
}

/// A database that runs only read, so that its load need not be durable. MySQL has a binlog, and MariaDB none.
pub fn source(flavour: Flavour, name: &str) -> MySqlDatabase {
    let server = builder(flavour).start();
    server.execute(&format!("CREATE DATABASE {name} CHARACTER SET utf8mb4"));
    server.existing_database(name)
}

/// A MariaDB that flushes every commit.
pub fn target() -> MySql {
    builder(Flavour::MariaDb).durable().start()
}

/// Runs a script of `workloads/`, in which `:rows` stands for a number.
pub fn load(db: &MySqlDatabase, script: &str, rows: u64) {
    // Without these checks, MariaDB builds an empty table's pages in bulk.
    let unchecked = "SET unique_checks = 0, foreign_key_checks = 0;";
    let settings = if db.flavour() == Flavour::MariaDb { unchecked } else { "" };
    db.execute(&format!("{settings}\n{}", script.trim_end().replace(":rows", &rows.to_string())));
}

/// Keeps the server and the kernel from writing the workload out in the middle of someone's run.
pub fn settle(server: &MySql) {
    let tables = server.query(
        "SELECT concat(table_schema, '.', table_name) FROM information_schema.tables
        WHERE engine = 'InnoDB' AND table_schema NOT IN ('mysql', 'sys', 'information_schema')",
    );
    let tables: Vec<_> = tables.into_iter().flatten().flatten().collect();
    server.execute(&format!("FLUSH TABLES {} FOR EXPORT; UNLOCK TABLES", tables.join(", ")));
    Command::new("sync").arg("-f").arg(server.data_dir()).status().expect("cannot run sync");
}
