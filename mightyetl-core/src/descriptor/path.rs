//! Paths in a config, which mean the same from whichever folder the descriptor is run.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de};

thread_local! {
    /// The folder of the descriptor that this thread is reading. Serde has no other way to hand it to a field.
    static FOLDER: RefCell<PathBuf> = const { RefCell::new(PathBuf::new()) };
}

/// A path in a config. In a descriptor it starts at the descriptor's folder, and in code at the working directory.
///
/// It dereferences to the path to open. An absolute path stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RelativePath {
    folder: PathBuf,
    written: PathBuf,
    resolved: PathBuf,
}

impl RelativePath {
    /// The path as the user wrote it, in which a pattern, a template or `-` may have a meaning.
    pub fn written(&self) -> &Path {
        &self.written
    }

    /// The folder that it starts at, which is never a pattern. Empty for the working directory.
    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

/// Has the paths that this thread reads start at `folder`, until it is dropped.
pub(super) struct Within(PathBuf);

impl Within {
    pub(super) fn folder(folder: &Path) -> Self {
        Self(FOLDER.replace(folder.to_owned()))
    }
}

impl Drop for Within {
    fn drop(&mut self) {
        FOLDER.set(std::mem::take(&mut self.0));
    }
}

impl From<PathBuf> for RelativePath {
    fn from(written: PathBuf) -> Self {
        Self { folder: PathBuf::new(), resolved: written.clone(), written }
    }
}

impl From<String> for RelativePath {
    fn from(written: String) -> Self {
        PathBuf::from(written).into()
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for RelativePath {
    fn from(written: &P) -> Self {
        written.as_ref().to_owned().into()
    }
}

impl Deref for RelativePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.resolved
    }
}

impl AsRef<Path> for RelativePath {
    fn as_ref(&self) -> &Path {
        self
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.resolved.display().fmt(f)
    }
}

impl<'de> Deserialize<'de> for RelativePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (folder, written) = (FOLDER.with_borrow(Clone::clone), PathBuf::deserialize(deserializer)?);
        if written.as_os_str().is_empty() {
            return Err(de::Error::custom("the path is empty"));
        }
        Ok(Self { resolved: folder.join(&written), folder, written })
    }
}

impl JsonSchema for RelativePath {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "RelativePath".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}
