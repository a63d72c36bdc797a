//! How the rows of one source table go into the target's table, as the target's own catalog decides it.

use std::borrow::Cow;
use std::sync::Arc;

use mightyetl_core::apply::Destination;
use mightyetl_core::{Error, JsonRows, Result, Table, TableName, Type};
use serde::Deserialize;
use tokio_postgres::Client;

use super::encode::Binary;
use super::schema::spelling;
use super::server::Server;
use super::statement::Statements;
use crate::sql::{ident, literal, qualified, select};

pub(super) struct Plan {
    pub(super) table: Arc<Table>,
    /// The target's table.
    pub(super) name: TableName,
    /// The same in SQL, without its children by inheritance.
    pub(super) only: String,
    /// The target's column for each of the source's.
    pub(super) columns: Vec<Column>,
    /// The indexes of those that the target does not compute.
    pub(super) written: Vec<usize>,
    /// The quoted names of the target's other columns that it does not compute.
    pub(super) unwritten: Vec<String>,
    /// The indexes of the columns that identify a row, if any do.
    pub(super) key: Vec<usize>,
    /// How COPY can take each written column in binary, if it can take them all.
    pub(super) binary: Option<Vec<Binary>>,
    /// Whether an index helps to find a row.
    pub(super) indexed: bool,
    /// Whether only each key's last state matters.
    pub(super) collapses: bool,
    /// Whether its upserts can be [guessed](super::guess): it refuses a second row with a key at once, and nothing else
    /// cares how rows are written.
    pub(super) bears_guesses: bool,
    /// Whether a unique or exclusion constraint may refuse rows that come in another order than the source's.
    pub(super) constrained: bool,
    /// Whether triggers, foreign keys or rules act in this session.
    pub(super) triggered: bool,
    /// Whether a foreign key's action may have changed a row before the source's change of it arrives.
    pub(super) cascaded: bool,
    /// Whether a foreign key of another table points to it.
    pub(super) referenced: bool,
    /// Whether a new row overwrites the one with its key.
    pub(super) upserts: bool,
    /// Whether a new row may leave columns to their defaults.
    pub(super) sparse: bool,
    pub(super) statements: Statements,
}

#[derive(Clone, Deserialize)]
pub(super) struct Column {
    pub(super) name: String,
    pub(super) declared: String,
    /// Its type without domain or length. A cast to those cuts a value short, where an assignment refuses it.
    pub(super) base: String,
    pub(super) domain: bool,
    is_enum: bool,
    generated: bool,
    /// Whether a row that leaves it out may get something other than NULL.
    pub(super) has_default: bool,
    /// GENERATED ALWAYS AS IDENTITY, which no UPDATE can set.
    pub(super) always: bool,
    /// The equality of an index that has it.
    pub(super) equals: Option<String>,
    /// What replaces the decimal point, for money in a locale that has another.
    #[serde(skip)]
    point: Option<String>,
    /// Whether it gets JSON of mixed types, and takes no JSON itself.
    #[serde(skip)]
    unquotes: bool,
}

#[derive(Deserialize)]
struct Described {
    kind: char,
    columns: Vec<Column>,
    indexes: Vec<Index>,
    triggered: bool,
    own_triggers: bool,
    cascaded: bool,
    referenced: bool,
}

#[derive(Deserialize)]
struct Index {
    /// `None` for an expression.
    columns: Vec<Option<String>>,
    unique: bool,
    exclusion: bool,
    primary: bool,
    finds_rows: bool,
}

