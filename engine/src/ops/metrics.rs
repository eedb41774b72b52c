//! Health in Prometheus's text format. It is written when asked for, so a handler pays nothing.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
};

use callboard_core::broker::PartitionHealth;

use crate::{
    Cause, Health, Histogram, RunningApp, Status, SubscriptionHealth,
    words::{kind_outcomes, outcomes},
};

type Reading = fn(&SubscriptionHealth) -> Option<f64>;

/// The metrics with one value for each subscription. A counter's name ends in `_total`.
#[rustfmt::skip]
const PLAIN: [(&str, &str, Reading); 20] = [
    ("received_total", "Deliveries, retries included.", |it| Some(it.counts.received as f64)),
    ("restarts_total", "Actors that died and were replaced.", |it| Some(it.counts.restarts as f64)),
    ("duplicates_total", "Repeats that dedupe skipped.", |it| Some(it.counts.duplicates as f64)),
    ("order_breaks_total", "Messages that could not keep their place in their key's order.", |it| Some(it.counts.order_breaks as f64)),
    ("unsettled", "Deliveries that are received and not settled.", |it| Some(it.unsettled as f64)),
    ("queued", "Messages in the mailbox.", |it| Some(it.queued as f64)),
    ("running", "Calls in progress.", |it| Some(it.running as f64)),
    ("parked", "Messages that wait for an earlier one of their key.", |it| Some(it.parked as f64)),
    ("pending_retries", "Core retries that wait for their time.", |it| Some(it.pending_retries as f64)),
    ("pending_letters", "Messages whose dead letter is not yet stored.", |it| Some(it.pending_letters as f64)),
    ("workers", "Calls that may run at once.", |it| Some(it.workers as f64)),
    ("mailbox_limit", "The mailbox's size, if one is set.", |it| Some(it.mailbox? as f64)),
    ("backlog", "Messages that wait at the broker.", |it| Some(it.backlog? as f64)),
    ("falling_behind_per_second", "While it is falling behind, by how many messages.", |it| it.falling_behind),
    ("catch_up_seconds", "While it is catching up, how long that should still take.", |it| Some(it.catches_up_in?.as_secs_f64())),
    ("partitions_here", "Partitions that this replica owns.", |it| partitions(it, |it| it.is_here)),
    ("partitions_without_owner", "Partitions that no replica owns.", |it| partitions(it, |it| it.owner.is_none())),
    ("oldest_call_seconds", "How long the oldest call has run.", |it| Some(it.oldest_running.unwrap_or_default().as_secs_f64())),
    ("ready", "1 while the broker serves the subscription.", |it| Some(u8::from(it.is_ready).into())),
    ("live", "0 once only a restart would help.", |it| Some(u8::from(it.is_live).into())),
];

fn partitions(it: &SubscriptionHealth, counts: fn(&&PartitionHealth) -> bool) -> Option<f64> {
    (!it.partitions.is_empty()).then(|| it.partitions.iter().filter(counts).count() as f64)
}

struct Page<'a> {
    text: String,
    health: &'a Health,
}

/// Writes the samples of one metric and subscription.
struct Samples<'a> {
    text: &'a mut String,
    name: &'a str,
    labels: String,
}

impl RunningApp {
    /// Its [`health`](Self::health) in Prometheus's text format.
    pub fn metrics(&self) -> String {
        render(&self.health())
    }
}

