//! The target's column for each of the source's: the same where it comes from MySQL, or else one that loses nothing.

use mightyetl_core::{Cell, Column, Error, Result, Table, Type};
use serde::{Deserialize, Serialize};

use crate::mysql::catalog::{Field, Kind};
use crate::mysql::sql::ident;
use crate::mysql::target::cell::Slot;
use crate::mysql::target::server::Abilities;

/// The most bytes in an entry of an index, and what a column of fixed size may take of them.
pub(super) const INDEX_BYTES: u32 = 3072;
pub(super) const FIXED_BYTES: u32 = 32;
/// Within the server's limits of 65,535 bytes for a row's `varchar`s, and of 8,126 for what stays on its page.
const ROW_BYTES: u32 = 48_000;
const PAGE_BYTES: u32 = 4000;
const LONGEST_NAME: usize = 64;

/// A source's column, in the target's SQL. It is part of a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Wanted {
    pub(super) id: Option<u32>,
    pub(super) name: String,
    pub(super) source: Type,
    pub(super) ty: String,
    pub(super) collation: Option<String>,
    pub(super) nullable: bool,
    /// Its `DEFAULT` and `ON UPDATE`, with a space before each.
    pub(super) default: String,
    /// `AUTO_INCREMENT` and `INVISIBLE`, likewise.
    pub(super) traits: String,
    /// The value of the rows that are older than it, as what follows `DEFAULT`, if its type holds that.
    #[serde(skip)]
    pub(super) backfill: Option<String>,
    /// Whether its type is only what its values so far suggest.
    #[serde(skip)]
    pub(super) inferred: bool,
}

impl Wanted {
    pub(super) fn all(table: &Table, server: &Abilities) -> Result<Vec<Self>> {
        check_names(table)?;
        let mut types: Vec<_> = table.columns.iter().map(|column| sql_type(column, server)).collect();
        let is_mapped = |index: usize| !types_alike(&table.columns[index], server);
        fit_key(&mut types, &table.key, is_mapped);
        let (mut in_row, mut on_page) = (0, 0);
        for (index, ty) in types.iter_mut().enumerate() {
            let Kind::VarChar(length) = kind(ty) else { continue };
            let (row, page) = (4 * length, if 4 * length < 256 { 4 * length } else { 0 });
            if is_mapped(index)
                && !table.key.contains(&index)
                && (in_row + row > ROW_BYTES || on_page + page > PAGE_BYTES)
            {
                *ty = "longtext".into();
            } else {
                (in_row, on_page) = (in_row + row, on_page + page);
            }
        }
        // A table has one such column at most, and it cannot be NULL.
        let numbers = |index: &usize| {
            let column = &table.columns[*index];
            column.numbering.is_some()
                && (!column.nullable || table.key.contains(index))
                && (column.native.is_some() || integer_bits(&kind(&types[*index])).is_some())
        };
        let numbered = table.key.iter().copied().chain(0..types.len()).find(numbers);
        let columns = table.columns.iter().zip(types).enumerate();
        let of =
            |(index, (column, ty))| Self::of(column, ty, table.key.contains(&index), numbered == Some(index), server);
        Ok(columns.map(of).collect())
    }

    fn of(column: &Column, ty: String, is_key: bool, is_numbered: bool, server: &Abilities) -> Self {
        let (native, field) = (column.native.as_deref(), Field::of_type(&column.name, &ty));
        let is_text =
            matches!(field.kind, Kind::Char(_) | Kind::VarChar(_) | Kind::Text | Kind::Enum(_) | Kind::Set(_));
        let is_long = matches!(field.kind, Kind::Text | Kind::Blob | Kind::Json | Kind::Geometry);
        let slot = Slot::new(field, column, true);
        // MySQL gives a long type a default only as an expression.
        let constant = |text: &str| {
            let mut literal = String::new();
            slot.literal(Cell::Value(text), &mut literal)
                .map(|()| if is_long { format!("({literal})") } else { literal })
        };
        let default = match (native, &column.default) {
            _ if column.numbering.is_some() => None,
            (Some(native), _) => native.default.clone(),
            (None, Some(sql)) => present(sql, &column.ty).or_else(|| constant(&postgres_constant(sql)?).ok()),
            (None, None) => None,
        };
        let clause = |word: &str, sql: Option<&String>| sql.map(|sql| format!(" {word} {sql}")).unwrap_or_default();
        let traits = [(is_numbered, " AUTO_INCREMENT"), (native.is_some_and(|it| it.invisible), " INVISIBLE")];
        Self {
            id: column.id,
            name: column.name.clone(),
            source: column.ty.clone(),
            collation: is_text.then(|| server.collation(native)),
            nullable: column.nullable && !is_key && !is_numbered,
            default: clause("DEFAULT", default.as_ref())
                + &clause("ON UPDATE", native.and_then(|it| it.on_update.as_ref())),
            traits: traits.iter().filter(|(has, _)| *has).map(|(_, word)| *word).collect(),
            backfill: column.backfill.as_deref().and_then(|text| constant(text).ok()),
            inferred: column.declared_type.is_empty() && column.id.is_none() && native.is_none(),
            ty,
        }
    }

