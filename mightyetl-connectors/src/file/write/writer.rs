//! One session's writing: which file a change goes to, and what is held until it is worth a write.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use mightyetl_core::{Batch, Change, Checkpoint, Error, ErrorKind, Op, Result, Table, TableName};

use super::ledger::{Entry, Ledger};
use super::store::Store;
use super::{Encoder, Style};
use crate::directory::RowEntries;
use crate::file::format::{Format, split_name};

const MOST_HELD: usize = 1 << 20;

/// The last part of a target's `path`.
#[derive(Clone)]
pub(in crate::file) struct Naming {
    /// The text around each `{{ table }}`.
    pub(in crate::file) around_table: Vec<String>,
}

impl Naming {
    pub(in crate::file) fn is_per_table(&self) -> bool {
        self.around_table.len() > 1
    }

    /// The file for a table. Its name is escaped so that it stays one visible name, and differs from any other's.
    pub(in crate::file) fn name(&self, table: &str) -> String {
        let escape = |(at, c): (usize, char)| match c {
            '/' | '\\' | ':' | '*' | '?' | '"' | '<' | '>' | '|' | '%' | '\0'..' ' => format!("%{:02X}", c as u8),
            '.' if at == 0 => "%2E".into(),
            _ => c.to_string(),
        };
        let table: String = table.char_indices().map(escape).collect();
        self.around_table.join(if table.is_empty() { "%" } else { &table })
    }

    /// The same names with a word before the extension: `orders.2.csv`.
    fn sibling(&self, word: impl Display) -> Self {
        let mut around_table = self.around_table.clone();
        if let Some(last) = around_table.last_mut() {
            let (stem, extension, gzip) = split_name(last);
            *last = format!("{stem}.{word}{extension}{gzip}");
        }
        Self { around_table }
    }
}

struct Output {
    entry: Entry,
    encoder: Box<dyn Encoder>,
    held: Vec<u8>,
    /// Whether it has changed since the last commit.
    changed: bool,
}

pub(in crate::file) struct Writer {
    store: Store,
    naming: Naming,
    style: Style,
    /// As it was last saved.
    ledger: Ledger,
    epoch: u64,
    outputs: Vec<Output>,
    /// The files of the pipeline's run, which a retry leaves alone.
    aside: Vec<Entry>,
    /// The output that each table goes to now.
    routes: HashMap<TableName, usize>,
    held_bytes: usize,
    #[cfg(feature = "parquet")]
    history: crate::warehouse::history::History,
}

impl Writer {
    /// Finds what would stop it from opening, and changes nothing.
    pub(in crate::file) fn check(store: &Store, naming: &Naming, style: &Style, tables: &[Arc<Table>]) -> Result<()> {
        if style.format == Format::Ldif {
            tables.iter().try_for_each(|table| RowEntries::check(table))?;
        }
        if style.rolls() && !naming.is_per_table() {
            return Err(Error::config("a change stream in Parquet has files for each table")
                .with_remedy("put {{ table }} into the file's name in `path`, as in out/{{ table }}.parquet"));
        }
        let ledger = store.load()?;
        if style.retry || style.rolls() || !ledger.files.is_empty() || ledger.checkpoint()?.is_finished() {
            return Ok(());
        }
        if naming.is_per_table() {
            return tables.iter().try_for_each(|table| store.claim(&naming.name(&table.name.to_string()), &ledger));
        }
        match tables.iter().find(|table| table.name != tables[0].name) {
            Some(second) if !style.names_tables() => Err(second_table(&second.name)),
            _ => store.claim(&naming.name(""), &ledger),
        }
    }

    pub(in crate::file) fn open(
        mut store: Store,
        naming: Naming,
        style: Style,
        tables: &[Arc<Table>],
    ) -> Result<(Self, Checkpoint)> {
        Self::check(&store, &naming, &style, tables)?;
        let mut ledger = store.open(style.encoder().trailer())?;
        let held = ledger.checkpoint()?;
        let output = |entry: &Entry| Output::new(entry.clone(), &style);
        ledger.retries += u64::from(style.retry);
        let (naming, outputs, aside) = match style.retry {
            true => (naming.sibling(format_args!("retry-{}", ledger.retries)), Vec::new(), ledger.files.clone()),
            false => (naming, ledger.files.iter().map(output).collect(), Vec::new()),
        };
        let epoch = held.epoch();
        Ok((
            Self {
                store,
                naming,
                style,
                ledger,
                epoch,
                outputs,
                aside,
                routes: HashMap::new(),
                held_bytes: 0,
                #[cfg(feature = "parquet")]
                history: Default::default(),
            },
            held,
        ))
    }

