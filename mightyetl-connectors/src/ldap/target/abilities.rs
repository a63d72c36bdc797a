//! What a server says of itself.

use std::collections::HashSet;

use mightyetl_core::Result;

use crate::ldap::client::{Connection, Request, START_TRANSACTION};

const CONTENT_SYNC: &str = "1.3.6.1.4.1.4203.1.9.1.1";

/// A server that hides its root or its schema is taken to have none of these.
#[derive(Default)]
pub(super) struct Abilities {
    pub(super) has_transactions: bool,
    pub(super) feeds_replicas: bool,
    /// The attributes that only the server may set, in lower case.
    pub(super) read_only: HashSet<String>,
}

impl Abilities {
    pub(super) async fn ask(connection: &Connection) -> Result<Self> {
        let wanted = ["supportedExtension", "supportedControl", "subschemaSubentry"];
        let (reply, mut abilities) = (connection.call(Request::read("", &wanted)).await?, Self::default());
        let Some(root) = reply.entries()?.pop() else { return Ok(abilities) };
        abilities.has_transactions = root.texts(wanted[0]).any(|name| name == START_TRANSACTION);
        abilities.feeds_replicas = root.texts(wanted[1]).any(|name| name == CONTENT_SYNC);
        let Some(schema) = root.texts(wanted[2]).next() else { return Ok(abilities) };
        for schema in connection.call(Request::read(schema, &["attributeTypes"])).await?.entries()? {
            let read_only = schema.texts("attributeTypes").flat_map(read_only_names);
            abilities.read_only.extend(read_only.map(str::to_ascii_lowercase));
        }
        // Active Directory lists it, though every new entry needs it.
        abilities.read_only.remove("objectclass");
        Ok(abilities)
    }
}

/// The names in a definition such as `( 1.2 NAME ( 'a' 'b' ) DESC 'c' NO-USER-MODIFICATION )`, if it has that word.
fn read_only_names(definition: &str) -> impl Iterator<Item = &str> {
    let parts = definition.split('\'');
    let unquoted = parts.clone().step_by(2);
    let is_read_only = unquoted.clone().any(|words| words.contains("NO-USER-MODIFICATION"));
    let quoted = unquoted.zip(parts.skip(1).step_by(2));
    let names =
        quoted.take_while(move |(before, _)| is_read_only && (before.contains("NAME") || before.trim().is_empty()));
    names.map(|(_, name)| name)
}
