//! Values that have no cell, and values that are not stored.

use mightyetl_connectors::mysql::{Mode, ZeroDates};
use mightyetl_core::ErrorKind;

use super::Job;
use crate::support::on_both;

#[tokio::test(flavor = "multi_thread")]
async fn m11_m14_a_copy_goes_on_once_its_bad_rows_are_corrected_or_deleted() {
    on_both(async |db| {
        db.execute(
            "SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, d DATE, v VARCHAR(5) CHARSET cp1257);
            INSERT INTO t VALUES (1, '0000-00-00', 'a'), (2, '2021-01-02', x'a1'), (3, '2021-00-15', 'c')",
        );
        let mut job = Job::new(&db, Mode::CopyAndFollow);
        assert_eq!(job.failure().await.kind(), ErrorKind::Record);
        db.execute(
            "UPDATE t SET d = '2021-01-01' WHERE id = 1; UPDATE t SET v = 'b' WHERE id = 2; DELETE FROM t WHERE id = 3",
        );
        assert_eq!(job.news().await.last().unwrap(), "delete t id=3 d=<unchanged> v=c");
        job.assert_has("t");

        db.execute("SET sql_mode = ''; UPDATE t SET d = '0000-00-00'");
        assert_eq!(job.failure().await.column(), Some("d"));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn m11_a_zero_date_in_a_key_is_never_made_null() {
    on_both(async |db| {
        db.execute("CREATE TABLE t (day DATE PRIMARY KEY)");
        let following = Job::begun(&db, Mode::Follow).await;
        db.execute("SET sql_mode = ''; INSERT INTO t VALUES ('0000-00-00'), ('2021-00-15')");
        for job in [following, Job::new(&db, Mode::Copy)] {
            let error = job.run(job.source().zero_dates(ZeroDates::Null)).await.unwrap_err();
            assert_eq!((error.kind(), error.column()), (ErrorKind::Record, Some("day")), "{error}");
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn virtual_columns_are_whole_in_old_and_new_rows_whichever_statement_wrote_them() {
    on_both(async |db| {
        db.execute(
            "CREATE TABLE t (a INT UNIQUE, b INT, twice INT AS (a * 2), note TEXT AS (CONCAT('n', b)));
            CREATE TABLE other SELECT 5 a; INSERT INTO t (a, b) VALUES (1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 6)",
        );
        let mut job = Job::begun(&db, Mode::CopyAndFollow).await;
        for write in [
            "UPDATE t SET b = 9 WHERE a = 1",
            "DELETE FROM t WHERE a = 2",
            "REPLACE INTO t (a, b) VALUES (3, 9)",
            "INSERT INTO t (a, b) VALUES (4, 0), (7, 7) ON DUPLICATE KEY UPDATE b = 9",
            "UPDATE t JOIN other USING (a) SET b = 9",
            "DELETE t FROM t JOIN other USING (a)",
            "DELETE FROM t",
        ] {
            db.execute(write);
            assert!(!job.news().await.is_empty(), "{write}");
            job.assert_has("t");
        }
    })
    .await;
}
