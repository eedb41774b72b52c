//! The runner's side of a contestant's process.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use common::Report;
use tempfile::TempDir;

/// For start-up. Once it is consuming, a contestant notices a stall by itself.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Consumer {
    process: Child,
    lines: Receiver<String>,
    _state: TempDir,
}

impl Consumer {
    /// Starts the process and waits until it has subscribed.
    pub fn start(mut command: Command) -> Result<Self> {
        let state = TempDir::with_prefix("callboard-bench-")?;
        let mut process = command
            .env("CALLBOARD_STATE_DIR", state.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(process.stdout.take().context("no output")?);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });

        let consumer = Self {
            process,
            lines,
            _state: state,
        };
        let ready = consumer.lines.recv_timeout(PATIENCE);
        ready.context("the consumer did not start")?;
        Ok(consumer)
    }

    /// Waits until `count` messages are handled: a multiple of 64, or all of them.
    pub fn wait_for(&mut self, count: usize) -> Result<()> {
        let input = self.process.stdin.as_mut().context("no input")?;
        input.write_all(format!("{count}\n").as_bytes())?;
        self.lines.recv().context("the consumer failed")?;
        Ok(())
    }

    /// Stops the consumer's clock and collects its report.
    pub fn finish(mut self) -> Result<Report> {
        drop(self.process.stdin.take());
        let report = self.lines.recv().context("the consumer failed")?;
        let status = self.process.wait()?;
        ensure!(status.success(), "the consumer ended with {status}");
        Ok(serde_json::from_str(&report)?)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        // These fail only if the process has already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
