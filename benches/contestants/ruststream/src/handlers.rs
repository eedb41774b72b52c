//! The shared work as RustStream handlers, for one message and for a slice.

use std::future::ready;

use common::Order;
use ruststream::prelude::*;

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
        for order in orders {
            common::handle(order).await;
        }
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
