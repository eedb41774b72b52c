//! Where a caught panic is reported. A process has one panic hook, so each test runs in its own.

use std::{
    env, panic,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use callboard::{Mount, prelude::*};
use callboard_tests::{Job, Process, Scripted, Step::*, assert_mentions, health};

use crate::{engine, test_app};

const SCRIPT: &str = "script.rs:";

/// Runs the calling test again in a new process, where `body` runs, and returns what that printed.
async fn output_of(backtrace: &str, body: impl AsyncFnOnce()) -> (bool, Vec<String>) {
    if env::var_os("IS_CHILD").is_some() {
        body().await;
        std::process::exit(0);
    }
    let (program, test) = (env::current_exe().unwrap(), thread::current());
    let arguments = ["--exact", test.name().unwrap(), "--nocapture"];
    let variables = [("IS_CHILD", "1"), ("RUST_BACKTRACE", backtrace)];
    let mut child = Process::spawn(program.to_str().unwrap(), &arguments, &variables);
    (child.exit().await.success(), child.lines())
}

fn with<'a>(lines: &'a [String], text: &str) -> Vec<&'a String> {
    lines.iter().filter(|it| it.contains(text)).collect()
}

fn log() {
    tracing_subscriber::fmt().with_ansi(false).init();
}

async fn start(broker: &MemoryBroker, configure: impl FnOnce(&mut Mount)) -> RunningApp {
    let app = engine().with_broker(broker.clone(), |b| {
        configure(b.include(Scripted::default().on("jobs")).max_attempts(1))
    });
    app.start().await.unwrap()
}

/// Has `count` calls panic, and says how many intervals of the log's limit that touched.
async fn crash(count: u64, configure: impl FnOnce(&mut Mount)) {
    let (broker, began) = (MemoryBroker::new(), std::time::Instant::now());
    let app = start(&broker, configure).await;
    (0..count).for_each(|id| broker.publish("jobs", Job::bytes(id, &[Panic])).unwrap());
    health(&app, |it| it.counts.dead_lettered == count).await;
    println!("\nintervals {}", began.elapsed().as_secs() / 10 + 1);
}

#[track_caller]
fn assert_limited<'a>(lines: &'a [String], text: &str) -> &'a str {
    let intervals = lines.iter().find_map(|it| it.strip_prefix("intervals "));
    let (most, found) = (
        10 * intervals.unwrap().parse::<usize>().unwrap(),
        with(lines, text),
    );
    assert!((1..=most).contains(&found.len()), "{lines:#?}");
    found[0]
}

#[tokio::test]
async fn a_backlog_of_panics_keeps_to_the_log_limit() {
    let (_, lines) = output_of("0", async || {
        log();
        crash(5000, |it| {
            let calls = AtomicU32::new(0);
            it.by_key_of(move |_: &Job| match calls.fetch_add(1, Relaxed) {
                odd if odd % 2 == 1 => panic!("no key"),
                even => even,
            });
        })
        .await;
    })
    .await;
    let line = assert_limited(&lines, "scripted panic");
    assert_mentions(line, &["WARN", "subscription=\"jobs\"", SCRIPT]);
    assert_mentions(assert_limited(&lines, "no key"), &["WARN", "panics.rs:"]);
    assert!(with(&lines, "backtrace=").is_empty());
}

#[tokio::test]
async fn a_backtrace_is_logged_if_it_is_asked_for() {
    let (_, lines) = output_of("1", async || {
        log();
        crash(1, |_| {}).await;
    })
    .await;
    assert_mentions(assert_limited(&lines, "scripted panic"), &["backtrace="]);
    assert!(!with(&lines, "Scripted").is_empty(), "{lines:#?}");
}

#[tokio::test]
async fn without_logging_they_are_printed_within_the_limit() {
    let (_, lines) = output_of("0", async || crash(500, |_| {}).await).await;
    assert_mentions(assert_limited(&lines, "scripted panic"), &[SCRIPT]);
}

