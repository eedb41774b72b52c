//! The official Java client, which comes with the broker's jars.

use std::{
    io::{Seek, Write},
    process::Command,
    sync::LazyLock,
};

use callboard_tests::{Job, Step, Topic};
use test_brokers::Pulsar;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pulsar/JavaClient.java");
const CLASSES: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/java");

static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
    let jars = format!("{}/*", Pulsar::jars().display());
    // The lint that is left out is about the manifests of the broker's jars.
    let options = ["-Xlint:all,-path", "-Werror", "-proc:none"];
    run(Command::new("javac")
        .args(options)
        .args(["-cp", &jars, "-d", CLASSES, SOURCE]));
    format!("{CLASSES}:{jars}")
});

fn run(command: &mut Command) -> String {
    let output = command.output().expect("a JDK is installed");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed: {errors}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Orders for `JavaClient.java`. Options are separated by spaces.
#[derive(Default)]
pub struct Java(String);

impl Java {
    fn order(&mut self, words: String, last: &str) -> &mut Self {
        self.0 += &format!("{}\t{last}\n", words.replace(' ', "\t"));
        self
    }

    pub fn producer(&mut self, topic: &Topic, options: &str) -> &mut Self {
        self.order(
            format!("producer {}", topic.name),
            &options.replace(' ', "\t"),
        )
    }

    pub fn send(&mut self, value: Option<&str>, options: &str) -> &mut Self {
        let value = value.map(|value| format!("value={value}"));
        self.order(format!("send {options}"), &value.unwrap_or_default())
    }

    pub fn job(&mut self, id: u64, steps: &[Step], options: &str) -> &mut Self {
        self.send(Some(&padded(id, steps, 0)), options)
    }

    pub fn read(&mut self, topic: &Topic, subscription: &str) -> &mut Self {
        self.order(format!("read {}", topic.name), subscription)
    }

    pub fn print(&mut self, topic: &Topic, schema: &str, count: usize) -> &mut Self {
        self.order(format!("print {} {schema}", topic.name), &count.to_string())
    }

    /// Carries the orders out on the shared broker, and returns each key and value that was read.
    pub fn run(&self) -> Vec<(String, String)> {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(self.0.as_bytes()).unwrap();
        input.rewind().unwrap();
        let output = run(Command::new("java")
            .args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"])
            .args(["-cp", &CLASS_PATH, "JavaClient", &Pulsar::shared().url()])
            .stdin(input));
        let read = output.lines();
        let read = read.filter_map(|line| line.strip_prefix("read\t")?.split_once('\t'));
        read.map(|(key, value)| (key.into(), value.into()))
            .collect()
    }
}

/// A job with a field of `padding` letters, which compress only to about half.
pub fn padded(id: u64, steps: &[Step], padding: usize) -> String {
    let mut random = fastrand::Rng::with_seed(id);
    let padding: String = (0..padding).map(|_| random.char('a'..='p')).collect();
    let job = String::from_utf8(Job::bytes(id, steps).into()).unwrap();
    format!("{{\"padding\":\"{padding}\",{}", &job[1..])
}
