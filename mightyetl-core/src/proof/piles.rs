//! Matches up the rows of two ends that come in no common order, and may be more than memory holds.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use tempfile::SpooledTempFile;

use super::Key;
use super::compare::Suspects;
use super::sink::{Checksum, Hashed};
use crate::{Error, Result};

/// About how many rows' keys are held at once.
const PILE_ROWS: u64 = 100_000;
const MOST_PILES: u64 = 128;
/// How many rows the piles are meant for.
pub(super) const MOST_ROWS: u64 = PILE_ROWS * MOST_PILES;
/// Beyond this the piles go to temporary files that have no name.
const MEMORY: usize = 8 << 20;

/// The ids, hashes and keys of rows. Rows with one id are in one pile.
pub(super) struct Piles {
    piles: Vec<BufWriter<SpooledTempFile>>,
    failure: Option<io::Error>,
}

impl Piles {
    pub(super) fn new(rows: u64) -> Self {
        let count = rows.div_ceil(PILE_ROWS).clamp(1, MOST_PILES) as usize;
        let piles = (0..count).map(|_| BufWriter::new(SpooledTempFile::new(MEMORY / count)));
        Self { piles: piles.collect(), failure: None }
    }

    /// `end` is 0 or 1.
    pub(super) fn add(&mut self, end: usize, row: &Hashed<'_>) {
        // The low bits choose the bucket.
        let index = (row.id >> 32) as usize % self.piles.len();
        let pile = &mut self.piles[index];
        let written = serde_json::to_writer(&mut *pile, &(end, row.id, row.hash, row.key())).map_err(io::Error::from);
        if let Err(error) = written.and_then(|()| pile.write_all(b"\n")) {
            self.failure.get_or_insert(error);
        }
    }

    /// For one pile after the other, the ids under which the ends differ.
    pub(super) fn unequal(self) -> Result<impl Iterator<Item = Result<Suspects>>> {
        self.failure.map_or(Ok(()), |error| Err(unusable(error)))?;
        Ok(self.piles.into_iter().map(|pile| unequal(pile).map_err(unusable)))
    }
}

fn unequal(pile: BufWriter<SpooledTempFile>) -> io::Result<Suspects> {
    let mut pile = pile.into_inner().map_err(io::IntoInnerError::into_error)?;
    pile.rewind()?;
    let mut rows = HashMap::<u64, ([Checksum; 2], Key)>::new();
    for line in BufReader::new(pile).lines() {
        let (end, id, hash, key): (usize, _, _, _) = serde_json::from_str(&line?)?;
        rows.entry(id).or_insert((Default::default(), key)).0[end].add(hash);
    }
    Ok(rows.into_iter().filter(|(_, ([source, target], _))| source != target).map(|(id, (_, key))| (id, key)).collect())
}

fn unusable(error: io::Error) -> Error {
    Error::fatal(format!("cannot keep the keys of rows that may differ in a temporary file: {error}"))
        .with_remedy("set TMPDIR to a folder that can be written and has room")
}
