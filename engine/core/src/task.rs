//! Work that runs beside the subscriptions, for as long as the app does.

use std::{
    any::{Any, TypeId},
    collections::BTreeMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use futures_util::future::LocalBoxFuture;
use tokio::sync::watch;

use crate::{
    Publisher,
    broker::{CheckReport, Depth},
};

/// Background work that the engine starts, restarts and stops, and shows in health and metrics.
///
/// An app's tasks share a thread of their own. A handler's argument finds one with
/// [`Context::task`](crate::Context::task).
pub trait Task: Any + Send + Sync {
    /// Its name in health and metrics.
    fn name(&self) -> &str;

    /// Runs once the brokers are connected, before `on_startup`.
    fn attach(&self, _app: &str, _publisher: Publisher) {}

    /// Runs in `check`, and after `on_startup`, where a problem fails start-up.
    fn check(&self, _depth: Depth) -> LocalBoxFuture<'_, CheckReport> {
        Box::pin(async { CheckReport::default() })
    }

    /// Works until `stopping` turns true, which is after the last handler and while publishing still
    /// works. It then has 3 s. If it panics or returns before that, it is run again.
    fn run(&self, stopping: watch::Receiver<bool>) -> LocalBoxFuture<'_, ()>;

    /// Says how it is doing, without waiting.
    fn report(&self, _health: &mut TaskHealth) {}
}

/// How a [`Task`] is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskHealth {
    /// Its name.
    pub name: String,
    /// What is wrong, a sentence for each thing.
    pub causes: Vec<String>,
    /// False while the app cannot do its work for want of it.
    pub is_ready: bool,
    /// How often it has been run again.
    pub restarts: u64,
    /// What it measures.
    pub metrics: Vec<Metric>,
}

impl TaskHealth {
    /// The value of the metric with this name.
    pub fn metric(&self, name: &str) -> Option<f64> {
        Some(self.metrics.iter().find(|it| it.name == name)?.value)
    }
}

/// One of a task's measurements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Metric {
    /// What follows `callboard_`. A counter's name ends in `_total`.
    pub name: &'static str,
    /// One sentence.
    pub help: &'static str,
    /// Its value just now.
    pub value: f64,
}

/// An app's tasks.
#[derive(Clone, Default)]
pub struct Tasks(Vec<Supervised>, Arc<Mutex<Vec<(&'static str, Troubles)>>>);

/// Says what is wrong just now, a sentence for each thing.
pub type Troubles = Arc<dyn Fn() -> Vec<String> + Send + Sync>;

/// A task, and what the engine knows about it.
#[derive(Clone)]
pub struct Supervised {
    /// The task.
    pub task: Arc<dyn Task>,
    /// See [`TaskHealth::restarts`].
    pub restarts: Arc<AtomicU64>,
    /// Why it keeps ending, if it does.
    pub trouble: watch::Sender<Option<String>>,
}

impl Tasks {
    /// Adds one.
    pub fn push(&mut self, task: impl Task) {
        self.0.push(Supervised {
            task: Arc::new(task),
            restarts: Arc::default(),
            trouble: watch::Sender::new(None),
        });
    }

    /// Shows work of a broker's own as the task `name`, while it has troubles.
    pub fn watch(&self, name: &'static str, troubles: Troubles) {
        let mut watched = self.1.lock().unwrap_or_else(PoisonError::into_inner);
        watched.push((name, troubles));
    }

    /// Each, in the order that they were added.
    pub fn all(&self) -> &[Supervised] {
        &self.0
    }

    /// The first of this type.
    pub fn find(&self, of: TypeId) -> Option<&dyn Any> {
        let mut tasks = self.0.iter().map(|it| &*it.task as &dyn Any);
        tasks.find(|it| (*it).type_id() == of)
    }

    /// How each is doing.
    pub fn health(&self) -> Vec<TaskHealth> {
        let health = self.0.iter().map(|it| {
            let mut health = TaskHealth {
                name: it.task.name().to_owned(),
                causes: Vec::from_iter(it.trouble.borrow().clone()),
                is_ready: true,
                restarts: it.restarts.load(Ordering::Relaxed),
                metrics: Vec::new(),
            };
            it.task.report(&mut health);
            health
        });
        let mut causes = BTreeMap::<_, Vec<_>>::new();
        for (name, troubles) in &*self.1.lock().unwrap_or_else(PoisonError::into_inner) {
            causes.entry(*name).or_default().extend(troubles());
        }
        let troubled = causes.into_iter().filter(|it| !it.1.is_empty());
        let troubled = troubled.map(|(name, causes)| TaskHealth {
            name: name.to_owned(),
            causes,
            is_ready: true,
            restarts: 0,
            metrics: Vec::new(),
        });
        health.chain(troubled).collect()
    }
}
