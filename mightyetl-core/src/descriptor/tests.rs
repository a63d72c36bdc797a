use std::fs;
use std::sync::{Arc, Mutex};

use super::*;
use crate::{ErrorKind, Feed, Resume, async_trait, filter, for_each};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Config {
    url: String,
    port: u16,
    verbose: bool,
    tables: Vec<String>,
    mode: Option<Mode>,
    properties: BTreeMap<String, String>,
    address: Option<Address>,
    path: Option<RelativePath>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Copy,
    Follow,
}

/// A type whose own error quotes the value.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Address;

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Err(format!("cannot resolve {text}"))
    }
}

#[async_trait]
impl Source for Config {
    async fn run(&mut self, _: Resume, _: &Feed) -> Result<()> {
        Ok(())
    }
}

fn load_files(name: &str, descriptor: &[u8], env: &[u8]) -> Result<(Pipeline, Config), Vec<Error>> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), descriptor).unwrap();
    fs::write(folder.path().join(".env"), env).unwrap();
    let seen = Arc::new(Mutex::new(Config::default()));
    let shared = seen.clone();
    let registry = Registry::new()
        .source("postgres", move |Schemaless(config)| Ok(std::mem::replace(&mut *shared.lock().unwrap(), config)))
        .step("all", |(): ()| Ok(filter(|_| Ok(true))))
        .target("nowhere", |(): ()| Ok(for_each(|_| Ok(()))))
        .feature("postgres", "pg")
        .feature("lake", "lakes");
    let pipeline = registry.read(&folder.path().join(name))?;
    assert!(pipeline.state_folder().starts_with(folder.path()));
    Ok((pipeline, seen.lock().unwrap().clone()))
}

/// A descriptor whose source has `config`, which starts on line 4.
fn with(config: &str) -> String {
    let config = config.replace('\n', "\n      ");
    format!("extract:\n  - type: postgres\n    config:\n      {config}\nconsume:\n  - type: nowhere\n")
}

fn config(config: &str, env: &str) -> Config {
    load_files("shop.yaml", with(config).as_bytes(), env.as_bytes()).unwrap().1
}

fn refusal(descriptor: &str, env: &str) -> String {
    let problems = load_files("shop.yaml", descriptor.as_bytes(), env.as_bytes()).err().expect("it is refused");
    assert!(problems.iter().all(|problem| problem.kind() == ErrorKind::Config && problem.remedy().is_some()));
    problems.iter().map(Error::to_string).collect::<Vec<_>>().join("\n")
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn json_gives_name_state_limits_and_steps() {
    let json = r#"{"name":"a","state":"kept","limits":{"batch_rows":7,"commit_interval":"2s"},
	"extract":[{"type":"postgres","config":{"port":1,"mode":"copy"}},{"type":"all"}],"consume":[{"type":"nowhere"}]}"#;
    let (pipeline, config) = load_files("shop.json", json.as_bytes(), b"").unwrap();
    assert!(pipeline.state_folder().ends_with("kept/a"));
    assert_eq!((config.port, config.mode), (1, Some(Mode::Copy)));
    _ = pipeline.limits(|limits| {
        assert_eq!((limits.batch_rows, limits.commit_interval.as_secs(), limits.queue_bytes), (7, 2, 8 << 20));
    });
}

#[test]
fn the_default_name_comes_from_the_file() {
    let folder = |file: &str| load_files(file, with("").as_bytes(), b"").unwrap().0.state_folder();
    assert!(folder("shop.yaml").ends_with(".mightyetl/shop"));
    assert!(folder(".my shop.v2.yml").ends_with("my_shop.v2"));
    assert!(folder("é.yaml").ends_with("__1e9de8c1"));
    assert_ne!(folder("заказы.yaml").file_name(), folder("товары.yaml").file_name());
    assert_eq!(folder(&"x".repeat(99)).file_name().unwrap().len(), 63);
    assert_says(&refusal(&(with("") + "name: ../up"), ""), &["shop.yaml:7:7", "cannot name a pipeline"]);
}

