//! Decides which table a relation in the log is, and under which schema its rows are delivered.
//!
//! The log's own description of a relation says which columns its rows have. The catalog, which may be far ahead of
//! the log, only adds what that description lacks, and only where the two agree.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mightyetl_core::copy::{Stage, announced};
use mightyetl_core::value::{Token, array};
use mightyetl_core::{Error, Result, Resume, TableName, Type};
use serde::Deserialize;

use crate::pgoutput::{Field, Relation, RelationColumn, Tuple};
use crate::source::catalog::{self, Attribute, Definition, Survey};
use crate::source::ledger::{Entry, Ledger};
use crate::source::session::{Session, select};
use crate::source::shape::{Shape, innermost};
use crate::source::types::Types;

/// The number of a column that the catalog no longer has under its name.
const UNKNOWN: i16 = 0;

/// A table that is being streamed.
pub(super) struct Tracked {
    pub(super) name: TableName,
    pub(super) entry: Entry,
    /// The fingerprint of the schema that the targets were last told of.
    pub(super) announced: Option<u64>,
    pub(super) last_commit: Option<u64>,
}

/// How the rows of one relation become rows of a tracked table.
pub(super) struct Route {
    /// The table's index in [`Router::tables`].
    pub(super) table: usize,
    pub(super) shape: Shape,
    /// How many fields the relation's tuples have.
    pub(super) width: usize,
    /// The field for each column, unless they are all, in order.
    pub(super) pick: Option<Vec<usize>>,
    /// For a partitioned table, whether old rows are whole. Their tag reflects the root, and not the partition.
    pub(super) whole_old_rows: Option<bool>,
    /// The columns that hold enums.
    enums: Vec<usize>,
    /// The definition reflects the transactions that committed before this.
    known_at: u64,
}

impl Route {
    /// Whether a row has an enum label that its definition lacks. The log says nothing when a label is added.
    #[inline]
    pub(super) fn is_outdated_by(&self, row: Tuple<'_>, commit: u64) -> bool {
        let unknown = |&column: &usize| {
            let field = row.iter().nth(self.pick.as_ref().map_or(column, |pick| pick[column]));
            let Some(Field::Text(text)) = field else { return false };
            !knows_labels(&self.shape.schema.table.columns[column].ty, &String::from_utf8_lossy(text))
        };
        !self.enums.is_empty() && commit >= self.known_at && self.enums.iter().any(unknown)
    }
}

fn knows_labels(ty: &Type, text: &str) -> bool {
    match ty {
        Type::Enum { labels } => labels.iter().any(|label| label == text),
        Type::Array { element, delimiter } => array(text, *delimiter).flatten().all(|token| match token {
            Token::Element(text) => knows_labels(element, &text),
            _ => true,
        }),
        _ => true,
    }
}

#[derive(Default)]
pub(super) struct Router {
    pub(super) tables: Vec<Tracked>,
    /// `None` for a relation that is not streamed.
    pub(super) routes: BTreeMap<u32, Option<Route>>,
    pub(super) truncated: BTreeSet<TableName>,
    /// Each with the commit LSN of the transaction that brought it.
    relations: BTreeMap<u32, (Relation, u64)>,
    survey: Option<Arc<Survey>>,
}

impl Router {
    pub(super) fn track(&mut self, ledger: &Ledger, survey: &Arc<Survey>, held: &Resume) {
        let streamed =
            ledger.tables.iter().filter(|(_, entry)| matches!(entry.stage, Stage::Live | Stage::Joining { .. }));
        let tracked = streamed.map(|(name, entry)| Tracked {
            name: name.clone(),
            entry: entry.clone(),
            announced: announced(held, name),
            last_commit: self.last_commit(name),
        });
        self.tables = tracked.collect();
        self.survey = Some(survey.clone());
        self.routes.clear();
    }

    pub(super) fn last_commit(&self, table: &TableName) -> Option<u64> {
        self.tables[self.tables.binary_search_by(|tracked| tracked.name.cmp(table)).ok()?].last_commit
    }

    pub(super) fn forget_relations(&mut self) {
        self.relations.clear();
        self.routes.clear();
    }

    /// The server describes a relation again after any change to it, also one that only the catalog shows.
    pub(super) fn define(&mut self, relation: &Relation, commit: u64) {
        self.relations.insert(relation.oid, (relation.clone(), commit));
        self.routes.remove(&relation.oid);
    }

    /// Has a relation described anew, from a catalog that reflects the transaction at `commit`.
    pub(super) fn outdate(&mut self, oid: u32, commit: u64) {
        self.relations.entry(oid).and_modify(|(_, brought)| *brought = commit);
        self.routes.remove(&oid);
    }

    /// Works out the route of a relation that has none.
    pub(super) async fn describe(&mut self, session: &Session, oid: u32) -> Result<()> {
        let undescribed = || Error::fatal(format!("the server sent a change of relation {oid} without describing it"));
        let (relation, commit) = self.relations.get(&oid).ok_or_else(undescribed)?;
        let owner = |oid: u32| {
            let footprints = || self.tables.iter().map(|tracked| &tracked.entry.footprint);
            footprints()
                .position(|it| it.oid == oid)
                .or_else(|| footprints().position(|it| it.files.contains_key(&oid)))
        };
        let table = match owner(oid) {
            Some(table) => Some(table),
            None => catalog::ancestors(&session.sql, oid).await?.into_iter().find_map(owner),
        };
        let route = match table {
            Some(table) => Some(self.route(session, table, relation, *commit).await?),
            None => None,
        };
        self.routes.insert(oid, route);
        Ok(())
    }

