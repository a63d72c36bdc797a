use std::time::Duration;

use mightyetl_core::admission::Code;
use mightyetl_pg::batches::{Cursor, Job, JobStatus, Jobs, Worker};

use crate::support::{Fixture, KEY, ONE, Stage, batch, code};

const ALL_ENDED: &str = "SELECT count(*) = 0 FROM etl_job_records WHERE job_status IN ('PENDING', 'RUNNING')";

fn eager() -> Worker {
    Worker::default().poll(Duration::from_millis(10)).lease(Duration::ZERO)
}

/// Runs a worker for as long as `meanwhile` takes.
async fn working<T>(jobs: &Jobs, worker: Worker, meanwhile: impl Future<Output = T>) -> T {
    tokio::select! {
        never = jobs.work(worker) => match never {},
        value = meanwhile => value,
    }
}

async fn finish(f: &Fixture, jobs: &Jobs, id: &str) -> Job {
    working(jobs, eager(), f.until(ALL_ENDED)).await;
    jobs.get("p", id).await.unwrap()
}

async fn one_job() -> (Fixture, Jobs, String) {
    let f = Fixture::new().await;
    let jobs = Jobs::new(f.loader.clone());
    let id = jobs.submit("p", KEY, ONE).await.unwrap().job.id;
    (f, jobs, id)
}

#[tokio::test]
async fn a_key_names_one_job_of_one_principal() {
    let (f, jobs, id) = one_job().await;
    let again = jobs.submit("p", &format!("\"{KEY}\""), ONE).await.unwrap();
    assert_eq!((again.replayed, &again.job.id, again.job.status), (true, &id, JobStatus::Pending));
    assert_eq!(code(jobs.submit("p", KEY, b"[]").await), Code::JobKeyReused);
    assert_eq!(code(jobs.submit("p", KEY, b"[{}]").await), Code::InvalidRecord);
    assert_eq!(code(jobs.submit("p", "", b"").await), Code::InvalidIdempotencyKey);
    assert_eq!(code(jobs.submit("", "", b"").await), Code::PrincipalRequired);
    for (principal, id) in [("q", &*id), ("p", "1"), ("p", "00000000-0000-0000-0000-000000000000")] {
        assert_eq!(code(jobs.get(principal, id).await), Code::JobNotFound);
        assert_eq!(code(jobs.cancel(principal, id).await), Code::JobNotFound);
    }
    assert!(!jobs.submit("q", KEY, b"[]").await.unwrap().replayed);

    let job = finish(&f, &jobs, &id).await;
    assert_eq!((job.status, job.attempts, job.failure_code), (JobStatus::Succeeded, 1, None));
    assert_eq!(jobs.submit("p", KEY, ONE).await.unwrap().job.status, JobStatus::Succeeded);
    assert_eq!(f.rows().await, ["ID:a,"]);
}

#[tokio::test]
async fn jobs_of_the_java_service_share_the_lock_and_are_run_or_kept() {
    let f = Fixture::new().await;
    let jobs = Jobs::new(f.loader.clone());
    f.execute(&format!(
        r#"CREATE FUNCTION hash(text) RETURNS text LANGUAGE sql AS $$ SELECT encode(sha256($1::bytea), 'hex') $$;
           BEGIN;
           SELECT pg_advisory_xact_lock(('x' || left(hash(hash('p') || ':' || hash('{KEY}')), 16))::bit(64)::bigint);
           INSERT INTO etl_job_records
           SELECT md5(key)::uuid, hash('p'), hash(key), hash(sent), coalesce(kept, sent) FROM (VALUES
               ('{KEY}', '[{{"id":"a"}}]', NULL),
               ('bad amount', '[{{"id":"b","amount":"x"}}]', NULL),
               ('altered', '[]', '[{{"id":"c"}}]')) v (key, sent, kept)"#
    ))
    .await;
    assert_eq!(code(jobs.submit("p", KEY, ONE).await), Code::JobSubmissionInProgress);
    f.execute("COMMIT").await;
    let submitted = jobs.submit("p", KEY, ONE).await.unwrap();
    assert!(submitted.replayed);
    assert_eq!(finish(&f, &jobs, &submitted.job.id).await.status, JobStatus::Succeeded);
    let kept = "SELECT string_agg(failure_code, ' ' ORDER BY failure_code)
                FROM etl_job_records JOIN etl_job_dead_letters USING (job_record_id)";
    assert_eq!(f.value(kept).await, "etl_invalid_record etl_job_integrity_failure");
    assert_eq!(f.rows().await, ["ID:a,"]);
}

