//! The named subscription on one partition.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
};

use callboard_core::{BrokerError, broker::Concern};
use pulsar::proto::{
    CommandSubscribe, ServerError,
    command_subscribe::{InitialPosition, SubType},
};

use super::Shared;
use crate::{
    connection::link::Attachment,
    protocol::{fault::Fault, place::Place},
    source::topic,
};

pub(super) struct Partition {
    pub(super) shared: Rc<Shared>,
    /// The full name.
    pub(super) name: String,
    /// Its readers hold it, so that the subscription does not expire as idle.
    consumer: RefCell<Weak<Attachment>>,
    /// Whether this process had to make the subscription, and has not looked into that.
    pub(super) was_made: Cell<bool>,
    /// The last entry, when a reader had waited for more in vain. The broker's own markers and aborted
    /// transactions are never sent.
    pub(super) unsent_end: Cell<Option<Place>>,
}

impl Partition {
    pub(super) fn new(shared: &Rc<Shared>, name: &str) -> Rc<Self> {
        Rc::new(Self {
            shared: shared.clone(),
            name: name.to_owned(),
            consumer: RefCell::default(),
            was_made: Cell::new(false),
            unsent_end: Cell::new(None),
        })
    }

    /// Makes the subscription if need be. One that was deleted must skip nothing.
    pub(super) async fn provide(&self, is_new: bool) -> Result<(), BrokerError> {
        let start = match is_new && self.shared.source.starts_at_latest {
            true => InitialPosition::Latest,
            false => InitialPosition::Earliest,
        };
        match self.subscribe(start).await {
            // The release before this one may still be running. It is waited for later.
            Err(fault) if fault.code != Some(ServerError::ConsumerBusy) => Err(self.explain(fault)),
            _ => Ok(()),
        }
    }

    pub(super) fn short_name(&self) -> &str {
        topic::short(&self.name)
    }

    pub(super) fn explain(&self, fault: Fault) -> BrokerError {
        let hint = match fault.code {
            Some(ServerError::ConsumerBusy) => {
                " while its subscription has other kinds of consumer"
            }
            _ => "",
        };
        (fault.during(format_args!("read {:?}{hint}", self.short_name()))).into()
    }

    /// A consumer that is sent nothing.
    pub(super) async fn join(&self) -> Result<Rc<Attachment>, Fault> {
        let known = self.consumer.borrow().upgrade();
        if let Some(consumer) = known.filter(|it| it.end().is_none()) {
            return Ok(consumer);
        }
        // Subscribing would make a deleted topic again, and perhaps not as it was.
        self.check_count().await?;
        let consumer = Rc::new(self.subscribe(InitialPosition::Earliest).await?);
        self.consumer.replace(Rc::downgrade(&consumer));
        Ok(consumer)
    }

    async fn subscribe(&self, start: InitialPosition) -> Result<Attachment, Fault> {
        let (connection, subscription) = (&self.shared.connection, &self.shared.source.name);
        let is_missing = match connection.try_name(&self.name, subscription).await {
            Err(fault) => fault.code == Some(ServerError::TopicNotFound),
            Ok(()) => true,
        };
        self.was_made.set(self.was_made.get() || is_missing);
        let command = CommandSubscribe {
            topic: self.name.clone(),
            subscription: subscription.clone(),
            // Any replica may then join it and acknowledge cumulatively.
            sub_type: SubType::Failover.into(),
            initial_position: Some(start.into()),
            ..Default::default()
        };
        connection.subscribe_durably(&command).await
    }

    /// With another count of partitions, keys go to partitions that do not have their state.
    pub(super) async fn check_count(&self) -> Result<(), Fault> {
        let Shared {
            connection,
            topic,
            names,
            ..
        } = &*self.shared;
        let now = connection.lookup.existing_partitions(topic).await?;
        let text = match now.len() {
            _ if now == *names => return Ok(()),
            0 => "the topic was deleted".to_owned(),
            count => format!(
                "the topic's partitions have changed, from {} to {count}, which moves keys between them",
                names.len(),
            ),
        };
        Err(Fault::new(Concern::Subscription, text))
    }

    pub(super) fn report_deletion(&self) {
        self.shared.lose(format!(
            "{:?} or its subscription {:?} was deleted and made again; messages that were unread may be gone",
            self.short_name(),
            self.shared.source.name,
        ));
    }
}
