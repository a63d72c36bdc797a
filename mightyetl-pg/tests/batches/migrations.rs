use futures_util::future::try_join_all;
use mightyetl_core::admission::Admission;
use mightyetl_pg::batches::{Jobs, Loader};
use mightyetl_test_servers::{Database, Postgres};

use crate::support::{JAVA, KEY, ONE, SERIAL, batch, pool};

const UUID_KEYED: &str = "CREATE TABLE processed_data (
    processed_data_key UUID PRIMARY KEY DEFAULT md5(random()::text)::uuid, data TEXT NOT NULL, created_at TIMESTAMP);";

/// The URL of a role that may read and write the tables, and create none.
fn writer(db: &Database) -> String {
    let name = db.name();
    db.execute(&format!(
        "CREATE ROLE {name} LOGIN PASSWORD 'pw'; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name};
         GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {name}"
    ));
    format!("postgres://{name}:pw@127.0.0.1:{}/{name}", db.server().port())
}

#[tokio::test]
async fn instances_that_start_at_once_make_the_tables_of_the_java_service_once() {
    let (db, java) = (Postgres::shared().database(), Postgres::shared().database());
    try_join_all((0..8).map(|_| async { pool(&db.url()).migrate().await })).await.unwrap();
    assert_eq!(db.value("SELECT string_agg(name, ' ' ORDER BY id) FROM roles"), "ROLE_USER ROLE_ADMIN");
    assert_eq!(db.value("SELECT count(*) FROM mightyetl_migrations"), "7");
    java.execute(&format!("{JAVA}{SERIAL}"));
    let columns = "SELECT table_name, column_name, data_type, character_maximum_length, is_nullable
        FROM information_schema.columns WHERE table_schema = 'public' AND table_name !~ 'flyway|migrations|dead'
        ORDER BY table_name, ordinal_position";
    assert_eq!(db.query(columns), java.query(columns));
}

#[tokio::test]
async fn both_shapes_of_an_existing_database_are_taken_as_they_are() {
    for shape in [SERIAL, UUID_KEYED] {
        let db = Postgres::shared().database();
        db.execute(&format!("{JAVA}{shape} INSERT INTO processed_data (data) VALUES ('old')"));
        let history = db.query("SELECT xmin, * FROM flyway_schema_history");
        pool(&db.url()).migrate().await.unwrap();

        let url = writer(&db);
        db.execute(&format!("REVOKE ALL ON mightyetl_migrations FROM {}", db.name()));
        let database = pool(&url);
        database.migrate().await.unwrap();
        let loader = Loader::new(database, Admission::default());
        loader.load(ONE).await.unwrap();
        loader.load_once("p", KEY, &batch("r", 1000).0).await.unwrap();
        assert_eq!(db.value("SELECT count(*) FROM processed_data"), "1002");
        assert_eq!(db.value("SELECT count(*) FROM roles"), "2");
        assert_eq!(db.query("SELECT xmin, * FROM flyway_schema_history"), history);
    }
}

#[tokio::test]
async fn a_role_needs_to_create_what_is_missing_and_to_own_nothing() {
    let db = Postgres::shared().database();
    db.execute(&format!("{JAVA}{SERIAL}"));
    let database = pool(&writer(&db));
    let error = database.migrate().await.unwrap_err();
    assert_eq!((error.table(), error.remedy().is_some()), (Some("etl_job_dead_letters"), true), "{error}");
    db.execute(&format!("GRANT CREATE ON SCHEMA public TO {}", db.name()));
    database.migrate().await.unwrap();
    Jobs::new(Loader::new(database, Admission::default())).submit("p", KEY, ONE).await.unwrap();
}

#[tokio::test]
async fn a_table_of_another_use_and_a_later_version_are_refused() {
    let db = Postgres::shared().database();
    db.execute("CREATE TABLE users (id int, email text)");
    let database = pool(&db.url());
    let error = database.migrate().await.unwrap_err();
    assert_eq!((error.table(), error.column()), (Some("users"), Some("username")));
    assert_eq!(db.value("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"), "1");

    database.migrate_batches().await.unwrap();
    db.execute("INSERT INTO mightyetl_migrations VALUES (1000, 'later')");
    assert_eq!(database.migrate_batches().await.unwrap_err().remedy(), Some("upgrade mightyetl"));
}
