//! What is wrong with delayed messages, for health and the log.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    /// The stream was deleted, with what waited there.
    Lost,
    /// The relay gets no messages.
    Unserved,
    /// The server does not let all of them wait.
    Crowded,
    /// The message with this sequence cannot be published. Only the latest is kept.
    Refused(u64),
}

#[derive(Clone)]
pub(super) struct Troubles {
    stream: Arc<str>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// With the time at which each is over, unless it comes again.
    current: BTreeMap<Trouble, (String, Instant)>,
    logged_at: Option<Instant>,
}

impl Troubles {
    pub(super) fn new(stream: &str) -> Self {
        Self {
            stream: stream.into(),
            state: Arc::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn report(&self, trouble: Trouble, cause: impl std::fmt::Display) {
        let (mut state, now) = (self.state(), Instant::now());
        let text = format!("delayed messages in stream {}: {cause}", self.stream);
        if trouble == Trouble::Lost || state.logged_at.is_none_or(|it| now - it >= LOG_INTERVAL) {
            state.logged_at = Some(now);
            tracing::warn!("{text}");
        }
        // A refused message comes again within 30 s, though perhaps to another replica.
        let shown = Duration::from_secs(if trouble == Trouble::Lost { 600 } else { 40 });
        if let Trouble::Refused(_) = trouble {
            (state.current).retain(|it, _| !matches!(it, Trouble::Refused(_)));
        }
        state.current.insert(trouble, (text, now + shown));
    }

    pub(super) fn end(&self, trouble: Trouble) {
        self.state().current.remove(&trouble);
    }

    pub(super) fn current(&self) -> Vec<String> {
        let mut state = self.state();
        state.current.retain(|_, it| it.1 > Instant::now());
        state.current.values().map(|it| it.0.clone()).collect()
    }
}
