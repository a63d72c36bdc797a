//! Postgres's own ways to fill another database.

use std::process::Command;
use std::time::Instant;

use mightyetl_test_servers::Database;

use crate::process::{Process, Usage};
use crate::source::Source;

/// A subscription with its defaults, from when it is enabled until the backlog's last row is visible.
///
/// It does not wait for its commits to be flushed, and confirms to the source only those that are, so it loses nothing.
/// Its work is all in the servers' CPU time.
pub fn subscribe(source: &Source, run: &str, db: &Database) -> Usage {
    db.execute(&format!(
        "CREATE SUBSCRIPTION {run} CONNECTION '{}' PUBLICATION p
        WITH (create_slot = false, slot_name = {run}, copy_data = false, enabled = false)",
        source.url()
    ));
    let wait =
        |until: &str| format!("DO 'BEGIN WHILE NOT {until} LOOP PERFORM pg_sleep(0.005); COMMIT; END LOOP; END'");
    // The launcher may put off starting a worker, which is left out.
    db.execute(&format!("ALTER SUBSCRIPTION {run} ENABLE"));
    db.execute(&wait("EXISTS (SELECT FROM pg_stat_subscription WHERE pid IS NOT NULL)"));
    let start = Instant::now();
    db.execute(&wait("EXISTS (SELECT FROM done)"));
    let seconds = start.elapsed().as_secs_f64();
    db.execute(&format!(
        "ALTER SUBSCRIPTION {run} DISABLE; ALTER SUBSCRIPTION {run} SET (slot_name = NONE); DROP SUBSCRIPTION {run}"
    ));
    Usage { seconds, cpu_seconds: 0.0, rss_mib: 0.0 }
}

/// The published tables with their rows and keys. The memory is that of the shell, and so says nothing.
pub fn dump(source: &Source, db: &Database) -> Usage {
    let tables: Vec<_> = source.tables.iter().map(|table| format!("--table={table}")).collect();
    Usage { rss_mib: 0.0, ..Process::spawn(&mut dump_command(source, db, &tables.join(" "))).wait() }
}

pub fn dump_command(source: &Source, db: &Database, options: &str) -> Command {
    let script = r#""$0" --no-publications $4 "$1" | "$2" --no-psqlrc --quiet --set ON_ERROR_STOP=1 "$3""#;
    let mut command = Command::new("bash");
    command.args(["-o", "pipefail", "-c", script]).arg(db.server().bin("pg_dump")).arg(source.url());
    command.arg(db.server().bin("psql")).arg(db.url()).arg(options);
    command
}
