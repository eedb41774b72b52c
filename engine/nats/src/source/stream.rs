use std::time::Duration;

/// The settings of a JetStream stream that the engine makes. An existing stream is left as it is.
///
/// What is not set is the safest that the server and the account allow: three replicas, on disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct StreamSettings {
    pub(crate) replicas: Option<u8>,
    pub(crate) max_bytes: Option<u64>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) storage: Option<Storage>,
    pub(crate) retention: Retention,
}

/// Where a stream keeps its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// On disk.
    File,
    /// In memory, so they are lost when all of its replicas are down at once.
    Memory,
}

/// When a stream drops a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// Only at its limits.
    #[default]
    Limits,
    /// Also once every consumer has acknowledged it, and at once if none reads its subject.
    Interest,
    /// Also once the one consumer of its subject has acknowledged it.
    WorkQueue,
}

impl StreamSettings {
    /// Nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many servers keep it, from 1 to 5.
    pub fn replicas(mut self, replicas: u8) -> Self {
        self.replicas = Some(replicas);
        self
    }

    /// Its size. Past that a source's stream drops its oldest messages, handled or not, and the
    /// dead-letter stream refuses new ones.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Drops messages at this age, handled or not. It is at least 100 ms.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = Some(age);
        self
    }

    /// On disk or in memory.
    pub fn storage(mut self, storage: Storage) -> Self {
        self.storage = Some(storage);
        self
    }

    /// The default is [`Retention::Limits`].
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = retention;
        self
    }

    pub(crate) fn mistakes(&self) -> impl Iterator<Item = String> {
        let replicas = self.replicas.filter(|it| !(1..=5).contains(it));
        // The server reads a size of zero, or one past 63 bits, as no limit.
        let bytes = (self.max_bytes).filter(|it| !(1..=i64::MAX as u64).contains(it));
        let age = self.max_age.filter(|it| *it < Duration::from_millis(100));
        let mistakes = [
            replicas.map(|it| format!("a stream cannot have replicas({it}); use 1 to 5")),
            bytes.map(|it| {
                format!("max_bytes({it}) is no size for a stream; leave it out for none")
            }),
            age.map(|it| format!("max_age({it:?}) is too short for a stream; use 100 ms or more")),
        ];
        mistakes.into_iter().flatten()
    }
}
