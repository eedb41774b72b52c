//! The app's subscriptions. Start-up and a running app add them in the same way.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use callboard_actors::{ChildId, Children, ErasedHandler, Mounted, ReplyRoute, Spec};
use callboard_core::{
    BrokerError, Tasks,
    broker::{AT_ONCE, DeadLetterStore, Depth, Feed, Membership, Problem},
    one_line,
    publish::{Producers, Router},
};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};

use super::{
    brokers::{Brokers, NewMounts, Placed},
    mounts::{AnyState, MountList},
    partitioned::EntityClient,
    trace,
};
use crate::{
    Error,
    fleet::Fleet,
    state::{CopyWriter, SectionNumber},
};

/// It lives on the engine's thread. [`Remote`](super::remote::Remote) reaches it from others.
pub(crate) struct Registry {
    pub(crate) brokers: Rc<Brokers>,
    pub(crate) children: Children,
    pub(crate) entries: Entries,
    /// Turns true once every subscription has stopped.
    pub(crate) closing: watch::Sender<bool>,
    pub(crate) writer: CopyWriter,
    /// Whether all runs on one thread, on a test's clock.
    pub(crate) is_virtual: bool,
    /// By subscription.
    pub(super) clients: RefCell<HashMap<Arc<str>, EntityClient>>,
    /// Whether new mounts are listed and not run, as for a subcommand.
    pub(crate) only_lists: Cell<bool>,
    pub(crate) fleet: OnceCell<Rc<Fleet>>,
    producers: Producers,
    pub(crate) tasks: Tasks,
    /// `None` if the app was started only to look at its letters.
    state: Option<AnyState>,
    /// Held from checking new mounts until they run, so that the checks still hold.
    mounting: tokio::sync::Mutex<()>,
    reviews: RefCell<JoinSet<()>>,
}

pub(crate) type Entries = Arc<Mutex<Vec<Arc<Entry>>>>;

/// One subscription.
pub(crate) struct Entry {
    pub(crate) placed: Placed,
    /// `None` if the app has no state.
    pub(crate) spec: Option<Spec>,
    /// Whether this process is replaying or purging its letters.
    pub(crate) letters_are_busy: AtomicBool,
    /// The subscription that runs its Core retries, if that is another.
    retry_handler: OnceLock<Arc<str>>,
    /// Until it is unmounted.
    running: Mutex<Option<(ChildId, Option<SectionNumber>)>>,
}

/// Subscriptions that are open at their brokers, and not yet running.
pub(crate) struct Opened(Vec<(Arc<Entry>, Open)>);

type Open = (Box<dyn Feed>, Rc<dyn DeadLetterStore>, Option<Membership>);

impl Registry {
    pub(crate) fn new(
        brokers: Brokers,
        children: Children,
        writer: CopyWriter,
        producers: Producers,
        tasks: Tasks,
        state: Option<AnyState>,
        is_virtual: bool,
    ) -> Self {
        Self {
            brokers: Rc::new(brokers),
            children,
            entries: Entries::default(),
            closing: watch::Sender::new(false),
            writer,
            is_virtual,
            clients: RefCell::default(),
            only_lists: Cell::new(false),
            fleet: OnceCell::new(),
            producers,
            tasks,
            state,
            mounting: Default::default(),
            reviews: RefCell::default(),
        }
    }

    /// Joins checked mounts to the app's state.
    pub(crate) fn bind(&self, new: NewMounts) -> Result<Vec<Arc<Entry>>, Vec<Problem>> {
        let (mut entries, mut problems) = (Vec::new(), Vec::new());
        for (placed, bind) in new.mounts.into_iter().zip(new.binds) {
            problems.extend(placed.unmet_need(&self.tasks));
            let handler = self.state.clone().map(bind);
            if matches!(handler, Some(None)) {
                let text = "it takes another state than the app has; call every `on_startup` before `with_broker`";
                problems.push(Problem::of(&placed.mount.name, text));
            }
            entries.push(Arc::new(Entry {
                spec: handler.flatten().map(|handler| self.spec(&placed, handler)),
                placed,
                letters_are_busy: AtomicBool::new(false),
                retry_handler: OnceLock::new(),
                running: Mutex::default(),
            }));
        }
        unless(problems, entries)
    }

