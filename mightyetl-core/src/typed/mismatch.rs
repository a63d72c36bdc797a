//! Why a cell does not fit a type. It stands in for serde's messages, which quote values.

use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

use crate::Error;
use crate::value::Invalid;

/// An error without a cause is one that a type worded itself. Its words are dropped, as they may hold the value.
#[derive(Debug)]
pub(super) struct Mismatch(Option<Error>);

impl Mismatch {
    pub(super) fn new(cause: impl Display) -> Self {
        Self(Some(Error::record(cause)))
    }

    pub(super) fn with_remedy(cause: impl Display, remedy: &str) -> Self {
        Self(Some(Error::record(cause).with_remedy(remedy)))
    }

    pub(super) fn no_column(name: &str) -> Self {
        Self::new("there is no such column").in_column(name)
    }

    /// Names the type that refused the value, unless the cause is known.
    pub(super) fn reading<T>(self) -> Self {
        match self.0 {
            None => Self::new(format!("the value is not a valid {}", std::any::type_name::<T>())),
            Some(_) => self,
        }
    }

    pub(super) fn in_column(self, name: &str) -> Self {
        Self(Some(Error::from(self).in_column(name)))
    }
}

impl From<Mismatch> for Error {
    fn from(mismatch: Mismatch) -> Self {
        mismatch.0.unwrap_or_else(|| Error::record("the value does not fit the type"))
    }
}

impl From<Invalid> for Mismatch {
    fn from(invalid: Invalid) -> Self {
        Self::new(invalid)
    }
}

impl From<serde_json::Error> for Mismatch {
    fn from(_: serde_json::Error) -> Self {
        Invalid("JSON document").into()
    }
}

impl Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.as_ref().map_or("the value does not fit the type", Error::cause))
    }
}

impl std::error::Error for Mismatch {}

impl de::Error for Mismatch {
    fn custom<T: Display>(_: T) -> Self {
        Self(None)
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        match found {
            Unexpected::Unit => Self::with_remedy(format!("NULL is not {expected}"), "read it as an `Option`"),
            _ => Self::invalid_value(found, expected),
        }
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::new(format!("the value is not {expected}"))
    }

    fn invalid_length(_: usize, expected: &dyn Expected) -> Self {
        Self::new(format!("the value has the wrong length: expected {expected}"))
    }

    fn unknown_variant(_: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("the value is none of `{}`", known.join("`, `")))
    }

    fn unknown_field(_: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("the type has no field for it, only `{}`", known.join("`, `")))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::new(format!("there is nothing for the field `{name}`"))
    }
}
