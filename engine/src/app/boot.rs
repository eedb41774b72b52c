//! Start-up: check everything, make the state, open the subscriptions, start the actors.

use std::{rc::Rc, sync::Arc, time::Duration};

use callboard_actors::{
    Config, Control, Observer, StopError, Threads, panics, spawn_system, supervise,
};
use callboard_core::{Tasks, broker::Depth};
use futures_util::future::LocalBoxFuture;
use tokio::{runtime::Handle, sync::oneshot};

use super::{Blueprint, Engine, RunningApp, hooks::Hooks, publisher, running::View, tasks};
use crate::{
    DeadLetters, Error, Problem,
    fleet::{self, Fleet, Replica},
    mount::{brokers::Brokers, mounts::AnyState, registry::Registry, remote::Remote, trace},
    state::CopyWriter,
};

/// How much of an app is started.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "macros"),
    allow(dead_code, reason = "for the subcommands")
)]
pub(crate) enum Purpose {
    /// All of it.
    Serve,
    /// Its connections, state and publishing. It subscribes to nothing.
    Replay,
    /// The same, and `after_start` runs, whose mounts are only listed.
    Hooks,
    /// Its connections alone. None of the user's hooks run.
    Inspect,
    /// The same, and it listens to the fleet.
    Fleet,
}

/// Where an app is put as soon as its handlers may run, which is before its start-up ends.
pub(crate) type Early = Option<oneshot::Sender<RunningApp>>;

/// Boots on a new thread, while the caller's runtime makes the state.
pub(crate) async fn on_own_threads<S: Send + Sync + 'static>(
    engine: Engine<S>,
    observer: Option<Observer>,
    early: Early,
) -> Result<RunningApp, Error> {
    let (blueprint, state) = engine.into_parts();
    let host = Handle::try_current().ok();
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
        let mut control = None;
        let app = tokio::select! {
            app = boot(blueprint, state, host, observer, early, &mut control) => Some(app),
            () = report.closed() => None,
        };
        // If the caller has left, the handle is dropped by now, which shuts the app down.
        drop(app.map(|app| report.send(app)));
        if let Some(control) = control {
            let _ = control.stopped().await;
        }
    };
    spawn_system(main).map_err(|error| no_thread(&error))?;
    if state_is_wanted.await.is_ok() {
        let _ = give_state.send(state.await);
    }
    started.await.map_err(|error| no_thread(&error))?
}

