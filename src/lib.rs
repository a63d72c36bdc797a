//! mightyETL.
