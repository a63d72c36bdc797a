//! `.env` files, much as Docker Compose reads them.
//!
//! A reader that follows the shell would refuse `A=CREATE TABLE` and `B=cdc\..*`, and cut the password in `C=pa$word`
//! short without a word.

use std::collections::HashMap;
use std::path::Path;
use std::{env, io};

use super::variables::split;
use super::{MAX_FILE_BYTES, read_text};
use crate::{Error, Result};

type Variables = HashMap<String, String>;

pub(super) fn read(path: &Path) -> Result<Variables> {
    let text = match read_text(path) {
        Ok(text) => text,
        // A folder of this name is a Python environment.
        Err(error) if error.kind() == io::ErrorKind::NotFound || path.is_dir() => String::new(),
        Err(error) => {
            return Err(Error::config(format!("cannot read {}: {error}", path.display()))
                .with_remedy("make it a readable UTF-8 file, or set the variables in the environment"));
        }
    };
    parse(&text).map_err(|(line, cause)| {
        Error::config(format!("{}:{line}: {cause}", path.display()))
            .with_remedy("write NAME=value, with single quotes around a value that has `\"`, `#` or `$` in it")
    })
}

/// An error is a line's number and what is wrong there.
fn parse(text: &str) -> Result<Variables, (usize, &'static str)> {
    let text = text.replace("\r\n", "\n");
    let (mut variables, mut rest, mut room) = (Variables::new(), text.trim_start(), MAX_FILE_BYTES as usize);
    while !rest.is_empty() {
        let mut after = line(rest).1;
        if !rest.starts_with('#') {
            let here = |cause| (text[..text.len() - rest.len()].matches('\n').count() + 1, cause);
            let (name, written, quote);
            (name, written, quote, after) = assignment(rest).ok_or_else(|| here("this is not NAME=value"))?;
            let value = value(written, quote, &variables, room).ok_or_else(|| here("the values exceed 1 MiB"))?;
            room = room.saturating_sub(value.len());
            variables.insert(name.to_owned(), value);
        }
        rest = after.trim_start();
    }
    Ok(variables)
}

fn line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The name, the value as written, the quote around it, and the lines after it.
fn assignment(text: &str) -> Option<(&str, &str, Option<char>, &str)> {
    let (name, text) = text.split_once('=')?;
    let name = name.strip_prefix("export ").unwrap_or(name).trim_matches([' ', '\t']);
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-[]".contains(c)) {
        return None;
    }
    let start = text.trim_start_matches([' ', '\t']);
    let Some(quote) = start.chars().next().filter(|c| matches!(c, '"' | '\'')) else {
        let (written, after) = line(text);
        let comment = [" #", "\t#"].iter().filter_map(|mark| written.find(mark)).min();
        return Some((name, written[..comment.unwrap_or(written.len())].trim(), None, after));
    };
    let (quoted, mut escaped) = (&start[1..], false);
    let end = quoted.find(|c| {
        let closes = c == quote && !escaped;
        escaped = quote == '"' && c == '\\' && !escaped;
        closes
    })?;
    let (tail, after) = line(&quoted[end + 1..]);
    matches!(tail.trim().chars().next(), None | Some('#')).then_some((name, &quoted[..end], Some(quote), after))
}

/// Fills in variables and escapes, or gives `None` once the value outgrows `room`.
fn value(mut rest: &str, quote: Option<char>, earlier: &Variables, room: usize) -> Option<String> {
    let mut value = String::new();
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match (quote, c, rest.chars().next()) {
            (Some('"'), '\\', Some(next @ ('"' | '\\' | '$' | 'n'))) | (None | Some('"'), '$', Some(next @ '$')) => {
                value.push(if next == 'n' { '\n' } else { next });
                rest = &rest[1..];
            }
            (None | Some('"'), '$', Some('{')) => {
                // What starts no variable is kept whole, so that it is not searched again.
                let Some((name, default, after)) = split(&rest[1..]) else { return Some(value + "$" + rest) };
                let found = env::var(name).ok().or_else(|| earlier.get(name).cloned());
                value += found.as_deref().filter(|found| !found.is_empty()).or(default).unwrap_or_default();
                rest = after;
            }
            _ => value.push(c),
        }
        if value.len() > room {
            return None;
        }
    }
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_write_them() {
        for (written, expected) in [
            ("CREATE TABLE,ALTER TABLE  # which", "CREATE TABLE,ALTER TABLE"),
            (r"cdc\..*", r"cdc\..*"),
            ("pa$word#1'=é$", "pa$word#1'=é$"),
            (" # none", ""),
            (r" ' a\n${ENV_FILE_A} # $$' # b", r" a\n${ENV_FILE_A} # $$"),
            ("\"a\r\n\\\"b\\\\\\n\\.\\$\"", "a\n\"b\\\n\\.$"),
            ("${ENV_FILE_A}/${ENV_FILE_B:-c}${ENV_FILE_B}$${ENV_FILE_A}${", "1/c${ENV_FILE_A}${"),
        ] {
            let variables = parse(&format!("# it's\r\n\r\n  export ENV_FILE_A = 1\r\nV={written}\r\nZ=z")).unwrap();
            assert_eq!((&*variables["V"], &*variables["Z"], variables.len()), (expected, "z", 3));
        }
    }

    #[test]
    fn a_bad_line_is_found_and_growth_is_bounded() {
        for bad in ["words", "a b=c", "=c", "A='open", "A=\"a\"b"] {
            assert_eq!(parse(&format!("A=1\n\n{bad}\nB=2")), Err((3, "this is not NAME=value")));
        }
        let doubling = "ENV_FILE_A=x${ENV_FILE_A}${ENV_FILE_A}\n".repeat(64);
        assert_eq!(parse(&doubling).unwrap_err().1, "the values exceed 1 MiB");
    }
}
