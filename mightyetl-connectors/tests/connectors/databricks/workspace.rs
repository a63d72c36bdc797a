//! A stand-in for a Databricks workspace, which runs statements on DuckDB and refuses what the API does not describe.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::stand_in::{Engine, Rows, StandIn, Tokens};

/// DuckDB's own.
pub const CATALOG: &str = "memory";
pub const WAREHOUSE: &str = "abc123";
pub const CLIENT: (&str, &str) = ("client", "secret");
const CHUNK_ROWS: usize = 3;

pub struct Workspace {
    pub server: StandIn,
    pub service: Arc<Service>,
}

pub struct Service {
    pub tokens: Tokens,
    pub schema: String,
    /// It has a folder for each volume.
    volumes: TempDir,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// The statuses that the next statements with such a start end in, without being run.
    pub failures: Vec<(&'static str, Value)>,
    /// Statements with this start are pending at first.
    pub slow: Option<&'static str>,
    /// Each statement's answer, and its rows.
    statements: Vec<(Value, Rows)>,
    copied: HashSet<String>,
}

impl Workspace {
    pub async fn start() -> Self {
        let schema = mightyetl_test_servers::unique("databricks");
        Engine::shared().run("duckdb", &format!("CREATE SCHEMA {schema}")).await.unwrap();
        let (tokens, state, volumes) = (Tokens::default(), Mutex::default(), TempDir::new().unwrap());
        let service = Arc::new(Service { tokens, schema, volumes, state });
        let shared = service.clone();
        let answer = move |method, uri, headers, body| shared.clone().answer(method, uri, headers, body);
        Self { server: StandIn::start(Router::new().fallback(answer)).await, service }
    }

    /// The rows of a query in DuckDB's dialect, in which `$.` stands for the schema.
    pub async fn query(&self, sql: &str) -> Result<Rows, String> {
        Engine::shared().run("duckdb", &sql.replace("$.", &format!("{}.", self.service.schema))).await
    }

    pub fn staged_files(&self) -> usize {
        let folders = std::fs::read_dir(self.service.volumes.path().join("mightyetl")).unwrap();
        folders.map(|folder| std::fs::read_dir(folder.unwrap().path()).unwrap().count()).sum()
    }
}

impl Service {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    async fn answer(self: Arc<Self>, method: Method, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
        let header = |name: &str| headers.get(name).map_or("", |value| value.to_str().unwrap());
        let path: Vec<_> = uri.path().split('/').skip(1).collect();
        match (method.as_str(), &path[..]) {
            ("POST", ["oidc", "v1", "token"]) => match (header("authorization"), header("content-type"), &*body) {
                (
                    "Basic Y2xpZW50OnNlY3JldA==",
                    "application/x-www-form-urlencoded",
                    b"grant_type=client_credentials&scope=all-apis",
                ) => Json(json!({ "access_token": self.tokens.issue(), "expires_in": 3600 })).into_response(),
                _ => problem(401, "invalid_client"),
            },
            _ if !self.tokens.accepts(&headers) => problem(401, "UNAUTHENTICATED"),
            ("GET", ["api", "2.1", "unity-catalog", "schemas", name])
                if *name == format!("{CATALOG}.{}", self.schema) =>
            {
                Json(json!({ "full_name": name })).into_response()
            }
            ("POST", ["api", "2.0", "sql", "statements"]) => self.submit(serde_json::from_slice(&body).unwrap()).await,
            ("GET", ["api", "2.0", "sql", "statements", id]) => {
                Json(self.state().statements[id.parse::<usize>().unwrap()].0.clone()).into_response()
            }
            ("GET", ["api", "2.0", "sql", "statements", id, "result", "chunks", index]) => {
                Json(chunk(&self.state().statements[id.parse::<usize>().unwrap()].1, index.parse().unwrap()))
                    .into_response()
            }
            ("PUT", _) if header("content-type") != "application/octet-stream" => problem(400, "BAD_REQUEST"),
            (verb, ["api", "2.0", "fs", kind, rest @ ..]) => {
                let done = self.local(&rest.join("/")).and_then(|path| file_request(verb, kind, path, &body).ok());
                done.map_or_else(|| problem(404, "NOT_FOUND"), |answer| Json(answer).into_response())
            }
            _ => problem(404, "NOT_FOUND"),
        }
    }

    /// Where a path is on the disk, if its volume exists.
    fn local(&self, path: &str) -> Option<PathBuf> {
        let inside = path.strip_prefix(&format!("Volumes/{CATALOG}/{}/", self.schema))?;
        self.volumes.path().join(inside.split('/').next()?).exists().then(|| self.volumes.path().join(inside))
    }