    pub(super) fn is_numbered(&self) -> bool {
        self.traits.contains("AUTO_INCREMENT")
    }

    pub(super) fn definition(&self) -> String {
        let collation = self.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
        let rule = if self.nullable { "NULL" } else { "NOT NULL" };
        format!("{} {}{collation} {rule}{}{}", ident(&self.name), self.ty, self.default, self.traits)
    }

    /// As it is added to a table with rows, which get the value that the source's older rows have.
    pub(super) fn as_added(&self) -> Self {
        let default = self.backfill.as_ref().map(|value| format!(" DEFAULT {value}")).unwrap_or_default();
        Self { nullable: self.nullable || default.is_empty(), default, traits: String::new(), ..self.clone() }
    }

    pub(super) fn without_default(&self) -> Self {
        Self { default: String::new(), ..self.clone() }
    }

    /// Whether a column of the target has its type and collation.
    pub(super) fn is(&self, field: &Field) -> bool {
        same(&self.ty, type_of(field)) && (self.collation.is_none() || self.collation == field.collation)
    }
}

fn check_names(table: &Table) -> Result<()> {
    let names = || table.columns.iter().map(|column| &column.name);
    let is_bad = |name: &&String| {
        name.is_empty()
            || name.ends_with(' ')
            || name.chars().count() > LONGEST_NAME
            || name.chars().any(|c| c > '\u{ffff}')
    };
    if let Some(name) = names().chain([&table.name.name]).find(is_bad) {
        return Err(Error::fatal(format!(
            "MySQL cannot have the name \"{name}\": it takes 1 to {LONGEST_NAME} characters, no emoji, and no space at the end"
        ))
        .with_remedy("change it in a `rename` step"));
    }
    let mut seen = std::collections::HashSet::new();
    match names().find(|name| !seen.insert(name.to_lowercase())) {
        Some(name) => Err(Error::fatal("two columns differ only in case, which MySQL ignores")
            .in_column(name)
            .with_remedy("add a `rename` step for one")),
        None => Ok(()),
    }
}

/// Whether it comes from MySQL with a type that this server has.
fn types_alike(column: &Column, server: &Abilities) -> bool {
    column.native.as_ref().is_some_and(|native| match kind(&native.column_type) {
        Kind::Uuid | Kind::Inet4 | Kind::Inet6 => server.of.is_mariadb() && server.of.version >= (10, 10, 0),
        Kind::Vector | Kind::Other(_) => false,
        // MariaDB's is a text, which MySQL's would rewrite.
        Kind::Json => server.of.is_mariadb() || column.declared_type == "jsonb",
        _ => true,
    })
}

