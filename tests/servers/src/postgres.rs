use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use crate::port::Port;
use crate::sandbox::Sandbox;
use crate::tools::{installed, run};
use crate::{Database, certificates, unique};

/// One password for all servers of this process, so that a copy of a server accepts it too.
static PASSWORD: LazyLock<String> = LazyLock::new(|| unique("secret"));

const SETTINGS: &str = "
    listen_addresses = '127.0.0.1'
    wal_level = logical
    max_connections = 300
    max_replication_slots = 250
    max_wal_senders = 250
    password_encryption = 'scram-sha-256'
    timezone = 'UTC'
    fsync = off
";

const HBA: &str = "
    local all         all              scram-sha-256
    local replication all              scram-sha-256
    host  all         all 127.0.0.1/32 scram-sha-256
    host  replication all 127.0.0.1/32 scram-sha-256
";

/// Describes a [`Postgres`] to start.
#[derive(Clone, Default)]
#[must_use]
pub struct PostgresBuilder {
    version: Option<String>,
    settings: String,
    hba: String,
    tls: bool,
}

impl PostgresBuilder {
    /// The major version. The default is `MIGHTYETL_TEST_POSTGRES`, or else the machine's own.
    pub fn version(mut self, major: u32) -> Self {
        self.version = Some(major.to_string());
        self
    }

