//! Copies that several instances share, and migrations that are killed on the way.

use std::thread;

use mightyetl_test_servers::{Database, Flavour, MySql, MySqlDatabase, MySqlSession, Postgres, eventually};

use crate::support::{Job, Running, Signal};

const TABLES: usize = 12;
/// Each table starts with the even ids up to twice this.
const ROWS: usize = 300;
/// A target lets no higher id in while its gate is shut.
const GATE: usize = 400;

enum Db {
    Postgres(Database),
    MySql(MySqlDatabase),
}

fn postgres() -> Db {
    Db::Postgres(Postgres::shared().database())
}

fn mysql(flavour: Flavour) -> Db {
    Db::MySql(MySql::shared(flavour).database())
}

fn each_table(statement: impl Fn(String) -> String) -> String {
    (0..TABLES).map(|number| statement(format!("t{number}")) + ";").collect()
}

impl Db {
    fn entry(&self, options: &str) -> String {
        let (kind, url) = match self {
            Self::Postgres(db) => ("postgres", db.url()),
            Self::MySql(db) => ("mysql", db.url()),
        };
        format!("{{ type: {kind}, config: {{ url: \"{url}\", {options} }} }}")
    }

    fn query(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        match self {
            Self::Postgres(db) => db.query(sql),
            Self::MySql(db) => db.query(sql),
        }
    }

    fn number(&self, sql: &str) -> usize {
        self.query(sql)[0][0].as_ref().unwrap().parse().unwrap()
    }

    fn filled(self) -> Self {
        let rows: Vec<_> = (1..=ROWS).map(|row| format!("({}, 0)", 2 * row)).collect();
        self.query(&each_table(|table| {
            format!("CREATE TABLE {table} (id int PRIMARY KEY, n int); INSERT INTO {table} VALUES {}", rows.join(","))
        }));
        self
    }

    /// Inserts, updates and deletes rows on both sides of the gate, in each table. No two rounds are alike.
    fn change(&self, round: usize) {
        self.query(&each_table(|table| {
            let (low, high) = (2 * round + 2, GATE + 2 * round + 2);
            format!(
                "INSERT INTO {table} VALUES ({low} - 1, 0), ({high} + 999, 0); UPDATE {table} SET n = n + 1 WHERE id % 7 = 0;
                DELETE FROM {table} WHERE id IN ({low}, {high})"
            )
        }));
    }

    fn rows(&self) -> Vec<Vec<Option<String>>> {
        self.query(&each_table(|table| format!("SELECT '{table}', id, n FROM {table} ORDER BY id")))
    }

    /// Makes the tables, with a shut gate and a column for the session that wrote each row.
    fn gate(&self) -> Gate<'_> {
        let holder = match self {
            Self::Postgres(db) => {
                db.execute(&format!(
                    "CREATE TABLE gate AS SELECT;
                    CREATE FUNCTION passes(id int) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
                        WHILE id > {GATE} AND EXISTS (SELECT FROM public.gate) LOOP PERFORM pg_sleep(0.05); END LOOP;
                        RETURN true;
                    END $$"
                ));
                let columns = "id int PRIMARY KEY CHECK (passes(id)), n int, writer int DEFAULT pg_backend_pid()";
                db.execute(&each_table(|table| format!("CREATE TABLE {table} ({columns})")));
                None
            }
            Self::MySql(db) => {
                db.execute(&each_table(|table| {
                    format!(
                        "CREATE TABLE {table} (id int PRIMARY KEY, n int, writer int);
                        CREATE TRIGGER {table}_gate BEFORE INSERT ON {table} FOR EACH ROW BEGIN
                            SET NEW.writer = CONNECTION_ID();
                            WHILE NEW.id > {GATE} AND IS_USED_LOCK(DATABASE()) DO DO SLEEP(0.05); END WHILE;
                        END"
                    )
                }));
                Some(db.session()).inspect(|session| assert_eq!(session.value("SELECT GET_LOCK(DATABASE(), 0)"), "1"))
            }
        };
        Gate { target: self, _holder: holder }
    }

    /// The sessions that have committed rows.
    fn writers(&self) -> Vec<Vec<Option<String>>> {
        let tables: Vec<_> = (0..TABLES).map(|number| format!("SELECT writer FROM t{number}")).collect();
        self.query(&tables.join(" UNION "))
    }
}

