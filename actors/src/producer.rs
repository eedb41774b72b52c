//! The task that feeds one broker's producer.

use std::{collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    BrokerError, Message,
    broker::BrokerFuture,
    publish::{Outgoing, ProduceRequest, Producer, Receipt},
};
use futures_util::{FutureExt, future::Shared};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::{Instant, timeout},
};

/// How many requests are looked at together.
const AT_ONCE: usize = 256;
/// For how many names it remembers whether a stream stores them, and for how long that none does.
const KNOWN_NAMES: usize = 64 * 1024;
const KNOWN_FOR: Duration = Duration::from_secs(60);

/// Sends requests in the order that they come, and never waits for one's receipts to send the next.
pub async fn run_producer(
    producer: Rc<dyn Producer>,
    mut requests: mpsc::UnboundedReceiver<ProduceRequest>,
) {
    let (mut waiting, mut stored) = (Vec::new(), StoredNames::default());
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
                ProduceRequest::IsStored(name, caller) => {
                    let answer = stored.look_up(name, &*producer);
                    match answer.peek() {
                        Some(known) => _ = caller.send(known.clone()),
                        None => _ = spawn_local(answer.map(|it| caller.send(it))),
                    }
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

type Lookup = Shared<BrokerFuture<'static, bool>>;

/// Whether a stream stores each name, and when that was asked.
#[derive(Default)]
struct StoredNames(HashMap<Arc<str>, (Instant, Lookup)>);

impl StoredNames {
    fn look_up(&mut self, name: Arc<str>, producer: &dyn Producer) -> Lookup {
        let holds = |(since, answer): &&(Instant, Lookup)| match answer.peek() {
            None | Some(Ok(true)) => true,
            Some(Ok(false)) => since.elapsed() < KNOWN_FOR,
            Some(Err(_)) => false,
        };
        if let Some((_, answer)) = self.0.get(&name).filter(holds) {
            return answer.clone();
        }
        if self.0.len() >= KNOWN_NAMES {
            self.0.clear();
        }
        let answer = producer.is_stored(name.clone()).shared();
        self.0.insert(name, (Instant::now(), answer.clone()));
        answer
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
