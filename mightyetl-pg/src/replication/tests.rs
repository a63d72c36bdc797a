use std::time::Duration;

use mightyetl_core::ErrorKind::Fatal;
use mightyetl_test_servers::{Database, Postgres, eventually};
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::time::timeout;

use super::inbox::{Inbox, MAX_MESSAGE};
use super::*;
use crate::pgoutput::{Field, Message, decode};
use crate::sql::literal;
use crate::testing::{seeded, settings};

const SETUP: &str = "CREATE TABLE t (v text); CREATE PUBLICATION p FOR TABLE t";

fn create_slot(name: &str) -> String {
    format!("CREATE_REPLICATION_SLOT {name} LOGICAL pgoutput NOEXPORT_SNAPSHOT")
}

async fn connect(database: &Database) -> Replication {
    let settings = settings(&database.url());
    tokio::spawn(async move { Replication::connect(&settings).await }).await.unwrap().unwrap()
}

/// Runs `setup`, then streams from a new slot named as the database.
async fn follow(database: &Database, setup: &str, publication: &str) -> WalStream {
    database.execute(setup);
    let mut replication = connect(database).await;
    let slot = replication.query(&create_slot(database.name())).await.unwrap().remove(0);
    assert_eq!(slot[2], None);
    replication.start(database.name(), publication, slot[1].as_ref().unwrap().parse().unwrap()).await.unwrap()
}

