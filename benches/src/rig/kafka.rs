//! A Kafka broker with a filled topic, and a JVM for each setting of Kafka Streams.

use std::collections::hash_map::{Entry, HashMap};
use std::env;
use std::io::{BufRead, BufReader, BufWriter, Lines, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use common::{Job, Orders, Report, Usage};
use tempfile::TempDir;
use test_brokers::Kafka;

use crate::contestant::Kind;
use crate::programs::workspace;

pub struct KafkaRig {
    /// By whether it is tuned.
    processes: HashMap<bool, Process>,
    broker: Kafka,
    folder: TempDir,
}

struct Process {
    child: Child,
    orders: BufWriter<ChildStdin>,
    answers: Lines<BufReader<ChildStdout>>,
}

/// A folder with the contestant's classes.
fn compile() -> Result<TempDir> {
    let folder = TempDir::with_prefix("callboard-bench-")?;
    // The lint that is left out is about the manifests of the broker's jars.
    let compiled = Command::new("javac")
        .args(["-Xlint:all,-path", "-Werror", "-proc:none", "-cp"])
        .args([
            Kafka::jars().join("*").as_path(),
            "-d".as_ref(),
            folder.path(),
        ])
        .arg(workspace().join("contestants/kafka-streams/Ledger.java"))
        .status();
    ensure!(
        compiled.context("cannot run javac")?.success(),
        "javac failed"
    );
    Ok(folder)
}

impl KafkaRig {
    pub fn start(job: &Job) -> Result<Self> {
        let folder = compile()?;
        let rig = Self {
            processes: HashMap::new(),
            broker: Kafka::start(),
            folder,
        };
        let (mut feeder, mut orders) = (
            Process::start(&rig.broker, &rig.folder)?,
            Orders::new(job.body),
        );
        writeln!(
            feeder.orders,
            "fill\t{}\t{}",
            job.sharing.partitions, job.messages
        )?;
        for number in 0..job.messages {
            let key = job.key(number).context("no key")?;
            writeln!(
                feeder.orders,
                "{key}\t{}",
                str::from_utf8(orders.payload(number))?
            )?;
        }
        feeder.orders.flush()?;
        feeder.answers.next().context("the feeder failed")??;
        Ok(rig)
    }

    pub fn run(&mut self, job: &Job, kind: Kind) -> Result<Report> {
        let is_tuned = kind == Kind::KafkaTuned;
        let process = match self.processes.entry(is_tuned) {
            Entry::Occupied(it) => it.into_mut(),
            Entry::Vacant(it) => it.insert(Process::start(&self.broker, &self.folder)?),
        };
        let (name, count, threads) = (
            &job.subscription,
            job.messages,
            job.tuning.threads.unwrap_or(1),
        );
        writeln!(
            process.orders,
            "run\t{name}\t{count}\t{is_tuned}\t{threads}"
        )?;
        process.orders.flush()?;
        let mut balances = Vec::new();
        for line in &mut process.answers {
            match Vec::from_iter(line?.split('\t'))[..] {
                ["balance", key, cents] => balances.push((key.parse()?, cents.parse()?)),
                ["took", wall, cpu] => {
                    common::check_balances(job, balances).map_err(Error::msg)?;
                    let (wall, cpu) = (
                        Duration::from_nanos(wall.parse()?),
                        Duration::from_nanos(cpu.parse()?),
                    );
                    return Ok(Report {
                        usage: Usage { wall, cpu },
                        peak_memory: common::peak_memory_of(process.child.id()),
                        ..Report::default()
                    });
                }
                _ => {}
            }
        }
        bail!("Kafka Streams has ended")
    }
}

impl Process {
    fn start(broker: &Kafka, folder: &TempDir) -> Result<Self> {
        let mut child = Command::new("java")
            .args(["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-XX:-UsePerfData"])
            .arg(format!("-Djava.io.tmpdir={}", folder.path().display()))
            .arg("-cp")
            .arg(env::join_paths([folder.path(), &Kafka::jars().join("*")])?)
            .args(["Ledger", &broker.address()])
            .arg(folder.path().join("state"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            orders: BufWriter::new(child.stdin.take().context("no input")?),
            answers: BufReader::new(child.stdout.take().context("no output")?).lines(),
            child,
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if the process has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_contestant_compiles_with_no_warning() {
        assert!(
            super::compile()
                .unwrap()
                .path()
                .join("Ledger.class")
                .exists()
        );
    }
}
