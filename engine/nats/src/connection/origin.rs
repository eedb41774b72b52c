//! Which broker saved copies and letters belong to.
//!
//! NATS has no lasting id for a server or a cluster, and unrelated ones often have equal names. But
//! a server's process has a random id. So two descriptions are of one broker if they share an
//! address, or lead to one process.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read},
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use callboard_core::broker::{KnownBroker, Origin};
use parking_lot::Mutex;
use serde::Deserialize;

/// How long a server gets to accept a connection, and then to greet it.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long it is remembered who answered at an address.
const REMEMBER: Duration = Duration::from_secs(30);

/// What a connection has learnt of its broker's servers.
#[derive(Clone, Default)]
pub(crate) struct Servers {
    pub(crate) ids: Vec<String>,
    pub(crate) cluster: Option<String>,
    /// The addresses that the cluster gives out for them.
    pub(crate) advertised: Vec<String>,
    /// Until when more ids are to be expected.
    pub(crate) complete_at: Option<Instant>,
}

/// The broker that an app is connected to.
pub(crate) struct KnownServers {
    address: String,
    pub(crate) servers: Mutex<Servers>,
    /// By host and port.
    probes: Arc<Mutex<HashMap<String, Probe>>>,
}

struct Probe {
    began: Instant,
    /// `None` until the first has ended.
    greetings: Option<Vec<Greeting>>,
}

/// What a server says to anyone who connects.
#[derive(Clone, Deserialize)]
struct Greeting {
    server_id: String,
    cluster: Option<String>,
}

impl KnownServers {
    pub(crate) fn new(address: String) -> Self {
        Self {
            address,
            servers: Mutex::default(),
            probes: Arc::default(),
        }
    }
}

impl KnownBroker for KnownServers {
    fn origin(&self) -> Origin {
        Origin {
            address: self.address.clone(),
            servers: self.servers.lock().ids.clone(),
        }
    }

    fn is(&self, origin: &Origin) -> Option<bool> {
        let (ours, theirs) = (hosts(&self.address), hosts(&origin.address));
        let shares_address = ours
            .iter()
            .any(|a| theirs.iter().any(|b| plain(a) == plain(b)));
        let servers = self.servers.lock().clone();
        let (mut our_ids, mut their_ids) = (servers.ids, origin.servers.clone());
        let overlap = |a: &[String], b: &[String]| a.iter().any(|id| b.contains(id));
        if shares_address || self.address == origin.address || overlap(&our_ids, &their_ids) {
            return Some(true);
        }
        let mut is_sure = servers.complete_at.is_none_or(|it| it <= Instant::now());
        let mut ask = |host: &str| {
            let greetings = self.probe(host);
            is_sure &= greetings.is_some();
            greetings.unwrap_or_default()
        };
        let id = |greeting: Greeting| greeting.server_id;
        their_ids.extend(theirs.into_iter().flat_map(&mut ask).map(id));
        our_ids.extend(ours.into_iter().flat_map(&mut ask).map(id));
        // From here, a private address may lead to some other server.
        let advertised = servers.advertised.iter().flat_map(|host| ask(host));
        our_ids.extend(
            advertised
                .filter(|it| it.cluster == servers.cluster)
                .map(id),
        );
        let is_same = overlap(&our_ids, &their_ids);
        (is_same || is_sure).then_some(is_same)
    }
}

impl KnownServers {
    /// Who last answered at `host`. A thread finds out.
    fn probe(&self, host: &str) -> Option<Vec<Greeting>> {
        let mut probes = self.probes.lock();
        let known = probes.get(host);
        let greetings = known.and_then(|it| it.greetings.clone());
        if known.is_some_and(|it| it.began.elapsed() < REMEMBER) {
            return greetings;
        }
        let (results, target) = (self.probes.clone(), host.to_owned());
        let thread = thread::Builder::new().name("callboard-probe".into());
        let started = thread.spawn(move || {
            let sockets = target.to_socket_addrs().into_iter().flatten();
            let greetings = sockets.filter_map(greeting).collect();
            if let Some(probe) = results.lock().get_mut(&target) {
                probe.greetings = Some(greetings);
            }
        });
        let probe = Probe {
            began: Instant::now(),
            greetings: greetings.clone().or(started.is_err().then(Vec::new)),
        };
        probes.insert(host.to_owned(), probe);
        greetings
    }
}

/// It sends nothing, so no credential reaches a server that may be another's.
fn greeting(socket: SocketAddr) -> Option<Greeting> {
    let stream = TcpStream::connect_timeout(&socket, PATIENCE).ok()?;
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    let mut line = String::new();
    (BufReader::new(stream.take(64 << 10)).read_line(&mut line)).ok()?;
    serde_json::from_str(line.strip_prefix("INFO ")?).ok()
}

fn hosts(address: &str) -> Vec<&str> {
    let hosts = address.strip_prefix("nats://").unwrap_or(address);
    hosts.split(',').filter(|it| !it.is_empty()).collect()
}

/// One spelling for the names that need no server to be known equal. Sharing an IP address is not
/// enough, since one ingress may serve many brokers by their names.
fn plain(host: &str) -> (String, &str) {
    let (name, port) = host.rsplit_once(':').unwrap_or((host, ""));
    let name = name.trim_matches(['[', ']', '.']).to_ascii_lowercase();
    match &*name {
        "127.0.0.1" | "::1" | "0.0.0.0" => ("localhost".to_owned(), port),
        _ => (name, port),
    }
}