pub(crate) fn render(health: &Health) -> String {
    let mut page = Page {
        text: String::new(),
        health,
    };
    for (name, help, reading) in PLAIN {
        page.family(name, help, |it, samples| {
            if let Some(value) = reading(it) {
                samples.put("", "", value);
            }
        });
    }
    page.family(
        "settled_total",
        "Deliveries by how they ended.",
        |it, samples| {
            samples.by("outcome", outcomes(&it.counts));
        },
    );
    page.family("failures_total", "Attempts that failed.", |it, samples| {
        let counts = &it.counts;
        let (errors, panics) = (
            counts.failures - counts.crashes,
            counts.crashes - counts.timeouts,
        );
        samples.by(
            "cause",
            [
                ("error", errors),
                ("panic", panics),
                ("timeout", counts.timeouts),
            ],
        );
    });
    page.family(
        "dead_letters_total",
        "Dead letters that were stored.",
        |it, samples| {
            let count = |cause| it.dead_letters.get(cause).copied().unwrap_or(0);
            samples.by(
                "cause",
                Cause::ALL.iter().map(|cause| (cause, count(cause))),
            );
        },
    );
    page.family(
        "disconnects_total",
        "NATS connections that were lost.",
        |it, samples| samples.by("cause", it.disconnects.clone()),
    );
    page.family(
        "status",
        "1 for the status that the subscription has.",
        |it, samples| {
            samples.by(
                "status",
                Status::ALL
                    .iter()
                    .map(|status| (status, (*status == it.status).into())),
            );
        },
    );
    page.family(
        "handler_duration_seconds",
        "How long calls took.",
        |it, samples| {
            samples.histogram(&it.handler_time);
        },
    );
    page.family(
        "queue_duration_seconds",
        "How long messages waited in the mailbox.",
        |it, samples| {
            samples.histogram(&it.queue_time);
        },
    );
    page.family(
        "partition_lag",
        "Messages that are not done with, for each partition that this replica owns.",
        |it, samples| {
            let own = it.partitions.iter().filter(|it| it.is_here);
            samples.by("partition", own.map(|it| (it.partition, it.lag)));
        },
    );
    page.family(
        "kind_calls_total",
        "Where handlers share a subscription, each one's calls by how they ended.",
        |it, samples| {
            for kind in &it.kinds {
                samples
                    .of_kind(&kind.name)
                    .by("outcome", kind_outcomes(kind));
            }
        },
    );
    page.family(
        "kind_duration_seconds",
        "How long those calls took.",
        |it, samples| {
            for kind in &it.kinds {
                samples.of_kind(&kind.name).histogram(&kind.handler_time);
            }
        },
    );
    page.tasks();
    page.text
}

/// Start-up refuses a name with a line break.
fn label(label: &str, name: &str) -> String {
    let name = name.replace('\\', "\\\\").replace('"', "\\\"");
    format!("{label}=\"{name}\"")
}

impl Page<'_> {
    fn heading(&mut self, name: &str, help: &str) {
        let kind = match name {
            _ if name.ends_with("_total") => "counter",
            _ if name.ends_with("_duration_seconds") => "histogram",
            _ => "gauge",
        };
        let _ = writeln!(
            self.text,
            "# HELP callboard_{name} {help}\n# TYPE callboard_{name} {kind}"
        );
    }

    fn tasks(&mut self) {
        const COMMON: [(&str, &str); 3] = [
            ("task_ready", "1 while the task can do its work."),
            ("task_troubles", "Things that are wrong with it."),
            ("task_restarts_total", "Times that it was run again."),
        ];
        let mut families = BTreeMap::from(COMMON.map(|(name, help)| (name, (help, Vec::new()))));
        for it in &self.health.tasks {
            let values = [
                u8::from(it.is_ready).into(),
                it.causes.len() as f64,
                it.restarts as f64,
            ];
            let common = COMMON
                .into_iter()
                .zip(values)
                .map(|((name, help), value)| (name, help, value));
            let own = it.metrics.iter().map(|it| (it.name, it.help, it.value));
            for (name, help, value) in common.chain(own) {
                let (_, samples) = families.entry(name).or_insert((help, Vec::new()));
                samples.push((label("task", &it.name), value));
            }
        }
        for (name, (help, samples)) in families {
            self.heading(name, help);
            for (task, value) in samples {
                let _ = writeln!(self.text, "callboard_{name}{{{task}}} {value}");
            }
        }
    }

    fn family(&mut self, name: &str, help: &str, fill: impl Fn(&SubscriptionHealth, &mut Samples)) {
        self.heading(name, help);
        let text = &mut self.text;
        for it in &self.health.subscriptions {
            let labels = label("subscription", &it.name);
            fill(it, &mut Samples { text, name, labels });
        }
    }
}

impl Samples<'_> {
    fn of_kind(&mut self, kind: &str) -> Samples<'_> {
        Samples {
            labels: format!("{},{}", self.labels, label("kind", kind)),
            text: self.text,
            name: self.name,
        }
    }

    fn put(&mut self, suffix: &str, label: &str, value: impl Display) {
        let Self { text, name, labels } = self;
        let _ = writeln!(text, "callboard_{name}{suffix}{{{labels}{label}}} {value}");
    }

    fn by<T: Display>(&mut self, label: &str, counts: impl IntoIterator<Item = (T, u64)>) {
        for (value, count) in counts {
            self.put("", &format!(",{label}=\"{value}\""), count);
        }
    }

    fn histogram(&mut self, histogram: &Histogram) {
        let bounds = Histogram::BOUNDS
            .iter()
            .map(f64::to_string)
            .chain(["+Inf".into()]);
        let mut total = 0;
        for (bound, count) in bounds.zip(histogram.counts) {
            total += count;
            self.put("_bucket", &format!(",le=\"{bound}\""), total);
        }
        self.put("_sum", "", histogram.sum.as_secs_f64());
        self.put("_count", "", total);
    }
}
