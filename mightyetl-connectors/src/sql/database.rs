//! All that the source and the step need of a database system.

use std::sync::Arc;

use mightyetl_core::{Batch, Column, Error, RelativePath, Result, Table, Type, async_trait};
use secrecy::{ExposeSecret, SecretString};
use serde::de::value::StrDeserializer;
use serde::{Deserialize, Deserializer, Serialize};

use super::Lookback;

/// About how many bytes of rows a connection hands over at a time.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

/// How a system's SQL differs from the others'.
pub(super) struct Dialect {
    pub(super) system: &'static str,
    /// What goes before the number of a parameter.
    pub(super) parameter: char,
    /// The characters that open and close a quoted name.
    pub(super) name_quotes: &'static [(char, char)],
    /// Whether it has `E'...'`, `$tag$...$tag$` and nested comments.
    pub(super) postgres_strings: bool,
    /// Whether parameters have no numbers, a backslash escapes in any string, `#` starts a comment and `||` means OR.
    pub(super) is_mysql: bool,
    /// The function that names a value's type, if that can differ within a column.
    pub(super) type_of: Option<&'static str>,
    /// The condition that a cursor is at least the lookback behind the newest one.
    pub(super) is_behind: fn(cursor: &str, newest: &str, Lookback) -> String,
}

impl Dialect {
    /// What stands for the parameter of this number.
    pub(super) fn place(&self, number: usize) -> String {
        if self.is_mysql { self.parameter.into() } else { format!("{}{number}", self.parameter) }
    }
}

#[async_trait]
pub(super) trait Database: Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    fn name(&self) -> String;

    /// A query's number of parameters and its columns, without running it. One that writes is refused.
    async fn describe(&self, sql: &str) -> Result<(usize, Vec<Column>)>;

    /// Settles the types that only a query's values can tell, by running it with NULL for any parameter.
    async fn survey(&self, _sql: &str, _columns: &mut [Column]) -> Result<()> {
        Ok(())
    }

    /// Connects read-only. If `repeatable`, equal queries of equal data should give their rows in the same order.
    async fn connect(&self, repeatable: bool) -> Result<Box<dyn Connection>>;
}

/// Dropping it stops its query.
#[async_trait]
pub(super) trait Connection: Send + Sync {
    /// Starts a query whose rows have the columns of `table`, once the last has been read to its end.
    async fn start(&mut self, sql: &str, parameters: &[Parameter], table: &Arc<Table>) -> Result<()>;

    async fn next(&mut self) -> Result<Option<Rows>>;

    /// Whether its last query has ended.
    fn is_idle(&self) -> bool;

    async fn close(self: Box<Self>) {}
}

/// Some of a query's rows.
pub(super) struct Rows {
    pub(super) batch: Batch,
    /// The values that do not fit their columns, by row.
    pub(super) faults: Vec<(usize, Error)>,
}

impl Rows {
    pub(super) fn new() -> Self {
        Self { batch: Batch::new(""), faults: Vec::new() }
    }

    pub(super) fn faults_of(&self, row: usize) -> impl Iterator<Item = &Error> {
        let later = &self.faults[self.faults.partition_point(|(at, _)| *at < row)..];
        later.iter().take_while(move |(at, _)| *at == row).map(|(_, error)| error)
    }
}

/// A value to bind, in the data model's text. Checkpoints hold them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct Parameter(pub(super) Kind, pub(super) Option<String>);

/// What a parameter is, for a system that does not go by its place in the query.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    #[default]
    Text,
    Number,
    Bytes,
    /// A time with a zone, which MySQL takes without it.
    Moment,
}

impl Kind {
    pub(super) fn of(ty: &Type) -> Self {
        match ty {
            Type::Bool | Type::Int16 | Type::Int32 | Type::Int64 | Type::Float32 | Type::Float64 => Self::Number,
            Type::Bytes => Self::Bytes,
            Type::TimestampTz { .. } => Self::Moment,
            _ => Self::Text,
        }
    }

