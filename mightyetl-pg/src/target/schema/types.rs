//! Creates schemas and user-defined types.
//!
//! This is done on a connection of its own and committed at once, since an enum's new label cannot be used in the
//! transaction that adds it. It only ever adds, so nothing needs undoing if the rows' transaction fails.

use std::collections::{HashMap, HashSet};

use mightyetl_core::structure::{UserType, UserTypeKind};
use mightyetl_core::{Result, TableName};
use tokio_postgres::types::Type;

use super::{refusal, run};
use crate::error::from_sql;
use crate::sql::{ident, literal, qualified};
use crate::{Connection, Settings};

pub(super) struct Types {
    settings: Settings,
    schemas: HashSet<String>,
    provided: HashMap<TableName, UserTypeKind>,
}

impl Types {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, schemas: HashSet::new(), provided: HashMap::new() }
    }

    /// Makes sure that a schema and some types exist. Unless it `may_change` the target, it only says what is missing.
    pub(super) async fn provide(&mut self, schema: &str, types: &[UserType], may_change: bool) -> Result<()> {
        let types: Vec<_> = types.iter().filter(|ty| self.provided.get(&ty.name) != Some(&ty.kind)).collect();
        let schemas = types.iter().map(|ty| &*ty.name.schema).chain([schema]);
        let schemas: HashSet<_> = schemas.filter(|schema| !self.schemas.contains(*schema)).collect();
        if types.is_empty() && schemas.is_empty() {
            return Ok(());
        }
        // The rows' transaction waits for this one, so this one must not wait for that without end.
        let connection = self.settings.clone().with_parameter("lock_timeout", "10s").connect().await?;
        // Pipelines that share a database take turns. The lock ends with the connection.
        run(&connection, "SELECT FROM pg_advisory_lock(hashtext('mightyetl.types'))").await?;
        let mut statements = Vec::new();
        for schema in &schemas {
            let found =
                connection.query_typed("SELECT FROM pg_namespace WHERE nspname = $1", &[(schema, Type::TEXT)]).await;
            statements.extend(found.map_err(from_sql)?.is_empty().then(|| format!("CREATE SCHEMA {}", ident(schema))));
        }
        for ty in &types {
            statements.extend(missing(&connection, ty).await?);
        }
        if !may_change && !statements.is_empty() {
            return Err(refusal("the source has a new schema, type or enum label", &statements));
        }
        for (index, statement) in statements.iter().enumerate() {
            run(&connection, statement).await.map_err(|error| match error.is_transient() {
                true => error,
                false => refusal(error.cause(), &statements[index..]),
            })?;
        }
        self.schemas.extend(schemas.into_iter().map(str::to_owned));
        self.provided.extend(types.into_iter().map(|ty| (ty.name.clone(), ty.kind.clone())));
        Ok(())
    }
}

/// The statements that would give the target this type.
async fn missing(connection: &Connection, ty: &UserType) -> Result<Vec<String>> {
    let name = qualified(&ty.name);
    let query = "SELECT ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
        FROM pg_type t WHERE t.oid = to_regtype($1)";
    let found = connection.query_typed(query, &[(&name, Type::TEXT)]).await.map_err(from_sql)?;
    let Some(has) = found.first().map(|row| row.get::<_, Vec<String>>(0)) else {
        let list = |items: Vec<String>| items.join(", ");
        return Ok(Vec::from_iter(match &ty.kind {
            UserTypeKind::Enum(labels) => Some(format!(
                "CREATE TYPE {name} AS ENUM ({})",
                list(labels.iter().map(|label| literal(label)).collect())
            )),
            UserTypeKind::Composite(fields) => {
                let fields = fields.iter().map(|(field, ty)| format!("{} {ty}", ident(field)));
                Some(format!("CREATE TYPE {name} AS ({})", list(fields.collect())))
            }
            UserTypeKind::Domain(base) => Some(format!("CREATE DOMAIN {name} AS {base}")),
            UserTypeKind::Range(of) => Some(format!("CREATE TYPE {name} AS RANGE (subtype = {of})")),
            UserTypeKind::Extension(extension) => {
                Some(format!("CREATE EXTENSION IF NOT EXISTS {} SCHEMA {}", ident(extension), ident(&ty.name.schema)))
            }
            _ => None,
        }));
    };
    // A type of this name that is no enum is the user's own choice.
    let (UserTypeKind::Enum(labels), Some(first)) = (&ty.kind, has.first()) else { return Ok(Vec::new()) };
    let added = labels.iter().enumerate().filter(|(_, label)| !has.contains(label)).map(|(index, label)| {
        let place = match index.checked_sub(1) {
            Some(previous) => format!("AFTER {}", literal(&labels[previous])),
            None => format!("BEFORE {}", literal(first)),
        };
        format!("ALTER TYPE {name} ADD VALUE {} {place}", literal(label))
    });
    Ok(added.collect())
}
