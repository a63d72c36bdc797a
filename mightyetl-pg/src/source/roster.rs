//! Decides, from a survey, which tables are copied, streamed or left.

use std::collections::BTreeSet;

use mightyetl_core::copy::Stage;
use mightyetl_core::{Context, Result, TableName};

use super::catalog::{Definition, Survey};
use super::drift::{self, Footprint};
use super::ledger::{Entry, Ledger};
use super::preflight::Review;
use super::session::Session;
use super::{Mode, OnDrift};

/// Takes in new tables and requests for a copy, and leaves the tables that the user no longer lists.
///
/// None of this depends on how far the stream has got.
pub(super) fn admit(session: &Session, ledger: &mut Ledger, survey: &Survey, review: &Review, started_again: bool) {
    let mode = session.config.mode;
    let unlisted = ledger.tables.iter_mut().filter(|(name, _)| session.selection.rule_for(name).is_none());
    unlisted.for_each(|(_, entry)| entry.stage = Stage::Left);
    for (name, entry) in ledger.tables.iter_mut().filter(|(_, entry)| entry.stage != Stage::Left) {
        if entry.requests != requests(survey, name) {
            (entry.stage, entry.requests) = (Stage::Pending { wipe: true }, requests(survey, name));
        }
    }
    let current = ledger.tables.values().filter(|entry| entry.stage != Stage::Left);
    let taken: BTreeSet<u32> = current.map(|entry| entry.footprint.oid).collect();

    let readable = |table: &&Definition| review.is_ready(table) && (mode == Mode::Copy || table.published.is_some());
    for table in survey.tables.values().filter(readable) {
        let requests = requests(survey, &table.name);
        // Changes made between a table's creation and our seeing it are not in the stream, whatever the mode.
        let rule = session.selection.rules[table.rule].text();
        let created = ledger.header.as_ref().is_some_and(|header| header.patterns.iter().any(|known| known == rule));
        let start = |wipe| if mode != Mode::Follow || created { Stage::Pending { wipe } } else { Stage::Live };
        let stage = match ledger.tables.get(&table.name).map(|entry| &entry.stage) {
            // A renamed table streams under its old name until the stream reaches the rename.
            None | Some(Stage::Left) if taken.contains(&table.oid) => continue,
            None => start(started_again && ledger.header.is_none()),
            Some(Stage::Left) => start(true),
            Some(_) => continue,
        };
        // Until it is copied, a table keeps the footprint of what the targets have.
        let earlier =
            ledger.tables.get(&table.name).filter(|_| stage != Stage::Live).map(|entry| entry.footprint.clone());
        let (footprint, key) =
            (earlier.unwrap_or_else(|| Footprint::of(session, survey, table)), table.key_columns(mode).to_vec());
        ledger.tables.insert(table.name.clone(), Entry::new(table.name.clone(), stage, footprint, key, requests));
    }
}

/// Takes in the published tables as live, as the targets have their rows from the slot's earlier reader.
pub(super) fn take_over(session: &Session, ledger: &mut Ledger, survey: &Survey, review: &Review) {
    admit(session, ledger, survey, review, false);
    ledger.tables.values_mut().for_each(|entry| entry.stage = Stage::Live);
}

/// The tables whose every file is new, and which the stream has `truncated`.
pub(super) fn emptied(
    ledger: &Ledger,
    survey: &Survey,
    mut truncated: impl FnMut(&TableName) -> bool,
) -> BTreeSet<TableName> {
    let renewed = survey.tables.values().filter(|table| {
        let files = ledger.tables.get(&table.name).map(|entry| &entry.footprint.files);
        files.is_some_and(|files| table.leaves.iter().all(|leaf| files.get(&leaf.oid) != Some(&leaf.file)))
    });
    renewed.map(|table| table.name.clone()).filter(|name| truncated(name)).collect()
}

/// Compares each live table with how it was, and returns those that are gone.
///
/// The stream must have reached the survey, so that no change is cut off.
pub(super) async fn inspect(
    session: &Session,
    ledger: &mut Ledger,
    survey: &Survey,
    truncated: &BTreeSet<TableName>,
    pipeline: &Context,
) -> Result<Vec<TableName>> {
    let mut gone = Vec::new();
    for (name, entry) in ledger.tables.iter_mut().filter(|(_, entry)| entry.stage == Stage::Live) {
        let Some(table) = survey.tables.get(name).filter(|table| !survey.is_foreign() || table.published.is_some())
        else {
            tracing::warn!(
                pipeline = pipeline.name(),
                "{name} was dropped, renamed or unpublished, and is no longer read"
            );
            entry.stage = Stage::Left;
            gone.extend(Some(name.clone()).filter(|name| !survey.tables.contains_key(name)));
            continue;
        };
        // It is about to be published, or to be copied anyway.
        if table.published.is_none() || entry.requests != requests(survey, name) {
            continue;
        }
        let now = Footprint::of(session, survey, table);
        if let Some(cause) = entry.footprint.drift(&now, &session.sql, session, table, truncated.contains(name)).await?
        {
            let cause = format!("the log does not show all that happened to {name}: {cause}");
            match session.config.on_drift() {
                OnDrift::Stop => return Err(drift::stop(name, &cause)),
                OnDrift::Ignore => tracing::warn!(pipeline = pipeline.name(), "{cause}"),
                OnDrift::Copy => {
                    tracing::warn!(pipeline = pipeline.name(), "{cause}; copying it again");
                    entry.stage = Stage::Pending { wipe: true };
                    continue;
                }
            }
        }
        (entry.footprint, entry.key) = (now, table.key_columns(session.config.mode).to_vec());
    }
    Ok(gone)
}

fn requests(survey: &Survey, table: &TableName) -> u64 {
    let notes = survey.publication.as_ref().map(|publication| &publication.notes);
    notes.and_then(|notes| notes.copies.get(&table.to_string())).copied().unwrap_or(0)
}
