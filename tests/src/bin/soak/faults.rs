//! What can go wrong outside the handler.

use std::iter::repeat_n;

use callboard_tests::ms;
use fastrand::Rng;

use crate::{
    Options, Result,
    broker::Broker,
    cluster::{self, Group},
    replica::Replica,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Restart,
    Cut,
    Silence,
    Stop,
    Deploy,
    Unload,
    StreamStepDown,
    ConsumerStepDown,
    MetaStepDown,
    LeaderKill,
    LameDuck,
    Freeze,
}

/// The faults that apply to this broker, in the order in which they will strike.
pub fn plan(broker: &Broker, options: &Options, dice: &mut Rng) -> Vec<Fault> {
    let mut counts = vec![
        (Fault::Kill, options.kills),
        (Fault::Restart, options.restarts),
        (Fault::Cut, options.cuts),
        (Fault::Silence, options.silences),
    ];
    let is_pulsar = matches!(broker, Broker::Pulsar(_));
    counts.extend(options.bank.then_some((Fault::Stop, options.stops)));
    counts.extend((is_pulsar || options.bank).then_some((Fault::Deploy, options.deploys)));
    counts.extend(is_pulsar.then_some((Fault::Unload, options.unloads)));
    if broker.as_cluster().is_some() {
        counts.extend([
            (Fault::StreamStepDown, options.step_downs),
            (Fault::ConsumerStepDown, options.step_downs),
            (Fault::MetaStepDown, options.step_downs),
            (Fault::LeaderKill, options.leader_kills),
            (Fault::LameDuck, options.lame_ducks),
            (Fault::Freeze, options.freezes),
        ]);
    }
    let faults = counts
        .into_iter()
        .flat_map(|(it, count)| repeat_n(it, count));
    let mut faults: Vec<_> = faults.collect();
    dice.shuffle(&mut faults);
    faults
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "service kill",
            Self::Restart => "broker restart",
            Self::Cut => "cut link",
            Self::Silence => "silent link",
            Self::Stop => "stopped replica",
            Self::Deploy => "deploy",
            Self::Unload => "unload",
            Self::StreamStepDown => "stream step-down",
            Self::ConsumerStepDown => "consumer step-down",
            Self::MetaStepDown => "meta step-down",
            Self::LeaderKill => "leader kill",
            Self::LameDuck => "lame duck",
            Self::Freeze => "follower freeze",
        }
    }

    /// Returns once the fault is over and the broker has recovered. The service may not have.
    pub async fn strike(
        self,
        broker: &Broker,
        replicas: &mut [Replica],
        dice: &mut Rng,
    ) -> Result<()> {
        let replica = &mut replicas[dice.usize(..replicas.len())];
        let group = Group::ALL[dice.usize(..Group::ALL.len())];
        let nodes = broker.as_cluster().ok_or("this fault needs a cluster");
        match self {
            Self::Kill => replica.restart("KILL").await?,
            Self::Deploy => replica.restart("TERM").await?,
            Self::Unload => broker.unload()?,
            Self::Restart => broker.restart(dice),
            Self::Cut => replica.cut(),
            Self::Stop => replica.stop(ms(dice.u64(8000..11_000))).await,
            // At times longer than the engine takes to notice, so that its new link is silent too.
            Self::Silence => replica.silence(ms(dice.u64(1000..18_000))).await,
            Self::StreamStepDown => Group::Stream.step_down(nodes?).await,
            Self::ConsumerStepDown => Group::Consumer.step_down(nodes?).await,
            Self::MetaStepDown => cluster::step_down_meta_leader(nodes?).await?,
            Self::LeaderKill => group.kill_leader(nodes?).await,
            Self::LameDuck => group.lame_duck_leader(nodes?).await,
            // At times longer than `ack_wait`.
            Self::Freeze => {
                let length = ms(dice.u64(400..5000));
                group.freeze_followers(nodes?, length).await;
            }
        }
        if let Ok(nodes) = nodes {
            cluster::recover(nodes).await;
        }
        Ok(())
    }
}
