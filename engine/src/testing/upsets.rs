//! The faults that a test asks for, and those that its seed does.

use std::time::Duration;

use super::{Fault, TestApp};
use crate::mount::MountPlan;

impl TestApp {
    /// Makes `fault` strike once: the next message that it can strike whose subject or topic
    /// matches `pattern`, or the next commit of a mount that reads such subjects.
    pub fn inject(&self, fault: Fault, pattern: &str) {
        self.environment.faults.arm(fault, pattern);
    }

    /// Cuts every replica off from its brokers, from now until `time` has passed.
    ///
    /// Meanwhile its publishes fail, its acknowledgements are [lost](Fault::LostAck), JetStream and
    /// Pulsar keep what comes, and Core does not.
    pub async fn disconnect(&self, time: Duration) {
        (self.environment.record).note(format!("fault: disconnected for {time:?}"));
        self.environment.link.disconnect(time, false);
        (self.processes.borrow().iter()).for_each(|it| it.link.disconnect(time, false));
        self.run(async {}).await;
    }

    /// In seeded mode, sometimes disconnects, restarts or kills a replica.
    pub(super) async fn upset(&self) {
        let (faults, Some((_, restart))) = (&self.environment.faults, &self.restart) else {
            return;
        };
        let roll = |sides: usize| faults.roll(sides as u32).unwrap_or_default() as usize;
        let (upset @ 0..3, replicas) = (roll(50), self.replicas()) else {
            return;
        };
        let Some(&replica) = replicas.get(roll(replicas.len().max(1))) else {
            return;
        };
        if upset == 0 {
            let time = Duration::from_secs(roll(60) as u64 + 1);
            return replica.cut_off(time, true).await;
        }
        // A kill would lose what only the process holds.
        let is_fragile = |it: &MountPlan| it.source.durable().is_none() && !it.for_broker().has_log;
        let clients = replica.process().clients.clone();
        if upset == 1 && clients.0.iter().all(|it| it.find(is_fragile).is_none()) {
            replica.kill().await;
        }
        restart(replica).await.expect("the app starts again");
    }
}