#[test]
fn text_that_looks_like_a_number_stays_as_written() {
    let config =
        config("url: é\ntables: [007, 1.10, 1e5, 0x1F, no, True, .inf, &n 1.50, *n]\nproperties: {linger.ms: 5}", "");
    assert_eq!(config.tables, ["007", "1.10", "1e5", "0x1F", "no", "True", ".inf", "1.50", "1.50"]);
    assert_eq!(config.properties["linger.ms"], "5");
}

#[test]
fn variables_fill_text_numbers_and_booleans() {
    let env = "DESCRIPTOR_PORT=5433\nexport DESCRIPTOR_ON=true\nDESCRIPTOR_EMPTY=\nCARGO_PKG_NAME=shadowed";
    let text = "url: ${CARGO_PKG_NAME}/${DESCRIPTOR_EMPTY:-a}${DESCRIPTOR_UNSET:-b}${DESCRIPTOR_EMPTY}/$${X}$1 # ${NO}\n\
                port: ${DESCRIPTOR_PORT}\nverbose: ${DESCRIPTOR_ON}";
    let config = config(text, env);
    assert_eq!((config.url.as_str(), config.port, config.verbose), ("mightyetl-core/ab/${X}$1", 5433, true));
    assert!(std::env::var("DESCRIPTOR_PORT").is_err());
}

#[test]
fn a_variable_is_never_read_as_yaml_or_expanded_again() {
    let config = config("url: ${DESCRIPTOR_URL}", "DESCRIPTOR_URL='a\"\n      port: 1 # ${B} [null]'");
    assert_eq!((config.url.as_str(), config.port), ("a\"\n      port: 1 # ${B} [null]", 0));
}

#[test]
fn every_missing_variable_is_named_at_once() {
    let message = refusal(&with("url: ${DESCRIPTOR_A}\nport: ${DESCRIPTOR_B}"), "");
    assert_says(&message, &["shop.yaml:4:", "DESCRIPTOR_A (line 4), DESCRIPTOR_B (line 5)", ".env"]);
}

#[test]
fn a_misspelt_name_gets_its_line_and_the_nearest_right_one() {
    assert_says(&refusal(&with("port: 1\ntabels: [a]"), ""), &["shop.yaml:5:7", "`tabels`", "did you mean `tables`"]);
    assert_says(&refusal(&with("mode: folow"), ""), &[":4:13", "in `mode`", "`folow`", "did you mean `follow`"]);
    assert_says(&refusal(&with("").replace("consume", "consumer"), ""), &[":5:1", "did you mean `consume`"]);
    let both = refusal(&with("").replace("postgres", "postgresql").replace("nowhere", "all"), "");
    assert_says(&both, &[":2:11: unknown source type `postgresql`", "mean `postgres`", ":6:11: `all` cannot be"]);
}

#[test]
fn a_type_of_another_place_or_build_says_so() {
    let message = refusal(&with("").replace("postgres", "lake").replace("nowhere", "postgres"), "");
    assert_says(&message, &[":2:11: this build does not have the type `lake`", "feature `lakes`"]);
    assert_says(&message, &[":6:11: `postgres` cannot be a target", "put it first in `extract`"]);
}

