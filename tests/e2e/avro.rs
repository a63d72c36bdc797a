//! Postgres to Postgres through Avro, while the table changes.

use mightyetl_test_servers::{Apicurio, Kafka, Postgres};

use crate::support::{Job, kafka_target};

#[test]
fn a_replica_is_fed_through_avro_until_the_registry_refuses_a_schema() {
    let (source, replica) = (Postgres::shared().database(), Postgres::shared().database());
    source.execute(
        r#"CREATE TABLE item (id serial PRIMARY KEY, "first name" text NOT NULL, price numeric(8,2), tags text[],
               seen timestamptz, day date, doc jsonb, picture bytea, stock int);
           INSERT INTO item SELECT n, 'é' || n, n / 8.0, '{a,NULL,"b c"}', now(), current_date, '{"a": 1.50}', '\x00ff', n
           FROM generate_series(1, 200) n"#,
    );
    let (kafka, url) = (Kafka::shared(), Apicurio::shared().url());
    let writer =
        Job::postgres(&source.url(), "", &kafka_target(kafka, &format!("format: avro, schema_registry: '{url}'")));
    let reader = Job::new(&format!(
        "extract:
  - {{ type: kafka, config: {{ brokers: '{}', topic_prefix: {}, format: avro, schema_registry: {{ url: '{url}' }} }} }}
consume:
  - {{ type: postgres, config: {{ url: '{}' }} }}",
        kafka.brokers(),
        writer.name,
        replica.url()
    ));
    let replicate = || {
        for job in [&writer, &reader] {
            job.run("run --until-caught-up").expect_code(0);
        }
        let rows = "SELECT * FROM item ORDER BY id";
        assert_eq!(replica.query(rows), source.query(rows));
    };
    replicate();
    source.execute(
        "DELETE FROM item WHERE id % 7 = 0;
         ALTER TABLE item ADD COLUMN level smallint NOT NULL DEFAULT 3;
         UPDATE item SET level = id, price = NULL;
         UPDATE item SET id = -id WHERE id % 5 = 0",
    );
    replicate();

    source.execute("ALTER TABLE item ALTER level DROP DEFAULT, ALTER level TYPE text; UPDATE item SET level = 'high'");
    let stopped = writer.run("run --until-caught-up").expect_code(1);
    assert!(stopped.stderr.contains("public.item-value incompatible: Incompatible artifact"), "{}", stopped.stderr);
}
