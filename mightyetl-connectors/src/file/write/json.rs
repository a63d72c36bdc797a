//! Writes JSON Lines, or the same lines inside an array.

use mightyetl_core::{Catalog, Change, JsonChanges, Result};

use super::Encoder;

pub(super) struct Json {
    changes: JsonChanges,
    is_array: bool,
}

impl Json {
    pub(super) fn new(is_array: bool, finite: bool) -> Self {
        Self { changes: JsonChanges::new(&Catalog { finite, ..Catalog::default() }), is_array }
    }
}

impl Encoder for Json {
    fn begin(&self, _: &[String], out: &mut Vec<u8>) {
        out.extend(self.is_array.then_some(b'['));
    }

    fn write(&mut self, change: Change<'_>, is_first: bool, out: &mut Vec<u8>) -> Result<()> {
        if self.is_array {
            out.extend_from_slice(if is_first { b"\n" } else { b",\n" });
        }
        self.changes.write(change, out);
        out.extend((!self.is_array).then_some(b'\n'));
        Ok(())
    }

    fn trailer(&self) -> &'static [u8] {
        if self.is_array { b"\n]\n" } else { b"" }
    }
}
