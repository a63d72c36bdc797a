//! What every librdkafka client needs: its settings, its errors, and a thread to block on.

mod cluster;
mod errors;
mod properties;

use mightyetl_core::{Error, Result};
use rdkafka::config::FromClientConfigAndContext;
use tokio::sync::oneshot;

pub(crate) use self::cluster::{Cluster, Layout, Topic, clash_key};
pub(crate) use self::errors::{Observer, sort};
pub(crate) use self::properties::Properties;

/// How to reach a cluster.
#[derive(Clone, Debug)]
pub(crate) struct Connection {
    pub(crate) brokers: String,
    pub(crate) properties: Properties,
}

impl Connection {
    /// Makes a client. The user's properties override `defaults`, and `fixed` overrides them.
    pub(crate) fn client<C>(&self, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> Result<C>
    where
        C: FromClientConfigAndContext<Observer>,
    {
        const COMMON: [(&str, &str); 6] = [
            ("client.id", "mightyetl"),
            ("socket.nagle.disable", "true"),
            ("socket.keepalive.enable", "true"),
            // Half of this also passes between one connection and the next.
            ("reconnect.backoff.ms", "20"),
            ("reconnect.backoff.max.ms", "1000"),
            ("retry.backoff.ms", "10"),
        ];
        let brokers = [("bootstrap.servers", self.brokers.as_str())];
        let ours = COMMON.into_iter().chain(defaults.iter().copied());
        let all = ours.chain(self.properties.iter()).chain(fixed.iter().copied()).chain(brokers);
        let mut config: rdkafka::ClientConfig = all.map(|(name, value)| (name.into(), value.into())).collect();
        config.set_log_level(rdkafka::config::RDKafkaLogLevel::Debug);
        config.create_with_context(Observer::default()).map_err(|error| self.properties.refusal(error))
    }
}

/// Runs blocking work on a thread of its own. Unlike a runtime's blocking pool, that never delays an exit.
pub(crate) fn on_thread<T, W>(work: W) -> impl Future<Output = Result<T>> + Send + use<T, W>
where
    T: Send + 'static,
    W: FnOnce() -> Result<T> + Send + 'static,
{
    let (done, result) = oneshot::channel();
    let thread = std::thread::Builder::new().name("mightyetl-kafka".into()).spawn(move || _ = done.send(work()));
    async move {
        thread.map_err(|error| Error::transient(format!("cannot start a thread: {error}")))?;
        result.await.map_err(|_| Error::fatal("the thread of a Kafka client panicked"))?
    }
}
