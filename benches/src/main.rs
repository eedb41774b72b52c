//! Runs Callboard, RustStream and plain client loops on the same workloads, and prints the medians
//! as Markdown.
//!
//! ```text
//! cargo run --release --manifest-path benches/Cargo.toml                           # the manual's
//! cargo run --release --manifest-path benches/Cargo.toml -- memory core jetstream  # no Pulsar, no cluster
//! cargo run --release --manifest-path benches/Cargo.toml -- core-128 --only callboard,peer
//! ```
//!
//! `--help` lists the flags. It needs Linux and fetches the brokers as the tests do. The Pulsar
//! workloads also need `protoc` and the OpenSSL headers, and Kafka Streams needs Maven and a JDK.
//!
//! Tables go to standard output, a row at a time, and progress to standard error. `features`,
//! `pulsar-producers` and `postgres` are programs of their own, whose `main.rs` has their method. Of
//! the flags they take only `--scale`.
//!
//! # Method
//!
//! Each contestant is a program of its own, built alone: release, thin LTO, the system allocator.
//! All decode the same bytes into the same type and do the same work with the same number of
//! workers. Each run is a new process, and the contestants take turns. A run fails unless every
//! numbered message was handled exactly once. Whatever a contestant sends must arrive exactly once
//! too, and on NATS in order if it has one worker. A failed run of RustStream is reported and made once more.
//!
//! CPU is that of the consumer's process, all threads, user and kernel. Peak memory is its highest
//! resident size. `±` is half the range of the runs. Brokers and producers share the machine.
//!
//! | Workloads | Messages | The clock runs |
//! |---|---|---|
//! | `memory-*` | Backlogs of at most 2^20 messages or 128 MiB, published while the handler waits at a gate | From opening the gate to the last call, summed over the backlogs |
//! | `core-request` | One request at a time, each sent when the last is answered | In the runner, around each request |
//! | `core-retries` | Published at 100,000 a second. Each is retried once, after a delay long enough for all to be pending together | From the first call to the last retry |
//! | `*-publish-*` | Small orders that the contestant encodes and publishes from outside any handler, as many at a time as the name says | From the first publish until the runner has received the last (Core) or the broker has confirmed it |
//! | `*-subscriptions-1000` | None until the end, when one to each subscription proves it live. On JetStream each is a new durable on one empty stream | Start-up: from building the app until `start` returns. Idle CPU: for 3 s, from 0.5 s after that |
//! | Other `core-*` | Published as fast as they are handled, at most 32,768 or 32 MiB ahead, so that none is dropped | From the first call to the last |
//! | Other `jetstream-*` | A stream on file storage, read by a new durable with explicit acks | From the first call until the server reports no pending acks |
//! | `cluster-*` | As other `jetstream-*`, on three nodes with three replicas of each stream and durable. One node leads them all, and the contestant connects to another. The runner makes the durable with the contestant's own settings, to place its leader, and the run fails if a leader moves | The same |
//! | `test-app` | Small orders, each published in the test harness, which returns once it is handled | Around all the publishing |
//! | `jetstream-reject` | As other `jetstream-*`, and each becomes a dead letter before it is settled | The same |
//! | `jetstream-replay` | Dead letters, replayed in the running app | From the first call to the last |
//! | `*-replicas` | A backlog that four apps in one process share. The run fails unless each handles 20 to 30% | As for the broker's other workloads |
//! | `partitions-*` | A stream on file storage, with 16 partitions and 64 workers. The run fails if calls of one key overlap or change places | From the first call until Callboard has committed and shut down, or the server has RustStream's acks |
//! | `ledger-*` | The same, and each message is added to its key's durable balance. The run fails unless the broker then has every balance right | The same, or until Kafka has committed every offset |
//! | `*-live` | 10,000 a second, each with an output | In the runner, from publishing a message until a subscriber has its output |
//! | Other `pulsar-*` | A filled topic, in producer batches of 100 or singly, which the broker reads back from its bookie or, if `cached`, has in memory. It is read by a new Shared subscription after a round of warm-up | From the first call until the broker reports an empty backlog |
//!
//! A handler never suspends and has one worker, unless the workload's name says otherwise:
//!
//! | In the name | The handler |
//! |---|---|
//! | `w8`, `w64`, `w256` | Has that many workers, or actors |
//! | `yield` | Calls `tokio::task::yield_now` once |
//! | `spawn` | Awaits an empty task that it spawns |
//! | `1ms` | Sleeps for 1 ms, which tokio's timer rounds up to about 2 |
//! | `cpu` | Spins for 50 µs of its thread's CPU time, with 8 workers |
//! | `keyed` | Has 64 workers and 10,000 keys in a header (on Pulsar, as the key), one of them on a tenth of the messages. The run fails if calls of one key overlap or change places |
//! | `jitter` | Adds up to 2 s to each retry's delay, so that retries leave in another order than they came |
//! | `batch` | Takes slices of 256 |
//! | `reply` | Answers with a small order, which another stream or topic must store before the input is acked |
//! | `manual`, `actor` | Is a `Handle` written by hand, or an actor. RustStream runs its usual `Handle` |
//! | `layer` | Runs inside one middleware, which counts the calls |
//! | `msgpack`, `cbor`, `protobuf` | Takes a small order in that format instead of JSON |
//!
//! - `small` is 30 bytes, as are the memory workloads that name no size; those on brokers are 128.
//!   `memory-1k` is 1,024 bytes of nested objects, which load the decoder. On the brokers most of a
//!   payload is one string, so that the transport shows.
//! - The memory workloads do not time publishing, and their peak memory includes the backlog.
//! - A pending retry's memory is the growth of the peak, divided by the messages. Callboard's state
//!   folder is in use, and fresh for each run. Lateness runs from the due time to the second call.
//! - RustStream reads a shorter backlog where a full one would take it much longer, as the table's
//!   count of messages shows.
//! - The guarantees differ in two places. On Core, Callboard's publish returns once the server has
//!   the message, and the others' once the client has queued it. In `jetstream-reply` and
//!   `cluster-reply`, only Callboard gives each reply an id, which the stream checks for duplicates.
//!
//! # Partitions and the ledger
//!
//! | In the name | Means |
//! |---|---|
//! | `1000`, `100000` | That many keys, evenly used. `1kb`, `100kb`, `10kb` and `partitions-live` have 1,000, and the others 100,000 |
//! | `skewed` | The keys of `keyed`, in a header for every contestant |
//! | `cluster` | Three nodes. One leads every stream; the server chooses where Callboard's reader is |
//! | `r1`, `r4` | One app, or four in one process, each with 64 workers. Four are timed from when they have even shares, over the messages that are left |
//! | `1kb`, `100kb`; `10kb` | The size of a message; of a state |
//! | `output` | Each message has an output, which another stream must store |
//! | `restore` | One partition with 100,000 states of 100 bytes. A second app is timed from its start until it has restored them |
//! | `5000000` | That many states of 100 bytes, with their keys in a header |
//!
//! The key is the subject's last token. RustStream reads keys from a header alone, so where it keeps
//! their order it gets a stream with that header and one subject. For the ledger it reads each
//! balance from a JetStream KV bucket, and writes it back with a compare-and-set.
//!
//! Kafka Streams runs with `exactly_once_v2` on a broker of one node, and reads 16 partitions. It is one
//! JVM for all runs of a row, after a round of warm-up. Tuned, it has a store in memory, a cache of
//! 256 MiB, producer batches of 256 KiB and a commit each second; `--sweep` also tries two threads.
//!
//! # Tuning
//!
//! Callboard runs at its defaults. RustStream runs at its defaults and with the tunings that each
//! workload lists, and its "best" is the best of all those, column by column. `--sweep` tries every
//! candidate: either runtime, dedicated threads, slice handlers of several sizes, no practical
//! limit on JetStream's pending acks, and shorter waits for Pulsar's slices. In `jetstream-reply`
//! and `cluster-reply` it may also add workers, which gives up the order, and its label says so. A
//! workload that is about one interface or codec keeps to that interface, so it tries no slices or
//! threads.