impl Plan {
    pub(super) async fn load(client: &Client, server: &Server, table: &Arc<Table>, upserts: bool) -> Result<Self> {
        let name = server.origin.destination(&table.name);
        let refuse = |cause: &str| Error::fatal(cause).in_table(&name);
        let found = select::<Described>(client, &query(&name)).await?.pop().filter(|it| matches!(it.kind, 'r' | 'p'));
        let found = found.ok_or_else(|| refuse("the target has no such table").with_remedy("create it"))?;

        let mut columns = Vec::new();
        for source in &table.columns {
            let refuse = |cause: &str| refuse(cause).in_column(&source.name);
            let spelt = spelling(&source.name, table, found.columns.iter().map(|column| &*column.name))?;
            let column = found.columns.iter().find(|column| column.name == spelt).cloned();
            let mut column = column.ok_or_else(|| refuse("the target lacks a column").with_remedy("add it"))?;
            if let Some((scale, depth)) = money(&source.ty)
                && !matches!(column.base.trim_end_matches("[]"), "numeric" | "text" | "character varying")
            {
                if scale > server.money_scale {
                    return Err(refuse("money has fewer decimal places in the target than in the source").with_remedy(
                        "give the target's database the source's lc_monetary, or the column the type numeric",
                    ));
                }
                column.point = Some(server.money_point()).filter(|&point| point != ".").map(|it| escaped(it, depth));
            }
            column.unquotes = server.mixes_types
                && source.ty == Type::Json
                && source.declared_type.is_empty()
                && !matches!(&*column.base, "json" | "jsonb");
            columns.push(column);
        }
        let place = |name: &str| columns.iter().position(|column| column.name == name);

        let places = |index: &Index| -> Option<Vec<usize>> {
            index.columns.iter().map(|name| place(name.as_deref()?)).collect()
        };
        let primary = || found.indexes.iter().find(|index| index.primary).and_then(places).unwrap_or_default();
        let key = if table.key.is_empty() && upserts { primary() } else { table.key.clone() };
        // Uniqueness of part of the key, or of more than the key, is kept by deleting before inserting.
        let follows_key = |index: &Index| {
            places(index).is_some_and(|places| {
                key.iter().all(|column| places.contains(column))
                    || index.finds_rows && places.iter().all(|column| key.contains(column))
            })
        };
        let constrained = found.indexes.iter().any(|index| index.exclusion || index.unique && !follows_key(index));
        let indexed = found.indexes.iter().filter(|index| index.finds_rows).any(|index| {
            let first = index.columns.first().and_then(|name| place(name.as_deref()?));
            first.is_some_and(|first| key.is_empty() || key.contains(&first))
        });
        let is_key = |places: Vec<usize>| places.len() == key.len() && places.iter().all(|it| key.contains(it));
        let bears_guesses = !key.is_empty() && is_key(primary()) && !constrained && !found.triggered;
        if found.own_triggers {
            tracing::warn!("the triggers or rules of {name} act on the rows that are written to it");
        }

        let written: Vec<_> = (0..columns.len()).filter(|&index| !columns[index].generated).collect();
        let binary = written.iter().map(|&index| {
            let column = &columns[index];
            Binary::of(&table.columns[index].ty, if column.is_enum { "text" } else { &column.base })
                .filter(|_| !column.unquotes)
        });
        let unwritten = found.columns.iter().filter(|it| !it.generated && place(&it.name).is_none());
        Ok(Self {
            table: table.clone(),
            only: format!("{}{}", if found.kind == 'p' { "" } else { "ONLY " }, qualified(&name)),
            unwritten: unwritten.map(|column| ident(&column.name)).collect(),
            binary: binary.collect(),
            indexed,
            collapses: !key.is_empty() && !found.triggered,
            bears_guesses,
            constrained,
            triggered: found.triggered,
            cascaded: found.cascaded,
            referenced: found.referenced,
            upserts,
            sparse: server.takes_records,
            statements: Statements::default(),
            name,
            columns,
            written,
            key,
        })
    }

    pub(super) fn is_for(&self, table: &Arc<Table>) -> bool {
        Arc::ptr_eq(&self.table, table) || self.table == *table
    }
}

impl Destination for Plan {
    fn key(&self) -> &[usize] {
        &self.key
    }

    fn written(&self) -> &[usize] {
        &self.written
    }

    fn upserts(&self) -> bool {
        self.upserts
    }

    fn sparse(&self) -> bool {
        self.sparse
    }

    fn cascaded(&self) -> bool {
        self.cascaded
    }
}

impl Column {
    /// A value as the target reads it.
    #[inline]
    pub(super) fn text<'t>(&self, text: &'t str) -> Cow<'t, str> {
        if self.unquotes {
            return JsonRows::unquoted(text);
        }
        self.point.as_ref().map_or(Cow::Borrowed(text), |point| text.replace('.', point).into())
    }
}

