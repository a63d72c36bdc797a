//! `mightyetl serve`, over HTTP.

mod auth;
mod capture;
mod batches;
mod guards;
mod jobs;
mod start;
mod support;
