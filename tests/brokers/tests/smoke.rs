//! The brokers start, fail and stop as the tests that rely on them expect.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use test_brokers::{Nats, Proxy, Pulsar};

struct Client(BufReader<TcpStream>);

impl Client {
    fn connect(port: u16) -> Self {
        Self(BufReader::new(
            TcpStream::connect(("127.0.0.1", port)).unwrap(),
        ))
    }

    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    fn read(&mut self, patience: Duration) -> io::Result<String> {
        self.0.get_ref().set_read_timeout(Some(patience))?;
        let mut line = String::new();
        self.0.read_line(&mut line).map(|_| line)
    }

    fn line(&mut self) -> String {
        self.read(Duration::from_secs(30)).unwrap()
    }

    fn is_open_and_silent(&mut self) -> bool {
        self.read(Duration::from_millis(200))
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

fn jetstream(nats: &Nats, api: &str, body: &str) -> String {
    let mut client = Client::connect(nats.port());
    client.send(&format!(
        "CONNECT {{\"verbose\":false}}\r\nSUB answer 1\r\n\
         PUB $JS.API.{api} answer {}\r\n{body}\r\n",
        body.len()
    ));
    while !client.line().starts_with("MSG") {}
    client.line()
}

fn is_free(port: u16) -> bool {
    TcpListener::bind(("127.0.0.1", port)).is_ok()
}

#[test]
fn nats_keeps_its_port_and_data_across_restarts() {
    let nats = Nats::start();
    jetstream(&nats, "STREAM.CREATE.KEPT", r#"{"name":"KEPT"}"#);
    for end in [Nats::stop, Nats::kill, |_: &Nats| {}] {
        let pid = nats.pid();
        end(&nats);
        nats.restart();
        assert_ne!(nats.pid(), pid);
        assert!(jetstream(&nats, "STREAM.NAMES", "").contains("KEPT"));
    }
}

#[test]
fn nats_follows_its_configuration() {
    let greeting = |nats: Nats| Client::connect(nats.port()).line();
    assert!(greeting(Nats::with_config("max_payload: 777")).contains(r#""max_payload":777"#));
    assert!(!greeting(Nats::without_jetstream()).contains(r#""jetstream":true"#));
}

#[test]
#[should_panic(expected = "no_such_setting")]
fn a_broker_that_cannot_start_shows_its_log() {
    Nats::with_config("no_such_setting: 1");
}

#[test]
fn a_new_cluster_can_place_a_replicated_stream() {
    let cluster = Nats::cluster(3);
    assert_eq!(cluster[2].name(), "n2");
    let stream = r#"{"name":"THREE","num_replicas":3}"#;
    let answer = jetstream(&cluster[0], "STREAM.CREATE.THREE", stream);
    assert!(!answer.contains("error"), "{answer}");
}

#[test]
fn a_broker_ends_with_a_killed_test_process() {
    // The test runs itself again, as the process to be killed.
    if env::var_os("HOLD_A_BROKER").is_some() {
        let nats = Nats::start();
        eprintln!("{}", nats.port());
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let mut holder = Command::new(env::current_exe().unwrap())
        .args(["a_broker_ends_with_a_killed_test_process", "--nocapture"])
        .env("HOLD_A_BROKER", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = BufReader::new(holder.stderr.take().unwrap()).lines();
    let port = said.next().unwrap().unwrap().parse().unwrap();
    assert!(!is_free(port));

    holder.kill().unwrap();
    holder.wait().unwrap();
    let killed = Instant::now();
    while !is_free(port) {
        assert!(killed.elapsed() < Duration::from_secs(30));
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn the_proxy_swallows_restores_and_cuts() {
    let nats = Nats::without_jetstream();
    let proxy = Proxy::start(nats.port());
    let mut old = Client::connect(proxy.port());
    assert!(old.line().starts_with("INFO"));

    proxy.swallow();
    old.send("PING\r\n");
    let mut swallowed = Client::connect(proxy.port());
    proxy.restore();
    let mut new = Client::connect(proxy.port());
    assert!(new.line().starts_with("INFO"));
    assert!(old.is_open_and_silent());
    assert!(swallowed.is_open_and_silent());

    proxy.cut();
    assert_eq!(new.line(), "");
    assert_eq!(swallowed.line(), "");
    assert!(Client::connect(proxy.port()).line().starts_with("INFO"));
}

#[test]
fn pulsar_keeps_a_subscription_across_a_restart_and_its_files_in_its_folder() {
    let pulsar = Pulsar::start(&[]);
    let path = "/admin/v2/persistent/public/default/kept/subscription/reader";
    let earliest = r#"{"ledgerId":-1,"entryId":-1}"#;
    assert_eq!(pulsar.admin("PUT", path, earliest).0, 204);
    pulsar.restart();
    assert_eq!(pulsar.backlog("kept", "reader"), 0);

    // The JVM unpacks this library into its temporary folder.
    let maps = fs::read_to_string(format!("/proc/{}/maps", pulsar.pid())).unwrap();
    let library = maps.lines().find(|line| line.contains("librocksdbjni"));
    assert!(
        library.unwrap().contains("callboard-broker-"),
        "{library:?}"
    );
}
