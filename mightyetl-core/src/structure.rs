//! What a database target needs, beyond columns and a key, to make a table like the source's.
//!
//! The SQL in here is Postgres's, with every name in full. A MySQL source translates into it, and keeps its own words
//! in the fields called `native`.

use serde::{Deserialize, Serialize};

use crate::TableName;

/// The rest of a table's definition. It is empty where the source has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Structure {
    /// The user-defined types of its columns, each after those that it is built on.
    pub types: Vec<UserType>,
    /// Its generated columns, whether or not changes carry their values.
    pub generated: Vec<Generated>,
    /// Its indexes, other than those of constraints.
    pub indexes: Vec<Index>,
    /// Its constraints, other than NOT NULL.
    pub constraints: Vec<Constraint>,
    /// The index or constraint that the table's key comes from.
    pub key_name: Option<String>,
    /// Unique indexes that steps have taken out of `indexes`, which a cutover puts back.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) late_indexes: Vec<Index>,
    /// The same for `constraints`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) late_constraints: Vec<Constraint>,
}

/// A type that a target may have to create.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserType {
    /// Its schema and name.
    pub name: TableName,
    /// What it is made of.
    pub kind: UserTypeKind,
}

/// What a [`UserType`] is made of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum UserTypeKind {
    /// These labels, in order.
    Enum(Vec<String>),
    /// Values of this declared type.
    Domain(String),
    /// These fields, as name and declared type.
    Composite(Vec<(String, String)>),
    /// Ranges of this declared type.
    Range(String),
    /// Whatever the extension of this name makes of it.
    Extension(String),
}

/// A column that the database computes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Generated {
    /// As [`Column::id`](crate::Column::id).
    pub id: u32,
    /// Its name.
    pub name: String,
    /// As [`Column::declared_type`](crate::Column::declared_type).
    pub declared_type: String,
    /// What it is computed from.
    pub expression: String,
}

/// An index of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Index {
    /// Its name.
    pub name: String,
    /// Whether it refuses equal entries.
    pub unique: bool,
    /// What follows the table's name where it is created, such as `USING btree (lower(email))`.
    /// Empty if Postgres has no such index.
    pub definition: String,
    /// Its kind and parts in MySQL, such as ``(`a`(10), `b` DESC)`` or ``FULLTEXT (`a`)``, if it comes from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<String>,
}

impl Index {
    /// An index as Postgres defines it.
    pub fn new(name: impl Into<String>, unique: bool, definition: impl Into<String>) -> Self {
        Self { name: name.into(), unique, definition: definition.into(), native: None }
    }
}

/// A constraint of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Constraint {
    /// Its name.
    pub name: String,
    /// Whether it is a primary key, unique or exclusion constraint, and so comes with an index.
    pub indexed: bool,
    /// What follows its name where it is added, such as `CHECK (amount > 0)`. Empty if Postgres cannot say it.
    pub definition: String,
    /// The same in MySQL, if it comes from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<String>,
}

impl Constraint {
    /// A constraint as Postgres defines it.
    pub fn new(name: impl Into<String>, indexed: bool, definition: impl Into<String>) -> Self {
        Self { name: name.into(), indexed, definition: definition.into(), native: None }
    }
}

/// A column as MySQL or MariaDB declares it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Native {
    /// Such as `int unsigned`, `varchar(20)` or `enum('a','b')`.
    pub column_type: String,
    /// The character set of a text.
    pub charset: Option<String>,
    /// The collation of a text.
    pub collation: Option<String>,
    /// What follows `DEFAULT`, such as `'a'`, `CURRENT_TIMESTAMP(3)` or `(uuid())`.
    pub default: Option<String>,
    /// What follows `ON UPDATE`.
    pub on_update: Option<String>,
    /// Whether `SELECT *` leaves it out.
    pub invisible: bool,
}

/// How a column numbers new rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Numbering {
    /// Unless the writer gives a number.
    ByDefault,
    /// Always.
    Always,
}
