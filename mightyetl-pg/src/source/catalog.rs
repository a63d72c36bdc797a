//! Reads from the server's catalog what the selected tables are like.

use std::collections::{BTreeMap, HashMap};

use mightyetl_core::structure::{Numbering, Structure};
use mightyetl_core::{Result, TableName, Type};
use serde::Deserialize;
use tokio_postgres::Client;

use super::Mode;
use super::publication::{self, Publication};
use super::session::{Session, log_end, oid_array, select};
use super::types::Types;
use crate::sql::literal;
pub(super) use crate::sql::qualified;

/// The selected tables at one moment.
#[derive(Debug)]
pub(super) struct Survey {
    /// It reflects at least the transactions that committed before this place in the log.
    pub(super) lsn: u64,
    pub(super) tables: BTreeMap<TableName, Definition>,
    /// The indexes of the rules that name a table that is not there.
    pub(super) missing: Vec<usize>,
    pub(super) publication: Option<Publication>,
}

impl Survey {
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        (&self.tables, &self.missing, &self.publication) == (&other.tables, &other.missing, &other.publication)
    }

    /// Whether the publication is one that the pipeline did not make, and leaves as it is.
    pub(super) fn is_foreign(&self) -> bool {
        self.publication.as_ref().is_some_and(|publication| !publication.notes.made && !publication.extended)
    }

    /// Whether the publication is another's, to which the pipeline adds tables.
    pub(super) fn is_extended(&self) -> bool {
        self.publication.as_ref().is_some_and(|publication| publication.extended)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Definition {
    pub(super) oid: u32,
    #[serde(flatten)]
    pub(super) name: TableName,
    pub(super) partitioned: bool,
    pub(super) identity: Identity,
    pub(super) attributes: Vec<Attribute>,
    /// The highest number that a column of it has had.
    pub(super) last_number: i16,
    /// Unique indexes that could identify a row, the primary key first.
    pub(super) keys: Vec<Key>,
    /// The tables that store its rows: its partitions, or else itself.
    pub(super) leaves: Vec<Leaf>,
    pub(super) structure: Structure,
    pub(super) owned: bool,
    /// Whether row-level security hides rows from this user.
    pub(super) row_security: bool,
    /// The index of the rule that selects it.
    #[serde(skip)]
    pub(super) rule: usize,
    #[serde(skip)]
    pub(super) published: Option<Published>,
}

/// What the log holds of an old row.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) enum Identity {
    #[serde(rename = "d")]
    PrimaryKey,
    #[serde(rename = "i")]
    Index,
    #[serde(rename = "f")]
    Full,
    #[serde(rename = "n")]
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Attribute {
    pub(super) number: i16,
    pub(super) name: String,
    pub(super) type_oid: u32,
    pub(super) modifier: i32,
    pub(super) declared_type: String,
    pub(super) nullable: bool,
    pub(super) default: Option<String>,
    /// What rows that were stored before it was added read as.
    pub(super) backfill: Option<String>,
    /// `s` for a stored generated column, `v` for a virtual one.
    pub(super) generated: Option<char>,
    pub(super) collation: Option<String>,
    pub(super) numbering: Option<Numbering>,
    pub(super) readable: bool,
    /// The transaction that last altered it.
    pub(super) version: String,
    #[serde(skip, default = "unresolved")]
    pub(super) ty: Type,
}

fn unresolved() -> Type {
    Type::Text
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Key {
    pub(super) name: String,
    pub(super) columns: Vec<String>,
    pub(super) primary: bool,
    pub(super) identity: bool,
    /// Whether the built-in `<` and ORDER BY agree on it, so that a copy can go by ranges of it.
    pub(super) ordered: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Leaf {
    pub(super) oid: u32,
    #[serde(flatten)]
    pub(super) name: TableName,
    /// Changes when the table is emptied or rewritten.
    pub(super) file: u32,
    pub(super) logged: bool,
    pub(super) identity: Identity,
    /// Whether updates and deletes stay allowed once it is published.
    pub(super) identifiable: bool,
    /// The transaction that attached it as a partition, if that one also created it.
    pub(super) born_attached: Option<String>,
}

/// What the publication sends of a table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Published {
    pub(super) columns: Option<Vec<String>>,
    pub(super) filter: Option<String>,
}

impl Definition {
    pub(super) fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    /// The index whose columns the log holds of an old row.
    pub(super) fn identity_key(&self) -> Option<&Key> {
        self.keys.iter().find(|key| match self.identity {
            Identity::PrimaryKey => key.primary,
            Identity::Index => key.identity,
            Identity::Full | Identity::Nothing => false,
        })
    }

    /// What identifies a row to the targets: the primary key, unless the log does not say which value a row had.
    pub(super) fn key(&self, mode: Mode) -> Option<&Key> {
        let first = self.keys.first()?;
        let logged = self.identity_key().filter(|_| mode != Mode::Copy);
        Some(logged.filter(|logged| !first.columns.iter().all(|name| logged.columns.contains(name))).unwrap_or(first))
    }

    pub(super) fn key_columns(&self, mode: Mode) -> &[String] {
        self.key(mode).map_or(&[], |key| &key.columns)
    }

    pub(super) fn logs_whole_rows(&self) -> bool {
        self.leaves.iter().all(|leaf| leaf.identity == Identity::Full)
    }

    /// The table in a FROM clause. Children by inheritance stream under their own names, so they are left out.
    pub(super) fn in_from(&self) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, qualified(&self.name))
    }
}

