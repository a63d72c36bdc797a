use std::sync::Arc;

use mightyetl_core::{Context, ErrorKind, Op, Table, Target};
use mightyetl_test_servers::unique;

use crate::support::*;

#[tokio::test]
async fn k5_colliding_topics_are_refused_before_anything_is_written() {
    let long = "n".repeat(249);
    let pairs = [
        [table("s", "a b"), table("s", "a$b")],
        [table("s", &format!("{long}1")), table("s", &format!("{long}2"))],
        [table("s", "a_b"), table("s_a", "b")],
    ];
    for pair in pairs {
        let name = unique("clash");
        let up_front = listing(&name, &pair, target()).run().await.unwrap_err();
        assert_eq!(topics(&name), []);
        let mut batch = inserts(&pair[0], 0..1, "a");
        batch.push(Op::Insert, &pair[1], 2, ["1", "b"]).unwrap();
        let on_first_sight = deliver(target(), &name, &batch).await.unwrap_err();
        assert_eq!(topics(&format!("{name}.s")), []);
        for error in [up_front, on_first_sight] {
            assert_eq!(error.kind(), ErrorKind::Fatal);
            assert!(pair.iter().all(|table| error.cause().contains(&table.name.to_string())), "{error}");
        }
    }
}

#[tokio::test]
async fn k5_a_clash_with_an_existing_topic_is_refused() {
    let (name, table) = (unique("taken"), table("s", "t"));
    create_topic(&format!("{name}_s_t"), ("cleanup.policy", "delete")).await;
    let up_front = listing(&name, std::slice::from_ref(&table), target()).run().await.unwrap_err();
    for error in [up_front, deliver(target(), &name, &inserts(&table, 0..1, "a")).await.unwrap_err()] {
        assert!(!error.is_transient() && error.cause().contains(&format!("existing topic {name}_s_t")), "{error}");
    }
}

#[tokio::test]
async fn k7_a_compacted_topic_is_refused_for_records_without_a_key() {
    let (name, keyed) = (unique("compact"), table("s", "t"));
    let keyless = Arc::new(Table::clone(&keyed).with_key([]));
    create_topic(&format!("{name}.s.t"), ("cleanup.policy", "compact")).await;
    for (table, truncates, remedy) in [(&keyed, true, "truncates: false"), (&keyless, false, "primary key")] {
        let target = || target().truncates(truncates);
        let up_front = listing(&name, std::slice::from_ref(table), target()).run().await.unwrap_err();
        for error in [up_front, deliver(target(), &name, &inserts(table, 0..1, "a")).await.unwrap_err()] {
            assert!(!error.is_transient() && error.remedy().unwrap().contains(remedy), "{error}");
        }
    }
    deliver(target().truncates(false), &name, &inserts(&keyed, 0..1, "a")).await.unwrap();
    assert_eq!(ids(&read(&format!("{name}.s.t"))), [0]);
}

#[tokio::test]
async fn more_replicas_than_brokers_is_fatal_and_check_finds_it() {
    let (context, mut target) = (Context::new(&unique("replicas")), target().replication_factor(3));
    for error in [target.check(&context).await.remove(0), target.open(&context).await.unwrap_err()] {
        assert!(!error.is_transient() && error.remedy().unwrap().contains("replication_factor"), "{error}");
    }
}
