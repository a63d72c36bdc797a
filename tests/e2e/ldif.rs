//! LDIF and the steps for entries, from descriptors and with Postgres at either end.

use std::fs::{self, File};

use mightyetl_test_servers::Postgres;

use crate::support::Job;

const EXPORT: &str = "dn: dc=old\nobjectClass: domain\ndc: old\n\n\
    dn: cn=Ng\\, A,dc=old\nobjectClass: top\nobjectClass: person\nuid: a+1\ngivenName: Ann\ngivenName: Anna\nsn: Ng\n\
    manager: cn=boss,dc=old\n";

#[test]
fn entries_are_rebuilt_alike_from_a_file_and_from_standard_input() {
    for source in ["path: in.ldif", "path: '-', format: ldif, columns: [objectClass, dc, uid, givenName, sn, manager]"]
    {
        let job = Job::new(&format!(
            r#"extract:
  - {{ type: file, config: {{ {source} }} }}
  - type: dn
    config:
      template: "uid={{{{ uid }}}},dc=old"
      when: {{ objectClass: {{ equals: person }} }}
      move: {{ "dc=old": "dc=new,dc=org" }}
  - type: attributes
    config:
      when: {{ objectClass: {{ equals: person }} }}
      default: {{ gidNumber: 100, active: true }}
      set: {{ cn: "{{{{ givenName }}}} {{{{ sn }}}}" }}
      add: {{ objectClass: [Top, inetOrgPerson] }}
  - {{ type: select, config: {{ columns: [dn, objectclass, dc, cn, manager, gidNumber, active] }} }}
consume: [{{ type: file, config: {{ path: out.ldif }} }}]"#
        ));
        let input = job.folder().join("in.ldif");
        fs::write(&input, EXPORT).unwrap();
        job.start_with("run", |command| _ = command.stdin(File::open(&input).unwrap())).wait().expect_code(0);
        let expected = "version: 1\n\ndn: dc=new,dc=org\nobjectClass: domain\ndc: new\n\n\
            dn: uid=a\\+1,dc=new,dc=org\nobjectClass: top\nobjectClass: person\nobjectClass: inetOrgPerson\n\
            cn: Ann Ng\nmanager: cn=boss,dc=new,dc=org\ngidNumber: 100\nactive: TRUE\n\n";
        assert_eq!(fs::read_to_string(job.folder().join("out.ldif")).unwrap(), expected);
    }
}

#[test]
fn a_table_follows_change_records_but_not_those_of_single_values() {
    let db = Postgres::shared().database();
    let job = Job::new(&format!(
        "extract: [{{ type: file, config: {{ path: people.ldif }} }}]
consume: [{{ type: postgres, config: {{ url: \"{}\" }} }}, {{ type: sqlite, config: {{ path: out.db }} }}]
on_error: dead_letter",
        db.url()
    ));
    let ldif = "dn: cn=a\nmail: x\nmail: y z\nphoto:: /w==\n\ndn: cn=b\nmail: x\n\ndn: cn=c\no: 1\n\n\
        dn: cn=b\nchangetype: delete\n\ndn: cn=c\nchangetype: modify\nreplace: o\no: 2\n\n\
        dn: cn=c\nchangetype: modrdn\nnewrdn: cn=d\ndeleteoldrdn: 1\n\n\
        dn: cn=a\nchangetype: modify\nadd: mail\nmail: w\n-\nreplace: o\no: 3\n";
    fs::write(job.folder().join("people.ldif"), ldif).unwrap();
    job.run("run").expect_code(3);
    let rows = "SELECT string_agg(concat_ws('|', dn, mail, photo, o), ' ' ORDER BY dn) FROM people";
    assert_eq!(db.value(rows), r#"cn=a|{x,"y z"}|\xff cn=d|2"#);
    let letters = fs::read_to_string(job.folder().join(format!(".mightyetl/{}/dead-letters.jsonl", job.name))).unwrap();
    assert!(letters.matches("change to single values").count() >= 2, "{letters}");
}

#[test]
fn a_stream_of_rows_becomes_change_records() {
    let db = Postgres::shared().database();
    db.execute("CREATE TABLE users (uid text PRIMARY KEY, mail text[]); INSERT INTO users VALUES ('a,1', '{x,y}')");
    let job = Job::new(&format!(
        "extract:
  - {{ type: postgres, config: {{ url: \"{}\" }} }}
  - {{ type: dn, config: {{ template: 'uid={{{{ uid }}}},dc=x' }} }}
consume: [{{ type: file, config: {{ path: out.ldif }} }}]",
        db.url()
    ));
    job.run("run --until-caught-up").expect_code(0);
    db.execute("UPDATE users SET mail = NULL; UPDATE users SET uid = 'b'; DELETE FROM users");
    job.run("run --until-caught-up").expect_code(0);
    let expected = "version: 1\n\ndn: uid=a\\,1,dc=x\nchangetype: add\nuid: a,1\nmail: x\nmail: y\n\n\
        dn: uid=a\\,1,dc=x\nchangetype: modify\nreplace: uid\nuid: a,1\n-\nreplace: mail\n-\n\n\
        dn: uid=a\\,1,dc=x\nchangetype: modrdn\nnewrdn: uid=b\ndeleteoldrdn: 1\n\n\
        dn: uid=b,dc=x\nchangetype: modify\nreplace: uid\nuid: b\n-\nreplace: mail\n-\n\n\
        dn: uid=b,dc=x\nchangetype: delete\n\n";
    assert_eq!(fs::read_to_string(job.folder().join("out.ldif")).unwrap(), expected);
    job.run("drop").expect_code(0);
}