    fn spec(
        &self,
        &Placed { broker, ref mount }: &Placed,
        handler: Arc<dyn ErasedHandler>,
    ) -> Spec {
        let (app, source) = (&*self.brokers.instance.app, &mount.source);
        Spec {
            app: app.into(),
            tasks: self.tasks.clone(),
            name: mount.name.clone(),
            source: source.to_string().into(),
            stream: source.stream().map(str::to_owned),
            parameters: source.parameters().cloned().unwrap_or_default(),
            settings: mount.settings.clone(),
            handler,
            store: None,
            router: Arc::new(Router {
                producers: self.producers.clone(),
                home: broker,
                codec: mount.settings.codec.clone(),
                interceptor: Some(trace::publishing(&mount.settings.layers)),
            }),
            replies: ReplyRoute {
                address: mount.reply_address.clone(),
                broker,
                has_requesters: source.has_requesters() || mount.has_entities(),
                id_prefix: one_line(&format!("{app} {} {source} ", mount.name), 1024),
            },
        }
    }

    /// Subscribes to all, or to none.
    pub(crate) async fn open(&self, new: Vec<Arc<Entry>>) -> Result<Opened, Vec<Problem>> {
        let mut old = self.entries.lock().clone();
        // One that is being unmounted must not be given another's retries.
        old.retain(|it| self.only_lists.get() || it.running.lock().is_some());
        let plans = self
            .brokers
            .plans(old.iter().chain(&new).map(|it| &it.placed));
        // Core comes last and only if all else opened, since what it takes cannot be given back.
        let keeps = |it: &Arc<Entry>| it.placed.mount.source.capabilities().keeps;
        let (mut problems, mut opened) = (Vec::new(), Vec::new());
        for group in <[Vec<_>; 2]>::from(new.into_iter().partition::<Vec<_>, _>(keeps)) {
            let feeds = stream::iter(&group).map(async |entry| {
                let Placed { broker, mount } = &entry.placed;
                if mount.has_log() {
                    let router = entry.spec.as_ref().map(|it| it.router.clone());
                    let router = router.unwrap_or_default();
                    let open = async || {
                        self.open_partitions(&entry.placed, router.clone(), &plans)
                            .await
                    };
                    let open = self.brokers.instance.wait.outlast(open);
                    return open.await.map(|(feed, letters)| (feed, letters, None));
                }
                let (connection, plan) = (self.brokers.connection(*broker), mount.for_broker());
                let feed = connection.subscribe(&plan, &plans[*broker]).await?;
                let membership = self.join_replicas(&entry.placed, &*feed).await?;
                Ok((feed, connection.dead_letters(&plan), membership))
            });
            let feeds: Vec<_> = feeds.buffered(AT_ONCE).collect().await;
            for (entry, feed) in group.into_iter().zip(feeds) {
                match feed {
                    Ok(feed) => opened.push((entry, feed)),
                    Err(error) => problems.push(Problem::of(&entry.placed.mount.name, error)),
                }
            }
            if !problems.is_empty() {
                break;
            }
        }
        unless(problems, Opened(opened))
    }

    async fn join_replicas(
        &self,
        placed: &Placed,
        feed: &dyn Feed,
    ) -> Result<Option<Membership>, BrokerError> {
        let durable = placed
            .mount
            .source
            .durable()
            .filter(|_| feed.capabilities().needs_owner);
        let Some((durable, logs)) = durable.zip(self.brokers.connection(placed.broker).logs())
        else {
            return Ok(None);
        };
        let instance = &self.brokers.instance;
        let join = async || Membership::join(logs.clone(), &durable, &instance.id, 1).await;
        let joined = instance.wait.outlast(join).await;
        let why = "a keyed mount needs a lease, so that one replica works at a time";
        joined.map(Some).map_err(|error| error.context(why))
    }

