//! The outbox pattern: events that an application commits with its data, each for a topic of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Batch, Cell, Change, Column, Error, Op, Output, Result, Table, TableName, Transform, Type, value};

/// A step that turns the new rows of one table, or the logical messages with one prefix, into [`Op::Publish`] records.
///
/// Every other change of that table is dropped, so an application may delete a row in the transaction that inserts it.
/// All else passes. The defaults are those of Debezium's outbox router.
///
/// ```
/// let step = mightyetl_core::Outbox::new().table("public.outbox").topic_prefix("events.").headers(["id", "type"]);
/// ```
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Outbox {
    /// The table whose new rows are published.
    table: Option<String>,
    /// The prefix of the logical messages that are published.
    messages: Option<String>,
    /// The column that ends the topic's name.
    topic: String,
    /// The text that starts the topic's name.
    topic_prefix: String,
    /// The column that holds the key.
    key: String,
    /// The column that holds the payload.
    payload: String,
    /// The columns that become headers.
    headers: Vec<String>,
    /// Whether the rows that a copy finds are published.
    copied_rows: bool,
    /// The topic for messages that name none.
    message_topic: Option<String>,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            table: None,
            messages: None,
            topic: "aggregatetype".into(),
            topic_prefix: "outbox.event.".into(),
            key: "aggregateid".into(),
            payload: "payload".into(),
            headers: vec!["id".into()],
            copied_rows: true,
            message_topic: None,
        }
    }
}

impl Outbox {
    /// A step that still needs a [`table`](Self::table), [`messages`](Self::messages) or both.
    pub fn new() -> Self {
        Self::default()
    }

    /// Publishes the rows of `schema.table`, or of the tables with this name in any schema. Case matters.
    pub fn table(mut self, table: impl Into<String>) -> Self {
        self.table = Some(table.into());
        self
    }

    /// Publishes the logical messages with exactly this prefix. Each is a JSON object with a field for each column.
    pub fn messages(mut self, prefix: impl Into<String>) -> Self {
        self.messages = Some(prefix.into());
        self
    }

    /// Names the column that ends the topic's name. Default: `aggregatetype`.
    pub fn topic(mut self, column: impl Into<String>) -> Self {
        self.topic = column.into();
        self
    }