#[derive(Deserialize)]
struct Listed {
    oid: u32,
    #[serde(flatten)]
    name: TableName,
    /// Partitions and the tables of extensions are read only when they are named.
    by_pattern: bool,
    /// For a partition that stores rows, the table at the top of its tree.
    root: Option<u32>,
    logged: bool,
}

pub(super) async fn survey(client: &Client, session: &Session) -> Result<Survey> {
    let listed = "SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relpersistence = 'p' AS logged,
            NOT c.relispartition AND NOT EXISTS (SELECT FROM pg_depend d
                WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype = 'e') AS by_pattern,
            CASE WHEN c.relispartition AND c.relkind = 'r' THEN pg_partition_root(c.oid)::oid::int8 END AS root
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't'
            AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'mightyetl')";
    let (lsn, listed) = (log_end(client).await?, select::<Listed>(client, listed).await?);
    let follows = session.config.mode != Mode::Copy;

    let rule_of = |table: &Listed| {
        Some((table.oid, session.selection.pattern_for(&table.name).filter(|_| table.logged || !follows)?))
    };
    let mut rules: HashMap<u32, usize> = listed.iter().filter(|table| table.by_pattern).filter_map(rule_of).collect();
    let mut missing = Vec::new();
    for (index, rule) in session.selection.rules.iter().enumerate().rev().filter(|(_, rule)| rule.is_name()) {
        match rule.pattern.pick(&listed, |table| &table.name) {
            Some(table) => _ = rules.insert(table.oid, index),
            None => missing.insert(0, index),
        }
    }
    if !session.config.match_tables.is_empty() {
        let is_alone = |table: &&Listed| table.root.is_some_and(|root| !rules.contains_key(&root));
        for (oid, rule) in listed.iter().filter(is_alone).filter_map(rule_of).collect::<Vec<_>>() {
            rules.entry(oid).or_insert(rule);
        }
    }

    let mut tables = define(client, session, rules.keys().copied()).await?;
    tables.iter_mut().for_each(|table| table.rule = rules[&table.oid]);
    let publication = if follows { publication::find(client, session).await? } else { None };
    if let Some(publication) = &publication {
        let published = published(client, session).await?;
        for table in &mut tables {
            // Without `publish_via_partition_root` each partition is published by itself, and all must be, alike.
            let mut leaves = table.leaves.iter().map(|leaf| published.get(&leaf.name));
            let first = leaves.next().unwrap_or(Some(&Published { columns: None, filter: None }));
            let by_leaves = first.filter(|_| !publication.via_root && leaves.all(|other| other == first));
            table.published = published.get(&table.name).or(by_leaves).cloned();
        }
    }
    Ok(Survey {
        lsn,
        tables: tables.into_iter().map(|table| (table.name.clone(), table)).collect(),
        missing,
        publication,
    })
}

