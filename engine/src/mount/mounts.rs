//! Mounting handlers on a broker.

use std::{any::Any, marker::PhantomData, sync::Arc};

use callboard_actors::{ErasedHandler, Workers, erase};
use callboard_core::{Answer, Extract, Handle, Input, Payload};

use super::MountPlan;
use crate::{IntoSubscriber, Mount, partitions::store::HandledType};

/// A slice handler's batch, unless its mount sets one.
const DEFAULT_BATCH: usize = 256;

pub(crate) type AnyState = Arc<dyn Any + Send + Sync>;

/// Joins a handler to the app's state; `None` if that has another type.
pub(crate) type Bind = Box<dyn FnOnce(AnyState) -> Option<Arc<dyn ErasedHandler>> + Send>;

/// The state as an `S`. What was added before `on_startup` takes no state.
pub(crate) fn state_as<S: Send + Sync + 'static>(state: AnyState) -> Option<Arc<S>> {
    state
        .downcast()
        .or_else(|_| (Arc::new(()) as AnyState).downcast())
        .ok()
}

/// The handlers on one broker. `S` is the app's state.
///
/// A function that takes `&mut Mounts<S>` is a router: pass it to [`group`](Self::group).
pub struct Mounts<S = ()> {
    pub(crate) list: MountList,
    state: PhantomData<fn(S)>,
}

/// What was mounted on a broker, without its types.
pub(crate) struct MountList {
    pub(crate) broker_name: Option<String>,
    pub(crate) defaults: Mount,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) binds: Vec<Bind>,
}

impl<S: Send + Sync + 'static> Mounts<S> {
    pub(crate) fn new(defaults: MountPlan) -> Self {
        let list = MountList {
            broker_name: None,
            defaults: Mount { plan: defaults },
            mounts: Vec::new(),
            binds: Vec::new(),
        };
        Self {
            list,
            state: PhantomData,
        }
    }

    /// Mounts a handler, and returns its settings.
    pub fn include<H, In, R, O>(&mut self, subscriber: impl IntoSubscriber<H, In>) -> &mut Mount
    where
        H: Handle<In, R, O, (), S> + 'static,
        In: Input + ?Sized + 'static,
        R: Answer + 'static,
        O: Extract<S> + 'static,
    {
        let subscriber = subscriber.into_subscriber();
        let mut plan = MountPlan {
            name: subscriber.name.into(),
            source: subscriber.source,
            is_batch: In::IS_BATCH,
            replies: R::IS_REPLY,
            has_envelope: R::HAS_ENVELOPE,
            decode: Some(|message, codec| In::Item::decode(message, codec).map(drop)),
            check_source: |source| H::check_source(source).and(O::check_source(source)),
            handled: vec![HandledType::of::<In::Item>()],
            schemas: subscriber.schemas,
            ..self.list.defaults.plan.clone()
        };
        H::declare(&mut plan.needs);
        O::declare(&mut plan.needs);
        if let Some(actors) = subscriber.actors {
            // Actors stay on their thread, so calls from another would only queue for it.
            (plan.settings.workers, plan.settings.spreads) = (Some(Workers::Fixed(actors)), false);
        }

        let handler = subscriber.handler;
        let bind = move |state| Some(erase(handler, state_as::<S>(state)?));
        self.add(plan, Box::new(bind))
    }

    pub(super) fn add(&mut self, mut plan: MountPlan, bind: Bind) -> &mut Mount {
        // A default that means nothing to this handler is no mistake.
        let batch = plan.settings.batch.unwrap_or(DEFAULT_BATCH);
        plan.settings.batch = plan.is_batch.then_some(batch);
        plan.reply_to = plan.reply_to.filter(|_| plan.replies);
        plan.default_out_retry = plan.out_retry.take();
        self.list.binds.push(bind);
        let index = self.list.mounts.len();
        self.list.mounts.push(Mount { plan });
        &mut self.list.mounts[index]
    }

    /// The settings that each later [`include`](Self::include) starts from. Outside any group, its
    /// codec is also that of publishers to this broker.
    ///
    /// A mount ignores a default `batch`, `reply_to` or `out_retry` that does not apply to it.
    pub fn defaults(&mut self) -> &mut Mount {
        &mut self.list.defaults
    }

    /// Runs `router`, and then undoes what it did to the [`defaults`](Self::defaults).
    pub fn group(&mut self, router: impl FnOnce(&mut Self)) -> &mut Self {
        let outer = self.list.defaults.plan.clone();
        router(self);
        self.list.defaults.plan = outer;
        self
    }

    /// Names this broker, for [`Destination::on`](crate::Destination::on) and for settings.
    pub fn name_broker(&mut self, name: impl Into<String>) -> &mut Self {
        self.list.broker_name = Some(name.into());
        self
    }
}
