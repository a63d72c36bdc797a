//! Takes a record's value apart in one pass, and tells a change event from a row.

use mightyetl_core::{Binlog, Result, Transaction};

use super::json::{self, Member, Object, Parser, Span};

/// The places of a value's parts, in buffers that are used again and again.
#[derive(Default)]
pub(super) struct Parts {
    top: Vec<Member>,
    before: Vec<Member>,
    after: Vec<Member>,
}

/// A record's value.
pub(super) struct Value<'a> {
    /// All of it: the row, unless it is an event.
    pub(super) whole: Object<'a>,
    pub(super) before: Option<Object<'a>>,
    pub(super) after: Option<Object<'a>>,
    /// Empty unless it is a string.
    pub(super) op: &'a str,
    /// When it was written, in milliseconds.
    written: &'a str,
    pub(super) source: Source<'a>,
}

/// The JSON of the members of an event's `source`. A missing one is empty.
#[derive(Default)]
pub(super) struct Source<'a> {
    version: &'a str,
    connector: &'a str,
    name: &'a str,
    pub(super) db: &'a str,
    schema: &'a str,
    pub(super) table: &'a str,
    ts_ms: &'a str,
    ts_us: &'a str,
    tx_id: &'a str,
    lsn: &'a str,
    server_id: &'a str,
    pos: &'a str,
    row: &'a str,
}

impl Parts {
    #[inline]
    pub(super) fn parse<'a>(&'a mut self, text: &'a str) -> Result<Value<'a>> {
        let (mut parser, mut source) = (Parser::new(text), Source::default());
        let [mut before, mut after, mut op, mut written] = [""; 4];
        self.top.clear();
        let whole = parser.object(|parser, name| {
            let mut keep = |value: Span, place: &mut &'a str| {
                *place = value.of(text);
                self.top.push(Member { name, value });
            };
            match name.of(text) {
                "before" => keep(parser.members(&mut self.before)?, &mut before),
                "after" => keep(parser.members(&mut self.after)?, &mut after),
                "source" => keep(source.read(parser, text)?, &mut ""),
                "op" => keep(parser.skip()?, &mut op),
                "ts_ms" => keep(parser.skip()?, &mut written),
                _ => keep(parser.skip()?, &mut ""),
            }
            Ok(())
        })?;
        parser.finish()?;
        if !whole.of(text).starts_with('{') {
            return Err(json::no_object());
        }
        let row = |json: &str, members| json.starts_with('{').then_some(Object { text, members });
        Ok(Value {
            whole: Object { text, members: &self.top },
            before: row(before, &self.before[..]),
            after: row(after, &self.after[..]),
            op: json::inside(op).unwrap_or_default(),
            written,
            source,
        })
    }
}

impl Value<'_> {
    /// Whether it has Debezium's envelope.
    #[inline]
    pub(super) fn is_event(&self) -> bool {
        let has_rows = || self.before.is_some() || self.after.is_some();
        !self.op.is_empty() && (!self.source.connector.is_empty() || !self.source.table.is_empty() && has_rows())
    }

    /// Whether it tells of the stream and not of rows: a change of schema, or a transaction's start or end.
    pub(super) fn is_aside(&self, topic: &str) -> bool {
        let has = |names: &[&str]| names.iter().all(|name| self.whole.get(name).is_some());
        !self.source.connector.is_empty() && (has(&["ddl"]) || has(&["columns", "key"]))
            || topic.ends_with(".transaction") && has(&["status", "id", "event_count", "data_collections"])
    }

    /// Where its writer was when it wrote it. Of two events of one table, the later has the greater.
    pub(super) fn moment(&self) -> Option<Moment> {
        let position = if self.source.is_postgres() { self.source.position() } else { 0 };
        Some((self.written.parse().ok()?, position))
    }
}

/// Milliseconds since 1970, and within one of those the position in Postgres's log.
pub(super) type Moment = (i64, u64);

impl<'a> Source<'a> {
    #[inline]
    fn read(&mut self, parser: &mut Parser<'a>, text: &'a str) -> Result<Span> {
        parser.object(|parser, name| {
            let value = parser.skip()?;
            *match name.of(text) {
                "version" => &mut self.version,
                "connector" => &mut self.connector,
                "name" => &mut self.name,
                "db" => &mut self.db,
                "schema" => &mut self.schema,
                "table" => &mut self.table,
                "ts_ms" => &mut self.ts_ms,
                "ts_us" => &mut self.ts_us,
                "txId" => &mut self.tx_id,
                "lsn" => &mut self.lsn,
                "server_id" => &mut self.server_id,
                "pos" => &mut self.pos,
                "row" => &mut self.row,
                _ => return Ok(()),
            } = value.of(text);
            Ok(())
        })
    }

    /// The JSON of the table's schema, which in MySQL is its database.
    #[inline]
    pub(super) fn schema(&self) -> &'a str {
        if self.schema.is_empty() { self.db } else { self.schema }
    }

    #[inline]
    pub(super) fn is_mysql(&self) -> bool {
        matches!(self.connector, "\"mysql\"" | "\"mariadb\"")
    }

    #[inline]
    pub(super) fn is_postgres(&self) -> bool {
        self.connector == "\"postgresql\""
    }

    /// The topic prefix, if our own target wrote it. Debezium's versions have a fourth part, as in `3.7.1.Final`.
    pub(super) fn own_prefix(&self) -> Option<&'a str> {
        let release = json::inside(self.version)?.split(['-', '+']).next()?;
        let is_ours = release.split('.').count() == 3 && release.split('.').all(|part| part.parse::<u32>().is_ok());
        json::inside(self.name).filter(|_| is_ours)
    }

    #[inline]
    pub(super) fn position(&self) -> u64 {
        let in_binlog = |_| Some(Binlog::position(self.pos.parse().ok()?, self.row.parse().ok()?));
        self.lsn.parse().map_or_else(in_binlog, Some).unwrap_or_default()
    }

    #[inline]
    pub(super) fn transaction(&self) -> Transaction {
        let mut transaction = Transaction::default();
        let millis = |_| self.ts_ms.parse::<i64>().unwrap_or_default().saturating_mul(1000);
        transaction.time_us = self.ts_us.parse().unwrap_or_else(millis);
        // MySQL's events name no transaction, and those of a snapshot no server.
        let is_logged = !matches!(self.server_id, "" | "0");
        transaction.id = if is_logged { self.pos.parse().ok() } else { self.tx_id.parse().ok() };
        transaction
    }
}

/// Whether a value is what stands for a large one that an update left alone.
#[inline]
pub(super) fn is_unavailable(json: &str) -> bool {
    const PLACEHOLDERS: [&str; 5] = [
        r#""__debezium_unavailable_value""#,
        r#""X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==""#,
        r#""{\"__debezium_unavailable_value\":\"__debezium_unavailable_value\"}""#,
        r#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#,
        "95,95,100,101,98,101,122,105,117,109,95,117,110,97,118,97,105,108,97,98,108,101,95,118,97,108,117,101",
    ];
    /// For an array of UUIDs: the one that Java derives from the text.
    const UUIDS: &str = r#"["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]"#;
    let element = || json.strip_prefix('[').and_then(|json| json.strip_suffix(']')).unwrap_or(json);
    json.len() >= PLACEHOLDERS[0].len() && (PLACEHOLDERS.contains(&element()) || json == UUIDS)
}
