//! Replicas that are fed from Kafka, by real Debezium and by the Kafka target, compared with their sources.

use std::collections::BTreeSet;

use mightyetl::kafka::{Decimals, Format};
use mightyetl::{KafkaSource, KafkaTarget, PgSource, PgTarget, Pipeline};
use mightyetl_test_servers::{Database, Debezium, Kafka, Postgres, unique};

use crate::debezium::{self, ONE_REQUEST_AT_A_TIME, consume, definitions};

const KEYED: [&str; 6] = ["types", "types_full", "keys", "generated_keys", "odd name$", "toasted"];

/// What Debezium's format cannot carry: months and days, and offsets.
const LOST: [&str; 2] = ["interval", "timetz"];

/// Deletes a row of NULLs from `types`, so that every sample value is there to compare.
fn keeping_values(changes: String) -> String {
    assert!(changes.contains("DELETE FROM types WHERE id = 1;"));
    changes.replace(
        "DELETE FROM types WHERE id = 1;",
        "INSERT INTO types (id) VALUES (9); DELETE FROM types WHERE id = 9;",
    )
}

fn changes() -> String {
    keeping_values(debezium::changes())
}

fn source(prefix: &str) -> KafkaSource {
    KafkaSource::new(Kafka::shared().brokers()).topic_prefix(prefix).shards(2)
}

async fn replicate(name: &str, source: KafkaSource, replica: &Database) {
    Pipeline::new(name, source).to(PgTarget::new(replica.url())).until_caught_up().run().await.unwrap();
}

async fn publish(prefix: &str, database: &Database, target: KafkaTarget) {
    Pipeline::new(prefix, PgSource::new(database.url())).to(target).until_caught_up().run().await.unwrap();
}

/// The names of the columns whose text differs in any row of these tables.
fn differing(original: &Database, replica: &Database, tables: &[&str]) -> Vec<String> {
    let mut found = BTreeSet::new();
    for table in tables {
        let query = format!(
            "SELECT attname, format('%I', attname), atttypid = 'money'::regtype FROM pg_attribute
            WHERE attrelid = '\"{table}\"'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        );
        let columns: Vec<Vec<String>> =
            original.query(&query).into_iter().map(|row| row.into_iter().flatten().collect()).collect();
        let list: Vec<_> =
            columns.iter().map(|it| format!("{}{}", it[1], if it[2] == "t" { "::numeric" } else { "" })).collect();
        let query = format!("SELECT {} FROM \"{table}\" ORDER BY {}::text COLLATE \"C\"", list.join(", "), list[0]);
        let (theirs, ours) = (original.query(&query), replica.query(&query));
        assert_eq!(theirs.len(), ours.len(), "the rows of {table}");
        for (theirs, ours) in theirs.iter().zip(&ours) {
            for ((theirs, ours), column) in theirs.iter().zip(ours).zip(&columns) {
                if theirs != ours {
                    eprintln!("{table}.{}: {theirs:?} became {ours:?}", column[0]);
                    found.insert(column[0].clone());
                }
            }
        }
    }
    found.into_iter().collect()
}

fn column_type(database: &Database, column: &str) -> String {
    let query = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 'types'::regclass";
    database.value(&format!("{query} AND attname = '{column}'"))
}

#[tokio::test]
async fn real_debezium_feeds_a_replica_with_and_without_schemas() {
    const RECORDS: usize = 14 + 13 + 17 + 1 + 1 + 2 + 2;
    let (kafka, mut debezium) = (Kafka::shared(), None::<Debezium>);
    for schemas in ["true", "false"] {
        let (database, prefix) = (Postgres::shared().database(), unique("real"));
        let schema = definitions()
            + "CREATE TABLE uuids (id integer PRIMARY KEY, n integer, list uuid[]);
            ALTER TABLE uuids ALTER list SET STORAGE EXTERNAL;";
        database.execute(&schema);
        database.execute("INSERT INTO uuids SELECT 1, 1, array_agg(gen_random_uuid()) FROM generate_series(1, 300)");
        let settings = [
            ("topic.prefix", prefix.as_str()),
            ("key.converter.schemas.enable", schemas),
            ("value.converter.schemas.enable", schemas),
            // Debezium sends the rows of a table without a key to any partition.
            ("table.exclude.list", "public.keyless"),
            ("provide.transaction.metadata", "true"),
            ONE_REQUEST_AT_A_TIME,
        ];
        match &debezium {
            Some(debezium) => debezium.stream(&database, kafka, &settings),
            None => debezium = Some(Debezium::start(&database, kafka, &settings)),
        }
        database.execute(&(changes() + "UPDATE uuids SET n = 2"));
        let tables = [&KEYED[..], &["uuids"]].concat();
        let topics: Vec<_> =
            tables.iter().map(|it| format!("{prefix}.public.{}", it.replace([' ', '$'], "_"))).collect();
        consume(kafka, &topics, RECORDS, || debezium.as_ref().unwrap().assert_running());
        debezium.as_ref().unwrap().end_job();
        // Debezium drops the last zeros of a number without a declared scale.
        let lost = ["interval", "numeric", "timetz"];

        // Into the user's own tables. One value is so close to 1970 that it could as well be in milliseconds.
        let replica = Postgres::shared().database();
        replica.execute(&schema);
        let mut typed = source(&prefix);
        if schemas == "false" {
            typed = typed.column_type("timestamp", "timestamp(6)");
        }
        replicate(&unique("own"), typed, &replica).await;
        assert_eq!(differing(&database, &replica, &tables), lost);

        let replica = Postgres::shared().database();
        if schemas == "true" {
            replicate(&unique("made"), source(&prefix), &replica).await;
            // A schema calls an hstore JSON, and a single bit a boolean.
            assert_eq!(
                differing(&database, &replica, &tables),
                ["bit(1)", "f", "hstore", "interval", "numeric", "timetz"]
            );
            assert_eq!(column_type(&replica, "numeric(10,2)"), "numeric(10,2)");
            assert_eq!(column_type(&replica, "date[]"), "date[]");
        } else {
            let keys = KafkaSource::new(kafka.brokers()).topics([&topics[2]]).shards(1);
            let keys =
                keys.column_type("keys.b", "numeric(5,2)").column_type("c", "timestamptz").column_type("d", "double");
            replicate(&unique("made"), keys, &replica).await;
            assert_eq!(differing(&database, &replica, &["keys"]), [""; 0]);
        }
    }
}

