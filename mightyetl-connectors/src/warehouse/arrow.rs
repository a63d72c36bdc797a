//! Cells into Arrow's columns.

use std::sync::Arc;

use arrow_array::builder::{
    ArrayBuilder, BinaryBuilder, BooleanBuilder, Date32Builder, Decimal128Builder, ListBuilder, PrimitiveBuilder,
    StringBuilder, TimestampMicrosecondBuilder,
};
use arrow_array::types::{Float32Type, Float64Type, Int16Type, Int32Type, Int64Type};
use arrow_array::{ArrayRef, ArrowPrimitiveType, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use arrow_select::filter::filter_record_batch;
use mightyetl_core::{Cell, Error, Result, Table, value};

use super::types::{self, WarehouseType};

impl WarehouseType {
    pub(crate) fn arrow(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int16 => DataType::Int16,
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            &Self::Decimal { precision, scale } => DataType::Decimal128(precision, scale as i8),
            Self::Text => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::List { element, .. } => DataType::List(element.as_element()),
        }
    }

    fn as_element(&self) -> FieldRef {
        Arc::new(Field::new("element", self.arrow(), true))
    }

    /// A column with one value, or NULL, in every row.
    pub(crate) fn repeated(&self, text: Option<&str>, rows: usize) -> Result<ArrayRef> {
        let mut builder = Builder::new(self);
        (0..rows).try_for_each(|_| builder.push(text))?;
        Ok(ArrayBuilder::finish(&mut builder))
    }
}

/// Rows, gathered column by column. Every column is nullable.
pub(crate) struct Columns {
    schema: SchemaRef,
    builders: Vec<Builder>,
    /// How many rows the builders have, and which of them were refused. Arrow's builders cannot take a value back, so
    /// such a row is filled up with NULLs, and left out at the end.
    rows: usize,
    refused: Vec<usize>,
    size: usize,
}

impl Columns {
    pub(crate) fn new(columns: impl IntoIterator<Item = (impl Into<String>, WarehouseType)>) -> Self {
        let column = |(name, ty): (_, WarehouseType)| (Field::new(name, ty.arrow(), true), Builder::new(&ty));
        let (fields, builders): (Vec<_>, _) = columns.into_iter().map(column).unzip();
        Self { schema: Arc::new(Schema::new(fields)), builders, rows: 0, refused: Vec::new(), size: 0 }
    }

    pub(crate) fn of(table: &Table) -> Self {
        Self::new(table.columns.iter().map(|column| (&column.name, WarehouseType::of(&column.ty))))
    }

    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(crate) fn len(&self) -> usize {
        self.rows - self.refused.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// About how many bytes it holds. It should be [finished](Self::finish) every few megabytes.
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// Adds a row, with NULL for a cell that is unchanged or missing. After an error the row is not added.
    #[inline]
    pub(crate) fn push<'c>(&mut self, cells: impl IntoIterator<Item = Cell<'c>>) -> Result<()> {
        let mut cells = cells.into_iter().fuse();
        self.rows += 1;
        for (index, builder) in self.builders.iter_mut().enumerate() {
            let text = cells.next().and_then(Cell::value);
            self.size += size_of::<u64>() + text.map_or(0, str::len);
            if let Err(error) = builder.push(text) {
                return Err(self.refuse(index, error));
            }
        }
        debug_assert!(cells.next().is_none(), "a row has more cells than there are columns");
        Ok(())
    }

    #[cold]
    fn refuse(&mut self, column: usize, error: Error) -> Error {
        for builder in self.builders.iter_mut().filter(|builder| builder.len() < self.rows) {
            _ = builder.push(None);
        }
        self.refused.push(self.rows - 1);
        // A caller has no reason to finish columns without rows.
        if self.is_empty() {
            self.finish();
        }
        error.in_column(self.schema.field(column).name())
    }

