//! Tells from the first rows of CSV what separates its fields and where its header is.
//!
//! A wrong guess would lose or garble rows without a word. So a line is passed over as a title only on evidence that
//! a later one is the header, and what can be read in two ways is refused with the option that decides it.

use std::cmp::Reverse;

use mightyetl_core::{Error, Result};

use super::Text;
use super::fields::Dialect;
use crate::file::options::Options;

pub(super) const SAMPLE_BYTES: usize = 64 << 10;
const SAMPLE_ROWS: usize = 100;
const MOST_TITLE_ROWS: usize = 10;
const DELIMITERS: [u8; 4] = *b",;\t|";

/// A row that is not blank.
struct Row<'t> {
    /// How many bytes and lines come before it.
    start: (usize, u64),
    follows_blank: bool,
    /// Trimmed.
    fields: Vec<&'t [u8]>,
    /// Whether a space follows a separator, as it does in a sentence.
    spaced: bool,
}

/// The first rows, as one separator splits them.
struct Reading<'t> {
    dialect: Dialect,
    rows: Vec<Row<'t>>,
    /// The most usual number of fields among the rows that have several, or 1.
    width: usize,
    /// How many rows have that width.
    fitting: usize,
}

/// Finds the dialect, and takes the lines above the header. The text must hold its sample.
pub(super) fn find(text: &mut Text, options: &Options, delimiter: Option<u8>, usual: u8) -> Result<Dialect> {
    let is_placed = options.header_line.is_some() || options.columns.is_some();
    let reading = choose(text, options, delimiter, usual, is_placed)?;
    let (dialect, header) = (reading.dialect, if is_placed { 0 } else { reading.header(text)? });
    if header > 0 {
        let (bytes, lines) = reading.rows[header].start;
        text.skip(bytes, lines);
    }
    Ok(dialect)
}

fn choose<'t>(text: &'t Text, options: &Options, set: Option<u8>, usual: u8, is_placed: bool) -> Result<Reading<'t>> {
    let read = |delimiter| Reading::of(text, Dialect { delimiter, quotes: options.quotes });
    if let Some(delimiter) = set {
        return Ok(read(delimiter));
    }
    let mut readings: Vec<_> = DELIMITERS.into_iter().map(read).collect();
    let splits_first = |it: &Reading<'_>| it.rows.first().is_some_and(|row| row.fields.len() > 1);
    readings.retain(|it| splits_first(it) || !is_placed && it.width > 1 && 2 * it.fitting >= it.rows.len());
    let rank =
        |it: &Reading<'_>| (it.fitting, Reverse(it.table_start()), it.dialect.delimiter == b'\t' && usual == b'\t');
    readings.sort_by_key(|it| Reverse(rank(it)));
    if let [best, next, ..] = &readings[..]
        && rank(best) == rank(next)
    {
        let [best, next] = [best, next].map(|it| char::from(it.dialect.delimiter));
        let cause = format!("it is ambiguous whether {best:?} or {next:?} separates the fields");
        return Err(text.error(text.line(), cause).with_remedy("set `delimiter`"));
    }
    Ok(readings.into_iter().next().unwrap_or_else(|| read(usual)))
}

impl<'t> Reading<'t> {
    fn of(text: &'t Text, dialect: Dialect) -> Self {
        let (mut rows, mut fields, mut start, mut follows_blank) = (Vec::new(), Vec::new(), (0, 0), false);
        while rows.len() < SAMPLE_ROWS
            && let rest @ [_, ..] = &text.rest()[start.0..]
            && let Some(row) = dialect.split(rest, text.ended(), &mut fields)
        {
            let is_blank = fields.iter().all(|field| field.trimmed(rest).is_empty());
            if !is_blank {
                let spaced = fields.iter().skip(1).any(|field| rest[field.range.clone()].starts_with(b" "));
                let fields = fields.iter().map(|field| field.trimmed(rest)).collect();
                rows.push(Row { start, follows_blank, fields, spaced });
            }
            (start, follows_blank) = ((start.0 + row.bytes, start.1 + row.lines), is_blank);
        }
        let count = |width: usize| rows.iter().filter(|row| row.fields.len() == width).count();
        // Of equally usual widths, the last is that of the rows and not of a title.
        let widths = rows.iter().map(|row| row.fields.len()).filter(|&width| width > 1);
        let width = widths.max_by_key(|&width| count(width)).unwrap_or(1);
        Self { dialect, width, fitting: count(width), rows }
    }

    /// Where rows of the usual width first follow one another.
    fn table_start(&self) -> usize {
        let pair = self.rows.windows(2).find(|pair| pair.iter().all(|row| row.fields.len() == self.width));
        pair.map_or(usize::MAX, |pair| pair[0].start.0)
    }