#[tokio::test]
async fn every_type_comes_back_from_each_of_our_formats() {
    let database = Postgres::shared().database();
    database.execute(&definitions());
    let target = || KafkaTarget::new(Kafka::shared().brokers());
    let formats = || {
        [
            (target(), &LOST[..]),
            (target().schemas(true).decimals(Decimals::Precise), &["interval", "numeric", "timetz"]),
            // A document that is just `null` is NULL there.
            (target().format(Format::Flat), &["json"]),
        ]
    };
    let prefixes = [(); 3].map(|()| unique("ours"));
    for changes in ["SELECT", &changes()] {
        database.execute(changes);
        for (prefix, (target, _)) in prefixes.iter().zip(formats()) {
            publish(prefix, &database, target).await;
        }
    }
    for (prefix, (_, lost)) in prefixes.iter().zip(formats()) {
        let replica = Postgres::shared().database();
        replicate(&unique("replica"), source(prefix), &replica).await;
        assert_eq!(differing(&database, &replica, &[&KEYED[..], &["keyless"]].concat()), lost);
        assert_eq!([column_type(&replica, "price"), column_type(&replica, "date")], ["numeric(6,2)", "date"]);
    }
}

#[tokio::test]
async fn old_and_new_versions_of_a_table_are_each_read_as_they_were_written() {
    for format in [Format::Debezium, Format::Flat] {
        let (database, prefix) = (Postgres::shared().database(), unique("versions"));
        let target = || KafkaTarget::new(Kafka::shared().brokers()).format(format).partitions(4);
        let rows = |ids: &str| {
            format!(
                "INSERT INTO t (id, at) SELECT n, '2024-05-01'::timestamp + n * interval '1.000123 s' FROM generate_series({ids}) n;"
            )
        };
        database.execute(&format!("CREATE TABLE t (id integer PRIMARY KEY, at timestamp(3)); {}", rows("1, 20")));
        publish(&prefix, &database, target()).await;
        let (early, name) = (Postgres::shared().database(), unique("early"));
        replicate(&name, source(&prefix), &early).await;

        database.execute(&rows("21, 40"));
        database.execute("ALTER TABLE t ALTER at TYPE timestamp(6)");
        database.execute(&rows("41, 60"));
        publish(&prefix, &database, target()).await;
        database.execute("ALTER TABLE t ADD note text DEFAULT 'old'");
        database
            .execute(&(rows("61, 80") + "UPDATE t SET note = NULL WHERE id % 7 = 0; DELETE FROM t WHERE id % 9 = 0"));
        publish(&prefix, &database, target()).await;

        let late = Postgres::shared().database();
        replicate(&unique("late"), source(&prefix), &late).await;
        replicate(&name, source(&prefix), &early).await;
        for replica in [early, late] {
            assert_eq!(differing(&database, &replica, &["t"]), [""; 0], "{format:?}");
        }
    }
}

#[cfg(feature = "mysql")]
#[tokio::test]
async fn real_debezium_feeds_a_replica_from_mysql() {
    use mightyetl::MySqlSource;
    use mightyetl_test_servers::{Flavour, MySql};

    use crate::debezium_mysql;

    let (kafka, prefix) = (Kafka::shared(), unique("mysql"));
    let database = MySql::builder(Flavour::MySql).start().database();
    // Postgres cannot hold a NUL.
    let without_nul = |sql: String| sql.replace(r"\0", "");
    database.execute(&without_nul(debezium_mysql::definitions()));
    let keyless = format!("{}.keyless", database.name());
    let settings = [("topic.prefix", prefix.as_str()), ("table.exclude.list", &keyless), ONE_REQUEST_AT_A_TIME];
    let debezium = Debezium::start(&database, kafka, &settings);
    database.execute(&without_nul(keeping_values(debezium_mysql::changes())));
    let tables = ["types", "keys", "generated_keys", "unique_key", "odd name$"];
    let topics = tables.map(|table| format!("{prefix}.{}.{}", database.name(), table.replace([' ', '$'], "_")));
    consume(kafka, &topics, 13 + 9 + 1 + 1 + 1, || debezium.assert_running());
    debezium.end_job();

    let (direct, replica) = (Postgres::shared().database(), Postgres::shared().database());
    let copy = Pipeline::new(&unique("direct"), MySqlSource::new(database.url())).to(PgTarget::new(direct.url()));
    copy.until_caught_up().run().await.unwrap();
    replicate(&unique("replica"), source(&prefix), &replica).await;
    for table in tables {
        replica.execute(&format!("ALTER TABLE \"{}\".\"{table}\" SET SCHEMA public", database.name()));
    }
    // Debezium has a single bit as a boolean, and prints a document without spaces.
    assert_eq!(differing(&direct, &replica, &tables), ["bit(1)", "json"]);
}
