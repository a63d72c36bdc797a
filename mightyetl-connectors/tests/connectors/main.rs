//! The connectors, against real files and servers.
