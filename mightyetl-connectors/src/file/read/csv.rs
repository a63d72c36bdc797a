//! Reads CSV and TSV. Every column is text, so `007` stays `007`.

use std::collections::HashMap;
use std::sync::Arc;

use mightyetl_core::{Batch, Cell, Column, Error, Lane, Offset, Op, Result, Table, TableName, Type};

use super::fields::{Dialect, Field, MOST_FIELDS};
use super::text::first_line;
use super::{Reader, Text, layout};
use crate::file::options::Options;

const MEND_QUOTES: &str = "enclose the field in quotes and double those inside it, or set `quotes: false`";

pub(super) struct Csv {
    options: Options,
    usual_delimiter: u8,
    table: Arc<Table>,
    /// The file whose header made the table.
    first_file: Option<Lane>,
    dialect: Dialect,
    /// This file's field for each column.
    places: Vec<usize>,
    /// The most fields in a row. Those past the columns must be empty.
    width: usize,
    /// Whether an empty field is text, without quotes and with them.
    keeps_empty: [bool; 2],
    fields: Vec<Field>,
    broken: bool,
}

impl Csv {
    pub(super) fn new(table: TableName, options: Options, usual_delimiter: u8) -> Self {
        Self {
            dialect: Dialect { delimiter: usual_delimiter, quotes: options.quotes },
            options,
            usual_delimiter,
            table: Arc::new(Table::new(table, [])),
            first_file: None,
            places: Vec::new(),
            width: 0,
            keeps_empty: [false; 2],
            fields: Vec::new(),
            broken: false,
        }
    }

    /// Takes Excel's `sep=` line and the lines above `header_line`. Returns the separator, if anything names it.
    fn take_preamble(&self, text: &mut Text) -> Result<Option<u8>> {
        let mut delimiter = self.options.delimiter;
        loop {
            let Some((length, bytes)) = first_line(text.rest(), text.ended()) else {
                text.more()?;
                continue;
            };
            let line = &text.rest()[..length];
            let line = line.strip_prefix(b"\"").and_then(|line| line.strip_suffix(b"\"")).unwrap_or(line);
            match line {
                [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', named @ 0..128, padding @ ..]
                    if text.line() == 1 && padding.iter().all(|byte| byte == named) =>
                {
                    delimiter.get_or_insert(*named);
                }
                _ if Some(text.line()) >= self.options.header_line => return Ok(delimiter),
                _ if bytes == 0 => return Err(text.error(text.line(), "the file ends before its `header_line`")),
                _ => {}
            }
            text.skip(bytes, 1);
        }
    }

    /// The trimmed names in the next row, and whether it quotes them all. `None` in a file without rows.
    fn take_header(&mut self, text: &mut Text) -> Result<Option<(Vec<String>, bool)>> {
        if !self.next(text)? {
            return Ok(None);
        }
        let (row, line) = text.record()?;
        if self.broken {
            return Err(text.error(line, "the header has text after a closing quote").with_remedy(MEND_QUOTES));
        }
        if self.fields.len() > MOST_FIELDS {
            return Err(text.error(line, format!("the header has over {MOST_FIELDS} fields")));
        }
        let is_padding = |c: char| c.is_whitespace() || c == '\u{feff}';
        let names = self.fields.iter().map(|field| field.text(row).trim_matches(is_padding).to_owned());
        Ok(Some((names.collect(), self.fields.iter().all(|field| field.quoted))))
    }

    /// Makes the table from the first header, and matches later ones to it in any case and order.
    fn adopt(&mut self, mut names: Vec<String>, file: &Lane) -> Result<()> {
        self.width = names.len();
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        let mut places = HashMap::new();
        for (place, name) in names.iter_mut().enumerate() {
            if name.is_empty() {
                *name = format!("column_{}", place + 1);
            }
            if let Some(earlier) = places.insert(name.to_lowercase(), place) {
                return Err(Error::fatal(format!(
                    "the header has a duplicate name, in fields {} and {}",
                    earlier + 1,
                    place + 1
                ))
                .in_column(name)
                .with_remedy("rename one, or set `header_line` and name the `columns`"));
            }
        }
        let first = self.first_file.get_or_insert_with(|| {
            let columns = names.iter().map(|name| Column::new(name, Type::Text));
            self.table = Arc::new(Table::new(self.table.name.clone(), columns));
            file.clone()
        });
        let differs = |name: &str| {
            Error::fatal(format!("only one of {first} and {file} has a column"))
                .in_column(name)
                .with_remedy("give the files the same columns, or a pipeline each")
        };
        let place = |column: &Column| places.remove(&column.name.to_lowercase()).ok_or_else(|| differs(&column.name));
        self.places = self.table.columns.iter().map(place).collect::<Result<_>>()?;
        places.into_values().min().map_or(Ok(()), |extra| Err(differs(&names[extra])))
    }

    #[cold]
    fn refusal(&self) -> Error {
        if self.broken {
            return Error::record("a field has text after its closing quote").with_remedy(MEND_QUOTES);
        }
        let (fields, columns) = (self.fields.len(), self.places.len());
        let over = if fields > MOST_FIELDS { "at least " } else { "" };
        Error::record(format!("the row has {over}{fields} fields, and the header has {columns}")).with_remedy(format!(
            "put quotes around a value with {:?} in it, or set `delimiter` or `header_line`",
            char::from(self.dialect.delimiter)
        ))
    }
}

impl Reader for Csv {
    fn begin(&mut self, text: &mut Text) -> Result<()> {
        let delimiter = self.take_preamble(text)?;
        text.read_to(layout::SAMPLE_BYTES)?;
        self.dialect = layout::find(text, &self.options, delimiter, self.usual_delimiter)?;
        self.keeps_empty = [false; 2];
        let place = text.place(text.line());
        let has_header = self.options.columns.is_none() || self.options.header_line.is_some();
        let (names, is_quoted) = if has_header { self.take_header(text)? } else { None }.unzip();
        // Whatever put every name in quotes did the same to every missing value.
        self.keeps_empty = self.options.keep_empty.map_or([false, is_quoted != Some(true)], |keep| [keep; 2]);
        match self.options.columns.clone().or(names) {
            Some(names) => self.adopt(names, text.name()).map_err(|error| error.at(place)),
            None => Ok(()),
        }
    }