    /// Sets the text that starts the topic's name. Default: `outbox.event.`, with its dot.
    pub fn topic_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.topic_prefix = prefix.into();
        self
    }

    /// Names the column that holds the key. Default: `aggregateid`.
    pub fn key(mut self, column: impl Into<String>) -> Self {
        self.key = column.into();
        self
    }

    /// Names the column that holds the payload. Default: `payload`.
    pub fn payload(mut self, column: impl Into<String>) -> Self {
        self.payload = column.into();
        self
    }

    /// Names the columns that become headers. Default: `id`.
    pub fn headers(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.headers = columns.into_iter().map(Into::into).collect();
        self
    }

    /// Sets whether the rows that a copy finds are published. By default they are, as nothing shows that they ever
    /// were. Turn it off for a table that keeps its published rows.
    pub fn copied_rows(mut self, publish: bool) -> Self {
        self.copied_rows = publish;
        self
    }

    /// Names the topic for messages that name none. Their whole content is the payload. Without it they are errors.
    pub fn message_topic(mut self, topic: impl Into<String>) -> Self {
        self.message_topic = Some(topic.into());
        self
    }

    /// The step, if its options fit together. Otherwise the first batch meets the same error.
    pub fn checked(self) -> Result<Self> {
        self.check().map(|()| self)
    }

    fn check(&self) -> Result<()> {
        match (&self.table, &self.messages, &self.message_topic) {
            (None, None, _) => {
                Err(Error::config("the outbox has nothing to read").with_remedy("set `table`, `messages` or both"))
            }
            (_, None, Some(_)) => Err(Error::config("`message_topic` is set without `messages`")
                .with_remedy("set `messages` to the prefix of the messages")),
            _ => Ok(()),
        }
    }

    fn is_outbox(&self, name: &TableName) -> bool {
        self.table.as_deref().is_some_and(|table| super::names_table(table, name))
    }

    /// The columns or fields that follow the topic in a record.
    fn carried(&self) -> impl Iterator<Item = &String> {
        [&self.key, &self.payload].into_iter().chain(&self.headers)
    }

    fn topic_of(&self, ending: Option<&str>) -> Result<String> {
        let missing = || Error::record("an outbox record has no topic").in_column(&self.topic).with_remedy(SKIP);
        Ok([&self.topic_prefix, ending.ok_or_else(missing)?].concat())
    }

    fn layout(&self, table: &Arc<Table>) -> Result<Layout> {
        let find = |name: &String| {
            table.column(name).ok_or_else(|| {
                Error::record("the outbox table lacks a column")
                    .in_column(name)
                    .with_remedy("name its columns in `topic`, `key`, `payload` and `headers`")
            })
        };
        let carried = self.carried().map(find).collect::<Result<Vec<_>>>()?;
        let types = carried.iter().map(|&index| table.columns[index].ty.clone());
        let record = record_shape(table.name.clone(), &self.headers, types);
        Ok(Layout { source: table.clone(), topic: find(&self.topic)?, carried, record })
    }

    fn publish_row(&self, change: Change<'_>, latest: &mut Option<Layout>, out: &mut Output) -> Result<()> {
        let is_new = change.op() == Op::Insert || (change.op() == Op::Read && self.copied_rows);
        let Some(row) = change.after().filter(|_| is_new) else { return Ok(()) };
        let layout = match latest {
            Some(layout) if Arc::ptr_eq(&layout.source, change.table()) => layout,
            _ => latest.insert(self.layout(change.table())?),
        };
        let topic = self.topic_of(row.cell(layout.topic).value())?;
        let carried = layout.carried.iter().map(|&index| row.cell(index));
        out.emit(change, Op::Publish, &layout.record, [Cell::Value(&topic)].into_iter().chain(carried))
    }

    fn publish_message(&self, change: Change<'_>, hex: &str, shapes: &MessageShapes, out: &mut Output) -> Result<()> {
        let mut content = Vec::new();
        value::bytes(hex, &mut content)?;
        let fields = serde_json::from_slice::<BTreeMap<String, &RawValue>>(&content).ok();
        let Some(fields) = fields.filter(|fields| fields.contains_key(&self.topic)) else {
            let topic = self.message_topic.as_deref().ok_or_else(|| {
                Error::record(format!("an outbox message is not a JSON object with the field `{}`", self.topic))
                    .with_remedy("set `message_topic` to a topic that takes such messages whole")
            })?;
            return out.emit(change, Op::Publish, &shapes.whole, [Some(topic), None, Some(hex)]);
        };
        // A null payload deletes its key from a compacted topic, so it has to be asked for.
        if !fields.contains_key(&self.payload) {
            return Err(Error::record("an outbox message has no payload").in_column(&self.payload).with_remedy(SKIP));
        }
        let text = |name: &String| match fields.get(name).map(|field| field.get()) {
            None | Some("null") => Ok(None),
            Some(string) if string.starts_with('"') => serde_json::from_str(string).map_err(|_| {
                Error::record("a string in an outbox message is not Unicode").in_column(name).with_remedy(SKIP)
            }),
            Some(json) => Ok(Some(json.to_owned())),
        };
        let topic = self.topic_of(text(&self.topic)?.as_deref())?;
        let cells = [Ok(Some(topic))].into_iter().chain(self.carried().map(text)).collect::<Result<Vec<_>>>()?;
        out.emit(change, Op::Publish, &shapes.routed, cells.iter().map(Option::as_deref))
    }
}

const SKIP: &str = "correct the step's options, or filter such records out in a step before it";