    /// The index of the row that is the header.
    fn header(&self, text: &Text) -> Result<usize> {
        let Some(first) = self.rows.first() else { return Ok(0) };
        let line = |row: &Row<'_>| text.line() + row.start.1;
        let ambiguous = |cause: String, remedy: &str| -> Error {
            text.error(line(first), format!("it is ambiguous whether {cause}")).with_remedy(remedy)
        };
        let either = |other: &Row<'_>| {
            let cause = format!("the header is line {} or, below a title, line {}", line(first), line(other));
            ambiguous(cause, "set `header_line`")
        };

        // The first row that could be the header of a table of this width, if only titles come before it.
        let is_title = |index: usize| {
            let row = &self.rows[index];
            let ends_block = self.rows.get(index + 1).is_some_and(|next| next.follows_blank);
            row.filled() == 1 || row.named_width() < self.width && !self.is_followed_by_its_like(index) || {
                // A title may have a comma, and then as many fields as the table by chance.
                self.rows.get(index + 1).is_some_and(|next| {
                    (ends_block || row.spaced && !next.spaced) && next.has_only_names() && self.heads_figures(index + 1)
                })
            }
        };
        let found = (0..self.rows.len().min(MOST_TITLE_ROWS + 1)).find(|&index| !is_title(index));
        if let Some(index @ 1..) =
            found.filter(|_| self.width > 1 && 2 * self.fitting + MOST_TITLE_ROWS >= self.rows.len())
        {
            let (titles, row) = (&self.rows[..index], &self.rows[index]);
            let (is_apart, heads_figures) = (row.follows_blank, self.heads_figures(index));
            let is_evident = match titles.iter().all(|title| title.named_width() == 1) {
                true => is_apart || heads_figures && index == 1,
                false => is_apart && heads_figures && titles.iter().all(|title| title.named_width() < self.width),
            };
            let has_figures = |title: &Row<'_>| title.fields.first().is_some_and(|field| is_figure(field));
            if row.has_only_names() && !row.spaced && is_evident && !titles.iter().any(has_figures) {
                tracing::info!("{} has its header on line {}, below a title", text.name(), line(row));
                return Ok(index);
            }
            if row.has_only_names() && (self.fitting > 1 || heads_figures) || first.fields.len() == 1 {
                return Err(either(row));
            }
        }
        // A title may be as wide as its table, and a table may have one column.
        let has_gap = first.filled() < first.named_width() && !first.fields[0].is_empty();
        for (index, row) in self.rows.iter().enumerate().skip(1).take(MOST_TITLE_ROWS) {
            let stands_apart = row.follows_blank || has_gap && index == 1;
            let has_rows = self.rows.get(index + 1).is_some_and(|next| !next.follows_blank);
            let heads_one_column = self.width == 1 && index == 1 && has_rows && !is_figure(row.fields[0]);
            if stands_apart && (heads_one_column || row.has_only_names() && self.heads_figures(index)) {
                return Err(either(row));
            }
        }
        let is_like_data = |(column, field): (usize, &&[u8])| is_figure(field) && self.is_of_figures(column, 1);
        if first.fields.iter().enumerate().any(is_like_data) {
            let remedy =
                format!("set `header_line: {}`, or name the `columns` of a file without a header", line(first));
            return Err(ambiguous("the first row is a header or data, as it has a number or a date".into(), &remedy));
        }
        Ok(0)
    }

    /// Whether the next row fills no more fields than this one, as the rows below a header with spare separators do.
    fn is_followed_by_its_like(&self, index: usize) -> bool {
        self.rows
            .get(index + 1)
            .is_none_or(|next| next.named_width() <= self.rows[index].named_width() && next.fields.len() == self.width)
    }

    /// Whether a row has a name above a column of numbers or dates, which a row of data would not.
    fn heads_figures(&self, index: usize) -> bool {
        index + 1 < self.rows.len() && (0..self.width).any(|column| self.is_of_figures(column, index + 1))
    }

    /// Whether a column's values from one row on are mostly numbers or dates, the first among them.
    fn is_of_figures(&self, column: usize, from: usize) -> bool {
        let values = self.rows[from..].iter().filter_map(|row| row.fields.get(column)).filter(|it| !it.is_empty());
        let figures = values.clone().filter(|value| is_figure(value)).count();
        match values.clone().next() {
            Some(first) => is_figure(first) && 2 * figures > values.count(),
            None => from == self.rows.len(),
        }
    }
}

impl Row<'_> {
    fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_empty()).count()
    }

    /// Its width without empty fields at the end.
    fn named_width(&self) -> usize {
        self.fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1)
    }

    fn has_only_names(&self) -> bool {
        let names = &self.fields[..self.named_width()];
        names.len() > 1 && names.iter().all(|name| !name.is_empty() && !is_figure(name))
    }
}

/// Whether it looks like a number, a date or a time.
fn is_figure(field: &[u8]) -> bool {
    matches!(field, [b'0'..=b'9', _, _, _, b'-', _, _, b'-', _, _, b'T', b'0'..=b'9', ..])
        || field.iter().any(u8::is_ascii_digit)
            && field.iter().all(|byte| byte.is_ascii_digit() || b"+-.,/: %$".contains(byte))
}
