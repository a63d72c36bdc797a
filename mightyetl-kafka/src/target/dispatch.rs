//! Hands records to whichever producer the properties allow, in the form that it takes.

use std::mem;
use std::sync::Arc;

use mightyetl_core::{Durable, Result, Table};

use super::Settings;
use super::worker::{Start, Worker};
use crate::client::Topic;
use crate::format::Records;
use crate::producer::direct::{Access, Direct, Packer, Shipment};

pub(super) enum Dispatch {
    Direct { worker: Worker<Shipment>, packer: Box<Packer>, transactional: bool },
    Librdkafka(Worker<Records>),
}

impl Dispatch {
    pub(super) async fn open(settings: Settings, tables: Vec<Arc<Table>>) -> Result<(Self, Start)> {
        let Some(access) = Access::from(&settings.connection.properties) else {
            tracing::info!("these Kafka properties need librdkafka's own producer, which is slower");
            let (worker, start) = Worker::open(settings, tables, |settings, _, stop| settings.librdkafka(stop)).await?;
            return Ok((Self::Librdkafka(worker), start));
        };
        let (packer, transactional) =
            (Packer::new(settings.largest_record).into(), !settings.transactional_ids.is_empty());
        let (worker, start) = Worker::open(settings, tables, |settings, cluster, stop| {
            Ok(Direct::new(access, cluster.brokers()?, &settings.transactional_ids, stop))
        })
        .await?;
        Ok((Self::Direct { worker, packer, transactional }, start))
    }

    /// Describes topics, after creating those that are missing.
    pub(super) async fn prepare(&self, names: Vec<String>) -> Result<Vec<Topic>> {
        match self {
            Self::Direct { worker, .. } => worker.prepare(names).await,
            Self::Librdkafka(worker) => worker.prepare(names).await,
        }
    }

    /// Takes the records out of their buffer.
    pub(super) async fn send(&mut self, records: &mut Records) -> Result<()> {
        match self {
            Self::Direct { worker, packer, .. } => {
                for shipment in packer.pack(records) {
                    worker.send(shipment.size(), shipment).await?;
                }
                records.clear();
                Ok(())
            }
            Self::Librdkafka(worker) => worker.send(records.size() + 64 * records.len(), mem::take(records)).await,
        }
    }

    pub(super) async fn commit(&mut self, checkpoint: Records) -> Result<Durable> {
        match self {
            Self::Direct { worker, packer, transactional } => {
                // Outside a transaction the checkpoint must wait until the records are confirmed.
                let earlier = if *transactional { None } else { packer.seal() };
                for shipment in earlier.into_iter().chain(packer.pack(&checkpoint)) {
                    worker.send(shipment.size(), shipment).await?;
                }
                worker.commit(packer.seal().expect("the last record stays behind"))
            }
            Self::Librdkafka(worker) => worker.commit(checkpoint),
        }
    }

    pub(super) async fn close(self) {
        match self {
            Self::Direct { worker, .. } => worker.close().await,
            Self::Librdkafka(worker) => worker.close().await,
        }
    }
}
