//! What the app has done, as a test reads it from the record.

use std::time::Duration;

use callboard_core::MAX_DELAY;
use callboard_nats::subject;

use super::{Calls, Published, TestApp, record::Facts};
use crate::DeadLetter;

impl TestApp {
    /// The finished calls of a subscription so far.
    ///
    /// # Panics
    /// If the app has no subscription of that name.
    #[track_caller]
    pub fn subscription(&self, name: &str) -> Calls {
        let (clients, facts) = (self.clients(), self.environment.record.facts.borrow());
        let codec = clients
            .0
            .iter()
            .find_map(|it| it.find(|plan| *plan.name == *name));
        // One that is unmounted keeps its calls.
        let Some(codec) = codec.or_else(|| facts.calls.get(name).map(|_| Default::default()))
        else {
            let names = Vec::from_iter(self.health().subscriptions.into_iter().map(|it| it.name));
            panic!("the app has no subscription {name:?}; it has {names:?}");
        };
        Calls {
            name: name.to_owned(),
            calls: facts.calls.get(name).cloned().unwrap_or_default(),
            codec,
        }
    }

    /// What the app has published to subjects or topics that match `pattern`, retry copies included.
    /// What a broker refused, or a stream took for a duplicate, is not.
    pub fn published(&self, pattern: &str) -> Published {
        let (clients, facts) = (self.clients(), self.environment.record.facts.borrow());
        let all = facts.published.iter();
        let matching = all.filter(|(_, message)| subject::covers(pattern, &message.subject));
        let with_codec = matching.map(|(broker, message)| {
            let codec = clients.0.get(*broker).map(|it| it.codec(&message.subject));
            (message.clone(), codec.unwrap_or_default())
        });
        let (messages, codecs) = with_codec.unzip();
        Published {
            pattern: pattern.to_owned(),
            messages,
            codecs,
        }
    }

    /// Every dead letter so far.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.environment.record.facts.borrow().letters.clone()
    }

    /// The latest publishes, calls, dead letters and faults, a line for each.
    pub fn history(&self) -> String {
        self.environment.record.history()
    }

    /// Moves time on until a subscription has finished `calls` calls in all, and returns them.
    ///
    /// # Panics
    /// If that takes longer than `limit`.
    pub async fn wait_for(&self, name: &str, calls: usize, limit: Duration) -> Calls {
        self.subscription(name);
        let mut facts = self.environment.record.facts.subscribe();
        let is_met = |facts: &Facts| facts.calls.get(name).map_or(0, Vec::len) >= calls;
        let met = async { _ = facts.wait_for(is_met).await };
        let _ = self
            .run(tokio::time::timeout(limit.min(MAX_DELAY), met))
            .await;
        let seen = self.subscription(name);
        assert!(
            seen.len() >= calls,
            "expected {calls} calls within {limit:?}, but {seen}{}",
            self.real_time_hint()
        );
        seen
    }
}
