use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::Message;

/// What happens to a subscription whose handler keeps crashing: panicking or timing out.
///
/// Each crash always costs its message one attempt. By default that is all, however many there are.
/// A budget counts distinct messages, so one poison message spends one, however often it returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Supervision(Option<Limit>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Limit {
    crashes: usize,
    window: Duration,
    then: Escalation,
}

/// What a spent crash budget leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escalation {
    /// The subscription pauses until it is resumed.
    Pause,
    /// The app shuts down with an error.
    StopApp,
}

impl Supervision {
    /// Pauses the subscription when more than `crashes` messages crash it within `window`.
    pub const fn pause_after(crashes: usize, window: Duration) -> Self {
        Self(Some(Limit {
            crashes,
            window,
            then: Escalation::Pause,
        }))
    }

    /// Stops the app with an error when more than `crashes` messages crash it within `window`.
    pub const fn stop_after(crashes: usize, window: Duration) -> Self {
        Self(Some(Limit {
            crashes,
            window,
            then: Escalation::StopApp,
        }))
    }
}

/// The recent crashes of one subscription, held against its [`Supervision`].
#[derive(Debug)]
pub struct CrashBudget {
    supervision: Supervision,
    recent: VecDeque<(Instant, u64)>,
}

impl CrashBudget {
    /// A budget with nothing spent.
    pub fn new(supervision: Supervision) -> Self {
        Self {
            supervision,
            recent: VecDeque::new(),
        }
    }

    /// Counts a crash. When that is one too many, says what to do and starts afresh.
    pub fn spend(&mut self, message: &Message, now: Instant) -> Option<Escalation> {
        let limit = self.supervision.0?;
        let instance = message.identity();
        self.recent
            .retain(|&(at, other)| other != instance && now - at < limit.window);
        self.recent.push_back((now, instance));
        (self.recent.len() > limit.crashes).then(|| {
            self.recent.clear();
            limit.then
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_is_spent_by_distinct_messages_within_the_window(
            allowed in 0..5_usize,
            crashes in vec((0..6_u8, 0..7_u64), 0..60),
        ) {
            let window = Duration::from_secs(10);
            let mut budget = CrashBudget::new(Supervision::pause_after(allowed, window));
            let mut endless = CrashBudget::new(Supervision::default());
            let mut now = Instant::now();
            let mut history = Vec::new();
            for (id, pause) in crashes {
                now += Duration::from_secs(pause);
                history.push((now, id));
                let recent = history.iter().filter(|(at, _)| now - *at < window);
                let is_spent = recent.map(|(_, id)| id).collect::<HashSet<_>>().len() > allowed;
                let message = Message::new("jobs", vec![id]);
                prop_assert_eq!(budget.spend(&message, now), is_spent.then_some(Escalation::Pause));
                prop_assert_eq!(endless.spend(&message, now), None);
                if is_spent {
                    history.clear();
                }
            }
        }
    }
}
