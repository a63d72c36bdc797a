//! A temporary folder and the one server process in it, neither of which outlives this process.
//!
//! `Drop` is not enough: statics are never dropped, and a killed process runs nothing. So a shell waits on a pipe from
//! us, which the kernel closes however we end, and then ends the server and removes the folder.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::tools::try_run;

/// Takes the folder and a signal. Each line of input is the server's process id, or empty while it is down.
const GUARDIAN: &str = r#"
    trap '' HUP INT TERM
    while read -r line; do pid=$line; done
    if [ -n "$pid" ]; then
        kill -s "$2" "$pid"; kill -s CONT "$pid"
        tries=0
        while [ $((tries += 1)) -le 50 ] && kill -0 "$pid"; do sleep 0.1; done
    fi
    rm -rf "$1"
"#;

/// The user and group `nobody`, which run the servers of root.
const NOBODY: u32 = 65_534;

pub(crate) struct Sandbox {
    dir: PathBuf,
    as_root: bool,
    kill_signal: &'static str,
    processes: Mutex<Processes>,
}

struct Processes {
    guardian: Child,
    server: Option<Child>,
}

impl Processes {
    fn set_server(&mut self, server: Option<Child>) {
        let pid = server.as_ref().map(|server| server.id().to_string()).unwrap_or_default();
        self.server = server;
        // Without its guardian, a server is still ended by `Drop`.
        self.guardian.stdin.as_mut().and_then(|pipe| writeln!(pipe, "{pid}").ok());
    }
}

impl Sandbox {
    /// `kill_signal` ends the server, with all its processes, at once.
    pub(crate) fn new(name: &str, kill_signal: &'static str) -> Self {
        let dir = std::env::temp_dir().join(crate::unique(&format!("mightyetl_{name}")));
        let created = DirBuilder::new().mode(0o700).create(&dir).and_then(|()| dir.metadata());
        let as_root = created.unwrap_or_else(|error| panic!("cannot create {}: {error}", dir.display())).uid() == 0;
        let mut guardian = Command::new("sh");
        guardian.args(["-c", GUARDIAN, "guardian"]).arg(&dir).arg(kill_signal).process_group(0);
        let guardian = guardian.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let processes = Processes { guardian: guardian.expect("cannot run sh"), server: None };
        Self { dir, as_root, kill_signal, processes: Mutex::new(processes) }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes a file that only its owner can read, as keys must be.
    pub(crate) fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.dir.join(name);
        let written =
            fs::write(&path, content).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o600)));
        written.unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
        path
    }

    /// Hands a file to the user that runs [`Self::unprivileged`] commands.
    pub(crate) fn hand_over(&self, path: &Path) {
        if self.as_root {
            let changed = chown(path, Some(NOBODY), Some(NOBODY));
            changed.unwrap_or_else(|error| panic!("cannot change the owner of {}: {error}", path.display()));
        }
    }

    /// Makes a command run in the folder, and never as root.
    pub(crate) fn unprivileged(&self, mut command: Command) -> Command {
        if self.as_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&self.dir);
        command
    }

    /// Starts the server, and waits until `ready` holds of what it has logged since.
    pub(crate) fn start(&self, command: &mut Command, mut ready: impl FnMut(&str) -> bool) {
        let program = command.get_program().display().to_string();
        let earlier = self.log().len();
        let log = || File::options().create(true).append(true).open(self.dir.join("log")).expect("cannot open the log");
        {
            let mut processes = self.processes();
            assert!(processes.server.is_none(), "{program} is already running");
            let server = command.stdin(Stdio::piped()).stdout(log()).stderr(log()).process_group(0).spawn();
            processes.set_server(Some(server.unwrap_or_else(|error| panic!("cannot run {program}: {error}"))));
        }
        crate::eventually(&format!("{program} to start"), || {
            self.assert_running();
            ready(self.log().get(earlier..).unwrap_or_default())
        });
    }

    /// Panics with the server's log if it has ended.
    pub(crate) fn assert_running(&self) {
        let mut processes = self.processes();
        let status = processes.server.as_mut().expect("the server is stopped").try_wait();
        if let Ok(Some(status)) = status {
            processes.set_server(None);
            panic!("the server ended ({status}). Its log:\n{}", self.log());
        }
    }

    /// Sends a signal to the server, if it runs, and waits for its end.
    pub(crate) fn stop(&self, signal: &str) {
        let mut processes = self.processes();
        if let Some(server) = &mut processes.server {
            // A paused server acts on a signal only when it continues.
            send(server.id(), signal);
            send(server.id(), "CONT");
            server.wait().ok();
        }
        processes.set_server(None);
    }

    pub(crate) fn kill(&self) {
        self.stop(self.kill_signal);
    }

    /// Writes a line to the server's standard input.
    pub(crate) fn tell(&self, line: &str) {
        self.assert_running();
        let mut processes = self.processes();
        let input = processes.server.as_mut().and_then(|server| server.stdin.as_mut()).expect("stdin is piped");
        writeln!(input, "{line}").expect("the server does not read its input");
    }

    pub(crate) fn signal(&self, signal: &str) {
        send(self.pid(), signal);
    }

    pub(crate) fn pid(&self) -> u32 {
        self.processes().server.as_ref().expect("the server is stopped").id()
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.join("log")).unwrap_or_default()).into_owned()
    }

    fn processes(&self) -> MutexGuard<'_, Processes> {
        self.processes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
        // Waiting closes the guardian's pipe.
        self.processes().guardian.wait().ok();
    }
}

/// Signals a child that has not been waited for, so that its id cannot belong to another process.
fn send(pid: u32, signal: &str) {
    try_run(Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, signal, &pid.to_string()]), "").ok();
}
