//! The parts of the schema registry's REST API that we use.

use std::collections::{HashMap, HashSet};

use mightyetl_core::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::SchemaRegistry;
use super::http::Client;
use super::schema::{Parser, Schema};

/// How many other schemas one may refer to, directly or not.
const MOST_REFERENCES: usize = 1000;
/// The registry's codes for a subject, a version and a schema that it does not have.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

pub(crate) struct Registry {
    client: Client,
    /// By subject and schema.
    ids: HashMap<(String, String), u32>,
}

#[derive(Deserialize)]
struct Id {
    id: u32,
}

#[derive(Deserialize)]
struct Stored {
    id: Option<u32>,
    schema: String,
    #[serde(rename = "schemaType")]
    language: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
struct Reference {
    subject: String,
    version: i32,
}

impl Registry {
    /// It connects to nothing yet.
    pub(crate) fn new(settings: &SchemaRegistry) -> Result<Self> {
        Ok(Self { client: Client::new(settings)?, ids: HashMap::new() })
    }

    pub(crate) async fn check(&self) -> Result<()> {
        match self.client.send(&["schemas", "types"], None).await? {
            (200, body) if serde_json::from_slice::<Vec<String>>(&body).is_ok() => Ok(()),
            // A user may be allowed its own subjects and nothing else.
            (403, _) => Ok(()),
            (status, _) => Err(no_registry(status)),
        }
    }

    /// The id to write under, after registering the schema if the subject lacks it.
    pub(crate) async fn register(&mut self, subject: &str, schema: &str) -> Result<u32> {
        let entry = (subject.to_owned(), schema.to_owned());
        if let Some(&id) = self.ids.get(&entry) {
            return Ok(id);
        }
        let id = match self.find(subject, schema).await? {
            Some(id) => id,
            None => {
                let registered = self.call::<Id>(&["subjects", subject, "versions"], Some(schema)).await?;
                registered.ok_or_else(|| no_registry(404))?.id
            }
        };
        self.ids.insert(entry, id);
        Ok(id)
    }

    /// Says why [`register`](Self::register) would fail, and changes nothing.
    pub(crate) async fn rehearse(&self, subject: &str, schema: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Verdict {
            is_compatible: bool,
            messages: Option<Vec<String>>,
        }
        if self.find(subject, schema).await?.is_some() {
            return Ok(());
        }
        match self.call(&["compatibility", "subjects", subject, "versions", "latest"], Some(schema)).await? {
            Some(Verdict { is_compatible: false, messages }) => {
                Err(incompatible(subject, &messages.map_or("it gives no reason".into(), |lines| lines.join(" "))))
            }
            _ => Ok(()),
        }
    }

    /// Looking first needs no right to write, and finds an old version that a replay needs.
    async fn find(&self, subject: &str, schema: &str) -> Result<Option<u32>> {
        // A key's id is among the bytes that decide its partition, so a new default or label must not change it.
        if subject.ends_with("-key")
            && let Some(latest) = self.call::<Stored>(&["subjects", subject, "versions", "latest"], None).await?
            && let (Ok(theirs), Ok(ours)) = (Schema::parse(&latest.schema), Schema::parse(schema))
            && theirs.means_the_same(&ours)
        {
            return Ok(latest.id);
        }
        Ok(self.call::<Id>(&["subjects", subject], Some(schema)).await?.map(|found| found.id))
    }

    /// The schema with this id. If there is none, or it is of no use, the error is the record's.
    pub(super) async fn schema(&self, id: u32) -> Result<Schema> {
        let unknown = |what: &str| {
            Error::record(format!("the schema registry does not have {what}"))
                .with_remedy("check that `schema_registry` is the one that the topic's producers use")
        };
        // A registry's ids are signed, and it would take a larger one for a wrong address.
        let id = i32::try_from(id).map_err(|_| unknown("it"))?.to_string();
        let root: Stored = self.call(&["schemas", "ids", &id], None).await?.ok_or_else(|| unknown("it"))?;
        if let Some(language) = root.language.as_deref().filter(|&language| language != "AVRO") {
            return Err(Error::record(format!("its type is {language}")).with_remedy("only Avro can be read"));
        }
        // Each schema is parsed after those that it refers to.
        let (mut parser, mut seen, mut waiting) = (Parser::default(), HashSet::new(), vec![root]);
        loop {
            let stored = waiting.last_mut().expect("the root is the last to go");
            let Some(reference) = stored.references.as_mut().and_then(Vec::pop) else {
                let root = parser.add(&stored.schema)?;
                waiting.pop();
                if waiting.is_empty() {
                    return Ok(parser.finish(root));
                }
                continue;
            };
            if seen.len() == MOST_REFERENCES {
                return Err(Error::record(format!("it refers to {MOST_REFERENCES} schemas or more")));
            }
            if seen.insert(reference.clone()) {
                let (subject, version) = (reference.subject, reference.version.to_string());
                let found = self.call(&["subjects", &subject, "versions", &version], None).await?;
                waiting.push(found.ok_or_else(|| unknown(&format!("version {version} of {subject}, which it needs")))?);
            }
        }
    }

    /// The answer, or `None` if the registry does not have the thing.
    async fn call<T: DeserializeOwned>(&self, path: &[&str], schema: Option<&str>) -> Result<Option<T>> {
        #[derive(Deserialize)]
        struct Refusal {
            error_code: u32,
            message: String,
        }
        let (status, body) = self.client.send(path, schema.map(|text| json!({ "schema": text }).to_string())).await?;
        if status == 200 {
            return serde_json::from_slice(&body).map_err(|_| no_registry(status));
        }
        if status == 403 {
            return Err(Error::fatal(format!("the schema registry forbids /{}", path.join("/")))
                .with_remedy("have it grant that access to the user in `schema_registry.auth`"));
        }
        let Refusal { error_code, message } = serde_json::from_slice(&body).map_err(|_| no_registry(status))?;
        match (status, path) {
            (404, _) if NOT_FOUND.contains(&error_code) => Ok(None),
            (404, _) => Err(no_registry(status)),
            (409, ["subjects", subject, ..]) => Err(incompatible(subject, &message)),
            _ => Err(Error::fatal(format!("the schema registry refuses /{}: {}", path.join("/"), brief(&message)))
                .with_remedy("put that right in the registry, and run the pipeline again")),
        }
    }
}

fn no_registry(status: u16) -> Error {
    Error::fatal(format!("the server of `schema_registry` answered {status}, and not as a schema registry does"))
        .with_remedy("check the URL and its path, which for Apicurio ends in /apis/ccompat/v7 or v6")
}

fn incompatible(subject: &str, reason: &str) -> Error {
    Error::fatal(format!("the schema registry finds the new schema of {subject} incompatible: {}", brief(reason)))
        .with_remedy(format!(
            "once its consumers can take the change, relax the compatibility of {subject} and run the pipeline \
             again; or keep the old shape with a step such as `cast`"
        ))
}

/// A reason on one line, without its middle if it quotes whole schemas.
fn brief(reason: &str) -> String {
    const EACH_END: usize = 600;
    let line = reason.split_whitespace().collect::<Vec<_>>().join(" ");
    if line.len() <= 2 * EACH_END {
        return line;
    }
    let (head, tail) = (line.floor_char_boundary(EACH_END), line.ceil_char_boundary(line.len() - EACH_END));
    format!("{} ... {}", &line[..head], &line[tail..])
}
