use mightyetl_core::{Context, ErrorKind, Target};
use mightyetl_kafka::KafkaTarget;
use mightyetl_test_servers::Kafka;
use serde_json::json;

use crate::support::*;

#[test]
fn a_descriptor_sets_what_the_builder_does_and_debug_shows_no_values() {
    let properties = json!({"linger.ms": 5, "socket.nagle.disable": true, "sasl.password": "hunter2"});
    let read: KafkaTarget =
        serde_json::from_value(json!({"brokers": "k:1", "partitions": 6, "properties": properties})).unwrap();
    let built = KafkaTarget::new("k:1").partitions(6).property("linger.ms", 5).property("socket.nagle.disable", true);
    assert_eq!(format!("{read:?}"), format!("{:?}", built.property("sasl.password", "hunter2")));
    assert!(!format!("{read:?}").contains("hunter2"));
    for wrong in [json!({"brokers": "k:1", "topic": "t"}), json!({"brokers": "k:1", "properties": {"a": ["hunter2"]}})]
    {
        assert!(!serde_json::from_value::<KafkaTarget>(wrong).unwrap_err().to_string().contains("hunter2"));
    }
}

#[tokio::test]
async fn bad_settings_are_refused_by_name_without_their_values() {
    let property = |name: &str, value| json!({"properties": {name: value}});
    let cases = [
        (property("acks", json!(0)), "`acks`"),
        (property("topic.request.required.acks", json!(1)), "`acks`"),
        (property("enable.idempotence", json!(false)), "`enable.idempotence`"),
        (property("transactional.id", json!("hunter2")), "`transactional.id`"),
        (property("partitioner", json!("random")), "`partitioner`"),
        (property("linger.ms", json!("hunter2")), "`linger.ms`"),
        (property("security.protocol", json!("hunter2")), "`security.protocol`"),
        (property("sasl.jaas.config", json!("hunter2")), "`sasl.jaas.config`"),
        (property("max.in.flight", json!(50)), "max.in.flight"),
        (property("queue.buffering.max.kbytes", json!(10)), "queue"),
        (json!({"brokers": " "}), "`brokers`"),
        (json!({"topic_prefix": "a b"}), "topic prefix"),
        (json!({"topic_prefix": "mightyetl-checkpoint"}), "topic prefix"),
        (json!({"partitions": 0}), "`partitions`"),
        (json!({"format": "flat", "schemas": true}), "schemas"),
        (json!({"format": "flat", "tombstones": false}), "tombstone"),
    ];
    for (mut config, named) in cases {
        config.as_object_mut().unwrap().entry("brokers").or_insert(brokers().into());
        let (mut target, context) = (serde_json::from_value::<KafkaTarget>(config).unwrap(), Context::new("bad"));
        for error in [target.check(&context).await.remove(0), target.open(&context).await.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Config, "{error}");
            assert!(error.cause().contains(named) && error.remedy().is_some(), "{error}");
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }
    let twice_wrong = target().partitions(0).property("acks", 0);
    assert_eq!(twice_wrong.check(&Context::new("bad")).await.len(), 2);
}

#[tokio::test]
async fn a_broker_that_never_answers_is_named() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let error = KafkaTarget::new(&address).open(&Context::new("nobody")).await.unwrap_err();
    assert!(error.is_transient() && error.cause().contains(&address) && error.remedy().is_some(), "{error}");
}

#[tokio::test]
async fn sasl_over_tls_works_and_wrong_credentials_are_fatal() {
    let kafka = Kafka::builder().sasl_ssl("etl", "right horse").start();
    let untrusting = |mechanism, password| {
        let target = KafkaTarget::new(kafka.secure_brokers()).property("security.protocol", "SASL_SSL");
        target
            .property("sasl.mechanism", mechanism)
            .property("sasl.username", "etl")
            .property("sasl.password", password)
    };
    let target =
        |mechanism, password| untrusting(mechanism, password).property("ssl.ca.location", kafka.ca_file().display());
    let logins = [
        ("PLAIN", "plain", 0),
        ("SCRAM-SHA-256", "scram256", 0),
        ("SCRAM-SHA-512", "scram512", 0),
        ("SCRAM-SHA-512", "other", 1),
    ];
    for (mechanism, name, producer) in logins {
        deliver(PRODUCERS[producer](target(mechanism, "right horse")), name, &inserts(&table("s", "t"), 0..1, "a"))
            .await
            .unwrap();
        assert_eq!(open(&mut target(mechanism, "right horse"), name).await, at(1));
        assert_eq!(ids(&read_from(&kafka.brokers(), &format!("{name}.s.t"))), [0]);
    }
    let refused =
        [(target("SCRAM-SHA-256", "wrong horse"), "sasl.password"), (untrusting("PLAIN", "right horse"), "ssl.ca")];
    for (mut target, remedy) in refused {
        let error = target.open(&Context::new("refused")).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Fatal && error.remedy().unwrap().contains(remedy), "{error}");
        assert!(!error.to_string().contains("horse"));
    }
}
