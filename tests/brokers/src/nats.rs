//! `nats-server`, alone or as a JetStream cluster.

use std::{
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{cache, free_port, http, server::Server};

const VERSION: &str = "2.15.3";
/// The last release of the oldest line that Callboard supports.
const OLDEST: &str = "2.10.29";
const JETSTREAM: &str = "jetstream { store_dir: \"data\" }";

/// A running `nats-server`. It starts in milliseconds, so each test can have its own.
#[derive(Debug)]
pub struct Nats {
    server: Server,
    name: String,
    port: u16,
}

impl Nats {
    /// Starts a server with JetStream.
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// Starts a server with JetStream and more configuration, such as `max_payload: 1024`.
    ///
    /// Files that the configuration names need absolute paths.
    pub fn with_config(config: &str) -> Self {
        Self::custom(&format!("{JETSTREAM}\n{config}"))
    }

    /// Starts a server that offers Core only.
    pub fn without_jetstream() -> Self {
        Self::custom("")
    }

    /// Starts a server that has nothing but a port and `config`.
    pub fn custom(config: &str) -> Self {
        Self::launch(usual(), None, config)
    }

    /// Starts the oldest supported release, with JetStream.
    pub fn oldest() -> Self {
        Self::launch(oldest(), None, JETSTREAM)
    }

    /// Starts a JetStream cluster of servers named `n0`, `n1` and so on, and waits for its leader.
    ///
    /// They do not advertise each other, so a client behind a [`Proxy`](crate::Proxy) stays there.
    pub fn cluster(size: usize) -> Vec<Self> {
        Self::cluster_of(size, usual, "")
    }

    /// The same with more configuration on each server, such as accounts.
    pub fn cluster_with_config(size: usize, config: &str) -> Vec<Self> {
        Self::cluster_of(size, usual, config)
    }

    /// The same of the oldest supported release.
    pub fn oldest_cluster(size: usize) -> Vec<Self> {
        Self::cluster_of(size, oldest, "")
    }

    fn cluster_of(size: usize, executable: fn() -> PathBuf, more: &str) -> Vec<Self> {
        assert!(size > 1, "a cluster needs at least two servers");
        let ports: Vec<(u16, u16)> = (0..size).map(|_| (free_port(), free_port())).collect();
        let routes: Vec<String> = ports
            .iter()
            .map(|(route, _)| format!("nats://127.0.0.1:{route}"))
            .collect();

        let mut nodes = Vec::new();
        for (index, (route, monitor)) in ports.iter().enumerate() {
            let config = format!(
                "{JETSTREAM}\nhttp: \"127.0.0.1:{monitor}\"\n\
                 lame_duck_grace_period: \"1s\"\nlame_duck_duration: \"30s\"\n\
                 cluster {{ name: test, no_advertise: true, listen: \"127.0.0.1:{route}\", routes: {routes:?} }}\n{more}"
            );
            let name = format!("n{index}");
            nodes.push(Self::launch(executable(), Some(name), &config));
        }
        let mut since = Instant::now();
        nodes[0].server.wait_until("form its cluster", || {
            // Now and then a server of a new 2.10 cluster never hears of the leader, or the leader
            // never lists it as following.
            if since.elapsed() > Duration::from_secs(30) {
                nodes.iter().for_each(Self::kill);
                nodes.iter().for_each(|it| it.server.remove_folder("data"));
                nodes.iter().for_each(Self::restart);
                since = Instant::now();
            }
            let mut monitors = ports.iter().map(|&(_, monitor)| monitor);
            // A leader that has not heard from every peer refuses to place a replicated stream.
            monitors.clone().all(|it| get(it, "/healthz").is_some())
                && monitors.any(|it| followers(it) == Some(size - 1))
        });
        nodes
    }

    fn launch(executable: PathBuf, name: Option<String>, config: &str) -> Self {
        let port = free_port();
        let name = name.unwrap_or_else(|| format!("s{port}"));
        let config = format!("server_name: {name}\nlisten: \"127.0.0.1:{port}\"\n{config}\n");
        let nats = Self {
            server: Server::new(executable, vec!["-c".into(), "config".into()], &config),
            name,
            port,
        };
        nats.restart();
        nats
    }

    /// The address for clients: `nats://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The server's name, as JetStream reports it for leaders and replicas.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The server's process id. Panics after [`kill`](Self::kill) or [`stop`](Self::stop).
    pub fn pid(&self) -> u32 {
        self.server.pid()
    }

    /// Ends the server with SIGKILL and waits until it is gone.
    pub fn kill(&self) {
        self.server.kill();
    }

    /// Ends the server with SIGTERM and waits until it is gone.
    pub fn stop(&self) {
        self.server.terminate();
    }

    /// Stops the process where it is, with its connections open, until [`thaw`](Self::thaw).
    pub fn freeze(&self) {
        self.server.signal("STOP");
    }

    /// Lets a frozen server go on.
    pub fn thaw(&self) {
        self.server.signal("CONT");
    }

    /// Has the server give up its leaderships, close its clients one by one, and exit, as in a
    /// rolling upgrade. It returns at once.
    pub fn lame_duck(&self) {
        self.server.signal("USR2");
    }

    /// Waits until the server has ended by itself, as it does after [`lame_duck`](Self::lame_duck).
    pub fn wait_for_exit(&self) {
        self.server.wait_for_exit("did not exit");
    }

    /// Replaces `old` with `new` in the configuration, and returns once the server has reloaded it.
    pub fn reload(&self, old: &str, new: &str) {
        let reloads = || self.server.log().matches("Reloaded server").count();
        let before = reloads();
        self.server.edit_config(old, new);
        self.server.signal("HUP");
        self.server.wait_until("reload", || reloads() > before);
    }

    /// What the server has logged since it last started.
    pub fn log(&self) -> String {
        self.server.log()
    }

    /// Starts the server again with the same port and data, killing it first if it is running.
    ///
    /// Returns once it accepts clients. A member of a cluster may still be catching up then.
    pub fn restart(&self) {
        self.server.spawn();
        // The log tells whatever TLS and authorization the configuration demands of a client.
        let ready = || self.server.log().contains("Server is ready");
        self.server.wait_until("accept clients", ready);
    }
}

fn usual() -> PathBuf {
    executable("NATS_SERVER_BIN", VERSION)
}

fn oldest() -> PathBuf {
    executable("NATS_OLDEST_SERVER_BIN", OLDEST)
}

fn executable(variable: &str, version: &str) -> PathBuf {
    cache::path_from_env(variable).unwrap_or_else(|| {
        let advice = format!("Install Go, or set {variable} to a nats-server executable.");
        let folder = cache::folder(&format!("nats-{version}"), &advice, |folder| {
            let mut go = Command::new("go");
            go.arg("install")
                .arg(format!("github.com/nats-io/nats-server/v2@v{version}"))
                .env("GOBIN", folder);
            go
        });
        folder.join("nats-server")
    })
}

/// How many peers are up to date with this server. Only the cluster's leader knows.
fn followers(monitor: u16) -> Option<usize> {
    let report = get(monitor, "/jsz")?;
    let peers = report["meta_cluster"]["replicas"].as_array()?;
    let following = |peer: &&Value| peer["current"] == true && peer["offline"] != true;
    Some(peers.iter().filter(following).count())
}

fn get(monitor: u16, path: &str) -> Option<Value> {
    match http::request(monitor, None, "GET", path, "") {
        Ok((200, body)) => serde_json::from_str(&body).ok(),
        _ => None,
    }
}
