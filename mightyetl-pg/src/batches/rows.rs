//! Writes a batch's rows, in their order.

use std::pin::pin;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::SinkExt;
use mightyetl_core::admission::Admitted;

use super::Pooled;
use super::transaction::Failure;

/// From this many rows on, COPY saves the server more than its extra round trip costs.
const COPY_FROM: usize = 200;
/// Small enough that the server starts on one piece while the next is made.
const PIECE: usize = 32 * 1024;

/// COPY would pass over rules, refuses views and row-level security, and in binary form converts no type.
const CAN_COPY: &str = "
    SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute a ON attrelid = c.oid AND attname = 'data'
    WHERE c.oid = 'processed_data'::regclass AND relkind IN ('r', 'p') AND NOT relhasrules AND NOT relrowsecurity
      AND atttypid IN ('text'::regtype, 'varchar'::regtype)";

pub(super) async fn write(connection: &Pooled, batch: &Admitted) -> Result<(), Failure> {
    if batch.len() >= COPY_FROM && can_copy(connection).await? {
        return copy(connection, batch).await;
    }
    let rows: Vec<_> = batch.rows().collect();
    connection.run("INSERT INTO processed_data (data) SELECT pg_catalog.unnest($1::text[])", &[&rows]).await?;
    Ok(())
}

async fn can_copy(connection: &Pooled) -> Result<bool, Failure> {
    if let Some(&known) = connection.can_copy().get() {
        return Ok(known);
    }
    let found = !connection.query_typed(CAN_COPY, &[]).await?.is_empty();
    Ok(*connection.can_copy().get_or_init(|| found))
}

async fn copy(connection: &Pooled, batch: &Admitted) -> Result<(), Failure> {
    let statement = connection.prepared("COPY processed_data (data) FROM STDIN (FORMAT binary)").await?;
    let mut sink = pin!(connection.copy_in::<_, Bytes>(&statement).await?);
    let mut piece = BytesMut::with_capacity(2 * PIECE);
    // The signature, no flags and no extension.
    piece.put_slice(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0");
    for row in batch.rows() {
        piece.put_i16(1);
        piece.put_i32(row.len().try_into().unwrap_or(i32::MAX));
        piece.put_slice(row.as_bytes());
        if piece.len() >= PIECE {
            sink.send(piece.split().freeze()).await?;
            piece.reserve(2 * PIECE);
        }
    }
    piece.put_i16(-1);
    sink.send(piece.freeze()).await?;
    sink.finish().await?;
    Ok(())
}