    /// Has the supervisor run them. Says whether it does, which it does not during shutdown.
    pub(crate) async fn start(&self, Opened(opened): Opened) -> bool {
        let (mut mounts, mut entries) = (Vec::new(), Vec::new());
        for (entry, (feed, letters, membership)) in opened {
            let Some(mut spec) = entry.spec.clone() else {
                continue;
            };
            self.fleet.get().inspect(|it| it.admit(&mut spec));
            let (copies, mut section) = (feed.copies(), None);
            if let Some(handler) = copies.as_ref().and_then(|it| it.retry_handler()) {
                entry.retry_handler.get_or_init(|| handler);
            }
            if let Some(copies) = copies.filter(|_| self.brokers.instance.keeps_copies) {
                let store;
                (store, section) = self.writer.store(&spec.name, copies.broker());
                spec.store = Some(store);
            }
            mounts.push(Mounted {
                spec,
                feed,
                letters,
                membership,
                is_listed: true,
            });
            entries.push((entry, section));
        }
        let Some(ids) = self.children.add(mounts).await else {
            return false;
        };
        self.fleet.get().inspect(|it| it.steer());
        self.writer.start();
        self.warn_of(entries.iter().map(|(it, _)| it.placed.clone()).collect());
        for ((entry, section), id) in entries.into_iter().zip(ids) {
            *entry.running.lock() = Some((id, section));
            self.entries.lock().push(entry);
        }
        true
    }

    /// Logs what a review finds. The app need not wait for that.
    fn warn_of(&self, mounts: Vec<Placed>) {
        let (brokers, mut reviews) = (self.brokers.clone(), self.reviews.borrow_mut());
        while reviews.try_join_next().is_some() {}
        reviews.spawn_local(async move {
            let report = brokers.review(&mounts, Depth::Start).await;
            (report.problems.iter()).for_each(|problem| tracing::warn!("{problem}"));
        });
    }

    pub(crate) fn end_reviews(&self) {
        self.reviews.take();
    }

    /// Adds mounts to a running app.
    pub(crate) async fn mount(&self, broker: usize, list: MountList) -> Result<(), Vec<Problem>> {
        let _alone = self.mounting.lock().await;
        let (old, mut new) = (self.entries.lock().clone(), NewMounts::default());
        let old: Vec<_> = old.iter().map(|it| &it.placed).collect();
        self.brokers.prepare(broker, list, &mut new);
        let mut problems = self.brokers.mistakes(&old, &new.mounts);
        problems.extend(self.brokers.check(&old, &mut new.mounts).await);
        let mut entries = self.bind(unless(problems, new)?)?;
        if self.only_lists.get() {
            self.entries.lock().append(&mut entries);
            return Ok(());
        }
        let opened = self.open(entries).await?;
        match self.start(opened).await {
            true => Ok(()),
            false => Err(vec![Problem::general("the app is shutting down")]),
        }
    }

    /// Stops one subscription as shutdown would, and forgets it.
    pub(crate) async fn unmount(&self, name: &str) -> Result<(), Error> {
        let refusal = |text: String| Error::Mount(vec![Problem::of(name, text)]);
        let alone = self.mounting.lock().await;
        let entries = self.entries.lock().clone();
        if let Some(other) = entries
            .iter()
            .find(|it| it.retry_handler.get().is_some_and(|it| **it == *name))
        {
            let other = &other.placed.mount.name;
            return Err(refusal(format!(
                "it runs the retries of `{other}`; unmount that first"
            )));
        }
        let entry = entries
            .into_iter()
            .find(|it| *it.placed.mount.name == *name);
        let entry =
            entry.ok_or_else(|| refusal("the app has no subscription of this name".into()))?;
        let running = entry.running.lock().take();
        let (id, section) =
            running.ok_or_else(|| refusal("it is being unmounted already".into()))?;
        drop(alone);

        let stopped = self.children.remove(id).await;
        let saved = match section {
            Some(section) => self.writer.release(section).await,
            None => Ok(()),
        };
        self.clients.borrow_mut().remove(name);
        self.fleet.get().inspect(|it| it.forget(name));
        self.entries.lock().retain(|it| !Arc::ptr_eq(it, &entry));
        stopped.and(saved).map_err(|error| Error::Stopped(error.0))
    }
}

fn unless<T>(problems: Vec<Problem>, value: T) -> Result<T, Vec<Problem>> {
    if problems.is_empty() {
        Ok(value)
    } else {
        Err(problems)
    }
}
