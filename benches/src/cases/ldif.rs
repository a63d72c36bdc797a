//! `ldif`: users from an LDIF file into OpenLDAP, against `ldapadd` of the same file. Each run has a new server.
//!
//! Under `durable` slapd syncs each write to the disk, as it does by default, and so the disk limits any client.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use mightyetl_test_servers::{Ldap, unique};

use crate::contenders::Contender::{Ldapadd, Ours};
use crate::contenders::ours;
use crate::process::{Process, cpu_seconds};
use crate::report::Sample;
use crate::workload::Workload;
use crate::{Bench, Case};

pub const WORKLOADS: &[Workload] =
    &[Workload::backlog("no-sync", &[], 100_000), Workload::backlog("durable", &[], 10_000)];

pub fn run(bench: &Bench) {
    for workload in bench.workloads(Case::Ldif).map(|workload| bench.sized(workload)) {
        eprintln!("LDIF {}, in entries a second", workload.name);
        let folder = tempfile::tempdir().expect("a temporary folder");
        let file = folder.path().join("users.ldif");
        write_users(&file, workload.rows).expect("cannot write the LDIF file");

        let samples = bench.interleave([Some(Ours), Some(Ldapadd)], &[], |contender| {
            let server = if workload.name == "durable" { Ldap::builder().durable() } else { Ldap::builder() }.start();
            let mut command = if contender == Ours {
                let descriptor = folder.path().join(format!("{}.yaml", unique("run")));
                let (url, admin, password) = (server.url(), Ldap::ADMIN, server.password());
                let target =
                    format!("{{type: ldap, config: {{url: '{url}', bind_dn: '{admin}', password: {password}}}}}");
                let text = format!("extract: [{{type: file, config: {{path: users.ldif}}}}]\nconsume: [{target}]\n");
                fs::write(&descriptor, text).expect("cannot write the descriptor");
                ours::command(&descriptor)
            } else {
                let mut ldapadd = server.client("ldapadd");
                ldapadd.arg("-f").arg(&file);
                ldapadd
            };
            let before = cpu_seconds(server.pid());
            let usage = Process::spawn(&mut command).wait();
            let target_cpu_s = cpu_seconds(server.pid()) - before;

            assert_eq!(server.count(Ldap::BASE, "(mail=*)") as u64, workload.rows, "the directory is incomplete");
            let (result, cpu_s) = (workload.rows as f64 / usage.seconds, usage.cpu_seconds);
            Sample { result, cpu_s, rss_mib: usage.rss_mib, postgres_cpu_s: 0.0, target_cpu_s }
        });
        bench.report.add("ldif", workload.name, Some(Ldapadd), samples);
    }
}

/// About 300 bytes a user. Every tenth has a name in base64.
fn write_users(path: &Path, users: u64) -> std::io::Result<()> {
    let (mut out, base) = (BufWriter::new(File::create(path)?), Ldap::BASE);
    writeln!(out, "dn: ou=people,{base}\nobjectClass: organizationalUnit\nou: people\n")?;
    for id in 1..=users {
        writeln!(out, "dn: uid=user{id},ou=people,{base}")?;
        for class in ["top", "person", "organizationalPerson", "inetOrgPerson"] {
            writeln!(out, "objectClass: {class}")?;
        }
        let given_name = if id % 10 == 0 { ": Wm/Dqw==" } else { " Ann" };
        writeln!(out, "uid: user{id}\ncn: User {id}\nsn: Family{}\ngivenName:{given_name}", id * 7919 % 10_000)?;
        writeln!(out, "mail: user{id}@example.org\ntelephoneNumber: +1 555 {id:07}\nemployeeNumber: {id}\n")?;
    }
    out.into_inner()?.sync_all()
}
