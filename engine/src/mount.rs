//! Mounting handlers on a broker, and each mount's settings.

use std::{any::Any, marker::PhantomData, sync::Arc, time::Duration};

use callboard_actors::{Job, Settings, job};
use callboard_core::{Backoff, Handle, Payload, Supervision};

use crate::{IntoSubscriber, copies::Route, source::Kind};

pub(crate) type AnyState = Arc<dyn Any + Send + Sync>;

/// Joins a handler to the app's state; `None` if that has another type.
pub(crate) type Bind = Box<dyn FnOnce(AnyState) -> Option<Arc<dyn Job>> + Send>;

/// The handlers on one broker. `S` is the app's state.
pub struct Mounts<S> {
    pub(crate) mounts: Vec<Mount>,
    state: PhantomData<fn(S)>,
}

impl<S: Send + Sync + 'static> Mounts<S> {
    pub(crate) fn new() -> Self {
        Self {
            mounts: Vec::new(),
            state: PhantomData,
        }
    }

    /// Mounts a handler, and returns its settings.
    pub fn include<H, In>(&mut self, subscriber: impl IntoSubscriber<H, In>) -> &mut Mount
    where
        H: Handle<In, (), (), (), S> + 'static,
        In: Payload + 'static,
    {
        let subscriber = subscriber.into_subscriber();
        let handler = subscriber.handler;
        let bind = move |state: AnyState| {
            // A handler that was mounted before `on_startup` takes no state.
            let stateless = |_| (Arc::new(()) as AnyState).downcast();
            Some(job(handler, state.downcast::<S>().or_else(stateless).ok()?))
        };
        let plan = Plan {
            name: subscriber.name.into(),
            source: subscriber.source.0,
            settings: Settings::default(),
            dead_letter: None,
            out_retry: None,
            route: None,
        };
        let index = self.mounts.len();
        self.mounts.push(Mount {
            plan,
            bind: Box::new(bind),
        });
        &mut self.mounts[index]
    }
}

/// One subscription's settings, in any order. Start-up checks them.
pub struct Mount {
    pub(crate) plan: Plan,
    pub(crate) bind: Bind,
}

/// All that a transport needs to know of a mount.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) name: Arc<str>,
    pub(crate) source: Kind,
    pub(crate) settings: Settings,
    pub(crate) dead_letter: Option<String>,
    pub(crate) out_retry: Option<String>,
    /// How a Core subscription's copies travel. Start-up works it out.
    pub(crate) route: Option<Route>,
}

impl Mount {
    /// Names the subscription in logs, health and dead letters. The default is the handler's name.
    ///
    /// Saved Core retries find their handler by this name after a restart.
    pub fn name(&mut self, name: impl Into<String>) -> &mut Self {
        self.plan.name = name.into().into();
        self
    }

    /// How many calls run at once. The default is one, so first attempts run in order.
    pub fn workers(&mut self, workers: usize) -> &mut Self {
        self.plan.settings.workers = workers;
        self
    }

    /// How many messages may wait for a worker.
    ///
    /// On JetStream and Pulsar the rest stay at the broker, and the default follows the handler's
    /// speed, up to 8,192. Core cannot hold them: past this limit they are dropped and counted, and
    /// the default is [`mailbox_bytes`](Self::mailbox_bytes) alone.
    pub fn mailbox(&mut self, messages: usize) -> &mut Self {
        self.plan.settings.mailbox = Some(messages);
        self
    }

    /// How much memory waiting messages may take. The default is 256 MiB, except that a Core
    /// subscription with a [`mailbox`](Self::mailbox) size has none.
    pub fn mailbox_bytes(&mut self, bytes: usize) -> &mut Self {
        self.plan.settings.mailbox_bytes = Some(bytes);
        self
    }

    /// Cancels a call that takes longer, and retries its message. The default is ten minutes; on
    /// Pulsar it is the subscription's `ack_timeout`, or none.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.plan.settings.timeout = Some(limit);
        self
    }

    /// Makes a message a dead letter once it has had this many deliveries, the first included.
    /// Without it, retries never end.
    pub fn max_attempts(&mut self, attempts: u32) -> &mut Self {
        self.plan.settings.policy.max_attempts = Some(attempts);
        self
    }

    /// The wait before a retry whose delay the handler did not name: a [`Backoff`], or a fixed
    /// `Duration`.
    pub fn backoff(&mut self, backoff: impl Into<Backoff>) -> &mut Self {
        self.plan.settings.policy.backoff = backoff.into();
        self
    }

    /// The subject or topic for dead letters, instead of the default store. If no stream retains
    /// that subject, letters are published there and kept in the default store too.
    pub fn dead_letter(&mut self, destination: impl Into<String>) -> &mut Self {
        self.plan.dead_letter = Some(destination.into());
        self
    }

    /// The Core subject that retry copies are published to, instead of the one that is read.
    ///
    /// If the app has a mount on exactly that subject, it handles the copies. Otherwise this one does.
    pub fn out_retry(&mut self, subject: impl Into<String>) -> &mut Self {
        self.plan.out_retry = Some(subject.into());
        self
    }

    /// How much memory pending Core retries may take: 2 GiB unless set. Past it, a message that
    /// asks for a retry becomes a dead letter.
    pub fn retry_bytes(&mut self, bytes: usize) -> &mut Self {
        self.plan.settings.retry_bytes = bytes;
        self
    }

    /// What happens when the handler keeps crashing. By default it just goes on.
    pub fn supervision(&mut self, supervision: Supervision) -> &mut Self {
        self.plan.settings.supervision = supervision;
        self
    }
}
