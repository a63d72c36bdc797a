//! Settings, a database that is away, and mounting the router.

use std::fs;
use std::net::TcpListener;

use mightyetl::server::{self, Config};
use mightyetl::{Rules, registry};
use mightyetl_test_servers::{Postgres, eventually};
use serde_json::json;

use super::support::{PASSWORD, Request, Service, USER, batch, rows, stored};
use crate::support::Running;

const PROCESS: &str = "/api/etl/process";

#[test]
fn a_bad_setting_fails_the_start_by_name() {
    let (db, folder) = (Postgres::shared().database(), tempfile::tempdir().unwrap());
    for (name, value, named) in [
        ("ETL_MAX_PAYLOAD_BYTES", "67108865", "ETL_MAX_PAYLOAD_BYTES"),
        ("XTRMETL_ETL_MAX_BATCH_RECORDS", "0", "ETL_MAX_BATCH_RECORDS"),
        ("ETL_JOB_INTAKE_ENABLED", "maybe", "ETL_JOB_INTAKE_ENABLED"),
        ("SERVER_MAX_BYTES_IN_FLIGHT", "1000", "SERVER_MAX_BYTES_IN_FLIGHT"),
        ("PGPORT", "65536", "PGPORT"),
        ("PGDATABASE", " ", "PGDATABASE"),
    ] {
        let ended = Running::start(Service::command(&db, &folder).env(name, value)).wait().expect_code(2);
        assert!(ended.stderr.contains(named) && ended.stderr.contains("remedy"), "{ended:?}");
    }
}

#[test]
fn settings_come_from_an_env_file_and_a_yaml_file() {
    let (db, folder) = (Postgres::shared().database(), tempfile::tempdir().unwrap());
    let password = db.server().password();
    let env = format!(
        "\u{feff}# Notepad\r\nexport PGPASSWORD=\"{password}\"\r\nSPRING_SECURITY_USER_PASSWORD={PASSWORD} # mine\r\nN=2\r\n"
    );
    fs::write(folder.path().join(".env"), env).unwrap();
    let yaml =
        "xtrmetl:\n  etl:\n    max-batch-records: 1\n    max-recrods: 1\nmightyetl.etl.max-batch-records: ${N}\n";
    fs::write(folder.path().join("service.yaml"), format!("{yaml}PGDATABASE: {}\n", db.name())).unwrap();

    let mut command = Service::command(&db, &folder);
    for name in ["PGPASSWORD", "PGDATABASE", "SPRING_SECURITY_USER_PASSWORD"] {
        command.env_remove(name);
    }
    let service = Service::run(command.args(["--config", "service.yaml"]), folder);
    service.post(PROCESS, batch("a", 3)).expect_problem(413, "etl_batch_too_large");
    service.post(PROCESS, batch("a", 2)).expect(200);
    let log = service.process.stderr();
    assert!(log.contains("max-recrods") && !log.contains("max-batch-records"), "{log}");
}

#[test]
fn the_service_starts_without_its_database_and_outlasts_an_outage() {
    let db = Postgres::builder().start().database();
    db.server().stop();
    let service = Service::start(&db, &[]);
    let get = |path: &str| service.request("GET", &format!("/actuator/{path}")).anonymous().send("");
    assert_eq!(get("info").expect(200).json()["app"]["name"], "mightyETL");
    for name in ["a", "b"] {
        eventually("DOWN", || get("health").status == 503);
        assert_eq!(get("health/readiness").expect(503).json(), json!({ "status": "DOWN" }));
        assert_eq!(get("health/liveness").expect(200).json(), json!({ "status": "UP" }));
        service.post(PROCESS, batch("lost", 1)).expect_problem(503, "etl_target_unavailable");
        service.post(PROCESS, "[").expect_problem(400, "etl_invalid_json");

        db.server().start_again();
        eventually("UP", || get("health").status == 200);
        get("health/readiness").expect(200);
        service.post(PROCESS, batch(name, 1)).expect(200);
        assert!(stored(&db).ends_with(&rows(name, 1)));
        db.server().stop();
    }
    service.process.terminate().expect_code(0);
}

#[test]
fn an_application_mounts_the_router_with_rules_of_its_own() {
    let db = Postgres::shared().database();
    let config = Config::from_iter(Service::variables(&db)).with("mightyetl.etl.jobs.intake-enabled", "on");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let service = server::Service::start_with_rules(config, registry(), Rules::new().lower("city"));
    let service = runtime.block_on(service).unwrap();
    let app = axum::Router::new().nest("/{tenant}", service.router()).fallback(async || "the application's");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    listener.set_nonblocking(true).unwrap();
    runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, app).await });

    let request = |method, path: &str| Request::new(port, method, path).basic(USER, PASSWORD);
    assert_eq!(request("GET", "/t/other").anonymous().send("").body, "the application's");
    let problem = request("POST", "/t/api/etl/process").send("[").expect_problem(400, "etl_invalid_json");
    assert_eq!(problem.json()["instance"], "/t/api/etl/process");
    let job = request("POST", "/t/api/etl/jobs").key("job-0123456789-abc").send(r#"[{"id":"a","city":"Oslo"}]"#);
    let url = job.header("Location").unwrap();
    eventually("the job to run", || request("GET", url).send("").json()["jobStatus"] == "SUCCEEDED");
    assert_eq!(stored(&db), ["ID:a,CITY:oslo,"]);

    runtime.block_on(service.stop());
    request("GET", "/t/actuator/health/readiness").send("").expect(503);
    request("POST", "/t/api/etl/process").send("[]").expect_problem(503, "etl_target_unavailable");
}