fn sql_type(column: &Column, server: &Abilities) -> String {
    if let Some(native) = column.native.as_ref().filter(|_| types_alike(column, server)) {
        return if native.column_type == "geomcollection" { "geometrycollection" } else { &native.column_type }.into();
    }
    let timed = |name: &str, places: u8| if places == 0 { name.to_owned() } else { format!("{name}({places})") };
    let declared_length = || {
        let declared = &column.declared_type;
        let rest = declared.strip_prefix("character varying(").or_else(|| declared.strip_prefix("character("))?;
        rest.strip_suffix(')')?.parse::<u32>().ok().filter(|length| (1..=16_383).contains(length))
    };
    match &column.ty {
        Type::Bool => "tinyint(1)".into(),
        Type::Int16 => "smallint".into(),
        Type::Int32 => "int".into(),
        Type::Int64 => "bigint".into(),
        Type::Float32 => "float".into(),
        Type::Float64 => "double".into(),
        &Type::Decimal(Some((precision, scale))) => {
            let (whole, places) = ((i32::from(precision) - i32::from(scale)).max(0), i32::from(scale).max(0));
            if whole + places <= 65 && places <= 30 {
                format!("decimal({},{places})", whole + places)
            } else {
                "longtext".into()
            }
        }
        Type::Money { scale } => format!("decimal(19,{scale})"),
        // A `char` would drop the spaces at the end.
        Type::Text => declared_length().map_or("longtext".into(), |length| format!("varchar({length})")),
        Type::Bytes => "longblob".into(),
        Type::Bits { length: Some(length @ 1..=64), varying: false } => format!("bit({length})"),
        Type::Date => "date".into(),
        &Type::Time { precision } => timed("time", precision),
        // A `timestamp` ends in 2038.
        &Type::Timestamp { precision } | &Type::TimestampTz { precision } => timed("datetime", precision),
        Type::TimeTz => "varchar(24)".into(),
        Type::Interval => "varchar(80)".into(),
        Type::Uuid => "char(36)".into(),
        Type::Enum { labels } => {
            format!("varchar({})", labels.iter().map(|label| label.chars().count()).fold(63, usize::max))
        }
        // MySQL's own would round long numbers, and reorder or drop keys.
        Type::Json if server.of.is_mariadb() => "json".into(),
        _ => "longtext".into(),
    }
}

/// Gives the texts and byte strings of a key lengths that fit into one entry of an index.
fn fit_key(types: &mut [String], key: &[usize], is_mapped: impl Fn(usize) -> bool) {
    let mut key: Vec<_> = key.iter().map(|&index| (index_bytes(&types[index]), index)).collect();
    key.sort_unstable();
    let mut left = INDEX_BYTES;
    for (place, &(bytes, index)) in key.iter().enumerate() {
        let share = left / (key.len() - place) as u32;
        if bytes > share && is_mapped(index) {
            let is_bytes = kind(&types[index]) == Kind::Blob;
            types[index] = if is_bytes { format!("varbinary({share})") } else { format!("varchar({})", share / 4) };
        }
        left -= bytes.min(share);
    }
}

/// The most that a value of this type takes in an index.
pub(super) fn index_bytes(ty: &str) -> u32 {
    match kind(ty) {
        Kind::Char(length) | Kind::VarChar(length) => 4 * length,
        Kind::Binary(length) | Kind::VarBinary(length) => length,
        Kind::Text | Kind::Blob | Kind::Json | Kind::JsonText => u32::MAX,
        _ => FIXED_BYTES,
    }
}

/// The default for Postgres's present time.
fn present(sql: &str, ty: &Type) -> Option<String> {
    let is_now = ["now()", "CURRENT_TIMESTAMP", "LOCALTIMESTAMP", "CURRENT_DATE"].contains(&sql);
    match ty {
        Type::Timestamp { precision } if is_now && sql != "CURRENT_DATE" => {
            Some(format!("CURRENT_TIMESTAMP({precision})"))
        }
        Type::TimestampTz { precision } if sql == "now()" || sql == "CURRENT_TIMESTAMP" => {
            Some(format!("(utc_timestamp({precision}))"))
        }
        Type::Date if is_now => Some("(curdate())".into()),
        _ => None,
    }
}

/// The value of `5`, `true` or `'it''s'::text`.
fn postgres_constant(sql: &str) -> Option<String> {
    let Some(quoted) = sql.strip_prefix('\'') else {
        return (matches!(sql, "true" | "false") || sql.parse::<f64>().is_ok()).then(|| sql.into());
    };
    let (text, cast) = quoted.rsplit_once('\'')?;
    let is_one_string = !text.replace("''", "").contains('\'');
    let is_one_cast = cast.is_empty() || cast.strip_prefix("::").is_some_and(|ty| !ty.contains([':', '+', '|', '-']));
    (is_one_string && is_one_cast).then(|| text.replace("''", "'"))
}

pub(super) fn kind(ty: &str) -> Kind {
    Field::of_type("", ty).kind
}

/// A column's type as it would be declared.
pub(super) fn type_of(field: &Field) -> &str {
    if field.kind == Kind::JsonText { "json" } else { &field.column_type }
}

