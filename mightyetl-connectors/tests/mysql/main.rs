//! The MySQL connectors, against real MySQL and MariaDB.
#![cfg(feature = "mysql")]

mod support;