    async fn submit(&self, request: Value) -> Response {
        let sql = request["statement"].as_str().unwrap();
        let wait = request["wait_timeout"].as_str().and_then(|wait| wait.strip_suffix('s')?.parse::<u8>().ok());
        if request["warehouse_id"] != WAREHOUSE
            || !matches!(wait, Some(0 | 5..=50))
            || request["format"] != "JSON_ARRAY"
        {
            return problem(400, "INVALID_PARAMETER_VALUE");
        }
        let failure = self.state().failures.extract_if(.., |(start, _)| sql.starts_with(*start)).next();
        let outcome = match failure {
            Some((_, status)) => Err(status),
            None => self.run(sql).await.map_err(|message| match message.starts_with("Catalog Error: Table with") {
                true => failed("[TABLE_OR_VIEW_NOT_FOUND] The table or view cannot be found.", "42P01"),
                false => failed(&message, "42704"),
            }),
        };
        let mut state = self.state();
        let id = state.statements.len().to_string();
        let (answer, rows) = match outcome {
            Err(status) => (json!({ "statement_id": id, "status": status }), Rows::new()),
            Ok((names, rows)) => {
                let columns: Vec<_> = names.iter().map(|name| json!({ "name": name })).collect();
                let (status, manifest) = (json!({ "state": "SUCCEEDED" }), json!({ "schema": { "columns": columns } }));
                (json!({ "statement_id": id, "status": status, "manifest": manifest, "result": chunk(&rows, 0) }), rows)
            }
        };
        state.statements.push((answer.clone(), rows));
        let is_slow = state.slow.is_some_and(|start| sql.starts_with(start));
        Json(if is_slow { json!({ "statement_id": id, "status": { "state": "PENDING" } }) } else { answer })
            .into_response()
    }

    /// The names of the columns, if the statement asks for nothing else, and the rows.
    async fn run(&self, sql: &str) -> Result<(Vec<Option<String>>, Rows), String> {
        if let Some(name) = sql.strip_prefix("CREATE VOLUME IF NOT EXISTS ") {
            std::fs::create_dir_all(self.volumes.path().join(name.rsplit('`').nth(1).unwrap())).unwrap();
            Ok(Default::default())
        } else if let Some(rest) = sql.strip_prefix("COPY INTO ") {
            self.copy(rest).await.map(|()| Default::default())
        } else if sql.ends_with(" LIMIT 0") {
            let described = describe(&sql.replace('`', "\"")).await?;
            Ok((described.into_iter().map(|mut column| column.swap_remove(0)).collect(), Rows::new()))
        } else {
            Ok((Vec::new(), Engine::shared().run("databricks", sql).await?))
        }
    }

    /// Like the service, it casts nothing, and skips a file that it has loaded.
    async fn copy(&self, rest: &str) -> Result<(), String> {
        let [table, folder, " FILEFORMAT = PARQUET FILES = (", file, ..] = rest.split('\'').collect::<Vec<_>>()[..]
        else {
            return Err("syntax error".into());
        };
        let (table, path) =
            (table.strip_suffix(" FROM ").unwrap().replace('`', "\""), format!("{}/{file}", &folder[1..]));
        let rows = format!("FROM read_parquet('{}')", self.local(&path).ok_or("no such volume")?.display());
        if describe(&rows).await? != describe(&format!("FROM {table}")).await? {
            return Err("the file's columns are not the table's".into());
        }
        if self.state().copied.insert(path) {
            Engine::shared().run("duckdb", &format!("INSERT INTO {table} {rows}")).await?;
        }
        Ok(())
    }
}

async fn describe(query: &str) -> Result<Rows, String> {
    Engine::shared().run("duckdb", &format!("SELECT column_name, column_type FROM (DESCRIBE {query})")).await
}

fn file_request(verb: &str, kind: &str, path: PathBuf, body: &[u8]) -> std::io::Result<Value> {
    match (verb, kind) {
        ("PUT", "files") => {
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, body))?
        }
        ("DELETE", "files") => std::fs::remove_file(path)?,
        ("DELETE", "directories") => std::fs::remove_dir(path)?,
        ("GET" | "HEAD", "directories") => {
            let names = std::fs::read_dir(path)?.map(|entry| json!({ "name": entry.unwrap().file_name().to_str() }));
            return Ok(json!({ "contents": names.collect::<Vec<_>>() }));
        }
        _ => panic!("the Files API has no {verb} of {kind}"),
    }
    Ok(json!({}))
}

fn chunk(rows: &Rows, index: usize) -> Value {
    let next = (rows.len() > (index + 1) * CHUNK_ROWS).then_some(index + 1);
    json!({ "data_array": rows.chunks(CHUNK_ROWS).nth(index), "next_chunk_index": next })
}

pub fn failed(message: &str, sql_state: &str) -> Value {
    json!({ "state": "FAILED", "sql_state": sql_state, "error": { "error_code": "BAD_REQUEST", "message": message } })
}

fn problem(status: u16, code: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(json!({ "error_code": code, "message": "refused" }))).into_response()
}
