//! A table's rows as checksums, computed in the server. The source and the target share all of it.

mod describe;
mod numbering;
mod source;
mod target;

use std::collections::{BTreeMap, HashMap};

use mightyetl_core::proof::{Checksum, Digest, Form, Key, KeyRange, Layout, Rows, Selection, Terms};
use mightyetl_core::{Error, Result, Table, TableName, async_trait};
use serde::Deserialize;
use tokio_postgres::Client;

use self::describe::{Field, Stored};
pub(crate) use self::target::Replica;
use crate::ranges;
use crate::sql::{ident, literal, select};

/// How many characters name a row that has no key.
const ROW_LABEL: usize = 200;

/// The rows that one database has of a source's table.
pub(crate) struct PgRows<'a> {
    client: &'a Client,
    table: &'a Table,
    stored: Stored,
    filter: &'a str,
}

impl<'a> PgRows<'a> {
    /// The columns of `table` in the table `name`, for the rows that meet `filter`.
    pub(crate) async fn open(client: &'a Client, name: &TableName, table: &'a Table, filter: &'a str) -> Result<Self> {
        Ok(Self { client, table, stored: describe::stored(client, name, table).await?, filter })
    }

    fn key(&self) -> impl Iterator<Item = &Field> {
        self.table.key.iter().map(|&index| &self.stored.fields[index])
    }

    fn key_list(&self) -> String {
        list(self.key().map(|field| ident(&field.name)))
    }

    /// The table in a FROM clause, less any children by inheritance.
    fn from(&self) -> String {
        format!("{}{}", if self.stored.partitioned { "" } else { "ONLY " }, self.stored.name)
    }

    /// The FROM and WHERE clauses for the rows that meet further `conditions`.
    fn clauses(&self, conditions: &str) -> String {
        format!("FROM {} t WHERE ({}\n){conditions}", self.from(), self.filter)
    }

    fn values(&self, terms: &Terms, columns: impl IntoIterator<Item = usize>) -> impl Iterator<Item = String> {
        columns.into_iter().map(|index| self.stored.fields[index].in_form(terms.forms[index]))
    }

    /// A record's text tells NULL from the empty string, and one cell from the next.
    fn row_text(&self, terms: &Terms) -> String {
        format!("ROW({})::text", list(self.values(terms, 0..self.table.columns.len())))
    }

    fn id(&self, terms: &Terms) -> String {
        match self.table.key.is_empty() {
            true => hash(&self.row_text(terms)),
            false => hash(&format!("ROW({})::text", list(self.values(terms, self.table.key.iter().copied())))),
        }
    }

    fn bucket(&self, terms: &Terms, count: u32) -> String {
        format!("({} & {}) % {count}", self.id(terms), i64::MAX)
    }

    fn in_range(&self, range: KeyRange<'_>) -> String {
        let types: Vec<_> = self.key().filter_map(|field| field.lookup_type.as_deref()).collect();
        ranges::conditions(&self.key_list(), &types, range.after, range.last)
    }

    /// The id decides, as the server may take keys for equal that are not the same. The key lets it use an index.
    fn among(&self, terms: &Terms, keys: &[(i64, &Key)]) -> String {
        let ids = list(keys.iter().map(|(id, _)| id.to_string()));
        let by_id = format!(" AND {} IN (SELECT unnest('{{{ids}}}'::int8[]))", self.id(terms));
        if !terms.by_key {
            return by_id;
        }
        let columns = self.key().enumerate().map(|(place, field)| {
            let texts = list(keys.iter().map(|(_, key)| literal(&key[place])));
            format!("unnest(ARRAY[{texts}]::text[])::{}", field.lookup_type.as_deref().unwrap_or("text"))
        });
        format!(" AND ({}) IN (SELECT {}){by_id}", self.key_list(), list(columns))
    }
}

