//! Round trips that many senders share. One confirms every Core message that was sent before it.

use std::{cell::RefCell, rc::Rc, time::Duration};

use callboard_core::BrokerError;
use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, Shared},
};
use tokio::{sync::Semaphore, time::sleep};

use super::link::Link;

/// Each has a subscription, and more would only confirm fewer messages each.
const MAX_UNDER_WAY: usize = 2;

pub(crate) type RoundTrip = Shared<LocalBoxFuture<'static, Result<(), BrokerError>>>;

pub(crate) struct RoundTrips {
    link: Rc<Link>,
    /// How long a trip waits for more to confirm.
    gather: Duration,
    waiting: Rc<RefCell<Option<RoundTrip>>>,
    permits: Rc<Semaphore>,
}

impl RoundTrips {
    pub(crate) fn new(link: Rc<Link>, gather: Duration) -> Self {
        Self {
            link,
            gather,
            waiting: Rc::default(),
            permits: Rc::new(Semaphore::new(MAX_UNDER_WAY)),
        }
    }

    /// A round trip that has not left yet.
    pub(crate) fn next(&self) -> RoundTrip {
        let make = || {
            let (link, gather, permits) = (self.link.clone(), self.gather, self.permits.clone());
            let waiting = Rc::downgrade(&self.waiting);
            let trip = async move {
                if !gather.is_zero() {
                    sleep(gather).await;
                }
                let _permit = permits.acquire().await;
                if let Some(waiting) = waiting.upgrade() {
                    waiting.take();
                }
                link.round_trip().await
            };
            trip.boxed_local().shared()
        };
        self.waiting.borrow_mut().get_or_insert_with(make).clone()
    }
}
