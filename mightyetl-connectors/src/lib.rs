//! Connectors for mightyETL, each behind the feature of its name.
