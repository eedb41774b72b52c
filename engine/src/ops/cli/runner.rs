//! Starts as much of the app as a subcommand needs, and stops it afterwards.

use clap::Args;

use super::{Exit, Failure, output::Output};
use crate::{Engine, RunningApp, app::boot::Purpose};

#[derive(Args)]
pub(super) struct Start {
    /// Run on_startup and after_start first, to reach the subscriptions that those mount
    #[arg(long, global = true)]
    run_hooks: bool,
}

pub(super) struct Runner<S> {
    pub(super) engine: Engine<S>,
    pub(super) start: Start,
    pub(super) output: Output,
}

impl<S: Send + Sync + 'static> Runner<S> {
    pub(super) async fn run<T>(
        self,
        purpose: Purpose,
        request: T,
        work: impl AsyncFnOnce(&RunningApp, T, Output) -> Result<Exit, Failure>,
    ) -> Result<Exit, Failure> {
        let Start { run_hooks } = self.start;
        let may_miss_mounts = self.engine.blueprint.may_mount_later && !run_hooks;
        let purpose = if run_hooks { Purpose::Hooks } else { purpose };
        let app = self.engine.start_for(purpose).await?;
        if may_miss_mounts {
            tracing::warn!(
                "what `after_start_with_app` mounts is left out; to reach it, add --run-hooks"
            );
        }
        let exit = work(&app, request, self.output).await;
        let stopped = app.shutdown().await;
        let exit = exit?;
        stopped?;
        Ok(exit)
    }
}
