//! Running work on the engine's thread, where the connections are.

use std::{rc::Rc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinSet, spawn_local},
    time::timeout,
};

use super::registry::Registry;

/// How long shutdown waits for a replay to remove what has been handled.
const GRACE: Duration = Duration::from_secs(5);

type Task = Box<dyn FnOnce(Rc<Registry>) -> LocalBoxFuture<'static, ()> + Send>;

/// Reaches the registry from any thread.
#[derive(Clone)]
pub(crate) struct Remote(mpsc::UnboundedSender<Task>);

impl Remote {
    /// Also returns the step of shutdown that ends its tasks.
    pub(crate) fn open(registry: Rc<Registry>) -> (Self, impl Future<Output = ()>) {
        let (remote, mut sent) = mpsc::unbounded_channel::<Task>();
        let closing = registry.closing.clone();
        let working = spawn_local(async move {
            let (mut tasks, mut closing) = (JoinSet::new(), registry.closing.subscribe());
            loop {
                tokio::select! {
                    task = sent.recv() => match task {
                        Some(task) => drop(tasks.spawn_local(task(registry.clone()))),
                        None => break,
                    },
                    Some(_) = tasks.join_next() => {}
                    _ = closing.wait_for(|closing| *closing) => break,
                }
            }
            let _ = timeout(GRACE, async { while tasks.join_next().await.is_some() {} }).await;
        });
        let close = async move {
            closing.send_replace(true);
            let _ = working.await;
        };
        (Self(remote), close)
    }

    /// Runs `task` to its end, whether or not anyone waits. `None` if the app has stopped.
    pub(crate) fn run<T: Send + 'static, F>(
        &self,
        task: F,
    ) -> impl Future<Output = Option<T>> + Send + use<T, F>
    where
        F: AsyncFnOnce(Rc<Registry>) -> T + Send + 'static,
    {
        let (answer, answered) = oneshot::channel();
        self.spawn(async move |registry| drop(answer.send(task(registry).await)));
        async { answered.await.ok() }
    }

    /// Like [`run`](Self::run), but it is cancelled if the app stops or nobody waits for it.
    pub(crate) fn ask<T: Send + 'static, F>(
        &self,
        task: F,
    ) -> impl Future<Output = Option<T>> + Send + use<T, F>
    where
        F: AsyncFnOnce(Rc<Registry>) -> T + Send + 'static,
    {
        let (mut answer, answered) = oneshot::channel();
        self.spawn(async move |registry| {
            let mut closing = registry.closing.subscribe();
            tokio::select! {
                result = task(registry) => drop(answer.send(result)),
                _ = closing.wait_for(|closing| *closing) => {}
                () = answer.closed() => {}
            }
        });
        async { answered.await.ok() }
    }

    /// An app that has stopped drops the task.
    pub(crate) fn spawn(&self, task: impl AsyncFnOnce(Rc<Registry>) + Send + 'static) {
        let _ = (self.0).send(Box::new(|registry| {
            Box::pin(async move { task(registry).await })
        }));
    }
}