#[async_trait]
impl Rows for PgRows<'_> {
    fn layout(&self) -> Layout {
        // A condition on the key would pass over a row that has NULL in it.
        let key_types = self.key().map(|field| {
            let ty = field.lookup_type.as_ref().filter(|_| !field.nullable)?;
            Some(format!("{ty} {:?}", field.labels))
        });
        let is_indexed = self.key().next().is_some_and(|first| first.leads_index);
        Layout {
            columns: self.stored.fields.iter().map(|field| (field.declared_type.clone(), field.form())).collect(),
            key_types: key_types.collect::<Option<Vec<_>>>().filter(|types| !types.is_empty()).map(list),
            key_order: is_indexed.then(|| list(self.key().map(|field| field.collation.clone().unwrap_or_default()))),
        }
    }

    async fn checksums(&self, terms: &Terms, range: KeyRange<'_>, buckets: u32) -> Result<BTreeMap<u32, Checksum>> {
        #[derive(Deserialize)]
        struct Bucket {
            bucket: u32,
            rows: u64,
            sum: i128,
        }
        let (bucket, grouping) =
            if buckets > 1 { (self.bucket(terms, buckets), " GROUP BY 1") } else { ("0".into(), "") };
        let query = format!(
            "SELECT {bucket} AS bucket, count(*) AS rows, coalesce(sum({}), 0) AS sum {}{grouping}",
            hash(&self.row_text(terms)),
            self.clauses(&self.in_range(range))
        );
        let found = select::<Bucket>(self.client, &query).await?.into_iter().filter(|found| found.rows > 0);
        Ok(found.map(|Bucket { bucket, rows, sum }| (bucket, Checksum { rows, sum })).collect())
    }

    async fn digests(&self, terms: &Terms, selection: Selection<'_>) -> Result<HashMap<i64, Digest>> {
        #[derive(Deserialize)]
        struct Group {
            id: i64,
            key: Key,
            rows: u64,
            sum: i128,
            version: i128,
            cells: Vec<Option<String>>,
        }
        let conditions = match selection {
            Selection::Buckets(range, buckets, count) => {
                let (bucket, wanted) = (self.bucket(terms, count), list(buckets.iter().map(u32::to_string)));
                format!("{} AND {bucket} IN (SELECT unnest('{{{wanted}}}'::int8[]))", self.in_range(range))
            }
            Selection::Keys(keys) | Selection::Values(keys) => self.among(terms, keys),
        };
        let key = match self.table.key.is_empty() {
            true => format!("left({}, {ROW_LABEL})", self.row_text(terms)),
            false => list(self.values(terms, self.table.key.iter().copied()).map(|value| printed(&value))),
        };
        // IS NULL would also hold for a composite value whose fields are all NULL.
        let cells = self.stored.fields.iter().filter(|_| matches!(selection, Selection::Values(_))).map(|field| {
            let value = field.in_form(Form::Exact);
            format!("CASE WHEN num_nulls({value}) = 0 THEN {} END", printed(&value))
        });
        let query = format!(
            "SELECT {} AS id, min(ARRAY[{key}] COLLATE \"C\") AS key, count(*) AS rows, sum({}) AS sum,
                sum({VERSION}) AS version, min(ARRAY[{}]::text[] COLLATE \"C\") AS cells {} GROUP BY 1",
            self.id(terms),
            hash(&self.row_text(terms)),
            list(cells),
            self.clauses(&conditions)
        );
        let groups = select::<Group>(self.client, &query).await?.into_iter();
        let digest = |Group { id, key, rows, sum, version, cells }| {
            (id, Digest { key, checksum: Checksum { rows, sum }, version, values: cells })
        };
        Ok(groups.map(digest).collect())
    }
}

/// The transaction that wrote a row. Vacuuming and freezing leave it as it is.
const VERSION: &str = "t.xmin::text::int8";

/// The same in every version, encoding and byte order, which the server's own hash functions are not.
fn hash(text: &str) -> String {
    format!("('x' || encode(substr(sha256(convert_to({text}, 'UTF8')), 1, 8), 'hex'))::bit(64)::int8")
}

/// A value as its type prints it, which is not always what a cast to text gives.
fn printed(value: &str) -> String {
    format!("(concat({value}) COLLATE \"C\")")
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn lacks(what: String) -> Error {
    Error::fatal(format!("there is no {what}"))
}
