//! Typed access to rows, through serde.

mod cell;
mod mismatch;
mod shape;
#[cfg(test)]
mod tests;

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use self::mismatch::Mismatch;
use self::shape::Value;
use crate::{Error, Result, Row};

impl<'a> Row<'a> {
    /// Reads one column as any serde type. An error names the table and the column, and never the value.
    ///
    /// | Column | Reads as |
    /// | --- | --- |
    /// | any | `&str` or `String`: the cell's text, untouched |
    /// | integer, float, boolean | Rust's own types, if the value is in range |
    /// | decimal | `rust_decimal::Decimal` if it holds the value exactly, or a float |
    /// | bytes | `Vec<u8>` |
    /// | date, time, timestamp | the types of jiff or chrono, through RFC 3339 |
    /// | enum, text | an enum whose variants are the labels |
    /// | array | `Vec<T>`, nested as the array is |
    /// | JSON | any type |
    ///
    /// NULL needs an `Option`. A cell that the source did not send needs a [`MaybeUnchanged`].
    pub fn get<T: Deserialize<'a>>(self, column: &str) -> Result<T> {
        let table = self.table();
        let index = table.column(column).ok_or_else(|| Mismatch::no_column(column));
        index.and_then(|index| self.read(index, PhantomData)).map_err(|mismatch| self.refuse(mismatch))
    }

    /// Reads the row as a struct or a map by column name, or as a tuple in column order. Each cell is read as by
    /// [`get`](Self::get), and those that a struct does not name are passed over.
    pub fn deserialize<T: Deserialize<'a>>(self) -> Result<T> {
        T::deserialize(Columns { row: self, next: 0 }).map_err(|mismatch| self.refuse(mismatch.reading::<T>()))
    }

    fn read<S: DeserializeSeed<'a>>(self, index: usize, seed: S) -> Result<S::Value, Mismatch> {
        let column = &self.table().columns[index];
        Value::new(self.cell(index), &column.ty).read(seed).map_err(|mismatch| mismatch.in_column(&column.name))
    }

    fn refuse(self, mismatch: Mismatch) -> Error {
        Error::from(mismatch).in_table(&self.table().name)
    }
}

/// A cell that may be [`Cell::Unchanged`](crate::Cell::Unchanged). Put any `Option` inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MaybeUnchanged<T> {
    /// The source did not send it.
    Unchanged,
    /// The source sent this.
    Sent(T),
}

/// The name by which a [`MaybeUnchanged`] makes itself known to the deserializer.
const MAYBE_UNCHANGED: &str = "$mightyetl::MaybeUnchanged";

impl<'de, T: Deserialize<'de>> Deserialize<'de> for MaybeUnchanged<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = MaybeUnchanged<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a cell")
            }

            fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
                Ok(MaybeUnchanged::Unchanged)
            }

            fn visit_newtype_struct<D: Deserializer<'de>>(self, sent: D) -> Result<Self::Value, D::Error> {
                T::deserialize(sent).map(MaybeUnchanged::Sent)
            }
        }

        deserializer.deserialize_newtype_struct(MAYBE_UNCHANGED, Either(PhantomData))
    }
}

struct Columns<'a> {
    row: Row<'a>,
    next: usize,
}

impl<'a> Deserializer<'a> for Columns<'a> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_map(self)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_seq(self)
    }

    fn deserialize_tuple<V: Visitor<'a>>(self, len: usize, visitor: V) -> Result<V::Value, Mismatch> {
        match self.row.table().columns.len() {
            width if width == len => visitor.visit_seq(self),
            width => Err(Mismatch::new(format!("a row of {width} columns cannot fill a tuple of {len}"))),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'a>>(self, _: &str, len: usize, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct map
        struct enum identifier ignored_any
    }
}

impl<'a> MapAccess<'a> for Columns<'a> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        let Some(column) = self.row.table().columns.get(self.next) else { return Ok(None) };
        let key = seed.deserialize(BorrowedStrDeserializer::<Mismatch>::new(&column.name));
        key.map(Some).map_err(|mismatch| mismatch.in_column(&column.name))
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Mismatch> {
        self.next += 1;
        self.row.read(self.next - 1, seed)
    }
}

impl<'a> SeqAccess<'a> for Columns<'a> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        (self.next < self.row.table().columns.len()).then(|| self.next_value_seed(seed)).transpose()
    }
}
