//! The task that feeds one broker's producer.

use std::{rc::Rc, time::Duration};

use callboard_core::{
    BrokerError, Message,
    publish::{Outgoing, ProduceRequest, Producer, Receipt},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::timeout,
};

/// How many requests are looked at together.
const AT_ONCE: usize = 256;

/// Sends requests in the order that they come, and never waits for one's receipts to send the next.
pub async fn run_producer(
    producer: Rc<dyn Producer>,
    mut requests: mpsc::UnboundedReceiver<ProduceRequest>,
) {
    let mut waiting = Vec::new();
    while requests.recv_many(&mut waiting, AT_ONCE).await > 0 {
        let mut batch = Batch::default();
        for request in waiting.drain(..) {
            if !(producer.confirms_together() && batch.takes(&request)) {
                std::mem::take(&mut batch).send(&*producer).await;
            }
            match request {
                ProduceRequest::Publish(outgoing, caller) => {
                    batch.messages.push(outgoing);
                    batch.callers.push(caller);
                }
                ProduceRequest::PublishAll(messages, mut caller) => {
                    let receipts = producer.send(messages).await;
                    let may_wait = producer.hindrances().is_some();
                    spawn_local(async move {
                        tokio::select! {
                            biased;
                            receipts = receipts.0 => drop(caller.send(receipts)),
                            () = caller.closed(), if may_wait => {}
                        }
                    });
                }
                ProduceRequest::Replies(batch, confirm) => {
                    let receipts = producer.send(batch).await;
                    spawn_local(async { confirm(receipts.0.await) });
                }
                ProduceRequest::Request(request, limit, caller) => {
                    ask(&*producer, request, limit, caller)
                }
            }
        }
        batch.send(&*producer).await;
    }
}

/// Published messages that travel as one batch. They have one destination, since a batch is only as
/// quick as its slowest receipt.
#[derive(Default)]
struct Batch {
    messages: Vec<Outgoing>,
    callers: Vec<oneshot::Sender<Result<Receipt, BrokerError>>>,
}

impl Batch {
    fn takes(&self, request: &ProduceRequest) -> bool {
        matches!((request, self.messages.first()), (ProduceRequest::Publish(next, _), Some(first))
            if next.message.subject == first.message.subject
                && next.needs_stream == first.needs_stream)
    }

    async fn send(self, producer: &dyn Producer) {
        let Self {
            messages: batch,
            callers,
        } = self;
        if batch.is_empty() {
            return;
        }
        let receipts = producer.send(batch).await;
        let may_wait = producer.hindrances().is_some();
        spawn_local(async move {
            let mut callers = callers;
            let all_have_left = async {
                for caller in &mut callers {
                    caller.closed().await;
                }
            };
            let receipts = tokio::select! {
                biased;
                receipts = receipts.0 => receipts,
                () = all_have_left, if may_wait => return,
            };
            for (caller, receipt) in callers.into_iter().zip(receipts) {
                let _ = caller.send(receipt);
            }
        });
    }
}

fn ask(
    producer: &dyn Producer,
    request: Message,
    limit: Duration,
    mut caller: oneshot::Sender<Result<Message, BrokerError>>,
) {
    let answer = timeout(limit, producer.request(request));
    spawn_local(async move {
        let late = |_| {
            Err(BrokerError::unavailable(format!(
                "no answer within {limit:?}"
            )))
        };
        tokio::select! {
            biased;
            answer = answer => drop(caller.send(answer.unwrap_or_else(late))),
            () = caller.closed() => {}
        }
    });
}
