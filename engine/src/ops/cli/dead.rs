//! `dead`: works on the stores from this process, which subscribes to nothing.

use std::{
    io::{IsTerminal, stdin},
    time::Duration,
};

use callboard_core::one_line;
use clap::Subcommand;
use futures_util::TryStreamExt;
use serde_json::json;

use super::{
    Exit, Failure,
    output::{Output, PAGE, cell},
    progress::ProgressLine,
    runner::Runner,
};
use crate::{
    DeadLetters, ReplayOptions, RunningApp, Selection,
    app::{boot::Purpose, signals::Signals},
    ops::requests::{Filter, Pace},
};

#[derive(Subcommand)]
pub(super) enum Command {
    /// List letters: 50 at a time, or all with --json
    List(Filter),
    /// Show one letter, with its headers and payload
    Show {
        /// As `list` gives it
        id: String,
    },
    /// Run letters again in this process, each by the handler that gave up on it
    Replay {
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        pace: Pace,
    },
    /// Delete letters for good
    Purge {
        #[command(flatten)]
        filter: Filter,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Print whole letters as JSON, one a line
    Export(Filter),
}

impl Command {
    pub(super) async fn run<S: Send + Sync + 'static>(
        self,
        runner: Runner<S>,
    ) -> Result<Exit, Failure> {
        match self {
            Self::List(filter) => runner.run(Purpose::Inspect, filter.try_into()?, list).await,
            Self::Export(filter) => {
                runner
                    .run(Purpose::Inspect, filter.try_into()?, export)
                    .await
            }
            Self::Show { id } => runner.run(Purpose::Inspect, id, show).await,
            Self::Purge { filter, yes } => {
                runner
                    .run(Purpose::Inspect, (filter.try_into()?, yes), purge)
                    .await
            }
            Self::Replay { filter, pace } => {
                let options = ReplayOptions::from(pace);
                let purpose = if options.dry_run {
                    Purpose::Inspect
                } else {
                    Purpose::Replay
                };
                runner
                    .run(purpose, (filter.try_into()?, options), replay)
                    .await
            }
        }
    }
}

async fn list(app: &RunningApp, mut selection: Selection, output: Output) -> Result<Exit, Failure> {
    const COLUMNS: [&str; 6] = ["id", "time", "cause", "attempts", "subject", "error"];
    let is_paged = selection.limit.is_none() && !output.is_json;
    if is_paged {
        selection.limit = Some(PAGE as u64 + 1);
    }
    let letters = app.dead_letters().list(selection);
    let mut pages = letters.map_ok(|it| it.outline()).try_chunks(PAGE);
    let mut last = None;
    while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
        if output.is_json {
            output.json_lines(&page)?;
        } else if let Some(last) = last.as_ref().filter(|_| is_paged) {
            output.line(&format!(
                "There are more. For the next page, add: --after {last}"
            ))?;
        } else {
            let heads = last.is_none().then(|| COLUMNS.map(str::to_uppercase));
            let rows = page.iter().map(|letter| {
                COLUMNS.map(|column| match cell(&letter[column]) {
                    error if column == "error" => one_line(&error, 80),
                    other => other,
                })
            });
            output.table(heads.into_iter().chain(rows))?;
        }
        last = page.last().map(|letter| letter["id"].clone());
    }
    if last.is_none() && !output.is_json {
        output.line("No dead letters.")?;
    }
    Ok(Exit::Fine)
}

async fn export(app: &RunningApp, selection: Selection, output: Output) -> Result<Exit, Failure> {
    let mut letters = app.dead_letters().list(selection);
    while let Some(letter) = letters.recv().await? {
        output.json(&letter)?;
    }
    Ok(Exit::Fine)
}

