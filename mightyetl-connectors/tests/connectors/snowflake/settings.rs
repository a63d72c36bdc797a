//! Keys, sign-in, and what a check finds.

use mightyetl_connectors::snowflake::SnowflakeTarget;
use mightyetl_core::{Context, ErrorKind, Target};
use serde_json::{Value, json};

use super::service::{KEYS, Snowflake};

fn refusal(config: Value) -> String {
    let error = serde_json::from_value::<SnowflakeTarget>(config).unwrap().checked().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    error.to_string()
}

fn with(key: &str, value: &str) -> Value {
    json!({
        "account": "a-b", "warehouse": "w", "database": "d", "schema": "s", "user": "u", "table": "t", "role": "r",
        "merge-keys": "a, b", "url": "http://127.0.0.1:1", key: value,
    })
}

async fn problems(target: SnowflakeTarget) -> String {
    target.check(&Context::new("test")).await.iter().map(|problem| format!("{problem}\n")).collect()
}

#[test]
fn all_missing_keys_are_named_and_a_password_is_refused_with_the_reason() {
    let error = refusal(json!({ "account": "a-b", "user": " " }));
    assert!(error.contains("`warehouse`, `database`, `schema`, `user`, `table`, `private_key`"), "{error}");
    let error = refusal(with("password", "hunter2"));
    assert!(error.contains("take no password") && !error.contains("hunter2"), "{error}");
}

#[test]
fn an_unusable_key_is_explained_and_never_shown() {
    for (key, why) in [
        (&KEYS.encrypted[..], "is encrypted"),
        (&KEYS.encrypted_pkcs1, "is encrypted"),
        (&KEYS.public, "not an RSA key"),
        (&KEYS.pkcs8[..900], "not an RSA key"),
    ] {
        let error = refusal(with("private-key", key));
        assert!(error.contains(why) && !error.contains(&key[150..170]), "{error}");
    }
    let error = refusal(with("private_key_file", &KEYS.pkcs8));
    assert!(error.contains("cannot read") && !error.contains("BEGIN"), "{error}");
    let target: SnowflakeTarget = serde_json::from_value(with("private-key", &KEYS.pkcs8)).unwrap();
    assert!(!format!("{:?}", target.checked().unwrap()).contains("BEGIN"));
}

#[tokio::test]
async fn a_key_signs_in_however_it_was_saved_and_a_check_changes_nothing() {
    let (snowflake, pem) = (Snowflake::start().await, &KEYS.pkcs8);
    let bare: String = pem.lines().filter(|line| !line.starts_with('-')).collect();
    for key in [KEYS.pkcs1.clone(), pem.replace('\n', "\\n"), pem.replace('\n', " "), bare] {
        assert_eq!(problems(snowflake.keyless_target().private_key(key)).await, "");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    assert_eq!(problems(snowflake.keyless_target().private_key_file(file.path())).await, "");
    assert!(snowflake.account.statements.lock().unwrap().iter().all(|sql| sql.starts_with("SELECT")));
}

#[tokio::test]
async fn a_check_explains_a_refused_sign_in_and_unknown_names() {
    let snowflake = Snowflake::start().await;
    let found = problems(snowflake.keyless_target().private_key(&KEYS.stranger)).await;
    assert!(found.contains("(390144) to the sign-in as MYORG-MY_SHOP.LOADER with the key SHA256:"), "{found}");
    let found = problems(snowflake.target().warehouse("\"small\"")).await;
    assert!(found.contains("No active warehouse") && found.contains("check `warehouse`"), "{found}");
    let found = problems(snowflake.target().schema("missing")).await;
    assert!(found.contains("the schema MISSING does not exist"), "{found}");
}
