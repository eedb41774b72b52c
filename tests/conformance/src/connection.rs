//! A broker as the engine sees it, for tests of its contract.

use std::{rc::Rc, sync::Arc, time::Duration};

use callboard::{BrokerError, Message};
use callboard_core::broker::{
    AppInstance, BrokerFuture, BrokerWait, Connect, Connection, KnownBroker, LetterCursor,
    LocalStore, Origin,
};

struct NoFolder;

impl LocalStore for NoFolder {
    fn check(&self) -> Result<(), BrokerError> {
        Ok(())
    }

    fn store_letter(&self, _: String, _: Message, _: Origin) -> BrokerFuture<'static, ()> {
        unreachable!("logs need no state folder")
    }

    fn letters(
        &self,
        _: &str,
        _: Arc<dyn KnownBroker>,
        _: fn(&mut Message),
    ) -> Box<dyn LetterCursor> {
        unreachable!("logs need no state folder")
    }
}

/// Connects as the app named `test`, without waiting for the broker. It needs a `LocalSet`.
pub async fn connect(broker: impl Connect) -> Box<dyn Connection> {
    connect_as("test", &broker, Duration::ZERO).await
}

pub(crate) async fn connect_as(
    app: &str,
    broker: &(impl Connect + ?Sized),
    wait: Duration,
) -> Box<dyn Connection> {
    let instance = AppInstance {
        app: app.to_owned(),
        id: format!("{:016x}", fastrand::u64(..)),
        state: Box::new(NoFolder),
        keeps_copies: false,
        wait: BrokerWait::new(wait),
    };
    broker.connect(Rc::new(instance)).await.unwrap()
}
