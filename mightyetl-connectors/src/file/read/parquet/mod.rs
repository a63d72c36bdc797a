//! Reads Parquet. An offset counts rows, and the checksum is of the whole file, whose footer speaks for every row.

mod footer;
mod rows;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Column, Error, Lane, Offset, Op, Result, Table, TableName, Type};
use parquet::arrow::arrow_reader::ArrowReaderMetadata;

use self::footer::Footer;
use self::rows::Rows;
use super::Records;
use crate::file::failed;
use crate::file::paths::Input;
use crate::warehouse::arrow_text::type_of;

pub(super) struct Parquet {
    table: Arc<Table>,
    max_record_bytes: usize,
    /// The columns that no file so far gives a type, as it has only NULLs in them.
    untyped: HashSet<String>,
    /// The columns that are text because they have times finer than a cell's microseconds.
    finer: HashSet<String>,
    /// The leaves of each surveyed file that have such times.
    finer_leaves: HashMap<Lane, Vec<usize>>,
    /// The columns, with the types that the files declare.
    declared: Vec<Column>,
    current: Option<Current>,
}

struct Current {
    name: Lane,
    rows: Rows,
    /// The file's column for each of the table's.
    places: Vec<Option<usize>>,
    /// How many rows have been passed.
    offset: u64,
    bytes: u64,
    checksum: u32,
}

impl Parquet {
    pub(super) fn new(table: TableName, max_record_bytes: usize) -> Self {
        let (untyped, finer, finer_leaves, declared, current) = Default::default();
        Self {
            table: Arc::new(Table::new(table, [])),
            max_record_bytes,
            untyped,
            finer,
            finer_leaves,
            declared,
            current,
        }
    }

    fn current(&self) -> &Current {
        self.current.as_ref().expect("a file is begun first")
    }

    /// Grows the table so that it holds a file's columns.
    fn learn(&mut self, file: &str, metadata: &ArrowReaderMetadata) -> Result<()> {
        let mut names = HashSet::new();
        for field in metadata.schema().fields() {
            let (name, is_null) = (field.name(), field.data_type().is_null());
            let refuse = |cause: &str| Error::fatal(format!("{file} {cause}")).in_column(name);
            if !names.insert(name) {
                return Err(refuse("has two columns of one name").with_remedy("write it again with distinct names"));
            }
            let ty = type_of(field).ok_or_else(|| {
                refuse(&format!("has a column of the type {}", field.data_type())).with_remedy("write it as text")
            })?;
            match self.declared.iter_mut().find(|column| column.name == *name) {
                None => {
                    self.untyped.extend(is_null.then(|| name.clone()));
                    self.declared.push(Column::new(name, ty));
                }
                Some(_) if is_null => {}
                Some(column) if self.untyped.remove(name) => column.ty = ty,
                Some(column) => {
                    column.ty = wider(&column.ty, &ty).ok_or_else(|| {
                        refuse("gives a column another type than an earlier file")
                            .with_remedy("narrow the pattern in `path`, and run a pipeline for each part")
                    })?;
                }
            }
        }
        let columns = self.declared.iter().cloned().map(|mut column| {
            match &mut column.ty {
                _ if !self.finer.contains(&column.name) => {}
                Type::Json => {}
                Type::Array { element, .. } => **element = Type::Text,
                ty => *ty = Type::Text,
            }
            column
        });
        let table = Table::new(self.table.name.clone(), columns);
        if table != *self.table {
            self.table = Arc::new(table);
        }
        Ok(())
    }
}

impl Records for Parquet {
    fn survey(&mut self, input: &Input, go_on: &dyn Fn(u64) -> bool) -> Result<Option<u64>> {
        let (file, footer) = open(input)?;
        let unreadable = |error| unreadable(&input.name, error);
        let (in_nanos, bytes) = footer.in_nanos().map_err(unreadable)?;
        if !go_on(bytes) {
            return Ok(None);
        }
        let mut finer = Vec::new();
        for leaf in in_nanos {
            finer.extend(footer::is_finer(&file, leaf).map_err(unreadable)?.then_some(leaf));
        }
        self.finer.extend(finer.iter().map(|&leaf| footer.column_of(leaf).into()));
        self.learn(&input.name, &footer.exact(&finer).map_err(unreadable)?)?;
        self.finer_leaves.insert(input.name.clone(), finer);
        Ok(Some(bytes))
    }

