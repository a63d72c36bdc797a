//! What the tests of the wire layer share.

use proptest::test_runner::{Config, RngSeed};

use crate::Settings;

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(5432), failure_persistence: None, ..Config::default() }
}

/// Settings that owe nothing to the environment or the home directory.
pub(crate) fn settings(text: &str) -> Settings {
    Settings::parse_with(text, &|_| None).unwrap()
}

/// A temporary file with mode 0600.
pub(crate) fn private_file(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}
