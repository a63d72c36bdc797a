//! Runs a user's query: read-only, streamed, with parameters and results in the data model's text.

use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Column, Error, Offset, Op, Result, Table, Type};
use serde::Deserialize;

use crate::Settings;
use crate::error::from_sql;
use crate::replication::Scan;
use crate::source::shape::{innermost, plain_money};
use crate::source::types::Types;
use crate::sql::{select, select_one};

/// A read-only connection that streams the rows of one query at a time.
pub struct Query {
    scan: Scan,
    /// The text of the statement that the server has parsed.
    parsed: Option<String>,
    /// Whether the last query has parameters.
    is_bound: bool,
}

/// What a query takes and gives.
#[derive(Debug)]
pub struct Description {
    /// How many parameters it has.
    pub parameters: usize,
    /// The columns of its rows.
    pub columns: Vec<Column>,
}

impl Query {
    /// Connects.
    pub async fn connect(settings: &Settings) -> Result<Self> {
        Ok(Self { scan: Scan::connect(&read_only(settings)).await?, parsed: None, is_bound: false })
    }

    /// Describes a query without running it. Anything that writes is refused.
    pub async fn describe(settings: &Settings, sql: &str) -> Result<Description> {
        #[derive(Deserialize)]
        struct Money {
            scale: u8,
        }
        #[derive(Deserialize)]
        struct Declared {
            name: String,
        }
        let client = read_only(settings).connect().await?;
        let statement = client.prepare(sql).await.map_err(from_sql)?;
        // Only what merely reads can be a subquery.
        if let Err(error) = client.prepare(&format!("SELECT FROM (\n{sql}\n) AS q")).await.map_err(from_sql) {
            let refusal = Error::config("the query does more than read").with_remedy("write one SELECT");
            return Err(if error.is_transient() { error } else { refusal });
        }
        client.batch_execute("SET search_path = pg_catalog").await.map_err(from_sql)?;
        let types: Vec<_> = statement.columns().iter().map(|it| (it.type_().oid(), it.type_modifier())).collect();
        let money: Money = select_one(&client, "SELECT scale(1::money::numeric)").await?;
        let known = Types::load(&client, types.iter().map(|&(oid, _)| oid), money.scale).await?;
        let mut columns = Vec::new();
        let names: Vec<_> = types.iter().map(|(oid, modifier)| format!("format_type({oid}, {modifier})")).collect();
        let names = format!("SELECT unnest(ARRAY[{}]::text[]) AS name", names.join(", "));
        for ((described, (oid, modifier)), declared) in
            statement.columns().iter().zip(types).zip(select::<Declared>(&client, &names).await?)
        {
            let mut column = Column::new(described.name(), known.resolve(oid, modifier));
            // A result comes without the definitions of users' types, so no target could create one.
            if known.is_built_in(oid) && !matches!(declared.name.as_str(), "record" | "record[]" | "void") {
                column.declared_type = declared.name;
            } else if matches!(innermost(&column.ty), Type::Other(_) | Type::Enum { .. }) {
                column.ty = match column.ty {
                    Type::Array { delimiter, .. } => Type::Array { element: Box::new(Type::Text), delimiter },
                    _ => Type::Text,
                };
            }
            columns.push(column);
        }
        Ok(Description { parameters: statement.params().len(), columns })
    }

    /// Runs statements that have no parameters, and discards their rows.
    pub async fn execute(&mut self, sql: &str) -> Result<()> {
        self.parsed = None;
        self.scan.execute(sql).await
    }

    /// Starts a query, once the last has been read to its end. The server gives each parameter the type of its place.
    pub async fn start(&mut self, sql: &str, parameters: &[Option<&str>]) -> Result<()> {
        // The server would blame the database's encoding.
        if parameters.iter().flatten().any(|text| text.contains('\0')) {
            return Err(Error::record("a value holds a zero byte, which Postgres cannot take"));
        }
        self.is_bound = !parameters.is_empty();
        let is_new = self.parsed.as_deref() != Some(sql);
        if is_new {
            self.parsed = Some(sql.into());
        }
        self.scan.start_bound(is_new.then_some(sql), parameters).await
    }

    /// Adds rows of `table` to `batch` until it has `bytes` or more. Returns whether the query may have more.
    ///
    /// With parameters, an invalid value is an [`Error::record`].
    pub async fn read(&mut self, table: &Arc<Table>, batch: &mut Batch, bytes: usize) -> Result<bool> {
        let is_money: Vec<_> = table.columns.iter().map(|it| matches!(innermost(&it.ty), Type::Money { .. })).collect();
        while batch.size() < bytes {
            let fields = match self.scan.next_row().await {
                Ok(Some(fields)) => fields,
                Ok(None) => return Ok(false),
                Err(error) => {
                    self.parsed = None;
                    return Err(if self.is_bound { blame_values(error) } else { error });
                }
            };
            let mut draft = batch.start(Op::Read, table, Offset::default());
            for (index, field) in fields.enumerate() {
                let text = field?.map(simdutf8::basic::from_utf8).transpose();
                match text.map_err(|_| Error::fatal("the server sent text that is not UTF-8"))? {
                    Some(text) if is_money.get(index) == Some(&true) => {
                        let plain = plain_money(&table.columns[index].ty, text);
                        draft.push(Cell::Value(&plain.ok_or_else(|| Error::fatal("a malformed money value"))?));
                    }
                    text => draft.push(text.into()),
                }
            }
            draft.finish()?;
        }
        Ok(true)
    }

    /// Whether the last query has ended, well or not.
    pub fn is_idle(&self) -> bool {
        self.scan.is_idle()
    }

    /// Says goodbye, and cancels a query that is still running.
    pub async fn close(self) {
        self.scan.close().await;
    }
}

fn read_only(settings: &Settings) -> Settings {
    settings.clone().with_parameter("default_transaction_read_only", "on")
}

/// Class 22 is that of values which do not suit their type or operation.
fn blame_values(error: Error) -> Error {
    if error.cause().contains("(SQLSTATE 22") { Error::record(error.cause()) } else { error }
}
