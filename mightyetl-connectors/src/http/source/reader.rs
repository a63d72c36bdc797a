//! Sends an API's records, from the page where the targets are.
//!
//! An offset is a page's index and a serial number within it. A resumed run asks for the page of the last record
//! again. Skipping by count would lose a record if an earlier one had gone meanwhile, so a page that no longer starts
//! with what a target holds is sent whole, under serial numbers above those that any target has.

use mightyetl_core::{Batch, Error, ErrorKind, Feed, JsonRows, Offset, Op, Position, Result, Resume};
use serde_json::value::RawValue;

use super::bookmark::{Bookmark, Digest, Token};
use crate::http::pages::{Pages, Place, next_link};
use crate::http::path::select;
use crate::http::{Client, Pagination, Request, Response};

const LANE: &str = "pages";
/// What is said of the table itself, which each target hears once.
const TABLE_LANE: &str = "table";

pub(super) struct Reader {
    pub(super) client: Client,
    pub(super) first: Request,
    pub(super) records: String,
    pub(super) pagination: Pagination,
    pub(super) secrets: Vec<String>,
}

impl Reader {
    /// Reads the first page, and sends nothing.
    pub(super) async fn probe(&self) -> Result<()> {
        let (mut pages, place) = (self.pages(Place::default()), Place::default());
        let response = self.client.send_once(&pages.request(&place)?).await?;
        pages.read(&place, &response).map(drop).map_err(fatal)
    }

    pub(super) async fn run(&self, from: &Resume, mut rows: JsonRows, out: &Feed) -> Result<()> {
        let reached = from.position(LANE);
        let start = match reached {
            Some(at) => Bookmark::decode(at)?.place(at.offset.0, &self.pagination, &self.first.url),
            None => Place::default(),
        };
        let (mut pages, mut announced) = (self.pages(start), false);
        while let Some(place) = pages.next.take() {
            let in_page = |error| fatal(error).at(format!("page {}", place.page + 1));
            let response = self.client.send(&pages.request(&place).map_err(in_page)?).await.map_err(in_page)?;
            let records = pages.read(&place, &response).map_err(in_page)?;
            if place.page == 0 && pages.next.is_none() && !records.is_empty() {
                self.warn_of_unread_pages(&response);
            }
            // A page gets one table. What is wrong with a record comes up again when it is sent.
            records.iter().for_each(|record| _ = rows.learn(record.get()));
            if !announced && (pages.next.is_none() || !rows.table().columns.is_empty()) {
                tell(Op::Schema, 1, &rows, out).await?;
                if from.started_again() {
                    tell(Op::Truncate, 2, &rows, out).await?;
                }
                announced = true;
            }
            if reached.is_none_or(|at| at.offset.0 <= place.page) {
                self.send(&place, &records, from, &mut rows, out).await?;
            }
        }
        tell(Op::Ready, 3, &rows, out).await
    }

    fn pages(&self, from: Place) -> Pages<'_> {
        Pages::new(&self.first, &self.records, &self.pagination, from)
    }

    async fn send(
        &self,
        place: &Place,
        records: &[&RawValue],
        from: &Resume,
        rows: &mut JsonRows,
        out: &Feed,
    ) -> Result<()> {
        let (base, reached) = (serial_base(place, records, from)?, from.position(LANE).map(|at| at.offset));
        let token = Token::of(place, &self.pagination, &self.first.url, &self.secrets);
        let (mut batch, mut digest, mut unsent) = (Batch::new(LANE), Digest::of(&[]), 0);
        let limits = out.context().limits();
        for (sent, record) in (1..).zip(records) {
            digest.add(record);
            let (offset, number) = (Offset(place.page, base + sent), place.records + sent);
            if Some(offset) <= reached {
                continue;
            }
            if let Err(error) = rows.push_at(record.get(), &mut batch, offset, number) {
                batch.reject(offset, record.get(), error.at(format!("record {number}")));
            }
            unsent += 1;
            if limits.is_full(&batch) || unsent >= limits.batch_rows || sent == records.len() as u64 {
                let bookmark = Bookmark::encode(place.records, sent, digest.hex(), token.clone());
                batch.mark(LANE, Position::new(offset, bookmark));
                out.send(batch.take()).await?;
                unsent = 0;
            }
        }
        Ok(())
    }

    /// A list of one page is common, but a mistake in `pagination` looks the same.
    fn warn_of_unread_pages(&self, response: &Response) {
        let lacks = |path| serde_json::from_slice(&response.body).is_ok_and(|json| select(json, path).is_none());
        match &self.pagination {
            Pagination::None if next_link(&response.headers).is_some() => {
                tracing::warn!("the response links to a next page, which only `pagination: link_header` would read");
            }
            Pagination::Link { path } | Pagination::Cursor { path, .. } if lacks(path) => {
                tracing::warn!("the first page has nothing at the `path` of `pagination`, so it counts as the last");
            }
            _ => {}
        }
    }
}

async fn tell(op: Op, offset: u64, rows: &JsonRows, out: &Feed) -> Result<()> {
    // An empty list shows no columns to make a table of, but still replaces the rows of an earlier run.
    if rows.table().columns.is_empty() && op != Op::Truncate {
        return Ok(());
    }
    let mut batch = Batch::new(TABLE_LANE);
    batch.start(op, rows.table(), offset.into()).finish()?;
    out.send(batch).await
}

/// The serial number before the page's first record.
fn serial_base(place: &Place, records: &[&RawValue], from: &Resume) -> Result<u64> {
    let (mut bases, mut highest) = (Vec::new(), 0);
    for held in from.checkpoints().filter_map(|held| held.get(LANE)).filter(|held| held.offset.0 == place.page) {
        let bookmark = Bookmark::decode(held)?;
        let same = records.get(..bookmark.sent as usize).is_some_and(|sent| Digest::of(sent).hex() == bookmark.digest);
        bases.push(same.then_some(held.offset.1 - bookmark.sent));
        highest = highest.max(held.offset.1);
    }
    bases.dedup();
    Ok(match bases[..] {
        [] => 0,
        [Some(base)] => base,
        _ => {
            tracing::warn!("page {} has changed since it was read, so all of it is sent again", place.page + 1);
            highest
        }
    })
}

/// What a lookup would hold against its one record stops a source, which cannot go on without the page.
fn fatal(error: Error) -> Error {
    match (error.kind(), error.remedy()) {
        (ErrorKind::Record, Some(remedy)) => Error::fatal(error.cause()).with_remedy(remedy),
        (ErrorKind::Record, None) => Error::fatal(error.cause()),
        _ => error,
    }
}
