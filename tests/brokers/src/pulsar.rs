//! Apache Pulsar, standalone.

use std::{path::PathBuf, sync::LazyLock};

use serde_json::Value;

use crate::{cache, free_port, http, server::Server};

/// Keep in step with `pulsar/pom.xml`.
const VERSION: &str = "4.2.4";
const POM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/pulsar/pom.xml");
const CONFIG: &str = include_str!("../pulsar/standalone.conf");

/// A JVM that is killed removes no temporary files, so they go into the folder that it runs in.
const JVM_OPTIONS: &str = "-Xms512m -Xmx2g -XX:MaxDirectMemorySize=2g -XX:+UseParallelGC \
    -Djava.io.tmpdir=. -XX:-UsePerfData \
    -Djava.net.preferIPv4Stack=true -Dio.netty.tryReflectionSetAccessible=true";
/// The parts of the JDK that the broker and its bookie reach by reflection.
const OPENED_PACKAGES: &str = "java.base/java.io java.base/java.lang java.base/java.nio \
    java.base/java.util java.base/java.util.zip java.base/sun.net java.base/jdk.internal.misc \
    java.base/jdk.internal.platform java.management/sun.management \
    jdk.management/com.sun.management.internal";
const MAIN: &str = "org.apache.pulsar.PulsarStandaloneStarter --config config \
    --no-functions-worker --no-stream-storage --metadata-dir metadata --bookkeeper-dir bookie";

/// A running Pulsar broker. It takes seconds to start and 500 MB, so prefer [`Pulsar::shared`].
#[derive(Debug)]
pub struct Pulsar {
    server: Server,
    port: u16,
    http_port: u16,
    token: Option<String>,
}

impl Pulsar {
    /// One broker for the whole process. Give each test its own topic, and leave the broker running.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Pulsar> = LazyLock::new(|| Pulsar::start(&[]));
        &SHARED
    }

    /// Starts a broker with more settings, each `key=value`, which override the defaults.
    ///
    /// Files that the settings name need absolute paths.
    pub fn start(settings: &[String]) -> Self {
        Self::launch(settings, None)
    }

    /// Starts a broker whose settings demand authentication. Admin requests will carry `token`.
    pub fn start_with_token(settings: &[String], token: &str) -> Self {
        Self::launch(settings, Some(token.to_owned()))
    }

    fn launch(settings: &[String], token: Option<String>) -> Self {
        let (port, http_port, bookie_port) = (free_port(), free_port(), free_port());
        let config = format!(
            "{CONFIG}brokerServicePort={port}\nwebServicePort={http_port}\n{}\n",
            settings.join("\n")
        );
        let opens = OPENED_PACKAGES.split(' ');
        let mut args: Vec<String> = JVM_OPTIONS.split(' ').map(String::from).collect();
        args.extend(opens.map(|package| format!("--add-opens={package}=ALL-UNNAMED")));
        args.extend(["-cp".into(), format!("{}/*", Self::jars().display())]);
        args.extend(MAIN.split(' ').map(String::from));
        args.extend(["--bookkeeper-port".into(), bookie_port.to_string()]);

        let pulsar = Self {
            server: Server::new("java", args, &config),
            port,
            http_port,
            token,
        };
        pulsar.restart();
        pulsar
    }

    /// The folder of the broker's jars, which include the official Java client.
    pub fn jars() -> PathBuf {
        cache::path_from_env("PULSAR_JARS").unwrap_or_else(|| {
            let advice = "Install Maven and Java 17, or set PULSAR_JARS to Pulsar's lib folder.";
            cache::folder(&format!("pulsar-{VERSION}"), advice, |folder| {
                cache::maven(POM, folder)
            })
        })
    }

    /// The address for clients: `pulsar://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("pulsar://127.0.0.1:{}", self.port)
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The token that it was [started with](Self::start_with_token).
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The address of the admin API: `http://127.0.0.1:PORT`.
    pub fn http_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.http_port)
    }

    /// The broker's process id. Panics after [`kill`](Self::kill).
    pub fn pid(&self) -> u32 {
        self.server.pid()
    }

    /// Ends the broker with SIGKILL and waits until it is gone.
    pub fn kill(&self) {
        self.server.kill();
    }

    /// Starts the broker again with the same ports and data, killing it first if it is running.
    pub fn restart(&self) {
        self.server.spawn();
        // The ports open before the default namespace exists.
        self.server.wait_until("list public/default", || {
            let path = "/admin/v2/namespaces/public";
            match http::request(self.http_port, self.token.as_deref(), "GET", path, "") {
                Ok((200, namespaces)) => namespaces.contains("public/default"),
                Ok((401 | 403, _)) => self
                    .server
                    .fail("wants a valid token: see start_with_token"),
                _ => false,
            }
        });
    }

    /// Sends a request to the admin API and returns the status and the body.
    ///
    /// `path` is complete, as in `/admin/v2/persistent/public/default/orders/stats`. `body` is JSON
    /// or empty.
    pub fn admin(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        http::request(self.http_port, self.token.as_deref(), method, path, body).unwrap_or_else(
            |error| {
                let problem = format!("did not answer {method} {path}: {error}");
                self.server.fail(&problem)
            },
        )
    }

    /// How many entries the subscription has not acknowledged. A producer's batch is one entry.
    ///
    /// `topic` is a short or a full name, partitioned or not. Panics if there is no such
    /// subscription, so that a misspelt name does not pass for an empty backlog.
    pub fn backlog(&self, topic: &str, subscription: &str) -> u64 {
        let topic = match topic.strip_prefix("persistent://").unwrap_or(topic) {
            full if full.contains('/') => full.to_owned(),
            short => format!("public/default/{short}"),
        };
        let read = |report| {
            let path = format!("/admin/v2/persistent/{topic}/{report}?getPreciseBacklog=true");
            let stats: Value = serde_json::from_str(&self.admin("GET", &path, "").1).ok()?;
            stats["subscriptions"][subscription]["msgBacklog"].as_u64()
        };
        read("stats")
            .or_else(|| read("partitioned-stats"))
            .unwrap_or_else(|| panic!("topic {topic} has no subscription {subscription}"))
    }
}
