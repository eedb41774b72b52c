//! Benchmarks that are programs of their own, and print their own tables.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::programs;

/// Each is a folder beside `src`.
pub const SUITES: [&str; 3] = ["features", "pulsar-producers", "postgres"];

pub fn build(name: &str) -> Result<PathBuf> {
    programs::build(&format!("bench-{name}"), "")
}

pub fn run(program: &Path, scale: f64) -> Result<()> {
    println!();
    let mut command = Command::new(program);
    let status = command.arg(format!("--scale={scale}")).status()?;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}
