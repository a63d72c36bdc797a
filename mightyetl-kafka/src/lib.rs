//! Apache Kafka for mightyETL.
