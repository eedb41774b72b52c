//! Round trips that many senders share. One confirms every Core message that was sent before it.

use std::{cell::RefCell, rc::Rc, time::Duration};

use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, Shared},
};
use tokio::time::sleep;

use super::link::Link;

type Trip = Shared<LocalBoxFuture<'static, Result<(), String>>>;

pub(super) struct Trips {
    link: Rc<Link>,
    /// How long a trip waits for more to confirm.
    gather: Duration,
    latest: Rc<RefCell<Latest>>,
}

#[derive(Default)]
struct Latest {
    trip: Option<Trip>,
    has_left: bool,
}

impl Trips {
    pub(super) fn new(link: Rc<Link>, gather: Duration) -> Self {
        Self {
            link,
            gather,
            latest: Rc::default(),
        }
    }

    /// A round trip that has not left yet.
    pub(super) fn next(&self) -> Trip {
        let mut latest = self.latest.borrow_mut();
        if let Some(trip) = latest.trip.as_ref().filter(|_| !latest.has_left) {
            return trip.clone();
        }
        let (link, gather, shared) = (self.link.clone(), self.gather, Rc::downgrade(&self.latest));
        let earlier = latest.trip.take();
        let trip = async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            if !gather.is_zero() {
                sleep(gather).await;
            }
            if let Some(latest) = shared.upgrade() {
                latest.borrow_mut().has_left = true;
            }
            link.round_trip().await
        };
        latest.has_left = false;
        latest.trip.insert(trip.boxed_local().shared()).clone()
    }
}
