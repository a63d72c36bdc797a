//! Finding and running the programs that the servers are made of.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

/// The folder of one of the things that `scripts/install` knows, installed first if it is lacking.
pub fn installed(thing: &str) -> PathBuf {
    static FOLDERS: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let install = || {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/install");
        let output = Command::new(script).arg(thing).stderr(Stdio::inherit()).output();
        let output = output.unwrap_or_else(|error| panic!("cannot run {script}: {error}"));
        assert!(output.status.success(), "`scripts/install {thing}` failed; its message is above");
        PathBuf::from(String::from_utf8_lossy(&output.stdout).trim_end())
    };
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner).entry(thing.to_owned()).or_insert_with(install).clone()
}

/// A JVM with the jars and classes of an installed thing. One that is `quick` starts sooner and runs slower.
pub fn java(thing: &str, quick: bool) -> Command {
    let folder = installed(thing);
    let mut command = Command::new(folder.join("java"));
    command.arg("-cp").arg(format!("{0}/classes:{0}/lib/*", folder.display()));
    command.args(["-Djava.net.preferIPv4Stack=true", "-XX:-UsePerfData"]);
    command.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dorg.slf4j.simpleLogger.showDateTime=true"]);
    if quick {
        command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms128m", "-Xmx1g"]);
    }
    command
}

/// Feeds `input` to a command, and returns its output, or its error output if it fails.
pub(crate) fn try_run(command: &mut Command, input: &str) -> Result<String, String> {
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.map_err(|error| error.to_string())?;
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let output = std::thread::scope(|scope| {
        // A command that stops reading says why through its exit status.
        scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output().map_err(|error| error.to_string())
    })?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() { Ok(stdout) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

#[track_caller]
pub(crate) fn run(command: &mut Command) -> String {
    match try_run(command, "") {
        Ok(output) => output,
        Err(error) => panic!("{} failed: {error}", command.get_program().display()),
    }
}
