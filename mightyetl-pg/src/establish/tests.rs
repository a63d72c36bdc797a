//! Every case here runs on a SQL and on a replication connection.

use std::process::Command;
use std::sync::LazyLock;

use mightyetl_core::ErrorKind::{self, Config, Fatal, Transient};
use mightyetl_test_servers::{Postgres, Proxy, eventually};

use super::*;
use crate::Connection;
use crate::error::from_sql;
use crate::replication::Replication;
use crate::testing::{private_file, settings};

const ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
const USER: &str = "SELECT current_user";
const PORT: &str = "SHOW port";

/// A server with TLS, and a role named for each line of pg_hba.conf.
static SECURE: LazyLock<Postgres> = LazyLock::new(|| {
    let hba = "host all by_trust 127.0.0.1/32 trust
        host all by_password 127.0.0.1/32 password
        host all by_md5 127.0.0.1/32 md5
        hostssl all only_tls 127.0.0.1/32 scram-sha-256
        hostnossl all only_plain 127.0.0.1/32 scram-sha-256
        host all only_tls,only_plain,rejected 127.0.0.1/32 reject
        hostssl template1 postgres 127.0.0.1/32 cert\n";
    let server = Postgres::builder().hba(hba).tls().start();
    for role in ["by_trust", "by_password", "by_md5", "by_scram", "only_tls", "only_plain", "rejected"] {
        let hash = if role == "by_md5" { "md5" } else { "scram-sha-256" };
        let create =
            format!("SET password_encryption = '{hash}'; CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'pä ss'");
        server.existing_database("postgres").execute(&create);
    }
    server
});

fn on(server: &Postgres, more: &str) -> Settings {
    let (port, password) = (server.port(), server.password());
    settings(&format!(
        "hostaddr=127.0.0.1 host=localhost port={port} dbname=postgres user=postgres password={password} {more}"
    ))
}

fn as_role(role: &str, more: &str) -> Settings {
    on(&SECURE, &format!("user={role} password='pä ss' {more}"))
}

async fn ask<S: Session>(settings: &Settings, sql: &str) -> Result<String> {
    Ok(establish::<S>(settings).await?.value(sql).await?.unwrap())
}

async fn both(settings: &Settings, sql: &str) -> [Result<String>; 2] {
    [ask::<Connection>(settings, sql).await, ask::<Replication>(settings, sql).await]
}

async fn answers(settings: Settings, sql: &str, expected: &str) {
    for answer in both(&settings, sql).await {
        assert_eq!(answer.unwrap_or_else(|error| panic!("{error}\n{settings:?}")), expected, "{settings:?}");
    }
}

async fn refuses(settings: Settings, kind: ErrorKind, words: &str) {
    for answer in both(&settings, USER).await {
        let error = answer.expect_err(words);
        assert!(error.kind() == kind && error.to_string().contains(words), "wanted {kind:?} {words:?}: {error:?}");
        assert!(kind == Transient || error.remedy().is_some(), "{error}");
    }
}

#[tokio::test]
async fn every_authentication_method_logs_in_and_refuses_wrong_passwords() {
    answers(as_role("by_trust", "password=''"), USER, "by_trust").await;
    for role in ["by_password", "by_md5", "by_scram"] {
        for mode in ["sslmode=disable", "sslmode=require"] {
            answers(as_role(role, mode), USER, role).await;
        }
        refuses(as_role(role, "password=wrong"), Fatal, "password authentication failed").await;
        refuses(as_role(role, "password=''"), Fatal, "none is set").await;
    }
}

