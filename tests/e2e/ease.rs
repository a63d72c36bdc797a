//! What a newcomer meets first: `init`, `--preview`, `schema`, messages about a descriptor, and the examples.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use mightyetl::registry;
use mightyetl_test_servers::Postgres;
use serde_json::{Value, json};

use crate::support::{Ended, Job, Running};

fn mightyetl(folder: &Path, words: &str, variables: &[(&str, &str)]) -> Ended {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mightyetl"));
    Running::start(command.current_dir(folder).args(words.split(' ')).envs(variables.iter().copied())).wait()
}

/// Checks descriptors against what `mightyetl schema` prints.
fn validator() -> impl Fn(&str) -> Result<(), String> {
    let schema = serde_json::from_str(&mightyetl(Path::new("."), "schema", &[]).expect_code(0).stdout).unwrap();
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:descriptor", schema).unwrap();
    let index = compiler.compile("urn:descriptor", &mut schemas).unwrap_or_else(|error| panic!("{error:#}"));
    move |yaml| {
        let descriptor: Value = serde_saphyr::from_str(yaml).unwrap();
        schemas.validate(&descriptor, index).map_err(|error| format!("{error:#}\n{yaml}"))
    }
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn init_writes_a_descriptor_that_runs_and_never_overwrites() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, file) = (folder.path(), folder.path().join("pipeline.yaml"));
    assert!(mightyetl(folder, "init", &[]).expect_code(0).stdout.contains("`mightyetl run pipeline.yaml`"));
    validator()(&fs::read_to_string(&file).unwrap()).unwrap();
    let rows = mightyetl(folder, "run pipeline.yaml", &[]).expect_code(0).lines();
    assert_eq!(rows, [json!({"id": 1, "name": "TEA", "price": 4.5}), json!({"id": 2, "name": "POT", "price": 24.9})]);

    fs::write(&file, "mine").unwrap();
    assert!(mightyetl(folder, "init", &[]).expect_code(2).stderr.contains("exists"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "mine");
}

#[test]
fn the_schema_agrees_with_the_loader() {
    let validate = validator();
    let descriptor = |source: &str, rest: &str| {
        format!(
            "extract: [{{ type: postgres, config: {{ url: a, {source} }} }}]\nconsume: [{{ type: stdout }}]\n{rest}"
        )
    };
    for (source, rest, is_right) in [
        ("mode: copy, copy_jobs: 2, slot: 7", "limits: { stop_timeout: 5s }", true),
        ("tables: [a, { name: b, columns: [c] }]", "$schema: a.json", true),
        ("mode: '${EASE_UNSET:-copy}', take_over_slot: '${EASE_UNSET:-true}'", "", true),
        ("on_drift: '${EASE_UNSET:-stop}'", "limits: { batch_rows: '${EASE_UNSET:-9}' }", true),
        ("mode: cpoy", "", false),
        ("copy_jobs: many", "", false),
        ("tabels: []", "", false),
        ("tables: [{ name: b, colums: [c] }]", "", false),
        ("", "limits: { batch_row: 1 }", false),
        ("", "nmae: a", false),
    ] {
        let text = descriptor(source, rest);
        assert_eq!(validate(&text).is_ok(), is_right, "{text}");
        assert_eq!(registry().load(Job::new(&text).file()).is_ok(), is_right, "{text}");
    }
    for wrong in ["extract: [{ type: stdout }]\nconsume: []", "extract: [{ type: postgres }]\nconsume: []"] {
        assert!(validate(wrong).is_err(), "{wrong}");
    }
    assert!(registry().schema().to_string().contains("How many connections copy at once"));
}

const TYPO: &str = "zz";

