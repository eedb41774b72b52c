//! The running app, as its brokers see it.

use std::sync::Arc;

use super::{BrokerFuture, BrokerWait, KnownBroker, LetterCursor, Origin};
use crate::{BrokerError, Message};

/// One run of an app.
pub struct AppInstance {
    /// The app's name.
    pub app: String,
    /// Tells this run from every other.
    pub id: String,
    /// Its state folder.
    pub state: Box<dyn LocalStore>,
    /// Whether pending retry copies outlive the process.
    pub keeps_copies: bool,
    /// How long start-up still waits for a broker.
    pub wait: BrokerWait,
}

/// The state folder, for dead letters that a broker has no room for.
pub trait LocalStore {
    /// Whether it could be written to. It leaves nothing behind.
    fn check(&self) -> Result<(), BrokerError>;

    /// Returns once `letter` is on disk, under a `name` that sorts by time.
    fn store_letter(
        &self,
        name: String,
        letter: Message,
        broker: Origin,
    ) -> BrokerFuture<'static, ()>;

    /// The letters that were stored for a subscription on this broker. `restore` undoes what the
    /// broker did to each.
    fn letters(
        &self,
        subscription: &str,
        broker: Arc<dyn KnownBroker>,
        restore: fn(&mut Message),
    ) -> Box<dyn LetterCursor>;
}
