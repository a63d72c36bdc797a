//! PostgreSQL for mightyETL.
