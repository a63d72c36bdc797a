//! Arrow's columns back into cells.
//!
//! A list of plain values becomes an array. Any other nested value becomes JSON.

use std::fmt::Write;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayAccessor, OffsetSizeTrait};
use arrow_schema::{DataType, Field, TimeUnit};
use mightyetl_core::value::{self, Interval, Invalid, Timestamp};
use mightyetl_core::{Cell, Error, Result, Type};

/// The key of a field's metadata that says what its bytes or text mean, and the values that count here.
pub(crate) const EXTENSION: &str = "ARROW:extension:name";
pub(crate) const JSON: &str = "arrow.json";
pub(crate) const UUID: &str = "arrow.uuid";
/// Parquet's twelve bytes: months, days and milliseconds.
pub(crate) const INTERVAL: &str = "mightyetl.interval";

const MICROS_IN_DAY: i128 = 86_400_000_000;

/// The type of the cells that [`Texts`] makes of a column, if it can.
///
/// A time in nanoseconds fits its type only if they are whole microseconds.
pub(crate) fn type_of(field: &Field) -> Option<Type> {
    use DataType::*;
    let precision = |unit: &TimeUnit| match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond | TimeUnit::Nanosecond => 6,
    };
    Some(match (field.data_type(), field.extension_type_name()) {
        (Utf8 | LargeUtf8 | Utf8View, Some(JSON)) => Type::Json,
        (FixedSizeBinary(16), Some(UUID)) => Type::Uuid,
        (FixedSizeBinary(12), Some(INTERVAL)) | (Duration(_), _) => Type::Interval,
        (Null | Utf8 | LargeUtf8 | Utf8View, _) => Type::Text,
        (Binary | LargeBinary | BinaryView | FixedSizeBinary(_), _) => Type::Bytes,
        (Boolean, _) => Type::Bool,
        (Int8 | UInt8 | Int16, _) => Type::Int16,
        (UInt16 | Int32, _) => Type::Int32,
        (UInt32 | Int64, _) => Type::Int64,
        (UInt64, _) => Type::Decimal(Some((20, 0))),
        (Float16 | Float32, _) => Type::Float32,
        (Float64, _) => Type::Float64,
        (&(Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s)), _) => {
            Type::Decimal(Some((p.into(), s.into())))
        }
        (Date32 | Date64, _) => Type::Date,
        (Time32(unit) | Time64(unit), _) => Type::Time { precision: precision(unit) },
        (Timestamp(unit, None), _) => Type::Timestamp { precision: precision(unit) },
        (Timestamp(unit, Some(_)), _) => Type::TimestampTz { precision: precision(unit) },
        (Dictionary(_, values), _) => type_of(&field.clone().with_data_type((**values).clone()))?,
        (List(element) | LargeList(element) | FixedSizeList(element, _), _) => match type_of(element)? {
            _ if element.data_type().is_nested() => Type::Json,
            element => Type::Array { element: Box::new(element), delimiter: b',' },
        },
        (Struct(fields), _) => fields.iter().all(|field| type_of(field).is_some()).then_some(Type::Json)?,
        (Map(entries, _), _) => type_of(entries)?,
        _ => return None,
    })
}

/// Appends the text of a row's value, and says whether it has one.
type Writer<'a> = Box<dyn Fn(usize, &mut String) -> Result<bool> + Send + Sync + 'a>;
/// The rows of its child that a list or a map has in a row.
type Children<'a> = Box<dyn Fn(usize) -> Range<usize> + Send + Sync + 'a>;

/// The canonical text of each value of a column.
pub(crate) struct Texts<'a> {
    ty: Type,
    write: Writer<'a>,
}

impl<'a> Texts<'a> {
    pub(crate) fn new(array: &'a dyn Array) -> Result<Self> {
        Self::of(&Field::new("", array.data_type().clone(), true), array)
    }

