//! `/api/etl/jobs`.

use mightyetl_test_servers::{Postgres, eventually};
use serde_json::{Value, json};

use super::support::{Gate, Service, batch, rows, stored};

const JOBS: &str = "/api/etl/jobs";
const INTAKE: (&str, &str) = ("ETL_JOB_INTAKE_ENABLED", "true");

/// Submits three records, and returns the job's URL.
fn submit(service: &Service, name: &str) -> String {
    let reply = service.request("POST", JOBS).key(&format!("{name:->16}")).send(batch(name, 3)).expect(202);
    reply.header("Location").unwrap().to_owned()
}

fn await_status(service: &Service, url: &str, status: &str) -> Value {
    eventually(status, || service.get(url).expect(200).json()["jobStatus"] == status);
    service.get(url).json()
}

#[test]
fn without_intake_the_routes_are_not_there() {
    let service = Service::start(&Postgres::shared().database(), &[]);
    assert_eq!(service.post(JOBS, "[]").expect(404).body, "");
    assert_eq!(service.get("/api/etl/jobs/1").expect(404).body, "");
    service.request("GET", JOBS).anonymous().send("").expect(401);
    service.request("GET", "/elsewhere").anonymous().send("").expect(404);
}

#[test]
fn jobs_are_submitted_listed_and_cancelled_by_their_owner() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[INTAKE, ("ETL_JOB_WORKER_INITIAL_DELAY_MILLISECONDS", "3600000")]);
    let keyed = || service.request("POST", JOBS).key("job-0123456789-abc");
    service.post(JOBS, "[").expect_problem(400, "etl_invalid_idempotency_key");
    keyed().send(r#"[{"id":"a","amount":"x"}]"#).expect_problem(422, "etl_invalid_record");
    let [first, again] = ["false", "true"].map(|replayed| {
        let reply = keyed().send(batch("a", 3)).expect(202);
        assert_eq!(reply.header("Idempotency-Replayed"), Some(replayed));
        assert_eq!(reply.header("Cache-Control"), Some("no-store"));
        assert_eq!(reply.json()["statusUrl"].as_str(), reply.header("Location"));
        reply.json()
    });
    let (id, url) = (&first["jobRecordId"], &format!("{JOBS}/{}", first["jobRecordId"].as_str().unwrap()));
    assert_eq!([&first, &again], [&json!({ "jobRecordId": id, "jobStatus": "PENDING", "statusUrl": url }); 2]);
    keyed().send("[]").expect_problem(422, "etl_job_submission_key_reused");

    let job = service.get(url).expect(200).json();
    let time = job["createdAt"].as_str().unwrap();
    assert_eq!(db.value(&format!("SELECT created_at = '{time}' FROM etl_job_records")), "t");
    let expected =
        json!({ "jobRecordId": id, "jobStatus": "PENDING", "attemptCount": 0, "createdAt": time, "updatedAt": time });
    assert_eq!(job, expected);
    for id in ["x", "%ff", "00000000-0000-0000-0000-000000000000"] {
        service.get(&format!("{JOBS}/{id}")).expect_problem(404, "etl_job_not_found");
    }

    _ = [submit(&service, "b"), submit(&service, "c")];
    let page = service.get("/api/etl/jobs?limit=2").expect(200).json();
    assert_eq!(page["jobs"].as_array().unwrap().len(), 2);
    let rest = service.get(&format!("{JOBS}?cursor={}", page["nextCursor"].as_str().unwrap()));
    assert_eq!(rest.json(), json!({ "jobs": [job] }));
    for query in ["limit=0", "limit=101", "limit=x", "cursor=x"] {
        service.get(&format!("{JOBS}?{query}")).expect_problem(400, "etl_invalid_job_page");
    }

    service.post("/auth/signup", r#"{"username":"other","password":"another long password"}"#).expect(201);
    let other = |method, path: &str| service.request(method, path).basic("other", "another long password").send("");
    assert_eq!(other("GET", JOBS).json(), json!({ "jobs": [] }));
    for (method, rest) in [("GET", ""), ("POST", "/cancellation"), ("POST", "/retry")] {
        other(method, &format!("{url}{rest}")).expect_problem(404, "etl_job_not_found");
    }

    for _ in 0..2 {
        assert_eq!(service.post(&format!("{url}/cancellation"), "").expect(200).json()["jobStatus"], "CANCELLED");
    }
    service.post(&format!("{url}/retry"), "").expect_problem(422, "etl_job_not_retryable");
    let _worker = Service::start(&db, &[("ETL_JOB_WORKER_ENABLED", "true")]);
    eventually("the other jobs to run", || stored(&db) == [rows("b", 3), rows("c", 3)].concat());
}

#[test]
fn a_dead_letter_runs_again() {
    let db = Postgres::shared().database();
    let service = Service::start(&db, &[INTAKE]);
    db.execute("ALTER TABLE processed_data ADD CONSTRAINT tidy CHECK (data NOT LIKE '%1,')");
    let url = submit(&service, "a");
    let job = await_status(&service, &url, "FAILED");
    assert!(job["failureCode"] == "etl_target_failure" && !job.to_string().contains("tidy"), "{job}");

    db.execute("ALTER TABLE processed_data DROP CONSTRAINT tidy");
    service.post(&format!("{url}/retry"), "").expect(202);
    assert_eq!(await_status(&service, &url, "SUCCEEDED").get("failureCode"), None);
    assert_eq!(service.post(&format!("{url}/retry"), "").expect(202).json()["jobStatus"], "SUCCEEDED");
    service.post(&format!("{url}/cancellation"), "").expect_problem(422, "etl_job_not_cancellable");
    assert_eq!(stored(&db), rows("a", 3));
}

#[test]
fn two_instances_run_each_job_once_though_one_is_killed() {
    let db = Postgres::shared().database();
    let start =
        |name| Service::start(&db, &[INTAKE, ("PGAPPNAME", name), ("ETL_JOB_WORKER_LEASE_DURATION_SECONDS", "1")]);
    let mut services = Vec::from(["0", "1"].map(start));
    let gate = Gate::before_commit(&db);
    let names: Vec<_> = (10..30).map(|number| format!("job{number}-")).collect();
    let urls: Vec<_> = names.iter().zip(services.iter().cycle()).map(|(name, service)| submit(service, name)).collect();
    services.remove(gate.await_writer().parse().unwrap()).process.kill();
    services.push(start("2"));
    gate.open();

    let attempts =
        urls.iter().map(|url| await_status(&services[0], url, "SUCCEEDED")["attemptCount"].as_u64().unwrap());
    assert!(attempts.sum::<u64>() > 20);
    let mut stored = stored(&db);
    stored.sort();
    assert_eq!(stored, names.iter().flat_map(|name| rows(name, 3)).collect::<Vec<_>>());
}
