//! Opens a Parquet file so that Arrow reads each of its values exactly.
//!
//! Left to itself, Arrow's reader drops the months of an interval, wraps an `INT96` timestamp outside the years 1677
//! to 2262, and repeats in memory each long text that a dictionary holds once.

use std::fs::File;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{Compression, ConvertedType, LogicalType, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{DataType as Stored, Int96};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::FileReader;
use parquet::file::serialized_reader::SerializedFileReader;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor, Type, TypePtr};

use crate::warehouse::arrow_text::{EXTENSION, INTERVAL, JSON, UUID};

/// Reading a value recurses this deep.
const DEEPEST: usize = 100;

/// What a file says of itself.
pub(super) struct Footer {
    /// Its columns as they are declared, with nesting flattened.
    leaves: SchemaDescriptor,
    inferred: ArrowReaderMetadata,
}

impl Footer {
    pub(super) fn read(file: &File) -> Result<Self> {
        let mut inferred = ArrowReaderMetadata::load(file, ArrowReaderOptions::new())?;
        let leaves = inferred.parquet_schema().clone();
        if leaves.columns().iter().any(|leaf| leaf.path().parts().len() > DEEPEST) {
            return Err(ParquetError::General(format!("a column is nested over {DEEPEST} levels deep")));
        }
        let mut chunks = inferred.metadata().row_groups().iter().flat_map(|group| group.columns());
        if chunks.any(|chunk| matches!(chunk.compression(), Compression::BROTLI(_) | Compression::LZO)) {
            return Err(ParquetError::General("Brotli and LZO are not supported".into()));
        }
        if leaves.columns().iter().any(|leaf| leaf.converted_type() == ConvertedType::INTERVAL) {
            let plain = SchemaDescriptor::new(without_intervals(&leaves.root_schema_ptr())?);
            inferred = ArrowReaderMetadata::load(file, ArrowReaderOptions::new().with_parquet_schema(plain.into()))?;
        }
        Ok(Self { leaves, inferred })
    }

    /// The leaves that count nanoseconds, and their size in the file.
    pub(super) fn in_nanos(&self) -> Result<(Vec<usize>, u64)> {
        let mut found = Vec::new();
        self.fields(&mut |leaf, field| {
            use {DataType::*, TimeUnit::Nanosecond};
            let is_nanos =
                matches!(field.data_type(), Timestamp(Nanosecond, _) | Time64(Nanosecond) | Duration(Nanosecond));
            found.extend(is_nanos.then_some(leaf));
            field
        })?;
        let groups = self.inferred.metadata().row_groups().iter();
        let sizes = groups.flat_map(|group| found.iter().map(|&leaf| group.column(leaf).compressed_size() as u64));
        let bytes = sizes.fold(0, u64::saturating_add);
        Ok((found, bytes))
    }

    /// The name of the column that a leaf is in.
    pub(super) fn column_of(&self, leaf: usize) -> &str {
        self.leaves.get_column_root(leaf).name()
    }

    /// How to read the file, given the leaves that are [finer](is_finer) than microseconds.
    pub(super) fn exact(&self, finer: &[usize]) -> Result<ArrowReaderMetadata> {
        let fields = self.fields(&mut |leaf, field| exact(field, &self.leaves.column(leaf), finer.contains(&leaf)))?;
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        ArrowReaderMetadata::try_new(self.inferred.metadata().clone(), options)
    }

