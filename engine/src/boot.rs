//! Start-up: check everything, make the state, open the subscriptions, start the actors.

use std::{rc::Rc, sync::Arc, time::Duration};

use callboard_actors::{
    Config, Control, Mounted, Observer, ReplyRoute, Spec, Threads, panics, serve_post,
    spawn_system, supervise,
};
use callboard_core::{Publisher, publish::Directory};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::{runtime::Handle, sync::oneshot, task::spawn_local};

use crate::{
    DeadLetters, Engine, Error, Problem, RunningApp,
    app::Blueprint,
    broker::Identity,
    check::{Depth, review},
    dead::Office,
    hooks::Hooks,
    mounts::AnyState,
    running::View,
    source::Kind,
    state::CopyWriter,
    survey::{AT_ONCE, Side, survey},
    trace,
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
    /// Its connections alone. None of the user's hooks run.
    Inspect,
}

/// Boots on a new thread, while the caller's runtime makes the state.
pub(crate) async fn on_own_threads<S: Send + Sync + 'static>(
    engine: Engine<S>,
    observer: Option<Observer>,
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
            app = boot(blueprint, state, host, observer, &mut control) => Some(app),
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
    started: &mut Option<Control>,
) -> Result<RunningApp, Error> {
    let identity = blueprint.identity();
    panics::install_hook();
    if observer.is_some() {
        panics::print_panics();
    }
    let Blueprint {
        info,
        brokers,
        shutdown_timeout,
        layers,
        directory,
        after_start,
        on_shutdown,
        purpose,
        #[cfg(feature = "admin")]
        admin,
        ..
    } = blueprint;
    let serves = purpose == Purpose::Serve;
    let after_start = if serves {
        after_start
    } else {
        Hooks::default()
    };
    let on_shutdown = if purpose == Purpose::Inspect {
        Hooks::default()
    } else {
        on_shutdown
    };
    #[cfg(feature = "admin")]
    let admin = if serves && observer.is_none() {
        admin.open(identity.wait.cause())?
    } else {
        None
    };
    let (mut sides, posts) = survey(brokers, &layers, &identity)
        .await
        .map_err(Error::Startup)?;
    let _ = directory.set((posts, trace::publishing(&layers)));
    let post_tasks = sides.iter_mut().filter_map(|side| {
        Some(spawn_local(serve_post(
            side.connection.sender(),
            side.parcels.take()?,
        )))
    });
    let post_tasks: Vec<_> = post_tasks.collect();
    let mut writer = CopyWriter::new(&identity);
    let (state, specs) = if purpose == Purpose::Inspect {
        (Arc::new(()) as AnyState, Vec::new())
    } else {
        let state = state.await?;
        let specs = bind(&mut sides, &state, &identity, &directory, &mut writer)?;
        (state, specs)
    };

    let count = if serves { specs.len() } else { 0 };
    let threads = match observer {
        Some(_) => Ok(Threads::local()),
        None => Threads::for_consumers(count),
    };
    let threads =
        threads.map_err(|error| Problem::general(format!("cannot start a thread: {error}")))?;
    identity.wait.renew();
    let mounts = open(&sides, &specs[..count]).await?;
    identity.wait.end();
    let sides = Rc::new(sides);
    let reviewed = sides.clone();
    // Beside the app, which need not wait for warnings.
    let review = spawn_local(async move {
        if serves {
            let report = review(&reviewed, Depth::Start).await;
            (report.problems.iter()).for_each(|problem| tracing::warn!("{problem}"));
        }
    });
    let specs = specs.into_iter().map(|(.., spec)| Spec {
        store: None,
        ..spec
    });
    let (desk, office_closed) = Office::open(sides.clone(), specs.collect(), observer.is_none());

    let publisher = Publisher::new(directory, 0, None, None);
    let writer_closed = writer.closer();
    let farewell = on_shutdown.run(
        host.clone(),
        state.clone(),
        publisher.clone(),
        shutdown_timeout.max(Duration::from_secs(1)),
    );
    let cleanup = Box::pin(async move {
        review.abort();
        let saved = writer_closed.await;
        office_closed.await;
        let farewell = farewell
            .await
            .map_err(|error| format!("on_shutdown failed: {error}"));
        post_tasks.iter().for_each(|task| task.abort());
        join_all(sides.iter().map(|side| side.connection.close())).await;
        saved.and(farewell)
    });
    let control = started.insert(supervise(
        Config {
            threads,
            shutdown_timeout,
            observer,
            cleanup,
        },
        mounts,
    ));
    writer.start(control);
    let view = View {
        control: control.clone(),
        letters: DeadLetters(desk),
        #[cfg(feature = "admin")]
        info: info.clone(),
        #[cfg(feature = "admin")]
        admin: admin.as_ref().map(|server| server.port.clone()),
    };
    #[cfg(feature = "admin")]
    if let Some(server) = admin {
        server.serve(view.clone());
    }
    let app = RunningApp::new(view, publisher.clone());
    if cfg!(panic = "abort") {
        tracing::warn!(
            "built with panic = \"abort\": a handler's panic will end the whole process"
        );
    }
    if let Err(error) = after_start.run(host, state, publisher, Duration::MAX).await {
        let _ = app.shutdown().await;
        return Err(Error::Hook("after_start", error));
    }
    tracing::info!(
        app = identity.app,
        version = info.version,
        subscriptions = count,
        "started"
    );
    Ok(app)
}

