//! Runs an app's [`Task`](crate::Task)s, on a thread of their own.

use std::{
    collections::HashSet, convert::Infallible, future::pending, panic::AssertUnwindSafe,
    sync::atomic::Ordering, thread, time::Duration,
};

use callboard_core::{Supervised, Tasks, broker::Depth};
use futures_util::{FutureExt, future::join_all};
use tokio::{
    runtime::Builder,
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

use crate::CheckReport;

/// How long tasks get to finish.
const FAREWELL: Duration = Duration::from_secs(3);
/// How long a task must run again before its ending is forgotten.
const SETTLED: Duration = Duration::from_secs(30);

/// Runs `work` on a new thread. `None` if that fails.
fn on_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> T + Send + 'static,
) -> impl Future<Output = Option<T>> {
    let (answer, answered) = oneshot::channel();
    let _ = thread::Builder::new()
        .name("callboard-tasks".into())
        .spawn(|| {
            if let Ok(runtime) = Builder::new_current_thread().enable_all().build() {
                let _ = answer.send(runtime.block_on(async { work().await }));
            }
        });
    answered.map(Result::ok)
}

/// What the tasks find wrong.
pub(super) async fn check(tasks: &Tasks, depth: Depth) -> CheckReport {
    let (mut report, mut names) = (CheckReport::default(), HashSet::new());
    for Supervised { task, .. } in tasks.all() {
        let (name, task) = (task.name(), task.clone());
        if !names.insert(name) || name.contains(char::is_control) {
            let text = format!("the task {name:?} is added twice, or its name is not one line");
            report.general().problems([text]);
        }
        match on_thread(async move || task.check(depth).await).await {
            Some(found) => report.add(found),
            None => report
                .general()
                .problems([format!("checking the task {name:?} failed")]),
        }
    }
    report
}

/// Runs beside `on_startup`. If that is slow, it may be waiting for what a task needs, such as a database
/// that it migrates. A task logs an outage as it is checked. Other findings may yet be mended by the hook.
pub(super) async fn log_outages(tasks: &Tasks) -> Infallible {
    sleep(Duration::from_secs(1)).await;
    check(tasks, Depth::Start).await;
    pending().await
}

/// Starts the tasks. Awaiting the result stops them, and so does dropping it.
pub(super) fn start(tasks: Tasks) -> impl Future<Output = ()> {
    let (stop, stopped) = oneshot::channel::<()>();
    let has_tasks = !tasks.all().is_empty();
    let work = async move || {
        let stopping = watch::Sender::new(false);
        let running = tasks
            .all()
            .iter()
            .map(|it| supervise(it, stopping.subscribe()));
        let limit = async {
            let _ = stopped.await;
            stopping.send_replace(true);
            sleep(FAREWELL).await;
        };
        tokio::select! {
            _ = join_all(running) => {}
            () = limit => {}
        }
    };
    let ended = has_tasks.then(|| on_thread(work));
    async move {
        drop(stop);
        if let Some(ended) = ended {
            // A task may block its thread.
            let _ = timeout(FAREWELL * 2, ended).await;
        }
    }
}

async fn supervise(it: &Supervised, mut stopping: watch::Receiver<bool>) {
    const FIRST_PAUSE: Duration = Duration::from_millis(50);
    let mut pause = FIRST_PAUSE;
    loop {
        let began = Instant::now();
        let run = AssertUnwindSafe(async { it.task.run(stopping.clone()).await }).catch_unwind();
        let forget = async {
            sleep(SETTLED).await;
            it.trouble.send_replace(None);
            std::future::pending().await
        };
        let ended = tokio::select! {
            ended = run => ended,
            never = forget => never,
        };
        if *stopping.borrow() {
            return;
        }
        let cause = match ended {
            Ok(()) => "it ended by itself, and was started again",
            Err(_) => "it panicked, and was started again",
        };
        tracing::error!(task = it.task.name(), "{cause}");
        it.trouble.send_replace(Some(cause.to_owned()));
        it.restarts.fetch_add(1, Ordering::Relaxed);
        if began.elapsed() >= SETTLED {
            pause = FIRST_PAUSE;
        }
        let _ = timeout(pause, stopping.wait_for(|it| *it)).await;
        pause = (pause * 2).min(Duration::from_secs(5));
    }
}
