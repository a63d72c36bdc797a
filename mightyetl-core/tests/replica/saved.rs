//! The replica's file.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use mightyetl_core::replica::Map;
use mightyetl_core::testkit::{Contents, Guarantee, Script, check_target};
use mightyetl_core::{Batch, Context, Op, Pipeline, Replica, Result, Table, TableName, Target};

use crate::support::{Driver, LANE, NULL, SAME, contents, table};

const FORMAT_1: &[u8] = include_bytes!("format-1.replica");

type Notes = Map<i64, Option<String>>;

fn notes() -> Arc<Table> {
    table("notes", &[(1, "id"), (2, "body")])
}

fn replica(path: &Path, table: &str) -> (Replica, Notes) {
    let mut replica = Replica::saved(path);
    let map = replica.map_with(table, Some);
    (replica, map)
}

async fn open(path: &Path) -> Result<(Driver, Notes)> {
    let (replica, map) = replica(path, "s.notes");
    Ok((Driver::open(replica).await?, map))
}

#[tokio::test]
async fn it_is_exactly_once_and_shuts_out_an_older_writer() {
    let folder = tempfile::tempdir().unwrap();
    let make = |name: &str| replica(&folder.path().join(name), &format!("kit.{name}"));
    let read = async |name: &str| {
        // Half a script is never ready, so it is declared so, in memory only.
        let ((mut replica, map), mut ready) = (make(name), Batch::new(LANE));
        ready.push(Op::Ready, &Arc::new(Table::new(TableName::new("kit", name), [])), 0, [""; 0]).unwrap();
        replica.open(&Context::new(name)).await.unwrap();
        replica.write(&ready).await.unwrap();
        replica.reached(&Default::default()).await.unwrap();
        Contents::Rows(BTreeMap::from_iter(contents(&map).into_iter().map(|(id, value)| (id, value.unwrap()))))
    };
    check_target(Guarantee::ExactlyOnce, |name| make(name).0, read).await;
}

#[tokio::test]
async fn format_1_opens() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    fs::write(&path, FORMAT_1).unwrap();
    let (mut replica, notes) = replica(&path, "s.notes");
    let log = replica.map("s.log", |row: &(String,)| row.0.clone());
    let mut driver = Driver::open(replica).await.unwrap();
    assert_eq!(driver.count(), 9);
    assert_eq!(contents(&notes), [(1, Some("é\n:-".into())), (3, None)]);
    assert_eq!(log.snapshot().get_all("twice").count(), 2);

    driver.apply(Op::Delete, &self::notes(), &["1", SAME]).await;
    driver.apply(Op::Delete, &table("log", &[(1, "line")]), &["twice"]).await;
    assert_eq!((notes.snapshot().len(), log.snapshot().get_all("twice").count()), (1, 1));
}

#[tokio::test]
async fn half_a_save_is_ignored_and_any_other_damage_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    fs::write(&path, [FORMAT_1, b"{\"pipeline\":\"te"].concat()).unwrap();
    let (mut driver, _) = open(&path).await.unwrap();
    driver.apply(Op::Insert, &notes(), &["4", NULL]).await;
    driver.commit().await.unwrap();
    assert_eq!(open(&path).await.unwrap().1.snapshot().len(), 3);

    for index in 0..FORMAT_1.len() {
        let mut flipped = FORMAT_1.to_vec();
        flipped[index] ^= 1;
        for damaged in [&flipped[..], &FORMAT_1[..index]] {
            fs::write(&path, damaged).unwrap();
            let refusal = open(&path).await.err().unwrap_or_else(|| panic!("damage at {index} went unnoticed"));
            assert!(!refusal.is_transient() && refusal.remedy().is_some(), "{refusal}");
            assert_eq!(fs::read(&path).unwrap(), damaged);
        }
    }
}

#[tokio::test]
async fn a_file_that_is_not_this_replicas_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    for (text, cause) in [("mightyetl-replica 2 anything", "format 2"), ("a letter", "not a saved replica")] {
        fs::write(&path, text).unwrap();
        assert!(open(&path).await.err().unwrap().cause().contains(cause));
        assert!(replica(&path, "s.notes").0.remove(&Context::new("test")).await.is_err() && path.exists());
    }
    fs::write(&path, FORMAT_1).unwrap();
    let refusal = replica(&path, "s.notes").0.open(&Context::new("other")).await.unwrap_err();
    assert!(refusal.cause().contains("belongs to the pipeline \"test\""), "{refusal}");
}

#[tokio::test]
async fn a_map_of_a_table_whose_changes_went_by_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    fs::write(&path, FORMAT_1).unwrap();
    let (mut driver, _) = open(&path).await.unwrap();
    driver.apply(Op::Insert, &table("other", &[(1, "id")]), &["1"]).await;
    driver.commit().await.unwrap();
    for table in ["s.other", "s.log"] {
        assert_eq!(Driver::open(replica(&path, table).0).await.err().unwrap().table(), Some(table));
    }
}

#[tokio::test]
async fn a_save_appends_what_changed_and_the_file_stays_bounded() {
    let folder = tempfile::tempdir().unwrap();
    let (path, body) = (folder.path().join("notes"), "x".repeat(100_000));
    let size = || fs::metadata(&path).unwrap().len();
    let (mut driver, _) = open(&path).await.unwrap();
    driver.copy(&notes(), &[&["1", &body]]).await;
    driver.commit().await.unwrap();
    let before = size();
    driver.apply(Op::Insert, &notes(), &["2", "small"]).await;
    driver.commit().await.unwrap();
    assert!((before + 1..before + 500).contains(&size()));

    for _ in 0..40 {
        driver.apply(Op::Update, &notes(), &["1", SAME]).await;
        driver.commit().await.unwrap();
        assert!(size() < 1_500_000);
    }
    assert_eq!(contents(&open(&path).await.unwrap().1), [(1, Some(body)), (2, Some("small".into()))]);
}

#[tokio::test]
async fn a_failed_save_is_made_good_by_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let (path, lock) = (folder.path().join("notes"), folder.path().join("notes.lock"));
    let (mut driver, _) = open(&path).await.unwrap();
    driver.copy(&notes(), &[]).await;
    driver.commit().await.unwrap();
    driver.apply(Op::Insert, &notes(), &["1", NULL]).await;
    fs::remove_file(&lock).and_then(|()| fs::create_dir(&lock)).unwrap();
    driver.commit().await.unwrap_err();
    fs::remove_dir(&lock).unwrap();
    driver.reopen().await.unwrap();
    assert_eq!(contents(&open(&path).await.unwrap().1), [(1, None)]);
}

#[tokio::test]
async fn starting_again_forgets_the_rows_and_removing_deletes_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notes");
    let pipeline = |id: &str| {
        let (mut batch, (replica, map)) = (Batch::new(LANE), replica(&path, "s.notes"));
        batch.push(Op::Read, &notes(), 1, [id, "a"]).unwrap();
        (Pipeline::new("test", Script(vec![batch])).state(folder.path()).to(replica), map)
    };
    for (id, again, expected) in [("1", false, 1), ("2", false, 1), ("3", true, 3)] {
        let (pipeline, map) = pipeline(id);
        if again { pipeline.again() } else { pipeline }.run().await.unwrap();
        assert_eq!(contents(&map), [(expected, Some("a".into()))]);
    }
    assert_eq!(pipeline("4").0.remove().await.unwrap().len(), 1);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
