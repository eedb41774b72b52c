//! The app's brokers, and finding every mistake in new mounts without changing anything there.

use std::{cell::RefCell, collections::HashSet, rc::Rc, sync::Arc};

use callboard_actors::run_producer;
use callboard_core::{
    BrokerError, Layers, Tasks,
    broker::{
        AT_ONCE, AppInstance, Broker, CheckReport, Connect, Connection, Depth, Plan, Problem,
    },
    publish::{Address, Destination, ProducerHandle},
};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    MountPlan, mistakes,
    mounts::{Bind, MountList},
    trace,
};

pub(crate) struct Brokers {
    pub(crate) instance: Rc<AppInstance>,
    /// The app's own middleware.
    pub(crate) layers: Layers,
    pub(crate) producers: Vec<ProducerHandle>,
    settings: Vec<Box<dyn Connect>>,
    /// `None` only while start-up collects its problems.
    connections: Vec<Option<Box<dyn Connection>>>,
    producer_tasks: RefCell<JoinSet<()>>,
}

/// A mount, and its broker's place in the app.
#[derive(Clone)]
pub(crate) struct Placed {
    pub(crate) broker: usize,
    pub(crate) mount: MountPlan,
}

impl Placed {
    /// What its handler's arguments need, and an app with these `tasks` cannot give.
    pub(crate) fn unmet_need(&self, tasks: &Tasks) -> Option<Problem> {
        let needs = &self.mount.needs;
        let text = match needs.has_inbox && !needs.entities.is_empty() {
            true => {
                "it takes both `Tx` and `Entity`, which cannot commit together; let one handler \
                 publish to another"
            }
            false => needs.tasks.iter().find(|it| tasks.find(it.0).is_none())?.1,
        };
        Some(Problem::of(&self.mount.name, text))
    }
}

/// Mounts that are not yet in the app, and their handlers in the same order.
#[derive(Default)]
pub(crate) struct NewMounts {
    pub(crate) mounts: Vec<Placed>,
    pub(super) binds: Vec<Bind>,
}

/// How publishers see a broker. Its requests go nowhere until a producer takes them.
pub(crate) fn handle_of(broker: &dyn Connect, list: &MountList) -> ProducerHandle {
    ProducerHandle {
        name: list.broker_name.clone(),
        protocol: broker.protocol(),
        serves_any_protocol: broker.serves_any_protocol(),
        codec: list.defaults.plan.codec(),
        requests: mpsc::unbounded_channel().0,
        hindrances: None,
        precheck: None,
    }
}

impl Brokers {
    /// Connects, and checks the app's first mounts.
    pub(crate) async fn connect(
        brokers: Vec<(Broker, MountList)>,
        layers: Layers,
        instance: Rc<AppInstance>,
    ) -> Result<(Self, NewMounts), Vec<Problem>> {
        let lacks = [
            (
                instance.app.trim().is_empty(),
                "the app has no name; give one to `AppInfo::new`",
            ),
            (
                brokers.is_empty(),
                "the app has no broker; add one with `with_broker`",
            ),
        ];
        let lacks = lacks.into_iter().filter(|(is_lacking, _)| *is_lacking);
        let mut problems: Vec<_> = lacks.map(|(_, text)| Problem::general(text)).collect();
        let mut this = Self {
            instance,
            layers,
            producers: Vec::new(),
            settings: Vec::new(),
            connections: Vec::new(),
            producer_tasks: Default::default(),
        };
        let mut new = NewMounts::default();
        for (place, (Broker(broker), list)) in brokers.into_iter().enumerate() {
            this.producers.push(handle_of(&*broker, &list));
            this.settings.push(broker);
            this.prepare(place, list, &mut new);
        }
        problems.extend(this.mistakes(&[], &new.mounts));
        for (broker, handle) in this.settings.iter().zip(&mut this.producers) {
            // No broker's coming would let the app start.
            if !problems.is_empty() {
                this.instance.wait.end();
            }
            match broker.connect(this.instance.clone()).await {
                Ok(connection) => {
                    let (requests, inbox) = mpsc::unbounded_channel();
                    handle.requests = requests;
                    handle.hindrances = connection.producer().hindrances();
                    handle.precheck = connection.producer().precheck();
                    (this.producer_tasks.get_mut())
                        .spawn_local(run_producer(connection.producer(), inbox));
                    this.connections.push(Some(connection));
                }
                Err(cause) => {
                    let context = format!("cannot connect to {}", broker.address());
                    problems.push(Problem::general(cause.context(context)));
                    this.connections.push(None);
                }
            }
        }
        problems.extend(this.check(&[], &mut new.mounts).await);
        if !problems.is_empty() {
            return Err(problems);
        }
        this.instance.wait.renew();
        Ok((this, new))
    }