/// A mount's broker, its place among that broker's plans, and its handler joined to the state.
type Bound = (usize, usize, Spec);

fn bind(
    sides: &mut [Side],
    state: &AnyState,
    identity: &Identity,
    directory: &Directory,
    writer: &mut CopyWriter,
) -> Result<Vec<Bound>, Error> {
    let (mut problems, mut specs) = (Vec::new(), Vec::new());
    for (broker, side) in sides.iter_mut().enumerate() {
        for (index, (plan, bind)) in side.plans.iter().zip(side.binds.drain(..)).enumerate() {
            let Some(job) = bind(state.clone()) else {
                problems.push(Problem::of(
                    &plan.name,
                    "its state was replaced; call every `on_startup` before `with_broker`",
                ));
                continue;
            };
            let store = (identity.keeps_copies && plan.route.is_some()).then(|| {
                let broker = side.connection.known_broker();
                let lane = broker.map(|broker| writer.lane(&plan.name, broker));
                lane.or_else(|| side.connection.copy_store())
            });
            let (source, settings): (Arc<str>, _) =
                (plan.source.to_string().into(), plan.settings.clone());
            let id_prefix = callboard_core::one_line(
                &format!("{} {} {source} ", identity.app, plan.name),
                1024,
            );
            let spec = Spec {
                app: identity.app.as_str().into(),
                name: plan.name.clone(),
                stream: if let Kind::JetStream(source) = &plan.source {
                    Some(source.stream.clone())
                } else {
                    None
                },
                job,
                store: store.flatten(),
                retry_handler: plan.route.as_ref().and_then(|it| it.retry_handler.clone()),
                publisher: Publisher::new(
                    directory.clone(),
                    broker,
                    settings.codec.clone(),
                    Some(trace::publishing(&settings.layers)),
                ),
                replies: ReplyRoute {
                    address: plan.reply_address.clone(),
                    broker,
                    id_prefix,
                },
                source,
                settings,
            };
            specs.push((broker, index, spec));
        }
    }
    if problems.is_empty() {
        Ok(specs)
    } else {
        Err(Error::Startup(problems))
    }
}

async fn open(sides: &[Side], specs: &[Bound]) -> Result<Vec<Mounted>, Error> {
    let is_core = |(broker, index, _): &Bound| sides[*broker].plans[*index].route.is_some();
    // Core comes last and only if all else opened, since what it takes cannot be given back.
    let (core, kept): (Vec<_>, Vec<_>) = specs.iter().cloned().partition(is_core);
    let (mut problems, mut mounts) = (Vec::new(), Vec::new());
    for group in [kept, core] {
        if !problems.is_empty() {
            break;
        }
        let feeds = stream::iter(&group).map(|(broker, index, _)| {
            let side = &sides[*broker];
            side.connection.open(&side.plans[*index], &side.plans)
        });
        let feeds: Vec<_> = feeds.buffered(AT_ONCE).collect().await;
        for ((.., spec), feed) in group.into_iter().zip(feeds) {
            match feed {
                Ok(feed) => mounts.push(Mounted { spec, feed }),
                Err(text) => problems.push(Problem::of(&spec.name, text)),
            }
        }
    }
    if problems.is_empty() {
        Ok(mounts)
    } else {
        Err(Error::Startup(problems))
    }
}