    /// The same, for a column whose field may name an [extension](EXTENSION).
    pub(crate) fn of(field: &Field, array: &'a dyn Array) -> Result<Self> {
        let ty = type_of(field).ok_or_else(|| unknown(field))?;
        let write: Writer<'a> = match array.as_any_dictionary_opt() {
            Some(dictionary) if !dictionary.values().is_empty() => {
                let field = field.clone().with_data_type(dictionary.values().data_type().clone());
                let (keys, values) = (dictionary.normalized_keys(), Self::of(&field, dictionary.values())?);
                Box::new(move |row, out: &mut String| Ok(array.is_valid(row) && (values.write)(keys[row], out)?))
            }
            Some(_) => Box::new(|_, _: &mut String| Ok(false)),
            None if field.data_type().is_nested() => nested(field, &ty, array)?,
            None => plain(field, &ty, array)?,
        };
        Ok(Self { ty, write })
    }

    /// The cell of a row, with its text in `scratch`.
    #[inline]
    pub(crate) fn cell<'s>(&self, row: usize, scratch: &'s mut String) -> Result<Cell<'s>> {
        scratch.clear();
        Ok(if (self.write)(row, scratch)? { Cell::Value(scratch) } else { Cell::Null })
    }

    fn json(&self, row: usize, scratch: &mut String, out: &mut Vec<u8>) -> Result<()> {
        match self.cell(row, scratch)?.value() {
            Some(text) => self.ty.write_json(text, out),
            None => out.extend_from_slice(b"null"),
        }
        Ok(())
    }
}

fn unknown(field: &Field) -> Error {
    Error::fatal(format!("values of the type {} cannot be read", field.data_type())).in_column(field.name())
}

/// The writer of an array whose values `write` can append.
fn each<'a, A>(array: A, write: impl Fn(A::Item, &mut String) -> Result<()> + Send + Sync + 'a) -> Writer<'a>
where
    A: ArrayAccessor + 'a,
{
    Box::new(move |row, out| if array.is_null(row) { Ok(false) } else { write(array.value(row), out).map(|()| true) })
}

fn plain<'a>(field: &Field, ty: &Type, array: &'a dyn Array) -> Result<Writer<'a>> {
    use DataType::*;
    use TimeUnit::*;
    macro_rules! primitive {
        ($ty:ty, |$value:ident, $out:ident| $write:expr) => {
            each(array.as_primitive::<$ty>(), move |$value, $out| {
                $write;
                Ok(())
            })
        };
    }
    macro_rules! integer {
        ($ty:ty) => {
            primitive!($ty, |number, out| _ = write!(out, "{number}"))
        };
    }
    macro_rules! decimal {
        ($ty:ty, $scale:ident) => {
            primitive!($ty, |number, out| value::write_unscaled(&mut number.to_be_bytes(), $scale.into(), out)?)
        };
    }
    macro_rules! count {
        ($ty:ty, $nanos:expr) => {{
            let ty = ty.clone();
            primitive!($ty, |count, out| write_nanos(&ty, i128::from(count) * $nanos, out)?)
        }};
    }
    let is_json = *ty == Type::Json;
    let text = move |text: &str, out: &mut String| {
        // JSON is embedded unparsed from here on.
        if is_json && serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() {
            return Err(Invalid("JSON document").into());
        }
        out.push_str(text);
        Ok(())
    };
    let write_bytes = match ty {
        Type::Uuid => write_uuid,
        Type::Interval => write_interval,
        _ => value::write_bytes,
    };
    let bytes = move |bytes: &[u8], out: &mut String| {
        write_bytes(bytes, out);
        Ok(())
    };
    Ok(match *array.data_type() {
        Null => Box::new(|_, _| Ok(false)),
        Boolean => each(array.as_boolean(), move |is, out| text(if is { "t" } else { "f" }, out)),
        Int8 => integer!(Int8Type),
        Int16 => integer!(Int16Type),
        Int32 => integer!(Int32Type),
        Int64 => integer!(Int64Type),
        UInt8 => integer!(UInt8Type),
        UInt16 => integer!(UInt16Type),
        UInt32 => integer!(UInt32Type),
        UInt64 => integer!(UInt64Type),
        Float16 => primitive!(Float16Type, |number, out| value::write_float32(number.to_f32(), out)),
        Float32 => primitive!(Float32Type, |number, out| value::write_float32(number, out)),
        Float64 => primitive!(Float64Type, |number, out| value::write_float64(number, out)),
        Decimal32(_, scale) => decimal!(Decimal32Type, scale),
        Decimal64(_, scale) => decimal!(Decimal64Type, scale),
        Decimal128(_, scale) => decimal!(Decimal128Type, scale),
        Decimal256(_, scale) => decimal!(Decimal256Type, scale),
        Utf8 => each(array.as_string::<i32>(), text),
        LargeUtf8 => each(array.as_string::<i64>(), text),
        Utf8View => each(array.as_string_view(), text),
        Binary => each(array.as_binary::<i32>(), bytes),
        LargeBinary => each(array.as_binary::<i64>(), bytes),
        BinaryView => each(array.as_binary_view(), bytes),
        FixedSizeBinary(_) => each(array.as_fixed_size_binary(), bytes),
        Date32 => primitive!(Date32Type, |days, out| write_date(days, out)),
        Date64 => count!(Date64Type, 1_000_000),
        Time32(Second) => count!(Time32SecondType, 1_000_000_000),
        Time32(Millisecond) => count!(Time32MillisecondType, 1_000_000),
        Time64(Microsecond) => count!(Time64MicrosecondType, 1000),
        Time64(Nanosecond) => count!(Time64NanosecondType, 1),
        Timestamp(Second, _) => count!(TimestampSecondType, 1_000_000_000),
        Timestamp(Millisecond, _) => count!(TimestampMillisecondType, 1_000_000),
        Timestamp(Microsecond, _) => count!(TimestampMicrosecondType, 1000),
        Timestamp(Nanosecond, _) => count!(TimestampNanosecondType, 1),
        Duration(Second) => count!(DurationSecondType, 1_000_000_000),
        Duration(Millisecond) => count!(DurationMillisecondType, 1_000_000),
        Duration(Microsecond) => count!(DurationMicrosecondType, 1000),
        Duration(Nanosecond) => count!(DurationNanosecondType, 1),
        _ => return Err(unknown(field)),
    })
}