/// A value for each key that a schema has at any depth, with that one key misspelt.
fn misspellings(schema: &Value) -> Vec<Value> {
    let mut found = Vec::new();
    for (key, inner) in schema["properties"].as_object().into_iter().flatten().filter(|(key, _)| *key != "$schema") {
        found.push(json!({ format!("{key}{TYPO}"): 1 }));
        found.extend(misspellings(inner).into_iter().map(|inner| json!({ key: inner })));
    }
    if schema["items"].is_object() {
        found.extend(misspellings(&schema["items"]).into_iter().map(|item| json!([item])));
    }
    if schema["additionalProperties"].is_object() {
        found.extend(misspellings(&schema["additionalProperties"]).into_iter().map(|value| json!({ "a": value })));
    }
    found.extend(["anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten().flat_map(misspellings));
    found
}

#[test]
fn every_misspelt_key_and_type_gets_its_line_and_a_suggestion() {
    let mut schema = registry().schema();
    let [extract, consume] = ["extract", "consume"].map(|key| schema["properties"][key].take());
    let (source, target) = (json!({"type": "postgres", "config": {"url": "a"}}), json!({"type": "stdout"}));
    let mut descriptors = misspellings(&schema);
    descriptors.iter_mut().for_each(|it| it["on_error"] = json!("dead_letter"));
    descriptors.iter_mut().for_each(|it| (it["extract"], it["consume"]) = (json!([source]), json!([target])));
    for (role, entry) in [&extract["items"][0], &extract["additionalItems"], &consume["items"]].into_iter().enumerate()
    {
        for rule in entry["allOf"].as_array().unwrap() {
            let Some(name) = rule["if"]["properties"]["type"]["const"].as_str() else { continue };
            let configs = misspellings(&rule["then"]["properties"]["config"]).into_iter();
            let entries = configs.map(|config| json!({"type": name, "config": config}));
            descriptors.extend(entries.chain([json!({"type": format!("{name}{TYPO}")})]).map(|entry| match role {
                0 => json!({"extract": [entry], "consume": [target]}),
                1 => json!({"extract": [source, entry], "consume": [target]}),
                _ => json!({"extract": [source], "consume": [entry]}),
            }));
        }
    }
    assert!(descriptors.len() > 200, "{}", descriptors.len());
    let (job, registry) = (Job::new(""), registry());
    let unhelpful = descriptors.iter().filter_map(|descriptor| {
        let text = format!("{descriptor:#}");
        job.rewrite(&text);
        let line = text.lines().position(|line| line.contains(TYPO)).unwrap() + 1;
        let message = registry.load(job.file()).err().map(|error| error.to_string()).unwrap_or_default();
        let helps = message.contains(&format!(".yaml:{line}:")) && message.contains("did you mean");
        (!helps).then(|| format!("{descriptor}\n{message}\n"))
    });
    let unhelpful: String = unhelpful.collect();
    assert!(unhelpful.is_empty(), "{unhelpful}");
}

/// Answers each GET with a file of `folder`, and returns its address.
fn serve(folder: &Path) -> String {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.to_owned());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            let body = fs::read_to_string(folder.join(&path[1..])).unwrap();
            _ = write!(client, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        }
    });
    address
}

#[test]
fn the_examples_fit_the_schema_load_and_run() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, examples) = (folder.path(), folder.path().join("examples"));
    let originals = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    fs::create_dir_all(examples.join("out")).unwrap();
    for name in names(&originals).iter().filter(|name| *name != "out" && !name.starts_with('.')) {
        assert!(Command::new("cp").arg("-R").arg(originals.join(name)).arg(&examples).status().unwrap().success());
    }
    let urls = "SOURCE_URL=postgres:///shop\nLEGACY_URL=mysql://app@localhost/shop\nTARGET_URL=postgres:///new";
    fs::write(examples.join(".env"), urls).unwrap();
    let validate = validator();
    for name in names(&examples).iter().filter(|name| name.ends_with(".yaml")) {
        validate(&fs::read_to_string(examples.join(name)).unwrap()).unwrap_or_else(|error| panic!("{error}"));
        _ = registry().load(examples.join(name)).unwrap();
    }

    let api = serve(&examples.join("data/api"));
    let run = |name| mightyetl(folder, &format!("run examples/{name}.yaml"), &[("COUNTRIES_URL", &api)]).expect_code(0);
    run("csv-to-sqlite");
    run("sql-to-files");
    let written = |name| fs::read_to_string(examples.join("out").join(name)).unwrap();
    assert!(written("countries.csv").lines().eq(["country,customers", "DE,2", "GB,1"]));
    assert_eq!(
        written("countries.jsonl"),
        "{\"country\":\"DE\",\"customers\":2}\n{\"country\":\"GB\",\"customers\":1}\n"
    );
    let countries: Vec<_> = run("rest-lookup").lines().iter().map(|row| row["country_name"].clone()).collect();
    assert_eq!(countries, ["Germany", "United Kingdom", "France", "Germany"]);
    let totals: Vec<_> = run("script").lines().iter().map(|row| row["total"].clone()).collect();
    assert_eq!(totals, [9.0, 24.9, 12.8]);
}

