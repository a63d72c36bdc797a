//! The connectors, against real files and servers.

#[cfg(feature = "databricks")]
mod databricks;
#[cfg(feature = "delta")]
mod delta;
#[cfg(feature = "file")]
mod file;
#[cfg(feature = "http")]
mod http;
#[cfg(all(feature = "file", feature = "ldap"))]
mod ldap;
#[cfg(feature = "qlik")]
mod qlik;
#[cfg(feature = "script")]
mod script;
#[cfg(feature = "snowflake")]
mod snowflake;
#[cfg(all(feature = "sql", feature = "sqlite"))]
mod sql;
#[cfg(any(feature = "databricks", feature = "qlik", feature = "snowflake"))]
mod stand_in;
