//! Where the schema registry is, and how to get in.

use std::borrow::Cow;
use std::fmt;

use mightyetl_core::RelativePath;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use secrecy::SecretString;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A schema registry with Confluent's REST API. Using one needs the feature `avro`.
///
/// In a descriptor it is the URL alone, or a map with `url`, `auth`, `ca_file`, `cert_file` and `key_file`.
///
/// ```
/// use mightyetl_kafka::SchemaRegistry;
///
/// let registry = SchemaRegistry::new("https://registry.example.com").basic("etl", "secret").ca_file("ca.pem");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SchemaRegistry(pub(super) Box<Settings>);

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    /// Its address, or those of several nodes separated by commas.
    #[schemars(with = "String")]
    pub(super) url: SecretString,
    /// Credentials.
    pub(super) auth: Option<RegistryAuth>,
    /// A PEM file of authorities to trust, beside the system's.
    pub(super) ca_file: Option<RelativePath>,
    /// A PEM file with the certificate that the client presents.
    pub(super) cert_file: Option<RelativePath>,
    /// A PEM file with that certificate's key. Default: `cert_file`.
    pub(super) key_file: Option<RelativePath>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum RegistryAuth {
    /// A bearer token.
    Bearer(#[schemars(with = "String")] SecretString),
    /// HTTP Basic.
    Basic {
        /// The user, or an API key.
        user: String,
        /// The password, or that key's secret.
        #[schemars(with = "String")]
        password: SecretString,
    },
}

impl SchemaRegistry {
    /// The registry at `url`, or at those of several nodes separated by commas.
    pub fn new(url: impl Into<String>) -> Self {
        Self(Settings { url: url.into().into(), ..Settings::default() }.into())
    }

    /// Logs in with HTTP Basic.
    pub fn basic(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.0.auth = Some(RegistryAuth::Basic { user: user.into(), password: password.into().into() });
        self
    }

    /// Logs in with a bearer token.
    pub fn bearer(mut self, token: impl Into<String>) -> Self {
        self.0.auth = Some(RegistryAuth::Bearer(token.into().into()));
        self
    }

    /// A PEM file of authorities to trust, beside the system's.
    pub fn ca_file(mut self, path: impl Into<RelativePath>) -> Self {
        self.0.ca_file = Some(path.into());
        self
    }

    /// A PEM file with the certificate that the client presents.
    pub fn cert_file(mut self, path: impl Into<RelativePath>) -> Self {
        self.0.cert_file = Some(path.into());
        self
    }

    /// A PEM file with that certificate's key. Default: the certificate's file.
    pub fn key_file(mut self, path: impl Into<RelativePath>) -> Self {
        self.0.key_file = Some(path.into());
        self
    }
}

impl From<&str> for SchemaRegistry {
    fn from(url: &str) -> Self {
        Self::new(url)
    }
}

impl From<String> for SchemaRegistry {
    fn from(url: String) -> Self {
        Self::new(url)
    }
}

impl JsonSchema for SchemaRegistry {
    fn schema_name() -> Cow<'static, str> {
        "SchemaRegistry".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [String::json_schema(generator), Settings::json_schema(generator)] })
    }
}

impl<'de> Deserialize<'de> for SchemaRegistry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An untagged enum would hide which key was misspelt.
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = SchemaRegistry;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a URL, or a map with `url`")
            }

            fn visit_str<E: de::Error>(self, url: &str) -> Result<SchemaRegistry, E> {
                Ok(url.into())
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<SchemaRegistry, M::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(map)).map(SchemaRegistry)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
