use mightyetl_core::{Checkpoint, Context, Offset, Position, Target};
use mightyetl_kafka::Delivery;
use mightyetl_test_servers::{eventually, unique};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::support::*;

#[tokio::test]
async fn many_lanes_read_back_and_a_commit_stores_only_what_changed() {
    for delivery in [Delivery::ExactlyOnce, Delivery::AtLeastOnce] {
        let (name, mut target, mut checkpoint) = (unique("lanes"), target().delivery(delivery), Checkpoint::default());
        (0..1500)
            .for_each(|lane| checkpoint.set(format!("copy{lane}").into(), Some(Position::new(Offset::END, "é\""))));
        open(&mut target, &name).await;
        for offset in 0..20 {
            checkpoint.set("log".into(), Some(Offset::from(offset).into()));
            checkpoint.set(format!("copy{}", offset % 3).into(), None);
            target.commit(&checkpoint).await.unwrap().await.unwrap();
        }
        assert_eq!(open(&mut target, &name).await, checkpoint);
        let sizes: Vec<_> =
            read(&checkpoint_topic(&name)).into_iter().map(|record| record.value.unwrap().len()).collect();
        assert!(sizes.len() == 20 && sizes[1..].iter().all(|&size| size < 300), "{sizes:?}");
    }
}

#[tokio::test]
async fn opening_reads_past_a_transaction_that_is_still_open() {
    let (name, mut target) = (unique("hidden"), target());
    open(&mut target, &name).await;
    let topic = checkpoint_topic(&name);
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers()).set("transactional.id", &name);
    let stranger: BaseProducer = config.create().unwrap();
    stranger.init_transactions(None).and_then(|()| stranger.begin_transaction()).unwrap();
    stranger.send(BaseRecord::to(&topic).key("full").payload("never committed")).unwrap();
    stranger.flush(None).unwrap();
    target.commit(&at(7)).await.unwrap().await.unwrap();
    let abort = async {
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        stranger.abort_transaction(None).unwrap();
    };
    assert_eq!(tokio::join!(open(&mut target, &name), abort).0, at(7));
}

#[tokio::test]
async fn two_prefixes_in_one_pipeline_keep_apart() {
    let name = unique("two");
    let mut targets = ["a.b", "a_b"].map(|end| target().topic_prefix(format!("{name}{end}")));
    for target in &mut targets {
        open(target, &name).await;
    }
    for (target, offset) in targets.iter_mut().zip(1..) {
        target.commit(&at(offset)).await.unwrap().await.unwrap();
    }
    for (target, offset) in targets.iter_mut().zip(1..) {
        assert_eq!(open(target, &name).await, at(offset));
    }
}

#[tokio::test]
async fn check_and_peek_disturb_nothing_and_remove_takes_only_the_checkpoint() {
    let (name, table) = (unique("peek"), table("s", "t"));
    let (context, mut writer) = (Context::new(&name), target());
    assert!(target().check(&context).await.is_empty());
    assert_eq!(target().peek(&context).await.unwrap(), None);
    assert!(target().remove(&context).await.unwrap().is_empty());
    assert_eq!(topics(&name), []);

    open(&mut writer, &name).await;
    store(&mut writer, &inserts(&table, 0..1, "a"), &at(1)).await.unwrap();
    assert_eq!(read(&checkpoint_topic(&name)).len(), 1);
    writer.write(&inserts(&table, 1..2, "a")).await.unwrap();
    assert!(target().check(&context).await.is_empty());
    assert_eq!(target().peek(&context).await.unwrap(), Some(at(1)));
    store(&mut writer, &inserts(&table, 2..3, "a"), &at(3)).await.unwrap();
    writer.close().await;

    assert_eq!(target().remove(&context).await.unwrap().len(), 1);
    eventually("only the data is left", || topics(&name) == [(format!("{name}.s.t"), 3)]);
    assert_eq!(read(&format!("{name}.s.t")).len(), 3);
    assert_eq!(open(&mut writer, &name).await, Checkpoint::default());
}

#[tokio::test]
async fn a_topic_from_which_the_checkpoint_would_expire_is_refused() {
    let name = unique("expire");
    open(&mut target(), &name).await;
    let topic = checkpoint_topic(&name);
    target().remove(&Context::new(&name)).await.unwrap();
    eventually("it is gone", || topics(&name).is_empty());
    create_topic(&topic, ("cleanup.policy", "compact,delete")).await;
    let error = target().open(&Context::new(&name)).await.unwrap_err();
    assert!(!error.is_transient() && error.cause().contains("would expire"), "{error}");
}
