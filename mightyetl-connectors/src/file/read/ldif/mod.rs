//! Reads LDIF (RFC 2849). [`EntryRows`] makes a row of each record.

mod parse;
mod records;
mod url;

use std::sync::Arc;

use mightyetl_core::{Batch, Error, Offset, Result, Table, TableName};

use self::parse::Parser;
use super::{Reader, Text};
use crate::directory::{Entry, EntryRows};
use crate::file::options::Options;

pub(super) struct Ldif {
    parser: Parser,
    entry: Entry,
    rows: EntryRows,
    /// The attributes that are columns whether or not an entry has them.
    declared: Vec<String>,
    knows_table: bool,
    has_warned: bool,
}

impl Ldif {
    pub(super) fn new(table: TableName, options: &Options) -> Self {
        Self {
            parser: Parser::new(options),
            entry: Entry::default(),
            rows: EntryRows::new(table),
            declared: options.columns.clone().unwrap_or_default(),
            knows_table: options.columns.is_some(),
            has_warned: false,
        }
    }
}

impl Reader for Ldif {
    fn begin(&mut self, _: &mut Text) -> Result<()> {
        for name in self.declared.iter().filter(|name| !name.eq_ignore_ascii_case("dn")) {
            self.rows.declare(name, false, false).map_err(|error| {
                Error::config(error.cause()).in_column(name).with_remedy("correct it in the source's `columns`")
            })?;
        }
        Ok(())
    }

    fn next(&mut self, text: &mut Text) -> Result<bool> {
        while records::next(text)? {
            // What `ldapsearch` prints between the entries.
            let record = text.record_bytes();
            if record.starts_with(b"search:") || record.starts_with(b"result:") {
                check_result(text)?;
            } else if !record.starts_with(b"ref:") {
                return Ok(true);
            } else if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!("{} refers to entries on another server, which are not read", text.name());
            }
            if let (record, line) = text.record()?
                && record.lines().any(|line| records::is_dn(line.as_bytes()))
            {
                return Err(text.error(line, "an entry has no empty line before it").with_remedy("add one"));
            }
        }
        Ok(false)
    }

    fn push(&mut self, record: &str, line: u64, batch: &mut Batch, offset: Offset) -> Result<()> {
        self.parser.parse(record, &mut self.entry).map_err(|(within, error)| match within {
            0 => error,
            _ => error.context(format_args!("at line {}", line + within)),
        })?;
        self.rows.push(&self.entry, batch, offset, line)?;
        self.knows_table = true;
        Ok(())
    }

    fn table(&self) -> &Arc<Table> {
        self.rows.table()
    }

    fn knows_table(&self) -> bool {
        self.knows_table
    }

    fn learns(&self) -> bool {
        true
    }

    fn learn(&mut self, record: &str) {
        // A bad record is rejected when its turn comes.
        self.knows_table |= self.parser.parse(record, &mut self.entry).is_ok() && self.rows.learn(&self.entry).is_ok();
    }
}

/// An export that the server cut short looks whole but for this.
fn check_result(text: &Text) -> Result<()> {
    let (record, line) = text.record()?;
    let result = record.lines().find_map(|line| line.strip_prefix("result:"));
    match result.and_then(|result| result.split_whitespace().next()?.parse::<u32>().ok()) {
        Some(0) => Ok(()),
        code => {
            let code = code.map_or("none".into(), |code| code.to_string());
            Err(text
                .error(
                    line,
                    format!("the search that made the file did not succeed (result {code}), so it lacks entries"),
                )
                .with_remedy("export again, past a size limit with `-E pr=500/noprompt`, or remove these lines"))
        }
    }
}
