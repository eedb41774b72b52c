//! `entity`: works on the partitions' logs from this process, so no replica needs to run.

use std::{
    fs,
    io::{Read, stdin},
    num::NonZero,
    path::{Path, PathBuf},
};

use base64::prelude::*;
use callboard_core::one_line;
use clap::Subcommand;
use serde_json::json;

use super::{
    Exit, Failure,
    output::{Output, PAGE, cell},
    runner::Runner,
};
use crate::{
    Entities, Error, ErrorKind, RunningApp,
    app::boot::Purpose,
    entity::Import,
    ops::entities::{Line, read_export},
};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show one entity's committed state, and its reminders
    Show {
        /// The subscription's name
        subscription: String,
        /// The entity's key. A tuple's parts are joined by dots
        #[arg(allow_negative_numbers = true)]
        key: String,
        /// The key is bytes, given in base64
        #[arg(long)]
        base64: bool,
    },
    /// List entities: the first 50, or all with --json
    List {
        /// The subscription's name
        subscription: String,
        /// Only those whose key begins with this
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        prefix: String,
        /// No more than this many
        #[arg(long, value_name = "COUNT")]
        limit: Option<NonZero<usize>>,
    },
    /// Print every entity with its reminders as JSON, one a line, and their position in the source
    Export {
        /// The subscription's name
        subscription: String,
    },
    /// Add the entities of an export. A new subscription then goes on from their position
    Import {
        /// The subscription's name
        subscription: String,
        /// The export, or - for standard input
        file: PathBuf,
        /// Overwrite the entities that exist, for good
        #[arg(long)]
        replace: bool,
        /// Leave the position aside: whatever the subscription has yet to read is applied on top
        #[arg(long)]
        states_only: bool,
    },
}

impl Command {
    pub(super) async fn run<S: Send + Sync + 'static>(
        self,
        runner: Runner<S>,
    ) -> Result<Exit, Failure> {
        runner.run(Purpose::Inspect, self, work).await
    }
}

async fn work(app: &RunningApp, command: Command, output: Output) -> Result<Exit, Failure> {
    let (Command::Show { subscription, .. }
    | Command::List { subscription, .. }
    | Command::Export { subscription }
    | Command::Import { subscription, .. }) = &command;
    let entities = app.entities(subscription);
    let partitions = async || entities.partitions().await.map_err(as_usage);
    match command {
        Command::Show { key, base64, .. } => {
            partitions().await?;
            show(&entities, &key, base64, output).await?;
        }
        Command::List { prefix, limit, .. } => {
            list(&entities, partitions().await?, &prefix, limit, output).await?;
        }
        Command::Export { .. } => export(&entities).await?,
        Command::Import {
            file,
            replace,
            states_only,
            ..
        } => {
            partitions().await?;
            let all = Import {
                replace,
                states_only,
                ..read(&file)?
            };
            return import(&entities, all, output).await;
        }
    }
    Ok(Exit::Fine)
}

/// For an error before anything was read, as from a wrong name.
fn as_usage(error: Error) -> Failure {
    match &error {
        Error::Entity(it) if it.kind() == ErrorKind::Invalid => Failure::Usage(error.to_string()),
        _ => error.into(),
    }
}

/// A position follows its entities, so that an export which is cut short lacks one.
async fn export(entities: &Entities) -> Result<(), Failure> {
    let output = Output { is_json: true };
    let exported = entities.export(|entities, position| {
        let mut lines = (entities.iter().map(Line::from)).chain([Line::from(&position)]);
        Ok(lines.try_for_each(|it| output.json(&it))?)
    });
    exported.await
}

async fn show(
    entities: &Entities,
    key: &str,
    is_base64: bool,
    output: Output,
) -> Result<(), Failure> {
    let bytes = match is_base64 {
        true => BASE64_STANDARD.decode(key),
        false => Ok(key.into()),
    };
    let bytes = bytes.map_err(|it| Failure::Usage(format!("the key is not base64: {it}")))?;
    let entity = entities.get(bytes).await?;
    let line =
        Line::from(&entity.ok_or_else(|| format!("there is no entity with the key {key:?}"))?);
    if output.is_json {
        return Ok(output.json(&line)?);
    }
    (line.state_text(true).lines()).try_for_each(|it| output.line(it))?;
    for it in line.reminders.iter().map(|it| json!(it)) {
        let payload = it.get("payload").unwrap_or(&it["payload_base64"]);
        let [name, due, payload] = [&it["name"], &it["due"], payload].map(cell);
        output.line(&format!(
            "Reminder {name:?} at {due}: {}",
            one_line(&payload, 200)
        ))?;
    }
    Ok(())
}

/// It holds one partition at a time.
async fn list(
    entities: &Entities,
    partitions: u32,
    prefix: &str,
    limit: Option<NonZero<usize>>,
    output: Output,
) -> Result<(), Failure> {
    let default = if output.is_json { usize::MAX } else { PAGE };
    let mut left = limit.map_or(default, NonZero::get);
    let mut rows = vec![["KEY", "PARTITION", "REMINDERS", "STATE"].map(String::from)];
    let mut has_more = false;
    for partition in 0..partitions {
        let mut found = entities.list(partition).await?;
        found.retain(|it| it.key.starts_with(prefix.as_bytes()));
        let lines = found.iter().take(left).map(Line::from);
        match output.is_json {
            true => output.json_lines(lines)?,
            false => rows.extend(lines.map(|line| {
                [
                    line.key_text(),
                    partition.to_string(),
                    line.reminders.len().to_string(),
                    one_line(&line.state_text(false), 80),
                ]
            })),
        }
        has_more = found.len() > left;
        if has_more {
            break;
        }
        left -= found.len();
    }
    match rows.len() {
        _ if output.is_json => return Ok(()),
        1 => output.line("No entities.")?,
        _ => output.table(rows)?,
    }
    if has_more {
        output.line("There are more. Add --prefix, --limit or --json.")?;
    }
    Ok(())
}

fn read(file: &Path) -> Result<Import, String> {
    let mut bytes = Vec::new();
    let read = match file == "-" {
        true => stdin().read_to_end(&mut bytes),
        false => fs::File::open(file).and_then(|mut it| it.read_to_end(&mut bytes)),
    };
    let entities = read
        .map_err(|it| it.to_string())
        .and_then(|_| read_export(&bytes));
    entities.map_err(|it| format!("nothing is imported from {file:?}: {it}"))
}

async fn import(entities: &Entities, all: Import, output: Output) -> Result<Exit, Failure> {
    let (count, replace) = (all.entities.len(), all.replace);
    let is_empty = count == 0 && all.positions.is_empty();
    let added = entities.import_with(all).await?;
    let (replaced, skipped) = if replace {
        (count - added, 0)
    } else {
        (0, count - added)
    };
    if output.is_json {
        output.json(&json!({ "added": added, "replaced": replaced, "skipped": skipped }))?;
    } else {
        output.line(&format!(
            "Added: {added}. Replaced: {replaced}. Skipped: {skipped}."
        ))?;
        if is_empty {
            output.line("The file has no entities. A failed export leaves such a file too.")?;
        } else if skipped > 0 {
            output.line("Those exist already. To overwrite them, add --replace.")?;
        }
    }
    Ok(Exit::fine_if(!is_empty && skipped == 0))
}
