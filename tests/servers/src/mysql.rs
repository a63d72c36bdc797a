use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use crate::port::Port;
use crate::sandbox::Sandbox;
use crate::tools::{installed, run};
use crate::{MySqlDatabase, MySqlSession, certificates, unique};

static PASSWORD: LazyLock<String> = LazyLock::new(|| unique("secret"));

/// What a new data folder is made with, and tests run with.
const QUICK: [&str; 3] =
    ["--innodb-doublewrite=0", "--innodb-flush-method=nosync", "--innodb-flush-log-at-trx-commit=0"];

/// Which of the two servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// MySQL 8.4.
    MySql,
    /// The machine's own MariaDB, or Debian's.
    MariaDb,
}

impl Flavour {
    /// Both of them.
    pub const ALL: [Self; 2] = [Self::MySql, Self::MariaDb];

    fn server(self) -> PathBuf {
        match self {
            Self::MySql => installed("mysql").join("mysqld"),
            Self::MariaDb => installed("mariadb").join("mariadbd"),
        }
    }

    fn small_log(self) -> &'static str {
        match self {
            Self::MySql => "--innodb-redo-log-capacity=16M",
            Self::MariaDb => "--innodb-log-file-size=16M",
        }
    }

    /// A data folder as the server first makes it, which takes seconds. It is kept for later runs.
    fn template(self) -> PathBuf {
        static MAKING: [Mutex<()>; 2] = [Mutex::new(()), Mutex::new(())];
        let _alone = MAKING[self as usize].lock().unwrap_or_else(PoisonError::into_inner);
        let mut build = DefaultHasher::new();
        (self.server(), fs::metadata(self.server()).and_then(|file| file.modified()).ok()).hash(&mut build);
        let templates = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/test-servers");
        let template = templates.join(format!("{self:?}-{:x}", build.finish()));
        if template.exists() {
            return template;
        }
        let sandbox = Sandbox::new("mysql", "KILL");
        sandbox.hand_over(sandbox.dir());
        let (program, options) = match self {
            Self::MySql => (self.server(), &["--initialize-insecure", "--skip-log-bin"][..]),
            Self::MariaDb => (
                "mariadb-install-db".into(),
                &["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"][..],
            ),
        };
        let mut initialize = sandbox.unprivileged(Command::new(program));
        initialize.env_clear().env("PATH", format!("{}:/usr/bin:/bin", self.server().with_file_name("").display()));
        initialize.arg("--no-defaults").arg(format!("--datadir={}/data", sandbox.dir().display()));
        run(initialize.args(options).args(QUICK).arg(self.small_log()));
        // Each copy makes up an identity of its own.
        fs::remove_file(sandbox.dir().join("data/auto.cnf")).ok();
        let draft = templates.join(unique("draft"));
        fs::create_dir_all(&templates).unwrap_or_else(|error| panic!("cannot create {}: {error}", templates.display()));
        copy(&sandbox.dir().join("data"), &draft, &|_| {});
        // Another process may have been quicker.
        if fs::rename(&draft, &template).is_err() {
            fs::remove_dir_all(draft).ok();
        }
        template
    }
}

fn copy(from: &Path, to: &Path, each: &dyn Fn(&Path)) {
    let copied = match from.is_dir() {
        false => fs::copy(from, to).map(drop),
        true => fs::create_dir(to).and_then(|()| fs::read_dir(from)).map(|entries| {
            entries.flatten().for_each(|entry| copy(&entry.path(), &to.join(entry.file_name()), each));
        }),
    };
    copied.unwrap_or_else(|error| panic!("cannot copy {}: {error}", from.display()));
    each(to);
}

/// Describes a [`MySql`] to start.
#[derive(Clone)]
#[must_use]
pub struct MySqlBuilder {
    flavour: Flavour,
    options: Vec<String>,
    gtids: bool,
    tls: bool,
    durable: bool,
}

impl MySqlBuilder {
    /// Adds an option of the server, which overrides those of this crate. An empty value gives a bare `--name`.
    pub fn option(mut self, name: &str, value: &str) -> Self {
        self.options.push(if value.is_empty() { format!("--{name}") } else { format!("--{name}={value}") });
        self
    }

    /// Whether MySQL numbers its transactions with GTIDs, as it does here unless told. MariaDB always does.
    pub fn gtids(mut self, on: bool) -> Self {
        self.gtids = on;
        self
    }

    /// Offers TLS with a certificate for `localhost` only. Without this, MySQL offers one of its own, and MariaDB none.
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Keeps the server's own settings for its redo log and for flushing, as a benchmark should.
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }

    /// Starts the server and waits until it accepts connections.
    pub fn start(self) -> MySql {
        let sandbox = Sandbox::new("mysql", "KILL");
        sandbox.hand_over(sandbox.dir());
        copy(&self.flavour.template(), &sandbox.dir().join("data"), &|path| sandbox.hand_over(path));
        if self.tls {
            certificates::issue(&sandbox);
            ["ca.crt", "server.crt", "server.key"].iter().for_each(|file| sandbox.hand_over(&sandbox.dir().join(file)));
        }
        let password = &*PASSWORD;
        let accounts = format!(
            "SET sql_log_bin = 0;\nDROP USER IF EXISTS root@'127.0.0.1', root@'::1';\n\
             ALTER USER root@localhost IDENTIFIED BY '{password}';\n\
             CREATE USER root@'127.0.0.1' IDENTIFIED BY '{password}';\n\
             GRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;\n"
        );
        let accounts = sandbox.write("accounts.sql", &accounts);
        sandbox.hand_over(&accounts);
        let server = MySql(Arc::new(Instance { sandbox, port: Port::free(), recipe: self }));
        server.launch(Some(&accounts));
        server
    }
}