async fn show(app: &RunningApp, id: String, output: Output) -> Result<Exit, Failure> {
    const FACTS: [&str; 9] = [
        "id",
        "subscription",
        "source",
        "subject",
        "position",
        "time",
        "cause",
        "attempts",
        "error",
    ];
    let letter = app.dead_letters().get(&id).await?;
    let letter = letter.ok_or_else(|| format!("there is no letter {id:?}"))?;
    if output.is_json {
        output.json(&letter)?;
        return Ok(Exit::Fine);
    }
    let (outline, message) = (letter.outline(), &letter.message);
    let facts = FACTS.map(|fact| [fact.to_owned(), cell(&outline[fact])]);
    let headers = message
        .headers
        .iter()
        .map(|(name, value)| ["header".into(), format!("{name}: {value}")]);
    output.table(facts.into_iter().chain(headers))?;
    output.line("")?;
    match str::from_utf8(&message.payload) {
        Ok(text) => text.split('\n').try_for_each(|line| output.line(line))?,
        Err(_) => output.line(&message.payload.escape_ascii().to_string())?,
    }
    Ok(Exit::Fine)
}

async fn total(letters: &DeadLetters, selection: &Selection) -> Result<u64, Failure> {
    Ok(letters
        .count(selection.clone())
        .await?
        .iter()
        .map(|it| it.count)
        .sum())
}

async fn purge(
    app: &RunningApp,
    (mut selection, yes): (Selection, bool),
    output: Output,
) -> Result<Exit, Failure> {
    let letters = app.dead_letters();
    if !yes {
        // Letters that come while the question is open have not been agreed to.
        selection
            .until
            .get_or_insert_with(std::time::SystemTime::now);
        let count = total(&letters, &selection).await?;
        selection.limit = Some(count);
        if count > 0 && !agrees(count)? {
            eprintln!("Nothing was deleted.");
            return Ok(Exit::NeedsAttention);
        }
    }
    let purged = letters.purge(selection).await?;
    match output.is_json {
        true => output.json(&json!({ "purged": purged }))?,
        false => output.line(&format!("Deleted: {purged}"))?,
    }
    Ok(Exit::Fine)
}

fn agrees(count: u64) -> Result<bool, Failure> {
    let letters = if count == 1 { "letter" } else { "letters" };
    eprint!("Delete {count} dead {letters} for good? [y/N] ");
    let mut answer = String::new();
    let is_unanswered = stdin().read_line(&mut answer)? == 0;
    if is_unanswered || !stdin().is_terminal() {
        eprintln!();
    }
    if is_unanswered {
        return Err(Failure::Usage(
            "there was no answer; to purge without one, add --yes".into(),
        ));
    }
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

async fn replay(
    app: &RunningApp,
    (selection, options): (Selection, ReplayOptions),
    output: Output,
) -> Result<Exit, Failure> {
    let (letters, is_dry) = (app.dead_letters(), options.dry_run);
    let progress = ProgressLine::new();
    let mut signals = Signals::listen()?;
    let (replay, mut is_stopping) = (letters.replay(selection, options), false);
    let report = loop {
        tokio::select! {
            report = replay.finished() => break report,
            () = signals.next() => match std::mem::replace(&mut is_stopping, true) {
                false => {
                    progress.clear();
                    eprintln!("Waiting for running calls. A second signal cancels them.");
                    replay.stop();
                }
                true => app.shutdown_now().await?,
            },
            () = tokio::time::sleep(Duration::from_millis(100)) => {
                let report = replay.report();
                progress.show(report.succeeded + report.failed, report.total, report.failed);
            }
        }
    };
    progress.clear();
    if let Some(error) = report.refusal {
        return Err(error.into());
    }
    if output.is_json {
        output.json(&report)?;
    } else {
        output.table(
            report
                .failures
                .iter()
                .map(|(id, error)| [id.clone(), error.clone()]),
        )?;
        let (good, bad) = (report.succeeded, report.failed);
        output.line(&match is_dry {
            true => format!("Dry run: {good} can be decoded, and {bad} cannot."),
            false => format!("{good} replayed and removed; {bad} failed again and kept."),
        })?;
        if let Some(cause) = &report.stopped {
            output.line(&format!("Stopped early: {cause}"))?;
        }
        if let Some(id) = &report.continue_after {
            output.line(&format!(
                "To go on behind the failures, add: --after {id:?}"
            ))?;
        }
    }
    Ok(Exit::fine_if(
        report.failed == 0 && report.stopped.is_none(),
    ))
}