/// The scale of money, and how many arrays it is inside.
fn money(ty: &Type) -> Option<(u8, u32)> {
    match ty {
        &Type::Money { scale } => Some((scale, 0)),
        Type::Array { element, .. } => money(element).map(|(scale, depth)| (scale, depth + 1)),
        _ => None,
    }
}

/// A decimal point that passes through `depth` array literals, in which a comma would end the element.
fn escaped(point: &str, depth: u32) -> String {
    "\\".repeat((1 << depth) - 1) + point
}

fn query(name: &TableName) -> String {
    let fires = "IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END)";
    format!(
        "WITH RECURSIVE root AS (SELECT oid, relkind FROM pg_class WHERE oid = to_regclass({})),
        tree(oid) AS (SELECT oid FROM root
            UNION SELECT i.inhrelid FROM tree JOIN pg_inherits i ON i.inhparent = tree.oid, root WHERE relkind = 'p'),
        firing AS (SELECT tgisinternal AS internal, tgconstraint FROM pg_trigger
                WHERE tgrelid = ANY(ARRAY(SELECT oid FROM tree)) AND tgenabled {fires}
            UNION ALL SELECT false, 0 FROM pg_rewrite
                WHERE ev_class = ANY(ARRAY(SELECT oid FROM tree)) AND ev_enabled {fires}),
        btree AS (SELECT i.* FROM root JOIN pg_index i ON i.indrelid = root.oid JOIN pg_class c ON c.oid = i.indexrelid
            WHERE i.indisvalid AND i.indpred IS NULL AND c.relam = (SELECT oid FROM pg_am WHERE amname = 'btree')),
        typed AS (SELECT attnum, atttypid AS type FROM root JOIN pg_attribute ON attrelid = root.oid
                WHERE attnum > 0 AND NOT attisdropped
            UNION ALL SELECT attnum, typbasetype FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd')
        SELECT relkind AS kind,
            ARRAY(SELECT json_build_object('name', attname, 'declared', format_type(atttypid, atttypmod),
                    'base', format_type(t.oid, -1), 'domain', t.oid <> atttypid, 'is_enum', typtype = 'e',
                    'generated', attgenerated <> '', 'always', attidentity = 'a',
                    'has_default', atthasdef OR attidentity <> '' OR t.oid <> atttypid,
                    'equals', (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                        FROM btree, unnest(indkey::int2[], indclass::oid[]) k(number, class)
                        JOIN pg_opclass c ON c.oid = k.class
                        JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy)
                            = (opcfamily, opcintype, opcintype, 3)
                        JOIN pg_operator o ON o.oid = amopopr
                        WHERE k.number = attnum ORDER BY indisprimary DESC, indisunique DESC LIMIT 1))
                FROM typed JOIN pg_attribute USING (attnum) JOIN pg_type t ON t.oid = type
                WHERE attrelid = root.oid AND typtype <> 'd' ORDER BY attnum) AS columns,
            ARRAY(SELECT json_build_object('unique', indisunique, 'exclusion', indisexclusion,
                    'primary', indisprimary AND indimmediate AND indrelid = root.oid,
                    'finds_rows', indexrelid IN (SELECT indexrelid FROM btree),
                    'columns', ARRAY(SELECT attname FROM unnest(indkey::int2[]) WITH ORDINALITY k(number, place)
                        LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number
                        WHERE place <= indnkeyatts ORDER BY place))
                FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                WHERE indrelid = ANY(ARRAY(SELECT oid FROM tree)) AND (indrelid = root.oid OR NOT c.relispartition)
            ) AS indexes,
            EXISTS (SELECT FROM firing) AS triggered, EXISTS (SELECT FROM firing WHERE NOT internal) AS own_triggers,
            EXISTS (SELECT FROM firing JOIN pg_constraint c ON c.oid = tgconstraint
                WHERE contype = 'f' AND conrelid IN (SELECT oid FROM tree)
                    AND NOT (confupdtype IN ('a', 'r') AND confdeltype IN ('a', 'r'))) AS cascaded,
            EXISTS (SELECT FROM pg_constraint WHERE confrelid = root.oid AND conrelid <> root.oid) AS referenced
        FROM root",
        literal(&qualified(name))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_comma_does_not_split_an_array_element() {
        assert_eq!([0, 1, 2].map(|depth| escaped(",", depth)), [",", r"\,", r"\\\,"]);
    }
}
