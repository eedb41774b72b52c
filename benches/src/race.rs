//! One workload, run by every contestant in turn.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result};
use common::{Job, Keys, Report, Source, Tuning};

use crate::Options;
use crate::contestant::Kind;
use crate::programs::Programs;
use crate::rig::{self, KafkaRig, Rig};
use crate::tuning;
use crate::workload::Workload;

/// One contestant's runs of one workload.
pub struct Entry {
    pub kind: Kind,
    pub job: Job,
    pub reports: Vec<Report>,
}

pub struct Race<'a> {
    pub workload: &'a Workload,
    pub entries: Vec<Entry>,
}

impl<'a> Race<'a> {
    pub fn run(workload: &'a Workload, options: &Options, programs: &Programs) -> Result<Self> {
        let rig = Rig::start(workload);
        let mut entries = entries(workload, options, &rig.url());
        let (mut filled, mut kafka) = (HashSet::new(), None);
        for entry in &entries {
            if entry.kind.is_kafka() && kafka.is_none() {
                kafka = Some(KafkaRig::start(&entry.job)?);
            } else if !entry.kind.is_kafka() && filled.insert(&entry.job.subject) {
                rig.fill(&entry.job, programs)?;
            }
        }

        // The JVM is slow until it has compiled the paths that a workload takes.
        let warm_ups = usize::from(workload.is_pulsar() || kafka.is_some());
        let count = entries.len();
        for round in 0..warm_ups + options.runs.map_or(workload.runs, usize::from) {
            for turn in 0..count {
                // Each round starts with another contestant, so that none always follows the same.
                let entry = &mut entries[(round + turn) % count];
                if round < warm_ups && !workload.is_pulsar() && !entry.kind.is_kafka() {
                    continue;
                }
                let label = format!("{}, {}", workload.name, entry.kind.label(entry.job.tuning));
                let is_peer = entry.kind.is_peer();
                let mut run = |attempt| {
                    entry.job.subscription = format!("run-{round}-{turn}-{attempt}");
                    let report = match (entry.kind.package(), &mut kafka) {
                        (Some(package), _) => {
                            let command = || programs.command(package, &entry.job);
                            rig.run(&entry.job, entry.kind, command)
                        }
                        (None, kafka) => kafka
                            .as_mut()
                            .context("no Kafka")?
                            .run(&entry.job, entry.kind),
                    };
                    report.context(label.clone())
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
            Kind::KafkaTuned if options.sweep => vec![Tuning::default(), tuning::threads(2)],
            _ => vec![Tuning::default()],
        };
        entries.extend(tunings.into_iter().map(|tuning| {
            // With more workers than the workload has, the peer is fast enough for all of it.
            let is_slow = kind.is_peer() && tuning.workers.is_none() && !tuning.ignores_keys;
            let divisor = if is_slow { workload.peer_divisor } else { 1 };
            Entry {
                kind,
                job: job(workload, kind, divisor, options.scale, url, tuning),
                reports: Vec::new(),
            }
        }));
    }
    entries
}

fn job(
    workload: &Workload,
    kind: Kind,
    divisor: usize,
    scale: f64,
    url: &str,
    tuning: Tuning,
) -> Job {
    let messages = ((workload.messages / divisor) as f64 * scale).ceil() as usize;
    // RustStream reads a key from its header alone.
    let needs_header = kind.is_peer() && !tuning.ignores_keys;
    let keys = workload.keys.map(|keys| Keys {
        is_in_subject: keys.is_in_subject && !needs_header,
        ..keys
    });
    // Each size of backlog needs a stream or topic of its own, and Pulsar's workloads share a broker.
    let subject = match workload.source {
        Source::Pulsar { .. } => format!("{}-{messages}", workload.name),
        _ if keys != workload.keys => "keyed".to_owned(),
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
        // Slices are fastest with one worker.
        workers: if tuning.ignores_keys {
            1
        } else {
            workload.workers
        },
        work: workload.work,
        retry_delay: match workload.source {
            Source::CoreRetries => rig::retry_delay(messages),
            _ => Duration::ZERO,
        },
        tuning,
        keys,
        sharing: workload.sharing,
    }
}
