//! What the relay and the handlers' connections have seen, for health and metrics.

use std::time::{Duration, Instant};

use callboard_core::{Metric, TaskHealth, one_line};

/// The age from which a waiting message is a trouble.
const LATE: Duration = Duration::from_secs(30);
/// A handler that cannot begin tries again sooner than this.
const RECENT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Status {
    /// Why the relay cannot use the database.
    outage: Option<String>,
    /// Why a handler could not begin, and when.
    pub(crate) refusal: Option<(String, Instant)>,
    /// Why old inbox rows cannot be deleted.
    pub(crate) expiry_error: Option<String>,
    /// Why an orphaned session cannot be ended.
    pub(crate) orphan_error: Option<String>,
    pub(crate) backlog: Backlog,
    pub(crate) published: u64,
    pub(crate) failures: u64,
    pub(crate) expired: u64,
    pub(crate) resolved: u64,
}

/// The app's part of the outbox, over all replicas.
#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) rows: i64,
    pub(crate) lag: Duration,
    pub(crate) failing: i64,
    /// Of the oldest that fails.
    pub(crate) error: Option<String>,
}

impl Status {
    pub(crate) fn set_outage(&mut self, cause: Option<String>) {
        match (&self.outage, &cause) {
            (None, Some(cause)) => tracing::warn!(task = "postgres", "{cause}"),
            (Some(cause), None) => tracing::info!(task = "postgres", "over: {cause}"),
            _ => {}
        }
        self.outage = cause;
    }

    /// Whether handlers cannot begin just now.
    pub(crate) fn is_refusing(&self) -> bool {
        self.refusal
            .as_ref()
            .is_some_and(|it| it.1.elapsed() < RECENT)
    }

    pub(crate) fn report(&self, health: &mut TaskHealth) {
        let Backlog {
            rows,
            lag,
            failing,
            error,
        } = &self.backlog;
        let refusal = self.refusal.as_ref().filter(|_| self.is_refusing());
        let away = (self.outage.clone())
            .or_else(|| Some(format!("handlers wait for the database: {}", refusal?.0)));
        health.is_ready = self.outage.is_none();
        let waiting = match error {
            Some(error) => Some(format!(
                "{failing} messages of the outbox are not published, and hold up their keys; {error}"
            )),
            None => (*lag >= LATE).then(|| {
                format!(
                    "{rows} messages wait in the outbox, the oldest for {} s",
                    lag.as_secs()
                )
            }),
        };
        let causes = [
            away,
            waiting,
            self.expiry_error.clone(),
            self.orphan_error.clone(),
        ]
        .into_iter()
        .flatten();
        health.causes.extend(causes.map(|it| one_line(&it, 1024)));
        #[rustfmt::skip]
        let metrics = [
            ("outbox_backlog", "Messages that wait in the outbox, counted up to 100,000.", *rows as f64),
            ("outbox_lag_seconds", "The age of the oldest of them.", lag.as_secs_f64()),
            ("outbox_failing", "Those of them that a broker has not taken.", *failing as f64),
            ("outbox_published_total", "Messages that this replica has relayed.", self.published as f64),
            ("outbox_failures_total", "Its tries that failed.", self.failures as f64),
            ("inbox_expired_total", "Old inbox rows that it has deleted.", self.expired as f64),
            ("commits_resolved_total", "Commits that got no answer, and were looked up.", self.resolved as f64),
        ];
        (health.metrics).extend(metrics.map(|(name, help, value)| Metric { name, help, value }));
    }
}
