//! A file for each record.

use mightyetl_connectors::file::FileStep;

use super::*;

async fn joined(folder: &Folder, records: &str, path: &str) -> Result<Vec<String>> {
    let (source, recorder) = (FileSource::new(folder.write("records.csv", records)), Recorder::default());
    let step = FileStep::new(folder.path(path)).build()?;
    Pipeline::new("test", source).transform(step).to(recorder.clone()).run().await?;
    Ok(shown(&recorder))
}

#[tokio::test]
async fn each_record_gets_the_rows_of_its_file() {
    let folder = Folder::new();
    folder.write("items/a.csv", "item\nx\ny\n");
    folder.write("items/a.json", r#"[{"item":1}]"#);
    let rows = joined(&folder, "key\na\n*\n", "items/{{ key }}.csv").await.unwrap();
    assert_eq!(rows, ["key=a|item=x", "key=a|item=y", "key=*|item=∅"]);
    assert_eq!(joined(&folder, "key\na\n", "items/{{ key }}.json").await.unwrap(), ["key=a|item=1"]);

    folder.write("items/b.csv", "item\n\"x");
    assert_says(joined(&folder, "key\nb\n", "items/{{ key }}.csv").await, &["not closed", "line 2"]);
}

#[tokio::test]
async fn a_value_cannot_leave_the_folder() {
    let folder = Folder::new();
    folder.write("outside.csv", "item\nx\n");
    folder.write("items/a/outside.csv", "item\nx\n");
    for (value, path) in [
        ("../outside", "items/{{ key }}.csv"),
        ("a/outside", "items/{{ key }}.csv"),
        ("..\\outside", "items/{{ key }}.csv"),
        ("..", "items/{{ key }}/outside.csv"),
        (".", "items/.{{ key }}/outside.csv"),
    ] {
        assert_says(joined(&folder, &format!("key\n{value}\n"), path).await, &["part of a file's name"]);
    }
}
