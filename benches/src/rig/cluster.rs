//! Where the leaders are. The server picks them at random, and each hop between nodes costs time,
//! so the runner moves them all to the first node and connects every contestant to the last.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use test_brokers::Nats;

use super::nats::Connection;

const PATIENCE: Duration = Duration::from_secs(60);
/// A request that meets an election is never answered.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A Raft group.
#[derive(Clone, Copy)]
pub enum Group<'a> {
    Stream(&'a str),
    /// By its stream and its name.
    Consumer(&'a str, &'a str),
}

impl Group<'_> {
    pub fn api(self, verb: &str) -> String {
        match self {
            Self::Stream(stream) => format!("$JS.API.STREAM.{verb}.{stream}"),
            Self::Consumer(stream, name) => format!("$JS.API.CONSUMER.{verb}.{stream}.{name}"),
        }
    }

    /// Makes the first node the leader, and waits until the others have caught up.
    pub fn place(self, nodes: &[Nats]) -> Result<()> {
        let began = Instant::now();
        while let Err(error) = self.try_to_place(nodes) {
            ensure!(began.elapsed() < PATIENCE, "cannot place a leader: {error}");
            thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    fn try_to_place(self, nodes: &[Nats]) -> Result<()> {
        let [first, _, ..] = nodes else { return Ok(()) };
        // A new connection, so that a late answer is not taken for the next.
        let mut connection = Connection::open(first)?;
        connection.set_timeout(TIMEOUT)?;
        let report = &connection.request(&self.api("INFO"), b"")?["cluster"];
        let followers = report["replicas"].as_array().context("no followers")?;
        let current = followers.iter().filter(|it| it["current"] == true);
        ensure!(current.count() == nodes.len() - 1, "lagging: {report}");
        if report["leader"] != first.name() {
            let wish = json!({ "placement": { "preferred": first.name() } }).to_string();
            connection.request(&self.api("LEADER.STEPDOWN"), wish.as_bytes())?;
        }
        self.check(nodes, &mut connection)
    }

    /// Fails unless the first node leads. A run during which a leader moved is not comparable.
    pub fn check(self, nodes: &[Nats], connection: &mut Connection) -> Result<()> {
        let [first, _, ..] = nodes else { return Ok(()) };
        let info = connection.request(&self.api("INFO"), b"")?;
        let (leader, wanted) = (&info["cluster"]["leader"], first.name());
        ensure!(leader == wanted, "the leader is {leader}, not {wanted}");
        Ok(())
    }
}
