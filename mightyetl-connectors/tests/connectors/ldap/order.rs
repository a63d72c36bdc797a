//! Parents and children, in any order.

use std::collections::BTreeSet;
use std::time::Duration;

use mightyetl_core::{Catalog, Context, Group, Shard};
use tokio::sync::watch;

use super::*;

#[tokio::test]
async fn f10_children_before_their_parents_are_placed_when_those_come() {
    let (site, children) = (Site::new(), people(1500, "ou=b,ou=a,@"));
    let ldif = [children.clone(), unit("b", "ou=a,@"), person("x", "@"), unit("a", "@")].concat();
    site.reading(&ldif).to(site.target().parent_wait(Duration::ZERO)).run().await.unwrap();
    assert_eq!((site.people(), site.names().len()), (1501, 1503));
}

#[tokio::test]
async fn f10_later_changes_wait_with_a_child_and_parents_are_deleted_last() {
    let site = Site::new();
    let before = [unit("old", "@"), unit("inner", "ou=old,@"), person("gone", "ou=inner,ou=old,@"), person("m", "@")];
    site.ldapadd(&before.concat());
    let early = [
        added(person("a", "ou=new,@")),
        modify("uid=a,ou=new,@", "add: mail|mail: a|-"),
        rename("uid=m,@", "uid=n", "ou=new,@"),
        modify("uid=n,ou=new,@", "add: mail|mail: n|-"),
        added(person("m", "@")),
    ];
    let deletes = ["ou=old,@", "ou=inner,ou=old,@", "uid=gone,ou=inner,ou=old,@"].map(delete);
    let parent = added(unit("new", "@"));
    site.loading(&[early.concat(), deletes.concat(), parent.clone()].concat()).run().await.unwrap();
    assert_eq!(site.entries(), expected(&[added(person("m", "@")), parent, early.concat()].concat()));
}

#[tokio::test]
async fn what_never_comes_is_not_invented() {
    let load = async |ldif: String, cause| {
        let site = Site::new();
        site.ldapadd(&(unit("full", "@") + &person("a", "ou=full,@")));
        assert_says(site.loading(&ldif).run().await, &[cause, "line 1"]);
        assert_eq!(site.names(), ["ou=full,@", "uid=a,ou=full,@"]);
    };
    tokio::join!(
        load(person("a", "ou=none,@"), "parent is not in the directory"),
        load(modify("uid=none,@", "replace: sn|sn: x|-"), "entry to modify is not in the directory"),
        load(delete("ou=full,@"), "has children"),
        load(modify("uid=a,ou=full,@", "increment: uidNumber|uidNumber: 1|-"), "would count twice"),
    );
}

#[tokio::test]
async fn children_past_the_memory_limit_are_rejected() {
    let (site, ldif) = (Site::new(), people(5000, "ou=a,@") + &unit("a", "@"));
    let outcome = site.reading(&ldif).to(site.target().waiting_bytes(100_000)).run().await;
    assert_says(outcome, &["parent is not in the directory", "raise `waiting_bytes`"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_position_passes_a_waiting_child_and_another_writer_may_add_its_parent() {
    let site = Site::new();
    let batches =
        [site.rows(1, &[(Op::Insert, &["cn=A,ou=a,@|A|a|-"])]), site.rows(2, &[(Op::Insert, &["cn=B,@|B|b|-"])])];
    let target = site.target().parent_wait(Duration::from_hours(1));
    let start = || site.pipeline(Stream(batches.to_vec())).to(target.clone()).spawn();
    let run = start();
    eventually("the entry behind the child", || site.people() == 1);
    assert_says(run.stop().await, &["still wait", "next run replays"]);

    let run = start();
    site.ldapadd(&unit("a", "@"));
    run.caught_up().await.unwrap();
    assert_eq!(site.people(), 2);
    run.stop().await.unwrap();
}

#[tokio::test]
async fn a_stream_gives_up_on_a_parent_after_a_while() {
    let site = Site::new();
    let stream = Stream(vec![site.rows(1, &[(Op::Insert, &["cn=A,ou=a,@|A|a|-"]), (Op::Insert, &["cn=B,@|B|b|-"])])]);
    let target = site.target().parent_wait(Duration::from_millis(100));
    let run = site.pipeline(stream).dead_letters(letters()).to(target).spawn();
    run.caught_up().await.unwrap();
    assert_eq!((site.names(), run.status().dead_letters), (vec!["cn=B,@".into()], 1));
    run.stop().await.unwrap();
}

/// A finite source with a batch for each shard, all of which are this instance's.
#[derive(Clone)]
struct Sharded(Vec<Batch>, watch::Sender<BTreeSet<u32>>);

#[async_trait]
impl Source for Sharded {
    async fn open(&mut self, _: &Context) -> Result<Catalog> {
        Ok(Catalog { finite: true, ..Catalog::default() })
    }

    async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
        out.send(self.0[out.context().shard().unwrap().index as usize].clone()).await
    }

    fn group(&self) -> Option<Box<dyn Group>> {
        Some(Box::new(self.clone()))
    }
}

#[async_trait]
impl Group for Sharded {
    async fn count(&mut self, _: &Context) -> Result<u32> {
        Ok(self.0.len() as u32)
    }

    async fn join(&mut self, _: &Context) -> Result<watch::Receiver<BTreeSet<u32>>> {
        Ok(self.1.subscribe())
    }

    fn source(&self, _: Shard) -> Box<dyn Source> {
        Box::new(self.clone())
    }

    async fn has_caught_up(&self, _: Shard, _: &Resume) -> Result<bool> {
        Ok(false)
    }

    async fn leave(&mut self) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_that_has_ended_waits_for_a_parent_from_another() {
    let site = Site::new();
    let child = site.rows(1, &[(Op::Read, &["cn=A,cn=P,@|A|a|-"]), (Op::Read, &["cn=B,@|B|b|-"])]);
    let (parent, shards) = (site.rows(1, &[(Op::Read, &["cn=P,@|P|p|-"])]), watch::Sender::new([0].into()));
    let target = site.target().parent_wait(Duration::from_hours(1));
    let run = site.pipeline(Sharded(vec![child, parent], shards.clone())).to(target).spawn();
    eventually("the first shard's other entry", || site.people() == 1);
    shards.send_replace([0, 1].into());
    run.wait().await.unwrap();
    assert_eq!(site.people(), 3);
}
