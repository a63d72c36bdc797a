//! The table that a step's rows go into.
//!
//! A source that announces its tables needs their shape before any row, and the same after each restart, so that shape
//! is fixed by the step's options. For a file or a query it grows with the rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use mightyetl_core::structure::Structure;
use mightyetl_core::{Cell, Column, Error, Result, Row, Table, Type};
use rhai::{Dynamic, Map};
use schemars::JsonSchema;
use serde::Deserialize;

use super::values::{self, Unsent, is_numeric};

/// The type of a column that a script adds or retypes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ColumnType {
    /// Text.
    Text,
    /// A 64-bit integer.
    Integer,
    /// Exact digits of any length.
    Decimal,
    /// True or false.
    Boolean,
    /// Any value, as JSON.
    Json,
}

impl From<ColumnType> for Type {
    fn from(ty: ColumnType) -> Self {
        match ty {
            ColumnType::Text => Self::Text,
            ColumnType::Integer => Self::Int64,
            ColumnType::Decimal => Self::Decimal(None),
            ColumnType::Boolean => Self::Bool,
            ColumnType::Json => Self::Json,
        }
    }
}

/// One row that a script made of an incoming one.
pub(super) struct Made {
    /// One for each incoming column. `None` if the script left it out.
    own: Vec<Option<Field>>,
    added: Vec<(String, Field)>,
}

enum Field {
    /// The incoming cell, byte for byte.
    Kept,
    Null,
    Unsent,
    New(Type, String),
}

impl Field {
    fn of(value: &Dynamic) -> Result<Self> {
        if value.is::<Unsent>() {
            return Ok(Self::Unsent);
        }
        Ok(values::to_cell(value)?.map_or(Self::Null, |(ty, text)| Self::New(ty, text)))
    }
}

impl Made {
    /// Compares a script's row with the values that it was `given`.
    pub(super) fn new(table: &Table, given: &[Option<Dynamic>], row: &Map) -> Result<Self> {
        let field = |name: &str, value| Field::of(value).map_err(|error| error.in_column(name));
        let mut known = 0;
        let own = table.columns.iter().zip(given).map(|(column, given)| {
            match (given, row.get(column.name.as_str()).inspect(|_| known += 1)) {
                (Some(given), Some(value)) if values::is_same(given, value) => Ok(Some(Field::Kept)),
                (_, Some(value)) => field(&column.name, value).map(Some),
                (None, None) => Ok(Some(Field::Kept)),
                (Some(_), None) => Ok(None),
            }
        });
        let own = own.collect::<Result<_>>()?;
        let added = row.iter().filter(|(name, _)| table.column(name).is_none()).take(row.len().saturating_sub(known));
        let added = added.map(|(name, value)| Ok((name.to_string(), Field::of(value)?)));
        Ok(Self { own, added: added.collect::<Result<_>>()? })
    }
}

pub(super) struct Shape {
    pub(super) incoming: Arc<Table>,
    pub(super) table: Arc<Table>,
    pub(super) is_fixed: bool,
    /// The place in `incoming` of each column.
    origins: Vec<Option<usize>>,
    /// Whether each column has had a value, which settles its type.
    is_typed: Vec<bool>,
}

impl Shape {
    /// The incoming columns, with the `declared` ones retyped or added.
    pub(super) fn fixed(
        incoming: &Arc<Table>,
        declared: &BTreeMap<String, ColumnType>,
        key: Option<&[String]>,
    ) -> Result<Self> {
        let mut table = Table::clone(incoming);
        // A script's values may break any constraint but the key.
        let mut structure = Structure::default();
        structure.types.clone_from(&incoming.structure.types);
        table.structure = Arc::new(structure);
        for (name, &ty) in declared {
            let mut column = Column::new(name, ty.into());
            match table.column(name) {
                Some(place) => {
                    column.id = table.columns[place].id;
                    table.columns[place] = column;
                }
                None => table.columns.push(column),
            }
        }
        if let Some(key) = key {
            table.key = key.iter().map(|name| table.find_column(name)).collect::<Result<_>>()?;
        }
        for (place, column) in table.columns.iter_mut().enumerate() {
            column.nullable = !table.key.contains(&place);
        }
        Ok(Self::of(incoming, table, true))
    }

    /// No column yet.
    pub(super) fn growing(incoming: &Arc<Table>) -> Self {
        let mut table = Table::new(incoming.name.clone(), []);
        table.database.clone_from(&incoming.database);
        Self::of(incoming, table, false)
    }

    fn of(incoming: &Arc<Table>, table: Table, is_fixed: bool) -> Self {
        let (origins, is_typed) = Default::default();
        let mut shape = Self { incoming: incoming.clone(), table: Arc::new(table), is_fixed, origins, is_typed };
        shape.follow(incoming);
        shape
    }

    /// Takes its rows from this version of the incoming table.
    pub(super) fn follow(&mut self, incoming: &Arc<Table>) {
        self.origins = self.table.columns.iter().map(|column| incoming.column(&column.name)).collect();
        self.incoming = incoming.clone();
    }

