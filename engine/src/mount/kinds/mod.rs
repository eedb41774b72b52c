//! Several handlers on one subscription, each for its own kind of message.

mod plan;
mod selector;

use std::{marker::PhantomData, sync::Arc};

use callboard_actors::{erase, erase_kinds};
use callboard_core::{Answer, Context, Extract, Handle, HandlerOutcome, Key, Payload, Raw};

pub(crate) use self::{
    plan::{KIND_HEADER, KindPlan, mistakes, resolve},
    selector::Selector,
};
use super::{
    Mount, MountPlan, Mounts,
    mounts::{Bind, state_as},
};
use crate::{IntoSubscriber, Source, subscriber};

/// The handlers that [share a subscription](Mounts::include_kinds). A message goes to the first
/// that it matches. `S` is the app's state.
pub struct Kinds<S = ()> {
    kinds: Vec<Kind>,
    binds: Vec<Bind>,
    skips_others: bool,
    state: PhantomData<fn(S)>,
}

/// What one handler among several may set for itself. All else is its [`Mount`]'s.
pub struct Kind {
    selector: Selector,
    /// As if it were mounted alone.
    pub(crate) alone: Mount,
}

impl<S: Send + Sync + 'static> Mounts<S> {
    /// Mounts several handlers, each with its own payload type, as one subscription. They share its
    /// settings, its key order and its entity. A source that a handler names itself is not read.
    ///
    /// A message that matches none of them is a dead letter, unless they [skip](Kinds::skip_others) it.
    pub fn include_kinds(
        &mut self,
        name: impl Into<String>,
        source: impl Into<Source>,
        kinds: impl FnOnce(&mut Kinds<S>),
    ) -> &mut Mount {
        let mut all = Kinds {
            kinds: Vec::new(),
            binds: Vec::new(),
            skips_others: false,
            state: PhantomData,
        };
        kinds(&mut all);
        let kinds: Arc<[KindPlan]> = (all.kinds.into_iter())
            .map(|Kind { selector, alone }| KindPlan {
                selector,
                alone: alone.plan,
            })
            .collect();
        let plan = plan::of_kinds(name.into(), source.into(), &kinds, &self.list.defaults.plan);
        let (binds, skips) = (all.binds, all.skips_others);
        let bind: Bind = Box::new(move |state| {
            let names = kinds.iter().map(|it| it.alone.name.to_string());
            let bound = binds.into_iter().map(|bind| bind(state.clone()));
            let mut handlers = Vec::from_iter(names.zip(bound.collect::<Option<Vec<_>>>()?));
            let others = Others {
                kinds: kinds.clone(),
                skips,
            };
            let others = subscriber::<_, Raw>("", others).build().handler;
            handlers.push(("(other)".to_owned(), erase(others, state_as::<()>(state)?)));
            let choose = move |it: &_| plan::place_of(&kinds, it).unwrap_or(kinds.len());
            Some(erase_kinds(handlers, Box::new(choose)))
        });
        self.add(plan, bind)
    }
}

impl<S: Send + Sync + 'static> Kinds<S> {
    /// Gives `handler` the messages whose header `name`, such as `ce-type`, has exactly this value.
    pub fn on_header<H, In, R, O>(
        &mut self,
        name: impl Into<String>,
        value: impl Into<String>,
        handler: impl IntoSubscriber<H, In>,
    ) -> &mut Kind
    where
        H: Handle<In, R, O, (), S> + 'static,
        In: Payload + 'static,
        R: Answer + 'static,
        O: Extract<S> + 'static,
    {
        self.on(Selector::Header(name.into(), value.into()), handler)
    }

    /// Gives `handler` the messages of a NATS subject, which may have wildcards, or of a Pulsar topic.
    pub fn on_subject<H, In, R, O>(
        &mut self,
        pattern: impl Into<String>,
        handler: impl IntoSubscriber<H, In>,
    ) -> &mut Kind
    where
        H: Handle<In, R, O, (), S> + 'static,
        In: Payload + 'static,
        R: Answer + 'static,
        O: Extract<S> + 'static,
    {
        self.on(Selector::subject(pattern.into()), handler)
    }

    /// Gives `handler` the entity's [reminders](crate::Entity::remind) of its payload's type, and no
    /// message of the source. They find it by its [name](Kind::name), so keep that while any wait.
    ///
    /// A reminder of another kind's type goes to that kind.
    pub fn on_reminder<H, In, R, O>(&mut self, handler: impl IntoSubscriber<H, In>) -> &mut Kind
    where
        H: Handle<In, R, O, (), S> + 'static,
        In: Payload + 'static,
        R: Answer + 'static,
        O: Extract<S> + 'static,
    {
        self.on(Selector::Reminder, handler)
    }

    /// Discards the messages that match no handler, and counts them.
    pub fn skip_others(&mut self) -> &mut Self {
        self.skips_others = true;
        self
    }

    fn on<H, In, R, O>(
        &mut self,
        selector: Selector,
        handler: impl IntoSubscriber<H, In>,
    ) -> &mut Kind
    where
        H: Handle<In, R, O, (), S> + 'static,
        In: Payload + 'static,
        R: Answer + 'static,
        O: Extract<S> + 'static,
    {
        let mut mounts = Mounts::<S>::new(MountPlan::default());
        mounts.include(handler);
        self.binds.append(&mut mounts.list.binds);
        let (alone, place) = (mounts.list.mounts.remove(0), self.kinds.len());
        self.kinds.push(Kind { selector, alone });
        &mut self.kinds[place]
    }
}

impl Kind {
    /// Takes the key of this kind of message from its payload, as [`Mount::by_key_of`] does. Equal
    /// keys of different kinds are one key. A kind without one has its mount's.
    pub fn by_key_of<In: Payload, K: Key>(
        &mut self,
        key: impl Fn(&In) -> K + Send + Sync + 'static,
    ) -> &mut Self {
        self.alone.by_key_of(key);
        self
    }

    /// Names it in health, metrics and AsyncAPI. The default is the handler's name.
    pub fn name(&mut self, name: impl Into<String>) -> &mut Self {
        self.alone.name(name);
        self
    }
}

/// Gets the messages that match no kind.
struct Others {
    kinds: Arc<[KindPlan]>,
    skips: bool,
}

impl Handle<Raw> for Others {
    async fn handle(&self, _: &Raw, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        Err(match self.skips {
            true => HandlerOutcome::drop(),
            false => HandlerOutcome::undecodable(plan::no_match(&self.kinds, ctx.message())),
        })
    }
}
