use std::fs;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::testkit::fault::Fault;
use crate::testkit::{Recorder, Script};
use crate::*;

/// Rows of `t (id, v)`, at offsets from 1: `+1,a` inserts, `=1,a` updates, `-1,~` deletes, `r1,a` reads, `!` truncates,
/// `?text` cannot be parsed, and `|` ends a batch. `~` is an unchanged cell.
fn script(keyed: bool, records: &str) -> Rows {
    let table = Table::new(TableName::new("", "t"), [Column::new("id", Type::Int32), Column::new("v", Type::Text)]);
    let (table, mut offsets) = (Arc::new(table.with_key(keyed.then_some(0))), 1..);
    let batch = |records: &str| {
        let mut batch = Batch::new("log");
        for (record, offset) in records.split_whitespace().zip(&mut offsets) {
            let (sign, rest) = record.split_at(1);
            let cells = rest.split_terminator(',').map(|text| if text == "~" { Cell::Unchanged } else { text.into() });
            match "+=-r!".find(sign).map(|op| [Op::Insert, Op::Update, Op::Delete, Op::Read, Op::Truncate][op]) {
                Some(op) => batch.push(op, &table, offset, cells).unwrap(),
                None => batch.reject(offset, rest, Error::record("it is garbled").at(format!("line {offset}"))),
            }
        }
        batch
    };
    Rows(Script(records.split('|').map(batch).collect()), records.starts_with('r'))
}

/// A script, and whether it is a finite source's.
struct Rows(Script, bool);

#[async_trait]
impl Source for Rows {
    async fn open(&mut self, _: &Context) -> Result<Catalog> {
        Ok(Catalog { finite: self.1, ..Catalog::default() })
    }

    async fn run(&mut self, from: Resume, out: &Feed) -> Result<()> {
        self.0.run(from, out).await
    }
}

fn value(change: Change<'_>) -> &str {
    change.after().and_then(|row| row.cell(1).value()).unwrap_or_default()
}

/// Rejects the value `bad` unless it is mended, filters `skip`, and makes `many` three rows.
fn step(mended: bool) -> impl Transform {
    map(move |change, out| match value(change) {
        "bad" if !mended => out.keep(change).and(Err(Error::record("it is bad").in_column("v"))),
        "skip" => Ok(()),
        "many" => {
            ["m1", "odd", "m3"].into_iter().try_for_each(|v| out.emit(change, change.op(), change.table(), ["9", v]))
        }
        _ => out.keep(change),
    })
}