#[tokio::test]
async fn a_hosts_hook_sees_its_own_panics_whenever_it_was_installed() {
    let hook = |name: &'static str| {
        panic::set_hook(Box::new(move |info| {
            println!("{name} hook: {}", info.payload_as_str().unwrap());
        }));
    };
    let own_panic = || thread::spawn(|| panic!("its own")).join().unwrap_err();
    let (_, lines) = output_of("0", async || {
        log();
        hook("early");
        let broker = MemoryBroker::new();
        let app = start(&broker, |_| {}).await;
        for id in 1..=4 {
            broker.publish("jobs", Job::bytes(id, &[Panic])).unwrap();
            health(&app, |it| it.counts.dead_lettered == id).await;
            if id == 1 {
                own_panic();
                hook("late");
            }
        }
        own_panic();
    })
    .await;
    // The late one has replaced ours, which the next caught panic shows.
    let seen = [
        "early hook: its own",
        "late hook: scripted panic",
        "late hook: its own",
    ];
    assert_eq!(with(&lines, " hook: "), seen);
    assert_eq!(with(&lines, SCRIPT).len(), 3, "{lines:#?}");
}

#[tokio::test]
async fn failed_assertions_in_a_test_are_shown() {
    let (has_passed, lines) = output_of("0", async || {
        let app = test_app(|b| _ = b.include(Scripted::default().on("jobs"))).await;
        for id in 0..30 {
            app.publish_raw("jobs", Job::bytes(id, &[Panic, Ack])).await;
        }
        assert_eq!(app.dead_letters().len(), 1, "the test's own");
    })
    .await;
    assert!(!has_passed);
    assert_eq!(with(&lines, SCRIPT).len(), 30, "{lines:#?}");
    assert_eq!(with(&lines, "the test's own").len(), 1);
}

struct Fuse;

impl std::ops::Drop for Fuse {
    fn drop(&mut self) {
        panic!("the second");
    }
}

#[subscriber("jobs")]
async fn twice(_: &Job) {
    let _fuse = Fuse;
    panic!("the first");
}

#[tokio::test]
async fn the_panics_that_abort_the_process_are_shown() {
    let (has_passed, lines) = output_of("0", async || {
        let broker = MemoryBroker::new();
        let app = engine().with_broker(broker.clone(), |b| _ = b.include(twice));
        let app = app.start().await.unwrap();
        broker.publish("jobs", Job::bytes(1, &[])).unwrap();
        app.stopped().await.unwrap();
    })
    .await;
    assert!(!has_passed);
    assert_mentions(lines.concat(), &["the first (at ", "the second (at "]);
}

struct Brittle;

impl actix::Actor for Brittle {
    type Context = actix::Context<Self>;
}

impl actix::Handler<callboard::Incoming<Job>> for Brittle {
    type Result = Result<(), HandlerOutcome>;

    fn handle(&mut self, job: callboard::Incoming<Job>, _: &mut Self::Context) -> Self::Result {
        assert!(job.payload.id.is_multiple_of(2), "it is odd");
        Ok(())
    }
}

#[tokio::test]
async fn an_actors_panics_keep_to_the_limit_too() {
    let (_, lines) = output_of("0", async || {
        log();
        let (broker, began) = (MemoryBroker::new(), std::time::Instant::now());
        let app = engine().with_broker(broker.clone(), |b| {
            b.include(callboard::actor("jobs", |_: &()| Brittle).build())
                .max_attempts(1);
        });
        let app = app.start().await.unwrap();
        (0..1000).for_each(|id| broker.publish("jobs", Job::bytes(id, &[])).unwrap());
        health(&app, |it| it.counts.dead_lettered == 500).await;
        println!("\nintervals {}", began.elapsed().as_secs() / 10 + 1);
    })
    .await;
    assert_mentions(assert_limited(&lines, "it is odd"), &["WARN", "panics.rs:"]);
}
