//! Finds a value in JSON text without parsing its numbers.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// The value at a path such as `data.items`, `$.data[0].id` or `data.-1.id`, or at a JSON Pointer.
pub(super) fn select<'j>(json: &'j RawValue, path: &str) -> Option<&'j RawValue> {
    match path.strip_prefix('/') {
        Some(pointer) => {
            pointer.split('/').try_fold(json, |json, key| child(json, &key.replace("~1", "/").replace("~0", "~")))
        }
        None => {
            let rooted = path.strip_prefix('$').filter(|rest| rest.is_empty() || rest.starts_with(['.', '[']));
            let path = rooted.unwrap_or(path);
            let keys = path.strip_suffix("[*]").unwrap_or(path).split(['.', '[', ']']);
            keys.filter(|key| !key.is_empty()).try_fold(json, child)
        }
    }
}

fn child<'j>(json: &'j RawValue, key: &str) -> Option<&'j RawValue> {
    if json.get().starts_with('[') {
        let (items, index): (Vec<&RawValue>, isize) = (serde_json::from_str(json.get()).ok()?, key.parse().ok()?);
        let index = if index < 0 { items.len().checked_add_signed(index)? } else { index.unsigned_abs() };
        return items.get(index).copied();
    }
    serde_json::from_str::<BTreeMap<String, &RawValue>>(json.get()).ok()?.remove(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_reach_values_as_they_were_written() {
        let json = serde_json::from_str(r#" {"a": {"b": [1.50, {"c": 1e400}]}, "@x.y/z": null, "$k": 2}"#).unwrap();
        let at = |path| select(json, path).map(RawValue::get);
        assert_eq!([at("a.b.0"), at("$.a.b[1].c"), at("a.b.-1.c")], [Some("1.50"), Some("1e400"), Some("1e400")]);
        assert_eq!([at("/@x.y~1z"), at("$k"), at("$.a.b[*]")], [Some("null"), Some("2"), at("a.b")]);
        assert_eq!([at("a.c"), at("a.b.2"), at("a.b.-3"), at("a.b.0.x")], [None; 4]);
        assert_eq!(at(""), Some(json.get()));
    }
}