    /// Adds a setting to `postgresql.conf`.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings += &format!("{name} = '{}'\n", value.replace('\\', "\\\\").replace('\'', "''"));
        self
    }

    /// Adds lines to `pg_hba.conf`, ahead of those that admit everyone by SCRAM.
    ///
    /// This crate connects as `postgres` over the Unix socket, so leave that open.
    pub fn hba(mut self, lines: &str) -> Self {
        self.hba += &format!("{lines}\n");
        self
    }

    /// Offers TLS, with a certificate for `localhost` only.
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Creates the cluster and waits until it accepts connections.
    pub fn start(self) -> Postgres {
        let server = self.prepare();
        let password = server.sandbox().write("password", server.password());
        server.sandbox().hand_over(&password);
        let mut initdb = server.server_command("initdb");
        initdb.args(["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]);
        run(initdb.arg("--pwfile").arg(password).arg("-D").arg(server.data_dir()));
        server.configure_and_start();
        server
    }

    fn prepare(mut self) -> Postgres {
        let from_environment = || std::env::var("MIGHTYETL_TEST_POSTGRES").unwrap_or_default();
        let bin = match self.version.get_or_insert_with(from_environment).as_str() {
            "" => installed("postgres"),
            version => installed(&format!("postgres-{version}")),
        };
        let sandbox = Sandbox::new("postgres", "QUIT");
        sandbox.hand_over(sandbox.dir());
        Postgres(Arc::new(Cluster { sandbox, port: Port::free(), bin, recipe: self }))
    }
}

/// A running Postgres with `wal_level = logical` and the superuser `postgres`. Clones are the same server.
#[derive(Clone)]
pub struct Postgres(Arc<Cluster>);

struct Cluster {
    sandbox: Sandbox,
    port: Port,
    bin: PathBuf,
    recipe: PostgresBuilder,
}

impl Postgres {
    /// Describes a server for one test's own use.
    pub fn builder() -> PostgresBuilder {
        PostgresBuilder::default()
    }

    /// The one server that the tests of this process share. Do not stop or reconfigure it.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(|| Postgres::builder().start());
        &SHARED
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        let version = fs::read_to_string(self.data_dir().join("PG_VERSION")).expect("cannot read PG_VERSION");
        version.trim().parse().expect("PG_VERSION holds a number")
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.0.port.number
    }

    /// The password of `postgres`.
    pub fn password(&self) -> &'static str {
        &PASSWORD
    }

    /// The folder of the Unix socket.
    pub fn socket_dir(&self) -> PathBuf {
        self.sandbox().dir().to_owned()
    }

    /// The data directory.
    pub fn data_dir(&self) -> PathBuf {
        self.file("data")
    }

    /// The path of one of this version's programs.
    pub fn bin(&self, program: &str) -> PathBuf {
        self.0.bin.join(program)
    }

    /// The postmaster's process id.
    pub fn pid(&self) -> u32 {
        self.sandbox().pid()
    }

    /// All that the server has logged.
    pub fn log(&self) -> String {
        self.sandbox().log()
    }

    /// The authority behind the certificates of a TLS server. Each server has its own.
    pub fn ca_file(&self) -> PathBuf {
        self.file("ca.crt")
    }

    /// A certificate for the user `postgres` that a TLS server accepts.
    pub fn client_cert_file(&self) -> PathBuf {
        self.file("client.crt")
    }

    /// The key of [`Self::client_cert_file`].
    pub fn client_key_file(&self) -> PathBuf {
        self.file("client.key")
    }

    /// Shuts down cleanly, in fast mode. That waits for replication clients to confirm what they were sent.
    pub fn stop(&self) {
        self.sandbox().stop("INT");
    }

    /// Stops in immediate mode, so that the next start recovers from the WAL.
    pub fn crash(&self) {
        self.sandbox().kill();
    }

    /// Starts a stopped server on the same port.
    pub fn start_again(&self) {
        let mut postgres = self.server_command("postgres");
        self.sandbox().start(postgres.arg("-D").arg(self.data_dir()), |log| log.contains("is ready to accept"));
    }

    /// Stops cleanly and starts again.
    pub fn restart(&self) {
        self.stop();
        self.start_again();
    }

    /// A streaming standby with this server's settings and the given ones, on a physical slot of its own.
    pub fn standby(&self, settings: &[(&str, &str)]) -> Self {
        let slot = unique("standby");
        let (port, password) = (self.port(), self.password());
        // Synchronising logical slots needs a database name.
        let primary = format!("host=127.0.0.1 port={port} user=postgres password={password} dbname=postgres");
        let mut recipe = self.0.recipe.clone();
        for (name, value) in [("primary_conninfo", &*primary), ("primary_slot_name", &slot)].iter().chain(settings) {
            recipe = recipe.setting(name, value);
        }
        let standby = self.copy(recipe, &["--create-slot", "--slot", &slot]);
        standby.sandbox().hand_over(&standby.sandbox().write("data/standby.signal", ""));
        standby.configure_and_start();
        standby
    }

    /// Turns a standby into a primary.
    pub fn promote(&self) {
        run(self.server_command("pg_ctl").args(["promote", "--wait", "-D"]).arg(self.data_dir()));
    }

    /// An independent server restored from a base backup taken now. It has no replication slots.
    pub fn backup(&self) -> Self {
        let copy = self.copy(self.0.recipe.clone(), &[]);
        copy.configure_and_start();
        copy
    }

    /// Creates an empty database with a unique name.
    pub fn database(&self) -> Database {
        self.database_with("")
    }

    /// Creates a database from `template0` with options of `CREATE DATABASE`, such as `ENCODING 'LATIN1'`.
    pub fn database_with(&self, options: &str) -> Database {
        let name = unique("db");
        let template = if options.to_uppercase().contains("TEMPLATE") { "" } else { "TEMPLATE template0" };
        self.existing_database("postgres").execute(&format!("CREATE DATABASE {name} {template} {options}"));
        Database::new(self.clone(), name, true)
    }

    /// A database that is already there, as on a standby or a backup. Dropping it leaves its slots alone.
    pub fn existing_database(&self, name: &str) -> Database {
        Database::new(self.clone(), name.to_owned(), false)
    }

    /// A client program that reaches this server as `postgres`, whatever `PG*` variables this process has.
    pub(crate) fn client(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin(program));
        command.env_clear().env("PGHOST", self.socket_dir()).env("PGPORT", self.port().to_string());
        command.envs([("PGUSER", "postgres"), ("PGPASSWORD", self.password()), ("PGCLIENTENCODING", "UTF8")]);
        command
    }

    fn copy(&self, recipe: PostgresBuilder, arguments: &[&str]) -> Self {
        let copy = recipe.prepare();
        // The socket's folder belongs to the same user as the copy's.
        let mut backup = copy.sandbox().unprivileged(self.client("pg_basebackup"));
        run(backup.args(["--checkpoint=fast", "--no-sync"]).args(arguments).arg("-D").arg(copy.data_dir()));
        copy
    }

    fn configure_and_start(&self) {
        let (sandbox, recipe) = (self.sandbox(), &self.0.recipe);
        let dir = sandbox.dir().display();
        let mut settings = format!("{SETTINGS}port = {}\nunix_socket_directories = '{dir}'\n", self.port());
        if recipe.tls {
            certificates::issue(sandbox);
            settings += "ssl = on\n";
            for (setting, file) in [("ca", "ca.crt"), ("cert", "server.crt"), ("key", "server.key")] {
                sandbox.hand_over(&self.file(file));
                settings += &format!("ssl_{setting}_file = '{dir}/{file}'\n");
            }
        }
        sandbox.hand_over(&sandbox.write("data/postgresql.conf", &(settings + &recipe.settings)));
        sandbox.hand_over(&sandbox.write("data/pg_hba.conf", &format!("{}{HBA}", recipe.hba)));
        self.start_again();
    }

    fn server_command(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin(program));
        // initdb runs its steps through a shell.
        command.env_clear().env("PATH", "/usr/bin:/bin");
        self.sandbox().unprivileged(command)
    }

    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.sandbox().dir().join(name)
    }

    fn sandbox(&self) -> &Sandbox {
        &self.0.sandbox
    }
}