    pub(crate) fn connection(&self, broker: usize) -> &dyn Connection {
        (self.connections[broker].as_deref()).expect("start-up fails without every connection")
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = &dyn Connection> {
        self.connections.iter().flatten().map(|it| &**it)
    }

    /// Completes what was declared for one broker, and adds it to `new`.
    pub(super) fn prepare(&self, broker: usize, list: MountList, new: &mut NewMounts) {
        let settings = &*self.settings[broker];
        let layers = trace::layers(settings.protocol()).around(&self.layers);
        for mut mount in list.mounts.into_iter().map(|it| it.plan) {
            mount.settings.layers = layers.around(&mount.settings.layers);
            // What was included before the defaults were set keeps the format that it had.
            mount.settings.codec.get_or_insert_default();
            mistakes::resolve(&mut mount, settings, &self.instance.app);
            new.mounts.push(Placed { broker, mount });
        }
        new.binds.extend(list.binds);
    }

    /// Each broker's plans, in order.
    pub(super) fn plans<'a>(&self, mounts: impl IntoIterator<Item = &'a Placed>) -> Vec<Vec<Plan>> {
        let mut plans = vec![Vec::new(); self.settings.len()];
        for Placed { broker, mount } in mounts {
            plans[*broker].push(mount.for_broker());
        }
        plans
    }

    /// What needs no connection to find.
    pub(super) fn mistakes(&self, old: &[&Placed], new: &[Placed]) -> Vec<Problem> {
        let plans = self.plans(old.iter().copied().chain(new));
        let mut names: HashSet<&Arc<str>> = old.iter().map(|it| &it.mount.name).collect();
        let mut counts = vec![0; plans.len()];
        old.iter().for_each(|it| counts[it.broker] += 1);
        let mut problems = Vec::new();
        for &Placed { broker, ref mount } in new {
            let mut mistakes = mistakes::of(
                mount,
                &plans[broker],
                counts[broker],
                &*self.settings[broker],
            );
            counts[broker] += 1;
            if !names.insert(&mount.name) {
                mistakes.push(
                    "two subscriptions have this name; give one another with `.name(..)`".into(),
                );
            }
            problems.extend(mistakes.iter().map(|text| Problem::of(&mount.name, text)));
        }
        problems
    }

    /// What the brokers would refuse. It also works out where replies go.
    pub(super) async fn check(&self, old: &[&Placed], new: &mut [Placed]) -> Vec<Problem> {
        let plans = self.plans(old.iter().copied().chain(&*new));
        let checks = stream::iter(new).map(
            async |&mut Placed {
                       broker,
                       ref mut mount,
                   }| {
                let mut errors = Vec::new();
                if let Some(connection) = &self.connections[broker]
                    && mistakes::is_sound(&mount.source, &*self.settings[broker])
                {
                    errors = connection.check(&mount.for_broker()).await;
                }
                if let Some(to) = &mount.reply_to {
                    match self.route_replies(mount, to, broker, &plans).await {
                        Ok(address) => mount.reply_address = Some(address),
                        Err(error) => {
                            errors.push(error.context(format!("reply_to({:?})", to.to_string())))
                        }
                    }
                }
                Vec::from_iter(errors.iter().map(|error| Problem::of(&mount.name, error)))
            },
        );
        checks.buffered(AT_ONCE).concat().await
    }

    async fn route_replies(
        &self,
        mount: &MountPlan,
        destination: &Destination,
        home: usize,
        plans: &[Vec<Plan>],
    ) -> Result<Address, BrokerError> {
        let mut address = Address::find(destination, &self.producers, home)?;
        if address.broker == home && mount.source.reads(&address.name) {
            return Err(BrokerError::invalid(
                "this subscription would read its own replies; choose a destination outside its source",
            ));
        }
        if let Some(connection) = &self.connections[address.broker] {
            address.needs_stream = connection
                .check_reply_to(destination, &plans[address.broker])
                .await?;
        }
        Ok(address)
    }

    /// What the checks do not refuse, and is worth knowing.
    pub(crate) async fn review(&self, mounts: &[Placed], depth: Depth) -> CheckReport {
        let mut report = CheckReport::default();
        for (broker, plans) in self.plans(mounts).iter().enumerate() {
            let replies = mounts.iter().filter_map(|Placed { mount, .. }| {
                let address = mount.reply_address.as_ref()?;
                (address.broker == broker).then_some((&*mount.name, address))
            });
            let replies: Vec<_> = replies.collect();
            report.add(self.connection(broker).review(plans, &replies, depth).await);
        }
        report
    }

    pub(crate) async fn close(&self) {
        self.producer_tasks.take();
        join_all(self.connections().map(Connection::close)).await;
    }
}
