use std::time::Duration;

use mightyetl_core::testkit::Script;
use mightyetl_core::{Context, ErrorKind, Target};
use mightyetl_test_servers::Proxy;

use super::*;

async fn check(target: LdapTarget) -> Result<()> {
    target.check(&Context::new("test")).await.pop().map_or(Ok(()), Err)
}

#[tokio::test]
async fn tls_is_verified_and_a_bad_login_is_explained() {
    let (server, stranger) = (Ldap::builder().start(), Ldap::builder().start());
    for url in [server.ldaps_url(), server.url()] {
        let (site, target) = (Site::on(&server), |url: &str| LdapTarget::new(url).start_tls(true));
        let trusting = target(&url).bind(Ldap::ADMIN, server.password()).ca_file(server.ca_file());
        site.reading(&people(200, "@")).to(trusting).run().await.unwrap();
        assert_eq!(site.people(), 200);
        assert_says(check(target(&url)).await, &["TLS failed", "ca_file"]);
        assert_says(check(target(&url).ca_file(stranger.ca_file())).await, &["TLS failed"]);
        let other_name = url.replace("localhost", "127.0.0.1");
        assert_says(check(target(&other_name).ca_file(server.ca_file())).await, &["not valid for name"]);
    }

    let login = |password: &str| LdapTarget::new(server.url()).bind(Ldap::ADMIN, password);
    let said = assert_says(check(login("hush-hush")).await, &["invalid credentials", "`password`"]);
    assert!(!said.contains("hush") && !format!("{:?}", login("hush-hush")).contains("hush"));
    assert_says(login("").checked(), &["not empty"]);
    let plain_port = server.url().replace("ldap:", "ldaps:");
    assert!(check(LdapTarget::new(plain_port)).await.is_err());
    server.kill();
    assert_eq!(check(login("any")).await.unwrap_err().kind(), ErrorKind::Transient);
}

#[tokio::test]
async fn an_account_that_may_not_write_is_told_so() {
    let site = Site::new();
    site.ldapadd(&person("reader", "@").replace("sn:", "userPassword: word\nsn:"));
    let target = LdapTarget::new(site.server.url()).bind(format!("uid=reader,{}", site.dn), "word");
    assert_says(site.reading(&people(100, "@")).to(target).run().await, &["insufficient access", "`bind_dn`"]);
    assert_eq!(site.people(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_server_is_given_up_and_reached_again() {
    let site = Site::new();
    let proxy = Proxy::to(site.server.port());
    let target =
        LdapTarget::new(format!("ldap://127.0.0.1:{}", proxy.port())).bind(Ldap::ADMIN, site.server.password());
    let rows: Vec<_> = (0..100).map(|index| format!("cn=u{index},@|u{index}|u|-")).collect();
    let script = Script(rows.iter().zip(1..).map(|(row, offset)| site.rows(offset, &[(Op::Insert, &[row])])).collect());
    let run = site.pipeline(script).to(target.timeout(Duration::from_secs(1))).spawn();
    eventually("the first entry", || site.people() > 0);
    proxy.silence();
    run.wait().await.unwrap();
    assert_eq!(site.people(), 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_the_server_hangs_up_on_is_named_as_the_likely_cause() {
    let server = Ldap::builder().setting("sockbuf_max_incoming_auth 500000").start();
    let (site, large) = (Site::on(&server), format!("description: {}\nsn:", "x".repeat(1 << 20)));
    let run = site.loading(&person("a", "@").replace("sn:", &large)).spawn();
    eventually("the hint", || run.status().last_error.is_some_and(|error| error.contains("a request of 1 MiB")));
    _ = run.stop().await;
}