struct Gate<'a> {
    target: &'a Db,
    _holder: Option<MySqlSession>,
}

impl Gate<'_> {
    /// Starts an instance, and waits until it has committed rows.
    fn start(&self, job: &Job, words: &str) -> Running {
        let (earlier, mut running) = (self.target.writers().len(), job.start(words));
        eventually("the instance to commit rows", || {
            running.assert_alive();
            self.target.writers().len() > earlier
        });
        running
    }

    fn open(self) {
        if let Db::Postgres(db) = self.target {
            db.execute("DELETE FROM gate");
        }
    }
}

/// Its batches are so small that a copy commits before it reaches the gate, and reads little ahead.
fn job(source: &Db, mode: &str, steps: &str, target: &Db) -> Job {
    let (source, target) = (source.entry(&format!("mode: {mode}, copy_jobs: 1")), target.entry(""));
    Job::new(&format!("extract: [{source}, {steps}]\nconsume: [{target}]\n"))
        .with("limits: { batch_rows: 20, queue_bytes: 1, commit_interval: 0s }")
}

fn await_equal(source: &Db, target: &Db, running: &mut Running) {
    let wanted = source.rows();
    eventually("equal tables", || {
        running.assert_alive();
        target.rows() == wanted
    });
}

fn outlives_a_partner_and_the_leader(source: Db, target: Db) {
    let (source, gate) = (source.filled(), target.gate());
    let job = job(&source, "copy", "", &target);
    let [leader, partner, third] = [(); 3].map(|()| gate.start(&job, "run --again"));
    assert!(third.stderr().contains("standby"), "{}", third.stderr());
    assert!(target.rows().len() < TABLES * ROWS);

    let early = target.writers();
    partner.kill();
    let mut late = job.start("run --again");
    late.await_log("standby");
    leader.kill();
    gate.open();
    let ends = [third, late].map(|running| running.wait().expect_code(0));
    assert_eq!(target.rows(), source.rows());
    let writers = target.writers();
    assert!(
        early.iter().all(|writer| writers.contains(writer)),
        "the rows of the killed instances were wiped: {ends:?}"
    );
    assert!(job.run("run").expect_code(0).stderr.contains("already finished"));
}

#[test]
fn three_instances_migrate_mariadb_into_postgres_though_a_partner_and_the_leader_are_killed() {
    outlives_a_partner_and_the_leader(mysql(Flavour::MariaDb), postgres());
}

#[test]
fn three_instances_migrate_postgres_into_mysql_though_a_partner_and_the_leader_are_killed() {
    outlives_a_partner_and_the_leader(postgres(), mysql(Flavour::MySql));
}

/// The leader outlives partners that read under later snapshots. One is killed, and another gets `signal`.
fn streams_on_from_a_shared_copy(source: Db, target: Db, signal: Signal) {
    let (source, gate) = (source.filled(), target.gate());
    let job = job(&source, "copy_and_follow", "", &target);
    let mut leader = gate.start(&job, "run");
    let [killed, other] = [0, 1].map(|round| {
        source.change(round);
        gate.start(&job, "run")
    });
    source.change(2);
    killed.kill();
    other.signal(signal);
    gate.open();
    await_equal(&source, &target, &mut leader);
    source.change(3);
    await_equal(&source, &target, &mut leader);
    eventually("the status to count every table as done", || {
        let status = job.status();
        let copies = status["copies"].as_object().unwrap();
        copies.values().filter(|copy| copy["done"] == true && copy["rows"].as_u64() >= Some(ROWS as u64 - 9)).count()
            == TABLES
    });
    let log = leader.terminate().expect_code(0).stderr;
    assert!(!log.contains("trying again") && !log.contains("drifted"), "{log}");
    assert!(signal != Signal::STOP || log.contains("stalled"), "{log}");
}

#[test]
fn a_postgres_leader_takes_over_from_a_killed_and_a_frozen_partner_and_streams_on() {
    streams_on_from_a_shared_copy(postgres(), postgres(), Signal::STOP);
}

