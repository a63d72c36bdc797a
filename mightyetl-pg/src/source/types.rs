//! From the server's types to the data model's.

use std::collections::HashMap;

use mightyetl_core::structure::{UserType, UserTypeKind};
use mightyetl_core::{Result, TableName, Type};
use serde::Deserialize;
use tokio_postgres::Client;

use super::session::{oid_array, select};

#[derive(Deserialize)]
struct Described {
    oid: u32,
    name: String,
    built_in: bool,
    /// A domain's base type, and the modifier that the domain gives it.
    base: Option<u32>,
    base_modifier: i32,
    element: Option<u32>,
    delimiter: char,
    labels: Option<Vec<String>>,
    schema: String,
    /// `None` for a type that no target creates: a built-in one, an array, a table's row, or one made of functions.
    kind: Option<UserTypeKind>,
    parts: Vec<u32>,
}

/// The types that the type `t` is built on, and zeros.
const PARTS: &str = "ARRAY[t.typbasetype, t.typelem] || ARRAY(SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
    || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0)";

/// Some types, with all that they are built on.
pub(crate) struct Types {
    described: HashMap<u32, Described>,
    money_scale: u8,
}

impl Types {
    pub(crate) async fn load(client: &Client, oids: impl IntoIterator<Item = u32>, money_scale: u8) -> Result<Self> {
        let query = format!(
            "WITH RECURSIVE wanted(oid) AS (
                SELECT unnest({})
                UNION SELECT unnest({PARTS}) FROM wanted JOIN pg_type t USING (oid))
            SELECT t.oid::int8, t.typname AS name, t.typnamespace = 'pg_catalog'::regnamespace AS built_in,
                nullif(t.typbasetype, 0)::int8 AS base, t.typtypmod AS base_modifier, t.typdelim AS delimiter,
                CASE WHEN t.typinput = 'array_in'::regproc THEN t.typelem::int8 END AS element,
                e.labels, n.nspname AS schema, ({PARTS})::int8[] AS parts,
                CASE WHEN n.nspname IN ('pg_catalog', 'information_schema') OR t.typinput = 'array_in'::regproc THEN NULL
                    WHEN x.extname IS NOT NULL THEN json_build_object('extension', x.extname)
                    WHEN t.typtype = 'e' THEN json_build_object('enum', e.labels)
                    WHEN t.typtype = 'd' THEN json_build_object('domain', format_type(t.typbasetype, t.typtypmod))
                    WHEN t.typtype = 'r' THEN json_build_object('range',
                        (SELECT format_type(rngsubtype, NULL) FROM pg_range WHERE rngtypid = t.oid))
                    WHEN (SELECT relkind FROM pg_class WHERE oid = t.typrelid) = 'c' THEN json_build_object('composite', ARRAY(
                        SELECT json_build_array(attname, format_type(atttypid, atttypmod)) FROM pg_attribute
                        WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
                END AS kind
            FROM wanted JOIN pg_type t USING (oid) JOIN pg_namespace n ON n.oid = t.typnamespace
            LEFT JOIN pg_depend d ON d.classid = 'pg_type'::regclass AND d.objid = t.oid AND d.deptype = 'e'
            LEFT JOIN pg_extension x ON x.oid = d.refobjid,
            LATERAL (SELECT CASE WHEN t.typtype = 'e' THEN
                ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) END AS labels) e",
            oid_array(oids.into_iter().collect::<std::collections::BTreeSet<_>>())
        );
        let described = select::<Described>(client, &query).await?.into_iter().map(|ty| (ty.oid, ty)).collect();
        Ok(Self { described, money_scale })
    }

    /// Adds the user-defined types that a type is or is built on, each after its own parts.
    pub(super) fn add_user_types(&self, oid: u32, found: &mut Vec<UserType>) {
        let Some(ty) = self.described.get(&oid) else { return };
        let name = TableName::new(&ty.schema, &ty.name);
        if !ty.built_in && found.iter().all(|known| known.name != name) {
            ty.parts.iter().for_each(|&part| self.add_user_types(part, found));
            found.extend(ty.kind.clone().map(|kind| UserType { name, kind }));
        }
    }

    pub(crate) fn is_built_in(&self, oid: u32) -> bool {
        self.described.get(&oid).is_some_and(|ty| ty.built_in)
    }

    pub(crate) fn resolve(&self, oid: u32, modifier: i32) -> Type {
        // A type that was dropped since the row was logged: its values pass as text.
        let Some(ty) = self.described.get(&oid) else { return Type::Text };
        if let Some(base) = ty.base {
            return self.resolve(base, if modifier < 0 { ty.base_modifier } else { modifier });
        }
        if let Some(element) = ty.element {
            return Type::Array { element: Box::new(self.resolve(element, modifier)), delimiter: ty.delimiter as u8 };
        }
        if let Some(labels) = &ty.labels {
            return Type::Enum { labels: labels.clone() };
        }
        let precision = u8::try_from(modifier).unwrap_or(6);
        let length = u32::try_from(modifier).ok();
        match ty.name.as_str() {
            other if !ty.built_in => Type::Other(other.into()),
            "bool" => Type::Bool,
            "int2" => Type::Int16,
            "int4" => Type::Int32,
            "int8" | "oid" => Type::Int64,
            "float4" => Type::Float32,
            "float8" => Type::Float64,
            "numeric" => Type::Decimal(precision_and_scale(modifier)),
            "money" => Type::Money { scale: self.money_scale },
            "text" | "varchar" | "bpchar" | "char" | "name" => Type::Text,
            "bytea" => Type::Bytes,
            "bit" => Type::Bits { length, varying: length.is_none() },
            "varbit" => Type::Bits { length, varying: true },
            "date" => Type::Date,
            "time" => Type::Time { precision },
            "timetz" => Type::TimeTz,
            "timestamp" => Type::Timestamp { precision },
            "timestamptz" => Type::TimestampTz { precision },
            "interval" => Type::Interval,
            "json" | "jsonb" => Type::Json,
            "uuid" => Type::Uuid,
            other => Type::Other(other.into()),
        }
    }
}

/// After 4 is taken off, the precision is in the upper half and the scale is a signed number in the low 11 bits.
fn precision_and_scale(modifier: i32) -> Option<(u16, i16)> {
    let packed = modifier.checked_sub(4).filter(|packed| *packed >= 0)?;
    Some(((packed >> 16) as u16, (packed as i16) << 5 >> 5))
}
