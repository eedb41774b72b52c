use std::{any::TypeId, marker::PhantomData, sync::Arc, time::SystemTime};

use tokio::sync::watch;

use crate::{
    Headers, Message, Publisher, Task, Tasks, Transaction, Transactions,
    broker::{Delivery, Parameters},
};

/// What a handler can know besides its payload. `S` is the app's state.
///
/// For a batch, [`batch`](Self::batch) has every message, and the other methods speak of the first.
pub struct Context<'a, Cx = (), S = ()> {
    received: &'a [Delivery],
    state: &'a S,
    info: &'a SubscriptionInfo,
    transactions: &'a Transactions,
    broker: PhantomData<fn() -> Cx>,
}

/// What is the same for every call of one subscription.
pub struct SubscriptionInfo {
    /// Its name.
    pub name: Arc<str>,
    /// The JetStream stream that it reads.
    pub stream: Option<String>,
    /// Those of its source.
    pub parameters: Parameters,
    /// Turns true when it begins to stop.
    pub stopping: watch::Receiver<bool>,
    /// What its handler publishes with.
    pub publisher: Publisher,
    /// The app's.
    pub tasks: Tasks,
}

impl SubscriptionInfo {
    /// The context of a call with these deliveries, of which there is at least one.
    #[inline]
    pub fn context<'a, Cx, S>(
        &'a self,
        received: &'a [Delivery],
        state: &'a S,
        transactions: Option<&'a Transactions>,
    ) -> Context<'a, Cx, S> {
        Context {
            received,
            state,
            info: self,
            transactions: transactions.unwrap_or(Transactions::NONE),
            broker: PhantomData,
        }
    }
}

impl<'a, Cx, S> Context<'a, Cx, S> {
    /// The state that `on_startup` made.
    pub fn state(&self) -> &'a S {
        self.state
    }

    /// The concrete subject or topic that the message was first published to, also on a retry.
    pub fn subject(&self) -> &'a str {
        &self.message().subject
    }

    /// Which delivery of the message this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.received[0].attempt
    }

    /// The time of day. In a `TestApp` it follows the virtual clock.
    pub fn now(&self) -> SystemTime {
        crate::now()
    }

    /// The message's headers.
    pub fn headers(&self) -> &'a Headers {
        &self.message().headers
    }

    /// The message as the broker delivered it, with its position, key and times.
    pub fn message(&self) -> &'a Message {
        &self.received[0].message
    }

    /// The message behind each element of a batch, in the same order.
    pub fn batch(&self) -> &'a [Delivery] {
        self.received
    }

    /// The subscription's name.
    pub fn subscription(&self) -> &'a str {
        &self.info.name
    }

    /// The JetStream stream that the subscription reads, if it reads one.
    pub fn stream(&self) -> Option<&'a str> {
        self.info.stream.as_deref()
    }

    pub(super) fn parameters(&self) -> &'a Parameters {
        &self.info.parameters
    }

    /// Publishes on the subscription's broker, with its codec and middleware.
    pub fn publisher(&self) -> Publisher {
        self.info.publisher.because_of(&self.received[0].message)
    }

    /// The transaction of this type that an argument has [begun](crate::Extract::begin).
    pub fn transaction<T: Transaction>(&self) -> Option<&'a T> {
        self.transactions.get()
    }

    /// The app's task of this type.
    pub fn task<T: Task>(&self) -> Option<&'a T> {
        self.info.tasks.find(TypeId::of::<T>())?.downcast_ref()
    }

    /// Resolves when shutdown or an unmount begins, so that a long handler can stop early.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<Cx, S> {
        let mut stopping = self.info.stopping.clone();
        async move {
            // An error means that the app is gone, which is as stopped as it gets.
            let _ = stopping.wait_for(|stopping| *stopping).await;
        }
    }

    /// The same context for code that takes no state.
    pub fn without_state(&self) -> Context<'a, Cx> {
        self.info
            .context(self.received, &(), Some(self.transactions))
    }
}
