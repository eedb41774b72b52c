//! What replicas share at their broker: logs that say what is done, and channels that say who is there.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{future::LocalBoxFuture, stream::LocalBoxStream};

use super::BrokerFuture;

/// A place in a log or a source, in the broker's own terms. Later ones are greater, and 0 is before all.
pub type Offset = u128;

/// An app's logs and channels. Their names are any text, and each is made when it is first written.
///
/// Every method gives up within a few seconds, and is then called again.
pub trait LogStore {
    /// The most bytes in a record, and in what is sent on a channel.
    fn max_record(&self) -> usize;

    /// Becomes the log's only writer. Once this returns, no earlier writer can add to it.
    fn claim<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogWriter>>;

    /// Reads a log from its first record, at least through the last that was confirmed before this
    /// call. One that was never written is empty.
    fn read<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogCursor>>;

    /// Sends to all that listen to `channel`, this replica included. It returns once the broker has it.
    fn send<'a>(&'a self, channel: &'a str, payload: Bytes) -> BrokerFuture<'a, ()>;

    /// What is sent on `channel` from now on, in the same order for every listener. `with_recent`
    /// puts at least the last ten seconds first. The stream outlasts outages, and never ends.
    fn listen<'a>(
        &'a self,
        channel: &'a str,
        with_recent: bool,
    ) -> BrokerFuture<'a, LocalBoxStream<'static, Heard>>;

    /// Whether it is inside the process. A replica that is alone then has no lease to renew, and
    /// `with_recent` must reach back to each sender's last message.
    fn is_local(&self) -> bool {
        false
    }

    /// Resolves while a local one is out of reach, as a test can make it. A lease is needed then.
    fn until_cut(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }
}

/// The right to add to one log.
pub trait LogWriter {
    /// Adds a record that is not empty, and returns once that is durable.
    ///
    /// [`Busy`](crate::ErrorKind::Busy) means that this writer can add no more, as after another's
    /// claim. After any other error the same record is tried again, and may be stored twice in a row.
    fn append(&mut self, record: Bytes) -> BrokerFuture<'_, Offset>;

    /// Lets the broker remove the records before this one.
    fn trim(&mut self, first: Offset) -> BrokerFuture<'_, ()>;
}

/// One reading of a log.
pub trait LogCursor {
    /// The next few records, or none at the end.
    fn next(&mut self) -> BrokerFuture<'_, Vec<Bytes>>;
}

/// What was sent on a channel.
#[derive(Clone, Debug)]
pub struct Heard {
    /// When, since the Unix epoch. Only the difference between two is used.
    pub at: Duration,
    /// Its bytes.
    pub payload: Bytes,
}
