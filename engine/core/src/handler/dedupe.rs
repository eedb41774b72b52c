//! Remembering which messages have been handled.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use crate::{Message, Position, broker::Delivery};

/// Acknowledges a message without a call if one with the same id was handled a short while ago.
///
/// An id is remembered once its message is acknowledged, so retries still run. The memory is this
/// process's own: it does not span replicas or restarts. A message with no id always runs.
#[derive(Clone, Debug)]
pub struct Dedupe {
    by: By,
    window: Duration,
    capacity: usize,
}

#[derive(Clone, Debug)]
enum By {
    MessageId,
    Key,
    Header(String),
}

impl Dedupe {
    /// By the id that the publisher gave, or else by the message's position at the broker.
    pub fn by_message_id(window: Duration) -> Self {
        Self {
            by: By::MessageId,
            window,
            capacity: 100_000,
        }
    }

    /// By Pulsar's key, or NATS's concrete subject.
    pub fn by_key(window: Duration) -> Self {
        Self {
            by: By::Key,
            ..Self::by_message_id(window)
        }
    }

    /// By this header.
    pub fn by_header(name: impl Into<String>, window: Duration) -> Self {
        Self {
            by: By::Header(name.into()),
            ..Self::by_message_id(window)
        }
    }

    /// How many ids are remembered at most: 100,000 unless set. The oldest go first.
    #[must_use]
    pub fn capacity(mut self, ids: usize) -> Self {
        self.capacity = ids;
        self
    }

    fn id(&self, message: &Message) -> Option<Arc<[u8]>> {
        let id = match &self.by {
            By::Key => message.key()?,
            By::Header(name) => message.headers.get_str(name)?.as_bytes(),
            By::MessageId => match message.id() {
                Some(id) => id.as_bytes(),
                // No publisher's id begins with a line break.
                None => return Some(format!("\n{}", message.position.id()?).as_bytes().into()),
            },
        };
        Some(id.into())
    }
}

/// One subscription's memory for its [`Dedupe`].
pub struct Handled {
    dedupe: Dedupe,
    ids: HashMap<Arc<[u8]>, Claim>,
    by_age: VecDeque<(Instant, Arc<[u8]>)>,
}

struct Claim {
    at: Instant,
    /// The message that is being handled under this id, until it is done.
    running: Option<Arc<Message>>,
}

impl Handled {
    /// One that remembers nothing yet.
    pub fn new(dedupe: Dedupe) -> Self {
        Self {
            dedupe,
            ids: HashMap::new(),
            by_age: VecDeque::new(),
        }
    }

    /// Says whether the message is to run, and if so holds its id until [`end`](Self::end).
    pub fn claim(&mut self, received: &Delivery, now: Instant) -> bool {
        let message = &received.message;
        let Some(id) = self.dedupe.id(message) else {
            return true;
        };
        while let Some((at, old)) = self.by_age.front()
            && (now - *at >= self.dedupe.window || self.by_age.len() > self.dedupe.capacity)
        {
            if self.ids.get(old).is_some_and(|claim| claim.at == *at) {
                self.ids.remove(old);
            }
            self.by_age.pop_front();
        }
        let is_duplicate = self.ids.get(&id).is_some_and(|claim| {
            // Acknowledging another delivery of the running message would remove its safety net.
            claim.running.as_ref().is_none_or(|running| {
                let is_same = Arc::ptr_eq(running, message)
                    || (message.position != Position::Nowhere
                        && running.position == message.position);
                received.attempt == 1 && !is_same
            })
        });
        if !is_duplicate {
            self.by_age.push_back((now, id.clone()));
            self.ids.insert(
                id,
                Claim {
                    at: now,
                    running: Some(message.clone()),
                },
            );
        }
        !is_duplicate
    }

    /// Keeps the id of a message that is done, and frees any other.
    pub fn end(&mut self, message: &Message, is_done: bool) {
        let Some(id) = self.dedupe.id(message) else {
            return;
        };
        match self.ids.get_mut(&id) {
            Some(claim) if is_done => claim.running = None,
            _ => drop(self.ids.remove(&id)),
        }
    }
}
