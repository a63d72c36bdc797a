//! Reads a table's rows out for a comparison. The source and the target share all of it.

mod describe;
mod numbering;
mod source;
mod target;

use std::pin::pin;

use futures_util::TryStreamExt;
use mightyetl_core::proof::{Key, Layout, Rows, Selection, Sink, Storage};
use mightyetl_core::{Error, Result, Table, TableName, async_trait};
use tokio_postgres::{Client, SimpleQueryMessage};

use self::describe::Stored;
pub(crate) use self::target::Replica;
use crate::error::from_sql;
use crate::sql::{ident, literal};

/// The rows that one database has of a source's table.
pub(crate) struct PgRows<'a> {
    client: &'a Client,
    table: &'a Table,
    stored: Stored,
    filter: &'a str,
    is_target: bool,
}

impl<'a> PgRows<'a> {
    /// The columns of `table` in the table `name`, for the rows that meet `filter`.
    pub(crate) async fn open(client: &'a Client, name: &TableName, table: &'a Table, filter: &'a str) -> Result<Self> {
        Ok(Self { client, table, stored: describe::stored(client, name, table).await?, filter, is_target: false })
    }

    /// The table in a FROM clause, less any children by inheritance.
    fn from(&self) -> String {
        format!("{}{}", if self.stored.partitioned { "" } else { "ONLY " }, self.stored.name)
    }

    /// The FROM and WHERE clauses for the rows that meet further `conditions`.
    fn clauses(&self, conditions: &str) -> String {
        format!("FROM {} t WHERE ({}\n){conditions}", self.from(), self.filter)
    }

    fn in_range(&self, column: usize, after: Option<&str>, last: Option<&str>) -> String {
        let field = &self.stored.fields[column];
        let bounds = [(">", after), ("<=", last)].into_iter().filter_map(|(comparison, bound)| {
            let bound = bound?;
            let ty = if field.can_hold(bound) { field.lookup_type.as_deref()? } else { "numeric" };
            Some(format!(" AND t.{} {comparison} {}::{ty}", ident(&field.name), literal(bound)))
        });
        bounds.collect()
    }

    fn among(&self, columns: &[usize], keys: &[&Key]) -> String {
        let fields = || columns.iter().map(|&column| &self.stored.fields[column]);
        let possible = |key: &&&Key| fields().zip(key.iter()).all(|(field, text)| field.can_hold(text));
        let keys: Vec<_> = keys.iter().filter(possible).collect();
        let values = fields().enumerate().map(|(place, field)| {
            let texts = list(keys.iter().map(|key| literal(&key[place])));
            format!("unnest(ARRAY[{texts}]::text[])::{}", field.lookup_type.as_deref().unwrap_or("text"))
        });
        format!(
            " AND ({}) IN (SELECT {})",
            list(fields().map(|field| format!("t.{}", ident(&field.name)))),
            list(values)
        )
    }
}

#[async_trait]
impl Rows for PgRows<'_> {
    fn layout(&self) -> Layout {
        let columns = self.stored.fields.iter().zip(&self.stored.types).map(|(field, ty)| Storage {
            ty: ty.clone(),
            rewrites: matches!(&*field.base_type, "bpchar" | "jsonb"),
            // A condition on the key would pass over a row that has NULL in it.
            searchable: field.lookup_type.is_some() && !field.nullable,
            order: field.leads_index.then(|| format!("{:?}", (&field.lookup_type, &field.labels, &field.collation))),
        });
        Layout { columns: columns.collect(), has_versions: true }
    }

    async fn read(&self, selection: Selection<'_>, out: &mut Sink<'_>) -> Result<()> {
        let conditions = match selection {
            Selection::Range { column, after, last } => self.in_range(column, after, last),
            Selection::Suspects { columns, keys: Some(keys) } => self.among(columns, keys),
            Selection::All | Selection::Suspects { .. } => String::new(),
        };
        let (width, is_suspect) = (self.stored.fields.len(), matches!(selection, Selection::Suspects { .. }));
        let mut values: Vec<_> = self.stored.fields.iter().map(|field| field.value()).collect();
        if is_suspect {
            values.push(VERSION.into());
            // A source's role may have no right to these columns.
            values.extend(self.is_target.then(|| "format('tableoid = %s AND ctid = %L', tableoid, ctid)".into()));
        }
        let query = format!("SELECT {} {}", list(values), self.clauses(&conditions));
        let mut messages = pin!(self.client.simple_query_raw(&query).await.map_err(from_sql)?);
        while let Some(message) = messages.try_next().await.map_err(from_sql)? {
            let SimpleQueryMessage::Row(row) = message else { continue };
            let cell = |index: usize| row.try_get(index).map_err(from_sql);
            let version = if is_suspect { cell(width)?.and_then(|text| text.parse().ok()) } else { None };
            let mut draft = out.start(version.unwrap_or(0));
            for index in 0..width {
                draft.push(cell(index)?.into());
            }
            draft.finish()?;
            if is_suspect && self.is_target {
                out.place(cell(width + 1)?.unwrap_or_default());
            }
            out.pass().await?;
        }
        Ok(())
    }
}

/// The transaction that wrote a row. Vacuuming and freezing leave it as it is.
const VERSION: &str = "t.xmin::text::int8";

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn lacks(what: String) -> Error {
    Error::fatal(format!("there is no {what}"))
}
