//! A value's canonical text, which is the same whether a SELECT or the binlog brought it.
//!
//! Both paths hand over numbers, dates and raw bytes, and only this module turns them into text. So a SELECT must use
//! the binary protocol, where a FLOAT keeps its digits, in a session with `time_zone = '+00:00'` and
//! `character_set_results = NULL`, where the server replaces no character with `?`.

mod charset;
pub(super) mod number;
pub(super) mod time;

use std::fmt::Write;
use std::net::Ipv6Addr;
use std::sync::Arc;

use mightyetl_core::value::{self, Invalid};
use mightyetl_core::{Cell, Draft, Error, Result, Table};
use mysql_async::Value;

pub(super) use self::charset::Charset;
use super::catalog::{Definition, Field, Kind};
use super::types::ZeroDates;

/// Turns the values of one column into cells.
#[derive(Clone, Debug)]
pub(crate) struct Codec {
    pub(super) kind: Kind,
    pub(super) unsigned: bool,
    charset: &'static Charset,
    zero_dates: ZeroDates,
    two_digit_year: bool,
}

impl Codec {
    /// Fails for a character set that cannot be decoded exactly.
    pub(crate) fn new(field: &Field, zero_dates: ZeroDates) -> Result<Self> {
        let charset = match (&field.kind, &field.charset) {
            (
                Kind::Char(_) | Kind::VarChar(_) | Kind::Text | Kind::JsonText | Kind::Enum(_) | Kind::Set(_),
                Some(name),
            ) => Charset::named(name).filter(|charset| charset.is_supported()).ok_or_else(|| {
                Error::config(format!("the character set {name} is not supported"))
                    .in_column(&field.name)
                    .with_remedy("convert the column to utf8mb4, or leave it out with `columns`")
            })?,
            _ => Charset::utf8(),
        };
        let two_digit_year = field.column_type == "year(2)";
        Ok(Self { kind: field.kind.clone(), unsigned: field.unsigned, charset, zero_dates, two_digit_year })
    }

    /// The expression that selects the column.
    pub(crate) fn select(&self, quoted_name: &str) -> String {
        if self.two_digit_year { format!("YEAR({quoted_name})") } else { quoted_name.to_owned() }
    }

    /// The cell for a selected value. After an error, `scratch` shows the value as it is stored.
    #[inline]
    pub(crate) fn text<'a>(&self, value: &'a Value, scratch: &'a mut String) -> Result<Cell<'a>> {
        scratch.clear();
        match value {
            Value::Bytes(bytes) => self.string(bytes, scratch),
            _ => self.scalar(value, scratch),
        }
    }

