use futures_util::future::join_all;
use mightyetl_core::admission::{Admission, Code};
use mightyetl_pg::batches::{Loaded, Loader};

use crate::support::{Fixture, KEY, ONE, SERIAL, Stage, batch, code};

#[tokio::test]
async fn rows_keep_their_order_and_text_at_every_size() {
    let f = Fixture::new().await;
    let admission = Admission::default().max_records(20_000).unwrap().max_payload_bytes(8 << 20).unwrap();
    let loader = Loader::new(f.database.clone(), admission);
    let mut expected = Vec::new();
    for records in [0, 1, 1000, 15_000] {
        let (body, rows) = batch("r", records);
        let loaded = loader.load(&body).await.unwrap();
        assert_eq!((loaded.response.lines().count(), loaded.replayed), (records, false));
        assert_eq!(loader.load_once("p", &format!("{KEY}-{records}"), &body).await.unwrap(), loaded);
        expected.extend([rows.clone(), rows].concat());
    }
    assert!(f.rows().await == expected);
}

#[tokio::test]
async fn batches_honour_rules_and_views() {
    let (body, rows) = batch("r", 500);
    for table in [
        "CREATE TABLE processed_data (data text);
         CREATE RULE r AS ON INSERT TO processed_data DO INSTEAD INSERT INTO kept (data) VALUES (NEW.data)",
        "CREATE VIEW processed_data AS TABLE kept",
    ] {
        let f = Fixture::with(&format!("CREATE TABLE kept (id serial, data text); {table}"), |same| same).await;
        f.loader.load(&body).await.unwrap();
        assert_eq!(f.value("SELECT string_agg(data, '' ORDER BY id) FROM kept").await, rows.concat());
    }
}

#[tokio::test]
async fn a_lasting_failure_stores_nothing_is_tried_once_and_leaves_the_key_usable() {
    let f = Fixture::new().await;
    f.execute(
        "CREATE SEQUENCE tries;
         ALTER TABLE processed_data ADD CONSTRAINT c CHECK (CASE WHEN data LIKE 'ID:secret0,%' THEN nextval('tries') < 0 END)",
    )
    .await;
    for records in [3, 1000] {
        let body = batch("secret", records).0;
        for refusal in [f.loader.load(&body).await.unwrap_err(), f.loader.load_once("p", KEY, &body).await.unwrap_err()]
        {
            assert_eq!(refusal.code(), Code::TargetFailure, "{refusal}");
            assert!(refusal.to_string().contains("23514") && !refusal.to_string().contains("secret"), "{refusal}");
        }
    }
    assert_eq!(f.value("SELECT last_value FROM tries").await, "4");
    assert!(!f.loader.load_once("p", KEY, ONE).await.unwrap().replayed);
    assert_eq!(f.rows().await, ["ID:a,"]);
    f.execute("DROP TABLE processed_data").await;
    for records in [3, 1000] {
        assert_eq!(code(f.loader.load(&batch("r", records).0).await), Code::TargetFailure);
    }
}

#[tokio::test]
async fn a_transient_failure_gets_three_attempts() {
    let case = async |stage, failures| {
        let f = Fixture::new().await;
        f.on_row(stage, &format!("IF nextval('calls') <= {failures} THEN RAISE serialization_failure; END IF")).await;
        let outcome = f.loader.load(ONE).await.map(drop).map_err(|refusal| refusal.code());
        assert_eq!(f.value("SELECT last_value FROM calls").await, "3");
        (outcome, f.rows().await.len())
    };
    let outcomes = join_all([case(Stage::Write, 2), case(Stage::Commit, 2), case(Stage::Commit, 3)]).await;
    assert_eq!(outcomes, [(Ok(()), 1), (Ok(()), 1), (Err(Code::TargetUnavailable), 0)]);
}

#[tokio::test]
async fn a_connection_lost_before_the_commit_is_tried_again() {
    for records in [1, 500] {
        let (f, (body, rows)) = (Fixture::new().await, batch("r", records));
        f.hold(Stage::Write).await;
        tokio::join!(f.loader.load(&body), f.cut_when_held()).0.unwrap();
        f.until_quiet().await;
        assert_eq!(f.rows().await, rows);
    }
}

#[tokio::test]
async fn without_a_key_a_lost_commit_is_neither_rerun_nor_called_retryable() {
    let f = Fixture::new().await;
    f.hold(Stage::Commit).await;
    assert_eq!(code(tokio::join!(f.loader.load(ONE), f.cut_when_held()).0), Code::InternalError);
    f.until_quiet().await;
    assert_eq!(f.rows().await, ["ID:a,"]);
}