    fn begin(&mut self, input: &Input) -> Result<()> {
        let (file, footer) = open(input)?;
        let finer = self.finer_leaves.get(&input.name).map_or(&[][..], |leaves| leaves);
        let metadata = footer.exact(finer).map_err(|error| unreadable(&input.name, error))?;
        // The file may have been replaced since the survey.
        self.learn(&input.name, &metadata)?;
        let places = self.table.columns.iter().map(|column| metadata.schema().index_of(&column.name).ok()).collect();
        let (checksum, bytes) = checksum(&file).map_err(|error| failed("read", &input.name, &error))?;
        let rows = Rows::new(file, metadata).map_err(|error| unreadable(&input.name, error))?;
        self.current = Some(Current { name: input.name.clone(), rows, places, offset: 0, bytes, checksum });
        Ok(())
    }

    fn next(&mut self) -> Result<bool> {
        let current = self.current.as_mut().expect("a file is begun first");
        let found = current.offset < current.rows.count();
        current.offset += u64::from(found);
        Ok(found)
    }

    fn push(&mut self, batch: &mut Batch, offset: Offset) -> Result<()> {
        let Current { name, rows, places, offset: number, .. } = self.current.as_mut().expect("a file is begun first");
        let place = || format!("{name}, row {number}");
        let row = rows.get(*number - 1).map_err(|error| unreadable(name, error))?;
        if row.size() > self.max_record_bytes {
            return Err(Error::fatal(format!("a row is larger than {} bytes", self.max_record_bytes))
                .at(place())
                .with_remedy("raise `max_record_bytes`"));
        }
        let cells = places.iter().map(|place| place.map_or(Cell::Unchanged, |column| row.cell(column)));
        let Some(error) = row.error() else { return batch.push(Op::Read, &self.table, offset, cells) };
        // Its dead letter has the values that can be read.
        let (mut readable, mut json) = (Batch::new(name.clone()), Vec::new());
        readable.push(Op::Read, &self.table, offset, cells)?;
        readable.iter().filter_map(|change| change.after()).for_each(|row| row.write_json(&mut json));
        batch.reject(offset, &String::from_utf8_lossy(&json), error.clone().at(place()));
        Ok(())
    }

    fn offset(&self) -> u64 {
        self.current().offset
    }

    fn checksum(&mut self) -> u32 {
        self.current().checksum
    }

    fn bytes(&self) -> u64 {
        let Current { rows, offset, bytes, .. } = self.current();
        (*bytes as f64 * *offset as f64 / rows.count().max(1) as f64) as u64
    }

    fn table(&self) -> &Arc<Table> {
        &self.table
    }

    fn knows_table(&self) -> bool {
        !self.table.columns.is_empty()
    }
}

/// A type that has every value of both, with the same text.
fn wider(one: &Type, other: &Type) -> Option<Type> {
    use Type::*;
    Some(match (one, other) {
        _ if one == other => one.clone(),
        (Int16 | Int32, Int16 | Int32) => Int32,
        (Int16 | Int32 | Int64, Int16 | Int32 | Int64) => Int64,
        (&Decimal(Some((a, scale))), &Decimal(Some((b, same)))) if scale == same => Decimal(Some((a.max(b), scale))),
        (Int16 | Int32 | Int64 | Decimal(_), Int16 | Int32 | Int64 | Decimal(_)) => Decimal(None),
        (Time { precision: a }, Time { precision: b }) => Time { precision: *a.max(b) },
        (Timestamp { precision: a }, Timestamp { precision: b }) => Timestamp { precision: *a.max(b) },
        (TimestampTz { precision: a }, TimestampTz { precision: b }) => TimestampTz { precision: *a.max(b) },
        (Array { element: a, delimiter }, Array { element: b, .. }) => {
            Array { element: wider(a, b)?.into(), delimiter: *delimiter }
        }
        _ => return None,
    })
}

fn open(input: &Input) -> Result<(File, Footer)> {
    let Some(path) = input.path.as_ref().filter(|_| input.bytes.is_some()) else {
        return Err(Error::fatal("Parquet is read from its end, so it cannot come through a pipe")
            .with_remedy("save it as a file, and set `path` to that"));
    };
    let file = File::open(path).map_err(|error| failed("read", &input.name, &error))?;
    let footer = Footer::read(&file).map_err(|error| unreadable(&input.name, error))?;
    Ok((file, footer))
}

/// The file's CRC-32 and its length.
fn checksum(mut file: &File) -> std::io::Result<(u32, u64)> {
    file.rewind()?;
    let (mut reader, mut hasher) = (BufReader::with_capacity(256 << 10, file), crc32fast::Hasher::new());
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hasher.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
    Ok((hasher.finalize(), file.stream_position()?))
}

fn unreadable(file: &str, cause: impl Display) -> Error {
    Error::fatal(format!("cannot read {file} as Parquet: {cause}")).with_remedy(
        "get a whole copy of the file, unencrypted, and compressed with Snappy, gzip, LZ4, Zstandard or nothing",
    )
}
