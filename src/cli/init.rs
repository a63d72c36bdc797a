//! `mightyetl init`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use mightyetl::{Error, Result};

use super::console::{Console, print};

const DESCRIPTOR: &str = include_str!("init.yaml");

pub fn init(path: &Path, console: &Console) -> Result<()> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        return Err(Error::config("JSON cannot hold the comments").with_remedy("give a name that ends in .yaml"));
    }
    let mut file = File::create_new(path).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => Error::config(format!("{} exists, and is left as it is", path.display()))
            .with_remedy("give another name, as in `mightyetl init orders.yaml`"),
        _ => Error::fatal(format!("cannot create {}: {error}", path.display()))
            .with_remedy("give a path in a folder that exists and that this user can write to"),
    })?;
    file.write_all(DESCRIPTOR.as_bytes()).map_err(|error| {
        _ = fs::remove_file(path);
        Error::fatal(format!("cannot write {}: {error}", path.display()))
    })?;
    print(format_args!("wrote {}; {}", path.display(), console.with_file("try it with `mightyetl run FILE`")))
}
