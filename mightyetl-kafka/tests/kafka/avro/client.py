# What the tests' Python programs start with. BROKERS and REGISTRY are defined in front of it.
import datetime, json, math, uuid
from decimal import Decimal

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

registry = SchemaRegistryClient({"url": REGISTRY})
PARTS = (MessageField.KEY, MessageField.VALUE)


def same(found, expected):
    assert found == expected, f"\n   found: {found!r}\nexpected: {expected!r}"


def latest(subject):
    return json.loads(registry.get_latest_version(subject).schema.schema_str)


def consume(topic, reader_schema=None):
    """The key, the value and the headers of each record in a topic of one partition."""
    readers = (AvroDeserializer(registry), AvroDeserializer(registry, reader_schema and json.dumps(reader_schema)))
    consumer = Consumer(
        {"bootstrap.servers": BROKERS, "group.id": "python", "enable.auto.commit": False,
         "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    )
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    records = []
    while not (record := consumer.poll(60)).error():
        parts = zip(readers, (record.key(), record.value()), PARTS)
        key, value = (read(data, SerializationContext(topic, part)) for read, data, part in parts)
        records.append((key, value, dict(record.headers() or [])))
    same(record.error().code(), KafkaError._PARTITION_EOF)
    consumer.close()
    return records


def produce(topic, key_schema, value_schema, records):
    """Appends pairs of a key and a value to a topic of one partition. Bytes are sent as they are."""
    admin = AdminClient({"bootstrap.servers": BROKERS})
    if topic not in admin.list_topics(timeout=60).topics:
        admin.create_topics([NewTopic(topic, 1)])[topic].result()
    writers = [AvroSerializer(registry, json.dumps(schema)) for schema in (key_schema, value_schema)]
    producer = Producer({"bootstrap.servers": BROKERS, "enable.idempotence": True})
    for record in records:
        key, value = (
            data if isinstance(data, bytes) else write(data, SerializationContext(topic, part))
            for write, data, part in zip(writers, record, PARTS)
        )
        producer.produce(topic, key=key, value=value)
    same(producer.flush(60), 0)


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": type} for key, type in fields.items()]}