    /// Takes the rows out.
    pub(crate) fn finish(&mut self) -> RecordBatch {
        let arrays = self.builders.iter_mut().map(ArrayBuilder::finish).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        let mut batch = RecordBatch::try_new_with_options(self.schema.clone(), arrays, &options)
            .expect("each builder has its field's type and a value for each row");
        if !self.refused.is_empty() {
            let mut kept = vec![true; self.rows];
            self.refused.drain(..).for_each(|row| kept[row] = false);
            batch = filter_record_batch(&batch, &BooleanArray::from(kept)).expect("the filter has every row");
        }
        (self.rows, self.size) = (0, 0);
        batch
    }
}

/// One column's builder.
enum Builder {
    Boolean(BooleanBuilder),
    Int16(PrimitiveBuilder<Int16Type>),
    Int32(PrimitiveBuilder<Int32Type>),
    Int64(PrimitiveBuilder<Int64Type>),
    Float32(PrimitiveBuilder<Float32Type>),
    Float64(PrimitiveBuilder<Float64Type>),
    Decimal(Decimal128Builder, u8, u8),
    Text(StringBuilder),
    /// With room to decode a value in.
    Binary(BinaryBuilder, Vec<u8>),
    Date(Date32Builder),
    Timestamp(TimestampMicrosecondBuilder),
    List(Box<ListBuilder<Builder>>, u8),
}

/// Evaluates `$body` with `$builder` as Arrow's builder, whichever type that is.
macro_rules! with_builder {
    ($self:ident, $builder:ident => $body:expr) => {
        match $self {
            Self::Boolean($builder) => $body,
            Self::Int16($builder) => $body,
            Self::Int32($builder) => $body,
            Self::Int64($builder) => $body,
            Self::Float32($builder) => $body,
            Self::Float64($builder) => $body,
            Self::Decimal($builder, ..) => $body,
            Self::Text($builder) => $body,
            Self::Binary($builder, _) => $body,
            Self::Date($builder) => $body,
            Self::Timestamp($builder) => $body,
            Self::List($builder, _) => $body,
        }
    };
}

impl Builder {
    /// It starts without room, as there may be one for each column of thousands of tables.
    fn new(ty: &WarehouseType) -> Self {
        fn primitive<T: ArrowPrimitiveType>(ty: &WarehouseType) -> PrimitiveBuilder<T> {
            PrimitiveBuilder::with_capacity(0).with_data_type(ty.arrow())
        }
        match ty {
            WarehouseType::Boolean => Self::Boolean(BooleanBuilder::with_capacity(0)),
            WarehouseType::Int16 => Self::Int16(primitive(ty)),
            WarehouseType::Int32 => Self::Int32(primitive(ty)),
            WarehouseType::Int64 => Self::Int64(primitive(ty)),
            WarehouseType::Float32 => Self::Float32(primitive(ty)),
            WarehouseType::Float64 => Self::Float64(primitive(ty)),
            &WarehouseType::Decimal { precision, scale } => Self::Decimal(primitive(ty), precision, scale),
            WarehouseType::Text => Self::Text(StringBuilder::with_capacity(0, 0)),
            WarehouseType::Binary => Self::Binary(BinaryBuilder::with_capacity(0, 0), Vec::new()),
            WarehouseType::Date => Self::Date(primitive(ty)),
            WarehouseType::Timestamp | WarehouseType::TimestampTz => Self::Timestamp(primitive(ty)),
            WarehouseType::List { element, delimiter } => {
                let list = ListBuilder::with_capacity(Self::new(element), 0).with_field(element.as_element());
                Self::List(Box::new(list), *delimiter)
            }
        }
    }