mod consumer;
mod contestant;
mod metric;
mod programs;
mod race;
mod rig;
mod suite;
mod table;
mod tuning;
mod workload;

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::contestant::Kind;
use crate::programs::Programs;
use crate::race::Race;
use crate::table::Table;
use crate::workload::Workload;

/// Runs Callboard, RustStream and plain client loops on the same workloads
#[derive(Parser)]
struct Options {
    /// Workloads to run, by name or part of one, or `all` [default: those of the manual]
    filters: Vec<String>,
    /// Runs per contestant [default: 3, and 1 for subscriptions and replicas]
    #[arg(long)]
    runs: Option<NonZeroUsize>,
    /// Multiplies the number of messages
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Contestants to run, separated by commas
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "callboard,peer,tuned,plain,kafka,kafka-tuned"
    )]
    only: Vec<Kind>,
    /// Tries every tuning of RustStream, not just those that won before
    #[arg(long)]
    sweep: bool,
    /// Prints a row for each contestant and tuning, as --sweep does
    #[arg(long)]
    each: bool,
    /// Builds what these workloads and contestants need, and stops
    #[arg(long)]
    build_only: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let scale = options.scale;
    ensure!(
        scale > 0.0 && scale <= 100.0,
        "--scale must be above 0 and at most 100, not {scale}"
    );
    let (mut workloads, suites) = workload::select(&options.filters)?;
    let table = |it: &Workload| Table::of(it, options.each || options.sweep);
    // Pulsar comes late, since its brokers run until the end.
    workloads.sort_by_key(|it| (it.is_test(), it.is_pulsar(), table(it)));
    // The test harnesses slow tokio's clock, so they are in builds of their own.
    let tests = workloads.split_off(workloads.partition_point(|it| !it.is_test()));
    let suite_programs = suites.iter().copied().map(suite::build);
    let suite_programs = suite_programs.collect::<Result<Vec<_>>>()?;

    // A failure must not cost the rest of a long run.
    let (mut failed, mut last) = (Vec::new(), None);
    let mut attempt = |name: &'static str, run: &mut dyn FnMut() -> Result<()>| {
        let began = Instant::now();
        match run() {
            Ok(()) => eprintln!("{name} took {:.0?}", began.elapsed()),
            Err(error) => {
                eprintln!("{name} FAILED: {error:#}");
                failed.push(name);
            }
        }
    };
    for (name, program) in suites.into_iter().zip(suite_programs) {
        if !options.build_only {
            attempt(name, &mut || suite::run(&program, scale));
        }
    }
    for workloads in [workloads, tests] {
        let programs = Programs::build(&options.only, &workloads)?;
        for workload in workloads.iter().filter(|_| !options.build_only) {
            attempt(workload.name, &mut || {
                let race = Race::run(workload, &options, &programs)?;
                table(workload).print(&race, &mut last);
                Ok(())
            });
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}
