//! Arguments that begin a transaction before a call, and end it after the middleware.

use std::{sync::Arc, time::Duration};

use callboard::{
    Extract, Outcome, Outgoing, Transaction, Transactions, prelude::*, testing::TestApp,
};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<&'static str>>>);

impl Log {
    fn add(&self, line: &'static str) {
        self.0.lock().push(line);
    }
}

struct Open(Log);

/// The handler's argument. The `Fault` header says which step goes wrong.
struct Tx(Log);

impl Extract<Log> for Tx {
    async fn begin(
        ctx: &Context<'_, (), Log>,
        transactions: &mut Transactions,
    ) -> Result<(), HandlerOutcome> {
        tokio::task::yield_now().await;
        if ctx.headers().get_str("Fault") == Some("repeat") {
            return Err(HandlerOutcome::ack());
        }
        ctx.state().add("begin");
        transactions.push(Open(ctx.state().clone()));
        Ok(())
    }

    fn extract(ctx: &Context<'_, (), Log>) -> Result<Self, HandlerOutcome> {
        Ok(Self(ctx.transaction::<Open>().unwrap().0.clone()))
    }
}

impl Transaction for Open {
    fn commit<'a>(
        self: Box<Self>,
        ctx: &'a Context<'a>,
        reply: &'a mut Option<Box<Outgoing>>,
    ) -> LocalBoxFuture<'a, Result<(), HandlerOutcome>> {
        Box::pin(async move {
            self.0.add("commit");
            match ctx.headers().get_str("Fault") {
                Some("commit") => return Err(HandlerOutcome::fail("no commit")),
                Some("hang") => std::future::pending().await,
                Some("take") => *reply = None,
                _ => {}
            }
            Ok(())
        })
    }

    fn abort(self: Box<Self>) -> LocalBoxFuture<'static, Option<HandlerOutcome>> {
        Box::pin(async move {
            self.0.add("abort");
            None
        })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.add("drop");
    }
}

struct Around;

impl Middleware for Around {
    async fn handle(&self, ctx: &Context<'_>, next: Next<'_>) -> HandlerOutcome {
        let log = &ctx.transaction::<Open>().unwrap().0;
        log.add("before");
        let outcome = next.run().await;
        log.add("after");
        match ctx.headers().get_str("Fault") {
            Some("middleware") => HandlerOutcome::drop(),
            _ => outcome,
        }
    }
}

fn work(tx: &Tx, fault: &str) -> Result<Reply<u32>, HandlerOutcome> {
    tx.0.add("call");
    assert!(fault != "panic", "scripted panic");
    if fault == "call" {
        Err(HandlerOutcome::drop())
    } else {
        Ok(Reply(1))
    }
}

#[subscriber("jobs")]
#[allow(clippy::ptr_arg)]
async fn with_macro(fault: &String, tx: Tx) -> Result<Reply<u32>, HandlerOutcome> {
    work(&tx, fault)
}

struct Manual;

impl Handle<String, Reply<u32>, Tx, (), Log> for Manual {
    async fn handle(
        &self,
        fault: &String,
        tx: &Tx,
        _: &mut Context<'_, (), Log>,
    ) -> Result<Reply<u32>, HandlerOutcome> {
        work(tx, fault)
    }
}

async fn start(log: &Log, mount: impl FnOnce(&mut Mounts<Log>)) -> TestApp {
    let log = log.clone();
    let app = Engine::new(AppInfo::new("test", "1")).on_startup(async |()| Ok::<_, String>(log));
    TestApp::start(app.with_broker(MemoryBroker::new(), mount))
        .await
        .unwrap()
}

#[tokio::test]
async fn a_transaction_commits_only_an_acknowledged_call_in_both_forms() {
    const LIMIT: Duration = Duration::from_secs(5);
    let failed = Outcome::Failed("no commit".into());
    let panicked = Outcome::Panicked("scripted panic".into());
    for is_manual in [false, true] {
        for (fault, steps, outcome, replies) in [
            (
                "none",
                "begin before call after commit drop",
                Outcome::Ack,
                1,
            ),
            (
                "take",
                "begin before call after commit drop",
                Outcome::Ack,
                0,
            ),
            ("repeat", "", Outcome::Ack, 0),
            (
                "call",
                "begin before call after abort drop",
                Outcome::Dropped,
                0,
            ),
            (
                "middleware",
                "begin before call after abort drop",
                Outcome::Dropped,
                0,
            ),
            (
                "commit",
                "begin before call after commit drop",
                failed.clone(),
                0,
            ),
            (
                "hang",
                "begin before call after commit drop",
                Outcome::TimedOut(LIMIT),
                0,
            ),
            ("panic", "begin before call drop", panicked.clone(), 0),
        ] {
            let log = Log::default();
            let app = start(&log, |b| {
                b.defaults()
                    .layer(Around)
                    .reply_to("done")
                    .max_attempts(1)
                    .timeout(LIMIT);
                match is_manual {
                    true => b.include(subscriber("jobs", Manual).build()).name("jobs"),
                    false => b.include(with_macro).name("jobs"),
                };
            })
            .await;
            let message = callboard::Message::new("jobs", format!("{fault:?}"));
            app.publish_message(message.with_headers([("Fault", fault)].into_iter().collect()))
                .await;
            app.advance(LIMIT).await;
            assert_eq!(log.0.lock().join(" "), steps, "{fault}");
            app.subscription("jobs").assert_outcomes(&[outcome]);
            app.published("done").assert_count(replies);
        }
    }
}

#[subscriber("jobs")]
async fn odd_ones_fail(numbers: &[u32], _tx: Tx) -> Vec<HandlerOutcome> {
    let outcome = |it: &u32| {
        if it % 2 == 1 {
            HandlerOutcome::drop()
        } else {
            HandlerOutcome::ack()
        }
    };
    numbers.iter().map(outcome).collect()
}

#[tokio::test]
async fn what_an_aborted_batch_acknowledged_runs_again() {
    let log = Log::default();
    let app = start(&log, |b| _ = b.include(odd_ones_fail).batch(2)).await;
    app.publish("jobs", &1).await;
    app.publish("jobs", &2).await;
    let calls = app
        .wait_for("odd_ones_fail", 3, Duration::from_secs(1))
        .await;
    calls.assert_outcomes(&[
        Outcome::Dropped,
        Outcome::RetryAfter(Duration::ZERO),
        Outcome::Ack,
    ]);
    assert_eq!(log.0.lock().join(" "), "begin abort drop begin commit drop");
}
