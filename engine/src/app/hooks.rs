//! Users' code that runs after start-up and at shutdown.

use std::{sync::Arc, time::Duration};

use callboard_core::MAX_DELAY;
use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, task::JoinSet, time::timeout};

use crate::mount::mounts::{AnyState, state_as};

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Hook<T> = Box<dyn FnOnce(AnyState, T) -> BoxFuture<'static, Result<(), BoxError>> + Send>;

/// Each gets the state and a `T`.
pub(super) struct Hooks<T>(Vec<Hook<T>>);

impl<T> Default for Hooks<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone + Send + 'static> Hooks<T> {
    pub(crate) fn push<S, E, Fut>(&mut self, hook: impl FnOnce(Arc<S>, T) -> Fut + Send + 'static)
    where
        S: Send + Sync + 'static,
        E: Into<BoxError>,
        Fut: Future<Output = Result<(), E>> + Send,
    {
        self.0.push(Box::new(|state, handle| {
            Box::pin(async {
                let state = state_as(state)
                    .ok_or("its state was replaced; call every `on_startup` first")?;
                hook(state, handle).await.map_err(Into::into)
            })
        }));
    }

    /// Runs each in turn on the runtime that started the app, and stops at the first error.
    pub(crate) async fn run(
        self,
        host: Option<Handle>,
        state: AnyState,
        handle: T,
        limit: Duration,
    ) -> Result<(), BoxError> {
        for hook in self.0 {
            let host = host
                .as_ref()
                .ok_or("hooks need the app to be started within a tokio runtime")?;
            // Dropping the set cancels the hook.
            let mut task = JoinSet::new();
            task.spawn_on(hook(state.clone(), handle.clone()), host);
            let Ok(Some(result)) = timeout(limit.min(MAX_DELAY), task.join_next()).await else {
                return Err(format!("it did not end within {limit:?}").into());
            };
            result??;
        }
        Ok(())
    }
}