/// Starts the app on this thread's `LocalSet`. With an observer it is a test, and gets no threads.
/// `started` is set as soon as there are actors to wait for.
pub(crate) async fn boot(
    blueprint: Blueprint,
    state: impl Future<Output = Result<AnyState, Error>>,
    host: Option<Handle>,
    observer: Option<Observer>,
    early: Early,
    started: &mut Option<Control>,
) -> Result<RunningApp, Error> {
    let (instance, folder) = (blueprint.instance(), blueprint.state_folder());
    panics::install_hook();
    if observer.is_some() {
        panics::print_panics();
    }
    let Blueprint {
        info,
        brokers,
        shutdown_timeout,
        layers,
        producers,
        tasks,
        after_start,
        mut on_shutdown,
        purpose,
        admin,
        has_fleet,
        ..
    } = blueprint;
    let serves = purpose == Purpose::Serve;
    // On virtual time its reports would never let the clock rest.
    let joins_fleet = has_fleet && observer.is_none() && (serves || purpose == Purpose::Fleet);
    let fleet_home = fleet::home(&brokers);
    let (port, serve_admin) = match admin.filter(|_| serves && observer.is_none()) {
        Some(admin) => admin.listen(instance.wait.cause())?.unzip(),
        None => (None, None),
    };
    let defaults = brokers.iter().map(|(broker, list)| {
        let name = list.broker_name.as_deref().unwrap_or(broker.0.protocol());
        (name.to_owned(), list.defaults.plan.clone())
    });
    let defaults = defaults.collect();
    let (brokers, new) = Brokers::connect(brokers, layers, instance.clone())
        .await
        .map_err(Error::Startup)?;
    let _ = producers.set((
        brokers.producers.clone(),
        trace::publishing(&brokers.layers),
    ));
    for it in tasks.all() {
        it.task.attach(&info.name, publisher(&producers));
    }
    let state = match purpose {
        Purpose::Inspect | Purpose::Fleet => {
            on_shutdown = Hooks::default();
            None
        }
        Purpose::Serve | Purpose::Replay | Purpose::Hooks => tokio::select! {
            biased;
            state = state => Some(state?),
            never = tasks::log_outages(&tasks), if observer.is_none() => match never {},
        },
    };

    let (all_tasks, tasks) = match purpose {
        Purpose::Inspect | Purpose::Fleet => (tasks, Tasks::default()),
        Purpose::Serve | Purpose::Replay | Purpose::Hooks => (tasks.clone(), tasks),
    };
    let problems = tasks::check(&tasks, Depth::Start).await.problems;
    if !problems.is_empty() {
        return Err(Error::Startup(problems));
    }

    // An app that fails to start has nothing to clean up.
    let (set_cleanup, cleanup) = oneshot::channel::<LocalBoxFuture<_>>();
    let is_virtual = observer.is_some();
    let children = supervise(Config {
        threads: if is_virtual {
            Threads::local()
        } else {
            Threads::real()
        },
        shutdown_timeout,
        observer,
        tasks: tasks.clone(),
        cleanup: Box::pin(async {
            cleanup
                .await
                .unwrap_or_else(|_| Box::pin(async { Ok(()) }))
                .await
        }),
    });
    let control = started.insert(children.control.clone()).clone();
    let (publisher, writer) = (publisher(&producers), CopyWriter::new(folder, &instance));
    let registry = Rc::new(Registry::new(
        brokers,
        children,
        writer,
        producers,
        all_tasks,
        state.clone(),
        is_virtual,
    ));
    let replica = Replica::this(&instance.id, &info.version);
    if joins_fleet {
        let logs = registry.brokers.connection(fleet_home).logs();
        let fleet = Fleet::join(logs, replica.clone(), control.clone(), &instance.wait).await;
        let _ = registry.fleet.set(fleet.map_err(fleet::problem)?);
    }
    let (remote, remote_closed) = Remote::open(registry.clone());
    let view = View {
        control,
        letters: DeadLetters(remote.clone()),
        remote,
        entries: registry.entries.clone(),
        defaults,
        info: info.clone(),
        admin: port,
        replica,
        fleet: registry.fleet.get().map(|it| it.known.subscribe()),
    };
    let app = RunningApp::new(view.clone(), publisher.clone());

    let mut entries = registry.bind(new).map_err(Error::Startup)?;
    if !serves {
        registry.only_lists.set(true);
        registry.entries.lock().append(&mut entries);
    }
    let count = entries.len();
    instance.wait.renew();
    let opened = registry.open(entries).await.map_err(Error::Startup)?;
    instance.wait.end();

    let state = state.unwrap_or_else(|| Arc::new(()));
    let limit = shutdown_timeout.max(Duration::from_secs(1));
    let farewell = on_shutdown.run(host.clone(), state.clone(), publisher, limit);
    let (closing, stop_tasks) = (registry.clone(), tasks::start(tasks));
    let _ = set_cleanup.send(Box::pin(async move {
        closing.end_reviews();
        let saved = closing.writer.close().await;
        remote_closed.await;
        let farewell = farewell.await;
        stop_tasks.await;
        if let Some(fleet) = closing.fleet.get() {
            fleet.leave().await;
        }
        closing.brokers.close().await;
        saved.and(farewell.map_err(|error| StopError(format!("on_shutdown failed: {error}"))))
    }));
    drop(early.map(|it| it.send(app.clone())));
    if serves {
        if let Some(fleet) = registry.fleet.get() {
            // Subscribing takes time, and nobody waits for a replica that has not reported.
            let _ = fleet.read().await;
            fleet.serve();
        }
        registry.start(opened).await;
        registry
            .brokers
            .connections()
            .for_each(|it| it.serve(&registry.tasks));
    }
    if let Some(serve) = serve_admin {
        serve(view);
    }
    if cfg!(panic = "abort") {
        tracing::warn!(
            "built with panic = \"abort\": a handler's panic will end the whole process"
        );
    }
    if (serves || purpose == Purpose::Hooks)
        && let Err(error) = after_start
            .run(host, state, app.clone(), Duration::MAX)
            .await
    {
        let _ = app.shutdown().await;
        return Err(Error::Hook("after_start", error));
    }
    tracing::info!(
        app = instance.app,
        version = info.version,
        replica = instance.id,
        subscriptions = count,
        "started"
    );
    Ok(app)
}
