//! The columns of the tables.

use common::{Report, Source, Task};

use crate::race::Entry;
use crate::workload::Workload;

pub struct Metric {
    pub title: &'static str,
    /// The title of Callboard's advantage in this column.
    pub advantage: &'static str,
    higher_is_better: bool,
    /// Takes a run and its number of messages.
    read: fn(&Report, f64) -> f64,
}

const THROUGHPUT: Metric = Metric {
    title: "Thousand/s",
    advantage: "Throughput",
    higher_is_better: true,
    read: |run, messages| messages / run.usage.wall.as_secs_f64() / 1e3,
};
const CPU: Metric = Metric {
    title: "CPU ns",
    advantage: "Less CPU",
    higher_is_better: false,
    read: |run, messages| run.usage.cpu.as_nanos() as f64 / messages,
};
const PEAK_MEMORY: Metric = Metric {
    title: "Peak MiB",
    advantage: "Less memory",
    higher_is_better: false,
    read: |run, _| run.peak_memory as f64 / f64::from(1 << 20),
};
const PENDING_MEMORY: Metric = Metric {
    title: "Bytes/pending retry",
    advantage: "Less memory",
    higher_is_better: false,
    read: |run, messages| run.peak_memory.saturating_sub(run.idle_memory) as f64 / messages,
};
const LATENESS: Metric = Metric {
    title: "p99 lateness ms",
    advantage: "Less lateness",
    higher_is_better: false,
    read: |run, _| run.p99_lateness.as_secs_f64() * 1e3,
};
const P50: Metric = Metric {
    title: "p50 µs",
    advantage: "Less p50",
    higher_is_better: false,
    read: |run, _| run.p50_round_trip.as_secs_f64() * 1e6,
};
const P99: Metric = Metric {
    title: "p99 µs",
    advantage: "Less p99",
    higher_is_better: false,
    read: |run, _| run.p99_round_trip.as_secs_f64() * 1e6,
};
const START_UP: Metric = Metric {
    title: "Start-up ms",
    advantage: "Faster start-up",
    higher_is_better: false,
    read: |run, _| run.start_up.as_secs_f64() * 1e3,
};
const RESTORE: Metric = Metric {
    title: "Restore ms",
    advantage: "Faster restore",
    ..START_UP
};
const IDLE_CPU: Metric = Metric {
    title: "Idle CPU µs/s",
    advantage: "Less idle CPU",
    higher_is_better: false,
    read: |run, _| run.idle_usage.cpu.div_duration_f64(run.idle_usage.wall) * 1e6,
};

/// What is measured of each sort of workload.
pub const COLUMNS: [[Metric; 3]; 5] = [
    [THROUGHPUT, CPU, PEAK_MEMORY],
    [LATENESS, CPU, PENDING_MEMORY],
    [P50, P99, CPU],
    [START_UP, IDLE_CPU, PEAK_MEMORY],
    [RESTORE, THROUGHPUT, PEAK_MEMORY],
];

/// Which of the [`COLUMNS`] a workload has.
pub fn columns_of(workload: &Workload) -> usize {
    match (workload.source, workload.task) {
        (Source::CoreRetries, _) => 1,
        (Source::Core, Task::Reply) => 2,
        (_, Task::Idle) => 3,
        _ if workload.sharing.is_live => 2,
        _ if workload.sharing.restores => 4,
        _ => 0,
    }
}

impl Metric {
    pub fn median(&self, entry: &Entry) -> f64 {
        let values = self.sorted(entry);
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    }

    /// The distance from the lowest run to the highest, as a share of the median.
    pub fn spread(&self, entry: &Entry) -> f64 {
        let values = self.sorted(entry);
        (values[values.len() - 1] - values[0]) / self.median(entry)
    }

    /// How many times better `ours` is than `theirs`.
    pub fn ratio(&self, ours: &Entry, theirs: &Entry) -> f64 {
        let ratio = self.median(ours) / self.median(theirs);
        if self.higher_is_better {
            ratio
        } else {
            ratio.recip()
        }
    }

    pub fn best<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> Option<&'a Entry> {
        entries.max_by(|a, b| self.ratio(a, b).total_cmp(&1.0))
    }

    fn sorted(&self, entry: &Entry) -> Vec<f64> {
        let read = |run| (self.read)(run, entry.job.messages as f64);
        let mut values: Vec<f64> = entry.reports.iter().map(read).collect();
        values.sort_by(f64::total_cmp);
        values
    }
}