    /// The cell for a number, a date or a time. `out` is empty.
    #[inline]
    pub(super) fn scalar<'a>(&self, value: &Value, out: &'a mut String) -> Result<Cell<'a>> {
        match *value {
            Value::NULL => return Ok(Cell::Null),
            Value::Int(number) => out.push_str(itoa::Buffer::new().format(number)),
            Value::UInt(number) => out.push_str(itoa::Buffer::new().format(number)),
            Value::Float(number) => value::write_float32(number, out),
            Value::Double(number) => value::write_float64(number, out),
            Value::Time(negative, days, hour, minute, second, micros) => {
                out.extend((negative && (days, hour, minute, second, micros) != (0, 0, 0, 0, 0)).then_some('-'));
                time::clock(days.saturating_mul(24).saturating_add(hour.into()), minute, second, out);
                time::fraction(micros, out);
            }
            Value::Date(year, month, day, hour, minute, second, micros) => {
                time::date(year, month, day, out);
                if !matches!(self.kind, Kind::Date) {
                    out.push(' ');
                    time::clock(hour.into(), minute, second, out);
                    time::fraction(micros, out);
                }
                if !time::exists(year, month, day) {
                    return self.zero_date();
                }
                if matches!(self.kind, Kind::Timestamp(_)) {
                    out.push_str("+00");
                }
            }
            Value::Bytes(_) => return Err(Invalid("number or date").into()),
        }
        Ok(Cell::Value(out))
    }

    #[cold]
    fn zero_date(&self) -> Result<Cell<'static>> {
        match self.zero_dates {
            ZeroDates::Null => Ok(Cell::Null),
            ZeroDates::Reject => Err(Error::record("the date is zero, has a zero part or is not in the calendar")
                .with_remedy("correct the date, or set `zero_dates: null` to read those outside the key as NULL")),
        }
    }

    /// The cell for bytes as a SELECT sends them. `out` is empty.
    #[inline]
    pub(super) fn string<'a>(&self, bytes: &'a [u8], out: &'a mut String) -> Result<Cell<'a>> {
        match self.kind {
            Kind::Binary(_) | Kind::VarBinary(_) | Kind::Blob | Kind::Geometry | Kind::Vector => {
                number::hex(bytes, out)
            }
            Kind::Bit(width) => number::bits(bytes, width, out),
            _ => return self.characters(bytes, out).map(Cell::Value),
        }
        Ok(Cell::Value(out))
    }

    #[inline]
    fn characters<'a>(&self, bytes: &'a [u8], out: &'a mut String) -> Result<&'a str> {
        if let Kind::Inet6 = self.kind {
            inet6(str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()).ok_or(Invalid("address"))?, out);
            return Ok(out);
        }
        let text = self.charset.decode(bytes, out).ok_or_else(|| self.charset.refusal())?;
        Ok(match self.kind {
            Kind::Char(_) => text.trim_end_matches(' '),
            Kind::Decimal { .. } => number::without_zerofill(text),
            _ => text,
        })
    }
}

/// Appends an address as Postgres prints it.
pub(super) fn inet6(address: Ipv6Addr, out: &mut String) {
    _ = match (address.segments(), address.to_ipv4()) {
        ([0, 0, 0, 0, 0, 0, 1..=u16::MAX, _], Some(embedded)) => write!(out, "::{embedded}"),
        _ => write!(out, "{address}"),
    };
}

/// A row with a value that has no cell.
#[derive(Debug)]
pub(crate) struct Rejected {
    /// The row as JSON. That value is there as it is stored, with bytes in hex.
    pub(crate) original: String,
    pub(crate) error: Error,
}

/// Turns the rows of one table into cells.
#[derive(Clone, Debug)]
pub(crate) struct RowCodec {
    table: Arc<Table>,
    codecs: Vec<Codec>,
    scratch: String,
}

impl RowCodec {
    /// With one codec for each column of `table`.
    pub(crate) fn new(table: Arc<Table>, codecs: Vec<Codec>) -> Self {
        Self { table, codecs, scratch: String::new() }
    }

    /// For `table`, which has some or all of the columns of `definition`.
    pub(crate) fn of(definition: &Definition, table: Arc<Table>, zero_dates: ZeroDates) -> Result<Self> {
        // As NULL, the keys of different rows would be equal.
        let policy = |at| if definition.key.contains(&at) { ZeroDates::Reject } else { zero_dates };
        let codecs = places(definition, &table)?.into_iter().map(|at| Codec::new(&definition.columns[at], policy(at)));
        let codecs = codecs.collect::<Result<_>>().map_err(|error| error.in_table(&table.name))?;
        Ok(Self::new(table, codecs))
    }

    pub(crate) fn table(&self) -> &Arc<Table> {
        &self.table
    }

    pub(crate) fn codecs(&self) -> &[Codec] {
        &self.codecs
    }

