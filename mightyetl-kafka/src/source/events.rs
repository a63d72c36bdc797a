//! Reads records as events.

use std::sync::Arc;

use mightyetl_core::{Error, Result};

use super::{Decoding, KafkaSource};

impl KafkaSource {
    pub(super) fn events(&self) -> Result<Arc<dyn Decoding>> {
        Err(Error::config("the Kafka source has no decoder"))
    }
}