#[tokio::test]
async fn each_sslmode_encrypts_as_libpq_does() {
    let root = format!("sslrootcert={}", SECURE.ca_file().display());
    for (mode, encrypted) in [("disable", "f"), ("allow", "f"), ("prefer", "t"), ("require", "t")] {
        answers(as_role("by_scram", &format!("sslmode={mode}")), ENCRYPTED, encrypted).await;
    }
    answers(as_role("by_scram", &format!("sslmode=verify-ca host=other {root}")), ENCRYPTED, "t").await;
    answers(as_role("by_scram", &format!("sslmode=verify-full {root}")), ENCRYPTED, "t").await;
    answers(as_role("only_tls", "sslmode=allow"), ENCRYPTED, "t").await;
    answers(as_role("only_plain", "sslmode=prefer"), ENCRYPTED, "f").await;
    answers(on(Postgres::shared(), "sslmode=prefer"), ENCRYPTED, "f").await;

    refuses(as_role("only_tls", "sslmode=disable"), Fatal, "pg_hba.conf").await;
    refuses(as_role("only_plain", "sslmode=require"), Fatal, "pg_hba.conf").await;
    refuses(as_role("only_tls", "sslmode=prefer password=wrong"), Fatal, "password authentication").await;
    for mode in ["require", "verify-ca", "verify-full"] {
        refuses(on(Postgres::shared(), &format!("sslmode={mode} {root}")), Fatal, "does not offer TLS").await;
    }
}

#[tokio::test]
async fn untrusted_certificates_are_refused() {
    let root = format!("sslrootcert={}", SECURE.ca_file().display());
    let stranger = format!("sslrootcert={}", SECURE.client_cert_file().display());
    for host in ["other", "127.0.0.1"] {
        refuses(as_role("by_scram", &format!("sslmode=verify-full host={host} {root}")), Fatal, "not valid for").await;
    }
    for mode in ["require", "verify-ca", "verify-full"] {
        refuses(as_role("by_scram", &format!("sslmode={mode} {stranger}")), Fatal, "certificate is refused").await;
    }
    refuses(as_role("by_scram", "sslrootcert=system"), Fatal, "certificate is refused").await;
    refuses(as_role("by_scram", "sslmode=verify-ca"), Config, "no root certificate").await;
    let empty = private_file("");
    refuses(as_role("by_scram", &format!("sslrootcert={}", empty.path().display())), Config, "no certificate").await;
}

#[tokio::test]
async fn a_self_signed_rsa_certificate_without_extensions_works_over_tls_1_2_and_1_3() {
    let server = Postgres::builder().tls().start();
    let dir = server.ca_file().parent().unwrap().to_owned();
    let request = "req -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.csr";
    for step in [request, "x509 -req -in server.csr -signkey server.key -sha384 -days 2 -out server.crt"] {
        assert!(Command::new("openssl").current_dir(&dir).args(step.split(' ')).output().unwrap().status.success());
    }
    let trusting = format!("sslmode=verify-full channel_binding=require sslrootcert={}/server.crt", dir.display());
    for version in ["TLSv1.2", "TLSv1.3"] {
        server
            .existing_database("postgres")
            .execute(&format!("ALTER SYSTEM SET ssl_max_protocol_version = '{version}'"));
        server.restart();
        answers(on(&server, "sslmode=require"), ENCRYPTED, "t").await;
        answers(on(&server, &trusting), "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()", version).await;
        refuses(on(&server, &format!("{trusting} host=other")), Fatal, "certificate is refused").await;
    }
}

#[tokio::test]
async fn required_channel_binding_takes_only_scram_over_tls() {
    for binding in ["require", "disable"] {
        answers(as_role("by_scram", &format!("channel_binding={binding}")), ENCRYPTED, "t").await;
    }
    for (role, mode) in
        [("by_scram", "disable"), ("by_md5", "require"), ("by_password", "require"), ("by_trust", "require")]
    {
        refuses(as_role(role, &format!("channel_binding=require sslmode={mode}")), Fatal, "channel_binding is").await;
    }
}

