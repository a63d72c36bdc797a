use std::sync::LazyLock;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder, Row, Value};
use tokio::runtime::{Builder, Runtime};

use crate::{Flavour, MySql};

type Rows = Vec<Vec<Option<String>>>;

/// Runs the driver on a thread of its own, since the caller may be inside a runtime or outside any.
fn wait<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("no runtime"));
    let (sender, receiver) = std::sync::mpsc::channel();
    RUNTIME.spawn(async move { sender.send(work.await).ok() });
    receiver.recv().expect("the driver panicked")
}

/// One connection of `root`, in UTF-8 and UTC, with the server's own `sql_mode`. Dropping it rolls back.
pub struct MySqlSession(std::sync::Mutex<Option<Conn>>);

impl MySqlSession {
    #[track_caller]
    pub(crate) fn open(server: &MySql, database: Option<&str>) -> Self {
        let options = OptsBuilder::default()
            .socket(Some(server.socket().display().to_string()))
            .user(Some("root"))
            .pass(Some(server.password()))
            .db_name(database)
            .max_allowed_packet(Some(1 << 30))
            .init(vec!["SET NAMES utf8mb4, time_zone = '+00:00'"]);
        let conn = wait(Conn::new(options)).unwrap_or_else(|error| panic!("cannot connect: {error}"));
        Self(Some(conn).into())
    }

    /// Runs a script.
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.query(sql);
    }

    /// Runs a script, and returns the server's message if a statement fails.
    pub fn try_execute(&self, sql: &str) -> Result<(), String> {
        self.try_query(sql).map(drop)
    }

    /// Runs a script, and returns the rows of all its statements as text.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Rows {
        match self.try_query(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {sql:.2000}"),
        }
    }

    /// Like [`Self::query`], but returns the server's message if a statement or the connection fails.
    pub fn try_query(&self, sql: &str) -> Result<Rows, String> {
        let mut slot = self.0.lock().expect("an earlier call panicked");
        let (mut conn, sql) = (slot.take().expect("the session is open"), sql.to_owned());
        let (rows, conn) = wait(async move { (all_rows(&mut conn, sql).await, conn) });
        *slot = Some(conn);
        rows.map_err(|error| error.to_string())
    }

    /// The one value that a query returns, which must not be NULL.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        crate::database::only_value(self.query(sql), sql)
    }
}

async fn all_rows(conn: &mut Conn, sql: String) -> mysql_async::Result<Rows> {
    let text = |value| match value {
        Value::Bytes(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        _ => None,
    };
    let (mut result, mut rows) = (conn.query_iter(sql).await?, Vec::new());
    loop {
        result.for_each(|row: Row| rows.push(row.unwrap().into_iter().map(text).collect())).await?;
        if result.is_empty() {
            // The error of a later statement is still waiting there.
            return result.drop_result().await.map(|()| rows);
        }
    }
}

impl Drop for MySqlSession {
    fn drop(&mut self) {
        if let Some(conn) = self.0.get_mut().ok().and_then(Option::take) {
            // A test may have stopped the server.
            wait(conn.disconnect()).ok();
        }
    }
}

/// One database of MySQL or MariaDB, which keeps its server alive. Each call is a [`MySqlSession`] of its own.
#[derive(Clone)]
pub struct MySqlDatabase {
    server: MySql,
    name: String,
}

impl MySqlDatabase {
    pub(crate) fn new(server: MySql, name: String) -> Self {
        Self { server, name }
    }

    /// The server that holds it.
    pub fn server(&self) -> &MySql {
        &self.server
    }

    /// Which server that is.
    pub fn flavour(&self) -> Flavour {
        self.server.flavour()
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The superuser's URL, with the password and the host `127.0.0.1`.
    pub fn url(&self) -> String {
        self.server.url(&self.name)
    }

    /// The same URL with another port, such as that of a [`Proxy`](crate::Proxy).
    pub fn url_at(&self, port: u16) -> String {
        self.server.url_at(port, &self.name)
    }

    /// A connection that lasts, for a transaction or a session's settings.
    #[track_caller]
    pub fn session(&self) -> MySqlSession {
        MySqlSession::open(&self.server, Some(&self.name))
    }

    /// As [`MySqlSession::execute`].
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.session().execute(sql);
    }

    /// As [`MySqlSession::try_execute`].
    pub fn try_execute(&self, sql: &str) -> Result<(), String> {
        self.session().try_execute(sql)
    }

    /// As [`MySqlSession::query`].
    #[track_caller]
    pub fn query(&self, sql: &str) -> Rows {
        self.session().query(sql)
    }

    /// As [`MySqlSession::try_query`].
    pub fn try_query(&self, sql: &str) -> Result<Rows, String> {
        self.session().try_query(sql)
    }

    /// As [`MySqlSession::value`].
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.session().value(sql)
    }
}
