//! The `source` block of an event. What a table or a transaction decides is formatted only once.

use mightyetl_core::{Binlog, Change, Op, Table, Transaction};

use super::json::{Json, quote};
use super::schema::{Schema, field, plain, structure};

/// What the pipeline and the table decide.
pub(super) struct TablePart {
    opening: String,
    database: String,
    table: String,
    mysql: bool,
}

impl TablePart {
    pub(super) fn new(connector: &str, prefix: &str, database: &str, table: &Table) -> Self {
        let mysql = connector == "mysql";
        let database = match (mysql, &table.database) {
            (true, _) if !table.name.schema.is_empty() => &table.name.schema,
            (_, own) if !own.is_empty() => own,
            _ => database,
        };
        let [version, connector, prefix, database, schema, table] =
            [env!("CARGO_PKG_VERSION"), connector, prefix, database, &table.name.schema, &table.name.name].map(quote);
        Self {
            opening: format!(
                "\"source\":{{\"version\":{version},\"connector\":{connector},\"name\":{prefix},\"ts_ms\":"
            ),
            database: match mysql {
                true => format!("\",\"db\":{database},\"sequence\":null"),
                false => format!("\",\"db\":{database},\"sequence\":\"["),
            },
            table: match mysql {
                true => format!(",\"table\":{table},\"server_id\":"),
                false => format!(",\"schema\":{schema},\"table\":{table},\"txId\":"),
            },
            mysql,
        }
    }

    pub(super) fn schema(&self) -> Schema {
        schema(self.mysql)
    }
}

/// What the transaction decides, kept for as long as its changes follow each other.
#[derive(Default)]
pub(super) struct TransactionPart {
    transaction: Option<Transaction>,
    millis: Vec<u8>,
    previous: Vec<u8>,
    times: Vec<u8>,
    id: Vec<u8>,
    closing: Vec<u8>,
    binlog: Vec<u8>,
}

impl TransactionPart {
    /// Appends `"source":{...}`.
    #[inline]
    pub(super) fn write(&mut self, table: &TablePart, change: Change<'_>, out: &mut Vec<u8>) {
        if self.transaction.as_ref() != Some(change.transaction()) {
            self.format(change.transaction(), table.mysql);
        }
        out.raw(&table.opening);
        out.extend_from_slice(&self.millis);
        match change.op() {
            Op::Read => out.raw(",\"snapshot\":\"true"),
            _ => out.raw(",\"snapshot\":\"false"),
        }
        out.raw(&table.database);
        if table.mysql {
            let (event, row) = Binlog::event_and_row(change.log_position());
            out.extend_from_slice(&self.times);
            out.raw(&table.table);
            out.extend_from_slice(&self.binlog);
            out.integer(event);
            out.raw(",\"row\":");
            out.integer(row);
            return out.raw(",\"thread\":null,\"query\":null}");
        }
        let mut position = itoa::Buffer::new();
        let position = position.format(change.log_position());
        out.extend_from_slice(&self.previous);
        out.raw(position);
        out.raw("\\\"]\"");
        out.extend_from_slice(&self.times);
        out.raw(&table.table);
        out.extend_from_slice(&self.id);
        out.raw(position);
        out.extend_from_slice(&self.closing);
    }

    fn format(&mut self, transaction: &Transaction, mysql: bool) {
        self.transaction = Some(transaction.clone());
        let Self { millis, previous, times, id, closing, binlog, .. } = self;
        [&mut *millis, previous, times, id, closing, binlog].into_iter().for_each(Vec::clear);
        millis.integer(transaction.time_us.div_euclid(1000));
        times.raw(",\"ts_us\":");
        times.integer(transaction.time_us);
        times.raw(",\"ts_ns\":");
        times.integer(transaction.time_us.saturating_mul(1000));
        if mysql {
            let logged = transaction.binlog.as_deref();
            binlog.integer(logged.map_or(0, |logged| logged.server_id));
            binlog.raw(",\"gtid\":");
            match logged.and_then(|logged| logged.gtid.as_ref()) {
                Some(gtid) => binlog.string(gtid),
                None => binlog.raw("null"),
            }
            binlog.raw(",\"file\":");
            binlog.string(logged.map_or("", |logged| &logged.file));
            return binlog.raw(",\"pos\":");
        }
        match transaction.previous_commit {
            Some(commit) => {
                previous.raw("\\\"");
                previous.integer(commit);
                previous.raw("\\\",\\\"");
            }
            None => previous.raw("null,\\\""),
        }
        id.optional(transaction.id);
        id.raw(",\"lsn\":");
        closing.raw(",\"xmin\":null,\"origin\":");
        match &transaction.origin {
            Some((name, _)) => closing.string(name),
            None => closing.raw("null"),
        }
        closing.raw(",\"origin_lsn\":");
        closing.optional(transaction.origin.as_ref().map(|(_, position)| *position));
        closing.push(b'}');
    }
}

pub(super) fn schema(mysql: bool) -> Schema {
    let snapshot = plain("string")
        .optional()
        .debezium("data.Enum")
        .parameter("allowed", "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental")
        .with_default(Some(quote("false")));
    let common = [
        field("version", "string"),
        field("connector", "string"),
        field("name", "string"),
        field("ts_ms", "int64"),
        snapshot.field("snapshot"),
        field("db", "string"),
        field("sequence", "string").optional(),
        field("ts_us", "int64").optional(),
        field("ts_ns", "int64").optional(),
    ];
    if mysql {
        let own = [
            field("table", "string").optional(),
            field("server_id", "int64"),
            field("gtid", "string").optional(),
            field("file", "string"),
            field("pos", "int64"),
            field("row", "int32"),
            field("thread", "int64").optional(),
            field("query", "string").optional(),
        ];
        return structure(common.into_iter().chain(own)).debezium("connector.mysql.Source").field("source");
    }
    let own = [
        field("schema", "string"),
        field("table", "string"),
        field("txId", "int64").optional(),
        field("lsn", "int64").optional(),
        field("xmin", "int64").optional(),
        field("origin", "string").optional(),
        field("origin_lsn", "int64").optional(),
    ];
    structure(common.into_iter().chain(own)).debezium("connector.postgresql.Source").field("source")
}