    /// By the answer of [`Dialect::type_of`].
    pub(super) fn named(name: &str) -> Self {
        match name {
            "integer" | "real" => Self::Number,
            "blob" => Self::Bytes,
            _ => Self::Text,
        }
    }
}

/// Where a database is.
#[derive(Clone, Debug)]
pub(super) enum Url {
    Server(SecretString),
    File(RelativePath),
}

impl Url {
    pub(super) fn new(url: String) -> Self {
        match sqlite_path(&url) {
            Some(path) => Self::File(path.into()),
            None => Self::Server(url.into()),
        }
    }

    pub(super) fn database(&self) -> Result<Box<dyn Database>> {
        match self {
            Self::Server(url) => {
                let scheme = url.expose_secret().split_once("://").filter(|(scheme, _)| !scheme.contains('='));
                if let Some(("mysql" | "mariadb", _)) = scheme {
                    return mysql(url.expose_secret());
                }
                if scheme.is_some_and(|(scheme, _)| !matches!(scheme, "postgres" | "postgresql")) {
                    return Err(Error::config("`url` names a system that `sql` cannot query")
                        .with_remedy("write postgres://HOST/DATABASE, mysql://USER@HOST/DATABASE or sqlite:FILE"));
                }
                Ok(Box::new(super::postgres::Postgres(mightyetl_pg::Settings::parse(url.expose_secret())?)))
            }
            #[cfg(feature = "sqlite")]
            Self::File(path) => Ok(Box::new(super::sqlite::Sqlite(path.to_path_buf()))),
            #[cfg(not(feature = "sqlite"))]
            Self::File(path) => Err(Error::config(format!("this build cannot open the SQLite file {path}"))
                .with_remedy("build it with the Cargo feature `sqlite`")),
        }
    }
}

#[cfg(feature = "mysql")]
fn mysql(url: &str) -> Result<Box<dyn Database>> {
    Ok(Box::new(super::mysql::MySql(crate::mysql::settings::Settings::parse(url)?)))
}

#[cfg(not(feature = "mysql"))]
fn mysql(_: &str) -> Result<Box<dyn Database>> {
    Err(Error::config("this build cannot query MySQL").with_remedy("build it with the Cargo feature `mysql`"))
}

fn sqlite_path(url: &str) -> Option<&str> {
    let is_file = [".db", ".sqlite", ".sqlite3"].iter().any(|end| url.ends_with(end)) && !url.contains("://");
    let path = url.strip_prefix("sqlite://").or_else(|| url.strip_prefix("sqlite:"));
    path.or((is_file && !url.contains('=')).then_some(url))
}

impl<'de> Deserialize<'de> for Url {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let url = String::deserialize(deserializer)?;
        match sqlite_path(&url) {
            Some(path) => RelativePath::deserialize(StrDeserializer::new(path)).map(Self::File),
            None => Ok(Self::Server(url.into())),
        }
    }
}

/// Describes a user's query, which should have this many parameters.
pub(super) async fn columns_of(database: &dyn Database, sql: &str, parameters: usize) -> Result<Vec<Column>> {
    let (found, columns) = database.describe(sql).await?;
    if found != parameters {
        return Err(Error::config("the query has a parameter that nothing fills")
            .with_remedy("write the value, or in a step {{ field }}"));
    }
    if columns.is_empty() {
        return Err(Error::config("the query gives no columns").with_remedy("write one SELECT"));
    }
    let mut names = std::collections::HashSet::new();
    match columns.iter().find(|column| !names.insert(&column.name)) {
        Some(twin) => Err(Error::config("the query gives two columns of one name")
            .in_column(&twin.name)
            .with_remedy("give one of them another with AS")),
        None => Ok(columns.clone()),
    }
}

/// Gives a query a name, and its columns the names `c0`, `c1` and so on, which need no quotes.
pub(super) fn named(sql: &str, columns: usize, dialect: &Dialect) -> String {
    let names: Vec<_> = (0..columns).map(|index| format!("c{index}")).collect();
    let inline = if dialect.is_mysql { "" } else { "NOT MATERIALIZED " };
    format!("WITH mightyetl_query ({}) AS {inline}(\n{sql}\n)", names.join(", "))
}
