//! One workload, run by every contestant in turn.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result};
use common::{Job, Report, Source, Tuning};

use crate::Options;
use crate::contestant::Kind;
use crate::programs::Programs;
use crate::rig::{self, Rig};
use crate::tuning;
use crate::workload::Workload;

/// One contestant's runs of one workload.
pub struct Entry {
    pub kind: Kind,
    pub job: Job,
    pub reports: Vec<Report>,
}

pub struct Race {
    pub workload: Workload,
    pub entries: Vec<Entry>,
}

impl Race {
    pub fn run(workload: Workload, options: &Options, programs: &Programs) -> Result<Self> {
        let rig = Rig::start(&workload);
        let mut entries = entries(&workload, options, &rig.url());
        let mut filled = HashSet::new();
        for entry in &entries {
            if filled.insert(&entry.job.subject) {
                rig.fill(&entry.job, programs)?;
            }
        }

        // The JVM is slow until it has compiled the paths that a workload takes.
        let warm_ups = usize::from(workload.is_pulsar());
        let count = entries.len();
        for round in 0..warm_ups + options.runs.map_or(workload.runs, usize::from) {
            for turn in 0..count {
                // Each round starts with another contestant, so that none always follows the same.
                let entry = &mut entries[(round + turn) % count];
                let label = format!("{}, {}", workload.name, entry.kind.label(entry.job.tuning));
                let is_peer = entry.kind.is_peer();
                let mut run = |attempt| {
                    entry.job.subscription = format!("run-{round}-{turn}-{attempt}");
                    let command = || programs.command(entry.kind.package(), &entry.job);
                    rig.run(&entry.job, command).context(label.clone())
                };
                let report = match run(0) {
                    // RustStream at times repeats large messages, which must not end the whole run.
                    Err(error) if is_peer => {
                        eprintln!("{error:#}; trying once more");
                        run(1)?
                    }
                    result => result?,
                };
                eprintln!(
                    "{label}: {:.2?}, CPU {:.2?}",
                    report.usage.wall, report.usage.cpu
                );
                if round >= warm_ups {
                    entry.reports.push(report);
                }
            }
        }
        Ok(Self { workload, entries })
    }
}

fn entries(workload: &Workload, options: &Options, url: &str) -> Vec<Entry> {
    let mut entries = Vec::new();
    for &kind in (options.only.iter()).filter(|kind| workload.is_run_by(**kind)) {
        let tunings = match kind {
            Kind::Tuned if options.sweep => tuning::sweep(workload),
            Kind::Tuned => workload.tunings.clone(),
            _ => vec![Tuning::default()],
        };
        entries.extend(tunings.into_iter().map(|tuning| {
            // With more workers than the workload has, the peer is fast enough for all of it.
            let is_slow = kind.is_peer() && tuning.workers.is_none();
            let divisor = if is_slow { workload.peer_divisor } else { 1 };
            Entry {
                kind,
                job: job(workload, divisor, options.scale, url, tuning),
                reports: Vec::new(),
            }
        }));
    }
    entries
}

fn job(workload: &Workload, divisor: usize, scale: f64, url: &str, tuning: Tuning) -> Job {
    let messages = ((workload.messages / divisor) as f64 * scale).ceil() as usize;
    // Each size of backlog needs a stream or topic of its own, and Pulsar's workloads share a broker.
    let subject = match workload.source {
        Source::Pulsar { .. } => format!("{}-{messages}", workload.name),
        _ if divisor > 1 => "sample".to_owned(),
        _ => "orders".to_owned(),
    };
    Job {
        source: workload.source,
        task: workload.task,
        url: url.to_owned(),
        stream: subject.to_uppercase(),
        subject,
        subscription: String::new(),
        messages,
        body: workload.body,
        workers: workload.workers,
        work: workload.work,
        retry_delay: match workload.source {
            Source::CoreRetries => rig::retry_delay(messages),
            _ => Duration::ZERO,
        },
        tuning,
    }
}