/// A [`Structure`] of the table `c`, without its types. What is dropped while this runs prints as null, and is left out.
const STRUCTURE: &str = "json_build_object('types', '[]'::json,
    'generated', ARRAY(SELECT to_json(g) FROM (
        SELECT a.attnum AS id, a.attname AS name, format_type(a.atttypid, a.atttypmod) AS declared_type,
            pg_get_expr(d.adbin, c.oid) AS expression
        FROM pg_attribute a JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
        WHERE a.attrelid = c.oid AND a.attgenerated <> '' AND NOT a.attisdropped ORDER BY a.attnum) g
        WHERE expression IS NOT NULL),
    'indexes', ARRAY(SELECT json_build_object('name', x.relname, 'unique', i.indisunique, 'definition',
            substr(printed, strpos(printed, named || ' USING ') + length(named) + 1))
        FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid, pg_get_indexdef(x.oid) printed,
            format(' %I.%I', n.nspname, c.relname) named
        WHERE i.indrelid = c.oid AND i.indisvalid AND strpos(printed, named || ' USING ') > 0 AND NOT EXISTS (
            SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = x.oid AND contype <> 'f')
        ORDER BY x.relname),
    'constraints', ARRAY(SELECT json_build_object('name', conname, 'indexed', contype IN ('p', 'u', 'x'),
            'definition', printed)
        FROM pg_constraint k, pg_get_constraintdef(k.oid) printed
        WHERE conrelid = c.oid AND contype IN ('p', 'u', 'x', 'c', 'f') AND (conparentid = 0 OR c.relispartition)
            AND printed IS NOT NULL
        ORDER BY conname))";

