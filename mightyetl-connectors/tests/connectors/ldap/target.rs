use mightyetl_core::testkit::Script;
use mightyetl_core::{ExistingRows, Transaction};

use super::*;

#[tokio::test]
async fn f10_entries_and_change_records_end_as_ldapadd_leaves_them() {
    let photo = "/9j/4AAQ".repeat(30_000);
    let ldif = [
        added(unit("a", "@")),
        added(unit("b", "@")),
        people(300, "ou=a,@").split_inclusive("\n\n").map(|entry| added(entry.into())).collect(),
        added(format!(
            "dn: cn=\\#Ng\\, A\\+\\\"\\\\\\<\\>\\;\\ ,@\nobjectClass: inetOrgPerson\nsn:: Wm/Dqw==\nsn;lang-fr: N\n\
             mail: z\nmail: a\nmail: m\njpegPhoto:: {photo}\n\n"
        )),
        modify("uid=u1,ou=a,@", "add: mail|mail: one|mail: two|-|replace: sn|sn: New|-"),
        modify("uid=u1,ou=a,@", "delete: mail|mail: one|-|add: title|title: Dr|-"),
        modify("uid=u1,ou=a,@", "replace: title|-"),
        modify("uid=u1,ou=a,@", "delete: mail|mail: two|-|add: mail|mail: TWO|-"),
        rename("uid=u2,ou=a,@", "uid=moved", "ou=b,@"),
        "dn: uid=u3,ou=a,@\nchangetype: modrdn\nnewrdn: uid=both\ndeleteoldrdn: 0\n\n".into(),
        delete("UID=U4, ou=A,@"),
        rename("ou=a,@", "ou=c", "ou=b,@"),
        modify("uid=u5,ou=c,ou=b,@", "add: mail|mail: five|-"),
    ]
    .concat();
    let site = Site::new();
    site.loading(&ldif).run().await.unwrap();
    assert_eq!(site.entries(), expected(&ldif));
    assert!(site.server.search(&site.dn, "(mail=z)", &["mail"]).contains("mail: z\nmail: a\nmail: m\n"));
}

#[tokio::test]
async fn f10_rows_omit_what_is_null_or_empty_and_a_new_name_is_a_rename() {
    let site = Site::new();
    let changes: &[(Op, &[&str])] = &[
        (Op::Insert, &["cn=A,@|A|a|"]),
        (Op::Insert, &["cn=B,@|-|b|b.example"]),
        (Op::Insert, &["cn=C,@|C|c|c.example"]),
        (Op::Update, &["cn=B,@|-|b|-"]),
        (Op::Update, &["cn=C,@|?|?|?", "cn=D,@|D|d|?"]),
        (Op::Update, &["cn=A,@|?|?|?", "sn=a,@|A2|a|-"]),
        (Op::Update, &["cn=New,@|New|n|-"]),
        (Op::Delete, &["cn=Never,@|?|?|?"]),
    ];
    site.pipeline(Script(vec![site.rows(1, changes)])).to(site.target()).run().await.unwrap();
    let entry =
        |dn: &str, rest: &str| format!("dn: {dn},@\nobjectClass: inetOrgPerson\n{}\n\n", rest.replace('|', "\n"));
    let entries = [("sn=a", "cn: A2"), ("cn=B", "sn: b"), ("cn=D", "sn: d|mail: c.example"), ("cn=New", "sn: n")];
    assert_eq!(site.entries(), expected(&entries.map(|(dn, rest)| entry(dn, rest)).concat()));

    let same_name = Script(vec![site.rows(20, &[(Op::Update, &["cn=D,@|E|d|-"])])]);
    let outcome = site.pipeline(same_name).to(site.target()).again().run().await;
    assert_says(outcome, &["naming violation", "together with `dn`"]);
}

#[tokio::test]
async fn bad_entries_become_letters_and_their_neighbours_are_added() {
    let (site, mut ldif) = (Site::new(), String::new());
    for index in 0..1200 {
        let entry = person(&format!("u{index}"), if index % 400 == 3 { "ou=later,@" } else { "@" });
        ldif += &match index % 100 {
            1 => entry.replace("sn:", "title:"),
            2 => entry.replace("sn:", "shoeSize: 9\nsn:"),
            _ => entry,
        };
    }
    assert_says(site.loading(&ldif).run().await, &["the server answered", "input.ldif line"]);
    let run = site.loading(&ldif).dead_letters(letters()).spawn();
    run.wait().await.unwrap();
    assert_eq!((site.people(), run.status().dead_letters), (1200 - 27, 27));

    site.ldapadd(&unit("later", "@"));
    let retried = site.loading(&ldif).dead_letters(letters()).retry().await.unwrap();
    assert_eq!((retried.delivered, retried.left.len(), site.people()), (3, 24, 1200 - 24));
    assert!(retried.left[0].cause().contains("requires attribute 'sn'"), "{}", retried.left[0]);
}

