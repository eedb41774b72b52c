//! The ways to run an app.

use tokio::sync::oneshot;

use super::{Engine, RunningApp, boot, signals::Signals};
use crate::{Error, Problem};

/// The ways to run an [`Engine`]. A function that builds one can return `impl App`.
pub trait App: Sized + Send {
    /// What `on_startup` makes.
    type State: Send + Sync + 'static;

    /// The engine, to add to it.
    fn into_engine(self) -> Engine<Self::State>;

    /// Starts the app on threads of its own, and returns once every subscription is open.
    fn start(self) -> impl Future<Output = Result<RunningApp, Error>> + Send {
        boot::on_own_threads(self.into_engine(), None, None)
    }

    /// Runs the app until `stop` resolves or the app stops itself, and shuts it down.
    fn run_until(self, stop: impl Future + Send) -> impl Future<Output = Result<(), Error>> + Send {
        async {
            let app = self.start().await?;
            tokio::select! {
                _ = stop => {}
                _ = app.stopped() => {}
            }
            app.shutdown().await
        }
    }

    /// Runs the app until SIGINT or SIGTERM, or until it stops itself. A second signal cancels the
    /// running calls.
    fn run(self) -> impl Future<Output = Result<(), Error>> + Send {
        async {
            let signals = Signals::listen();
            let mut signals = signals
                .map_err(|error| Problem::general(format!("cannot listen for signals: {error}")))?;
            let (early, mut starting) = oneshot::channel();
            let started = tokio::select! {
                app = boot::on_own_threads(self.into_engine(), None, Some(early)) => Some(app?),
                () = signals.next() => None,
            };
            if let Some(app) = &started {
                tokio::select! {
                    result = app.stopped() => return result,
                    () = signals.next() => {}
                }
            }
            // Handlers run while `after_start` does.
            let Some(app) = started.or_else(|| starting.try_recv().ok()) else {
                return Ok(());
            };
            tracing::info!("shutting down");
            tokio::select! {
                result = app.shutdown() => result,
                () = signals.next() => app.shutdown_now().await,
            }
        }
    }
}

impl<S: Send + Sync + 'static> App for Engine<S> {
    type State = S;

    fn into_engine(self) -> Self {
        self
    }
}
