//! Three nodes, their leaders, and the faults that only a cluster can have.

use std::time::Duration;

use async_nats::{ConnectOptions, Request};
use callboard_tests::{Server, eventually, ms};
use serde_json::Value;
use test_brokers::Nats;
use tokio::time::sleep;

use crate::Result;

/// Only the system account may have the meta leader step down. Other clients need no password.
const SYSTEM_ACCOUNT: &str = "accounts { $SYS { users: [{ user: system, password: system }] } }";

/// A Raft group that the service depends on.
#[derive(Clone, Copy)]
pub enum Group {
    Stream,
    Consumer,
}

impl Group {
    pub const ALL: [Self; 2] = [Self::Stream, Self::Consumer];

    fn operation(self, verb: &str) -> String {
        match self {
            Self::Stream => format!("STREAM.{verb}.JOBS"),
            Self::Consumer => format!("CONSUMER.{verb}.JOBS.workers"),
        }
    }

    /// The leader, once the group has one and its report satisfies `is_met`.
    async fn leader_when(self, server: &Server, is_met: impl Fn(&Value) -> bool) -> &Nats {
        let operation = self.operation("INFO");
        eventually(async || {
            let report = &server.api(&operation, Value::Null).await["cluster"];
            let leader = server.nodes.iter().find(|it| report["leader"] == it.name());
            let leader = leader.filter(|_| is_met(report));
            leader.ok_or_else(|| format!("{operation}: {report}"))
        })
        .await
    }

    async fn leader(self, server: &Server) -> &Nats {
        self.leader_when(server, |_| true).await
    }

    pub async fn step_down(self, server: &Server) {
        let operation = self.operation("LEADER.STEPDOWN");
        server.api(&operation, Value::Null).await;
    }

    /// The node stays down until another leads, so that it cannot simply win again.
    pub async fn kill_leader(self, server: &Server) {
        let leader = self.leader(server).await;
        leader.kill();
        self.leader_when(server, |report| report["leader"] != leader.name())
            .await;
        leader.restart();
    }

    /// One step of a rolling upgrade.
    pub async fn lame_duck_leader(self, server: &Server) {
        let leader = self.leader(server).await;
        leader.lame_duck();
        leader.wait_for_exit();
        leader.restart();
    }

    /// The leader goes on taking requests, and can commit nothing.
    pub async fn freeze_followers(self, server: &Server, length: Duration) {
        let leader = self.leader(server).await;
        let followers = || server.nodes.iter().filter(|it| it.name() != leader.name());
        followers().for_each(Nats::freeze);
        sleep(length).await;
        followers().for_each(Nats::thaw);
    }
}

pub async fn start() -> Server {
    let nodes = Nats::cluster_with_config(3, SYSTEM_ACCOUNT);
    Server::on_all(nodes).await.and_jobs().await
}

pub async fn step_down_meta_leader(server: &Server) -> Result<()> {
    let options = ConnectOptions::with_user_and_password("system".into(), "system".into());
    let client = options.connect(server.nodes[0].url()).await?;
    eventually(async || {
        let request = Request::new().timeout(Some(ms(2000)));
        let answer = client.send_request("$JS.API.META.LEADER.STEPDOWN", request);
        let answer = answer.await.map_err(|error| error.to_string())?;
        match serde_json::from_slice::<Value>(&answer.payload) {
            Ok(answer) if answer["success"] == true => Ok(()),
            other => Err(format!("the meta leader does not step down: {other:?}")),
        }
    })
    .await;
    Ok(())
}

/// Waits until every leader is elected and its followers have caught up, so that the next fault
/// finds a quorum to spare.
pub async fn recover(server: &Server) {
    // Only the meta leader answers this.
    server.api("STREAM.NAMES", Value::Null).await;
    for group in Group::ALL {
        let has_caught_up = |report: &Value| {
            let followers = report["replicas"].as_array().into_iter().flatten();
            followers.filter(|it| it["current"] == true).count() == server.nodes.len() - 1
        };
        group.leader_when(server, has_caught_up).await;
    }
}
