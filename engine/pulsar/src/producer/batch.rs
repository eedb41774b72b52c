//! Replies and published messages on Pulsar.

use callboard_core::{
    BrokerError,
    publish::{self, InFlight, Outgoing, Receipt},
};
use futures_util::{FutureExt, future::LocalBoxFuture};

use super::Producer;

/// Refuses what Pulsar has no way to carry.
pub(crate) fn check(outgoing: &Outgoing) -> Result<(), BrokerError> {
    match outgoing.needs_stream {
        true => Err(BrokerError::invalid(
            "expectations are for JetStream, and this is Pulsar",
        )),
        false => Ok(()),
    }
}

impl publish::Producer for Producer {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let sent = batch.into_iter().map(|it| {
            let topic = it.message.subject.clone();
            check(&it).map(|()| Producer::send(self, &topic, it.message, it.delay))
        });
        let sent: Vec<_> = sent.collect();
        let receipts = async {
            let mut receipts = Vec::with_capacity(sent.len());
            for receipt in sent {
                receipts.push(match receipt {
                    Ok(receipt) => receipt
                        .await
                        .map(|()| Receipt::default())
                        .map_err(Into::into),
                    Err(error) => Err(error),
                });
            }
            receipts
        };
        Box::pin(async { InFlight(receipts.boxed_local()) })
    }
}
