//! Replies, published messages and requests on the memory broker.

use callboard_core::{
    BrokerError, Message,
    publish::{InFlight, Outgoing, Producer, Receipt, Receipts},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::sync::oneshot;

use super::MemoryBroker;

impl Producer for MemoryBroker {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let mut bus = self.bus.lock();
        let sent = batch.into_iter().map(|outgoing| {
            // A delayed message has no sequence yet.
            let is_stored = outgoing.needs_stream && outgoing.delay.is_none();
            if outgoing.needs_stream {
                bus.streams.provide_for(&outgoing.message.subject);
            }
            let (receipt, _) = bus.publish(outgoing.message, outgoing.delay)?;
            Ok(if is_stored || receipt.is_duplicate {
                receipt
            } else {
                Receipt::default()
            })
        });
        let receipts: Receipts = sent.collect();
        Box::pin(async { InFlight(async { receipts }.boxed_local()) })
    }

    fn request(
        &self,
        mut request: Message,
    ) -> LocalBoxFuture<'static, Result<Message, BrokerError>> {
        let mut bus = self.bus.lock();
        let (answer, answered) = oneshot::channel();
        request.details_mut().reply = Some(bus.open_inbox(answer));
        let readers = bus.publish(request, None);
        Box::pin(async move {
            match readers?.1 {
                0 => Err(BrokerError::unavailable("nothing is subscribed to it")),
                _ => answered
                    .await
                    .map_err(|_| BrokerError::unavailable("the broker is gone")),
            }
        })
    }
}