    /// Adds and widens columns until a row fits.
    pub(super) fn learn(&mut self, from: Row<'_>, made: &Made) {
        for (origin, (column, field)) in from.table().columns.iter().zip(&made.own).enumerate() {
            let ty = match (field, from.cell(origin)) {
                (None | Some(Field::Unsent), _) | (Some(Field::Kept), Cell::Unchanged) => continue,
                (Some(Field::Null), _) | (Some(Field::Kept), Cell::Null) => None,
                (Some(Field::New(ty, text)), _) if column.ty == Type::Text || fit(&column.ty, ty, text).is_none() => {
                    Some(ty)
                }
                _ => Some(&column.ty),
            };
            let is_in_place = self.origins.get(origin) == Some(&Some(origin));
            let place = if is_in_place { origin } else { self.place(&column.name, Some(origin)) };
            self.widen(place, ty);
        }
        for (name, field) in &made.added {
            let place = self.place(name, None);
            self.widen(place, if let Field::New(ty, _) = field { Some(ty) } else { None });
        }
    }

    /// Sets the key of a growing table. Without one of its columns there is none.
    pub(super) fn learn_key<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        let key = names.map(|name| self.table.column(name)).collect::<Option<Vec<_>>>().unwrap_or_default();
        if key != self.table.key {
            Arc::make_mut(&mut self.table).key = key;
        }
    }

    fn place(&mut self, name: &str, origin: Option<usize>) -> usize {
        self.table.column(name).unwrap_or_else(|| {
            let mut column = Column::new(name, Type::Text);
            if let Some(incoming) = origin.map(|origin| &self.incoming.columns[origin]) {
                (column.ty, column.declared_type) = (incoming.ty.clone(), incoming.declared_type.clone());
            }
            Arc::make_mut(&mut self.table).columns.push(column);
            self.origins.push(origin);
            self.is_typed.push(false);
            self.origins.len() - 1
        })
    }

    fn widen(&mut self, place: usize, ty: Option<&Type>) {
        let (Some(new), old) = (ty, &self.table.columns[place].ty) else { return };
        let is_integer = |ty: &Type| matches!(ty, Type::Int16 | Type::Int32 | Type::Int64);
        let wider = match std::mem::replace(&mut self.is_typed[place], true) {
            _ if new == old => return,
            false => new.clone(),
            _ if is_integer(old) && is_integer(new) => Type::Int64,
            _ if is_numeric(old) && is_numeric(new) => Type::Decimal(None),
            _ if *old == Type::Json || *new == Type::Json => Type::Json,
            _ => Type::Text,
        };
        if wider != *old {
            let column = &mut Arc::make_mut(&mut self.table).columns[place];
            (column.ty, column.declared_type, column.native) = (wider, String::new(), None);
        }
    }

    /// The cells of a row, each new value in the text of its column's type.
    pub(super) fn cells<'a>(&self, from: Row<'a>, made: &'a mut Made) -> Result<Vec<Cell<'a>>> {
        let mut cells = vec![Cell::Null; self.table.columns.len()];
        for (origin, field) in made.own.iter_mut().enumerate() {
            let is_in_place = self.origins.get(origin) == Some(&Some(origin));
            let place = if is_in_place { Some(origin) } else { self.origins.iter().position(|it| *it == Some(origin)) };
            let (Some(field), Some(place)) = (field, place) else { continue };
            let (ty, cell) = (&from.table().columns[origin].ty, from.cell(origin));
            if let (Field::Kept, Cell::Value(text)) = (&*field, cell)
                && *ty != self.table.columns[place].ty
            {
                *field = Field::New(ty.clone(), text.into());
            }
            cells[place] = self.cell(place, field, cell)?;
        }
        for (name, field) in &mut made.added {
            let place = self.table.column(name).ok_or_else(|| {
                Error::fatal("the script adds a column that the step does not declare")
                    .in_column(&name)
                    .with_remedy("correct the name, or list it with its type in the step's `columns`")
            })?;
            cells[place] = self.cell(place, field, Cell::Null)?;
        }
        Ok(cells)
    }

    fn cell<'a>(&self, place: usize, field: &'a mut Field, kept: Cell<'a>) -> Result<Cell<'a>> {
        let column = &self.table.columns[place];
        Ok(match field {
            Field::Kept => kept,
            Field::Null => Cell::Null,
            Field::Unsent => Cell::Unchanged,
            Field::New(ty, text) => {
                *text = fit(&column.ty, ty, text).ok_or_else(|| {
                    Error::record("the script gives a value that its column cannot hold exactly")
                        .in_column(&column.name)
                        .with_remedy("round or convert it in the script, or give the column another type in `columns`")
                })?;
                Cell::Value(text)
            }
        })
    }
}

/// A value's text in a column's type, unless something of it would be lost.
fn fit(column: &Type, ty: &Type, text: &str) -> Option<String> {
    let with_places = |places: usize| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let fraction = fraction.trim_end_matches('0');
        let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || matches!(byte, b'.' | b'-'));
        (is_plain && fraction.len() <= places).then(|| match places {
            0 => whole.to_owned(),
            _ => format!("{whole}.{fraction:0<places$}"),
        })
    };
    match column {
        Type::Json => Some(values::as_json(ty, text).into()),
        Type::Text if *ty == Type::Bool => Some(values::as_json(ty, text).into()),
        Type::Text => Some(text.into()),
        _ if is_numeric(column) != is_numeric(ty) => None,
        Type::Int16 => with_places(0).filter(|it| it.parse::<i16>().is_ok()),
        Type::Int32 => with_places(0).filter(|it| it.parse::<i32>().is_ok()),
        Type::Int64 => with_places(0).filter(|it| it.parse::<i64>().is_ok()),
        Type::Decimal(Some((_, scale))) => with_places(usize::try_from(*scale).ok()?),
        Type::Money { scale } => with_places((*scale).into()),
        _ => (is_numeric(column) || column == ty || (*ty == Type::Text && *column != Type::Bool)).then(|| text.into()),
    }
}
