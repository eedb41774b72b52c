//! Apache Kafka on one node, for the benchmark's comparison with Kafka Streams.

use std::{net::TcpStream, path::PathBuf};

use crate::{cache, free_port, server::Server};

/// Keep in step with `kafka/pom.xml`.
const VERSION: &str = "4.4.0";
const POM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kafka/pom.xml");
/// Formats the folder, and then becomes the broker. `$0` is the class path.
const SCRIPT: &str = r#"java -cp "$0" kafka.tools.StorageTool format -t Y2FsbGJvYXJkLWJlbmNoLQ -c config &&
    exec java -Xms1g -Xmx1g -Djava.io.tmpdir=. -XX:-UsePerfData -cp "$0" kafka.Kafka config"#;

/// A running Kafka broker.
#[derive(Debug)]
pub struct Kafka {
    _server: Server,
    port: u16,
}

impl Kafka {
    /// Starts one, and returns once it takes connections.
    pub fn start() -> Self {
        let (port, controller) = (free_port(), free_port());
        let config = format!(
            "process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}
log.dirs=data
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
"
        );
        let jars = format!("{}/*", Self::jars().display());
        let server = Server::new("sh", vec!["-c".into(), SCRIPT.into(), jars], &config);
        server.spawn();
        server.wait_until("take connections", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self {
            _server: server,
            port,
        }
    }

    /// The folder of the broker's jars, and those of Kafka Streams.
    pub fn jars() -> PathBuf {
        let advice = "Install Maven and Java 17.";
        cache::folder(&format!("kafka-{VERSION}"), advice, |folder| {
            cache::maven(POM, folder)
        })
    }

    /// The address for clients: `127.0.0.1:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }
}