/// Reads until `pick` takes a frame.
async fn until<T>(stream: &mut WalStream, mut pick: impl FnMut(Frame<'_>) -> Option<T>) -> Result<T> {
    loop {
        while let Some(frame) = stream.next()? {
            if let Some(picked) = pick(frame) {
                return Ok(picked);
            }
        }
        timeout(Duration::from_secs(60), stream.fill(usize::MAX)).await.expect("a frame")?;
    }
}

/// The first field of each insert or the content of each message, and the end of the transaction.
async fn transaction(stream: &mut WalStream) -> Result<(Vec<String>, Lsn)> {
    let mut values = Vec::new();
    let end = until(stream, |frame| {
        let Frame::Data { lsn, payload, .. } = frame else { return None };
        let text = match decode(payload).unwrap() {
            Message::Insert { new, .. } => new.iter().next()?,
            Message::Logical { content, .. } => Field::Text(content),
            Message::Commit { end_lsn, .. } if !values.is_empty() => return Some((lsn, end_lsn)),
            _ => return None,
        };
        let Field::Text(text) = text else { panic!("{text:?}") };
        values.push(String::from_utf8(text.to_vec()).unwrap());
        None
    });
    let (frame_lsn, end_lsn) = end.await?;
    assert_eq!(frame_lsn, end_lsn);
    Ok((values, end_lsn))
}

fn slot_state(database: &Database) -> String {
    let state = "SELECT concat(active, ' ', confirmed_flush_lsn) FROM pg_replication_slots";
    database.value(&format!("{state} WHERE slot_name = {}", literal(database.name())))
}

#[tokio::test]
async fn p24_streams_a_publication_of_any_name_and_frees_the_slot() {
    let (database, name) = (Postgres::shared().database(), r#"My "Pub", it's \n"#);
    let setup = format!("CREATE TABLE t (v text); CREATE PUBLICATION {} FOR TABLE t", ident(name));
    let mut stream = follow(&database, &setup, name).await;
    database.execute("BEGIN; INSERT INTO t VALUES ('é'); SELECT pg_logical_emit_message(true, 'p', 'note'); COMMIT");
    let (values, end) = transaction(&mut stream).await.unwrap();
    assert_eq!(values, &["é", "note"][..if database.server().version() >= 14 { 2 } else { 1 }]);
    assert!(stream.socket().is_some());

    let error = connect(&database).await.start(database.name(), name, end).await.err().unwrap();
    assert!(error.is_transient() && error.cause().contains("55006"), "{error}");

    stream.report(end, end, true).await.unwrap();
    until(&mut stream, |frame| matches!(frame, Frame::Keepalive { wal_end, .. } if wal_end >= end).then_some(()))
        .await
        .unwrap();
    tokio::spawn(stream.finish()).await.unwrap().unwrap();
    assert_eq!(slot_state(&database), format!("f {end}"));
}

#[tokio::test]
async fn finishing_inside_a_large_transaction_still_delivers_the_last_report() {
    let database = Postgres::shared().database();
    let mut stream = follow(&database, SETUP, "p").await;
    database.execute("INSERT INTO t VALUES ('first')");
    let (_, end) = transaction(&mut stream).await.unwrap();
    database.execute("INSERT INTO t SELECT repeat('x', 100000) FROM generate_series(1, 3000)");
    until(&mut stream, |frame| matches!(frame, Frame::Data { payload: [b'I', ..], .. }).then_some(())).await.unwrap();
    stream.report(end, end, false).await.unwrap();
    stream.finish().await.unwrap();
    assert_eq!(slot_state(&database), format!("f {end}"));
}

#[tokio::test]
async fn p14_a_huge_value_passes_over_tls_and_the_buffer_shrinks_again() {
    let database = Postgres::builder().tls().start().database();
    let mut stream = follow(&database, SETUP, "p").await;
    assert!(stream.0.link.is_encrypted());
    database.execute("INSERT INTO t VALUES (repeat('ab', 10000000)), ('small')");
    assert!(transaction(&mut stream).await.unwrap().0 == ["ab".repeat(10_000_000), "small".to_owned()]);
    assert!(stream.0.inbox.room(1 << 20).unwrap().capacity() < 2 << 20);

    database.server().crash();
    assert!(transaction(&mut stream).await.unwrap_err().is_transient());
}

#[tokio::test]
async fn p13_a_publication_younger_than_the_slot_is_fatal() {
    let database = Postgres::shared().database();
    database.execute(&format!("ALTER DATABASE {} SET client_min_messages = error", database.name()));
    let mut stream = follow(&database, "CREATE TABLE t (v text)", "p").await;
    database.execute("INSERT INTO t VALUES ('lost'); CREATE PUBLICATION p FOR TABLE t; INSERT INTO t VALUES ('seen')");
    let error = transaction(&mut stream).await.unwrap_err();
    assert!(error.kind() == Fatal && error.remedy().unwrap().contains("before its slot"), "{error}");
}

#[tokio::test]
async fn t2_other_encodings_are_converted_and_invalid_bytes_are_fatal() {
    for encoding in ["LATIN1", "SQL_ASCII"] {
        let database = Postgres::shared().database_with(&format!("ENCODING '{encoding}'"));
        let mut stream = follow(&database, SETUP, "p").await;
        database.execute(r"INSERT INTO t VALUES (E'caf\xe9')");
        let streamed = transaction(&mut stream).await.map(|(mut values, _)| values.pop());
        let selected = settings(&database.url()).connect().await.unwrap().value("TABLE t").await;
        for value in [streamed, selected] {
            if encoding == "LATIN1" {
                assert_eq!(value.unwrap().unwrap(), "café");
            } else {
                let error = value.unwrap_err();
                assert!(error.kind() == Fatal && error.remedy().unwrap().contains("SQL_ASCII"), "{error}");
            }
        }
    }
}

#[tokio::test]
async fn a_server_without_room_or_logical_wal_names_the_setting() {
    for (setting, value) in [("max_replication_slots", "1"), ("wal_level", "replica")] {
        let database = Postgres::builder().setting(setting, value).start().database();
        let mut replication = connect(&database).await;
        replication.query("CREATE_REPLICATION_SLOT taken PHYSICAL").await.unwrap();
        let error = replication.query(&create_slot("more")).await.unwrap_err();
        assert!(error.kind() == Fatal && error.remedy().unwrap().contains(setting), "{error}");
        assert_eq!(replication.query("IDENTIFY_SYSTEM").await.unwrap()[0][3].as_deref(), Some(database.name()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn s7_dropping_the_connection_cancels_a_waiting_slot() {
    for server in [Postgres::builder().start(), Postgres::builder().tls().start()] {
        let database = server.database();
        let writer = settings(&database.url()).connect().await.unwrap();
        writer.batch_execute("BEGIN; SELECT txid_current()").await.unwrap();
        let mut replication = connect(&database).await;
        assert!(timeout(Duration::from_millis(100), replication.query(&create_slot("waiting"))).await.is_err());
        let slots = || database.value("SELECT count(*) FROM pg_replication_slots");
        eventually("the slot is under way", || slots() == "1");
        assert!(replication.query("IDENTIFY_SYSTEM").await.unwrap_err().cause().contains("abandoned"));
        drop(replication);
        eventually("the slot is gone", || slots() == "0");
    }
}

/// Feeds the pieces in turn and collects every message.
fn split<'a>(pieces: impl Iterator<Item = &'a [u8]>, max_message: usize) -> Result<Vec<(u8, Vec<u8>)>> {
    let (mut inbox, mut messages) = (Inbox::new(max_message), Vec::new());
    for piece in pieces {
        inbox.room(8)?.extend(piece);
        while let Some((tag, body)) = inbox.take()? {
            messages.push((tag, inbox.body(body).to_vec()));
        }
    }
    Ok(messages)
}

#[test]
fn impossible_lengths_are_refused_at_once() {
    for header in [b"d\0\0\0\x03", b"d\x40\0\0\x05", b"d\xff\xff\xff\xff"] {
        assert!(split([&header[..]].into_iter(), MAX_MESSAGE).is_err());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn messages_survive_any_cut(messages in vec((any::<u8>(), vec(any::<u8>(), 0..100)), 0..8), size in 1..70usize) {
        let encode = |(tag, body): &(u8, Vec<u8>)| [&[*tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat();
        let bytes: Vec<u8> = messages.iter().flat_map(encode).collect();
        prop_assert_eq!(split(bytes.chunks(size), MAX_MESSAGE).unwrap(), messages);
    }

    #[test]
    fn arbitrary_bytes_never_panic(bytes in vec(prop_oneof![3 => Just(0), 1 => any::<u8>()], 0..80), size in 1..20usize) {
        if let Ok(messages) = split(bytes.chunks(size), 1 << 16) {
            prop_assert!(messages.iter().map(|(_, body)| body.len() + 5).sum::<usize>() <= bytes.len());
        }
        prop_assert_eq!(stream::frame(&[b"w", &bytes[..]].concat()).is_ok(), bytes.len() >= 24);
        prop_assert_eq!(stream::frame(&[b"k", &bytes[..]].concat()).is_ok(), bytes.len() >= 17);
        prop_assert!(Fields::of(&bytes).and_then(texts).map_or(0, |row| row.len()) <= bytes.len());
        prop_assert!(Complaint::parse(&bytes).as_error().cause().contains("SQLSTATE"));
    }
}
