//! Replay: a second subscription with the mount's handler and settings, fed from its letters.

mod entities;
mod feed;
mod run;

use std::num::NonZero;

use serde::Serialize;
use tokio::sync::watch;

use self::run::Run;
use super::{LetterError, Selection};
use crate::{dead_letters::stopped, mount::remote::Remote};

/// How many failures a report spells out.
const MAX_FAILURES_LISTED: usize = 100;

/// How a replay goes.
#[derive(Clone, Debug)]
pub struct ReplayOptions {
    /// Only decodes each letter as today's handler would. It calls none, and removes nothing.
    pub dry_run: bool,
    /// Letters a second, instead of the mount's rate limit.
    pub rate: Option<NonZero<u32>>,
    /// Runs of each letter, with the mount's backoff between them. The default is the mount's
    /// `max_attempts`, or one if it has none.
    pub attempts: Option<NonZero<u32>>,
    /// The replay stops once this many letters have failed again. The default is 25.
    pub max_failures: NonZero<u64>,
}

impl Default for ReplayOptions {
    fn default() -> Self {
        Self {
            dry_run: false,
            rate: None,
            attempts: None,
            max_failures: const { NonZero::new(25).unwrap() },
        }
    }
}

/// What a replay has done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ReplayReport {
    /// Whether letters are only decoded.
    pub dry_run: bool,
    /// How many letters are selected, once they have been counted.
    pub total: Option<u64>,
    /// Letters that were acknowledged and removed. In a dry run, those that decode.
    pub succeeded: u64,
    /// Letters that failed again, and stay in their store.
    pub failed: u64,
    /// The id and the new error of the first hundred of those.
    pub failures: Vec<(String, String)>,
    /// Why it ended before its last letter, if it did.
    pub stopped: Option<String>,
    /// If `max_failures` stopped it, the [`Selection::after`] that goes on behind those letters.
    pub continue_after: Option<String>,
    /// Whether it has ended.
    pub is_done: bool,
    /// What kept it from counting its letters, so that none was run.
    #[serde(skip)]
    pub(crate) refusal: Option<LetterError>,
}

/// A handle on a replay, which goes on if this is dropped.
#[derive(Clone)]
pub struct Replay {
    report: watch::Receiver<ReplayReport>,
    stop: watch::Sender<bool>,
}

impl Replay {
    pub(super) fn start(remote: &Remote, selection: Selection, options: ReplayOptions) -> Self {
        let report = watch::Sender::new(ReplayReport {
            dry_run: options.dry_run,
            ..ReplayReport::default()
        });
        let stop = watch::Sender::new(false);
        let replay = Self {
            report: report.subscribe(),
            stop: stop.clone(),
        };
        remote.spawn(async move |registry| {
            let run = Run {
                registry: &registry,
                options,
                report,
                stop,
                last_failure: Default::default(),
            };
            run.finish(&selection).await;
        });
        replay
    }

    /// How far it has come.
    pub fn report(&self) -> ReplayReport {
        let is_abandoned = self.report.has_changed().is_err();
        let mut report = self.report.borrow().clone();
        if is_abandoned && !report.is_done {
            report.end(Err(stopped()));
        }
        report
    }

    /// Starts no more letters. Running calls finish.
    pub fn stop(&self) {
        self.stop.send_replace(true);
    }

    /// Waits until it has ended.
    pub async fn finished(&self) -> ReplayReport {
        let _ = self.report.clone().wait_for(|it| it.is_done).await;
        self.report()
    }
}

impl ReplayReport {
    fn note(&mut self, id: String, result: Result<(), String>) {
        match result {
            Ok(()) => self.succeeded += 1,
            Err(error) => {
                self.failed += 1;
                if self.failures.len() < MAX_FAILURES_LISTED {
                    self.failures.push((id, error));
                }
            }
        }
        // More may have come since they were counted.
        self.total = self.total.max(Some(self.succeeded + self.failed));
    }

    fn end(&mut self, result: Result<(), LetterError>) {
        self.stopped = result.err().map(|error| error.to_string());
        self.is_done = true;
    }
}
