//! Queues many records in one call, without copying their values.
//!
//! rdkafka's own `send` takes one record, and for each looks up its topic, takes several locks and copies the value.
//! That is an eighth of a pipeline's whole CPU time. librdkafka has a call without those costs, which rdkafka does not
//! wrap, so this is the one place with unsafe code.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;
use std::{mem, ptr};

use rdkafka::bindings as native;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::types::RDKafkaRespErr;

use super::Observer;
use crate::format::Records;

/// Queues a run of records from [`Records::plain_from`], and returns how many found room, from the first on.
///
/// The client is borrowed exclusively, so that no delivery report is taken in before its record holds the buffer.
pub(crate) fn lend(
    client: &mut BaseProducer<Observer>,
    records: &Arc<Records>,
    run: Range<usize>,
) -> Result<usize, Code> {
    let (topic, partition) = (records.get(run.start).topic, records.get(run.start).partition.unwrap_or(-1));
    let topic = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    let raw = |bytes: Option<&[u8]>| {
        bytes.map_or((ptr::null_mut(), 0), |bytes| (bytes.as_ptr().cast_mut().cast(), bytes.len()))
    };
    let messages = run.map(|index| {
        let record = records.get(index);
        let ((payload, len), (key, key_len)) = (raw(record.payload), raw(record.key));
        native::rd_kafka_message_t {
            err: RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR,
            rkt: ptr::null_mut(),
            partition,
            payload,
            len,
            key,
            key_len,
            offset: 0,
            _private: Arc::as_ptr(records).cast_mut().cast(),
        }
    });
    let mut messages: Vec<_> = messages.collect();
    let count = i32::try_from(messages.len()).map_err(|_| Code::InvalidArgument)?;

    // SAFETY: the client and the name outlive the calls, and the topic's handle is released once. librdkafka copies the
    // keys, and only reads the values, until it reports each record's delivery. Each record that it takes is given a
    // count of `records` below, which keeps the values unchanged and in place. rdkafka turns `_private` back into that
    // `Arc`, the observer's `DeliveryOpaque`, when it hands over the report.
    let taken = unsafe {
        let handle = native::rd_kafka_topic_new(client.client().native_ptr(), topic.as_ptr(), ptr::null_mut());
        if handle.is_null() {
            return Err(native::rd_kafka_last_error().into());
        }
        let taken = native::rd_kafka_produce_batch(handle, partition, 0, messages.as_mut_ptr(), count);
        native::rd_kafka_topic_destroy(handle);
        taken as usize
    };
    (0..taken).for_each(|_| mem::forget(records.clone()));

    // A full queue refuses all the rest. Any other refusal may have let later records pass.
    let mut refusals = messages.iter().map(|message| Code::from(message.err));
    refusals.find(|code| !matches!(code, Code::NoError | Code::QueueFull)).map_or(Ok(taken), Err)
}
