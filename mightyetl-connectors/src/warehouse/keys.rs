//! The keys of a hosted target's config.

use std::fmt::{self, Display};

use mightyetl_core::{Error, Result};
use serde::de::{Deserializer, SeqAccess, Visitor};

/// Names, in one error, every key whose value is missing or blank.
pub(crate) fn require(keys: &[(&str, &str)]) -> Result<()> {
    let blank = keys.iter().filter(|(_, value)| value.trim().is_empty());
    let names: Vec<_> = blank.map(|(key, _)| format!("`{key}`")).collect();
    let (cause, remedy) = match names.len() {
        0 => return Ok(()),
        1 => ("a required key is", "give it a value"),
        _ => ("required keys are", "give each a value"),
    };
    Err(Error::config(format!("{cause} missing or blank: {}", names.join(", "))).with_remedy(remedy))
}

/// [Requires](require) the `others`, and either a token or `client_id` and `client_secret`. True if it is the latter.
pub(crate) fn token_or_oauth(others: &[(&str, &str)], token: (&str, &str), id: &str, secret: &str) -> Result<bool> {
    let oauth = [("client_id", id), ("client_secret", secret)];
    let has_oauth = oauth.iter().any(|(_, value)| !value.trim().is_empty());
    if has_oauth && !token.1.trim().is_empty() {
        return Err(unusable(token.0, "an OAuth client is given too", "remove it, or `client_id` and `client_secret`"));
    }
    require(&[others, if has_oauth { &oauth } else { std::slice::from_ref(&token) }].concat()).map(|()| has_oauth)
}

/// The error for a key that the protocol has no use for.
pub(crate) fn unusable(key: &str, reason: impl Display, remedy: impl Display) -> Error {
    Error::config(format!("`{key}` cannot be used: {reason}")).with_remedy(remedy)
}

/// Reads names from a list, or from one text with commas between them.
pub(crate) fn list<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    struct Names;

    impl<'de> Visitor<'de> for Names {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("names, as `a, b` or [a, b]")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }

        fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
            Ok(text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect())
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut names: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| names.next_element().transpose()).collect()
        }
    }
    from.deserialize_any(Names)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn all_blank_keys_are_named_at_once() {
        let error = require(&[("host", ""), ("token", "hunter2"), ("table", " ")]).unwrap_err();
        assert_eq!(error.cause(), "required keys are missing or blank: `host`, `table`");
    }

    #[test]
    fn names_come_as_a_list_or_with_commas() {
        assert_eq!(list(json!("a, b,")).unwrap(), list(json!(["a", "b"])).unwrap());
    }
}
