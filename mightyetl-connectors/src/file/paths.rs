//! The files that a source's `path` stands for, and the table that it names.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use mightyetl_core::{Error, Lane, RelativePath, Result};

use super::failed;
use super::format::split_name;

/// Each file has a lane in every checkpoint.
const MOST_FILES: usize = 10_000;
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// A file to read.
#[derive(Clone, Debug)]
pub(super) struct Input {
    /// Its path from the descriptor's folder, which names it in messages and in checkpoints.
    pub(super) name: Lane,
    /// `None` for standard input.
    pub(super) path: Option<PathBuf>,
    /// Its size, or `None` for a pipe, which can be read only once.
    pub(super) bytes: Option<u64>,
}

impl Input {
    pub(super) fn at(path: PathBuf, folder: &Path) -> Result<Self> {
        let name: Lane = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().into();
        let metadata = path.metadata().map_err(|error| failed("read", path.display(), &error))?;
        if metadata.is_dir() {
            return Err(Error::fatal(format!("{name} is a folder"))
                .with_remedy(format!("set `path` to a pattern, such as {}/*.csv", name.trim_end_matches('/'))));
        }
        Ok(Self { name, bytes: metadata.is_file().then_some(metadata.len()), path: Some(path) })
    }

    pub(super) fn open(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(match &self.path {
            Some(path) => Box::new(File::open(path)?),
            None => Box::new(io::stdin()),
        })
    }
}

pub(super) fn is_stdin(path: &RelativePath) -> bool {
    path.written() == Path::new("-")
}

/// A file that exists is meant, whatever its name holds: `report [1].csv`.
fn is_pattern(path: &RelativePath) -> bool {
    path.written().to_string_lossy().contains(WILDCARDS) && !path.exists()
}

/// At least one file, in the order of their names.
pub(super) fn find(path: &RelativePath) -> Result<Vec<Input>> {
    if is_stdin(path) {
        return Ok(vec![Input { name: "standard input".into(), path: None, bytes: None }]);
    }
    if !is_pattern(path) {
        return Ok(vec![Input::at(path.to_path_buf(), path.folder())?]);
    }
    let written = path.written().display();
    // Matches come without a leading `./`, and a lane's name must not depend on the working directory.
    let folder = std::path::absolute(path.folder().join(".")).map_err(|error| failed("read", &written, &error))?;
    let pattern = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(path.written());
    // Hidden files are not data: editors' locks, and the partial files of a target.
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let matches = glob::glob_with(&pattern.to_string_lossy(), options)
        .map_err(|error| Error::config(format!("`{written}` is not a valid pattern: {}", error.msg)))?;
    let mut inputs = Vec::new();
    for found in matches {
        let found = found.map_err(|error| failed("read", error.path().display(), error.error()))?;
        if inputs.len() == MOST_FILES {
            return Err(Error::fatal(format!("`{written}` matches over {MOST_FILES} files"))
                .with_remedy("narrow the pattern, and run a pipeline for each part"));
        }
        if !found.is_dir() {
            inputs.push(Input::at(found, &folder)?);
        }
    }
    match inputs.is_empty() {
        true => Err(Error::fatal(format!("no file matches {path}")).with_remedy("correct `path`")),
        false => Ok(inputs),
    }
}

/// The file's name without extensions, a pattern's up to its first wildcard, or else the folder's.
pub(super) fn table_name(path: &RelativePath) -> Option<String> {
    let name = path.written().file_name().filter(|_| !is_stdin(path))?.to_string_lossy();
    let stem = split_name(&name).0;
    if !is_pattern(path) {
        return Some(stem.to_owned()).filter(|stem| !stem.is_empty());
    }
    let folder = path.written().parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    [stem, &folder].into_iter().find_map(|name| {
        let fixed = name.split(WILDCARDS).next()?.trim_end_matches(['-', '_', '.', ' ']);
        (!fixed.is_empty()).then(|| fixed.to_owned())
    })
}
