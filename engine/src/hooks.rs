//! Users' code that runs after start-up and at shutdown.

use std::{sync::Arc, time::Duration};

use callboard_core::{MAX_DELAY, Publisher};
use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, time::timeout};

use crate::mounts::{AnyState, state_as};

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Hook = Box<dyn FnOnce(AnyState, Publisher) -> BoxFuture<'static, Result<(), BoxError>> + Send>;

#[derive(Default)]
pub(crate) struct Hooks(Vec<Hook>);

impl Hooks {
    pub(crate) fn push<S, E, Fut>(
        &mut self,
        hook: impl FnOnce(Arc<S>, Publisher) -> Fut + Send + 'static,
    ) where
        S: Send + Sync + 'static,
        E: Into<BoxError>,
        Fut: Future<Output = Result<(), E>> + Send,
    {
        self.0.push(Box::new(|state, publisher| {
            Box::pin(async {
                let state = state_as(state)
                    .ok_or("its state was replaced; call every `on_startup` first")?;
                hook(state, publisher).await.map_err(Into::into)
            })
        }));
    }

    /// Runs each in turn on the runtime that started the app, and stops at the first error.
    pub(crate) async fn run(
        self,
        host: Option<Handle>,
        state: AnyState,
        publisher: Publisher,
        limit: Duration,
    ) -> Result<(), BoxError> {
        for hook in self.0 {
            let host = host
                .as_ref()
                .ok_or("hooks need the app to be started within a tokio runtime")?;
            let mut task = host.spawn(hook(state.clone(), publisher.clone()));
            let Ok(result) = timeout(limit.min(MAX_DELAY), &mut task).await else {
                task.abort();
                return Err(format!("it did not end within {limit:?}").into());
            };
            result??;
        }
        Ok(())
    }
}
