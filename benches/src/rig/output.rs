//! Checking what a contestant sends.

use anyhow::{Context, Result, ensure};
use common::Job;

/// Fails unless `next` gives each of the job's numbers once, and in order if there is one worker.
pub fn check(job: &Job, mut next: impl FnMut(usize) -> Result<usize>) -> Result<()> {
    let in_order = job.tuning.workers.unwrap_or(job.workers) == 1;
    let mut seen = vec![false; job.messages];
    for place in 0..job.messages {
        let number = next(place).with_context(|| format!("only {place} messages were sent"))?;
        ensure!(
            !in_order || number == place,
            "message {number} was sent in place of {place}"
        );
        ensure!(
            seen.get(number) == Some(&false),
            "message {number} was one too many"
        );
        seen[number] = true;
    }
    Ok(())
}
