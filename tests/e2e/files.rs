//! Files into Postgres and into other files.

use std::fs::{self, File};

use mightyetl_test_servers::{Database, Postgres, eventually};

use crate::support::Job;

fn job(source: &str, target: &str) -> Job {
    Job::new(&format!("extract: [{{type: file, config: {{{source}}}}}]\nconsume: [{target}]\n"))
}

fn into(db: &Database, options: &str) -> String {
    format!("{{type: postgres, config: {{url: '{}', {options}}}}}", db.url())
}

fn rows(db: &Database) -> String {
    db.value("SELECT string_agg(t::text, ' ' ORDER BY id) FROM t")
}

#[test]
fn text_loads_into_typed_columns_whose_names_differ_in_case() {
    let db = Postgres::shared().database();
    db.execute(r#"CREATE TABLE t (id int PRIMARY KEY, "Day" date, ok bool); INSERT INTO t VALUES (1), (9)"#);
    let job = job("path: t.csv", &into(&db, "existing_rows: upsert"));
    fs::write(job.folder().join("t.csv"), "Export\r\n\r\n ID ;day;OK\r\n1;2024-05-01;yes\r\n;;\r\n2;;no\r\n").unwrap();
    job.run("run").expect_code(0);
    assert_eq!(rows(&db), "(1,2024-05-01,t) (2,,f) (9,,)");

    fs::write(job.folder().join("t.csv"), "id,ok\n2,yes\n").unwrap();
    job.run("run --again").expect_code(0);
    assert_eq!(rows(&db), "(1,2024-05-01,t) (2,,t) (9,,)");
}

#[test]
fn a_run_again_replaces_the_rows_of_the_first() {
    let db = Postgres::shared().database();
    let job = job("path: t.csv", &into(&db, ""));
    for (contents, expected) in [("id,v\n1,a\n2,b\n", "(1,a) (2,b)"), ("ID,V\n3,c\n", "(3,c)")] {
        fs::write(job.folder().join("t.csv"), contents).unwrap();
        job.run("run --again").expect_code(0);
        assert_eq!(rows(&db), expected);
    }
}

#[test]
fn a_run_again_that_adds_keeps_the_rows_of_the_first() {
    for (existing_rows, code, expected) in [("upsert", 0, "(1) (2)"), ("append", 1, "(1)")] {
        let db = Postgres::shared().database();
        db.execute("CREATE TABLE t (id int PRIMARY KEY)");
        let job = job("path: t.csv", &into(&db, &format!("existing_rows: {existing_rows}")));
        for (contents, code) in [("id\n1\n", 0), ("id\n2\n", code)] {
            fs::write(job.folder().join("t.csv"), contents).unwrap();
            job.run("run --again").expect_code(code);
        }
        assert_eq!(rows(&db), expected);
    }
}

#[test]
fn a_missing_key_gets_the_default_and_null_does_not() {
    let db = Postgres::shared().database();
    db.execute("CREATE TABLE t (id int, n int DEFAULT 7, zip text)");
    let job = job("path: t.jsonl", &into(&db, ""));
    let lines = (0..40).map(|id| match id {
        0..20 => format!("{{\"id\":{id},\"zip\":\"01\"}}\n"),
        39 => format!("{{\"id\":{id},\"n\":null}}\n"),
        _ => format!("{{\"id\":{id},\"n\":1,\"zip\":2}}\n"),
    });
    fs::write(job.folder().join("t.jsonl"), lines.collect::<String>()).unwrap();
    job.run("run").expect_code(0);
    let groups = "SELECT string_agg(g::text, ' ' ORDER BY n) FROM (SELECT n, zip, count(*) FROM t GROUP BY 1, 2) g";
    assert_eq!(db.value(groups), "(1,2,19) (7,01,20) (,,1)");
}

#[test]
fn a_table_grows_with_the_json_on_standard_input() {
    let db = Postgres::shared().database();
    let job = job("path: '-', format: jsonl, table: t", &into(&db, ""));
    let lines = "{\"id\":1,\"a\":null}\n{\"id\":2.5,\"a\":1,\"b\":true}\n{\"id\":3,\"a\":\"x\"}\n";
    let input = job.folder().join("input");
    fs::write(&input, lines).unwrap();
    job.start_with("run", |command| _ = command.stdin(File::open(&input).unwrap())).wait().expect_code(0);
    assert_eq!(rows(&db), r#"(1,,) (2.5,1,t) (3,"""x""",)"#);
}

#[test]
fn a_killed_conversion_resumes_with_each_row_once() {
    let job = job("path: in.csv", "{type: file, config: {path: out.csv}}")
        .with("limits: {batch_rows: 10, commit_interval: 0s}");
    let contents = (0..3000).fold("id,v\n".to_owned(), |text, id| text + format!("{id},\"a\nb\"\n").as_str());
    fs::write(job.folder().join("in.csv"), &contents).unwrap();
    let (partial, out) = (job.folder().join(".out.csv.mightyetl/1.partial"), job.folder().join("out.csv"));
    let running = job.start("run");
    eventually("some rows", || out.exists() || partial.metadata().is_ok_and(|partial| partial.len() > 500));
    running.kill();
    job.run("run").expect_code(0);
    assert_eq!(fs::read_to_string(out).unwrap(), contents);
}

#[test]
fn a_rejected_row_is_kept_once_and_a_retry_writes_it_beside_the_file() {
    let descriptor = |steps: &str| {
        let extract = format!("extract: [{{type: file, config: {{path: in.csv}}}}{steps}]");
        format!(
            "{extract}\nconsume: [{{type: file, config: {{path: out.csv}}}}]\non_error: dead_letter\nlimits: {{batch_rows: 1}}"
        )
    };
    let job = Job::new(&descriptor(", {type: cast, config: {columns: {id: bigint}}}"));
    let read = |name: &str| fs::read_to_string(job.folder().join(name)).unwrap();
    let good: String = (2..200).map(|id| format!("{id},b\n")).collect();
    let write = |last: &str| fs::write(job.folder().join("in.csv"), format!("id,v\n{good}1,a,surplus\nx,c\n{last}\n"));
    write("9,\"open").unwrap();
    assert!(job.run("run").expect_code(1).stderr.contains("not closed"));
    write("9,shut").unwrap();
    job.run("run").expect_code(3);
    let letters = read(&format!(".mightyetl/{}/dead-letters.jsonl", job.name));
    assert_eq!(["in.csv line 200", "in.csv line 201"].map(|place| letters.matches(place).count()), [1, 1]);

    job.rewrite(&descriptor(""));
    job.run("retry").expect_code(3);
    assert_eq!([read("out.csv"), read("out.retry-1.csv")], [format!("id,v\n{good}9,shut\n"), "id,v\nx,c\n".into()]);
}