#[tokio::test]
async fn a_change_does_not_overtake_a_rejected_one_of_its_entry() {
    let site = Site::new();
    site.ldapadd(&person("a", "@"));
    let ldif = modify("uid=a,@", "add: uidNumber|uidNumber: 7|-") + &modify("uid=a,@", "add: mail|mail: a|-");
    let run = site.loading(&ldif).dead_letters(letters()).spawn();
    run.wait().await.unwrap();
    assert_eq!((site.entries(), run.status().dead_letters), (expected(&person("a", "@")), 2));
}

#[tokio::test]
async fn an_entry_that_was_there_is_overwritten_only_if_asked() {
    let theirs = person("a", "@").replace("sn: a", "sn: Theirs\nmail: theirs");
    let load = async |ldif: &str, existing_rows| {
        let site = Site::new();
        site.ldapadd(&theirs);
        (site.reading(ldif).to(site.target().existing_rows(existing_rows)).run().await, site.entries())
    };
    let (ours, alike) = (person("a", "@"), person("a", "@").replace("sn: a", "surname: THEIRS"));
    let (refused, kept, upserted, replaced) = tokio::join!(
        load(&ours, ExistingRows::Refuse),
        load(&alike, ExistingRows::Refuse),
        load(&ours, ExistingRows::Upsert),
        load(&ours, ExistingRows::Replace)
    );
    assert!(!assert_says(refused.0, &["already in the directory", "column sn", "existing_rows"]).contains("Theirs"));
    assert_eq!([refused.1, kept.0.map(|_| kept.1).unwrap()], [expected(&theirs), expected(&theirs)]);
    assert_eq!(upserted.1, expected(&theirs.replace("Theirs", "a")));
    assert_eq!(replaced.1, expected(&ours));
}

#[tokio::test]
async fn running_again_updates_its_own_entries_but_one_name_never_takes_two_rows() {
    let (first, second) = (person("a", "@"), person("a", "@").replace("sn: a", "sn: Other"));
    let again = async {
        let site = Site::new();
        site.loading(&first).run().await.unwrap();
        site.loading(&second).again().run().await.unwrap();
        assert_eq!(site.entries(), expected(&second));
    };
    let twice = async {
        let site = Site::new();
        for _ in 0..2 {
            assert_says(site.loading(&format!("{first}{second}")).run().await, &["already in the directory", "line 7"]);
        }
        assert_eq!(site.entries(), expected(&first));
        let removed = site.loading("").remove().await.unwrap();
        assert!(removed.iter().any(|line| line.contains("journal")), "{removed:?}");
    };
    tokio::join!(again, twice);
}

#[tokio::test]
async fn an_export_with_operational_attributes_loads() {
    let (from, to) = (Site::new(), Site::new());
    from.ldapadd(&people(10, "@"));
    let export = from.server.search(&from.dn, "(uid=*)", &["*", "+"]).replace(&from.dn, "@");
    assert!(export.contains("entryUUID"));
    to.loading(&export).run().await.unwrap();
    assert_eq!(to.entries(), from.entries());
}

#[tokio::test]
async fn a_truncate_deletes_nothing() {
    let site = Site::new();
    site.ldapadd(&person("a", "@"));
    let (mut batch, mut transaction) = (site.rows(1, &[(Op::Insert, &["cn=A,@|A|a|-"])]), Transaction::default());
    let table = batch.iter().next().unwrap().table().clone();
    transaction.id = Some(1);
    batch.begin(transaction);
    batch.start(Op::Truncate, &table, 2.into()).finish().unwrap();
    let run = |target| site.pipeline(Script(vec![batch.clone()])).to(target).run();
    assert_says(run(site.target()).await, &["emptied a table", "skip_truncates"]);
    run(site.target().skip_truncates(true)).await.unwrap();
    assert_eq!(site.people(), 2);
}
