use std::marker::PhantomData;

use tokio::sync::watch;

use crate::{Headers, Message};

/// What a handler can know besides its payload. `S` is the app's state.
pub struct Context<'a, Cx = (), S = ()> {
    message: &'a Message,
    attempt: u32,
    state: &'a S,
    stopping: &'a watch::Receiver<bool>,
    broker: PhantomData<fn() -> Cx>,
}

impl<'a, Cx, S> Context<'a, Cx, S> {
    #[doc(hidden)]
    pub fn new(
        message: &'a Message,
        attempt: u32,
        state: &'a S,
        stopping: &'a watch::Receiver<bool>,
    ) -> Self {
        Self {
            message,
            attempt,
            state,
            stopping,
            broker: PhantomData,
        }
    }

    /// The state that `on_startup` made.
    pub fn state(&self) -> &'a S {
        self.state
    }

    /// The concrete subject or topic that the message was first published to, also on a retry.
    pub fn subject(&self) -> &'a str {
        &self.message.subject
    }

    /// Which delivery of the message this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The message's headers.
    pub fn headers(&self) -> &'a Headers {
        &self.message.headers
    }

    /// The message as the broker delivered it.
    pub fn message(&self) -> &'a Message {
        self.message
    }

    /// Resolves when shutdown begins, so that a long handler can stop early.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<Cx, S> {
        let mut stopping = self.stopping.clone();
        async move {
            // An error means that the app is gone, which is as stopped as it gets.
            let _ = stopping.wait_for(|stopping| *stopping).await;
        }
    }

    /// The same context for code that takes no state.
    pub fn without_state(&self) -> Context<'a, Cx> {
        Context::new(self.message, self.attempt, &(), self.stopping)
    }
}