/// Where one version of the outbox table has the parts of a record.
struct Layout {
    source: Arc<Table>,
    topic: usize,
    carried: Vec<usize>,
    record: Arc<Table>,
}

struct MessageShapes {
    routed: Arc<Table>,
    whole: Arc<Table>,
}

/// `types` are those of the key, the payload and the headers.
fn record_shape(name: TableName, headers: &[String], types: impl IntoIterator<Item = Type>) -> Arc<Table> {
    let names = ["key", "payload"].into_iter().chain(headers.iter().map(String::as_str));
    let carried = names.zip(types).map(|(name, ty)| Column::new(name, ty));
    Arc::new(Table::new(name, [Column::new("topic", Type::Text).required()].into_iter().chain(carried)))
}

#[async_trait]
impl Transform for Outbox {
    fn name(&self) -> &str {
        "outbox"
    }

    fn reshape(&self, table: &Arc<Table>) -> Result<Option<Arc<Table>>> {
        Ok((!self.is_outbox(&table.name)).then(|| table.clone()))
    }

    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        self.check()?;
        let (mut layout, mut shapes) = (None, None);
        for change in input {
            let (name, at) = (&change.table().name, change.offset());
            match (change.op(), change.after()) {
                (Op::Message, Some(row)) if row.cell(0).value() == self.messages.as_deref() => {
                    let shapes = shapes.get_or_insert_with(|| MessageShapes {
                        routed: record_shape(name.clone(), &self.headers, std::iter::repeat(Type::Text)),
                        whole: record_shape(name.clone(), &[], [Type::Text, Type::Bytes]),
                    });
                    let content = row.cell(1).value().unwrap_or_default();
                    self.publish_message(change, content, shapes, out).map_err(|error| error.at(at))?;
                }
                (Op::Message | Op::Publish, _) => out.keep(change)?,
                _ if self.is_outbox(name) => {
                    self.publish_row(change, &mut layout, out).map_err(|error| error.in_table(name).at(at))?;
                }
                _ => out.keep(change)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, transform};

    const COLUMNS: [&str; 4] = ["id", "aggregatetype", "aggregateid", "payload"];
    const ROW: [&str; 4] = ["1", "order", "7", "secret"];

    fn table(schema: &str, name: &str, columns: &[&str]) -> Arc<Table> {
        Arc::new(Table::new(TableName::new(schema, name), columns.iter().map(|&name| Column::new(name, Type::Text))))
    }

    fn messages(all: &[(&str, &[u8])]) -> Batch {
        let mut batch = Batch::new("log");
        for (prefix, content) in all {
            let hex: String = content.iter().map(|byte| format!("{byte:02x}")).collect();
            batch.push(Op::Message, Table::messages(), 1, [*prefix, &format!("\\x{hex}")]).unwrap();
        }
        batch
    }

    /// Each change that comes out, as its operation and its new row.
    async fn through(step: Outbox, batch: Batch) -> Result<Vec<String>> {
        let shown = |change: Change<'_>| {
            let cells = change.after().into_iter().flat_map(|row| row.cells());
            let cells = cells.map(|cell| cell.value().unwrap_or("NULL"));
            [change.op().as_str()].into_iter().chain(cells).collect::<Vec<_>>().join("|")
        };
        Ok(transform::apply(&step, batch).await?.iter().map(shown).collect())
    }

    #[tokio::test]
    async fn only_new_rows_are_published_and_other_tables_pass() {
        let (outbox, other) = (table("public", "outbox", &COLUMNS), table("other", "outbox", &COLUMNS));
        let mut batch = messages(&[("outbox", b"x")]);
        for op in [Op::Schema, Op::Truncate] {
            batch.push(op, &outbox, 1, [""; 0]).unwrap();
        }
        for op in [Op::Read, Op::Insert, Op::Update, Op::Delete] {
            batch.push(op, &outbox, 1, ROW).unwrap();
        }
        batch.push(Op::Insert, &other, 1, ROW).unwrap();

        let (message, published) = ("message|outbox|\\x78", "publish|outbox.event.order|7|secret|1");
        let step = Outbox::new().table("public.outbox");
        let passed = "insert|1|order|7|secret";
        assert_eq!(through(step.clone(), batch.clone()).await.unwrap(), [message, published, published, passed]);
        assert_eq!(through(step.copied_rows(false), batch.clone()).await.unwrap(), [message, published, passed]);
        assert_eq!(through(Outbox::new().table("outbox"), batch).await.unwrap()[1..], [published; 3]);
    }

