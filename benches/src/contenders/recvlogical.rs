//! `pg_recvlogical` over TCP into /dev/null, which neither parses nor publishes.

use std::process::Command;

use mightyetl_test_servers::eventually;

use crate::process::{Process, Usage};
use crate::source::Source;

pub fn drain(source: &Source, slot: &str) -> Usage {
    let mut command = Command::new(source.db.server().bin("pg_recvlogical"));
    command.args(["--dbname", &source.url(), "--slot", slot, "--endpos", &source.end]);
    command.args(["--start", "--no-loop", "--file=/dev/null", "--fsync-interval=0"]);
    Process::spawn(command.args(["--option=proto_version=1", "--option=publication_names=p"])).wait()
}

/// Panics if the slot still holds any of the backlog. It confirms only what it has written.
pub fn check_complete(source: &Source, slot: &str) {
    eventually("the slot to be released", || {
        source.db.query("SELECT 1 FROM pg_replication_slots WHERE active").is_empty()
    });
    let left = source.db.value(&format!(
        "SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
            '{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', 'p')"
    ));
    assert_eq!(left, "0", "messages that pg_recvlogical did not confirm");
}
