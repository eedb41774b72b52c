//! Start-up: check everything, make the state, open the subscriptions, start the actors.

use std::{rc::Rc, sync::Arc};

use callboard_actors::{Config, Control, Mounted, Observer, Threads, spawn_system, supervise};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::sync::oneshot;

use crate::{
    Broker, Engine, Error, Problem, RunningApp,
    app::Blueprint,
    broker::{Connection, Identity},
    checks,
    mount::{AnyState, Bind, Mount, Plan},
    state::{CopyWriter, StateFolder},
};

/// How many subscriptions are checked or opened at once on one broker.
const AT_ONCE: usize = 32;

/// Boots on a new thread, while the caller's runtime makes the state.
pub(crate) async fn on_own_threads<S: Send + Sync + 'static>(
    engine: Engine<S>,
) -> Result<RunningApp, Error> {
    let (blueprint, state) = engine.into_parts();
    let (ask_for_state, state_is_wanted) = oneshot::channel();
    let (give_state, given_state) = oneshot::channel();
    let (mut report, started) = oneshot::channel();
    let no_thread = |cause: &dyn std::fmt::Display| {
        Problem::general(format!("the engine's thread failed: {cause}"))
    };

    let main = async move || {
        let state = async {
            let _ = ask_for_state.send(());
            given_state
                .await
                .map_err(|_| Problem::general("start-up was abandoned"))?
        };
        let control = tokio::select! {
            control = boot(blueprint, state, None) => control,
            () = report.closed() => return,
        };
        let running = control.as_ref().ok().cloned();
        // If the caller has left, the handle is dropped here, which shuts the app down.
        drop(report.send(control.map(RunningApp::new)));
        if let Some(running) = running {
            let _ = running.stopped().await;
        }
    };
    spawn_system(main).map_err(|error| no_thread(&error))?;
    if state_is_wanted.await.is_ok() {
        let _ = give_state.send(state.await);
    }
    started.await.map_err(|error| no_thread(&error))?
}

/// One broker's share of the app.
struct Side {
    connection: Box<dyn Connection>,
    plans: Vec<Plan>,
    binds: Vec<Bind>,
}

/// Starts the app on this thread's `LocalSet`. With an observer it is a test, and gets no threads.
pub(crate) async fn boot(
    blueprint: Blueprint,
    state: impl Future<Output = Result<AnyState, Error>>,
    observer: Option<Observer>,
) -> Result<Control, Error> {
    let Blueprint {
        info,
        brokers,
        shutdown_timeout,
        state_dir,
        keeps_copies,
    } = blueprint;
    let identity = Rc::new(Identity {
        state: StateFolder::locate(state_dir, &info.name),
        app: info.name,
        instance: format!("{:016x}", fastrand::u64(..)),
        keeps_copies,
    });
    let sides = check(brokers, &identity).await?;
    let state = state.await?;

    let count = sides.iter().map(|side| side.plans.len()).sum();
    let threads = match observer {
        Some(_) => Ok(Threads::local()),
        None => Threads::for_consumers(count),
    };
    let threads =
        threads.map_err(|error| Problem::general(format!("cannot start a thread: {error}")))?;
    let mut writer = CopyWriter::new(&identity);
    let (mounts, connections) = open(sides, &state, keeps_copies.then_some(&mut writer)).await?;

    let writer_closed = writer.closer();
    let cleanup = Box::pin(async move {
        let saved = writer_closed.await;
        join_all(connections.iter().map(|connection| connection.close())).await;
        saved
    });
    let control = supervise(
        Config {
            threads,
            shutdown_timeout,
            observer,
            cleanup,
        },
        mounts,
    );
    writer.start(&control);
    if cfg!(panic = "abort") {
        tracing::warn!(
            "built with panic = \"abort\": a handler's panic will end the whole process"
        );
    }
    tracing::info!(
        app = identity.app,
        version = info.version,
        subscriptions = count,
        "started"
    );
    Ok(control)
}

