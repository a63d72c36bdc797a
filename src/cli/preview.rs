//! `mightyetl run --preview`.

use mightyetl::{Pipeline, Result};

use super::console::{Console, print};

/// Prints rows as lines of JSON, and names each new table on standard error.
pub async fn preview(pipeline: Pipeline, rows: usize, console: &Console) -> Result<()> {
    let mut table = None;
    let shown = pipeline.preview(rows, |change| {
        let name = &change.table().name;
        if table.as_ref() != Some(name) {
            console.say(format_args!("table {}:", table.insert(name.clone())));
        }
        let mut line = Vec::new();
        change.after().inspect(|row| row.write_json(&mut line));
        print(String::from_utf8_lossy(&line))
    });
    let shown = shown.await?;
    console.say(format_args!("previewed {shown} {}, and wrote nothing", if shown == 1 { "row" } else { "rows" }));
    Ok(())
}
