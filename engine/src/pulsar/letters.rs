//! Dead letters, named and labelled as the Java client's are.

use callboard_core::{DeadLetter, Message, transport::Outlet};
use futures_util::future::LocalBoxFuture;

use super::producer::Producer;
use crate::{PulsarSubscription, mount::Plan, source::topic};

pub(super) const JAVA_HEADERS: [&str; 3] = ["REAL_TOPIC", "REAL_SUBSCRIPTION", "ORIGIN_MESSAGE_ID"];

pub(super) struct LetterOutlet {
    producer: Producer,
    destination: Option<String>,
    subscription: String,
    suffix: String,
}

impl LetterOutlet {
    pub(super) fn new(producer: &Producer, plan: &Plan, source: &PulsarSubscription) -> Self {
        Self {
            producer: producer.for_letters(),
            destination: plan.dead_letter.clone(),
            subscription: source.name.clone(),
            suffix: source.letter_suffix(),
        }
    }
}

impl Outlet for LetterOutlet {
    fn store_letter<'a>(
        &'a self,
        letter: &'a DeadLetter,
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        let mut message = Message::clone(&letter.message);
        let source = topic::full(topic::split(&message.subject).0);
        let default = format!("{source}{}", self.suffix);
        let headers = &mut message.headers;
        let values = [
            source,
            self.subscription.clone(),
            message.position.to_string(),
        ];
        for (name, value) in JAVA_HEADERS.into_iter().zip(values) {
            headers.insert(name, value);
        }
        letter.describe(headers);
        let destination = self.destination.as_ref().unwrap_or(&default);
        Box::pin(self.producer.send(destination, message, None))
    }
}
