//! Readies the targets to take over from a source that is no longer written to.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::{Activity, Cutover, Ends, SourceProof, connect_source};
use crate::engine::Engine;
use crate::steps::{Carried, carried};
use crate::{Error, Offset, Phase, Result, TableName};

/// How long the tables must be left alone before anything is done.
const QUIET: Duration = Duration::from_secs(1);
const STOP_WRITES: &str = "stop whatever writes to the source, and run `mightyetl cutover FILE` again";

type Activities = BTreeMap<TableName, Activity>;

pub(crate) async fn cutover(mut engine: Engine) -> Result<Cutover> {
    let (context, outlets) = (engine.context.clone(), engine.outlets.clone());
    let lock_outlets = || join_all(outlets.iter().map(|outlet| outlet.lock()));
    let mut cutover = Cutover::default();

    let (quiet, quiet_from, is_running) = {
        let locked = lock_outlets().await;
        let outlets = locked.iter().map(|outlet| &**outlet).collect();
        let Ends { source, .. } = Ends::connect(&context, engine.source.as_ref(), &engine.transforms, outlets).await?;
        let first = activities(source.as_ref()).await?;
        tokio::time::sleep(QUIET).await;
        cutover.obstacles = writes(&first, &activities(source.as_ref()).await?, "writes have not stopped");
        if !cutover.obstacles.is_empty() {
            return Ok(cutover);
        }
        (first, source.position().await?, source.is_running().await?)
    };
    cutover.done.push("writes to the source have stopped".into());

    if !is_running {
        run_until_caught_up(&mut engine).await?;
    }
    let locked = lock_outlets().await;
    let outlets = locked.iter().map(|outlet| &**outlet).collect();
    let ends = Ends::connect(&context, engine.source.as_ref(), &engine.transforms, outlets).await?;
    if let Err(error) = drain(&ends, quiet_from).await {
        cutover.obstacles.push(error);
        return Ok(cutover);
    }
    cutover.done.push("the targets have every change".into());

    prepare(&ends, &quiet, &mut cutover).await?;
    let verification = ends.verify(false, Some(quiet_from)).await?;
    let source = connect_source(&context, engine.source.as_ref()).await?;
    let mut late = writes(&quiet, &activities(source.as_ref()).await?, "there were writes during the cutover");
    if late.is_empty() && source.catalog().tables != ends.tables() {
        late.push(Error::fatal("the source's tables were altered during the cutover").with_remedy(STOP_WRITES));
    }
    // Late writes pass for differences.
    if late.is_empty() {
        let unproven = verification.tables.iter().filter(|table| !table.passed() || table.unsettled > 0);
        cutover.obstacles.extend(unproven.map(|table| {
            let error = table.problem.clone().unwrap_or_else(|| {
                Error::fatal(format!("{} is not equal to the source", table.target)).with_remedy(match table.rejected {
                    0 => "mend it with `mightyetl verify FILE --repair`, while the pipeline runs",
                    _ => "correct or filter the rejected rows, and mend it with `mightyetl verify FILE --repair`",
                })
            });
            error.in_table(&table.table)
        }));
        cutover.verification = Some(verification);
    }
    cutover.obstacles.extend(late);
    Ok(cutover)
}

async fn activities(source: &dyn SourceProof) -> Result<Activities> {
    let mut activities = Activities::new();
    for table in &source.catalog().tables {
        let activity = async { source.rows(table).await?.activity().await }.await;
        activities.insert(table.name.clone(), activity.map_err(|error| error.in_table(&table.name))?);
    }
    Ok(activities)
}

fn writes(before: &Activities, now: &Activities, cause: &str) -> Vec<Error> {
    let written = now.iter().filter_map(|(table, activity)| {
        let error = match activity.open_writers {
            0 if before.get(table) == Some(activity) => return None,
            0 => Error::fatal(cause),
            _ => Error::fatal(format!("{cause}: a transaction that has written is still open")),
        };
        Some(error.in_table(table).with_remedy(STOP_WRITES))
    });
    written.collect()
}

/// Gives way if another instance has become active in the meantime.
async fn run_until_caught_up(engine: &mut Engine) -> Result<()> {
    (engine.until_caught_up, engine.again) = (true, false);
    let (mut status, stop) = (engine.context.status.subscribe(), engine.stop.clone());
    let give_way = async {
        _ = status.wait_for(|status| status.phase == Phase::Standby).await;
        stop.send_replace(true);
        std::future::pending().await
    };
    tokio::select! {
        outcome = Box::pin(engine.run()) => outcome.map(drop),
        () = give_way => Ok(()),
    }
}

async fn drain(ends: &Ends<'_>, position: Offset) -> Result<()> {
    let mut outlets: Vec<_> = ends.readable.iter().map(|(outlet, _)| *outlet).collect();
    for outlet in &ends.unreadable {
        outlets.extend(outlet.peek(ends.context).await?.map(|_| *outlet));
    }
    for outlet in outlets {
        ends.lag(outlet, Some(position)).catch_up(ends.tables()).await?;
    }
    Ok(())
}

/// Numbering comes second, as completing a table may be what gives a column its sequence.
async fn prepare(ends: &Ends<'_>, quiet: &Activities, cutover: &mut Cutover) -> Result<()> {
    let Carried { tables, left_out } = carried(ends.source.catalog(), ends.steps);
    cutover.left_out = left_out;
    for (outlet, target) in &ends.readable {
        let mut steps = target.complete(&tables).await?;
        for route in &ends.routes {
            let (table, Some(activity)) = (&route.result, quiet.get(&route.source.name)) else { continue };
            for (column, &next) in &activity.next_numbers {
                let Some(index) = route.numbered(column) else { continue };
                let column = &table.columns[index].name;
                steps.push(match async { target.rows(table).await?.number_from(index, next).await }.await {
                    Ok(next) => Ok(format!("{}.{column} goes on at {next}", table.name)),
                    Err(error) => Err(error.in_table(&table.name).in_column(column)),
                });
            }
        }
        for step in steps {
            match step {
                Ok(line) => cutover.done.push(format!("{}: {line}", outlet.name)),
                Err(error) => cutover.obstacles.push(error.context(&outlet.name)),
            }
        }
    }
    Ok(())
}