/// Rejects one value, and does not ask about later changes.
struct Picky(Recorder, &'static str, Option<Context>);

#[async_trait]
impl Target for Picky {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.2 = Some(pipeline.clone());
        self.0.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        let (pipeline, refused) = (self.2.as_ref().unwrap(), |change: &Change<'_>| value(*change) == self.1);
        batch.iter().filter(refused).try_for_each(|change| pipeline.reject(change, Error::record("it is odd")))?;
        let rest = batch.clone().revise(|_, change| (!refused(&change)).then(|| change.transaction().clone()));
        self.0.write(&rest).await
    }

    async fn commit(&mut self, at: &Checkpoint) -> Result<Durable> {
        self.0.commit(at).await
    }

    fn name(&self) -> &str {
        "picky"
    }
}

struct Job {
    state: TempDir,
    keyed: bool,
    records: String,
    all: Recorder,
    picky: Recorder,
}

impl Job {
    fn new(keyed: bool, records: &str) -> Self {
        let (all, picky) = Default::default();
        Self { state: TempDir::new().unwrap(), keyed, records: records.into(), all, picky }
    }

    fn stopping(&self, mended: bool) -> Pipeline {
        let pipeline = Pipeline::new("job", script(self.keyed, &self.records)).state(self.state.path());
        pipeline.transform(step(mended)).to(self.all.clone())
    }

    fn picky(&self, mended: bool) -> Picky {
        Picky(self.picky.clone(), if mended { "nothing" } else { "odd" }, None)
    }

    fn pipeline(&self, mended: bool) -> Pipeline {
        self.stopping(mended).to(self.picky(mended)).dead_letters(DeadLetters::default())
    }

    async fn run(&self) -> Status {
        let handle = self.pipeline(false).spawn();
        handle.wait().await.unwrap();
        handle.status()
    }

    async fn retry(&self, mended: bool) -> (u64, u64, usize) {
        let retried = self.pipeline(mended).retry().await.unwrap();
        (retried.delivered, retried.superseded, retried.left.len())
    }

    fn file(&self) -> std::path::PathBuf {
        self.state.path().join("job/dead-letters.jsonl")
    }

    fn letters(&self) -> Vec<Value> {
        fs::read_to_string(self.file()).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn edit(&self, edit: impl Fn(&mut Value)) {
        let mut letters = self.letters();
        letters.iter_mut().for_each(edit);
        fs::write(self.file(), letters.iter().map(Value::to_string).collect::<Vec<_>>().join("\r\n")).unwrap();
    }
}

/// The new value of each change that a target got, or the kind of change.
fn got(target: &Recorder) -> String {
    let show = |change: testkit::Recorded| change.after.get(1).cloned().flatten().unwrap_or(change.op.as_str().into());
    target.changes().into_iter().map(show).collect::<Vec<_>>().join(" ")
}

const MIXED: &str = "r1,a r2,bad r3,skip | ?4;x | r5,many r6,odd r7,b";

fn assert_mixed(job: &Job, fault: &Fault) {
    assert_eq!((got(&job.all), got(&job.picky)), ("a m1 odd m3 odd b".into(), "a m1 m3 b".into()), "{fault}");
    let lacking = |letter: &Value| letter["targets"].as_object().unwrap().len();
    let mut letters: Vec<_> = job.letters().iter().map(|it| (it["after"]["v"].to_string(), lacking(it))).collect();
    letters.sort();
    let expected =
        [("\"bad\"", 2), ("\"many\"", 1), ("\"odd\"", 1), ("null", 2)].map(|(v, lacking)| (v.into(), lacking));
    assert_eq!(letters, expected, "{fault}");
}

#[tokio::test]
async fn by_default_a_record_stops_the_run_with_its_place_and_the_run_resumes() {
    let job = Job::new(true, "+1,a | +2,b +3,bad");
    let error = job.stopping(false).run().await.unwrap_err();
    assert_eq!((error.kind(), error.cause()), (ErrorKind::Record, "step 1 rejected a record: it is bad"));
    assert_eq!((error.table(), error.position()), (Some("t"), Some("key id=3")));
    job.stopping(true).run().await.unwrap();
    assert_eq!(got(&job.all), "a b bad");

    let job = Job::new(true, "+1,odd");
    let error = job.stopping(false).to(job.picky(false)).run().await.unwrap_err();
    assert_eq!((error.cause(), error.position()), ("target picky rejected a record: it is odd", Some("key id=1")));
    let error = Job::new(true, "+1,a ?x").stopping(false).run().await.unwrap_err();
    assert_eq!(error.position(), Some("line 2"));
}

#[tokio::test]
async fn a_step_that_fails_for_a_whole_batch_loses_only_the_record_at_fault() {
    struct Blunt;

    #[async_trait]
    impl Transform for Blunt {
        async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
            input.iter().try_for_each(|it| if value(it) == "m3" { Err(Error::record("no")) } else { out.keep(it) })
        }
    }
    let job = Job::new(false, "r1,a r2,many r3,b");
    job.pipeline(false).transform(Blunt).run().await.unwrap();
    assert_eq!((got(&job.all), &job.letters()[0]["after"]), ("a b".into(), &json!({"id": "2", "v": "many"})));
}

#[tokio::test]
async fn no_fault_loses_doubles_or_recounts_a_letter() {
    Fault::at_every_step(async |fault| {
        let job = Job::new(false, MIXED);
        let pipeline = || job.stopping(false).to(fault.before(job.picky(false))).dead_letters(DeadLetters::default());
        let faulty = pipeline();
        let status = faulty.context.status.subscribe();
        if fault.survived_by(faulty).await {
            let status = status.borrow();
            let counts = [status.rows_read, status.rows_added, status.rows_filtered, status.rows_rejected];
            assert_eq!((counts, status.dead_letters), ([7, 2, 1, 2], 4), "{fault}");
            let written = (status.rows_written["recorder"], status.rows_written["picky"], status.rows_refused["picky"]);
            assert_eq!(written, (6, 4, 2), "{fault}");
        } else {
            assert!(fault.survived_by(pipeline()).await);
        }
        assert_mixed(&job, &fault);
    })
    .await;
}

#[tokio::test]
async fn a_record_that_passes_in_the_replay_leaves_no_letter() {
    Fault::at_every_step(async |fault| {
        let job = Job::new(false, "r1,bad r2,odd | r3,a");
        let faulty = job.stopping(false).to(fault.before(job.picky(false))).dead_letters(DeadLetters::default());
        fault.survived_by(faulty).await;
        job.pipeline(true).run().await.unwrap();
        assert_eq!(job.retry(true).await.2, 0);
        for target in [&job.all, &job.picky] {
            let mut values: Vec<_> = got(target).split(' ').map(str::to_owned).collect();
            values.sort();
            assert_eq!(values, ["a", "bad", "odd"], "{fault}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_retry_gives_each_target_what_it_lacks_once_whatever_interrupts_it() {
    Fault::at_every_step(async |fault| {
        let job = Job::new(false, MIXED);
        job.run().await;
        assert_eq!(job.retry(false).await, (0, 0, 4));
        assert_mixed(&job, &fault);
        let faulty = job.stopping(true).to(fault.before(job.picky(true))).dead_letters(DeadLetters::default());
        tokio::select! {
            _ = faulty.retry() => {}
            () = fault.crashed.notified() => {}
        }
        let left = job.pipeline(true).retry().await.unwrap().left;
        assert!(left.len() == 1 && left[0].remedy().unwrap().contains("set `after`"), "{fault}: {left:?}");
        job.edit(|letter| letter["after"] = json!({"id": "4", "v": "x"}));
        assert_eq!(job.retry(true).await, (1, 0, 0));
        assert_eq!(got(&job.all), "a m1 odd m3 odd b bad x", "{fault}");
        assert_eq!(got(&job.picky), "a m1 m3 b bad odd odd x", "{fault}");
        assert!(job.letters().is_empty() && job.picky.checkpoint().is_finished());
    })
    .await;
}

#[tokio::test]
async fn later_changes_of_a_row_supersede_its_letter_or_wait_behind_it() {
    for (records, at_first, retried, at_last) in [
        ("+1,bad | =1,new", "new", (0, 1, 0), "new"),
        ("+1,bad =1,new +2,b", "new b", (0, 1, 0), "new b"),
        ("r1,bad r2,b | r1,new", "b new", (0, 1, 0), "b new"),
        ("+1,bad | -1,~", "delete", (0, 1, 0), "delete"),
        ("+1,bad | !", "truncate", (0, 1, 0), "truncate"),
        ("+1,bad ! +2,bad", "truncate", (1, 1, 0), "truncate bad"),
        ("+1,a =1,skip =1,bad =1,skip", "a", (1, 0, 0), "a bad"),
        ("+1,bad | =1,~ +2,b", "b", (2, 0, 0), "b bad <unchanged>"),
        ("+1,bad =1,~ | =1,new", "new", (0, 2, 0), "new"),
        // After a change of key, the old row is still there.
        ("+1,a | =1,~,2,bad | =2,new +1,b", "a", (3, 0, 0), "a bad new b"),
    ] {
        let job = Job::new(true, records);
        job.run().await;
        assert_eq!(got(&job.all), at_first, "{records}");
        assert_eq!((job.retry(true).await, got(&job.all)), (retried, at_last.into()), "{records}");
    }
}

#[tokio::test]
async fn an_update_that_a_target_wrote_after_rejecting_its_row_is_retried_too() {
    let job = Job::new(true, "+1,odd =1,new");
    job.run().await;
    assert_eq!((job.retry(true).await, got(&job.picky)), ((2, 0, 0), "new odd new".into()));
}

#[tokio::test]
async fn a_row_whose_later_changes_went_unwatched_needs_leave_to_overwrite() {
    let mut job = Job::new(true, "+1,bad ?2;x");
    job.run().await;
    // The same targets go on without dead letters.
    for target in [&job.all, &job.picky] {
        let (mut target, at) = (target.clone(), Checkpoint { finished: false, ..target.checkpoint() });
        target.open(&Context::new("job")).await.unwrap();
        target.commit(&at).await.unwrap().await.unwrap();
    }
    job.records += " | =1,new";
    job.stopping(false).to(job.picky(false)).run().await.unwrap();
    job.edit(|letter| {
        letter["after"] = if letter["text"].is_null() { letter["after"].take() } else { json!({"id": "2"}) }
    });

    let left = job.pipeline(true).retry().await.unwrap().left;
    assert!(left.len() == 2 && left.iter().all(|error| error.remedy().unwrap().contains("overwrite")), "{left:?}");
    job.edit(|letter| letter["overwrite"] = json!(letter["text"].is_string()));
    assert_eq!((job.retry(true).await, got(&job.all)), ((1, 0, 1), "new read".into()));
}

#[tokio::test]
async fn a_run_stops_past_its_share_or_its_room() {
    let run = async |records: &str, letters| {
        let job = Job::new(false, records);
        job.stopping(false).dead_letters(letters).run().await.map_err(|error| error.cause().to_owned())
    };
    assert!(run(&"r1,bad ".repeat(100), DeadLetters::default()).await.is_ok());
    assert!(
        run(&"r1,bad ".repeat(101), DeadLetters::default()).await.unwrap_err().starts_with("101 of the latest 101")
    );
    assert!(run("r1,a r2,bad", DeadLetters::default().max_share(0.5)).await.is_ok());
    assert!(run("r1,a r2,bad", DeadLetters::default().max_share(0.4)).await.unwrap_err().starts_with("1 of 2 records"));
    assert!(
        run("r1,bad r2,bad", DeadLetters::default().max_letters(1)).await.unwrap_err().contains("`max_letters` of 1")
    );
    assert!(run("r1,a", DeadLetters::default().max_share(5.0)).await.unwrap_err().contains("from 0 to 1"));
}

#[tokio::test]
async fn the_file_is_private_has_one_writer_and_survives_a_torn_line() {
    let job = Job::new(false, "r1,bad");
    job.run().await;
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&job.file().metadata().unwrap()) & 0o777, 0o600);

    let whole = fs::read_to_string(job.file()).unwrap();
    fs::write(job.file(), format!("{whole}{}", &whole[..60])).unwrap();
    assert_eq!((job.run().await.dead_letters, fs::read_to_string(job.file()).unwrap()), (1, whole.clone()));
    fs::write(job.file(), format!("{whole}oops\n")).unwrap();
    assert!(job.pipeline(true).retry().await.unwrap_err().cause().starts_with("letter 2 in"));

    let mut running = LetterFile::new(job.file());
    running.open(&Context::new("job")).await.unwrap();
    assert!(job.pipeline(true).retry().await.unwrap_err().cause().contains("another instance"));
}

#[tokio::test]
async fn starting_again_replaces_the_letters() {
    let job = Job::new(false, "r1,bad r2,odd");
    job.run().await;
    job.pipeline(false).again().run().await.unwrap();
    assert_eq!(job.letters().len(), 2);
    let elsewhere = Job { all: Recorder::default(), ..job };
    assert!(elsewhere.pipeline(true).retry().await.unwrap_err().cause().contains("holds nothing"));
    let job = elsewhere;
    assert_eq!(job.letters().len(), 2);
    job.pipeline(true).again().run().await.unwrap();
    assert!(job.letters().is_empty());
}

#[tokio::test]
async fn a_delete_that_the_steps_drop_waits_behind_its_rows_letter() {
    let job = Job::new(true, "+1,bad | -1,~");
    job.pipeline(false).transform(filter(|change| Ok(change.op() != Op::Delete))).run().await.unwrap();
    assert_eq!((job.retry(true).await, got(&job.all)), ((2, 0, 0), "bad delete".into()));
}

#[tokio::test]
async fn under_another_key_a_later_change_supersedes_nothing() {
    let job = Job::new(true, "+1,a | =1,a,1,bad | =1,bad,1,c");
    let rekeyed = |mended| job.pipeline(mended).transform(steps::Key::new(["v"]));
    rekeyed(false).run().await.unwrap();
    assert_eq!((got(&job.all), job.letters().len()), ("a".into(), 2));
}
