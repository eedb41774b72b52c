//! Checking an app against its brokers without running it.

use callboard_actors::spawn_system;
use callboard_core::broker::Depth;
use tokio::sync::oneshot;

use super::{Blueprint, Engine};
use crate::{
    CheckReport, fleet,
    mount::brokers::{Brokers, Placed},
    partitions::Layout,
};

impl<S> Engine<S> {
    /// Finds all that can be learnt without writing about whether the app would start, and could
    /// store a dead letter, a retry and a reply. It runs no hook, takes no message, and does not
    /// wait for a broker.
    pub fn check(self) -> impl Future<Output = CheckReport> + Send {
        let blueprint = self.blueprint;
        async {
            let (report, reported) = oneshot::channel();
            let _ = spawn_system(async || drop(report.send(check(blueprint).await)));
            reported.await.unwrap_or_else(|_| {
                let mut report = CheckReport::default();
                report.general().problems(["the engine's thread failed"]);
                report
            })
        }
    }
}

async fn check(blueprint: Blueprint) -> CheckReport {
    let mut report = CheckReport::default();
    report
        .problems
        .extend(blueprint.admin.as_ref().and_then(|it| it.problem()));
    report.add(super::tasks::check(&blueprint.tasks, Depth::Check).await);
    let instance = blueprint.instance();
    instance.wait.end();
    let fleet_home = fleet::home(&blueprint.brokers);
    match Brokers::connect(blueprint.brokers, blueprint.layers, instance).await {
        Ok((brokers, new)) => {
            let missing = new
                .mounts
                .iter()
                .filter_map(|it| it.unmet_need(&blueprint.tasks));
            report.problems.extend(missing);
            report.add(brokers.review(&new.mounts, Depth::Check).await);
            for Placed { broker, mount } in new.mounts.iter().filter(|it| it.mount.has_log()) {
                let found = Layout::review(brokers.connection(*broker), &mount.for_broker()).await;
                report.of(&mount.name).problems(found.err());
            }
            if blueprint.has_fleet {
                let checked = fleet::check(brokers.connection(fleet_home).logs().as_deref()).await;
                report.problems.extend(checked.err().map(fleet::problem));
                (report.general())
                    .unchecked("whether the app may write to the fleet's channel and log");
            }
            brokers.close().await;
        }
        Err(problems) => {
            report.problems.extend(problems);
            report
                .general()
                .unchecked("permissions, limits and stores, until the problems are mended");
        }
    }
    report
}
