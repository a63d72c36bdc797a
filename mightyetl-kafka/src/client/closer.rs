//! Closes clients in the background, as that takes each 100 ms.

use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rdkafka::consumer::BaseConsumer;

use super::Observer;

/// librdkafka puts no limit on closing a consumer.
const PATIENCE: Duration = Duration::from_secs(10);

/// Threads that close a client each. They are waited for, as the process should not exit under them.
#[derive(Default)]
pub(crate) struct Closer(Mutex<Vec<JoinHandle<()>>>);

impl Closer {
    pub(crate) fn close(&self, client: impl Send + 'static) {
        let mut threads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        threads.retain(|thread| !thread.is_finished());
        threads.extend(std::thread::Builder::new().spawn(|| drop(client)));
    }

    pub(crate) fn adopt(self: &Arc<Self>, consumer: BaseConsumer<Observer>) -> Adopted {
        Adopted(Some(consumer), self.clone())
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let (threads, started) = (self.0.get_mut().unwrap_or_else(PoisonError::into_inner), Instant::now());
        while !threads.iter().all(JoinHandle::is_finished) && started.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// A consumer that goes to its [`Closer`] when it is dropped.
pub(crate) struct Adopted(Option<BaseConsumer<Observer>>, Arc<Closer>);

impl Deref for Adopted {
    type Target = BaseConsumer<Observer>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("it is there until the drop")
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|consumer| self.1.close(consumer));
    }
}
