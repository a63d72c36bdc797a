//! Finds the files that hold certain rows, and reads as few others as it can.
//!
//! Statistics rule out a file if keys come in some order. Random keys span every file, so the first search reads the
//! key columns and remembers four bytes of each key's hash.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, SchemaRef};
use deltalake_core::arrow::row::{RowConverter, SortField};
use mightyetl_core::Result;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::files::{self, Bound, DataFile, arrow, converted};
use super::storage::Folder;

/// Stands for the values of some columns. With 128 seeded bits, two that are equal by chance do not occur.
pub(super) type Identity = u128;

pub(super) fn identities(columns: &[ArrayRef]) -> Result<Vec<Identity>> {
    static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
    let converter = RowConverter::new(columns.iter().map(|it| SortField::new(it.data_type().clone())).collect());
    let rows = converter.and_then(|converter| converter.convert_columns(columns)).map_err(arrow)?;
    Ok(rows.iter().map(|row| xxh3_128_with_seed(row.data(), *SEED)).collect())
}

/// The rows to look for.
pub(super) struct Wanted {
    /// The columns that tell rows apart.
    schema: SchemaRef,
    /// How many rows are still to be found of each.
    counts: HashMap<Identity, usize>,
    /// Whether every row that matches is wanted, and not just one for each that was added.
    takes_all: bool,
    /// The column whose statistics are asked, and the values in it, while they can all be compared.
    lead: Option<(usize, Vec<Bound>)>,
}

impl Wanted {
    pub(super) fn new(schema: SchemaRef, lead: usize, takes_all: bool) -> Self {
        Self { schema, counts: HashMap::new(), takes_all, lead: Some((lead, Vec::new())) }
    }

    /// Adds rows that have just its columns, and returns their identities.
    pub(super) fn add(&mut self, rows: &RecordBatch) -> Result<Vec<Identity>> {
        if let Some((lead, values)) = &mut self.lead {
            let column = rows.column(*lead);
            match column.data_type() {
                _ if column.null_count() > 0 => self.lead = None,
                // Statistics have only the start of a text.
                DataType::Utf8 => values.extend(
                    (column.as_string::<i32>().iter().flatten())
                        .map(|it| Bound::Text(it[..it.floor_char_boundary(300)].into())),
                ),
                ty if ty.is_integer() => {
                    let numbers = converted(column, &Field::new("", DataType::Int64, true))?;
                    values.extend(numbers.as_primitive::<Int64Type>().values().iter().map(|&it| Bound::Number(it)));
                }
                _ => self.lead = None,
            }
        }
        let identities = identities(rows.columns())?;
        identities.iter().for_each(|&identity| *self.counts.entry(identity).or_default() += 1);
        Ok(identities)
    }

    /// How many rows have not been found, unless it takes all.
    pub(super) fn left(&self) -> usize {
        self.counts.values().sum()
    }

    fn take(&mut self, identity: Identity) -> bool {
        let Some(count) = self.counts.get_mut(&identity) else { return false };
        *count -= usize::from(!self.takes_all);
        if *count == 0 {
            self.counts.remove(&identity);
        }
        true
    }
}

/// The rows that were found in a file, each with its number there.
pub(super) struct Found {
    pub(super) file: DataFile,
    pub(super) rows: Vec<(usize, Identity)>,
}

/// What is remembered of a table's files, for searches by one set of columns.
#[derive(Default)]
pub(super) struct Index {
    schema: Option<SchemaRef>,
    files: HashMap<String, Known>,
    bytes: usize,
}

struct Known {
    range: Option<[Bound; 2]>,
    /// In order.
    hashes: Option<Box<[u32]>>,
}

impl Index {
    pub(super) fn size(&self) -> usize {
        self.bytes
    }

    /// Searches all of a table's files. It may remember `room` more bytes.
    pub(super) fn search(
        &mut self,
        folder: &Folder,
        files: Vec<&DataFile>,
        wanted: &mut Wanted,
        room: usize,
    ) -> Result<Vec<Found>> {
        let mut earlier = std::mem::take(&mut self.files);
        if self.schema.replace(Arc::clone(&wanted.schema)).as_ref() != Some(&wanted.schema) {
            earlier.clear();
        }
        let (schema, most) = (wanted.schema.clone(), self.bytes + room);
        let mut lead = wanted.lead.take();
        lead.iter_mut().for_each(|(_, values)| values.sort_unstable());
        let sought: Vec<_> = wanted.counts.keys().map(|&identity| identity as u32).collect();
        let mut found = Vec::new();
        for file in files {
            let mut known = earlier.remove(&file.path).unwrap_or_else(|| {
                let range = lead.as_ref().and_then(|(lead, _)| range(file, schema.field(*lead).name()));
                Known { range, hashes: None }
            });
            let may_hold = !wanted.counts.is_empty()
                && known.range.as_ref().zip(lead.as_ref()).is_none_or(|(range, (_, values))| overlaps(range, values))
                && known.hashes.as_ref().is_none_or(|has| sought.iter().any(|it| has.binary_search(it).is_ok()));
            if may_hold {
                let (mut rows, mut hashes) = (Vec::new(), Vec::new());
                files::read(folder, file, &schema, |keys| {
                    for identity in identities(keys.columns())? {
                        rows.extend(wanted.take(identity).then_some((hashes.len(), identity)));
                        hashes.push(identity as u32);
                    }
                    Ok(())
                })?;
                if !rows.is_empty() {
                    found.push(Found { file: file.clone(), rows });
                } else if known.hashes.is_none() && self.bytes + 4 * hashes.len() <= most {
                    self.bytes += 4 * hashes.len();
                    hashes.sort_unstable();
                    known.hashes = Some(hashes.into());
                }
            }
            self.files.insert(file.path.clone(), known);
        }
        self.bytes = self.files.values().filter_map(|known| known.hashes.as_ref()).map(|it| 4 * it.len()).sum();
        Ok(found)
    }
}

fn range(file: &DataFile, column: &str) -> Option<[Bound; 2]> {
    let stats: Value = serde_json::from_str(file.stats.as_ref()?).ok()?;
    let bound = |side: &str| match &stats[side][column] {
        Value::String(text) => Some(Bound::Text(text.chars().take(64).collect())),
        other => other.as_i64().map(Bound::Number),
    };
    Some([bound("minValues")?, bound("maxValues")?])
}

fn overlaps([min, max]: &[Bound; 2], sorted: &[Bound]) -> bool {
    match (sorted.get(sorted.partition_point(|value| value < min)), max) {
        // Writers cut a long text short, and some then add a character.
        (Some(Bound::Text(value)), Bound::Text(max)) => {
            value <= max || value.starts_with(&max[..max.floor_char_boundary(max.len().saturating_sub(1))])
        }
        (value, max) => value.is_some_and(|value| value <= max),
    }
}
