//! The time and memory that this process has used.

use std::fs;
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
    pub(crate) fn now() -> Self {
        let read = |clock| Duration::try_from(clock_gettime(clock)).expect("a positive time");
        Self {
            wall: read(ClockId::Monotonic),
            cpu: read(ClockId::ProcessCPUTime),
        }
    }

    pub(crate) fn add_since(&mut self, start: Self) {
        let now = Self::now();
        self.wall += now.wall - start.wall;
        self.cpu += now.cpu - start.cpu;
    }
}

/// The most resident memory that the process has had so far, in bytes.
pub(crate) fn peak_memory() -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("the benchmarks need Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kib.expect("a VmHWM line") * 1024
}
