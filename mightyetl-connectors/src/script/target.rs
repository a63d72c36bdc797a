//! A script that takes changes.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::Arc;

use mightyetl_core::{
    Batch, Change, Checkpoint, Context, Durable, Error, ErrorKind, Holds, RelativePath, Result, Target, async_trait,
};
use rhai::{Dynamic, Scope};
use schemars::JsonSchema;
use serde::Deserialize;

use super::program::{Compiled, Program, on_thread};
use super::{ScriptLimits, script_methods, values};

type Take = Arc<dyn Fn(&str) -> Result<()> + Send + Sync>;

/// Runs a Rhai script for each change, at least once. What it gives to `emit` is a line of standard output.
///
/// ```
/// let target = mightyetl_connectors::script::ScriptTarget::new("emit(`${op} ${table} ${row.id}`)");
/// ```
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct ScriptTarget {
    /// The script.
    code: Option<String>,
    /// The script's file, in place of `code`.
    file: Option<RelativePath>,
    /// What the script may use for one change.
    limits: ScriptLimits,
    #[serde(skip)]
    program: Compiled,
    #[serde(skip)]
    take: Option<Take>,
    #[serde(skip)]
    pipeline: Option<Context>,
}

impl ScriptTarget {
    script_methods!(&["row", "before", "op", "table"]);

    /// Hands each emitted line to `take` in place of standard output. It runs on the script's thread, and may block.
    pub fn on_emit(self, take: impl Fn(&str) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { take: Some(Arc::new(take)), ..self }
    }
}

#[async_trait]
impl Target for ScriptTarget {
    async fn open(&mut self, pipeline: &Context) -> Result<Holds> {
        self.program()?;
        self.pipeline = Some(pipeline.clone());
        Ok(Holds::StateFolder)
    }

    async fn write(&mut self, batch: &Batch) -> Result<()> {
        let pipeline = self.pipeline.clone().ok_or_else(|| Error::fatal("the target is not open"))?;
        let (program, take, batch) = (self.program()?, self.take.clone(), batch.clone());
        on_thread(move || {
            for change in batch.iter().filter(|change| !change.op().is_notice()) {
                match (lines(&program, change), &take) {
                    (Ok(lines), Some(take)) => lines.iter().try_for_each(|line| take(line))?,
                    (Ok(lines), None) => lines.iter().try_for_each(|line| print(line))?,
                    (Err(error), _) if error.kind() == ErrorKind::Record => pipeline.reject(change, error)?,
                    (Err(error), _) => return Err(error),
                }
            }
            Ok(())
        })
        .await
    }

    async fn commit(&mut self, _: &Checkpoint) -> Result<Durable> {
        Ok(Durable::now())
    }

    async fn check(&self, _: &Context) -> Vec<Error> {
        self.program().err().into_iter().collect()
    }

    fn name(&self) -> &str {
        "script"
    }

    fn splits_transactions(&self) -> bool {
        true
    }
}

/// What the script emits for one change. A run that fails emits nothing.
fn lines(program: &Program, change: Change<'_>) -> Result<Vec<String>> {
    let map = |row| Dynamic::from_map(values::as_map(row, values::of_row(row)));
    let mut scope = Scope::new();
    scope.push_dynamic("row", change.after().or(change.before()).map_or(Dynamic::UNIT, map));
    scope.push_dynamic("before", change.before().map_or(Dynamic::UNIT, map));
    scope.push("op", change.op().as_str().to_owned()).push("table", change.table().name.to_string());
    let lines = Rc::new(RefCell::new(Vec::new()));
    let (shared, mut room) = (lines.clone(), program.room());
    program.run(&mut scope, move |value| {
        let line = if value.is_string() { value.to_string() } else { values::to_json(&value)? };
        room.take(line.len())?;
        shared.borrow_mut().push(line);
        Ok(())
    })?;
    Ok(lines.take())
}

/// Standard output passes on each whole line at once.
fn print(line: &str) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(|error| {
        Error::fatal(format!("cannot write to standard output: {error}"))
            .with_remedy("send it to a file or a program that can take it")
    })
}
