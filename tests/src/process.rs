use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, ExitStatus},
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

use crate::eventually;

/// A child process, killed when dropped, with its output and errors as one list of lines.
pub struct Process {
    child: Child,
    lines: Arc<Mutex<Vec<String>>>,
    reader: Option<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(program: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let (output, input) = std::io::pipe().unwrap();
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env_remove("RUST_LOG")
            .envs(variables.iter().copied());
        let child = command
            .stdout(input.try_clone().unwrap())
            .stderr(input)
            .spawn()
            .unwrap();
        let lines = Arc::<Mutex<Vec<String>>>::default();
        let sink = lines.clone();
        let reader = thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| sink.lock().push(line));
        });
        Self {
            child,
            lines,
            reader: Some(reader),
        }
    }

    /// Spawns a Callboard service, and waits until it has started.
    pub async fn service(program: &str, variables: &[(&str, &str)]) -> Self {
        let process = Self::spawn(program, &[], variables);
        process.line(&["started", "subscriptions="]).await;
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The most memory that it has had, in bytes. Linux only.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let (_, rest) = status.split_once("VmHWM:").unwrap();
        1024 * rest
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    }

    pub fn lines(&self) -> Vec<String> {
        self.lines.lock().clone()
    }

    /// The lines since the last call.
    pub fn take_lines(&self) -> Vec<String> {
        std::mem::take(&mut self.lines.lock())
    }

    /// Waits for `count` lines that have all of `parts`.
    pub async fn lines_with(&self, count: usize, parts: &[&str]) -> Vec<String> {
        eventually(async || {
            let mut found = self.lines();
            found.retain(|line| parts.iter().all(|part| line.contains(part)));
            if found.len() >= count {
                Ok(found)
            } else {
                Err(format!("not {count} of {parts:?} in {:#?}", self.lines()))
            }
        })
        .await
    }

    pub async fn line(&self, parts: &[&str]) -> String {
        self.lines_with(1, parts).await.remove(0)
    }

    /// Sends a signal such as `TERM`.
    pub fn signal(&self, signal: &str) {
        let command = format!("kill -{signal} {}", self.pid());
        assert!(
            Command::new("sh")
                .args(["-c", &command])
                .status()
                .unwrap()
                .success()
        );
    }

    /// How it ended, if it has. All its lines are there by then.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap()?;
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        Some(status)
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually(async || {
            self.ended()
                .ok_or_else(|| format!("still running: {:#?}", self.lines()))
        })
        .await
    }

    /// Sends SIGTERM, and asserts a clean exit.
    pub async fn terminate(&mut self) {
        self.signal("TERM");
        assert!(self.exit().await.success(), "{:#?}", self.lines());
    }
}

/// Starts the service again after each death until `goal` is reached. Returns the number of deaths,
/// and all that it printed.
pub async fn outlast(start: impl Fn() -> Process, goal: impl Future) -> (usize, Vec<String>) {
    let mut goal = std::pin::pin!(goal);
    let mut lines = Vec::new();
    for deaths in 0..20 {
        let mut service = start();
        let survives = tokio::select! {
            _ = &mut goal => true,
            _ = service.exit() => false,
        };
        if survives {
            service.signal("KILL");
        }
        service.exit().await;
        lines.extend(service.lines());
        if survives {
            return (deaths, lines);
        }
    }
    panic!("it still dies: {lines:#?}")
}

/// Starts the service again after each death, until it has done every job below `count` but
/// `killer`. Returns all that it printed.
pub async fn outlast_killer(start: impl Fn() -> Process, count: u64, killer: u64) -> Vec<String> {
    let mut lines = Vec::new();
    for _ in 0..8 {
        let mut service = start();
        let survives = eventually(async || {
            let (has_ended, all) = (
                service.ended().is_some(),
                [lines.clone(), service.lines()].concat(),
            );
            match (0..count).all(|id| id == killer || all.contains(&format!("done {id}"))) {
                false if !has_ended => Err(format!("{all:#?}")),
                is_done => Ok(is_done),
            }
        });
        let survives = survives.await;
        lines.extend(service.lines());
        if survives {
            service.terminate().await;
            return lines;
        }
    }
    panic!("it still dies: {lines:#?}")
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
