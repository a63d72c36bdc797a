//! How one database stores a table's columns, which in a target need not be as the source does.

use mightyetl_core::proof::Form;
use mightyetl_core::{Result, Table, TableName};
use serde::Deserialize;
use tokio_postgres::Client;

use super::lacks;
use crate::sql::{ident, literal, select};

#[derive(Deserialize)]
pub(super) struct Stored {
    pub(super) oid: u32,
    /// As SQL names it.
    pub(super) name: String,
    pub(super) partitioned: bool,
    /// One for each of the source table's columns, in their order.
    pub(super) fields: Vec<Field>,
}

#[derive(Clone, Deserialize)]
pub(super) struct Field {
    pub(super) name: String,
    pub(super) declared_type: String,
    /// The built-in type under any domains and arrays, or empty.
    base_type: String,
    is_array: bool,
    /// The type to read a key's text as, if the built-in operators compare it. It has no length that could cut one.
    pub(super) lookup_type: Option<String>,
    pub(super) labels: Vec<String>,
    pub(super) collation: Option<String>,
    pub(super) nullable: bool,
    pub(super) leads_index: bool,
    pub(super) generated: bool,
    pub(super) always_identity: bool,
}

pub(super) async fn stored(client: &Client, name: &TableName, table: &Table) -> Result<Stored> {
    // The decimal places of money depend on the session, so they count as part of the type.
    let query = format!(
        "SELECT c.oid::int8, format('%I.%I', n.nspname, c.relname) AS name, c.relkind = 'p' AS partitioned,
            ARRAY(SELECT json_build_object('name', a.attname, 'nullable', NOT a.attnotnull,
                    'declared_type', concat_ws(' ', format_type(a.atttypid, a.atttypmod), format_type(b.oid, b.modifier),
                        CASE WHEN b.oid = 'money'::regtype THEN scale(1::money::numeric) END),
                    'base_type', CASE WHEN b.built_in THEN b.typname ELSE '' END, 'is_array', b.is_array,
                    'lookup_type', CASE WHEN b.is_array OR b.typname = 'money' THEN NULL
                        WHEN b.oid IN ('int2'::regtype, 'int4'::regtype) THEN 'bigint'
                        WHEN b.oid = 'varchar'::regtype THEN 'text'
                        WHEN b.built_in OR b.typtype = 'e' AND b.oid = a.atttypid THEN format_type(b.oid, -1) END,
                    'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = b.oid ORDER BY enumsortorder),
                    'collation', (SELECT concat_ws(' ', d.encoding, CASE WHEN o.collprovider = 'd'
                            THEN coalesce(j->>'datlocale', j->>'daticulocale', d.datcollate) ELSE o.collname END)
                        FROM pg_collation o, pg_database d, to_jsonb(d) j
                        WHERE o.oid = a.attcollation AND d.datname = current_database()),
                    'leads_index', EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisunique
                        AND i.indisvalid AND i.indpred IS NULL AND i.indkey[0] = a.attnum),
                    'generated', a.attgenerated <> '', 'always_identity', a.attidentity = 'a')
                FROM pg_attribute a, LATERAL (
                    WITH RECURSIVE under(oid, modifier, is_array, depth) AS (
                        SELECT a.atttypid, a.atttypmod, false, 0
                        UNION ALL
                        SELECT CASE WHEN t.typtype = 'd' THEN t.typbasetype ELSE t.typelem END,
                            greatest(u.modifier, t.typtypmod), u.is_array OR t.typtype <> 'd', u.depth + 1
                        FROM under u JOIN pg_type t USING (oid) WHERE t.typtype = 'd' OR t.typelem <> 0 AND t.typlen < 0)
                    SELECT u.*, t.typname, t.typtype, t.typnamespace = 'pg_catalog'::regnamespace AS built_in
                    FROM under u JOIN pg_type t USING (oid) ORDER BY depth DESC LIMIT 1) b
                WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) AS fields
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p') AND n.nspname = {} AND c.relname = {}",
        literal(&name.schema),
        literal(&name.name)
    );
    let mut stored = select::<Stored>(client, &query).await?.pop().ok_or_else(|| lacks(format!("table {name}")))?;
    let fields = table.columns.iter().map(|column| {
        let found = stored.fields.iter().find(|field| field.name == column.name).cloned();
        found.ok_or_else(|| lacks(format!("column {} in {name}", column.name)))
    });
    stored.fields = fields.collect::<Result<_>>()?;
    Ok(stored)
}

impl Field {
    pub(super) fn form(&self) -> Form {
        match self.base_type.as_str() {
            "int2" | "int4" | "int8" | "numeric" | "float4" | "float8" | "money" => Form::Number,
            "bpchar" => Form::Padded,
            "date" | "timestamp" | "timestamptz" => Form::Instant,
            "json" | "jsonb" => Form::Json,
            _ => Form::Exact,
        }
    }

    /// The column's value. No form rounds or cuts, so none hides a difference that a wider type can hold.
    pub(super) fn in_form(&self, form: Form) -> String {
        let (value, array) = (self.plain(format!("t.{}", ident(&self.name))), self.brackets());
        match form {
            Form::Exact => value,
            Form::Number => format!(
                "regexp_replace(CASE WHEN {value}::text LIKE '%Infinity%' THEN {value}::text \
                    ELSE {value}::text::numeric{array}::text END, '(\\.\\d*[1-9])0+\\M|\\.0+\\M', '\\1', 'g')"
            ),
            Form::Padded => format!("{value}::text::bpchar{array}::text{array}"),
            Form::Instant => format!("{value}::timestamptz{array}"),
            Form::Json => format!("{value}::jsonb{array}"),
        }
    }

    /// A cell, to be assigned to the column.
    pub(super) fn assigned(&self, cell: Option<&str>) -> String {
        cell.map_or("NULL".into(), |text| self.plain(literal(text)))
    }

    pub(super) fn is_number(&self) -> bool {
        self.form() == Form::Number && !self.is_array
    }

    /// Money is a plain decimal, whatever the locale.
    fn plain(&self, value: String) -> String {
        if self.base_type == "money" { format!("{value}::numeric{}", self.brackets()) } else { value }
    }

    fn brackets(&self) -> &'static str {
        if self.is_array { "[]" } else { "" }
    }
}