#[test]
fn a_path_starts_at_the_descriptor_only_while_it_loads() {
    let path = |config: &str| load_files("a.yaml", with(config).as_bytes(), b"").unwrap().1.path.unwrap();
    let relative = path("path: in/*.csv");
    assert!(relative.folder().is_absolute() && relative.written() == Path::new("in/*.csv"));
    assert_eq!(*relative, relative.folder().join("in/*.csv"));
    assert_eq!(&*path("path: /in"), Path::new("/in"));
    assert_eq!(&*serde_json::from_str::<RelativePath>(r#""in""#).unwrap(), Path::new("in"));
}

#[test]
fn a_wrong_shape_says_what_belongs_there() {
    for (descriptor, expected) in [
        (with("port: 70000"), "in `port`: expected a whole number from 0 to 65535"),
        (with("tables: orders"), "in `tables`: expected a list"),
        (with("url:"), "in `url`: expected text, found nothing"),
        (with("port: 1\nport: 2"), ":5:7: this key is given twice"),
        (with("") + "limits: { batch_rows: 0 }", "in `batch_rows`: expected 1 or more"),
        (with("") + "limits: { stop_timeout: 5 }", "such as 500ms"),
        (with("") + "---\nname: b", "several documents"),
        (with("properties: { a: ${A} }"), "put quotes around"),
        ("extract: []\nconsume: []".into(), "`consume` is empty"),
        (String::new(), "the key `extract` is missing"),
    ] {
        assert_says(&refusal(&descriptor, ""), &[expected]);
    }
}

#[test]
fn no_message_shows_a_secret() {
    for config in [
        "url: postgres://u:hunter2@h\n port: [",
        "port: postgres://u:hunter2@h",
        "tables: postgres://u:hunter2@h",
        "mode: postgres://u:hunter2@h",
        "mode: ${DESCRIPTOR_SECRET}",
        "address: postgres://u:hunter2@h",
        "postgres://u:hunter2@h: 1",
        "{ url: abc,hunter2 }",
        "url: *hunter2",
        "url: !hunter2",
        "url: !!int hunter2",
        "url: \"hunter2",
        "url: a${hunter2",
        "hunter2",
    ] {
        let message = refusal(&with(config), "DESCRIPTOR_SECRET=hunter2");
        assert!(message.contains("shop.yaml:") && !message.contains("hunter2"), "{message}");
    }
    let message = refusal(&with("url: ${DESCRIPTOR_SECRET}"), "A=1\nDESCRIPTOR_SECRET='hunter2 x");
    assert!(message.contains(".env:2") && !message.contains("hunter2"), "{message}");
}

#[test]
fn files_may_have_a_bom_crlf_or_utf16() {
    let savers: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for save in savers {
        let saved = |text: &str| save(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
        let descriptor = saved(&with("url: é${DESCRIPTOR_URL}\nport: 12"));
        let (_, config) = load_files("a.yaml", &descriptor, &saved("DESCRIPTOR_URL=ü\n")).unwrap();
        assert_eq!((config.url.as_str(), config.port), ("éü", 12));
    }
    assert!(load_files("a.yaml", b"name: \xe9", b"").err().unwrap()[0].cause().contains("neither UTF-8"));
}

#[test]
fn json_and_block_text_read_the_same_however_they_were_saved() {
    let json = "{\n\t\"extract\": [\n\t\t{\"type\":\t\"postgres\", \"config\": {\n\t\t\t\"port\":\t12,\n\
        \t\t\t\"url\": \"a\\/\\ud83d\\ude00\\nb\"\n\t\t}}\n\t],\n\t\"consume\": [{\"type\": \"nowhere\"}]\n}\n\n";
    let yaml = format!("---\n{}\t\n...\n", with("port:\t12\t# tabs\nurl: |-\n  a/😀\n  b"));
    for text in [json, &yaml] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [text.into(), windows.into_bytes(), wide] {
            let (_, config) = load_files("a.json", &saved, b"").unwrap();
            assert_eq!((config.url.as_str(), config.port), ("a/😀\nb", 12));
        }
    }
    assert_eq!(config("url: ${DESCRIPTOR_URL}", "\tDESCRIPTOR_URL\t=\ta b\t\r\n").url, "a b");
}

#[test]
fn what_an_editor_spoilt_is_named() {
    assert_says(&refusal(&with("url: a").replace("      url", "\turl"), ""), &["shop.yaml:4:", "tab"]);
    assert_says(&refusal(&with("url: a").replace("  ", "\u{a0}\u{a0}"), ""), &["shop.yaml:2:", "no-break space"]);
    let without_a_mark: Vec<_> = with("").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load_files("a.yaml", &without_a_mark, b"").err().unwrap()[0].cause().contains("byte-order mark"));
}

#[test]
fn size_nesting_and_aliases_are_bounded() {
    assert_says(&refusal(&"#".repeat((1 << 20) + 1), ""), &["larger than 1 MiB"]);
    assert_says(&refusal(&format!("a: {}{}", "[".repeat(40), "]".repeat(40)), ""), &["more than 32 deep"]);
    assert_says(&refusal(&"[".repeat(100_000), ""), &["shop.yaml:1:"]);
    let aliases: String = (1..30).map(|n| format!("k{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    assert_says(&refusal(&format!("k0: &a0 x\n{aliases}"), ""), &["too many values or aliases"]);
}
