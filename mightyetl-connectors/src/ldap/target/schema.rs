//! What a server's schema says.

use std::collections::HashSet;

use mightyetl_core::Result;

use crate::ldap::client::{Connection, Request};

/// The attributes that only the server may set, in lower case. None if it hides its schema.
pub(super) async fn read_only(connection: &Connection) -> Result<HashSet<String>> {
    let (root, mut names) = (connection.call(Request::read("", &["subschemaSubentry"])).await?, HashSet::new());
    let schema = root.entries()?.pop().and_then(|root| root.texts("subschemaSubentry").next());
    let Some(schema) = schema else { return Ok(names) };
    for schema in connection.call(Request::read(schema, &["attributeTypes"])).await?.entries()? {
        names.extend(schema.texts("attributeTypes").flat_map(read_only_names).map(str::to_ascii_lowercase));
    }
    // Active Directory lists it, though every new entry needs it.
    names.remove("objectclass");
    Ok(names)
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
