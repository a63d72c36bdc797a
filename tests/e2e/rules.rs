//! The `rules` step between two databases.

use mightyetl_test_servers::Postgres;

use crate::support::Job;

#[test]
fn a_replica_takes_every_edited_value_of_a_copy_and_of_later_changes() {
    let [source, target] = [(); 2].map(|()| Postgres::shared().database());
    source.execute(
        "CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE t (id int PRIMARY KEY, name varchar(4), email text UNIQUE, amount numeric(5,3) CHECK (amount < 100),
            mood mood DEFAULT 'calm');
        INSERT INTO t VALUES (1, 'Weiß', 'A@B', 99.995), (2, NULL, 'a@b', 1), (3, 'x', 'x', 0)",
    );
    let job = Job::new(&format!(
        r#"extract:
  - {{ type: postgres, config: {{ url: "{}" }} }}
  - {{ type: rules, config: {{ table: public.t, upper: [name], lower: [email], round: {{ amount: 2 }} }} }}
consume: [{{ type: postgres, config: {{ url: "{}" }} }}]"#,
        source.url(),
        target.url(),
    ));
    let rows = || target.value("SELECT string_agg(t::text, ' ' ORDER BY id) FROM t");
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(rows(), "(1,WEISS,a@b,100.00,calm) (2,,a@b,1.00,calm) (3,X,x,0.00,calm)");

    source.execute(
        "UPDATE t SET name = 'b', amount = -0.125 WHERE id = 2; DELETE FROM t WHERE id = 3;
        ALTER TABLE t ADD note text DEFAULT 'Old'; INSERT INTO t VALUES (4, 'ßßßß', 'D', 0.004, NULL, 'New')",
    );
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(rows(), "(1,WEISS,a@b,100.00,calm,Old) (2,B,a@b,-0.13,calm,Old) (4,SSSSSSSS,d,0.00,,New)");
    job.run("drop").expect_code(0);
}
