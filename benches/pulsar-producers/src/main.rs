//! Runs Callboard's Pulsar producer and the official Java one on the same messages, and prints the
//! medians as Markdown.
//!
//! ```text
//! cargo run --release --manifest-path benches/Cargo.toml -p bench-pulsar-producers
//! ```
//!
//! Each is one process that lives through all rows, and they take turns. The first round of a row
//! is not counted, so that the JVMs have compiled its paths. Both send ready-made bytes with no key
//! to one unpartitioned topic, from one task or thread, with the same number awaiting receipts. Both
//! batch up to 1,000 messages or 128 KiB. A run fails unless the broker counts every message once.
//!
//! Callboard runs twice: with a future for each message, as Java has, and with one `Publish::all` for
//! each 1,000.
//!
//! CPU is that of the producer's process, all threads, user and kernel. `±` is half the range.
//!
//! A contestant reads one order a line, with tabs between topic, compression, count, window and a
//! file with one payload a line. It sends one message to connect, then that many, and answers with
//! `took`, the nanoseconds that passed, and those of CPU.

mod ours;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::Value;
use test_brokers::Pulsar;

const RUNS: usize = 5;
const WINDOW: usize = 8_000;
/// The bytes of a message, the compression, and how many are sent.
const ROWS: [(usize, &str, usize); 4] = [
    (32, "NONE", 1_000_000),
    (32, "LZ4", 1_000_000),
    (1024, "NONE", 100_000),
    (1024, "LZ4", 100_000),
];

#[derive(Parser)]
struct Options {
    /// Multiplies the number of messages
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Be one contestant: how it awaits, and the broker's URL
    #[arg(hide = true, num_args = 2)]
    contestant: Vec<String>,
}

struct Contestant {
    process: Child,
    answers: BufReader<ChildStdout>,
}

fn main() -> Result<()> {
    let Options { scale, contestant } = Options::parse();
    if let [way, url] = &contestant[..] {
        return ours::serve(url, way == "all");
    }
    let (folder, jars) = (tempfile::tempdir()?, Pulsar::jars().join("*"));
    // The lint that is left out is about the manifests of the broker's jars.
    let compiled = Command::new("javac")
        .args(["-Xlint:all,-path", "-Werror", "-proc:none", "-cp"])
        .args([jars.as_path(), "-d".as_ref(), folder.path()])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/JavaProducer.java"))
        .status();
    ensure!(
        compiled.context("cannot run javac")?.success(),
        "javac failed"
    );
    let (broker, mut java) = (Pulsar::start(&[]), Command::new("java"));
    // As Pulsar's own scripts have it. Without them the client copies buffers and checksums slowly.
    java.arg("-Dio.netty.tryReflectionSetAccessible=true");
    for package in ["java.nio", "java.util.zip", "jdk.internal.misc", "sun.net"] {
        java.arg(format!("--add-opens=java.base/{package}=ALL-UNNAMED"));
    }
    java.args(["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-cp"]);
    java.arg(env::join_paths([folder.path(), &jars])?)
        .arg("JavaProducer");
    let mut contestants = [
        Contestant::start(Command::new(env::current_exe()?).arg("each"), &broker)?,
        Contestant::start(Command::new(env::current_exe()?).arg("all"), &broker)?,
        Contestant::start(&mut java, &broker)?,
    ];

    println!(
        "| Bytes | Compression | Awaited | Thousand/s | CPU ns | Java's thousand/s | Java's CPU ns | Throughput | Less CPU |"
    );
    println!("|--:|---|---|--:|--:|--:|--:|--:|--:|");
    for (size, compression, count) in ROWS {
        let count = ((count as f64 * scale) as usize).next_multiple_of(1000);
        let file = folder.path().join("payloads");
        fs::write(&file, payloads(size))?;
        let mut runs = [const { Vec::new() }; 3];
        for round in 0..=RUNS {
            for turn in (round..round + 3).map(|it| it % 3) {
                let topic = format!("{compression}-{size}-{round}-{turn}");
                let order = format!(
                    "{topic}\t{compression}\t{count}\t{WINDOW}\t{}",
                    file.display()
                );
                let [wall, cpu] = contestants[turn].run(&order)?;
                let stored = stored(&broker, &topic)?;
                ensure!(stored == count + 1, "{topic} has {stored} messages");
                runs[turn]
                    .extend((round > 0).then_some([count as f64 / wall * 1e6, cpu / count as f64]));
            }
        }
        let [each, all, java] =
            runs.map(|runs| [0, 1].map(|at| median(runs.iter().map(|it| it[at]).collect())));
        for (way, ours) in [("Each", each), ("By 1,000", all)] {
            let cells = [ours, java]
                .map(|[(rate, spread), (cpu, _)]| format!("{rate:.0} ±{spread:.0}% | {cpu:.0}"));
            let (cells, faster, cheaper) = (
                cells.join(" | "),
                ours[0].0 / java[0].0,
                java[1].0 / ours[1].0,
            );
            println!("| {size} | {compression} | {way} | {cells} | {faster:.2}x | {cheaper:.2}x |");
        }
    }
    for Contestant { mut process, .. } in contestants {
        // Waiting closes its input, which ends it.
        process.wait()?;
    }
    Ok(())
}

impl Contestant {
    fn start(command: &mut Command, broker: &Pulsar) -> Result<Self> {
        let command = command.arg(broker.url()).stdin(Stdio::piped());
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("no output")?);
        Ok(Self { process, answers })
    }

    fn run(&mut self, order: &str) -> Result<[f64; 2]> {
        writeln!(self.process.stdin.as_ref().context("no input")?, "{order}")?;
        let mut lines = (&mut self.answers).lines().map_while(Result::ok);
        let line = lines.find_map(|it| it.strip_prefix("took\t").map(str::to_owned));
        let line = line.context("a contestant has ended")?;
        let (wall, cpu) = line.split_once('\t').context("a malformed answer")?;
        Ok([wall.parse()?, cpu.parse()?])
    }
}

/// Lines of JSON with random numbers in them, more than fit a batch.
fn payloads(size: usize) -> String {
    let mut state = 1_u64;
    let mut line = || {
        let mut text = String::new();
        while text.len() < size {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            text += &format!(
                r#"{{"sku":"chair-{}","cents":{}}},"#,
                state >> 52,
                (state >> 32) % 10_000
            );
        }
        text[..size].to_owned() + "\n"
    };
    (0..4096).map(|_| line()).collect()
}

/// Counts a topic's messages and deletes it, so that the disk does not fill.
fn stored(broker: &Pulsar, topic: &str) -> Result<usize> {
    let path = format!("/admin/v2/persistent/public/default/{topic}");
    let stats: Value = serde_json::from_str(&broker.admin("GET", &format!("{path}/stats"), "").1)?;
    broker.admin("DELETE", &format!("{path}?force=true"), "");
    Ok(stats["msgInCounter"]
        .as_u64()
        .context("no count of messages")? as usize)
}

/// The median, and half the range in percent of it.
fn median(mut values: Vec<f64>) -> (f64, f64) {
    values.sort_by(f64::total_cmp);
    let median = values[values.len() / 2];
    (
        median,
        (values[values.len() - 1] - values[0]) / median * 50.0,
    )
}