#[test]
fn a_mysql_leader_streams_on_over_the_later_snapshots_of_its_partners() {
    streams_on_from_a_shared_copy(mysql(Flavour::MySql), mysql(Flavour::MariaDb), Signal::CONT);
}

#[test]
fn a_partner_leaves_rejected_records_to_the_leader() {
    let (source, target) = (postgres().filled(), postgres());
    let (gate, bad) = (target.gate(), GATE - 2);
    let step = format!("{{ type: validate, config: {{ columns: {{ id: {{ forbidden: [{bad}] }} }} }} }}");
    let job = job(&source, "copy", &step, &target).with("on_error: dead_letter");
    let (leader, mut partner) = (gate.start(&job, "run"), gate.start(&job, "run"));
    partner.await_log("leaving that to the active instance");
    gate.open();
    let ended = leader.wait().expect_code(3);
    assert!(ended.stderr.contains(&format!("dead letters: {TABLES} in")), "{ended:?}");
    partner.wait().expect_code(3);
    source.query(&each_table(|table| format!("DELETE FROM {table} WHERE id = {bad}")));
    assert_eq!(target.rows(), source.rows());
}

fn outlives_kills_while_copying_and_streaming(source: Db, target: Db) {
    let (source, gate) = (source.filled(), target.gate());
    // Without a key, a row that came twice would stay twice. Its name has it copied last, so the first commit
    // is of rows before the gate.
    source.query("CREATE TABLE visits (n int); INSERT INTO visits VALUES (-1)");
    let job = job(&source, "copy_and_follow", "", &target);
    let copying = gate.start(&job, "run");
    source.change(0);
    copying.kill();
    source.change(1);
    gate.open();
    job.start_caught_up().kill();

    let visits = || target.number("SELECT count(*) FROM visits");
    thread::scope(|scope| {
        let kills = scope.spawn(|| {
            for _ in 0..3 {
                let (earlier, mut running) = (visits(), job.start("run"));
                eventually("more changes", || {
                    running.assert_alive();
                    visits() > earlier
                });
                running.kill();
            }
        });
        for round in (2..).take_while(|_| !kills.is_finished()) {
            source.query(&format!("INSERT INTO visits VALUES ({round}); UPDATE t0 SET n = n + 1 WHERE id < 99"));
        }
    });
    source.change(2);
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(target.rows(), source.rows());
    assert_eq!(target.query("SELECT n FROM visits ORDER BY n"), source.query("SELECT n FROM visits ORDER BY n"));
}

#[test]
fn mysql_into_postgres_ends_equal_after_kills_while_copying_and_streaming() {
    outlives_kills_while_copying_and_streaming(mysql(Flavour::MySql), postgres());
}

#[test]
fn mariadb_into_mysql_ends_equal_after_kills_while_copying_and_streaming() {
    outlives_kills_while_copying_and_streaming(mysql(Flavour::MariaDb), mysql(Flavour::MySql));
}

#[test]
fn the_legacy_example_runs_on_three_instances_at_once() {
    let (source, target) = (MySql::shared(Flavour::MariaDb).database(), Postgres::shared().database());
    source.execute(include_str!("../../examples/data/legacy.sql"));
    let job = Job::new(include_str!("../../examples/legacy-migration.yaml"));
    let urls = [("LEGACY_URL", source.url()), ("TARGET_URL", target.url())];
    let instances = [(); 3].map(|()| job.start_with("run", |command| _ = command.envs(urls.clone())));
    instances.into_iter().for_each(|running| _ = running.wait().expect_code(0));

    let rows = |table: &str| target.value(&format!("SELECT string_agg(t::text, ' ' ORDER BY id) FROM {table} t"));
    assert_eq!(rows("customers"), r#"(1,ada@example.com,t,"2011-03-04 10:00:00") (2,bo@example.com,f,)"#);
    assert_eq!(rows("products"), "(1,Kettle,24.90) (2,Teapot,18.00)");
    assert_eq!(rows("orders"), r#"(1,1,paid,"2012-01-01 00:00:00+00")"#);
    let colour = "SELECT attributes ->> 'colour' FROM product_details WHERE product_id = 1";
    assert_eq!(target.value(colour), "grün");
    assert_eq!(target.value("SELECT count(*) FROM product_details"), "2");
}
