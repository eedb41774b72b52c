//! The ways to run an app.

use std::pin::pin;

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
        boot::on_own_threads(self.into_engine(), None)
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
            let app = tokio::select! {
                app = self.start() => app?,
                () = signals.next() => return Ok(()),
            };
            let mut stopped = pin!(app.stopped());
            tokio::select! {
                result = &mut stopped => return result,
                () = signals.next() => tracing::info!("shutting down"),
            }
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