    /// The fields, with each leaf as `change` leaves it.
    fn fields(&self, change: &mut dyn FnMut(usize, Field) -> Field) -> Result<Fields> {
        fn visit(field: &FieldRef, change: &mut dyn FnMut(Field) -> Field) -> FieldRef {
            let ty = match field.data_type() {
                DataType::List(element) => DataType::List(visit(element, change)),
                DataType::LargeList(element) => DataType::LargeList(visit(element, change)),
                DataType::ListView(element) | DataType::LargeListView(element) => {
                    DataType::List(visit(element, change))
                }
                DataType::FixedSizeList(element, length) => DataType::FixedSizeList(visit(element, change), *length),
                DataType::Map(entries, sorted) => DataType::Map(visit(entries, change), *sorted),
                DataType::Struct(fields) => DataType::Struct(fields.iter().map(|it| visit(it, change)).collect()),
                DataType::Dictionary(_, values) => {
                    return change((**field).clone().with_data_type((**values).clone())).into();
                }
                _ => return change((**field).clone()).into(),
            };
            (**field).clone().with_data_type(ty).into()
        }
        let mut leaves = 0..self.leaves.num_columns();
        let mut change = |field| match leaves.next() {
            Some(leaf) => change(leaf, field),
            None => field,
        };
        let fields = self.inferred.schema().fields().iter().map(|field| visit(field, &mut change)).collect();
        if leaves.is_empty() { Ok(fields) } else { Err(ParquetError::General("a column has no Arrow type".into())) }
    }
}

fn exact(mut field: Field, leaf: &ColumnDescriptor, is_finer: bool) -> Field {
    let extension = match (leaf.logical_type_ref(), leaf.converted_type()) {
        (Some(LogicalType::Uuid), _) => Some(UUID),
        (Some(LogicalType::Json), _) | (_, ConvertedType::JSON) => Some(JSON),
        (_, ConvertedType::INTERVAL) => Some(INTERVAL),
        _ => None,
    };
    field.metadata_mut().extend(extension.map(|name| (EXTENSION.into(), name.into())));
    let ty = match field.data_type() {
        _ if leaf.converted_type() == ConvertedType::ENUM => DataType::Utf8View,
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        DataType::Timestamp(_, zone) if leaf.physical_type() == Physical::INT96 => {
            DataType::Timestamp(if is_finer { TimeUnit::Nanosecond } else { TimeUnit::Microsecond }, zone.clone())
        }
        same => same.clone(),
    };
    field.with_data_type(ty)
}

/// The same type with twelve plain bytes for each interval.
fn without_intervals(ty: &TypePtr) -> Result<TypePtr> {
    Ok(Arc::new(match &**ty {
        Type::GroupType { basic_info, fields } => Type::GroupType {
            basic_info: basic_info.clone(),
            fields: fields.iter().map(without_intervals).collect::<Result<_>>()?,
        },
        Type::PrimitiveType { basic_info: info, .. } if info.converted_type() == ConvertedType::INTERVAL => {
            let bytes = Type::primitive_type_builder(info.name(), Physical::FIXED_LEN_BYTE_ARRAY).with_length(12);
            bytes.with_repetition(info.repetition()).build()?
        }
        other => other.clone(),
    }))
}

/// Whether a leaf that counts nanoseconds has a value that is not whole microseconds.
pub(super) fn is_finer(file: &File, leaf: usize) -> Result<bool> {
    fn each<T: Stored>(mut reader: ColumnReaderImpl<T>, mut take: impl FnMut(&T::T)) -> Result<()> {
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        while reader.read_records(4096, Some(&mut definitions), Some(&mut repetitions), &mut values)?.2 > 0 {
            values.drain(..).for_each(|value| take(&value));
            definitions.clear();
            repetitions.clear();
        }
        Ok(())
    }
    let (reader, mut is_finer, mut is_far) = (SerializedFileReader::new(file.try_clone()?)?, false, false);
    for group in 0..reader.num_row_groups() {
        match reader.get_row_group(group)?.get_column_reader(leaf)? {
            ColumnReader::Int64ColumnReader(reader) => each(reader, |nanos| is_finer |= nanos % 1000 != 0)?,
            ColumnReader::Int96ColumnReader(reader) => each(reader, |at: &Int96| {
                is_finer |= at.to_nanos() != at.to_micros().wrapping_mul(1000);
                is_far |= at.to_micros().abs_diff(0) >= i64::MAX as u64 / 1000;
            })?,
            _ => {}
        }
    }
    match is_finer && is_far {
        true => {
            Err(ParquetError::General("an INT96 column has both nanoseconds and years outside 1677 to 2262".into()))
        }
        false => Ok(is_finer),
    }
}
