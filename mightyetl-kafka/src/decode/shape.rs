//! One table, as its records show it.
//!
//! Partitions deliver a table's old and new versions in any order, so here a table only gains columns and its types
//! only widen. Each version has a layout of its own, which says how its values are written.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::{Column, Error, JsonRows, Result, Table, TableName, Type};

use super::Reading;
use super::connect::Schema;
use super::definitions::{Definition, History};
use super::json::{Object, Span};
use super::logical::{Dialect, Logical, Wire, innermost};
use super::types;

/// What a record says of how its rows are written.
#[derive(Clone, Default)]
pub(super) struct Version {
    /// That of the whole key or value.
    pub(super) schema: Option<Arc<Schema>>,
    pub(super) is_envelope: bool,
    pub(super) definition: Option<Arc<Definition>>,
    pub(super) dialect: Dialect,
}

impl Version {
    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        fn address<T>(shared: &Option<Arc<T>>) -> Option<*const T> {
            shared.as_ref().map(Arc::as_ptr)
        }
        (address(&self.schema), address(&self.definition), self.dialect)
            == (address(&other.schema), address(&other.definition), other.dialect)
    }

    fn row_schema(&self) -> Option<&Schema> {
        self.schema.as_deref().and_then(|schema| if self.is_envelope { schema.row() } else { Some(schema) })
    }

    /// Whether nothing says what the numbers and strings of its events stand for.
    pub(super) fn is_untyped(&self) -> bool {
        !self.dialect.is_flat && self.schema.is_none() && self.definition.is_none()
    }
}

#[derive(Clone)]
struct Layout {
    version: Version,
    /// By column, from its first value on.
    columns: Vec<Option<Logical>>,
}

/// For each column, where a row's text has its value.
pub(super) type Slots = Vec<Option<Span>>;

#[derive(Clone)]
pub(super) struct Shape {
    pub(super) table: Arc<Table>,
    /// The version that the targets were last told of.
    pub(super) announced: Option<Arc<Table>>,
    /// The `key` option, if it names this table.
    pub(super) given_key: Option<Arc<[String]>>,
    /// The columns of a target's table, once they have been asked for.
    pub(super) held: Option<Arc<[Column]>>,
    /// Whether those were asked for since the last row.
    pub(super) held_is_fresh: bool,
    pub(super) has_had_row: bool,
    pub(super) history: History,
    /// The definitions that the history is from.
    followed: Option<Arc<HashMap<TableName, History>>>,
    places: HashMap<String, usize>,
    /// The current one first.
    layouts: Vec<Layout>,
    inferred: JsonRows,
    /// The columns that have been warned of.
    warned: Vec<String>,
}

impl Shape {
    const MOST_LAYOUTS: usize = 32;

    pub(super) fn new(name: TableName, database: &str, reading: &Reading) -> Self {
        let mut table = Table::new(name.clone(), []);
        table.database = database.into();
        Self {
            table: table.into(),
            announced: None,
            given_key: reading.key.of(&name).map(Arc::from),
            held: None,
            held_is_fresh: false,
            has_had_row: false,
            history: Arc::default(),
            followed: None,
            places: HashMap::new(),
            layouts: Vec::new(),
            inferred: JsonRows::new(name),
            warned: Vec::new(),
        }
    }

    /// Turns to a version. Says whether it has met it before.
    #[inline]
    pub(super) fn turn_to(&mut self, version: &Version) -> bool {
        let found = self.layouts.iter().position(|layout| layout.version.is(version));
        found.inspect(|&index| self.layouts[..=index].rotate_right(1)).is_some()
    }

    /// Turns to a new version, and takes in all the columns that are known without a row.
    pub(super) fn add(&mut self, version: &Version, reading: &Reading) -> Result<()> {
        self.layouts.truncate(Self::MOST_LAYOUTS - 1);
        self.layouts.insert(0, Layout { version: version.clone(), columns: vec![None; self.table.columns.len()] });
        if let Some(latest) = self.history.last().cloned() {
            for column in &latest.columns {
                let place = self.place(&column.name, reading)?;
                self.resolve(place, None, reading)?;
            }
        }
        for field in version.row_schema().iter().flat_map(|row| &row.fields).filter(|it| !it.field.is_empty()) {
            let place = self.place(&field.field, reading)?;
            self.resolve(place, None, reading)?;
        }
        Ok(())
    }

    /// How the current version writes a column that has a value.
    #[inline]
    pub(super) fn logical(&self, place: usize) -> Option<&Logical> {
        self.layouts[0].columns[place].as_ref()
    }

