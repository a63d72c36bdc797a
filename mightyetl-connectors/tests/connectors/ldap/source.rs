use std::collections::BTreeSet;

use mightyetl_connectors::ldap::{LdapSource, Scope, escape_filter_value};
use mightyetl_core::testkit::{Recorder, check_source};
use mightyetl_core::{Error, Output, Transform};

use super::*;

impl Site<'_> {
    fn source(&self) -> LdapSource {
        LdapSource::new(self.server.url(), &self.dn).bind(Ldap::ADMIN, self.server.password())
    }
}

async fn names(source: LdapSource) -> Result<Vec<String>> {
    let recorder = Recorder::default();
    Pipeline::new("test", source).to(recorder.clone()).run().await?;
    let rows = recorder.changes().into_iter().filter(|change| change.op == Op::Read);
    Ok(rows.map(|row| row.after[0].clone().unwrap()).collect())
}

#[tokio::test]
async fn one_directory_is_copied_to_another_page_by_page() {
    let (site, other) = (Site::new(), Ldap::builder().start());
    let odd =
        person("odd", "@").replace("sn: odd", "sn: a,b\nsn: {\"c\"}\njpegPhoto:: /9j/AAA=\ncn;lang-fr:: Wm/Dqw==");
    site.ldapadd(&(people(120, "@") + &odd));
    let target = LdapTarget::new(other.url()).bind(Ldap::ADMIN, other.password());
    site.pipeline(site.source().page_size(50)).to(target).run().await.unwrap();
    assert_eq!(other.entries(&site.dn), site.server.entries(&site.dn));
}

#[tokio::test]
async fn f10_filters_find_what_ldapsearch_finds_and_a_value_stays_a_value() {
    let (site, odd) = (Site::new(), r"*)(uid=\ é");
    site.ldapadd(
        &[unit("a", "@"), people(12, "ou=a,@"), person("odd", "@").replace("sn: odd", &format!("sn: {odd}"))].concat(),
    );
    let escaped = format!("(sn={})", escape_filter_value(odd));
    let filters = [
        (&*escaped, 1),
        ("uid=u1*", 3),
        ("(|(uid=*d*d)(&(sn=*1)(!(cn=u1))))", 2),
        ("(ou:dn:=a)", 13),
        ("(uid:caseExactMatch:=u2)", 1),
        ("(&(createTimestamp>=20000101000000Z)(uid=*))", 13),
        ("(createTimestamp<=20000101000000Z)", 0),
    ];
    for (filter, count) in filters {
        let found = site.server.search(&site.dn, filter, &["1.1"]);
        let found: BTreeSet<_> = found.lines().filter_map(|line| line.strip_prefix("dn: ")).map(String::from).collect();
        assert_eq!(found.len(), count, "{filter}");
        assert_eq!(BTreeSet::from_iter(names(site.source().filter(filter)).await.unwrap()), found, "{filter}");
    }
    for (scope, count) in [(Scope::Base, 1), (Scope::One, 2), (Scope::Sub, 15)] {
        assert_eq!(names(site.source().scope(scope)).await.unwrap().len(), count);
    }
    for filter in ["", "(a=b", "(a=b))", "(a=(b))", r"(a=\z)", "(a>=*)", "(=b)", "(:=b)", &"(!".repeat(100_000)] {
        assert_says(site.source().filter(filter).checked(), &["not an LDAP filter"]);
    }

    let (recorder, source) = (Recorder::default(), site.source().filter("uid=u2").attributes(["sn", "mail"]));
    Pipeline::new("test", source).to(recorder.clone()).run().await.unwrap();
    let row = recorder.changes().into_iter().find(|change| change.op == Op::Read).unwrap();
    assert_eq!((row.columns.join(" "), &row.after[1..]), ("dn sn mail".into(), &[Some("u2".into()), None][..]));
}

#[tokio::test]
async fn a_limit_a_referral_or_a_missing_base_is_not_the_end() {
    let server = Ldap::builder().setting("sizelimit 10").start();
    let site = Site::on(&server);
    site.ldapadd(&people(20, "@"));
    assert_says(names(LdapSource::new(server.url(), &site.dn).page_size(4)).await, &["size limit", "raise"]);
    assert_says(names(LdapSource::new(server.url(), format!("ou=none,{}", site.dn))).await, &["no entry", "`base`"]);
    let far =
        format!("dn: ou=far,@\nobjectClass: referral\nobjectClass: extensibleObject\nref: {}/ou=far\n", server.url());
    site.ldapadd(&far);
    assert_says(names(site.source()).await, &["another server", "skip_referrals"]);
    assert_eq!(names(site.source().skip_referrals(true)).await.unwrap().len(), 21);
}

#[tokio::test]
async fn it_resumes_from_any_checkpoint() {
    let site = Site::new();
    site.ldapadd(&people(6, "@"));
    let changes = check_source(async |_| || site.source().page_size(3).table("people")).await;
    assert_eq!(changes.iter().filter(|change| change.op == Op::Read).count(), 7);
}

#[tokio::test]
async fn it_does_not_resume_past_an_entry_that_has_taken_the_place_of_a_deleted_one() {
    let site = Site::new();
    site.ldapadd(&people(6, "@"));
    let recorder = Recorder::default();
    let pipeline = || site.pipeline(site.source().page_size(2)).to(recorder.clone());
    assert_says(pipeline().transform(StopsAt(4)).run().await, &["stopped"]);
    site.ldapadd(&delete("uid=u1,@"));
    assert_says(pipeline().run().await, &["come or gone", "--again"]);
}

struct StopsAt(u64);

#[async_trait]
impl Transform for StopsAt {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        input.iter().try_for_each(|change| match change.log_position() > self.0 {
            true => Err(Error::fatal("stopped")),
            false => out.keep(change),
        })
    }
}
