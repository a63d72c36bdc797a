//! The options by which the source and the step read a file.

use std::path::PathBuf;

use encoding_rs::Encoding;

pub(super) const DEFAULT_RECORD_BYTES: usize = 16 << 20;

/// The options, checked.
#[derive(Clone)]
pub(super) struct Options {
    pub(super) encoding: Option<&'static Encoding>,
    pub(super) delimiter: Option<u8>,
    pub(super) header_line: Option<u64>,
    pub(super) columns: Option<Vec<String>>,
    pub(super) quotes: bool,
    pub(super) keep_empty: Option<bool>,
    pub(super) max_record_bytes: usize,
    pub(super) url_folder: Option<PathBuf>,
}

/// Declares a config with its own keys and those of reading, which serde's `flatten` could not check for misspelling.
macro_rules! reading_config {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$key_meta:meta])* $key:ident: $ty:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[must_use]
        pub struct $name {
            /// Where to read.
            path: mightyetl_core::RelativePath,
            /// Default: what the extension names.
            format: Option<$crate::file::Format>,
            /// A label such as windows-1252. Default: UTF-8, or UTF-16 if the file begins like it.
            encoding: Option<String>,
            /// The separator of CSV. Default: whichever of comma, semicolon, tab and bar the first rows have.
            delimiter: Option<String>,
            /// The line of CSV's header, from 1. Default: the first row, below any title.
            header_line: Option<std::num::NonZeroU64>,
            /// The names of the columns of CSV without a header, or in place of the one at `header_line`. For LDIF,
            /// attributes that are columns even if no entry has them.
            columns: Option<Vec<String>>,
            /// Whether `"` encloses fields of CSV. Default: true.
            quotes: Option<bool>,
            /// Whether every empty field of CSV is text, or none. Default: only `""`, unless the header is in quotes.
            keep_empty: Option<bool>,
            /// The largest record. Default: 16 MiB.
            max_record_bytes: Option<std::num::NonZeroU32>,
            /// The folder of the files that LDIF may name with `:<`. Default: none, so such a record is bad.
            url_folder: Option<mightyetl_core::RelativePath>,
            $($(#[$key_meta])* $key: $ty,)*
        }

        impl $name {
            /// Reads from `path`.
            pub fn new(path: impl Into<mightyetl_core::RelativePath>) -> Self {
                let (format, encoding, delimiter, header_line, columns, quotes, keep_empty, max_record_bytes) =
                    Default::default();
                Self {
                    path: path.into(),
                    format, encoding, delimiter, header_line, columns, quotes, keep_empty, max_record_bytes,
                    url_folder: None,
                    $($key: Default::default(),)*
                }
            }

            /// Sets the format, whatever the extension names.
            pub fn format(self, format: $crate::file::Format) -> Self {
                Self { format: Some(format), ..self }
            }

            /// Sets the encoding by a label such as `windows-1252`. A byte order mark overrides it.
            pub fn encoding(self, label: impl Into<String>) -> Self {
                Self { encoding: Some(label.into()), ..self }
            }

            /// Sets the separator of CSV.
            pub fn delimiter(self, delimiter: char) -> Self {
                Self { delimiter: Some(delimiter.into()), ..self }
            }

            /// Sets the line of CSV's header, from 1. The lines above it are passed over.
            pub fn header_line(self, line: u64) -> Self {
                Self { header_line: line.try_into().ok(), ..self }
            }

            /// Names the columns of CSV without a header, or in place of the one at [`Self::header_line`]. For LDIF,
            /// names attributes that are columns even if no entry has them.
            pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
                Self { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
            }

            /// Sets whether `"` encloses fields of CSV. Default: true.
            pub fn quotes(self, quotes: bool) -> Self {
                Self { quotes: Some(quotes), ..self }
            }

            /// Makes every empty field of CSV empty text, or every one NULL.
            pub fn keep_empty(self, keep_empty: bool) -> Self {
                Self { keep_empty: Some(keep_empty), ..self }
            }

            /// Sets the size of the largest record. Default: 16 MiB.
            pub fn max_record_bytes(self, bytes: u32) -> Self {
                Self { max_record_bytes: bytes.try_into().ok(), ..self }
            }

            /// Lets LDIF take values from the files in a folder, by `:< file:///...`.
            pub fn url_folder(self, folder: impl Into<mightyetl_core::RelativePath>) -> Self {
                Self { url_folder: Some(folder.into()), ..self }
            }

            fn options(&self) -> mightyetl_core::Result<$crate::file::options::Options> {
                let encoding = self.encoding.as_ref().map(|label| {
                    encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                        mightyetl_core::Error::config(format!("there is no encoding `{label}`"))
                            .with_remedy("set `encoding` to a label such as utf-8, utf-16, windows-1252 or shift_jis")
                    })
                });
                Ok($crate::file::options::Options {
                    encoding: encoding.transpose()?,
                    delimiter: $crate::file::format::delimiter(self.delimiter.as_deref())?,
                    header_line: self.header_line.map(Into::into),
                    columns: self.columns.clone(),
                    quotes: self.quotes.unwrap_or(true),
                    keep_empty: self.keep_empty,
                    max_record_bytes: (self.max_record_bytes)
                        .map_or($crate::file::options::DEFAULT_RECORD_BYTES, |bytes| bytes.get() as usize),
                    url_folder: self.url_folder.as_ref().map(|folder| folder.to_path_buf()),
                })
            }
        }
    };
}
pub(super) use reading_config;
