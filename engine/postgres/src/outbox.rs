//! Adding messages to the outbox.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use callboard_core::{
    BrokerError, Encode, Publisher,
    publish::{Destination, Publish, PublishError},
};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::PgConnection;

use crate::row::{Fallback, Row};

/// Why a message was not added to the outbox.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OutboxError {
    /// It could never be published.
    #[error(transparent)]
    Message(#[from] PublishError),
    /// The database did not take it.
    #[error("cannot add to the outbox: {}", crate::sql::describe(.0))]
    Database(#[from] sqlx::Error),
}

/// A message for the outbox. Await it to add it to its transaction.
#[must_use = "nothing is added until it is awaited"]
pub struct OutboxPublish<'a>(Result<(Publish, Publisher, Target<'a>), PublishError>);

enum Target<'a> {
    /// What a handler's transaction adds as it commits.
    Handler(&'a Mutex<Option<Vec<Row>>>),
    Connection(Arc<str>, &'a mut PgConnection),
}

impl<'a> OutboxPublish<'a> {
    pub(crate) fn within(
        publisher: &Publisher,
        rows: &'a Mutex<Option<Vec<Row>>>,
        to: Destination,
        value: &(impl Encode + ?Sized),
    ) -> Self {
        Self(Ok((
            publisher.publish(to, value),
            publisher.clone(),
            Target::Handler(rows),
        )))
    }

    pub(crate) fn outside(
        app: Option<(Arc<str>, Publisher)>,
        connection: &'a mut PgConnection,
        to: Destination,
        value: &(impl Encode + ?Sized),
    ) -> Self {
        let Some((app, publisher)) = app else {
            let cause = "no app with this database has started; give it to `with_database`";
            return Self(Err(PublishError::new(
                to.name(),
                BrokerError::unavailable(cause),
            )));
        };
        Self(Ok((
            publisher.publish(to, value),
            publisher,
            Target::Connection(app, connection),
        )))
    }

    /// Adds a header (on Pulsar, a property).
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|it| it.header(name, value))
    }

    /// Sets its id, in place of a new one. Every time that it is published it has that id.
    pub fn id(self, id: impl Into<String>) -> Self {
        self.edit(|it| it.id(id))
    }

    /// Has it published after the earlier messages of this key, whatever their destination. On
    /// Pulsar it is also the message's key. On NATS the default is its subject.
    pub fn key(self, key: impl Into<String>) -> Self {
        self.edit(|it| it.key(key))
    }

    /// Sets Pulsar's ordering key, which then orders it in place of the key.
    pub fn ordering_key(self, key: impl AsRef<[u8]>) -> Self {
        self.edit(|it| it.ordering_key(key))
    }

    /// See [`Publish::event_time`].
    pub fn event_time(self, time: SystemTime) -> Self {
        self.edit(|it| it.event_time(time))
    }

    /// See [`Publish::delay`]. Its time in the outbox counts toward the delay.
    pub fn delay(self, delay: Duration) -> Self {
        self.edit(|it| it.delay(delay))
    }

    fn edit(self, edit: impl FnOnce(Publish) -> Publish) -> Self {
        Self((self.0).map(|(publish, publisher, target)| (edit(publish), publisher, target)))
    }
}

impl<'a> IntoFuture for OutboxPublish<'a> {
    type Output = Result<(), OutboxError>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (publish, publisher, target) = self.0?;
            let outgoing = publish.prepare()?;
            let name = outgoing.message.subject.clone();
            let refuse = |cause| PublishError::new(&name, cause);
            let row = Row::new(&publisher, outgoing, Fallback::Subject).map_err(refuse)?;
            match target {
                Target::Handler(rows) => {
                    let ended = || refuse(BrokerError::invalid("its transaction has ended"));
                    rows.lock().as_mut().ok_or_else(ended)?.push(row);
                }
                Target::Connection(app, connection) => row.insert(&app, connection).await?,
            }
            Ok(())
        })
    }
}
