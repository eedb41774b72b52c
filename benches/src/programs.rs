//! Building the programs that a run needs.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use common::Job;
use serde_json::Value;

use crate::contestant::Kind;
use crate::workload::Workload;

pub const FEEDER: &str = "bench-pulsar-feeder";

/// Executables by package name.
pub struct Programs(HashMap<&'static str, PathBuf>);

impl Programs {
    pub fn build(kinds: &[Kind], workloads: &[Workload]) -> Result<Self> {
        let pulsar = workloads.iter().any(Workload::is_pulsar);
        let features = match workloads.iter().any(Workload::is_test) {
            true => "testing",
            false if pulsar => "pulsar",
            false => "",
        };
        let mut programs = HashMap::new();
        let is_needed = |kind: &&Kind| workloads.iter().any(|workload| workload.is_run_by(**kind));
        for package in kinds
            .iter()
            .filter(is_needed)
            .filter_map(|kind| kind.package())
        {
            if !programs.contains_key(package) {
                programs.insert(package, build(package, features)?);
            }
        }
        if pulsar {
            programs.insert(FEEDER, build(FEEDER, "")?);
        }
        Ok(Self(programs))
    }

    pub fn command(&self, package: &str, job: &Job) -> Result<Command> {
        let mut command = Command::new(&self.0[package]);
        command.arg(serde_json::to_string(job)?);
        Ok(command)
    }
}

/// One package to a call, so that no contestant is built with another's features.
pub fn build(package: &str, features: &str) -> Result<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` sets these for the runner, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    let output = cargo
        .args(["build", "--release", "-p", package, "--features", features])
        .arg("--manifest-path")
        .arg(workspace().join("Cargo.toml"))
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "cannot build {package}");
    // Cargo says where the executable is, wherever its target folder may be.
    String::from_utf8(output.stdout)?
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("{package} has no executable"))
}

/// Prefers what `cargo run` says, since checkouts that share a target folder can share the runner.
pub fn workspace() -> PathBuf {
    env::var_os("CARGO_MANIFEST_DIR").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from)
}
