//! `mightyetl serve`, over HTTP.

mod auth;
mod batches;
mod capture;
mod guards;
mod jobs;
mod start;
mod support;
