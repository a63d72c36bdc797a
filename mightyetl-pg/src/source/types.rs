//! From the server's types to the data model's.

use std::collections::HashMap;

use mightyetl_core::{Result, Type};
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
}

/// Some types, with all that they are built on.
pub(super) struct Types {
    described: HashMap<u32, Described>,
    money_scale: u8,
}

impl Types {
    pub(super) async fn load(client: &Client, oids: impl IntoIterator<Item = u32>, money_scale: u8) -> Result<Self> {
        let query = format!(
            "WITH RECURSIVE wanted(oid) AS (
                SELECT unnest({})
                UNION SELECT unnest(ARRAY[t.typbasetype, t.typelem]) FROM wanted JOIN pg_type t USING (oid))
            SELECT t.oid::int8, t.typname AS name, t.typnamespace = 'pg_catalog'::regnamespace AS built_in,
                nullif(t.typbasetype, 0)::int8 AS base, t.typtypmod AS base_modifier, t.typdelim AS delimiter,
                CASE WHEN t.typinput = 'array_in'::regproc THEN t.typelem::int8 END AS element,
                CASE WHEN t.typtype = 'e' THEN
                    ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) END AS labels
            FROM wanted JOIN pg_type t USING (oid)",
            oid_array(oids.into_iter().collect::<std::collections::BTreeSet<_>>())
        );
        let described = select::<Described>(client, &query).await?.into_iter().map(|ty| (ty.oid, ty)).collect();
        Ok(Self { described, money_scale })
    }

    pub(super) fn resolve(&self, oid: u32, modifier: i32) -> Type {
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
