//! Dead letters, named and labelled as the Java client's are.

use callboard_core::{DeadLetter, Message, transport::Outlet};
use futures_util::future::LocalBoxFuture;

use super::producer::Producer;
use crate::{PulsarSubscription, mount::Plan, source::topic};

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
        headers.insert("REAL_TOPIC", source);
        headers.insert("REAL_SUBSCRIPTION", &self.subscription);
        headers.insert("ORIGIN_MESSAGE_ID", message.position.to_string());
        letter.describe(headers);
        let destination = self.destination.as_ref().unwrap_or(&default);
        Box::pin(self.producer.send(destination, message, None))
    }
}