/// DuckDB and others write the infinities as the largest count and its opposite.
fn write_date(days: i32, out: &mut String) {
    match days {
        i32::MAX => out.push_str("infinity"),
        ..=-2_147_483_647 => out.push_str("-infinity"),
        _ => value::write_date(days, out),
    }
}

/// Appends a count of nanoseconds as a value of `ty`, with nine places if six do not hold it.
fn write_nanos(ty: &Type, nanos: i128, out: &mut String) -> Result<(), Invalid> {
    let is_span = matches!(ty, Type::Time { .. } | Type::Interval);
    let (micros, rest) = match is_span {
        true => (nanos.abs() / 1000, nanos.abs() % 1000),
        false => (nanos.div_euclid(1000), nanos.rem_euclid(1000)),
    };
    if matches!(ty, Type::Time { .. }) && !(0..=MICROS_IN_DAY * 1000).contains(&nanos) {
        return Err(Invalid("time"));
    }
    if is_span {
        out.extend((nanos < 0).then_some('-'));
        value::write_time(micros, out);
    } else if micros.abs() == i128::from(i64::MAX) {
        // As with dates. The largest count of nanoseconds is a real time, in the year 2262.
        out.push_str(if nanos < 0 { "-infinity" } else { "infinity" });
        return Ok(());
    } else {
        let days = micros.div_euclid(MICROS_IN_DAY).try_into().map_err(|_| Invalid("timestamp"))?;
        let at = Timestamp { days, micros: micros.rem_euclid(MICROS_IN_DAY) as i64 };
        // Nanoseconds reach no year before Christ, so no era follows the places that are added.
        match ty {
            Type::Date => value::write_date(days, out),
            Type::TimestampTz { .. } if rest == 0 => value::write_timestamp(at, "+00", out),
            _ => value::write_timestamp(at, "", out),
        }
    }
    if rest != 0 {
        let fraction = micros.rem_euclid(1_000_000);
        if fraction != 0 {
            out.truncate(out.rfind('.').unwrap_or(out.len()));
        }
        _ = write!(out, ".{fraction:06}{rest:03}");
        out.truncate(out.trim_end_matches('0').len());
        out.push_str(if matches!(ty, Type::TimestampTz { .. }) { "+00" } else { "" });
    }
    Ok(())
}

