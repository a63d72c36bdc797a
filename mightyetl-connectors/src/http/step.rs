//! An API as a lookup.

use std::sync::Once;

use mightyetl_core::{Error, Found, Lookup, Result, Row, async_trait};
use reqwest::StatusCode;

use super::client::server;
use super::pages::{Pages, Place};
use super::request::RequestTemplate;
use super::{Client, Pagination};

const MOST_PAGES: u64 = 1000;

pub(super) struct HttpLookup {
    pub(super) client: Client,
    pub(super) request: RequestTemplate,
    pub(super) records: String,
    pub(super) pagination: Pagination,
    pub(super) first_not_found: Once,
}

#[async_trait]
impl Lookup for HttpLookup {
    async fn find(&self, values: Row<'_>) -> Result<Found> {
        let Some(first) = self.request.render(Some(values))? else { return Ok(Found::nothing()) };
        let mut pages = Pages::new(&first, &self.records, &self.pagination, Place::default());
        let (mut found, mut bytes) = (Vec::new(), 0);
        while let Some(place) = pages.next.take() {
            if place.page == MOST_PAGES {
                return Err(Error::record(format!("the lookup finds more than {MOST_PAGES} pages for one record"))
                    .with_remedy("narrow it, or ask for larger pages"));
            }
            let response = self.client.send(&pages.request(&place)?).await?;
            if place.page == 0 && matches!(response.status, StatusCode::NOT_FOUND | StatusCode::GONE) {
                // A misspelt path looks just the same.
                self.first_not_found.call_once(|| {
                    tracing::warn!("{} answered {}, which counts as no match", server(&response.url), response.status);
                });
                break;
            }
            for record in pages.read(&place, &response)? {
                bytes += record.get().len() + size_of::<String>();
                Found::check_size(bytes)?;
                found.push(record.get().to_owned());
            }
        }
        Ok(Found::Json(found))
    }
}