#[test]
fn a_preview_shows_rows_after_the_steps_and_leaves_no_file() {
    let job = Job::new(
        "extract:
  - { type: script, config: { code: 'for n in 1..1000000000 { emit(#{ n: n }) }' } }
  - { type: script, config: { code: 'if row.n == 9 { throw \"nine\" } if row.n % 2 == 1 { skip() } row.n *= 10' } }
consume: [{ type: sqlite, config: { path: a.db } }, { type: file, config: { path: a.csv } }]
on_error: dead_letter",
    );
    assert_eq!(job.run("run --preview 2").expect_code(0).stdout, "{\"n\":20}\n{\"n\":40}\n");
    let past_a_bad_record = job.run("run --preview 5").expect_code(0);
    assert!(past_a_bad_record.lines().len() == 5 && past_a_bad_record.stderr.contains("keep 1 of the records"));
    job.rewrite(&fs::read_to_string(job.file()).unwrap().replace("on_error: dead_letter", ""));
    assert!(job.run("run --preview 5").expect_code(1).stderr.contains("nine"));
    job.run("run --preview 2 --again").expect_code(2);
    assert_eq!(names(job.folder()), [format!("{}.yaml", job.name)]);
}

#[test]
fn a_preview_of_postgres_makes_nothing_in_any_mode_and_waits_for_no_run() {
    let (source, target) = (Postgres::shared().database(), Postgres::shared().database());
    source.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 50)");
    let replica = format!("{{ type: postgres, config: {{ url: \"{}\" }} }}", target.url());
    let made = "SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())
        + (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM pg_namespace WHERE nspname = 'mightyetl')";
    for mode in ["copy_and_follow", "copy", "follow"] {
        let job = Job::postgres(&source.url(), &format!("mode: {mode}"), &replica);
        assert_eq!(job.run("run --preview 2").expect_code(0).lines(), [json!({"id": 1}), json!({"id": 2})]);
        assert_eq!(job.run("run --preview 99").expect_code(0).lines().len(), 50);
        assert_eq!([source.value(made), target.value(made)], ["0", "0"]);
        assert_eq!(names(job.folder()).len(), 1);
    }
    let job = Job::postgres(&source.url(), "", &replica);
    let running = job.start_caught_up();
    assert_eq!(job.run("run --preview 1").expect_code(0).lines(), [json!({"id": 1})]);
    running.terminate().expect_code(0);
    job.run("drop").expect_code(0);
}

#[test]
fn a_script_keeps_a_replica_right_across_runs() {
    let [source, target] = [(); 2].map(|()| Postgres::shared().database());
    source.execute(
        "CREATE TABLE t (id int PRIMARY KEY, net numeric(9,2)); INSERT INTO t VALUES (1, 1), (2, 20), (3, 30)",
    );
    let job = Job::new(&format!(
        "extract:
  - {{ type: postgres, config: {{ url: \"{}\" }} }}
  - type: script
    config: {{ code: 'if row.net < 10 {{ skip() }} row.gross = row.net * 1.5', columns: {{ gross: decimal }} }}
consume: [{{ type: postgres, config: {{ url: \"{}\" }} }}]",
        source.url(),
        target.url()
    ));
    let rows = || target.value("SELECT string_agg(id || ':' || gross, ' ' ORDER BY id) FROM t");
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(rows(), "2:30.000 3:45.000");
    source.execute("DELETE FROM t WHERE id = 3; UPDATE t SET net = 21 - net; INSERT INTO t VALUES (4, 10)");
    job.run("run --until-caught-up").expect_code(0);
    assert_eq!(rows(), "1:30.000 4:15.000");
    job.run("drop").expect_code(0);
}
