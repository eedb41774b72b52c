//! The subscriptions of one app, and holding back all but one, so that a death of the process has
//! one explanation.

use std::sync::{Arc, Weak};

use callboard_core::broker::Isolation;
use dashmap::DashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Subscription;

/// The subscriptions of one app.
#[derive(Clone)]
pub(crate) struct Siblings {
    all: Weak<DashMap<Arc<str>, Arc<Subscription>>>,
    isolating: Arc<Mutex<()>>,
}

struct Isolated {
    own: Arc<Subscription>,
    others: Vec<Arc<Subscription>>,
    _only_one: OwnedMutexGuard<()>,
}

impl Siblings {
    pub(crate) fn new(all: &Arc<DashMap<Arc<str>, Arc<Subscription>>>) -> Self {
        Self {
            all: Arc::downgrade(all),
            isolating: Arc::default(),
        }
    }
}

pub(super) async fn isolate(own: Arc<Subscription>) -> Option<Box<dyn Isolation>> {
    let only_one = own.app.siblings.isolating.clone().lock_owned().await;
    let all = own.app.siblings.all.upgrade()?;
    let mut others: Vec<_> = all.iter().map(|it| it.value().clone()).collect();
    others.retain(|it| !Arc::ptr_eq(it, &own));
    for other in &others {
        other.change_gate(|gate| gate.is_held = true);
    }
    Some(Box::new(Isolated {
        own,
        others,
        _only_one: only_one,
    }))
}

impl Isolation for Isolated {
    fn is_quiet(&self) -> bool {
        let mut all = self.others.iter().chain([&self.own]);
        let queued = self.own.mailbox.with(|it| it.queued());
        queued == 0 && all.all(|it| it.mailbox.with(|it| it.running()) == 0)
    }
}

impl Drop for Isolated {
    fn drop(&mut self) {
        for other in &self.others {
            other.change_gate(|gate| gate.is_held = false);
        }
    }
}