    /// Takes a batch, and gives `reject` each change that its format cannot hold.
    pub(in crate::file) fn write(
        &mut self,
        batch: &Batch,
        reject: impl Fn(Change<'_>, Error) -> Result<()>,
    ) -> Result<()> {
        if !self.style.retry {
            self.refuse_other_style()?;
        }
        #[cfg(feature = "parquet")]
        let history =
            self.style.rolls().then(|| super::parquet::history(&mut self.history, batch, &reject)).transpose()?;
        #[cfg(feature = "parquet")]
        let batch = history.as_ref().unwrap_or(batch);
        let mut latest: Option<(&Arc<Table>, usize)> = None;
        for change in batch {
            let (op, table) = (change.op(), change.table());
            if self.style.finite && (op == Op::Truncate || op == Op::Schema) {
                latest = None;
                self.announce(table, op == Op::Truncate)?;
            } else if !op.is_notice() {
                let index = match latest {
                    Some((same, index)) if Arc::ptr_eq(same, table) => index,
                    _ => latest.insert((table, self.prepare(table)?)).1,
                };
                let output = &mut self.outputs[index];
                let before = output.held.len();
                match output.encoder.write(change, !output.entry.has_rows, &mut output.held) {
                    Ok(()) => (output.entry.has_rows, output.changed) = (true, true),
                    Err(error) if error.kind() == ErrorKind::Record => reject(change, error)?,
                    Err(error) => return Err(error),
                }
                self.held_bytes += output.held.len() - before;
            }
        }
        if self.held_bytes >= MOST_HELD {
            let _turn = self.store.turn()?;
            self.flush()?;
        }
        Ok(())
    }

    pub(in crate::file) fn commit(&mut self, at: &Checkpoint) -> Result<()> {
        if std::mem::replace(&mut self.epoch, at.epoch()) != at.epoch() {
            // A list of rows starts over. A stream's file is history, to which the new copy is added.
            self.outputs.retain(|output| output.entry.partial.is_none() || output.entry.is_part);
            self.routes.clear();
        }
        let finishes = self.style.retry
            || self.style.rolls()
            || self.style.finite && at.is_finished() && !self.ledger.checkpoint()?.is_finished();
        if self.style.retry || self.style.rolls() {
            self.outputs.retain(|output| output.entry.has_rows);
        } else if finishes {
            if self.outputs.is_empty() && !self.naming.is_per_table() {
                self.announce(&Arc::new(Table::new(TableName::default(), [])), false)?;
            }
            for output in self.outputs.iter_mut().filter(|output| !output.is_begun()) {
                output.begin();
            }
        }
        let _turn = self.store.turn()?;
        self.flush()?;
        for output in self.outputs.iter_mut().filter(|output| output.changed) {
            self.store.seal(&mut output.entry, output.encoder.trailer())?;
            output.changed = false;
        }
        for output in self.outputs.iter_mut().filter(|_| finishes) {
            if let Some(finish) = output.encoder.finisher() {
                self.ledger.partials += 1;
                self.store.convert(&mut output.entry, self.ledger.partials, finish)?;
            }
        }
        let partials = |ledger: &Ledger| ledger.files.iter().map(|entry| entry.partial).collect::<Vec<_>>();
        let earlier = partials(&self.ledger);
        let entries = self.outputs.iter().map(|output| Entry { whole: finishes, ..output.entry.clone() });
        self.ledger.files = self.aside.iter().cloned().chain(entries).collect();
        self.ledger.set_checkpoint(at);
        self.store.save(&self.ledger)?;
        if earlier != partials(&self.ledger) {
            self.store.sweep(&self.ledger)?;
        }
        if finishes {
            self.outputs.clear();
            self.routes.clear();
            self.store.publish(&mut self.ledger)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        for output in self.outputs.iter_mut().filter(|output| !output.held.is_empty()) {
            self.store.append(&mut output.entry, &std::mem::take(&mut output.held))?;
        }
        self.held_bytes = 0;
        Ok(())
    }

    fn refuse_other_style(&mut self) -> Result<()> {
        let Style { format, delimiter, finite, .. } = self.style;
        let style = format!("{format:?} {delimiter} {finite}");
        if self.ledger.style != style && self.outputs.iter().any(Output::is_begun) {
            return Err(Error::fatal("the file was begun with another format, delimiter or kind of source")
                .with_remedy("go back to that, or choose another `path`"));
        }
        self.ledger.style = style;
        Ok(())
    }

    /// Notes a table of a finite source, so that it gets a file even without rows, and may drop its rows so far.
    fn announce(&mut self, table: &Arc<Table>, empties: bool) -> Result<()> {
        let name = table.name.to_string();
        let is_of_other = |output: &Output| output.is_begun() && output.entry.table.as_ref() != Some(&name);
        if !self.naming.is_per_table() && self.outputs.iter().any(is_of_other) {
            return Ok(());
        }
        let index = self.route(&table.name)?;
        if empties || !self.outputs[index].is_begun() {
            // The committed rows stay where they are until the next commit.
            let mut entry = self.entry(self.outputs[index].entry.name.clone(), &table.name);
            entry.header = self.outputs[index].encoder.header(table);
            self.outputs[index] = Output::new(entry, &self.style);
        }
        Ok(())
    }

    /// The output for a table's changes, ready to take them.
    fn prepare(&mut self, table: &Arc<Table>) -> Result<usize> {
        let index = self.route(&table.name)?;
        let output = &mut self.outputs[index];
        if !output.is_begun() {
            output.entry.header = output.encoder.header(table);
            output.begin();
        }
        let Some(column) = output.encoder.fit(table, &mut output.entry.header) else { return Ok(index) };
        if self.style.rolls() {
            self.add(self.name(&table.name), &table.name)?;
            return self.prepare(table);
        }
        if self.style.format == Format::Parquet {
            return Err(Error::fatal(format!("a column changes after {} is begun", output.entry.name))
                .in_table(&table.name)
                .in_column(column)
                .with_remedy("give it one type in a `cast` step, or write JSON Lines, and run with `--again`"));
        }
        if self.style.finite {
            return Err(Error::fatal(format!("a column appears after the header of {} is written", output.entry.name))
                .in_table(&table.name)
                .in_column(column)
                .with_remedy("list it in the target's `columns`, or write JSON Lines, and run with `--again`"));
        }
        // A stream cannot start over, so it goes on in a file with the new header.
        let mut names = (2..).map(|number| self.naming.sibling(number).name(&table.name.to_string()));
        let name = names.find(|name| self.outputs.iter().all(|it| it.entry.name != *name)).expect("numbers go on");
        tracing::warn!("{} has a new column, so its changes go on in {name}", table.name);
        self.add(name, &table.name)?;
        self.prepare(table)
    }

    fn route(&mut self, table: &TableName) -> Result<usize> {
        if let Some(&index) = self.routes.get(table) {
            return Ok(index);
        }
        let name = table.to_string();
        let takes = |output: &Output| output.entry.table.as_ref().is_none_or(|own| *own == name);
        match self.outputs.iter().rposition(takes) {
            Some(index) => Ok(*self.routes.entry(table.clone()).or_insert(index)),
            None if self.naming.is_per_table() || self.outputs.is_empty() => self.add(self.name(table), table),
            // A step may give rows another table than was announced.
            None if !self.outputs.iter().any(Output::is_begun) => {
                self.outputs[0].entry.table = Some(name);
                self.routes.clear();
                Ok(0)
            }
            None => Err(second_table(table)),
        }
    }

    /// The name of a table's next file. A stream's files sort in the order of their changes.
    fn name(&self, table: &TableName) -> String {
        match self.style.rolls() {
            true => self.naming.sibling(format_args!("{:010}", self.ledger.partials + 1)).name(&table.to_string()),
            false => self.naming.name(&table.to_string()),
        }
    }

    fn entry(&mut self, name: String, table: &TableName) -> Entry {
        let is_partial = self.style.finite || self.style.retry || self.style.rolls();
        self.ledger.partials += u64::from(is_partial);
        Entry {
            name,
            table: (self.naming.is_per_table() || !self.style.names_tables()).then(|| table.to_string()),
            partial: is_partial.then_some(self.ledger.partials),
            whole: false,
            is_part: self.style.rolls(),
            header: Vec::new(),
            has_rows: false,
            bytes: 0,
            tail: 0,
        }
    }

    fn add(&mut self, name: String, table: &TableName) -> Result<usize> {
        // Many file systems ignore case.
        if self.outputs.iter().any(|output| output.entry.name.eq_ignore_ascii_case(&name)) {
            let error = Error::fatal(format!("two tables would be written to {name}")).in_table(table);
            return Err(error.with_remedy("rename one in a step"));
        }
        self.store.claim(&name, &self.ledger)?;
        let entry = self.entry(name, table);
        // A stream's file is on record before it exists, or a crash would leave it looking like a stranger's.
        if entry.partial.is_none() {
            let _turn = self.store.turn()?;
            self.ledger.files.push(entry.clone());
            self.store.save(&self.ledger)?;
        }
        self.outputs.push(Output::new(entry, &self.style));
        self.routes.insert(table.clone(), self.outputs.len() - 1);
        Ok(self.outputs.len() - 1)
    }
}

impl Output {
    fn new(entry: Entry, style: &Style) -> Self {
        Self { entry, encoder: style.encoder(), held: Vec::new(), changed: false }
    }

    fn is_begun(&self) -> bool {
        self.entry.bytes > 0 || !self.held.is_empty()
    }

    fn begin(&mut self) {
        self.encoder.begin(&self.entry.header, &mut self.held);
        self.changed = true;
    }
}

fn second_table(table: &TableName) -> Error {
    Error::fatal("the file would mix the rows of several tables")
        .in_table(table)
        .with_remedy("put {{ table }} into the file's name in `path`, to get a file for each")
}
