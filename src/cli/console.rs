//! Standard output for data, and standard error for logs, messages and progress bars.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::MultiProgress;
use mightyetl::{Error, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Standard error. What is written to it appears above the progress bars.
#[derive(Clone)]
pub struct Console {
    pub bars: MultiProgress,
    /// The descriptor's path as a shell would take it.
    file: String,
}

impl Console {
    pub fn new(file: &Path) -> Self {
        let file = file.to_string_lossy();
        Self { bars: MultiProgress::new(), file: shlex::try_quote(&file).unwrap_or_default().into_owned() }
    }

    pub fn install_logger(&self) -> Result<()> {
        let level = match std::env::var("MIGHTYETL_LOG") {
            Ok(level) if !level.is_empty() => level.parse().map_err(|_| {
                Error::config("MIGHTYETL_LOG is not a level").with_remedy("use off, error, warn, info, debug or trace")
            })?,
            _ => LevelFilter::INFO,
        };
        let console = self.clone();
        // Below WARN, other libraries tell of requests and values. So does the `log` crate, which `init` would let in.
        let filter = Targets::new().with_default(LevelFilter::WARN);
        let filter = filter.with_targets(["mightyetl", "librdkafka"].map(|target| (target, level)));
        let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false).with_ansi(false);
        tracing::subscriber::set_global_default(logs.with_writer(move || console.clone()).finish().with(filter))
            .map_err(Error::fatal)
    }

    pub fn say(&self, message: impl Display) {
        self.put(&format!("{message}\n"));
    }

    fn put(&self, text: &str) {
        // A closed standard error is no reason to stop.
        _ = self.bars.suspend(|| io::stderr().write_all(self.with_file(text).as_bytes()));
    }

    /// Makes each `mightyetl COMMAND FILE` in a message ready to paste.
    pub fn with_file(&self, message: &str) -> String {
        let filled = message.split("mightyetl ").enumerate().map(|(index, part)| match part.split_once(' ') {
            Some((command, rest)) if index > 0 && rest.starts_with("FILE") => {
                format!("{command} {}", rest.replacen("FILE", &self.file, 1))
            }
            _ => part.to_owned(),
        });
        filled.collect::<Vec<_>>().join("mightyetl ")
    }
}

/// The logger writes each line with one call.
impl Write for Console {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.put(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Prints a command's answer. A reader that has seen enough of it is no failure.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::fatal(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// `0.4s`, `1h 5m`.
pub fn time(seconds: f64) -> String {
    if seconds < 10.0 {
        return format!("{:.1}s", seconds.max(0.0));
    }
    let exact = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_file_of_a_command_is_filled_in() {
        let console = Console::new(Path::new("my shop.yaml"));
        let message = console.with_file("table FILE: `mightyetl run FILE --again` or `mightyetl drop FILE`");
        assert_eq!(message, "table FILE: `mightyetl run 'my shop.yaml' --again` or `mightyetl drop 'my shop.yaml'`");
    }
}
