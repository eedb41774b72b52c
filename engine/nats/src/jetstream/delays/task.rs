//! Starts, wakes and stops the [`Relay`].

use std::{cell::RefCell, rc::Rc};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::timeout,
};

use super::{relay::Relay, stream::DelayStream, troubles::Troubles};
use crate::{connection::link::LAST_WORD, publish::NatsProducer};

pub(super) struct RelayTask {
    /// Until it starts.
    run: RefCell<Option<LocalBoxFuture<'static, ()>>>,
    task: RefCell<JoinSet<()>>,
    pub(super) troubles: Troubles,
    has_stream: Rc<Notify>,
    is_stopping: watch::Sender<bool>,
}

impl RelayTask {
    pub(super) fn new(stream: Rc<DelayStream>, producer: Rc<NatsProducer>) -> Self {
        let (has_stream, is_stopping) = (Rc::new(Notify::new()), watch::Sender::new(false));
        let troubles = Troubles::new(&stream.name);
        let relay = Relay::new(stream, producer, troubles.clone(), is_stopping.subscribe());
        Self {
            run: Some(relay.run(has_stream.clone()).boxed_local()).into(),
            task: RefCell::default(),
            troubles,
            has_stream,
            is_stopping,
        }
    }

    pub(super) fn start(&self) {
        if let Some(run) = self.run.take() {
            self.task.borrow_mut().spawn_local(run);
        }
    }

    /// Says that the stream is there.
    pub(super) fn wake(&self) {
        self.start();
        self.has_stream.notify_one();
    }

    pub(super) async fn stop(&self) {
        self.is_stopping.send_replace(true);
        self.run.take();
        let _ = timeout(LAST_WORD, self.task.take().join_next()).await;
    }
}