    /// Finds a row's values. Says whether the table, as it is, takes them all.
    #[inline]
    pub(super) fn locate(&self, row: Object<'_>, slots: &mut Slots) -> Result<bool> {
        slots.clear();
        slots.resize(self.table.columns.len(), None);
        // Most rows have the columns in their order.
        let mut expected = 0;
        for ((name, json), member) in row.iter().zip(row.members) {
            let place = match self.table.columns.get(expected) {
                Some(column) if column.name == name => Some(expected),
                _ => self.places.get(&*name).copied(),
            };
            let suits = |&place: &usize| json == "null" || self.logical(place).is_some_and(|it| it.suits(json));
            let Some(place) = place.filter(suits) else { return Ok(false) };
            if slots[place].replace(member.value).is_some() {
                return Err(Error::record("the record has a key twice").in_column(name).with_remedy("remove one"));
            }
            expected = place + 1;
        }
        Ok(true)
    }

    /// Whether a row has a column that the table lacks.
    pub(super) fn lacks(&self, row: Object<'_>) -> bool {
        row.iter().any(|(name, _)| !self.places.contains_key(&*name))
    }

    /// Makes the table take a row.
    pub(super) fn grow(&mut self, row: Object<'_>, reading: &Reading) -> Result<()> {
        for (name, json) in row.iter() {
            let place = self.place(&name, reading)?;
            if json != "null" && !self.logical(place).is_some_and(|logical| logical.suits(json)) {
                self.resolve(place, Some(json), reading)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_key(&self, names: impl ExactSizeIterator<Item = impl AsRef<str>>) -> bool {
        let key = self.table.key.iter().map(|&place| &self.table.columns[place].name);
        names.len() == key.len() && names.zip(key).all(|(name, has)| name.as_ref() == has)
    }

    pub(super) fn set_key(&mut self, names: impl Iterator<Item = impl AsRef<str>>) -> Result<()> {
        let key = names.map(|name| self.places.get(name.as_ref()).copied().ok_or_else(|| lacks_key(name.as_ref())));
        let key = key.collect::<Result<Vec<_>>>()?;
        if key != self.table.key {
            let table = Arc::make_mut(&mut self.table);
            table.columns.iter_mut().enumerate().for_each(|(place, column)| column.nullable = !key.contains(&place));
            table.key = key;
        }
        Ok(())
    }

    /// Takes in definitions, if they have been read anew.
    #[inline]
    pub(super) fn follow(&mut self, tables: &Arc<HashMap<TableName, History>>) {
        if self.followed.as_ref().is_some_and(|followed| Arc::ptr_eq(followed, tables)) {
            return;
        }
        self.followed = Some(tables.clone());
        let history = tables.get(&self.table.name).filter(|history| !Arc::ptr_eq(history, &self.history));
        let Some((history, latest)) = history.and_then(|history| Some((history, history.last()?))) else { return };
        for column in history.iter().flat_map(|it| &it.columns).filter(|it| latest.column(&it.name).is_none()) {
            self.warn(
                &column.name,
                "the source has dropped or renamed it; in a target it stays as it is until a row changes",
            );
        }
        if latest.is_flat == Some(true) && latest.key.is_empty() && self.given_key.is_none() {
            tracing::warn!(
                "{} has no key, so in the flat format an update of it arrives as one more row",
                self.table.name
            );
        }
        self.history = history.clone();
        self.layouts.clear();
    }

    /// The index of a column, which is added if it is new.
    fn place(&mut self, name: &str, reading: &Reading) -> Result<usize> {
        if let Some(&place) = self.places.get(name) {
            return Ok(place);
        }
        let place = self.table.columns.len();
        if place >= JsonRows::MOST_COLUMNS {
            return Err(Error::record(format!("the records have over {} different keys", JsonRows::MOST_COLUMNS))
                .with_remedy("put keys that vary into an object of their own"));
        }
        let mut column = Column::new(name, Type::Text);
        column.backfill = self.history.iter().find_map(|it| it.column(name)).and_then(|it| it.backfill.clone());
        Arc::make_mut(&mut self.table).columns.push(column);
        self.places.insert(name.into(), place);
        self.layouts.iter_mut().for_each(|layout| layout.columns.push(None));
        self.resolve(place, None, reading).map(|()| place)
    }

    /// Works out how the current version writes a column, and gives the column a type that holds that.
    fn resolve(&mut self, place: usize, json: Option<&str>, reading: &Reading) -> Result<()> {
        let (version, name) = (self.layouts[0].version.clone(), self.table.columns[place].name.clone());
        let given = reading.types.of(&self.table.name, &name);
        let defined = version.definition.as_ref().and_then(|it| it.column(&name)?.ty.as_ref());
        let mut columns = self.held.iter().flat_map(|held| held.iter());
        let held = columns
            .clone()
            .find(|it| it.name == name)
            .or_else(|| columns.find(|it| it.name.eq_ignore_ascii_case(&name)));
        let held = held.map(|column| column.ty.clone());
        let described = version.row_schema().and_then(|row| row.get(&name));

        let logical = match (described.map(|it| it.logical(version.dialect.is_mysql)), given.or(defined), &held) {
            (Some(logical), Some(ty), _) => Some(logical.retyped(ty.clone(), version.dialect)),
            // A schema takes an hstore for JSON, and bits of any length for bits of the greatest.
            (Some(logical), None, Some(ty)) if is_finer(ty, &logical.ty) => Some(Logical { ty: ty.clone(), ..logical }),
            (Some(logical), None, _) => Some(logical),
            (None, Some(ty), _) => Some(Logical::declared(ty.clone(), version.dialect)),
            (None, None, Some(ty)) if !version.dialect.is_flat && !matches!(ty, Type::Text | Type::Int64) => {
                Some(Logical::presumed(ty.clone(), version.dialect))
            }
            (None, None, _) => None,
        };
        let is_inferred = logical.is_none();
        let logical = match logical {
            Some(logical) => Some(logical),
            None => self.infer(&name, held.as_ref(), json)?,
        };
        let is_undefined = version.is_untyped() || !version.dialect.is_flat && json.is_some();
        if is_inferred && is_undefined && held.is_none() {
            let advice = "its events have no schema, so a date, a time, a decimal or bytes in it would stay a number or \
                base64; if it holds any, create the target's table first, or give its type in `types`";
            self.warn(&name, advice);
        }
        if let Some(loss) =
            logical.as_ref().and_then(Logical::loss).filter(|_| !version.dialect.is_flat && !version.dialect.is_mysql)
        {
            self.warn(&name, loss);
        }

        let column = &self.table.columns[place];
        let mut versions = self.history.iter().filter(|_| given.is_none()).filter_map(|it| it.column(&name));
        let over_time = versions.clone().filter_map(|it| it.ty.clone()).reduce(|old, new| types::merged(&old, &new));
        let (ty, declared) = match (over_time, &logical) {
            (Some(ty), Some(logical)) if is_inferred && logical.ty != ty => (logical.ty.clone(), String::new()),
            (Some(ty), _) => (ty, versions.next_back().map(|it| it.declared.clone()).unwrap_or_default()),
            (None, Some(logical)) if is_inferred => (logical.ty.clone(), String::new()),
            (None, Some(logical)) => {
                let ty = types::merged(&column.ty, &logical.ty);
                (ty.clone(), types::name(&ty))
            }
            (None, None) => return Ok(()),
        };
        if (&column.ty, &column.declared_type) != (&ty, &declared) {
            let column = &mut Arc::make_mut(&mut self.table).columns[place];
            (column.ty, column.declared_type) = (ty, declared);
            self.layouts.iter_mut().for_each(|layout| layout.columns[place] = None);
        }
        // Only a value tells the inference of itself.
        self.layouts[0].columns[place] = logical.filter(|_| json.is_some() || !is_inferred);
        Ok(())
    }

    /// The type that a column's values so far suggest. It starts from the target's, which an earlier run inferred.
    fn infer(&mut self, name: &str, held: Option<&Type>, json: Option<&str>) -> Result<Option<Logical>> {
        let earlier = match held {
            Some(Type::Bool) => Some("true"),
            Some(Type::Int64) => Some("0"),
            Some(Type::Decimal(None)) => Some("0.5"),
            Some(Type::Json) => Some("{}"),
            _ => None,
        };
        let is_number = |ty: &Type| matches!(ty, Type::Int64 | Type::Decimal(_));
        for json in earlier.into_iter().chain(json) {
            let so_far = self.inferred.table().column(name).map(|place| &self.inferred.table().columns[place].ty);
            // JSON has no number for what is not finite.
            let any_number = Logical { ty: Type::Decimal(None), wire: Wire::Inferred };
            let json = if json.starts_with('"') && so_far.is_some_and(is_number) && any_number.suits(json) {
                "0.5"
            } else {
                json
            };
            self.inferred.learn(&format!("{{{}:{json}}}", serde_json::Value::from(name)))?;
        }
        let table = self.inferred.table();
        Ok(table.column(name).map(|place| Logical { ty: table.columns[place].ty.clone(), wire: Wire::Inferred }))
    }

    fn warn(&mut self, column: &str, what: &str) {
        if !self.warned.iter().any(|warned| warned == column) {
            tracing::warn!("column {column} of {}: {what}", self.table.name);
            self.warned.push(column.into());
        }
    }
}

fn is_finer(held: &Type, described: &Type) -> bool {
    match (held, described) {
        (Type::Other(name), Type::Json) => name == "hstore",
        // Without a length, it may be the column that a target has made for bits of a fixed one.
        (Type::Bits { length: Some(_), .. }, Type::Bits { .. } | Type::Bool) => true,
        (Type::Array { .. }, Type::Array { .. }) => is_finer(innermost(held), innermost(described)),
        _ => false,
    }
}

#[cold]
pub(super) fn lacks_key(column: &str) -> Error {
    Error::record("the record has no value for a column of its key")
        .in_column(column)
        .with_remedy("set `key` to columns that every row has; in Postgres, the replica identity has to include them")
}
