use crate::Postgres;
use crate::tools::try_run;

// What psql prints between fields and for NULL: control characters around words that no test value holds.
const SEPARATOR: &str = "\u{1f}field\u{1f}";
const NULL: &str = "\u{1f}null\u{1f}";

/// Ends the readers of this database's slots and drops the slots, which are few and hold the whole server's WAL.
const DROP_SLOTS: &str = "
    DO $$ BEGIN FOR attempt IN 1..100 LOOP
        BEGIN
            PERFORM pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = current_database();
            PERFORM pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database();
            RETURN;
        EXCEPTION WHEN object_in_use OR undefined_object THEN PERFORM pg_sleep(0.02);
        END;
    END LOOP; END $$";

/// One database, which keeps its server alive. Dropping it drops its replication slots.
///
/// Each call is one `psql` session of the superuser, in which a statement commits by itself unless it follows `BEGIN`.
pub struct Database {
    server: Postgres,
    name: String,
    owns_slots: bool,
}

impl Database {
    pub(crate) fn new(server: Postgres, name: String, owns_slots: bool) -> Self {
        Self { server, name, owns_slots }
    }

    /// The server that holds it.
    pub fn server(&self) -> &Postgres {
        &self.server
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The superuser's URL, with the password and the host `127.0.0.1`.
    pub fn url(&self) -> String {
        self.url_at(self.server.port())
    }

    /// The same URL with another port, such as that of a [`Proxy`](crate::Proxy).
    pub fn url_at(&self, port: u16) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{port}/{}", self.server.password(), self.name)
    }

    /// Runs a script.
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.query(sql);
    }

    /// Runs a script, and returns the rows of all its statements as text.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        match self.try_query(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}in: {sql:.2000}"),
        }
    }

    /// Like [`Self::query`], but returns the server's message if a statement or the connection fails.
    pub fn try_query(&self, sql: &str) -> Result<Vec<Vec<Option<String>>>, String> {
        let mut psql = self.server.client("psql");
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--record-separator-zero"]);
        psql.args(["--set=ON_ERROR_STOP=1", "--field-separator", SEPARATOR, &format!("--pset=null={NULL}")]);
        let output = try_run(psql.env("PGDATABASE", &self.name), sql)?;
        let field = |text: &str| (text != NULL).then(|| text.to_owned());
        Ok(output.split_terminator('\0').map(|row| row.split(SEPARATOR).map(field).collect()).collect())
    }

    /// The one value that a query returns, which must not be NULL.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        only_value(self.query(sql), sql)
    }

    /// The quoted name of a collation that does not order by bytes, or of `POSIX` on a server built without ICU.
    pub fn collation(&self) -> String {
        self.value(
            r#"SELECT quote_ident(coalesce(min(collname), 'POSIX')) FROM pg_collation WHERE collname = 'en-x-icu'"#,
        )
    }
}

#[track_caller]
pub(crate) fn only_value(rows: Vec<Vec<Option<String>>>, sql: &str) -> String {
    if let [row] = &rows[..]
        && let [Some(value)] = &row[..]
    {
        return value.clone();
    }
    panic!("expected one value, got {rows:?} from: {sql}")
}

impl Drop for Database {
    fn drop(&mut self) {
        if self.owns_slots {
            // A test may have stopped the server.
            self.try_query(DROP_SLOTS).ok();
        }
    }
}
