//! The time and memory that this process has used.

use std::fs;
use std::hint::black_box;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Elapsed time, and the CPU time of all threads in user and kernel mode.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    pub wall: Duration,
    pub cpu: Duration,
}

impl Usage {
    /// What the process has used so far.
    pub fn now() -> Self {
        Self {
            wall: read(ClockId::Monotonic),
            cpu: read(ClockId::ProcessCPUTime),
        }
    }

    /// Adds what it has used since `start`.
    pub fn add_since(&mut self, start: Self) {
        let now = Self::now();
        self.wall += now.wall - start.wall;
        self.cpu += now.cpu - start.cpu;
    }
}

fn read(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).expect("a positive time")
}

/// Spins on the thread's CPU clock, so that time spent preempted does not count as work.
pub(crate) fn compute(time: Duration) {
    let end = read(ClockId::ThreadCPUTime) + time;
    while read(ClockId::ThreadCPUTime) < end {
        // That clock takes a system call, so most of the time goes by between readings.
        for step in 0..1_000 {
            black_box(step);
        }
    }
}

/// The most resident memory that the process has had so far, in bytes.
pub(crate) fn peak_memory() -> u64 {
    peak_memory_of(std::process::id())
}

/// The same of any process.
pub fn peak_memory_of(process: u32) -> u64 {
    let status =
        fs::read_to_string(format!("/proc/{process}/status")).expect("the benchmarks need Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kib.expect("a VmHWM line") * 1024
}
