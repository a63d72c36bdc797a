//! Settings files of any shape, read by the rules of descriptors.

use std::collections::HashMap;
use std::path::Path;

use super::tree::{Node, Value};
use crate::{Error, Result};

/// The variables in a `.env` file. A missing file has none.
pub fn read_env(path: impl AsRef<Path>) -> Result<HashMap<String, String>> {
    super::env_file::read(path.as_ref())
}

/// The values in a YAML or JSON file under dotted keys, such as `a.b[0].c`, with `${NAME}` filled in.
///
/// A list of single values is one value, joined by commas. A key without a value is left out.
pub fn read_keys(path: impl AsRef<Path>) -> Result<Vec<(String, String)>> {
    let path = path.as_ref();
    let root = super::read_tree(path, "settings file")?;
    if !matches!(root.value, Value::Map(_) | Value::Null) {
        return Err(Error::config(format!("{} holds no keys", path.display())).with_remedy("write `key: value` lines"));
    }
    let mut found = Vec::new();
    flatten(String::new(), &root, &mut found);
    Ok(found)
}

fn flatten(key: String, node: &Node, found: &mut Vec<(String, String)>) {
    fn scalar(node: &Node) -> Option<&str> {
        if let Value::Scalar(text, _) = &node.value { Some(text) } else { None }
    }
    match &node.value {
        Value::Null => {}
        Value::Scalar(text, _) => found.push((key, text.clone())),
        Value::List(items) => match items.iter().map(scalar).collect::<Option<Vec<_>>>() {
            Some(values) => found.push((key, values.join(","))),
            None => items.iter().enumerate().for_each(|(index, item)| flatten(format!("{key}[{index}]"), item, found)),
        },
        Value::Map(entries) => {
            let dot = if key.is_empty() { "" } else { "." };
            entries.iter().for_each(|(inner, value)| flatten(format!("{key}{dot}{}", inner.name), value, found));
        }
    }
}

/// The text of a small file that a person wrote: UTF-8, or UTF-16 with a byte-order mark, and at most 1 MiB.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    super::read_text(path.as_ref()).map_err(|error| {
        Error::config(format!("cannot read {}: {error}", path.as_ref().display()))
            .with_remedy("give the path of a file of at most 1 MiB, saved as UTF-8")
    })
}