    async fn route(&self, session: &Session, table: usize, relation: &Relation, commit: u64) -> Result<Route> {
        let Tracked { name, entry, .. } = &self.tables[table];
        let root = entry.footprint.oid;
        let surveyed = self.survey.as_ref().filter(|survey| survey.lsn > commit);
        let surveyed = surveyed.and_then(|survey| survey.tables.get(name)).filter(|definition| definition.oid == root);
        let (definition, known_at) = match surveyed.zip(self.survey.as_ref()) {
            Some((definition, survey)) => (Some(definition.clone()), survey.lsn),
            None => (catalog::define(&session.sql, session, [root]).await?.pop(), commit.saturating_add(1)),
        };

        let wanted = session.selection.rule_for(name).and_then(|rule| rule.tables.columns.as_ref());
        let mut fields = Vec::new();
        for (index, column) in relation.columns.iter().enumerate() {
            if wanted.is_none_or(|wanted| wanted.contains(&column.name)) {
                let attribute = match definition.as_ref().and_then(|definition| definition.attribute(&column.name)) {
                    Some(now) if (now.type_oid, now.modifier) == (column.type_oid, column.type_modifier) => now.clone(),
                    now => as_logged(session, relation, column, now).await?,
                };
                fields.push((index, attribute));
            }
        }
        if relation.oid != root {
            // A partition may have its columns in another order than its root.
            fields.sort_by_key(|(_, attribute)| (attribute.number == UNKNOWN, attribute.number));
        }
        if !fields.iter().map(|(_, attribute)| attribute.number).filter(|&number| number != UNKNOWN).is_sorted() {
            // Names have since passed from one column to another, so they do not tell which column is which.
            fields.iter_mut().for_each(|(_, attribute)| attribute.number = UNKNOWN);
        }
        let structure = definition.as_ref().map(|definition| definition.structure.clone()).unwrap_or_default();
        let current = definition.as_ref().map(|definition| definition.key_columns(session.config.mode));
        let key = key(relation, current, &entry.key);
        let (pick, attributes): (Vec<_>, Vec<_>) = fields.iter().map(|(index, attribute)| (*index, attribute)).unzip();
        let width = relation.columns.len();
        let via_root = definition.as_ref().filter(|definition| definition.partitioned && relation.oid == root);
        Ok(Route {
            table,
            shape: Shape::new(session, name, &attributes, &key, structure)?,
            enums: (0..attributes.len())
                .filter(|&index| matches!(innermost(&attributes[index].ty), Type::Enum { .. }))
                .collect(),
            known_at,
            width,
            pick: Some(pick).filter(|pick| !pick.iter().copied().eq(0..width)),
            whole_old_rows: via_root.map(Definition::logs_whole_rows),
        })
    }
}

/// A column that the catalog no longer has as it was.
async fn as_logged(
    session: &Session,
    relation: &Relation,
    column: &RelationColumn,
    now: Option<&Attribute>,
) -> Result<Attribute> {
    #[derive(Deserialize)]
    struct Declared {
        name: String,
    }
    let (type_oid, modifier) = (column.type_oid, column.type_modifier);
    let declared = format!("SELECT format_type(oid, {modifier}) AS name FROM pg_type WHERE oid = {type_oid}");
    let declared = select::<Declared>(&session.sql, &declared).await?.pop();
    Ok(Attribute {
        number: now.map_or(UNKNOWN, |now| now.number),
        name: column.name.clone(),
        type_oid,
        modifier,
        declared_type: declared.map_or("text".into(), |declared| declared.name),
        nullable: !column.in_identity || relation.identity == b'f',
        default: None,
        backfill: now.and_then(|now| now.backfill.clone()),
        collation: None,
        numbering: None,
        generated: None,
        readable: false,
        version: String::new(),
        ty: Types::load(&session.sql, [type_oid], session.server.money_scale).await?.resolve(type_oid, modifier),
    })
}

/// The key of a relation's rows, given the table's `current` key, if it still exists, and the one last `recorded`.
fn key(relation: &Relation, current: Option<&[String]>, recorded: &[String]) -> Vec<String> {
    let flagged = relation.columns.iter().filter(|column| column.in_identity);
    let flagged: Vec<_> = flagged.map(|column| column.name.clone()).collect();
    let has = |key: &&[String]| key.iter().all(|name| relation.columns.iter().any(|column| column.name == *name));
    let mut known = current.into_iter().chain([recorded]).filter(has);
    if relation.identity == b'f' || flagged.is_empty() {
        // The log does not say. If the key is changing, these rows may predate it or outlast it, and have none.
        let first = known.next().unwrap_or_default();
        return if known.all(|other| other == first) { first.to_vec() } else { Vec::new() };
    }
    // The log says which columns identify a row. The catalog adds their order, or a primary key among them.
    let fits = |key: &&[String]| {
        let whole = relation.identity != b'd' || key.len() == flagged.len();
        !key.is_empty() && whole && key.iter().all(|name| flagged.contains(name))
    };
    known.find(fits).map_or_else(|| flagged.clone(), <[_]>::to_vec)
}
