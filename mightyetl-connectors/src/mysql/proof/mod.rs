//! Reads a table's rows out for a comparison. The source and the target share all of it.

mod rules;
mod source;
mod target;

use mightyetl_core::proof::{Key, Layout, Selection, Sink, Storage};
use mightyetl_core::value::{self, Extended};
use mightyetl_core::{Cell, Result};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Value};
use tokio::sync::Mutex;

pub(super) use self::source::Original;
pub(super) use self::target::Replica;
use super::catalog::{Definition, Field, Kind};
use super::error::Doing;
use super::sql::{self, ident, literal};
use super::types::{self, ZeroDates};
use super::value::Codec;

const READING: &str = "reading rows";

/// Readies a connection for reading values as they are stored.
async fn session(mut conn: Conn) -> Result<Mutex<Conn>> {
    conn.query_drop("SET character_set_results = NULL").await.doing("setting up the session")?;
    Ok(Mutex::new(conn))
}

/// Some columns of a table, in the rows that meet a filter.
struct Reader<'a> {
    conn: &'a Mutex<Conn>,
    /// As SQL names it.
    name: String,
    filter: &'a str,
    columns: Vec<Stored>,
}

struct Stored {
    field: Field,
    /// As SQL names it.
    name: String,
    /// What selects it.
    value: String,
    codec: Codec,
    storage: Storage,
    /// Whether the table cannot be compared if one of its values cannot be read.
    is_vital: bool,
}

impl<'a> Reader<'a> {
    fn new<'f>(
        conn: &'a Mutex<Conn>,
        definition: &Definition,
        fields: impl IntoIterator<Item = &'f Field>,
        filter: &'a str,
        zero_dates: ZeroDates,
    ) -> Result<Self> {
        let columns = fields.into_iter().map(|field| {
            let column = types::column(field, zero_dates);
            let leads_index = definition.indexes.iter().any(|index| {
                index.unique && index.parts.first().is_some_and(|part| part.column.as_ref() == Some(&field.name))
            });
            let storage = Storage {
                ty: column.ty,
                rewrites: matches!(field.kind, Kind::Char(_) | Kind::Json),
                searchable: !column.nullable && is_searchable(field),
                order: (leads_index && is_number(&field.kind)).then(String::new),
            };
            let (name, codec) = (ident(&field.name), Codec::new(field, zero_dates)?);
            Ok(Stored { field: field.clone(), value: codec.select(&name), name, codec, storage, is_vital: false })
        });
        Ok(Self { conn, name: sql::table(&definition.name), filter, columns: columns.collect::<Result<_>>()? })
    }

    fn layout(&self) -> Layout {
        Layout { columns: self.columns.iter().map(|column| column.storage.clone()).collect(), has_versions: false }
    }

    /// The FROM and WHERE clauses, to which further conditions can be added.
    fn clauses(&self) -> String {
        format!("FROM {} WHERE ({}\n)", self.name, self.filter)
    }

    fn conditions(&self, selection: Selection<'_>) -> String {
        match selection {
            Selection::Range { column, after, last } => {
                let column = &self.columns[column];
                let bounds = [(">", after), ("<=", last)].into_iter().filter_map(|(comparison, bound)| {
                    Some(format!(" AND {} {comparison} {}", column.name, column.literal(bound?)?))
                });
                bounds.collect()
            }
            Selection::Suspects { columns, keys: Some(keys) } => {
                let equals = |key: &&Key| {
                    let parts = columns.iter().map(|&column| &self.columns[column]).zip(key.iter());
                    let parts =
                        parts.map(|(column, text)| Some(format!("{} = {}", column.name, column.literal(text)?)));
                    Some(format!(" OR {}", parts.collect::<Option<Vec<_>>>()?.join(" AND ")))
                };
                format!(" AND (FALSE{})", keys.iter().filter_map(equals).collect::<String>())
            }
            Selection::All | Selection::Suspects { .. } => String::new(),
        }
    }

    /// `locking` ends the query.
    async fn read(&self, selection: Selection<'_>, locking: &str, out: &mut Sink<'_>) -> Result<()> {
        let values: Vec<_> = self.columns.iter().map(|column| &*column.value).collect();
        let query = format!("SELECT {} {}{}{locking}", values.join(", "), self.clauses(), self.conditions(selection));
        let (mut conn, mut scratch) = (self.conn.lock().await, String::new());
        let mut rows = conn.exec_iter(query, ()).await.doing(READING)?;
        while let Some(row) = rows.next().await.doing(READING)? {
            let (mut draft, mut failure) = (out.start(0), None);
            for (index, column) in self.columns.iter().enumerate() {
                match column.codec.text(row.as_ref(index).unwrap_or(&Value::NULL), &mut scratch) {
                    Ok(cell) => draft.push(cell),
                    Err(error) if column.is_vital => return Err(error.in_column(&column.field.name)),
                    Err(error) => {
                        failure.get_or_insert(error.in_column(&column.field.name));
                        draft.push(Cell::Value(&scratch));
                    }
                }
            }
            draft.finish()?;
            if let Some(error) = failure {
                out.reject(error);
            }
            out.pass().await?;
        }
        Ok(())
    }

    /// The number that the table's AUTO_INCREMENT column gives next.
    async fn next_number(&self, definition: &Definition) -> Result<Option<i128>> {
        let query = format!(
            "SELECT AUTO_INCREMENT FROM information_schema.TABLES WHERE TABLE_SCHEMA = {} AND TABLE_NAME = {}",
            literal(&definition.name.schema),
            literal(&definition.name.name)
        );
        let next: Option<Option<u64>> =
            self.conn.lock().await.query_first(query).await.doing("reading AUTO_INCREMENT")?;
        Ok(next.flatten().map(i128::from))
    }
}

fn is_number(kind: &Kind) -> bool {
    matches!(kind, Kind::TinyInt | Kind::SmallInt | Kind::MediumInt | Kind::Int | Kind::BigInt | Kind::Decimal { .. })
}

/// Whether a cell is sure to find its row. In other character sets, several codes may stand for one character.
fn is_searchable(field: &Field) -> bool {
    match field.kind {
        Kind::Char(_) | Kind::VarChar(_) | Kind::Text => {
            field.charset.as_deref().is_some_and(|set| set.starts_with("utf") || matches!(set, "latin1" | "ascii"))
        }
        Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob => true,
        Kind::Date | Kind::DateTime(_) | Kind::Timestamp(_) | Kind::Uuid => true,
        ref kind => is_number(kind),
    }
}

impl Stored {
    /// A cell as it is compared with a searchable column, unless no value of that can equal it.
    fn literal(&self, text: &str) -> Option<String> {
        let Field { kind, charset, collation, .. } = &self.field;
        match kind {
            Kind::Char(_) | Kind::VarChar(_) | Kind::Text => {
                // In the column's own collation, its index can be used.
                let hex: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
                Some(format!("CONVERT(_utf8mb4 X'{hex}' USING {}) COLLATE {}", charset.as_ref()?, collation.as_ref()?))
            }
            Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob => {
                let hex = text.strip_prefix("\\x").filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
                Some(format!("X'{hex}'"))
            }
            Kind::Date | Kind::DateTime(_) | Kind::Timestamp(_) => {
                (text.find('-') == Some(4) && !text.ends_with("BC")).then(|| literal(text.trim_end_matches("+00")))
            }
            Kind::Uuid => Some(literal(text)),
            _ => matches!(value::decimal(text), Ok(Some(Extended::Finite(_)))).then(|| text.to_owned()),
        }
    }
}
