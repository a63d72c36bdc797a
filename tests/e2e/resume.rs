//! Replaying the output gives the source's tables, wherever the copy or the stream was broken off.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use mightyetl_test_servers::{Kafka, Postgres, Proxy};
use serde_json::Value;

use crate::consumer::events;
use crate::load::under_load;
use crate::support::{Job, kafka_target};
use crate::throttled::Throttled;

const ROWS: u32 = 5000;

/// A name, the type of `id`, the `id` of row number `#`, and the key's columns.
const TABLES: [(&str, &str, &str, &[&str]); 5] = [
    ("by_integer", "int", "# * 1000", &["id"]),
    ("by_pair", "int", "#", &["part", "id"]),
    ("by_text", "text", "'é''\\' || #", &["id"]),
    ("by_uuid", "uuid", "md5(#::text)::uuid", &["id"]),
    ("keyless", "int", "# / 20", &[]),
];

fn definitions() -> String {
    let table = |(name, ty, id, key): (&str, &str, &str, &[&str])| {
        let (identity, rows) = match key {
            [] => ("REPLICA IDENTITY FULL".into(), ROWS / 10),
            key => (format!("ADD PRIMARY KEY ({})", key.join(", ")), ROWS),
        };
        format!(
            "CREATE TABLE {name} (id {ty}, part int, body text); ALTER TABLE {name} {identity};
             INSERT INTO {name} SELECT {}, n % 3, 'old' FROM generate_series(1, {rows}) n;",
            id.replace('#', "n")
        )
    };
    // Being the smallest, it is copied last.
    TABLES.map(table).concat() + "CREATE TABLE last (id int PRIMARY KEY); INSERT INTO last VALUES (1)"
}

fn transaction(rng: &mut Rng) -> String {
    let count = rng.usize(1..4);
    let statement = |_| {
        let (table, _, id, _) = TABLES[rng.usize(..TABLES.len())];
        let [this, other] = [(); 2].map(|()| id.replace('#', &rng.u32(..ROWS * 3 / 2).to_string()));
        let n = rng.u32(..1000);
        match rng.u8(..4) {
            0 => format!("INSERT INTO {table} VALUES ({this}, {n} % 3, 'new') ON CONFLICT DO NOTHING"),
            1 => format!("UPDATE {table} SET body = 'v{n}' WHERE id = {this}"),
            2 => format!("DELETE FROM {table} WHERE id = {this}"),
            _ => format!(
                "UPDATE {table} SET id = {other} WHERE id = {this} AND NOT EXISTS (SELECT FROM {table} WHERE id = {other})"
            ),
        }
    };
    (0..count).map(statement).collect::<Vec<_>>().join(";")
}

/// The rows that the events leave, as sorted JSON.
fn replay(events: &[Value], key: &[&str]) -> Vec<String> {
    let (mut rows, mut copied) = (BTreeMap::<String, Vec<String>>::new(), BTreeSet::new());
    let identify = |row: &Value| match key {
        [] => row.to_string(),
        key => key.iter().map(|column| format!("{},", row[column])).collect(),
    };
    for event in events {
        let (op, before, after) = (event["op"].as_str().unwrap(), &event["before"], &event["after"]);
        if op == "t" {
            assert!(key.is_empty(), "a table with a key was started over");
            rows.clear();
        }
        if !before.is_null() {
            let removed = rows.entry(identify(before)).or_default().pop();
            assert!(removed.is_some() || !key.is_empty(), "a row without a key was never delivered: {event}");
        }
        if !after.is_null() {
            let same = rows.entry(identify(after)).or_default();
            if !key.is_empty() {
                assert!(op != "r" || copied.insert(identify(after)), "a row was copied twice: {event}");
                same.clear();
            }
            same.push(after.to_string());
        }
    }
    sorted(rows.into_values().flatten())
}

fn sorted(rows: impl Iterator<Item = String>) -> Vec<String> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort();
    rows
}

fn converges(seed: u64, in_copy: fn(&Proxy), in_stream: fn(&Proxy)) {
    let (db, kafka) = (Postgres::shared().database(), Kafka::shared());
    db.execute(&definitions());
    let proxy = Proxy::to(db.server().port());
    let targets = format!("{{ type: stdout }}, {}", kafka_target(kafka, "partitions: 3"));
    let job = Job::postgres(&db.url_at(proxy.port()), "copy_jobs: \"${JOBS}\"", &targets)
        .with("limits: { batch_rows: 50, queue_bytes: 8192, commit_interval: 20ms }");
    let copy_jobs = |jobs: u32| std::fs::write(job.folder().join(".env"), format!("JOBS={jobs}")).unwrap();

    under_load(&db, seed, transaction, |rng| {
        copy_jobs(2);
        for round in 0..5 {
            let mut run = Throttled::start(&job);
            assert!(run.pass(rng.usize(100..800)), "round {round} is past the copy");
            if round == 4 {
                in_copy(&proxy);
                run.recover();
            }
            run.kill(rng.u64(100..400));
        }

        // With one reader, the handover follows the last table's row.
        copy_jobs(1);
        let run = Throttled::start(&job);
        while run.next()["table"] != "public.last" {}
        run.kill(rng.u64(..20));
        let run = Throttled::start(&job);
        while run.pass(1) {}
        run.kill(0);

        for round in 0..4 {
            let mut run = Throttled::start(&job);
            assert!(!run.pass(rng.usize(1..200)), "round {round} is not in the stream");
            if round == 2 {
                in_stream(&proxy);
                run.recover();
            }
            run.kill(rng.u64(..200));
        }
    });

    job.run("run --until-caught-up").expect_code(0);
    let mut snapshots = BTreeSet::new();
    for (table, _, _, key) in TABLES {
        let events = events(kafka, &format!("{}.public.{table}", job.name));
        let rows = db.query(&format!("SELECT to_json(t) FROM {table} t")).into_iter().flatten().flatten();
        let rows = sorted(rows.map(|row| serde_json::from_str::<Value>(&row).unwrap().to_string()));
        assert!(replay(&events, key) == rows, "{table} differs");
        let copied = events.iter().filter(|event| event["op"] == "r");
        snapshots.extend(copied.map(|event| event["source"]["ts_us"].as_i64().unwrap()));
    }
    assert!(snapshots.len() >= 3, "Kafka has rows of only {} snapshots", snapshots.len());
}

#[test]
fn kills_with_a_cut_copy_and_a_silent_stream() {
    converges(3, Proxy::cut, Proxy::silence);
}

#[test]
fn kills_with_a_silent_copy_and_a_cut_stream() {
    converges(4, Proxy::silence, Proxy::cut);
}
