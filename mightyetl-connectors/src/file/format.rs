//! The formats. A new one needs a variant here, a reader and an encoder.

use std::path::Path;

use mightyetl_core::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;

/// How a file holds its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// A header and rows, with a comma or another separator: `.csv`, `.txt`.
    Csv,
    /// The same with tabs: `.tsv`, `.tab`.
    Tsv,
    /// An array of objects: `.json`.
    Json,
    /// One object a line: `.jsonl`, `.ndjson`.
    #[serde(alias = "ndjson")]
    Jsonl,
    /// Directory entries, or changes to them: `.ldif`, `.ldf`.
    Ldif,
    /// Typed columns: `.parquet`. It needs the feature `parquet`.
    Parquet,
}

/// A file's name in its three parts: `orders`, `.csv`, `.gz`. The last two may be empty.
pub(super) fn split_name(name: &str) -> (&str, &str, &str) {
    fn split(name: &str) -> (&str, &str) {
        name.split_at(name.rfind('.').unwrap_or(name.len()))
    }
    let (plain, gzip) = Some(split(name)).filter(|(_, last)| last.eq_ignore_ascii_case(".gz")).unwrap_or((name, ""));
    let (stem, extension) = split(plain);
    (stem, extension, gzip)
}

impl Format {
    /// The format that was set, or else the one that the extension names.
    pub(super) fn of(set: Option<Self>, path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let named = match &*split_name(&name).1.to_ascii_lowercase() {
            ".csv" | ".txt" => Some(Self::Csv),
            ".tsv" | ".tab" => Some(Self::Tsv),
            ".json" => Some(Self::Json),
            ".jsonl" | ".ndjson" => Some(Self::Jsonl),
            ".ldif" | ".ldf" => Some(Self::Ldif),
            ".parquet" => Some(Self::Parquet),
            _ => None,
        };
        match set.or(named) {
            None => Err(Error::config(format!("the name `{}` does not tell the format", path.display()))
                .with_remedy("set `format` to csv, tsv, json, jsonl, ldif or parquet")),
            Some(Self::Parquet) if !cfg!(feature = "parquet") => {
                Err(Error::config("this build has no Parquet").with_remedy("build with the feature `parquet`"))
            }
            Some(Self::Parquet) if !split_name(&name).2.is_empty() => {
                Err(Error::config("Parquet compresses its own pages, and cannot be gzipped as a whole")
                    .with_remedy("use a plain `.parquet` file"))
            }
            Some(format) => Ok(format),
        }
    }

    /// The separator of a delimited format, where nothing says otherwise.
    pub(super) fn usual_delimiter(self) -> u8 {
        if self == Self::Tsv { b'\t' } else { b',' }
    }
}

/// Reads the `delimiter` option, in which `\t` need not be an escape.
pub(super) fn delimiter(option: Option<&str>) -> Result<Option<u8>> {
    match option.map(str::as_bytes) {
        None => Ok(None),
        Some(b"\\t" | b"tab") => Ok(Some(b'\t')),
        Some(&[byte]) if !matches!(byte, b'"' | b'\r' | b'\n') => Ok(Some(byte)),
        Some(_) => Err(Error::config("`delimiter` is not one ASCII character, or is a quote or a line break")
            .with_remedy("set it to a character such as \";\", or to tab")),
    }
}
