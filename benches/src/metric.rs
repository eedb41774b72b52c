//! The columns of the tables.

use common::Report;

use crate::race::Entry;

pub struct Metric {
    pub title: &'static str,
    /// The title of Callboard's advantage in this column.
    pub advantage: &'static str,
    pub decimals: usize,
    higher_is_better: bool,
    /// Takes a run and its number of messages.
    read: fn(&Report, f64) -> f64,
}

const THROUGHPUT: Metric = Metric {
    title: "Thousand messages/s",
    advantage: "Throughput",
    decimals: 0,
    higher_is_better: true,
    read: |run, messages| messages / run.usage.wall.as_secs_f64() / 1e3,
};
const CPU: Metric = Metric {
    title: "CPU ns/message",
    advantage: "Less CPU",
    decimals: 0,
    higher_is_better: false,
    read: |run, messages| run.usage.cpu.as_nanos() as f64 / messages,
};
const PEAK_MEMORY: Metric = Metric {
    title: "Peak MiB",
    advantage: "Less memory",
    decimals: 1,
    higher_is_better: false,
    read: |run, _| run.peak_memory as f64 / f64::from(1 << 20),
};
const PENDING_MEMORY: Metric = Metric {
    title: "Bytes/pending retry",
    advantage: "Less memory",
    decimals: 0,
    higher_is_better: false,
    read: |run, messages| run.peak_memory.saturating_sub(run.idle_memory) as f64 / messages,
};
const LATENESS: Metric = Metric {
    title: "p99 lateness ms",
    advantage: "Less lateness",
    decimals: 1,
    higher_is_better: false,
    read: |run, _| run.p99_lateness.as_secs_f64() * 1e3,
};

pub const FOR_CONSUMING: [Metric; 3] = [THROUGHPUT, CPU, PEAK_MEMORY];
pub const FOR_RETRYING: [Metric; 3] = [LATENESS, CPU, PENDING_MEMORY];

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

    fn sorted(&self, entry: &Entry) -> Vec<f64> {
        let read = |run| (self.read)(run, entry.job.messages as f64);
        let mut values: Vec<f64> = entry.reports.iter().map(read).collect();
        values.sort_by(f64::total_cmp);
        values
    }
}
