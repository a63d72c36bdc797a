//! `php_to_json` beside real PHP, and its dead letters.

use std::fs;
use std::process::Command;

use mightyetl_test_servers::{Postgres, php};

use crate::support::Job;

const VALUES: usize = 4000;

#[test]
fn generated_values_give_the_json_that_php_gives() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/php_values.php");
    let printed = Command::new(php()).arg(script).arg(VALUES.to_string()).output().unwrap();
    assert!(printed.status.success(), "{printed:?}");
    let printed = String::from_utf8(printed.stdout).unwrap();
    let values: Vec<Vec<_>> = printed.split_terminator('\n').map(|line| line.splitn(3, ' ').collect()).collect();
    assert_eq!(values.len(), VALUES);

    // Text cannot hold the NULs of private properties, so only some values are also read as converted text.
    let db = Postgres::shared().database();
    let rows: Vec<_> =
        values.iter().zip(0..).map(|(it, id)| format!("({id}, '\\x{}', '\\x{}')", it[0], it[1])).collect();
    db.execute(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, utf8 bytea, latin1 bytea, converted text);
        INSERT INTO t VALUES {};
        UPDATE t SET converted = convert_from(latin1, 'WIN1252') WHERE position('\\x00' IN latin1) = 0",
        rows.join(",")
    ));
    let job = Job::new(&format!(
        "extract:
  - {{ type: postgres, config: {{ url: \"{}\", mode: copy }} }}
  - {{ type: php_to_json, config: {{ columns: [utf8, converted] }} }}
  - {{ type: php_to_json, config: {{ columns: [latin1], encoding: windows-1252 }} }}
consume: [{{ type: stdout }}]",
        db.url()
    ));
    let written = job.run("run").expect_code(0).stdout;
    let mut seen = [0; 2];
    for row in written.split_terminator('\n') {
        let id: usize = row.split_once("\"id\":").unwrap().1.split_once(',').unwrap().0.parse().unwrap();
        let (latin1, json) = (values[id][1], values[id][2]);
        let is_converted = !latin1.is_empty() && !latin1.as_bytes().chunks(2).any(|pair| pair == b"00");
        let [latin1, converted] = [!latin1.is_empty(), is_converted].map(|is| if is { json } else { "null" });
        let expected = format!(r#"{{"id":{id},"utf8":{json},"latin1":{latin1},"converted":{converted}}}"#);
        assert!(row.contains(&expected), "{row}\n{expected}");
        seen[usize::from(is_converted)] += 1;
    }
    assert!(seen[0] + seen[1] == VALUES && seen[1] > VALUES / 10, "{seen:?}");
}

#[test]
fn a_damaged_value_becomes_a_dead_letter_that_keeps_it() {
    let job = Job::new(
        "extract:
  - { type: file, config: { path: in.csv } }
  - { type: php_to_json, config: { columns: [attrs] } }
consume: [{ type: stdout }]
on_error: dead_letter",
    );
    fs::write(job.folder().join("in.csv"), "id,attrs\n1,a:1:{i:0;b:0;}\n2,a:2:{i:0;i:424242;\n").unwrap();
    let ended = job.run("run").expect_code(3);
    assert_eq!(ended.stdout, "{\"id\":\"1\",\"attrs\":[false]}\n");
    assert!(!ended.stderr.contains("424242"), "{}", ended.stderr);
    let letter = fs::read_to_string(job.folder().join(format!(".mightyetl/{}/dead-letters.jsonl", job.name))).unwrap();
    assert!(letter.contains("a:2:{i:0;i:424242;") && letter.contains("at byte 18: it ends too soon"), "{letter}");
}
