//! The shared work as RustStream handlers, for one message and for a slice.

use std::future::ready;

use common::Order;
use ruststream::prelude::*;

use crate::messages::{Proto, Sent};

pub struct Each;

impl Handle<Order> for Each {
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

pub struct Slice;

impl Handle<[Order]> for Slice {
    async fn handle(
        &self,
        orders: &[Order],
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), Vec<HandlerOutcome>> {
        common::handle_all(orders).await;
        Ok(())
    }
}

pub struct RetryEach;

impl Handle<Order> for RetryEach {
    fn handle(
        &self,
        order: &Order,
        _: &(),
        _: &mut Context<'_>,
    ) -> impl Future<Output = Result<(), HandlerOutcome>> {
        ready(
            common::handle_retry(order)
                .map_or(Ok(()), |delay| Err(HandlerOutcome::retry_after(delay))),
        )
    }
}

pub struct RetrySlice;

impl Handle<[Order]> for RetrySlice {
    fn handle(
        &self,
        orders: &[Order],
        _: &(),
        _: &mut Context<'_>,
    ) -> impl Future<Output = Result<(), Vec<HandlerOutcome>>> {
        let outcome = |order| {
            common::handle_retry(order)
                .map_or_else(HandlerOutcome::ack, HandlerOutcome::retry_after)
        };
        ready(Err(orders.iter().map(outcome).collect()))
    }
}

pub struct EachProto;

impl Handle<Proto> for EachProto {
    async fn handle(
        &self,
        order: &Proto,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        common::handle(&Order::from(&order.0)).await;
        Ok(())
    }
}

pub struct AnswerEach;

impl Handle<Order, Sent> for AnswerEach {
    async fn handle(
        &self,
        order: &Order,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<Sent, HandlerOutcome> {
        Ok(Sent(common::answer(order).await))
    }
}

pub struct AnswerSlice;

impl Handle<[Order], Vec<Sent>> for AnswerSlice {
    async fn handle(
        &self,
        orders: &[Order],
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<Vec<Sent>, Vec<HandlerOutcome>> {
        let mut replies = Vec::with_capacity(orders.len());
        for order in orders {
            replies.push(Sent(common::answer(order).await));
        }
        Ok(replies)
    }
}
