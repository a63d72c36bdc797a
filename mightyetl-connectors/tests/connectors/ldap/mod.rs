//! The LDAP source and target, against OpenLDAP. `ldapadd` and `ldapsearch` are the reference.

mod connections;
mod order;
mod replay;
mod source;
mod target;

use std::collections::BTreeMap;
use std::sync::Arc;

use mightyetl_connectors::file::FileSource;
use mightyetl_connectors::ldap::LdapTarget;
use mightyetl_core::{
    Batch, Cell, Column, DeadLetters, Feed, Op, Pipeline, Result, Resume, Source, Table, TableName, Type, async_trait,
};
use mightyetl_test_servers::Ldap;
use tempfile::TempDir;

/// A unit of a directory, and a folder for one pipeline's input and state. `@` in LDIF stands for the unit's DN.
struct Site<'a> {
    server: &'a Ldap,
    dn: String,
    folder: TempDir,
}

impl<'a> Site<'a> {
    fn new() -> Self {
        Self::on(Ldap::shared())
    }

    fn on(server: &'a Ldap) -> Self {
        Self { server, dn: server.unit(), folder: tempfile::tempdir().unwrap() }
    }

    fn ldapadd(&self, ldif: &str) {
        self.server.add(&ldif.replace('@', &self.dn));
    }

    fn target(&self) -> LdapTarget {
        LdapTarget::new(self.server.url()).bind(Ldap::ADMIN, self.server.password())
    }

    fn pipeline(&self, source: impl Source) -> Pipeline {
        Pipeline::new("test", source).state(self.folder.path())
    }

    fn reading(&self, ldif: &str) -> Pipeline {
        let path = self.folder.path().join("input.ldif");
        std::fs::write(&path, ldif.replace('@', &self.dn)).unwrap();
        self.pipeline(FileSource::new(path))
    }

    fn loading(&self, ldif: &str) -> Pipeline {
        self.reading(ldif).to(self.target())
    }

    /// The entries below the unit.
    fn entries(&self) -> BTreeMap<String, Vec<String>> {
        let short = |text: &String| text.replace(&self.dn, "@");
        let entries = self.server.entries(&self.dn).into_iter().filter(|(dn, _)| *dn != self.dn);
        entries.map(|(dn, lines)| (short(&dn), lines.iter().map(short).collect())).collect()
    }

    fn names(&self) -> Vec<String> {
        self.entries().into_keys().collect()
    }

    fn people(&self) -> usize {
        self.server.count(&self.dn, "(objectClass=inetOrgPerson)")
    }

    /// Changes of a table of people. A row is `dn|cn|sn|mail`, with `-` for NULL and `?` for unchanged.
    fn rows(&self, first_offset: u64, changes: &[(Op, &[&str])]) -> Batch {
        let columns = ["dn", "cn", "sn", "mail", "objectClass"].map(|name| Column::new(name, Type::Text));
        let (table, mut batch) =
            (Arc::new(Table::new(TableName::new("", "people"), columns).with_key([0])), Batch::new("log"));
        for ((op, rows), offset) in changes.iter().zip(first_offset..) {
            let rows: Vec<_> = rows.iter().map(|row| row.replace('@', &self.dn) + "|inetOrgPerson").collect();
            let cells = rows.iter().flat_map(|row| row.split('|')).map(|text| match text {
                "-" => Cell::Null,
                "?" => Cell::Unchanged,
                text => Cell::Value(text),
            });
            batch.push(*op, &table, offset, cells).unwrap();
        }
        batch
    }
}

/// The entries that `ldapadd` makes of some LDIF.
fn expected(ldif: &str) -> BTreeMap<String, Vec<String>> {
    let site = Site::new();
    site.ldapadd(ldif);
    site.entries()
}

fn person(uid: &str, parent: &str) -> String {
    format!("dn: uid={uid},{parent}\nobjectClass: inetOrgPerson\nuid: {uid}\ncn: {uid}\nsn: {uid}\n\n")
}

fn people(count: usize, parent: &str) -> String {
    (0..count).map(|index| person(&format!("u{index}"), parent)).collect()
}

fn unit(name: &str, parent: &str) -> String {
    format!("dn: ou={name},{parent}\nobjectClass: organizationalUnit\nou: {name}\n\n")
}

fn delete(dn: &str) -> String {
    format!("dn: {dn}\nchangetype: delete\n\n")
}

fn modify(dn: &str, edits: &str) -> String {
    format!("dn: {dn}\nchangetype: modify\n{}\n\n", edits.replace('|', "\n"))
}

fn rename(dn: &str, rdn: &str, parent: &str) -> String {
    format!("dn: {dn}\nchangetype: modrdn\nnewrdn: {rdn}\ndeleteoldrdn: 1\nnewsuperior: {parent}\n\n")
}

/// An LDIF entry as a change record.
fn added(entry: String) -> String {
    entry.replacen('\n', "\nchangetype: add\n", 1)
}

fn letters() -> DeadLetters {
    DeadLetters::default().max_share(1.0)
}

/// A source that never ends, and has caught up after its batches.
struct Stream(Vec<Batch>);

#[async_trait]
impl Source for Stream {
    async fn run(&mut self, _: Resume, out: &Feed) -> Result<()> {
        for batch in &self.0 {
            out.send(batch.clone()).await?;
        }
        out.caught_up();
        std::future::pending().await
    }
}

fn eventually(what: &str, condition: impl FnMut() -> bool) {
    tokio::task::block_in_place(|| mightyetl_test_servers::eventually(what, condition));
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) -> String {
    let message = outcome.expect_err(parts[0]).to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} is not in: {message}");
    message
}