#[tokio::test]
async fn a_session_that_the_server_ends_during_the_commit_is_in_doubt_too() {
    let f = Fixture::new().await;
    f.on_row(Stage::Commit, "PERFORM nextval('calls'), pg_terminate_backend(pg_backend_pid()), pg_sleep(60)").await;
    assert_eq!(code(f.loader.load(ONE).await), Code::InternalError);
    assert_eq!(f.value("SELECT last_value FROM calls").await, "1");
}

#[tokio::test]
async fn with_a_key_a_lost_commit_is_found_in_the_ledger() {
    let f = Fixture::new().await;
    f.hold(Stage::Commit).await;
    let loaded = tokio::join!(f.loader.load_once("p", KEY, ONE), f.cut_when_held()).0.unwrap();
    assert_eq!(loaded.response, "Processed: a");
    assert_eq!(f.rows().await, ["ID:a,"]);
}

#[tokio::test]
async fn the_lock_and_the_ledger_are_those_of_the_java_service() {
    let f = Fixture::new().await;
    f.execute(
        r#"BEGIN; SELECT pg_advisory_xact_lock(-4787146136270574724);
           INSERT INTO etl_idempotency_records VALUES
               ('bd90a3f3d3b56b7c1327df9f9969db3faf36232c1a8af20eed10955263eaa99d',
                encode(sha256('[{"id":"a"}]'), 'hex'), 'from Java')"#,
    )
    .await;
    assert_eq!(code(f.loader.load_once("mira", KEY, ONE).await), Code::RequestInProgress);
    f.execute("COMMIT").await;
    let replay = Loaded { response: "from Java".into(), replayed: true };
    assert_eq!(f.loader.load_once("mira", &format!("\"{KEY}\""), ONE).await.unwrap(), replay);
    assert_eq!(code(f.loader.load_once("mira", KEY, b"[{").await), Code::KeyReused);
    assert!(f.rows().await.is_empty());

    // Another principal, whose length counts UTF-16 code units.
    assert!(!f.loader.load_once("é😀", KEY, ONE).await.unwrap().replayed);
    let hash = format!("encode(sha256(convert_to('3:é😀:{KEY}', 'UTF8')), 'hex')");
    let stored = format!("SELECT response_body FROM etl_idempotency_records WHERE idempotency_key_hash = {hash}");
    assert_eq!(f.value(&stored).await, "Processed: a");
}

#[tokio::test]
async fn the_first_failing_check_decides() {
    let f = Fixture::new().await;
    let (large, long) = (vec![b'x'; (1 << 20) + 1], "é".repeat(513));
    for (principal, key, body, expected) in [
        ("", "", &b""[..], Code::InvalidJson),
        (" \t", "", &large, Code::PrincipalRequired),
        (&long, KEY, ONE, Code::PrincipalRequired),
        ("p", "", &large, Code::InvalidIdempotencyKey),
        ("p", &"k".repeat(15), ONE, Code::InvalidIdempotencyKey),
        ("p", &"k".repeat(129), ONE, Code::InvalidIdempotencyKey),
        ("p", &format!("\"{KEY}"), ONE, Code::InvalidIdempotencyKey),
        ("p", &format!("{KEY} 1"), ONE, Code::InvalidIdempotencyKey),
        ("p", KEY, &large, Code::PayloadTooLarge),
        (&long[2..], &"k".repeat(128), b"[{", Code::InvalidJson),
        ("p", &"k".repeat(16), br#"[{"id":"a"},{}]"#, Code::InvalidRecord),
    ] {
        assert_eq!(code(f.loader.load_once(principal, key, body).await), expected, "{key}");
    }
    assert_eq!(f.value("SELECT count(*) FROM etl_idempotency_records").await, "0");
    assert!(f.rows().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn rivals_for_one_key_store_once_whatever_the_default_isolation() {
    let strict = "SELECT current_database() AS name \\gset
        ALTER DATABASE :name SET default_transaction_isolation = 'repeatable read'";
    let f = Fixture::with(&format!("{SERIAL}{strict}"), |same| same).await;
    let loaders = [f.loader.clone(), f.another()];
    for round in 0..10 {
        let rivals = loaders
            .iter()
            .cycle()
            .take(64)
            .cloned()
            .map(|loader| tokio::spawn(async move { loader.load_once("p", &format!("{KEY}-{round}"), ONE).await }));
        let mut stored = 0;
        for outcome in join_all(rivals).await {
            match outcome.unwrap() {
                Ok(loaded) => stored += usize::from(!loaded.replayed),
                Err(refusal) => assert_eq!(refusal.code(), Code::RequestInProgress, "{refusal}"),
            }
        }
        assert_eq!((stored, f.rows().await.len()), (1, round + 1));
    }
}