#[tokio::test]
async fn client_certificates_log_in() {
    let with_pair = |certificate: &std::path::Path, key: &std::path::Path| {
        let pair = format!("sslcert='{}' sslkey='{}'", certificate.display(), key.display());
        on(&SECURE, &format!("dbname=template1 password='' sslmode=require {pair}"))
    };
    let (certificate, key) = (SECURE.client_cert_file(), SECURE.client_key_file());
    answers(with_pair(&certificate, &key), USER, "postgres").await;
    refuses(with_pair("".as_ref(), "".as_ref()), Fatal, "sslcert and sslkey").await;
    refuses(with_pair(&certificate, "".as_ref()), Config, "without sslkey").await;
    refuses(with_pair(&certificate, &certificate), Config, "cannot use sslkey").await;

    let stranger = private_file("");
    let mut sign = Command::new("openssl");
    sign.args(["req", "-x509", "-subj", "/CN=postgres", "-key"]).arg(&key).arg("-out").arg(stranger.path());
    assert!(sign.status().unwrap().success());
    refuses(with_pair(stranger.path(), &key), Fatal, "refused the client certificate").await;
}

#[tokio::test]
async fn unix_sockets_ignore_sslmode_and_use_the_password_file() {
    let dir = SECURE.socket_dir().display().to_string();
    let file = private_file(&format!("localhost:*:*:*:wrong\n{dir}:{}:postgres:by_scram:pä ss\n", SECURE.port()));
    let more = format!("hostaddr='' host={dir} sslmode=verify-full password='' passfile={}", file.path().display());
    answers(as_role("by_scram", &more), "SELECT inet_client_addr() IS NULL", "t").await;
}

#[tokio::test]
async fn refusals_give_the_cause_and_the_remedy() {
    refuses(as_role("by_scram", "dbname=nowhere"), Fatal, "create the database").await;
    refuses(as_role("rejected", ""), Fatal, "add a line").await;

    SECURE.existing_database("postgres").execute("CREATE ROLE plain LOGIN PASSWORD 'pä ss'");
    let error = Replication::connect(&as_role("plain", "")).await.err().unwrap();
    assert!(error.kind() == Fatal && error.remedy().unwrap().contains("REPLICATION"), "{error}");
    let connection = as_role("plain", "").connect().await.unwrap();
    for (sql, remedy) in [("TABLE pg_authid", "GRANT"), ("SELECT pg_drop_replication_slot('none')", "REPLICATION")] {
        let error = from_sql(connection.batch_execute(sql).await.unwrap_err());
        assert!(error.kind() == Fatal && error.remedy().unwrap().contains(remedy), "{error}");
    }
}

#[tokio::test]
async fn errors_leave_row_values_out() {
    let database = Postgres::shared().database();
    database.execute("CREATE TABLE t (a text PRIMARY KEY); INSERT INTO t VALUES ('pri\"vate')");
    for (sql, code) in
        [("INSERT INTO t TABLE t", "23505"), ("SELECT a::int FROM t", "22P02"), ("SELECT a::json FROM t", "22P02")]
    {
        for answer in both(&settings(&database.url()), sql).await {
            let error = answer.unwrap_err();
            let text = error.to_string();
            assert!(error.kind() == Fatal && text.contains(code) && !text.contains("vate"), "{text}");
        }
    }
}