/// Describes those of these tables that exist.
pub(super) async fn define(
    client: &Client,
    session: &Session,
    oids: impl IntoIterator<Item = u32>,
) -> Result<Vec<Definition>> {
    let query = format!(
        "SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relkind = 'p' AS partitioned,
            c.relreplident AS identity, c.relnatts AS last_number, pg_has_role(c.relowner, 'USAGE') IS TRUE AS owned,
            row_security_active(c.oid) AS row_security, {STRUCTURE} AS structure,
            ARRAY(SELECT json_build_object(
                    'number', a.attnum, 'name', a.attname, 'type_oid', a.atttypid::int8, 'modifier', a.atttypmod,
                    'declared_type', format_type(a.atttypid, a.atttypmod), 'nullable', NOT a.attnotnull,
                    'default', CASE WHEN a.attgenerated = '' THEN pg_get_expr(d.adbin, 0) END,
                    'backfill', (SELECT array_to_string(m.attmissingval, '') FROM pg_attribute m
                        WHERE m.attrelid = coalesce(oldest.leaf, c.oid) AND m.attname = a.attname AND m.atthasmissing),
                    'collation', CASE WHEN a.attcollation <> (SELECT typcollation FROM pg_type WHERE oid = a.atttypid)
                        THEN (SELECT format('%s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                            WHERE oid = a.attcollation) END,
                    'numbering', CASE WHEN a.attidentity = 'a' THEN 'always' WHEN a.attidentity = 'd' THEN 'by_default'
                        WHEN a.attnotnull AND a.attgenerated = '' AND a.atttypid = ANY('{{int2,int4,int8}}'::regtype[])
                            AND CASE WHEN a.attgenerated = '' THEN pg_get_expr(d.adbin, 0) LIKE 'nextval(%)' END
                            AND EXISTS (SELECT FROM pg_depend s JOIN pg_sequence ON seqrelid = s.objid
                                WHERE s.refclassid = 'pg_class'::regclass AND s.refobjid = c.oid
                                    AND s.refobjsubid = a.attnum AND s.classid = 'pg_class'::regclass)
                        THEN 'by_default' END,
                    'generated', nullif(a.attgenerated::text, ''), 'version', a.xmin::text,
                    'readable', (has_schema_privilege(n.oid, 'USAGE')
                        AND has_column_privilege(c.oid, a.attnum, 'SELECT')) IS NOT FALSE)
                FROM pg_attribute a LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
                WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum) AS attributes,
            ARRAY(SELECT json_build_object('name', (SELECT relname FROM pg_class WHERE oid = i.indexrelid),
                    'columns', k.columns, 'primary', i.indisprimary,
                    'identity', i.indisreplident, 'ordered', k.ordered)
                FROM pg_index i, LATERAL (
                    SELECT array_agg(a.attname ORDER BY place) AS columns, bool_and(a.attnotnull) AS required,
                        bool_and(o.opcdefault AND o.opcnamespace = 'pg_catalog'::regnamespace
                            AND (o.opcname <> 'enum_ops' OR t.typtype = 'e')) AS ordered
                    FROM generate_series(0, i.indnkeyatts - 1) place
                    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[place]
                    JOIN pg_type t ON t.oid = a.atttypid JOIN pg_opclass o ON o.oid = i.indclass[place]) k
                WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indimmediate
                    AND i.indpred IS NULL AND i.indexprs IS NULL AND k.required
                ORDER BY NOT i.indisprimary, k.columns) AS keys,
            ARRAY(WITH RECURSIVE tree(oid, born, attached) AS (
                    SELECT c.oid, true, NULL::text
                    UNION ALL
                    SELECT p.oid, tree.born AND h.xmin = t.xmin, h.xmin::text FROM tree
                    JOIN pg_inherits h ON h.inhparent = tree.oid
                    JOIN pg_class p ON p.oid = h.inhrelid AND p.relispartition JOIN pg_type t ON t.oid = p.reltype)
                SELECT json_build_object('oid', l.oid::int8, 'schema', s.nspname, 'name', l.relname,
                    'file', l.relfilenode::int8, 'logged', l.relpersistence = 'p' AND l.relkind = 'r',
                    'identity', l.relreplident, 'born_attached', CASE WHEN tree.born THEN tree.attached END,
                    'identifiable', l.relreplident = 'f' OR EXISTS (SELECT FROM pg_index i
                        WHERE i.indrelid = l.oid AND i.indisvalid AND i.indimmediate
                            AND CASE l.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END))
                FROM tree JOIN pg_class l USING (oid) JOIN pg_namespace s ON s.oid = l.relnamespace
                WHERE l.relkind <> 'p' ORDER BY l.oid) AS leaves
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
            LATERAL (WITH RECURSIVE tree(oid) AS (
                    SELECT c.oid WHERE c.relkind = 'p' UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = oid)
                SELECT min(oid) AS leaf FROM tree WHERE EXISTS (
                    SELECT FROM pg_attribute m WHERE m.attrelid = tree.oid AND m.atthasmissing)) oldest
        WHERE c.oid = ANY({})",
        oid_array(oids)
    );
    let mut tables: Vec<Definition> = select(client, &query).await?;
    let type_oids: Vec<_> = tables.iter().flat_map(|table| &table.attributes).map(|column| column.type_oid).collect();
    let types = Types::load(client, type_oids, session.server.money_scale).await?;
    for table in &mut tables {
        table.structure.key_name = table.key(session.config.mode).map(|key| key.name.clone());
        for attribute in &mut table.attributes {
            attribute.ty = types.resolve(attribute.type_oid, attribute.modifier);
            types.add_user_types(attribute.type_oid, &mut table.structure.types);
        }
    }
    Ok(tables)
}

async fn published(client: &Client, session: &Session) -> Result<HashMap<TableName, Published>> {
    #[derive(Deserialize)]
    struct Row {
        #[serde(flatten)]
        name: TableName,
        #[serde(flatten)]
        published: Published,
    }
    let limits = if session.server.version >= 15 { ", attnames AS columns, rowfilter AS filter" } else { "" };
    let query = format!(
        "SELECT schemaname AS schema, tablename AS name{limits} FROM pg_publication_tables WHERE pubname = {}",
        literal(&session.publication)
    );
    let mut rows: Vec<Row> = select(client, &query).await?;
    rows.iter_mut().flat_map(|row| &mut row.published.columns).for_each(|columns| columns.sort());
    Ok(rows.into_iter().map(|row| (row.name, row.published)).collect())
}

/// The partitioned tables that a table is part of, nearest first.
pub(super) async fn ancestors(client: &Client, oid: u32) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    struct Ancestor {
        oid: u32,
    }
    let query = format!("SELECT relid::oid::int8 AS oid FROM pg_partition_ancestors({oid}::oid::regclass)");
    Ok(select::<Ancestor>(client, &query).await?.into_iter().map(|ancestor| ancestor.oid).collect())
}
