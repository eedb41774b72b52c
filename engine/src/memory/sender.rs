//! Replies, published messages and requests on the memory broker.

use callboard_core::{
    Message,
    publish::{InFlight, Outgoing, Receipt, Receipts, Sender},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::oneshot;

use super::MemoryBroker;

impl Sender for MemoryBroker {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let mut bus = self.bus.lock();
        let sent = batch.into_iter().map(|outgoing| {
            bus.publish(outgoing.message, outgoing.delay)
                .map(|_| Receipt::default())
        });
        let receipts: Receipts = sent.collect();
        Box::pin(async { InFlight(async { receipts }.boxed_local()) })
    }

    fn request(&self, mut request: Message) -> LocalBoxFuture<'static, Result<Message, String>> {
        let mut bus = self.bus.lock();
        let (answer, answered) = oneshot::channel();
        request.details_mut().reply = Some(bus.open_inbox(answer));
        let readers = bus.publish(request, None);
        Box::pin(async move {
            match readers? {
                0 => Err("nothing is subscribed to it".to_owned()),
                _ => answered.await.map_err(|_| "the broker is gone".to_owned()),
            }
        })
    }
}