#[tokio::test]
async fn a_new_job_does_not_wait_for_the_poll() {
    let f = Fixture::new().await;
    let jobs = Jobs::new(f.loader.clone());
    let submit = async {
        for n in 0..3 {
            jobs.submit("p", &format!("{KEY}-{n}"), ONE).await.unwrap();
            f.until(ALL_ENDED).await;
        }
    };
    working(&jobs, Worker::default().poll(Duration::from_secs(3600)), submit).await;
    assert_eq!(f.rows().await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_that_overtake_each_other_and_are_cut_off_store_each_job_once() {
    let f = Fixture::new().await;
    let (jobs, mut expected) = (Jobs::new(f.another()), Vec::new());
    for n in 0..60 {
        let (body, rows) = batch(&format!("{n}-"), if n % 10 == 0 { 300 } else { 2 });
        jobs.submit("p", &format!("{KEY}-{n}"), &body).await.unwrap();
        expected.extend(rows);
    }
    let workers = [f.loader.clone(), f.loader.clone(), f.another(), f.another()]
        .map(|loader| tokio::spawn(async move { Jobs::new(loader).work(eager().max_attempts(1000)).await }));
    for ended in (5..60).step_by(10) {
        f.until(&format!("SELECT count(*) >= {ended} FROM etl_job_records WHERE job_status = 'SUCCEEDED'")).await;
        f.proxy.cut();
    }
    f.until(ALL_ENDED).await;
    workers.iter().for_each(|worker| worker.abort());
    f.until_quiet().await;
    let mut rows = f.rows().await;
    rows.sort();
    expected.sort();
    assert!(rows == expected, "{} rows for {}", rows.len(), expected.len());
}

#[tokio::test]
async fn a_worker_that_vanishes_around_its_commit_leaves_the_rows_once() {
    for (stage, attempts) in [(Stage::Write, 2), (Stage::Commit, 1)] {
        let (f, jobs, id) = one_job().await;
        f.hold(stage).await;
        working(&jobs, eager(), f.until_waiting(1)).await;
        f.cut_when_held().await;
        let job = finish(&f, &Jobs::new(f.another()), &id).await;
        assert_eq!((job.status, job.attempts), (JobStatus::Succeeded, attempts), "{stage:?}");
        assert_eq!(f.rows().await, ["ID:a,"]);
    }
}

#[tokio::test]
async fn a_lost_commit_of_the_last_attempt_makes_no_dead_letter_of_a_success() {
    let (f, jobs, id) = one_job().await;
    f.hold(Stage::Commit).await;
    let lose = async {
        f.until_waiting(1).await;
        f.proxy.cut();
        // The worker is back, and waits for the job's row.
        f.until_waiting(2).await;
        f.release().await;
        f.until_quiet().await;
    };
    working(&jobs, eager().max_attempts(1), lose).await;
    let job = jobs.get("p", &id).await.unwrap();
    assert_eq!((job.status, job.reason), (JobStatus::Succeeded, None));
}

#[tokio::test]
async fn a_job_that_fails_for_good_is_kept_and_can_be_run_again() {
    for (condition, failure, attempts) in
        [("check_violation", "etl_target_failure", 1), ("deadlock_detected", "etl_target_unavailable", 3)]
    {
        let (f, jobs, id) = one_job().await;
        f.on_row(Stage::Write, &format!("RAISE {condition}")).await;
        let job = finish(&f, &jobs, &id).await;
        assert_eq!(
            (job.status, job.failure_code.as_deref(), job.attempts),
            (JobStatus::Failed, Some(failure), attempts)
        );
        let letter = jobs.dead_letter("p", &id).await.unwrap();
        assert_eq!((letter.payload.as_bytes(), Some(&letter.reason)), (ONE, job.reason.as_ref()));
        assert!(letter.reason.contains(condition), "{}", letter.reason);
        assert!(jobs.dead_letter("q", &id).await.is_err());
        assert_eq!(code(jobs.retry("q", &id).await), Code::JobNotFound);
        assert_eq!(jobs.cancel("p", &id).await.unwrap(), job);

        f.execute("DROP TRIGGER hook ON processed_data").await;
        let job = jobs.retry("p", &id).await.unwrap();
        assert_eq!((job.status, job.attempts, job.failure_code, job.reason), (JobStatus::Pending, 0, None, None));
        let job = finish(&f, &jobs, &id).await;
        assert_eq!((job.status, &jobs.retry("p", &id).await.unwrap()), (JobStatus::Succeeded, &job));
        assert_eq!(f.rows().await, ["ID:a,"]);
    }
}

#[tokio::test]
async fn a_job_that_has_killed_its_workers_is_not_run_again() {
    let (f, jobs, id) = one_job().await;
    f.execute("UPDATE etl_job_records SET job_status = 'RUNNING', attempt_count = 3").await;
    let job = finish(&f, &jobs, &id).await;
    assert_eq!((job.failure_code.as_deref(), job.attempts), (Some("etl_worker_attempts_exhausted"), 3));
    assert_eq!(jobs.dead_letter("p", &id).await.unwrap().payload.as_bytes(), ONE);
    assert!(f.rows().await.is_empty());
}

#[tokio::test]
async fn a_job_is_either_cancelled_or_stored() {
    let (f, jobs, id) = one_job().await;
    let cancelled = jobs.cancel("p", &id).await.unwrap();
    assert_eq!((cancelled.status, &cancelled.failure_code), (JobStatus::Cancelled, &None));
    assert_eq!(jobs.cancel("p", &id).await.unwrap(), cancelled);
    assert_eq!(jobs.retry("p", &id).await.unwrap(), cancelled);

    let late = jobs.submit("p", &format!("{KEY}-late"), br#"[{"id":"b"}]"#).await.unwrap().job.id;
    f.hold(Stage::Write).await;
    let cancel_late = async {
        f.until_waiting(1).await;
        let release = async {
            f.until_waiting(2).await;
            f.release().await;
        };
        tokio::join!(jobs.cancel("p", &late), release).0.unwrap()
    };
    assert_eq!(working(&jobs, eager(), cancel_late).await.status, JobStatus::Succeeded);
    assert_eq!(f.rows().await, ["ID:b,"]);
}

#[tokio::test]
async fn pages_hold_each_of_a_principals_jobs_once_newest_first() {
    let f = Fixture::new().await;
    let jobs = Jobs::new(f.loader.clone());
    for n in 0..12 {
        jobs.submit(if n < 9 { "p" } else { "q" }, &format!("{KEY}-{n}"), ONE).await.unwrap();
    }
    // Ties in time, across the edges of pages.
    f.execute("UPDATE etl_job_records SET created_at = now() - ascii(submission_key_hash) % 2 * interval '1 us'").await;
    let all = jobs.list("p", usize::MAX, None).await.unwrap();
    assert!(all.jobs.len() == 9 && all.next.is_none());
    assert!(all.jobs.is_sorted_by(|a, b| a.created_at >= b.created_at));

    let (mut pages, mut from) = (Vec::new(), None::<Cursor>);
    while pages.is_empty() || from.is_some() {
        let page = jobs.list("p", 3, from.as_ref()).await.unwrap();
        from = page.next.map(|cursor| cursor.to_string().parse().unwrap());
        pages.push(page.jobs);
        jobs.submit("p", &format!("{KEY}-new-{}", pages.len()), ONE).await.unwrap();
    }
    assert_eq!((pages.len(), &pages.concat()), (3, &all.jobs));
    let id = &all.jobs[0].id;
    for text in [String::new(), "1.1.x".into(), format!("2.1.{id}"), format!("1.{}.{id}", u64::MAX)] {
        assert!(text.parse::<Cursor>().is_err(), "{text}");
    }
}