    fn next(&mut self, text: &mut Text) -> Result<bool> {
        while !(text.ended() && text.rest().is_empty()) {
            let line = text.line();
            let Some(row) = self.dialect.split(text.rest(), text.ended(), &mut self.fields) else {
                if text.ended() {
                    return Err(text.error(line, "a quote is not closed").with_remedy(MEND_QUOTES));
                }
                text.more()?;
                continue;
            };
            // A stray quote would otherwise take the rows up to the next one with it.
            if row.broken && row.lines > 1 {
                return Err(text.error(line, "a quote is not closed, or has text after it").with_remedy(MEND_QUOTES));
            }
            self.broken = row.broken;
            text.take_record(row.length, row.bytes, row.lines)?;
            let is_filled = |field: &Field| match field.quoted {
                true => !field.range.is_empty() || self.keeps_empty[1],
                false => !field.trimmed(text.record_bytes()).is_empty(),
            };
            if row.broken || self.fields.iter().any(is_filled) || self.fields.len() > MOST_FIELDS {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn push(&mut self, record: &str, line: u64, batch: &mut Batch, offset: Offset) -> Result<()> {
        let spare = self.fields.get(self.places.len()..).filter(|_| self.fields.len() <= self.width && !self.broken);
        if !spare.is_some_and(|spare| spare.iter().all(|field| field.trimmed(record.as_bytes()).is_empty())) {
            return Err(self.refusal());
        }
        let mut row = batch.start(Op::Read, &self.table, offset).at(line);
        for field in self.places.iter().map(|&place| &self.fields[place]) {
            match field.range.is_empty() && !self.keeps_empty[usize::from(field.quoted)] {
                true => row.push(Cell::Null),
                false => row.push(Cell::Value(&field.text(record))),
            }
        }
        row.finish()
    }

    fn table(&self) -> &Arc<Table> {
        &self.table
    }
}