fn write_uuid(bytes: &[u8], out: &mut String) {
    for (place, byte) in bytes.iter().enumerate() {
        _ = write!(out, "{}{byte:02x}", if matches!(place, 4 | 6 | 8 | 10) { "-" } else { "" });
    }
}

/// Parquet calls the parts unsigned, but 2³¹ months or days can only be a negative count.
fn write_interval(bytes: &[u8], out: &mut String) {
    let [months, days, millis] = [0, 1, 2].map(|part| u32::from_le_bytes(bytes.as_chunks().0[part]));
    value::write_interval(Interval { months: months as i32, days: days as i32, micros: i64::from(millis) * 1000 }, out);
}

fn nested<'a>(field: &Field, ty: &Type, array: &'a dyn Array) -> Result<Writer<'a>> {
    fn between<O: OffsetSizeTrait>(offsets: &[O]) -> Children<'_> {
        Box::new(|row| offsets[row].as_usize()..offsets[row + 1].as_usize())
    }
    let (element, values, children): (_, _, Children<'a>) = match field.data_type() {
        DataType::List(element) => {
            (element, array.as_list::<i32>().values(), between(array.as_list::<i32>().offsets()))
        }
        DataType::LargeList(element) => {
            (element, array.as_list::<i64>().values(), between(array.as_list::<i64>().offsets()))
        }
        DataType::FixedSizeList(element, length) => {
            let length = *length as usize;
            (element, array.as_fixed_size_list().values(), Box::new(move |row| row * length..(row + 1) * length))
        }
        DataType::Struct(fields) => {
            let member = |(field, array): (&_, &'a _)| Ok((Field::name(field).clone(), Texts::of(field, array)?));
            let members = fields.iter().map(|field| &**field).zip(array.as_struct().columns().iter().map(|it| &**it));
            let members: Vec<_> = members.map(member).collect::<Result<_>>()?;
            let count = members.len();
            return Ok(json(array, *b"{}", Box::new(move |_| 0..count), move |row, member, scratch, out| {
                let (name, values) = &members[member];
                Type::Text.write_json(name, out);
                out.push(b':');
                values.json(row, scratch, out)
            }));
        }
        DataType::Map(entries, _) if let DataType::Struct(fields) = entries.data_type() => {
            let map = array.as_map();
            let (keys, values) = (Texts::of(&fields[0], map.keys())?, Texts::of(&fields[1], map.values())?);
            return Ok(json(array, *b"{}", between(map.offsets()), move |_, entry, scratch, out| {
                Type::Text.write_json(keys.cell(entry, scratch)?.value().ok_or(Invalid("key of a map"))?, out);
                out.push(b':');
                values.json(entry, scratch, out)
            }));
        }
        _ => return Err(unknown(field)),
    };
    let values = Texts::of(element, values)?;
    if *ty == Type::Json {
        return Ok(json(array, *b"[]", children, move |_, child, scratch, out| values.json(child, scratch, out)));
    }
    Ok(Box::new(move |row, out| {
        if array.is_null(row) {
            return Ok(false);
        }
        let mut scratch = String::new();
        out.push('{');
        for (place, child) in children(row).enumerate() {
            out.extend((place > 0).then_some(','));
            match values.cell(child, &mut scratch)?.value() {
                Some(text) => value::write_element(text, out),
                None => out.push_str("NULL"),
            }
        }
        out.push('}');
        Ok(true)
    }))
}

/// The writer of a JSON array or object. `item` appends one of a row's children.
fn json<'a>(
    array: &'a dyn Array,
    [open, close]: [u8; 2],
    children: Children<'a>,
    item: impl Fn(usize, usize, &mut String, &mut Vec<u8>) -> Result<()> + Send + Sync + 'a,
) -> Writer<'a> {
    Box::new(move |row, out| {
        if array.is_null(row) {
            return Ok(false);
        }
        let (mut json, mut scratch) = (std::mem::take(out).into_bytes(), String::new());
        json.push(open);
        for (place, child) in children(row).enumerate() {
            json.extend((place > 0).then_some(b','));
            item(row, child, &mut scratch, &mut json)?;
        }
        json.push(close);
        *out = String::from_utf8(json).expect("JSON is text");
        Ok(true)
    })
}
