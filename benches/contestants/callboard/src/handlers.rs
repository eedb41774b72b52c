//! The shared work behind each of Callboard's interfaces.

use callboard::Source;
use callboard::actix::{self, Actor, Handler, Response};
use callboard::prelude::*;
use common::{Order, ProtoOrder, job};
use futures_util::FutureExt;

/// What the job reads, under this subject and name.
pub fn source_at(subject: &str, name: &str) -> Source {
    match job().source {
        common::Source::JetStream => JetStreamSubject::new(subject, &job().stream)
            .durable(name)
            .into(),
        common::Source::Pulsar { .. } => PulsarSubscription::new(subject, name).into(),
        _ => subject.into(),
    }
}

pub fn source() -> Source {
    source_at(&job().filter(), &job().subscription)
}

#[subscriber(source())]
pub async fn each(order: &Order) {
    common::handle(order).await;
}

#[subscriber(source())]
pub async fn each_proto(order: &Proto<ProtoOrder>) {
    common::handle(&Order::from(&order.0)).await;
}

#[subscriber(source())]
pub async fn slice(orders: &[Order]) {
    common::handle_all(orders).await;
}

#[subscriber(source())]
pub async fn answer(order: &Order) -> Reply<Order> {
    Reply(common::answer(order).await)
}

#[subscriber(source())]
pub async fn retry_once(order: &Order) -> HandlerOutcome {
    common::handle_retry(order).map_or_else(HandlerOutcome::ack, HandlerOutcome::retry_after)
}

pub struct Manual;

impl Handle<Order> for Manual {
    async fn handle(
        &self,
        order: &Order,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        common::handle(order).await;
        Ok(())
    }
}

pub struct Clerk;

impl Actor for Clerk {
    type Context = actix::Context<Self>;
}

impl Handler<Incoming<Order>> for Clerk {
    type Result = Response<Result<(), HandlerOutcome>>;

    fn handle(&mut self, order: Incoming<Order>, _: &mut Self::Context) -> Self::Result {
        // Only a closed gate makes it wait, so only then does it pay for a task.
        match common::handle(&order.payload).now_or_never() {
            Some(()) => Response::reply(Ok(())),
            None => Response::fut(async move { common::handle(&order.payload).map(Ok).await }),
        }
    }
}

pub struct Counting;

impl Middleware for Counting {
    async fn handle(&self, _: &Context<'_>, next: Next<'_>) -> HandlerOutcome {
        common::count_layer_call();
        next.run().await
    }
}