/// Connects, and finds every mistake that can be found without changing anything.
async fn check(
    brokers: Vec<(Broker, Vec<Mount>)>,
    identity: &Rc<Identity>,
) -> Result<Vec<Side>, Error> {
    let mut problems = Vec::new();
    if identity.app.trim().is_empty() {
        problems.push(Problem::general(
            "the app has no name; give one to `AppInfo::new`",
        ));
    }
    if brokers.iter().all(|(_, mounts)| mounts.is_empty()) {
        problems.push(Problem::general(
            "the app has no handlers; `include` one in `with_broker`",
        ));
    }
    let mut unconnected = Vec::new();
    for (Broker(transport), mounts) in brokers {
        let (mut plans, binds): (Vec<_>, Vec<_>) =
            mounts.into_iter().map(|it| (it.plan, it.bind)).unzip();
        checks::resolve(
            &mut plans,
            transport.family(),
            &identity.app,
            &identity.instance,
        );
        unconnected.push((transport, plans, binds));
    }
    problems.extend(checks::clashes(
        unconnected.iter().map(|(_, plans, _)| &plans[..]),
    ));

    let mut sides = Vec::new();
    for (transport, plans, binds) in unconnected {
        let (family, address) = (transport.family(), transport.address());
        let connection = transport.connect(identity.clone()).await;
        let mistakes = stream::iter(&plans).map(async |plan| {
            let mut mistakes = checks::mistakes(plan, family);
            // Only names that have passed the checks are ever sent to a broker.
            if let Ok(connection) = &connection
                && plan.source.mistakes().is_empty()
            {
                mistakes.extend(connection.check(plan).await);
            }
            stream::iter(mistakes).map(|text| Problem::of(&plan.name, text))
        });
        problems.extend(
            mistakes
                .buffered(AT_ONCE)
                .flatten()
                .collect::<Vec<_>>()
                .await,
        );
        match connection {
            Ok(connection) => sides.push(Side {
                connection,
                plans,
                binds,
            }),
            Err(cause) => problems.push(Problem::general(format!(
                "cannot connect to {address}: {cause}"
            ))),
        }
    }
    if problems.is_empty() {
        Ok(sides)
    } else {
        Err(Error::Startup(problems))
    }
}

async fn open(
    sides: Vec<Side>,
    state: &AnyState,
    mut writer: Option<&mut CopyWriter>,
) -> Result<(Vec<Mounted>, Vec<Box<dyn Connection>>), Error> {
    let mut problems = Vec::new();
    let mut mounts = Vec::new();
    let mut jobs = Vec::new();
    let mut brokers = Vec::new();
    for Side {
        connection,
        plans,
        binds,
    } in sides
    {
        for (plan, bind) in plans.iter().zip(binds) {
            match bind(state.clone()) {
                Some(job) => jobs.push((brokers.len(), plan.clone(), job)),
                None => problems.push(Problem::of(
                    &plan.name,
                    "its state was replaced; call every `on_startup` before `with_broker`",
                )),
            }
        }
        brokers.push((connection, plans));
    }
    // Core comes last and only if all else opened, since what it takes cannot be given back.
    let (core, kept): (Vec<_>, Vec<_>) = jobs
        .into_iter()
        .partition(|(_, plan, _)| plan.route.is_some());
    for group in [kept, core] {
        if !problems.is_empty() {
            break;
        }
        let feeds = stream::iter(&group)
            .map(|(broker, plan, _)| brokers[*broker].0.open(plan, &brokers[*broker].1));
        let feeds: Vec<_> = feeds.buffered(AT_ONCE).collect().await;
        for ((broker, plan, job), feed) in group.into_iter().zip(feeds) {
            let address = brokers[broker].0.address().filter(|_| plan.route.is_some());
            let store = writer
                .as_mut()
                .zip(address)
                .map(|(writer, address)| writer.lane(&plan.name, address));
            let source = Arc::from(plan.source.to_string());
            match feed {
                Ok(feed) => mounts.push(Mounted {
                    name: plan.name,
                    source,
                    settings: plan.settings,
                    feed,
                    job,
                    store,
                }),
                Err(text) => problems.push(Problem::of(&plan.name, text)),
            }
        }
    }
    if !problems.is_empty() {
        return Err(Error::Startup(problems));
    }
    Ok((
        mounts,
        brokers
            .into_iter()
            .map(|(connection, ..)| connection)
            .collect(),
    ))
}
