//! A source that is read by offset, for an owner that keeps its own position.

use super::{BrokerFuture, Delivery, Offset};
use crate::Message;

/// A source whose messages can be read again from any offset, with no acknowledgements.
pub trait Seekable {
    /// Names its logs and channels. It must be the same on every replica and in every run.
    fn name(&self) -> String;

    /// Names what its offsets count in, where they hold for every source of that name: the stream,
    /// and not the durable.
    fn origin(&self) -> Option<String> {
        None
    }

    /// How many partitions the broker itself has for it. Without any, every reader gets every
    /// message, and the engine sorts them by key.
    fn partitions(&self) -> Option<u32> {
        None
    }

    /// Which of those a key belongs in.
    fn partition_of(&self, _key: &[u8]) -> Option<u32> {
        None
    }

    /// Has the broker keep its messages from now on. `is_new` says that it has no logs yet. What only
    /// reads the logs does not call this.
    fn subscribe(&self, _is_new: bool) -> BrokerFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// Where a partition goes on, whose log says that it has read through `offset`, or is new.
    fn resume(&self, partition: u32, offset: Option<Offset>) -> BrokerFuture<'_, Resume>;

    /// Reads what follows `after`, in one of its own partitions if it has any. `is_again` says that
    /// this was read before.
    fn reader(&self, partition: Option<u32>, after: Offset, is_again: bool) -> Box<dyn Reader>;

    /// Asks the broker how far a reader that has come to `after` must read, to have all that is stored
    /// by now. It may name a later offset, but gives `after` if nothing is to come.
    fn end(&self, _partition: Option<u32>, after: Offset) -> BrokerFuture<'_, Offset> {
        Box::pin(async move { Ok(after) })
    }

    /// The message at `offset`, if the offset alone says what it is.
    fn make(&self, _offset: Offset) -> Option<Message> {
        None
    }

    /// Whether it may be read while no worker is free.
    fn is_read_ahead(&self) -> bool {
        true
    }

    /// Says that a partition needs nothing before `first` any more. It is called every few seconds.
    fn release(&self, _partition: u32, _first: Offset) -> BrokerFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}

/// See [`Seekable::resume`].
#[derive(Clone, Debug)]
pub enum Resume {
    /// After this offset: the log's own, or for a new log where the source starts.
    After(Offset),
    /// At the beginning, since the source was made again and the log's offsets mean nothing. The
    /// text says so.
    Anew(String),
}

/// One pass over a [`Seekable`]. It is dropped at any time.
pub trait Reader {
    /// Waits for the next messages: about `room` and a few MiB at most, with none skipped or repeated.
    /// It also returns, perhaps with none, on first reaching the end, and within a few seconds after
    /// [`Batch::reached`] could move.
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) means that its offsets no longer hold, so that its
    /// partitions must [resume](Seekable::resume). After any other error it is called again.
    fn next(&mut self, room: usize) -> BrokerFuture<'_, Batch>;
}

/// What a [`Reader`] has read.
#[derive(Debug, Default)]
pub struct Batch {
    /// First attempts, in order. One that was published with a delay has its time in
    /// [`History::due`](crate::History::due).
    pub deliveries: Vec<(Offset, Delivery)>,
    /// No message through here is still to come.
    pub reached: Offset,
    /// About how many messages follow.
    pub backlog: u64,
    /// Says what the broker removed before it could be read, if it has.
    pub loss: Option<String>,
}
