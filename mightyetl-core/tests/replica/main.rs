//! The in-memory replica, fed by hand and by scripted sources.

mod maps;
mod model;
mod saved;
mod support;
