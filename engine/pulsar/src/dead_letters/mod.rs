//! Dead letters, named and labelled as the Java client's are.

pub(crate) mod cursor;

use callboard_core::{
    DeadLetter, Message,
    broker::{BrokerFuture, DeadLetterStore, LetterCursor, Plan},
};
use futures_util::TryFutureExt;

use crate::{PulsarSubscription, client::PulsarConnection, producer::Producer, source::topic};

pub(crate) const JAVA_HEADERS: [&str; 3] = ["REAL_TOPIC", "REAL_SUBSCRIPTION", "ORIGIN_MESSAGE_ID"];

pub(crate) struct TopicLetters {
    connection: PulsarConnection,
    producer: Producer,
    plan: Plan,
    source: PulsarSubscription,
}

impl TopicLetters {
    pub(crate) fn new(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Self {
        Self {
            connection: connection.clone(),
            producer: connection
                .producer
                .keeping_for(PulsarSubscription::DEAD_LETTERS),
            plan: plan.clone(),
            source: source.clone(),
        }
    }
}

impl DeadLetterStore for TopicLetters {
    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        Box::pin(cursor::open(&self.connection, &self.plan, &self.source).err_into())
    }

    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        let mut message = Message::clone(&letter.message);
        let source = topic::full(topic::split(&message.subject).0);
        let default = format!("{source}{}", self.source.letter_suffix());
        let headers = &mut message.headers;
        let values = [
            source,
            self.source.name.clone(),
            message.position.to_string(),
        ];
        for (name, value) in JAVA_HEADERS.into_iter().zip(values) {
            headers.insert(name, value);
        }
        letter.describe(headers);
        let destination = self.plan.dead_letter.as_ref().unwrap_or(&default);
        Box::pin(self.producer.send(destination, message, None))
    }
}