fn integer_bits(kind: &Kind) -> Option<u32> {
    let sizes = [(Kind::TinyInt, 8), (Kind::SmallInt, 16), (Kind::MediumInt, 24), (Kind::Int, 32), (Kind::BigInt, 64)];
    sizes.into_iter().find(|(it, _)| it == kind).map(|(_, bits)| bits)
}

pub(super) fn same(a: &str, b: &str) -> bool {
    a == b || holds(a, b) && holds(b, a)
}

/// Whether every value of the type `old` is the same value in `new`.
pub(super) fn holds(new: &str, old: &str) -> bool {
    let long = |ty: &str| match ty.split_at_checked(4) {
        Some(("tiny", _)) => 255,
        Some(("medi", _)) => (1 << 24) - 1,
        Some(("long" | "json", _)) => u32::MAX,
        _ => 65_535,
    };
    let (wide, narrow) = (Field::of_type("", new), Field::of_type("", old));
    let keeps_sign = narrow.unsigned || !wide.unsigned;
    match (&wide.kind, &narrow.kind) {
        (a, b) if integer_bits(a).is_some() && integer_bits(b).is_some() => {
            keeps_sign
                && if wide.unsigned == narrow.unsigned {
                    integer_bits(a) >= integer_bits(b)
                } else {
                    integer_bits(a) > integer_bits(b)
                }
        }
        (&Kind::Decimal { precision, scale }, &Kind::Decimal { precision: digits, scale: places }) => {
            keeps_sign && scale >= places && precision - scale >= digits - places
        }
        (&Kind::Decimal { precision, scale }, b) => {
            let digits = |bits: u32| (1u128 << (bits - u32::from(!narrow.unsigned))).ilog10() + 1;
            keeps_sign && integer_bits(b).is_some_and(|bits| u32::from(precision - scale) >= digits(bits))
        }
        (Kind::Double, Kind::Double | Kind::Float) => keeps_sign && (new == old || !new.contains('(')),
        (Kind::Float, Kind::Float) => new == old,
        (Kind::VarChar(a) | Kind::Char(a), Kind::Char(b))
        | (Kind::VarChar(a), Kind::VarChar(b))
        | (Kind::VarBinary(a), Kind::VarBinary(b) | Kind::Binary(b)) => a >= b,
        (Kind::Text, Kind::Char(length) | Kind::VarChar(length)) => long(new) / 4 >= *length,
        (Kind::Blob, Kind::Binary(length) | Kind::VarBinary(length)) => long(new) >= *length,
        (Kind::Text, Kind::Text) | (Kind::Blob, Kind::Blob) => long(new) >= long(old),
        (Kind::Time(a), Kind::Time(b))
        | (Kind::DateTime(a), Kind::DateTime(b))
        | (Kind::Timestamp(a), Kind::Timestamp(b)) => a >= b,
        (Kind::Enum(a), Kind::Enum(b)) => b.iter().all(|label| a.contains(label)),
        (Kind::Set(a), Kind::Set(b)) => a.iter().filter(|label| b.contains(label)).eq(b),
        (Kind::Geometry, Kind::Geometry) => new == "geometry" || new.replace("etry", "") == old.replace("etry", ""),
        (a, b) => a == b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_type_that_holds_every_old_value_is_wider() {
        for (old, new) in [
            ("smallint(6)", "bigint"),
            ("int unsigned", "bigint"),
            ("int", "decimal(12,2)"),
            ("float", "double"),
            ("decimal(8,2)", "decimal(10,4)"),
            ("varchar(3)", "varchar(4)"),
            ("varchar(300)", "text"),
            ("text", "longtext"),
            ("datetime", "datetime(3)"),
            ("enum('a','b')", "enum('c','b','a')"),
        ] {
            assert!(holds(new, old) && !holds(old, new), "{old} to {new}");
        }
        for (old, new) in
            [("int unsigned", "int"), ("int", "bigint unsigned"), ("int", "longtext"), ("binary(2)", "binary(3)")]
        {
            assert!(!holds(new, old), "{old} to {new}");
        }
        assert!(same("int(11)", "int"));
    }

    #[test]
    fn only_a_lone_constant_is_a_default() {
        assert_eq!(postgres_constant("'it''s'::character varying").as_deref(), Some("it's"));
        for sql in ["('a'::text || 'b'::text)", "'a'::text || 'b'::text", "'1'::text::integer", "random()"] {
            assert_eq!(postgres_constant(sql), None, "{sql}");
        }
    }
}