    /// Adds the cells of a selected row, which may have further values at its end.
    #[inline]
    pub(crate) fn write(&mut self, row: &mysql_async::Row, draft: &mut Draft<'_>) -> Result<(), Rejected> {
        for (index, codec) in self.codecs.iter().enumerate() {
            // With too few values, the draft refuses to finish.
            let Some(value) = row.as_ref(index) else { break };
            match codec.text(value, &mut self.scratch) {
                Ok(cell) => draft.push(cell),
                Err(error) => return Err(self.reject(row, index, error)),
            }
        }
        Ok(())
    }

    #[cold]
    fn reject(&self, row: &mysql_async::Row, culprit: usize, error: Error) -> Rejected {
        let original = original(&self.table, |index, scratch| {
            let cell = self.codecs[index].text(row.as_ref(index).unwrap_or(&Value::NULL), scratch)?;
            Ok(cell.value().map(str::to_owned))
        });
        Rejected { original, error: error.in_table(&self.table.name).in_column(&self.table.columns[culprit].name) }
    }
}

/// Where in `definition` each column of `table` is.
pub(super) fn places(definition: &Definition, table: &Table) -> Result<Vec<usize>> {
    let place = |name: &String| {
        let place = definition.columns.iter().position(|field| field.name == *name);
        place.ok_or_else(|| Error::fatal("the table has no such column").in_table(&table.name).in_column(name))
    };
    table.columns.iter().map(|column| place(&column.name)).collect()
}

/// A row as a JSON object. Where `text` fails, it has left the stored value in its scratch string.
pub(super) fn original(table: &Table, mut text: impl FnMut(usize, &mut String) -> Result<Option<String>>) -> String {
    let members = table.columns.iter().enumerate().map(|(index, column)| {
        let mut scratch = String::new();
        let text = text(index, &mut scratch).unwrap_or(Some(scratch));
        format!("{}:{}", serde_json::Value::from(&*column.name), serde_json::Value::from(text))
    });
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

/// What the server says about a column of a query's result.
#[cfg(feature = "sql")]
pub(crate) fn result_field(column: &mysql_async::Column) -> Field {
    use mysql_async::consts::ColumnFlags;
    use mysql_async::consts::ColumnType::*;
    let unsigned = column.flags().contains(ColumnFlags::UNSIGNED_FLAG);
    let charset = Charset::of_collation(column.character_set().into());
    let (length, digits) = (column.column_length(), column.decimals());
    let kind = match column.column_type() {
        MYSQL_TYPE_TINY => Kind::TinyInt,
        MYSQL_TYPE_SHORT => Kind::SmallInt,
        MYSQL_TYPE_INT24 => Kind::MediumInt,
        MYSQL_TYPE_LONG => Kind::Int,
        MYSQL_TYPE_LONGLONG => Kind::BigInt,
        MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => {
            let precision = length.saturating_sub(u32::from(digits > 0) + u32::from(!unsigned));
            Kind::Decimal { precision: (precision.min(u8::MAX.into()) as u8).max(digits).max(1), scale: digits }
        }
        MYSQL_TYPE_FLOAT => Kind::Float,
        MYSQL_TYPE_DOUBLE => Kind::Double,
        MYSQL_TYPE_BIT => Kind::Bit(length.min(64) as u8),
        MYSQL_TYPE_YEAR => Kind::Year,
        MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => Kind::Date,
        MYSQL_TYPE_TIME => Kind::Time(digits.min(6)),
        MYSQL_TYPE_DATETIME => Kind::DateTime(digits.min(6)),
        MYSQL_TYPE_TIMESTAMP => Kind::Timestamp(digits.min(6)),
        MYSQL_TYPE_JSON => Kind::Json,
        MYSQL_TYPE_NULL => Kind::Text,
        _ if charset.is_some_and(Charset::is_binary) => Kind::Blob,
        _ => Kind::Text,
    };
    let name = charset.map_or_else(|| format!("of collation {}", column.character_set()), |set| set.name.into());
    Field {
        unsigned,
        charset: (kind == Kind::Text).then_some(name),
        ..Field::new(column.name_str().into_owned(), kind)
    }
}
