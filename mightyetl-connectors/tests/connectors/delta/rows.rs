//! What changes do to rows and to files.

use std::collections::BTreeMap;
use std::fs;

use mightyetl_core::testkit::Script;
use mightyetl_core::{DeadLetters, ErrorKind, LetterFile, Pipeline};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

#[tokio::test]
async fn random_changes_leave_the_sources_rows() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut below = |limit: u32| random.next_u32() % limit;
    let lake = Lake::new();
    let columns = [("id", Type::Text), ("v", Type::Int32), ("big", Type::Text)];
    let (keyed, loose) = (table("keyed", &columns, &[0]), table("loose", &columns, &[]));
    let mut source = BTreeMap::<u32, (u32, u32)>::new();
    let mut target = opened(lake.target().file_bytes(1)).await;
    for round in 0..30 {
        let (mut by_key, mut whole) = (Vec::new(), Vec::new());
        // Without a key, many rows are equal.
        let alike = |(v, big): (u32, u32)| format!("-,{},{}", v % 2, big % 2);
        for _ in 0..below(25) {
            let (id, other, new) = (below(30), below(30), (below(100), below(100)));
            let (op, cells, old, new) = match (source.remove(&id), below(50)) {
                (_, 0) => (Op::Truncate, String::new(), None, None),
                (None, _) => (Op::Insert, format!("{id},{},{}", new.0, new.1), None, Some((id, new))),
                (old, 1..10) => (Op::Delete, format!("{id},?,?"), old, None),
                (Some(old), 10..30) if !source.contains_key(&other) => {
                    (Op::Update, format!("{id},?,?,{other},{},?", new.0), Some(old), Some((other, (new.0, old.1))))
                }
                (Some(old), 10..40) => (Op::Update, format!("{id},{},?", new.0), Some(old), Some((id, (new.0, old.1)))),
                (old, _) => (Op::Update, format!("{id},{},{}", new.0, new.1), old, Some((id, new))),
            };
            source.retain(|_, _| op != Op::Truncate);
            source.extend(new);
            by_key.push((op, cells));
            whole.push((op, old.into_iter().chain(new.map(|it| it.1)).map(alike).collect::<Vec<_>>().join(",")));
        }
        let batches = by_key.chunks(4).map(|it| batch_of(&keyed, false, it));
        let batches: Vec<_> = batches.chain([batch_of(&loose, false, &whole)]).collect();
        commit(&mut target, &batches).await.unwrap();
        if round % 7 == 0 {
            target = opened(lake.target().file_bytes(1)).await;
        }
        let mut rows: Vec<_> = source.iter().map(|(id, (v, big))| format!("{id},{v},{big}")).collect();
        let mut others: Vec<_> = source.values().copied().map(alike).collect();
        rows.sort();
        others.sort();
        assert_eq!((lake.rows("keyed").await, lake.rows("loose").await), (rows, others), "in round {round}");
    }
}

#[tokio::test]
async fn a_replay_over_the_copy_converges() {
    let (lake, t) = (Lake::new(), table("t", &[("id", Type::Int32), ("v", Type::Text), ("big", Type::Text)], &[0]));
    let mut target = opened(lake.target()).await;
    let copy = batch(&t, &[(Op::Read, "1,new,x"), (Op::Read, "3,moved,y")]);
    let replay = [
        (Op::Insert, "1,old,x"),
        (Op::Update, "1,new,?"),
        (Op::Update, "2,?,?,3,moved,?"),
        (Op::Update, "4,gone,?"),
        (Op::Delete, "4,?,?"),
        (Op::Update, "5,whole,z"),
    ];
    commit(&mut target, &[copy, batch_of(&t, true, &replay)]).await.unwrap();
    assert_eq!(lake.rows("t").await, ["1,new,x", "3,moved,y", "5,whole,z"]);

    let error = commit(&mut target, &[batch_of(&t, true, &[(Op::Update, "7,?,?,8,lost,?")])]).await.unwrap_err();
    assert!(error.cause().contains("changed its key"), "{error}");
}

