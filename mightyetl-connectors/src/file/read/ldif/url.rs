//! Values that LDIF leaves in other files: `jpegPhoto:< file:///photos/7.jpg`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use mightyetl_core::Result;
use percent_encoding::percent_decode;

use super::parse::bad;

/// Reads the file that a URL names, if it is inside `folder` and has at most `room` bytes. The URL is one of the
/// record's values, so errors go without it.
pub(super) fn read(url: &[u8], folder: Option<&Path>, room: usize, out: &mut Vec<u8>) -> Result<()> {
    let Some(folder) = folder else {
        return Err(bad("a value is to be read from a URL", "set `url_folder` to the folder that such files are in"));
    };
    let local = match url.strip_prefix(b"file://") {
        Some(rest) => Some(rest.strip_prefix(b"localhost").unwrap_or(rest)).filter(|path| path.starts_with(b"/")),
        None => url.strip_prefix(b"file:"),
    };
    let path = local.and_then(|path| percent_decode(path).decode_utf8().ok());
    let path = path.ok_or_else(|| bad("a value's URL is not of a local file", "write it as file:///folder/name"))?;
    // Links and `..` are followed first. The error does not tell whether a file outside exists.
    let inside = folder.canonicalize().ok().and_then(|folder| {
        folder.join(&*path).canonicalize().ok().filter(|path| path.starts_with(&folder) && path.is_file())
    });
    let path = inside.ok_or_else(|| bad("a value's URL names no file in `url_folder`", "put the file there"))?;
    match File::open(path).and_then(|file| file.take(room as u64 + 1).read_to_end(out)) {
        Ok(bytes) if bytes <= room => Ok(()),
        Ok(_) => Err(bad("with the files that it names, the record is too long", "raise `max_record_bytes`")),
        Err(error) => Err(bad(&format!("cannot read a value's file: {error}"), "give this user access to it")),
    }
}
