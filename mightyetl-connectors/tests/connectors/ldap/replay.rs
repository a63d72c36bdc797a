//! Crashes, and the replays after them.

use mightyetl_core::{Checkpoint, Context, Durable, Error, ExistingRows, Holds, Target};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

/// Lets so many rows reach the directory, and crashes before any checkpoint is stored.
struct Crash(LdapTarget, usize);

#[async_trait]
impl Target for Crash {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.0.open(pipeline).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        self.0.write(batch).await?;
        self.1 = self.1.saturating_sub(batch.iter().filter(|change| change.op().is_row()).count());
        if self.1 == 0 {
            self.0.commit(&Checkpoint::default()).await?.await?;
            return Err(Error::fatal("crashed"));
        }
        Ok(())
    }

    async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
        Ok(Durable::after(std::future::pending()))
    }

    async fn close(&mut self) {
        self.0.close().await;
    }

    fn name(&self) -> &str {
        self.0.name()
    }
}

/// Starts from `ldapadd`'s result for the changes before `from`, and replays the rest after each crash.
async fn replay(changes: Vec<String>, from: usize, crashes: Vec<usize>) {
    let (site, rest) = (Site::new(), changes[from..].concat());
    site.ldapadd(&changes[..from].concat());
    for &rows in &crashes {
        let pipeline = site.reading(&rest).limits(|limits| limits.batch_rows = 1);
        assert_says(pipeline.to(Crash(site.target(), rows)).run().await, &["crashed"]);
    }
    site.loading(&rest).run().await.unwrap();
    assert_eq!(site.entries(), expected(&changes.concat()), "from {from}, with crashes after {crashes:?}:\n{rest}");
}

#[tokio::test(flavor = "multi_thread")]
async fn f10_any_suffix_can_be_replayed() {
    let changes = vec![
        added(unit("p", "@")),
        added(person("a", "ou=p,@")),
        added(person("b", "ou=p,@")),
        modify("uid=a,ou=p,@", "add: displayName|displayName: 1|-"),
        modify("uid=a,ou=p,@", "delete: displayName|displayName: 1|-|add: displayName|displayName: 2|-"),
        modify("uid=a,ou=p,@", "delete: displayName|displayName: 2|-|add: displayName|displayName: 3|-"),
        rename("uid=a,ou=p,@", "uid=t", "ou=p,@"),
        rename("uid=b,ou=p,@", "uid=a", "ou=p,@"),
        rename("uid=t,ou=p,@", "uid=b", "ou=p,@"),
        rename("ou=p,@", "ou=q", "@"),
        added(unit("p", "@")),
        delete("uid=a,ou=q,@"),
        added(person("a", "ou=q,@")),
    ];
    let mut runs = tokio::task::JoinSet::new();
    for cut in 0..changes.len() {
        runs.spawn(replay(changes.clone(), cut, vec![changes.len() - cut]));
        runs.spawn(replay(changes.clone(), 0, vec![cut + 1]));
    }
    runs.join_all().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn random_changes_survive_two_crashes() {
    let (mut random, mut runs) = (TestRng::deterministic_rng(RngAlgorithm::ChaCha), tokio::task::JoinSet::new());
    for _ in 0..6 {
        let mut pick = |count: usize| random.next_u32() as usize % count;
        let (mut changes, mut present) = (Vec::new(), [false; 8]);
        for step in 0..120 {
            let (one, other) = (pick(8), pick(8));
            let dn = format!("uid=u{one},@");
            changes.push(match pick(4) {
                _ if !std::mem::replace(&mut present[one], true) => added(person(&format!("u{one}"), "@")),
                0 => {
                    present[one] = false;
                    delete(&dn)
                }
                1 if !present[other] => {
                    present.swap(one, other);
                    rename(&dn, &format!("uid=u{other}"), "@")
                }
                2 => modify(&dn, &format!("replace: mail|mail: {step}|-")),
                _ => modify(&dn, &format!("add: mail|mail: {step}|-")),
            });
        }
        runs.spawn(replay(changes, 20, vec![1 + pick(100), 1 + pick(100)]));
    }
    runs.join_all().await;
}

#[tokio::test]
async fn f10_without_its_state_a_replay_modifies_what_exists() {
    let changes = [
        added(person("a", "ou=p,@")),
        modify("uid=a,ou=p,@", "add: mail|mail: a|-"),
        delete("uid=a,ou=p,@"),
        delete("ou=p,@"),
        delete("ou=q,@"),
        added(unit("q", "@")),
        added(person("b", "ou=q,@")),
        modify("uid=b,ou=q,@", "replace: sn|sn: B|-|add: mail|mail: b|-"),
        rename("uid=c,@", "uid=d", "@"),
    ];
    let (site, ldif) = (Site::new(), changes.concat());
    site.ldapadd(&[added(unit("p", "@")), added(unit("q", "@")), added(person("c", "@")), ldif.clone()].concat());
    let before = site.entries();
    site.reading(&ldif).to(site.target().existing_rows(ExistingRows::Upsert)).run().await.unwrap();
    assert_eq!(site.entries(), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_load_outlives_the_server() {
    let server = Ldap::builder().start();
    let site = Site::on(&server);
    let run = site.loading(&people(3000, "@")).spawn();
    eventually("the first entries", || site.people() > 0);
    server.kill();
    server.start();
    run.wait().await.unwrap();
    assert_eq!(site.people(), 3000);
}