    #[tokio::test]
    async fn columns_are_found_by_name_in_each_version_of_the_table() {
        let mut batch = Batch::new("log");
        batch.push(Op::Insert, &table("s", "t", &["to", "k", "body"]), 1, ["a", "1", "x"]).unwrap();
        batch.push(Op::Insert, &table("s", "t", &["body", "to", "k"]), 2, [None, Some("b"), None]).unwrap();
        let step = Outbox::new().table("t").topic("to").topic_prefix("").key("k").payload("body").headers(["to", "k"]);
        assert_eq!(through(step, batch).await.unwrap(), ["publish|a|1|x|a|1", "publish|b|NULL|NULL|b|NULL"]);
    }

    #[tokio::test]
    async fn a_message_is_routed_by_its_fields_or_else_published_whole() {
        let batch = messages(&[
            ("out", br#"{"id": 1, "aggregatetype": "a", "aggregateid": "\u00e9", "payload": {"n": 1.00000000000000000001}}"#),
            ("out", br#"{"aggregatetype": "b", "payload": null}"#),
            ("out", b"{}"),
            ("out", b"\xff"),
            ("outer", b"{}"),
        ]);
        let expected = [
            r#"publish|outbox.event.a|é|{"n": 1.00000000000000000001}|1"#,
            "publish|outbox.event.b|NULL|NULL|NULL",
            "publish|rest|NULL|\\x7b7d",
            "publish|rest|NULL|\\xff",
            "message|outer|\\x7b7d",
        ];
        assert_eq!(through(Outbox::new().messages("out").message_topic("rest"), batch).await.unwrap(), expected);
    }

    #[tokio::test]
    async fn a_bad_record_is_an_error_without_its_values() {
        let row = |columns: &[&str], cells: &[Option<&str>]| {
            let mut batch = Batch::new("log");
            batch.push(Op::Insert, &table("s", "t", columns), 1, cells.iter().copied()).unwrap();
            batch
        };
        let secret = Some("secret");
        for (batch, cause) in [
            (row(&COLUMNS, &[secret, None, secret, secret]), "no topic (table s.t, column aggregatetype, at 1:0)"),
            (row(&COLUMNS[1..], &[secret; 3]), "lacks a column (table s.t, column id"),
            (messages(&[("out", b"secret")]), "not a JSON object"),
            (messages(&[("out", "[".repeat(100_000).as_bytes())]), "not a JSON object"),
            (messages(&[("out", br#"{"aggregatetype": "secret"}"#)]), "no payload"),
            (messages(&[("out", br#"{"aggregatetype": null, "payload": "secret"}"#)]), "no topic"),
            (messages(&[("out", br#"{"aggregatetype": "a", "payload": "secret\ud800"}"#)]), "not Unicode"),
        ] {
            let error = through(Outbox::new().table("t").messages("out"), batch).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Record && error.remedy().is_some(), "{error}");
            assert!(error.to_string().contains(cause) && !format!("{error:?}").contains("secret"), "{error}");
        }
    }

    #[tokio::test]
    async fn options_that_would_do_nothing_are_refused() {
        for step in [Outbox::new(), Outbox::new().table("t").message_topic("rest")] {
            assert_eq!(step.clone().checked().unwrap_err().kind(), ErrorKind::Config);
            assert_eq!(through(step, Batch::new("log")).await.unwrap_err().kind(), ErrorKind::Config);
        }
    }
}
