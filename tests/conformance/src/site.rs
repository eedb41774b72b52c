//! A broker that several replicas share, as the tests of logs, partitions and entities see it.

use callboard::{Broker, Destination, Source};

/// A running broker. Tests that run side by side each get a [`Place`] there.
#[allow(async_fn_in_trait, reason = "the tests run on one thread")]
pub trait Site: Sized {
    /// Whether `TestApp` stands in for it, on virtual time.
    const IS_SIMULATED: bool = false;

    async fn open() -> Self;

    /// Makes one that shares nothing with any other. `name` is letters alone.
    async fn place(&self, name: &str) -> Place;
}

/// What one test has to itself.
pub struct Place {
    /// The app's name.
    pub app: String,
    /// Called for each replica.
    pub broker: Box<dyn Fn() -> Broker>,
    /// A durable source.
    pub source: Source,
    /// Whether the broker has partitioned it, four ways and by each message's key.
    pub is_partitioned: bool,
    /// The subject or topic that reaches it.
    pub input: String,
    /// Somewhere else, that stores what it gets.
    pub output: Destination,
}
