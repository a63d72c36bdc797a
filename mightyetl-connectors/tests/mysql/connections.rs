//! URLs, TLS and the session.

use mightyetl_connectors::sql::SqlSource;
use mightyetl_core::testkit::Recorder;
use mightyetl_core::{Context, ErrorKind, Pipeline, Result, Source};
use mightyetl_test_servers::{Flavour, MySql, unique};

use crate::support::on_both;

async fn values(url: &str, query: &str) -> Result<Vec<String>> {
    // A pipeline would try again after a transient error.
    SqlSource::new(url, query).open(&Context::new("job")).await?;
    let target = Recorder::default();
    Pipeline::new("job", SqlSource::new(url, query)).to(target.clone()).run().await?;
    Ok(target.changes().into_iter().flat_map(|change| change.after).flatten().collect())
}

#[tokio::test]
async fn a_login_takes_any_password_and_shows_none() {
    on_both(async |db| {
        let (user, name, port) = (unique("user"), db.name(), db.server().port());
        db.execute(&format!("CREATE USER {user} IDENTIFIED BY 'p@ss/w?rd'; GRANT SELECT ON {name}.* TO {user}"));
        let url = |password: &str| format!("mariadb://{user}:{password}@127.0.0.1:{port}/{name}");
        assert_eq!(values(&format!("{}?ssl-mode=disabled", url("p%40ss%2Fw%3Frd")), "SELECT 1").await.unwrap(), ["1"]);
        let error = values(&url("secret"), "SELECT 1").await.unwrap_err();
        assert!(error.kind() == ErrorKind::Fatal && error.remedy().is_some() && !error.to_string().contains("secret"));

        let by_socket = format!("{}?socket={}", db.url(), db.server().socket().display());
        assert_eq!(values(&by_socket, "SELECT USER()").await.unwrap(), ["root@localhost"]);
        let required = values(&format!("{}?ssl-mode=REQUIRED", db.url()), "SELECT USER()").await;
        match db.flavour() {
            Flavour::MySql => assert_eq!(required.unwrap(), ["root@127.0.0.1"]),
            Flavour::MariaDb => assert!(required.unwrap_err().cause().contains("offers no TLS")),
        }
    })
    .await;
}

#[tokio::test]
async fn tls_is_checked_as_asked_and_the_servers_defaults_do_not_reach_the_session() {
    for flavour in Flavour::ALL {
        let odd = [("default-time-zone", "+05:00"), ("sql-mode", "ANSI,NO_BACKSLASH_ESCAPES")];
        let builder = odd.iter().fold(MySql::builder(flavour).tls(), |it, (name, value)| it.option(name, value));
        let server = builder.option("require-secure-transport", "ON").start();
        let db = server.database();
        db.execute("SET GLOBAL sql_select_limit = 1");
        let query = r"SELECT FROM_UNIXTIME(0) AS at, '\'😀' AS text UNION ALL SELECT NULL, 'more'";
        assert_eq!(values(&db.url(), query).await.unwrap(), ["1970-01-01 00:00:00", "'😀", "more"]);

        let (ca, by_name) = (server.ca_file(), db.url().replace("127.0.0.1", "localhost"));
        let other = ca.with_file_name("client.crt");
        let (ca, other) = (ca.display(), other.display());
        for (url, works) in [
            (format!("{by_name}?ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}"), true),
            (format!("{}?ssl-ca={ca}", db.url()), true),
            (format!("{}?ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}", db.url()), false),
            (format!("{}?ssl-ca={other}", db.url()), false),
            (format!("{by_name}?ssl-mode=VERIFY_IDENTITY"), false),
            (format!("{by_name}?ssl-mode=DISABLED"), false),
        ] {
            let outcome = values(&url, "SELECT 1").await;
            assert_eq!(
                outcome.as_ref().err().map(|it| it.kind()),
                (!works).then_some(ErrorKind::Fatal),
                "{url}: {outcome:?}"
            );
        }
        server.kill();
        assert!(values(&db.url(), "SELECT 1").await.unwrap_err().is_transient());
    }
}