#[tokio::test]
async fn a_batch_reads_and_rewrites_only_the_files_with_its_keys() {
    let scattered = |n: u32| format!("{:08x}-0000-4000-8000-000000000000", n.wrapping_mul(0x9e37_79b9));
    for (ty, key) in [(Type::Int64, &(|n: u32| n.to_string()) as &dyn Fn(u32) -> String), (Type::Uuid, &scattered)] {
        let (lake, t) = (Lake::new(), table("t", &[("id", ty.clone()), ("v", Type::Text)], &[0]));
        let change = |op, n, value| (op, format!("{},{value}", key(n)));
        let (mut target, mut files) = (opened(lake.target().file_bytes(1)).await, Vec::new());
        for file in 0..4 {
            let rows: Vec<_> = (0..100).map(|n| change(Op::Read, file * 100 + n, "a")).collect();
            commit(&mut target, &[batch_of(&t, false, &rows)]).await.unwrap();
            files.extend(lake.files("t").await.into_iter().find(|it| !files.contains(it)));
        }
        if ty == Type::Uuid {
            commit(&mut target, &[batch_of(&t, false, &[change(Op::Delete, 999, "?")])]).await.unwrap();
        }
        let others = [0, 1, 3].map(|index| lake.folder("t").join(&files[index]));
        others.iter().for_each(|path| fs::rename(path, path.with_extension("away")).unwrap());
        commit(&mut target, &[batch_of(&t, false, &[change(Op::Update, 250, "b")])]).await.unwrap();
        others.iter().for_each(|path| fs::rename(path.with_extension("away"), path).unwrap());

        let (now, rows) = (lake.files("t").await, lake.rows("t").await);
        assert_eq!(Vec::from_iter(files.iter().map(|it| now.contains(it))), [true, true, false, true]);
        assert!(rows.len() == 400 && rows.contains(&change(Op::Read, 250, "b").1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn many_commits_leave_few_files_and_a_checkpoint_of_the_log() {
    let (lake, t) = (Lake::new(), pairs("t"));
    let mut target = opened(lake.target().mode(Mode::Append)).await;
    for id in 0..100 {
        commit(&mut target, &[batch(&t, &[(Op::Insert, &format!("{id},a"))])]).await.unwrap();
    }
    assert!(lake.files("t").await.len() < 16);
    let log = lake.folder("t").join("_delta_log");
    let commits = (0..100).map(|version| log.join(format!("{version:020}.json")));
    for path in commits {
        let text = fs::read_to_string(&path).unwrap();
        assert!(!text.contains("\"remove\"") || !text.contains("\"dataChange\":true"), "a history only grows");
        fs::remove_file(path).unwrap();
    }
    // The checkpoint alone has the rows, the columns and the pipeline's transaction.
    let mut target = opened(lake.target().mode(Mode::Append)).await;
    commit(&mut target, &[batch(&t, &[(Op::Delete, "7,?"), (Op::Truncate, "")])]).await.unwrap();
    let program = "t = DeltaTable('t').to_pyarrow_table()\nprint(len(t), sorted(set(t['_op'].to_pylist())))";
    assert_eq!(lake.python(program), "102 ['delete', 'insert', 'truncate']");
}

#[tokio::test]
async fn a_value_that_does_not_fit_is_one_dead_letter() {
    let (lake, t) = (Lake::new(), table("t", &[("id", Type::Int32), ("day", Type::Date)], &[0]));
    let copy = [(Op::Read, "1,2024-05-01"), (Op::Read, "2,infinity"), (Op::Read, "-,2024-05-01"), (Op::Read, "3,-")];
    let mut changes = Batch::new("later");
    changes.push(Op::Update, &t, 1, ["1", "0044-03-15 BC"].map(Cell::Value)).unwrap();
    changes.push(Op::Update, &t, 2, ["3", "2024-05-03"].map(Cell::Value)).unwrap();
    let script = Script(vec![batch(&t, &copy), changes]);
    let pipeline = || Pipeline::new("job", script.clone()).state(lake.0.path().join("state")).to(lake.target());
    let error = pipeline().run().await.unwrap_err();
    assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("day")));

    let letters = lake.0.path().join("letters.jsonl");
    pipeline().dead_letters(DeadLetters::new(LetterFile::new(&letters)).max_share(1.0)).run().await.unwrap();
    assert_eq!(lake.rows("t").await, ["1,2024-05-01", "3,2024-05-03"]);
    let letters = fs::read_to_string(letters).unwrap();
    assert!(letters.contains("infinity") && letters.contains("0044-03-15 BC") && letters.contains("column of the key"));

    fs::write(lake.0.path().join("letters.jsonl"), letters.replace("infinity", "2024-05-02")).unwrap();
    let store = DeadLetters::new(LetterFile::new(lake.0.path().join("letters.jsonl"))).max_share(1.0);
    let retried = pipeline().dead_letters(store).retry().await.unwrap();
    assert_eq!((retried.delivered, retried.left.len()), (1, 2), "{:?}", retried.left);
    assert_eq!(lake.rows("t").await, ["1,2024-05-01", "2,2024-05-02", "3,2024-05-03"]);
}

#[tokio::test]
async fn rows_that_are_not_the_pipelines_stay_unless_it_is_told() {
    let lake = Lake::new();
    lake.python(
        "for name in ['refuse', 'append', 'upsert', 'replace']:
    write_deltalake(name, pa.table({'ID': pa.array([1, 2], pa.int64()), 'v': ['theirs'] * 2}))",
    );
    for (name, existing_rows, rows) in [
        ("refuse", ExistingRows::Refuse, &["1,theirs", "2,theirs"][..]),
        ("append", ExistingRows::Append, &["1,theirs", "2,ours", "2,theirs"]),
        ("upsert", ExistingRows::Upsert, &["1,theirs", "2,ours"]),
        ("replace", ExistingRows::Replace, &["2,ours"]),
    ] {
        let mut target = opened(lake.target().existing_rows(existing_rows)).await;
        let outcome = commit(&mut target, &[batch(&pairs(name), &[(Op::Read, "2,ours")])]).await;
        assert_eq!(outcome.is_err_and(|error| error.cause().contains("already has rows")), name == "refuse");
        assert_eq!(lake.rows(name).await, rows);
    }
}