/// A running MySQL or MariaDB with a binlog of rows and the superuser `root`. Clones are the same server.
#[derive(Clone)]
pub struct MySql(Arc<Instance>);

struct Instance {
    sandbox: Sandbox,
    port: Port,
    recipe: MySqlBuilder,
}

impl MySql {
    /// Describes a server for one test's own use.
    pub fn builder(flavour: Flavour) -> MySqlBuilder {
        MySqlBuilder { flavour, options: Vec::new(), gtids: true, tls: false, durable: false }
    }

    /// The one server of this flavour that the tests of this process share. Do not stop or reconfigure it.
    pub fn shared(flavour: Flavour) -> &'static Self {
        static SHARED: [LazyLock<MySql>; 2] = [
            LazyLock::new(|| MySql::builder(Flavour::MySql).start()),
            LazyLock::new(|| MySql::builder(Flavour::MariaDb).start()),
        ];
        &SHARED[flavour as usize]
    }

    /// Which server it is.
    pub fn flavour(&self) -> Flavour {
        self.0.recipe.flavour
    }

    /// The port on 127.0.0.1, which is also its `server_id`.
    pub fn port(&self) -> u16 {
        self.0.port.number
    }

    /// The password of `root`.
    pub fn password(&self) -> &'static str {
        &PASSWORD
    }

    /// The URL of a database for `root`, with the password and the host `127.0.0.1`.
    pub fn url(&self, database: &str) -> String {
        self.url_at(self.port(), database)
    }

    pub(crate) fn url_at(&self, port: u16, database: &str) -> String {
        format!("mysql://root:{}@127.0.0.1:{port}/{database}", self.password())
    }

    /// The Unix socket.
    pub fn socket(&self) -> PathBuf {
        self.file("socket")
    }

    /// The data directory, which holds the binlog too.
    pub fn data_dir(&self) -> PathBuf {
        self.file("data")
    }

    /// The authority behind the certificates of a TLS server. `client.crt` and `client.key` are beside it.
    pub fn ca_file(&self) -> PathBuf {
        self.file("ca.crt")
    }

    /// The server's process id.
    pub fn pid(&self) -> u32 {
        self.0.sandbox.pid()
    }

    /// All that the server has logged.
    pub fn log(&self) -> String {
        self.0.sandbox.log()
    }

    /// Shuts down cleanly.
    pub fn stop(&self) {
        self.0.sandbox.stop("TERM");
    }

    /// Ends the process at once, so that the next start recovers from its logs.
    pub fn kill(&self) {
        self.0.sandbox.kill();
    }

    /// Starts a stopped server on the same port.
    pub fn start_again(&self) {
        self.launch(None);
    }

    /// Stops cleanly and starts again.
    pub fn restart(&self) {
        self.stop();
        self.start_again();
    }

    /// Creates an empty database with a unique name.
    pub fn database(&self) -> MySqlDatabase {
        let name = unique("db");
        self.execute(&format!("CREATE DATABASE {name} CHARACTER SET utf8mb4"));
        self.existing_database(&name)
    }

    /// A database that is already there, as on a replica.
    pub fn existing_database(&self, name: &str) -> MySqlDatabase {
        MySqlDatabase::new(self.clone(), name.to_owned())
    }

    /// A session of `root` outside any database.
    pub fn session(&self) -> MySqlSession {
        MySqlSession::open(self, None)
    }

    /// Runs a script in a session of its own.
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.session().execute(sql);
    }

    /// Runs a script in a session of its own, and returns the rows of all its statements as text.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        self.session().query(sql)
    }

    fn launch(&self, script: Option<&Path>) {
        let Instance { sandbox, port, recipe } = &*self.0;
        let (dir, port) = (sandbox.dir().display(), port.number);
        let mut server = sandbox.unprivileged(Command::new(recipe.flavour.server()));
        server.env_clear().args(["--no-defaults", "--bind-address=127.0.0.1", "--skip-name-resolve"]);
        server.args([format!("--datadir={dir}/data"), format!("--tmpdir={dir}"), format!("--socket={dir}/socket")]);
        server.args([format!("--port={port}"), format!("--server-id={port}"), format!("--pid-file={dir}/pid")]);
        server.args(["--log-bin=binlog", "--relay-log=relay", "--binlog-format=ROW", "--performance-schema=OFF"]);
        // The build from conda-forge has another default than MySQL's own.
        server.args(["--max-connections=500", "--character-set-server=utf8mb4"]);
        if recipe.flavour == Flavour::MySql {
            server.args(["--mysqlx=OFF", "--collation-server=utf8mb4_0900_ai_ci"]);
            server.args(["--gtid-mode=ON", "--enforce-gtid-consistency=ON"].iter().filter(|_| recipe.gtids));
        }
        if !recipe.durable {
            // A commit is written, though not flushed, so that it outlives the process.
            server.args(QUICK).args([
                "--innodb-flush-log-at-trx-commit=2",
                "--sync-binlog=0",
                recipe.flavour.small_log(),
            ]);
        }
        let files = [("ca", "ca.crt"), ("cert", "server.crt"), ("key", "server.key")];
        server.args(files.iter().filter(|_| recipe.tls).map(|(option, file)| format!("--ssl-{option}={dir}/{file}")));
        server.args(script.map(|script| format!("--init-file={}", script.display())));
        sandbox.start(server.args(&recipe.options), |log| log.contains("ready for connections"));
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.sandbox.dir().join(name)
    }
}