#[tokio::test]
async fn lost_and_silent_connections_are_transient() {
    for answer in both(&on(Postgres::shared(), ""), "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(5)").await
    {
        assert!(answer.unwrap_err().is_transient());
    }
    let proxy = Proxy::to(Postgres::shared().port());
    let connection = on(Postgres::shared(), &format!("port={}", proxy.port())).connect().await.unwrap();
    proxy.cut();
    for _ in 0..2 {
        assert!(from_sql(connection.batch_execute("SELECT").await.unwrap_err()).is_transient());
    }
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let more = format!("port={} connect_timeout=1", silent.local_addr().unwrap().port());
    refuses(on(Postgres::shared(), &more), Transient, "no answer within 1 s").await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn keepalives_are_on_by_default() {
    let settings = on(Postgres::shared(), "");
    let link = Link::dial(&settings, &settings.hosts[0]).await.unwrap();
    let socket = socket2::SockRef::from(link.tcp().unwrap());
    let probing = socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
    assert!(socket.keepalive().unwrap());
    assert_eq!((socket.tcp_keepalive_time().unwrap() + probing).as_secs(), 25);
    assert_eq!(socket.tcp_user_timeout().unwrap().unwrap().as_secs(), 30);
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_a_connection_closes_it() {
    let database = Postgres::shared().database();
    let connection = settings(&database.url()).connect().await.unwrap();
    let count =
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'mightyetl' AND datname = current_database()";
    assert_eq!(database.value(count), "1");
    drop(connection);
    eventually("the backend ends", || database.value(count) == "0");
}

#[tokio::test]
async fn several_hosts_lead_to_the_wanted_kind_of_server() {
    let primary = Postgres::builder().start();
    let standby = primary.standby(&[]);
    let (first, second) = (primary.port().to_string(), standby.port().to_string());
    let list = |ports: [&str; 2], wanted: &str| {
        on(
            &primary,
            &format!("hostaddr='' host=localhost,127.0.0.1 port={} target_session_attrs='{wanted}'", ports.join(",")),
        )
    };
    for wanted in ["", "primary", "read-write"] {
        answers(list([&second, &first], wanted), PORT, &first).await;
    }
    for wanted in ["standby", "read-only", "prefer-standby"] {
        answers(list([&first, &second], wanted), PORT, &second).await;
    }
    answers(list([&second, &first], "any"), PORT, &second).await;
    let narrowed = list([&second, &first], "").connect().await.unwrap().settings().clone();
    answers(narrowed.clone(), PORT, &first).await;

    primary.stop();
    answers(list([&first, &second], ""), PORT, &second).await;
    refuses(list([&first, &second], "primary"), Transient, "target_session_attrs").await;
    refuses(narrowed, Transient, &format!("cannot connect to 127.0.0.1 port {first}")).await;
}

#[tokio::test]
async fn t1_pinned_parameters_beat_options_and_defaults() {
    let database = Postgres::shared().database();
    let mut defaults = vec!["DateStyle = 'SQL, DMY'", "IntervalStyle = iso_8601", "bytea_output = escape"];
    defaults.extend(["extra_float_digits = 0", "lock_timeout = '1h'", "idle_in_transaction_session_timeout = '1h'"]);
    defaults.extend((database.server().version() >= 14).then_some("idle_session_timeout = '1h'"));
    defaults.extend((database.server().version() >= 17).then_some("transaction_timeout = '1h'"));
    for default in defaults {
        database.execute(&format!("ALTER ROLE postgres IN DATABASE {} SET {default}", database.name()));
    }
    let options = "options='-c TimeZone=Asia/Tokyo -c statement_timeout=1h -c client_encoding=LATIN1 -c work_mem=7MB'";
    let settings = on(database.server(), &format!("dbname={} {options}", database.name()));
    let values = r"SELECT concat_ws('|', timestamptz '2020-01-02 03:04+00', interval '1 day', '\x41'::bytea,
        0.1::float8 + 0.2::float8, 'é', current_setting('work_mem'))";
    answers(settings.clone(), values, r"2020-01-02 03:04:00+00|1 day|\x41|0.30000000000000004|é|7MB").await;
    let limits =
        "SELECT max(setting) FROM pg_settings WHERE name ~ '^(statement|lock|idle.*session|transaction)_timeout'";
    answers(settings.clone(), limits, "0").await;

    let changed = settings.with_parameter("Lock_Timeout", "2s").with_parameter("my.note", r"a \b -c x");
    let changed = changed.with_parameter("application_name", "copier");
    let read =
        "SELECT string_agg(current_setting(n), '|') FROM unnest('{lock_timeout,my.note,application_name}'::text[]) n";
    answers(changed, read, r"2s|a \b -c x|copier").await;
}
