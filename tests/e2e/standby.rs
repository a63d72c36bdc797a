//! Two instances of one pipeline, each with a state folder of its own, as on two hosts.

use std::time::Instant;

use mightyetl_test_servers::{Kafka, Postgres, eventually, unique};

use crate::load::{counters, under_load};
use crate::support::{Job, Running, Signal, kafka_target};

fn await_standby(job: &Job, running: &mut Running) {
    eventually("the instance to stand by", || {
        running.assert_alive();
        let status = job.status();
        status["phase"] == "standby" && status["process"] == "running"
    });
}

#[test]
fn a_standby_takes_over_from_a_killed_and_from_a_frozen_instance() {
    let (db, kafka, name) = (Postgres::shared().database(), Kafka::shared(), unique("pair"));
    db.execute(counters::TABLE);
    let [here, there] =
        [(); 2].map(|()| Job::postgres(&db.url(), "", &kafka_target(kafka, "")).with(&format!("name: {name}")));
    let mut first = here.start_caught_up();

    under_load(&db, 2, counters::transaction, |_| {
        let take_over = |active: &Running, signal: Signal, job: &Job, standby: &mut Running| {
            let since = Instant::now();
            active.signal(signal);
            job.await_more_rows(standby);
            println!("{:.1?} from {signal:?} until the standby's status showed a commit", since.elapsed());
        };
        let mut second = there.start("run");
        await_standby(&there, &mut second);
        second.await_log("share a copy only if its one target is Postgres or MySQL");
        here.await_more_rows(&mut first);
        assert_eq!(there.status()["rows_read"], 0);
        take_over(&first, Signal::KILL, &there, &mut second);

        let mut third = here.start("run");
        await_standby(&here, &mut third);
        take_over(&second, Signal::STOP, &here, &mut third);

        second.signal(Signal::CONT);
        await_standby(&there, &mut second);
        here.await_more_rows(&mut third);
        take_over(&third, Signal::TERM, &there, &mut second);
        third.wait().expect_code(0);
        second.terminate().expect_code(0);
    });

    here.run("run --until-caught-up").expect_code(0);
    assert!(counters::assert_each_change_once(&db, kafka, &name) > 100);
}
