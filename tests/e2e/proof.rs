//! `verify` and `cutover`, beside a `run` in another process.

use mightyetl_test_servers::Postgres;

use crate::support::Job;

#[test]
fn verify_and_cutover_exit_with_1_until_the_replica_is_right() {
    let [source, target] = [(); 2].map(|()| Postgres::shared().database());
    source.execute(r"CREATE TABLE t (id serial PRIMARY KEY, v text); INSERT INTO t (v) VALUES ('a'), ('b')");
    let targets = format!("{{ type: postgres, config: {{ url: \"{}\" }} }}, {{ type: stdout }}", target.url());
    let job = Job::postgres(&source.url(), "", &targets);
    assert!(job.run("verify").expect_code(1).stderr.contains("has not yet written"));

    let mut running = job.start_caught_up();
    let unread = "stdout: not verified, as it cannot be read back\n";
    assert_eq!(job.run("verify").expect_code(0).stdout, format!("postgres: public.t: 2 rows: equal\n{unread}"));

    target.execute("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'x'");
    let found = job.run("verify").expect_code(1);
    let keys = "  missing    (id) = (1)\n  different  (id) = (2)\n";
    assert_eq!(found.stdout, format!("postgres: public.t: 2 rows: 1 missing, 1 different\n{keys}{unread}"));
    assert!(found.stderr.contains(".yaml --repair"), "{found:?}");
    let refused = job.run("cutover").expect_code(1);
    assert!(refused.stdout.contains(keys) && refused.stderr.contains("it is not safe to switch"), "{refused:?}");

    assert!(job.run("verify --repair").expect_code(0).stdout.contains("2 repaired, the rest equal"));
    let safe = job.run("cutover").expect_code(0).stdout;
    assert!(safe.contains("public.t.id goes on at 3") && safe.ends_with("it is safe to switch\n"), "{safe}");
    running.assert_alive();
}
