//! `status`, `retry` and the end of `run`, for a staged job. The topic knows more than any one process.

use std::time::{Duration, UNIX_EPOCH};

use indicatif::HumanCount;
use mightyetl::staging::{Entities, MigrationStatus, Passage, Stage};
use mightyetl::{Error, Outcome, Pipeline, Result};
use serde::Serialize;

use super::console::{Console, print, time};
use super::{Ending, run};

const MOST_REASONS: usize = 10;
const STATUSES: [MigrationStatus; 5] = {
    use MigrationStatus::*;
    [Read, Transformed, TransformationFailed, Loaded, LoadingFailed]
};

#[derive(Serialize)]
struct View<'a> {
    name: &'a str,
    entities: u64,
    #[serde(flatten)]
    counts: &'a Entities,
}

/// Runs some stages, or all. `job` is the same pipeline, to ask the topic with afterwards.
pub async fn run(pipeline: Pipeline, stages: &[Stage], job: &Pipeline, console: &Console) -> Result<Ending> {
    let started = std::time::Instant::now();
    let (outcome, _) = run::attend(pipeline.stages(stages.iter().copied()), console).await?;
    let what = match stages {
        [stage] => format!("the {stage} stage of {}", job.name()),
        _ => job.name().into(),
    };
    let took = time(started.elapsed().as_secs_f64());
    match outcome {
        Outcome::Stopped => {
            console.say(format_args!("{what} stopped after {took}"));
            return Ok(Ending::Done);
        }
        Outcome::AlreadyFinished => {
            console.say(format_args!("{what} has already finished; `mightyetl run FILE --again` runs the job anew"));
        }
        _ => console.say(format_args!("{what} finished after {took}")),
    }
    conclude(job, stages, console).await
}

/// Shows the counts. A stage answers for the failures up to it, and not for those of later ones.
async fn conclude(job: &Pipeline, stages: &[Stage], console: &Console) -> Result<Ending> {
    let counts = job.entities().await?;
    let each = STATUSES.map(|status| format!("{} {status}", HumanCount(counts.count(status))));
    console.say(format_args!("entities: {}", each.join(", ")));
    let failed = match stages {
        [Stage::Extract] => counts.unparsed,
        [Stage::Transform] => counts.transformation_failed,
        _ => counts.failed(),
    };
    if failed == 0 {
        return Ok(Ending::Done);
    }
    console.say("`mightyetl status FILE` says why they failed, and `mightyetl retry FILE` sends them round again");
    Ok(Ending::WithRejects)
}

pub async fn retry(mut pipeline: Pipeline, send_only: bool, job: &Pipeline, console: &Console) -> Result<Ending> {
    let resent = pipeline.resend_failed().await?;
    let (transform, load) = (HumanCount(resent.to_transform), HumanCount(resent.to_load));
    console.say(format_args!("{} sent {transform} entities back to transform and {load} to load", job.name()));
    resent.unread.iter().for_each(|error| console.say(error));
    if send_only {
        return Ok(if resent.unread.is_some() { Ending::WithRejects } else { Ending::Done });
    }
    match run::attend(pipeline.stages(resent.stages), console).await? {
        (Outcome::Stopped, _) => Ok(Ending::Done),
        _ => conclude(job, &Stage::ALL, console).await,
    }
}

pub async fn status(pipeline: &Pipeline, json: bool) -> Result<()> {
    let counts = pipeline.entities().await?;
    if json {
        let view = View { name: pipeline.name(), entities: counts.total(), counts: &counts };
        return print(serde_json::to_string(&view).map_err(Error::fatal)?);
    }
    let ended: Vec<_> = counts.ended.iter().map(Stage::to_string).collect();
    let mut lines = vec![
        ("pipeline".into(), pipeline.name().to_owned()),
        ("stages ended".into(), if ended.is_empty() { "none".into() } else { ended.join(", ") }),
        ("entities".to_owned(), HumanCount(counts.total()).to_string()),
    ];
    for status in STATUSES {
        let mut count = HumanCount(counts.count(status)).to_string();
        if status == MigrationStatus::Loaded && counts.filtered > 0 {
            count += &format!(", of which the steps filtered {}", HumanCount(counts.filtered));
        }
        lines.push((status.to_string(), count));
        let failures: Vec<_> = counts.failures.iter().filter(|failure| failure.migration_status == status).collect();
        for failure in failures.iter().take(MOST_REASONS) {
            let (count, example) = (HumanCount(failure.entities), failure.example.escape_debug());
            lines.push((String::new(), format!("  {count} like {example}: {}", failure.reason)));
        }
        if failures.len() > MOST_REASONS {
            lines.push((String::new(), format!("  and {} more reasons", failures.len() - MOST_REASONS)));
        }
    }
    print(lines.iter().map(|(label, text)| format!("{label:<22} {text}")).collect::<Vec<_>>().join("\n"))
}

pub async fn history(pipeline: &Pipeline, id: &str, json: bool) -> Result<()> {
    let history = pipeline.history(id).await?;
    if history.is_empty() {
        return Err(Error::fatal("no entity has this id").with_remedy(
            "write it as the source does: a DN, a key's value, [\"a\",\"b\"] for two columns, or #7 without a key",
        ));
    }
    if json {
        return print(serde_json::json!({ "id": id, "history": history }));
    }
    let line = |passage: &Passage| {
        let when = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(passage.time_ms));
        let (number, attempt, status) = (passage.number, passage.attempt, passage.migration_status);
        let notes = [passage.at.as_deref(), passage.reason.as_deref(), passage.filtered.then_some("filtered")];
        let notes: String = notes.into_iter().flatten().map(|note| format!("  {note}")).collect();
        format!("{when}  record {number}  attempt {attempt}  {status}{notes}")
    };
    print(history.iter().map(line).collect::<Vec<_>>().join("\n"))
}