    /// After an error it may or may not have gained a value.
    #[inline]
    fn push(&mut self, text: Option<&str>) -> Result<()> {
        let Some(text) = text else {
            with_builder!(self, builder => builder.append_null());
            return Ok(());
        };
        match self {
            Self::Boolean(builder) => builder.append_value(value::boolean(text)?),
            Self::Int16(builder) => builder.append_value(types::integer(text)?),
            Self::Int32(builder) => builder.append_value(types::integer(text)?),
            Self::Int64(builder) => builder.append_value(types::integer(text)?),
            Self::Float32(builder) => builder.append_value(types::float(text)?),
            Self::Float64(builder) => builder.append_value(types::float(text)?),
            Self::Decimal(builder, precision, scale) => {
                builder.append_value(types::unscaled(text, *precision, *scale)?);
            }
            Self::Text(builder) => {
                has_room(builder.values_slice().len() + text.len())?;
                builder.append_value(text);
            }
            Self::Binary(builder, bytes) => {
                bytes.clear();
                value::bytes(text, bytes)?;
                has_room(builder.values_slice().len() + bytes.len())?;
                builder.append_value(bytes);
            }
            Self::Date(builder) => builder.append_value(types::days(text)?),
            Self::Timestamp(builder) => builder.append_value(types::micros(text)?),
            Self::List(builder, delimiter) => {
                let pushed = types::each_element(text, *delimiter, |text| builder.values().push(text.as_deref()));
                // Elements that were left open would become the next row's.
                builder.append(true);
                pushed?;
            }
        }
        Ok(())
    }
}

/// Arrow's offsets have 32 bits, and its builders panic beyond them.
#[inline]
fn has_room(bytes: usize) -> Result<()> {
    i32::try_from(bytes).map(drop).map_err(|_| Error::record("a column cannot take 2 GiB at once"))
}

impl ArrayBuilder for Builder {
    fn len(&self) -> usize {
        with_builder!(self, builder => builder.len())
    }

    fn finish(&mut self) -> ArrayRef {
        with_builder!(self, builder => Arc::new(builder.finish()))
    }

    fn finish_cloned(&self) -> ArrayRef {
        with_builder!(self, builder => Arc::new(builder.finish_cloned()))
    }

    fn as_any(&self) -> &dyn std::any::Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn std::any::Any {
        self
    }

    fn into_box_any(self: Box<Self>) -> Box<dyn std::any::Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::warehouse::arrow_text::Texts;

    fn texts(batch: &RecordBatch) -> Vec<Vec<Option<String>>> {
        let columns: Vec<_> = batch.columns().iter().map(|array| Texts::new(array).unwrap()).collect();
        let cell = |column: &Texts<'_>, row| column.cell(row, &mut String::new()).unwrap().value().map(Into::into);
        (0..batch.num_rows()).map(|row| columns.iter().map(|column| cell(column, row)).collect()).collect()
    }

    /// Canonical text, and now and then a value that the column cannot hold.
    fn row() -> impl Strategy<Value = [Option<String>; 5]> {
        [
            "-?[1-9][0-9]{0,4}",
            "-?[1-9][0-9]{0,36}\\.[0-9]{2}|0\\.0[0-9]",
            "\\{([a-c]|\"a b\"|NULL)(,[a-c]|,NULL|,\\{a\\}){0,2}\\}",
            "\\\\x([0-9a-f]{2}){0,3}z?",
            "[0-9]{3}[1-9]-0[1-9]-(1[0-9]|31) 1[0-9]:00:59(\\.[0-9]{0,5}[1-9])?\\+00",
        ]
        .map(prop::option::of)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(40) })]

        #[test]
        fn rows_that_pass_the_check_read_back_and_others_leave_no_trace(
            batches in prop::collection::vec(prop::collection::vec(row(), 0..20), 2),
        ) {
            use WarehouseType::*;
            let list = List { element: Box::new(Text), delimiter: b',' };
            let types = [Int16, Decimal { precision: 38, scale: 2 }, list, Binary, TimestampTz];
            let mut columns = Columns::new(["a", "b", "c", "d", "e"].into_iter().zip(types.clone()));
            for mut rows in batches {
                rows.retain(|row| {
                    let fits = types.iter().zip(row).all(|(ty, text)| text.iter().all(|text| ty.check(text).is_ok()));
                    assert_eq!(columns.push(row.iter().map(|text| text.as_deref().into())).is_ok(), fits);
                    fits
                });
                prop_assert_eq!(columns.len(), rows.len());
                prop_assert_eq!(texts(&columns.finish()), rows);
            }
        }
    }
}
