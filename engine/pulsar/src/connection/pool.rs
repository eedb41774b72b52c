//! One link for each broker, made when it is first needed and again when it has ended.

use std::{collections::HashMap, sync::Arc};

use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;

use super::{
    dial::{Dialer, Route},
    link::{Arrivals, Link},
};
use crate::protocol::fault::Fault;

type Attempt = Shared<BoxFuture<'static, Result<Arc<Link>, Fault>>>;

pub(crate) struct Pool {
    pub(crate) dialer: Arc<Dialer>,
    arrivals: Option<Arrivals>,
    is_for_producers: bool,
    links: Mutex<HashMap<Route, Attempt>>,
}

impl Pool {
    pub(crate) fn new(dialer: Arc<Dialer>, arrivals: Option<Arrivals>) -> Self {
        Self {
            dialer,
            arrivals,
            is_for_producers: false,
            links: Mutex::default(),
        }
    }

    pub(crate) fn for_producers(dialer: Arc<Dialer>) -> Self {
        Self {
            is_for_producers: true,
            ..Self::new(dialer, None)
        }
    }

    /// Callers that come while a connection is being made share the attempt.
    pub(crate) fn link(&self, route: &Route) -> Attempt {
        let mut links = self.links.lock();
        links.retain(|_, attempt| match attempt.peek() {
            Some(link) => link.as_ref().is_ok_and(|link| link.is_alive()),
            None => true,
        });
        let attempt = links.entry(route.clone()).or_insert_with(|| {
            let link = Link::connect(self.dialer.clone(), route.clone(), self.arrivals.clone());
            let is_for_producers = self.is_for_producers;
            let link = link.map_ok(move |link| {
                if is_for_producers {
                    link.expect_throttling();
                }
                Arc::new(link)
            });
            let attempt = link.boxed().shared();
            // One that its callers have left must still end, since it may hold the credentials' lock.
            tokio::spawn(attempt.clone().map(drop));
            attempt
        });
        attempt.clone()
    }
}
