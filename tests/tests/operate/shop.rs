//! Runs the `shop` service and its subcommands.

use std::process::Stdio;

use callboard_tests::{PATIENCE, Process, Server, eventually};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

const PROGRAM: &str = env!("CARGO_BIN_EXE_shop");
pub const NATS_URL: &str = "CALLBOARD__BROKERS__NATS__URL";

/// Its environment.
#[derive(Clone, Default)]
pub struct Shop(Vec<(String, String)>);

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// What the handlers printed.
    pub fn calls(&self) -> Vec<&str> {
        let is_call = |line: &&str| line.starts_with("billing ") || line.starts_with("audit ");
        self.err.lines().filter(is_call).collect()
    }
}

pub fn order(id: u64) -> String {
    format!(r#"{{"id":{id}}}"#)
}

/// The console's address, from a service's log.
pub async fn console_of(service: &Process) -> String {
    let line = service.line(&["the console is at"]).await;
    line.rsplit(' ').next().unwrap().to_owned()
}

impl Shop {
    pub fn on(server: &Server) -> Self {
        let shop = Self::default().with(NATS_URL, &server.url());
        shop.with("CALLBOARD_STATE_DIR", server.state.path().to_str().unwrap())
    }

    pub fn with(&self, variable: &str, value: &str) -> Self {
        Self([&self.0[..], &[(variable.to_owned(), value.to_owned())]].concat())
    }

    pub fn fixed(&self) -> Self {
        self.with("FIXED", "1")
    }

    pub fn spawn(&self, line: &str) -> Process {
        let variables: Vec<_> = self
            .0
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .collect();
        Process::spawn(
            PROGRAM,
            &line.split_whitespace().collect::<Vec<_>>(),
            &variables,
        )
    }

    pub async fn serve(&self) -> Process {
        let service = self.spawn("--admin 127.0.0.1:0");
        service.line(&["started", "subscriptions="]).await;
        service
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command
            .args(line.split_whitespace())
            .env_remove("RUST_LOG")
            .envs(self.0.clone());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.kill_on_drop(true);
        command
    }

    pub async fn run(&self, line: &str) -> Ran {
        self.answering(line, "").await
    }

    pub async fn answering(&self, line: &str, answer: &str) -> Ran {
        let mut child = self.command(line).spawn().unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(answer.as_bytes())
            .await
            .unwrap();
        let output = timeout(PATIENCE, child.wait_with_output())
            .await
            .unwrap()
            .unwrap();
        Ran {
            code: output.status.code().unwrap(),
            out: String::from_utf8(output.stdout).unwrap(),
            err: String::from_utf8(output.stderr).unwrap(),
        }
    }

    pub async fn export(&self, filter: &str) -> Vec<Value> {
        self.run(&format!("dead export {filter}"))
            .await
            .exits(0)
            .json()
    }

    pub async fn payloads(&self, filter: &str) -> Vec<String> {
        let payload = |it: &Value| it["payload"].as_str().unwrap().to_owned();
        self.export(filter).await.iter().map(payload).collect()
    }

    /// Runs the service while `send` sends, until there are `count` letters.
    pub async fn bury(&self, count: usize, send: impl Future) {
        let mut service = self.serve().await;
        send.await;
        eventually(
            async || match self.run("dead list --json").await.exits(0).json().len() {
                letters if letters == count => Ok(()),
                letters => Err(format!("{letters} of {count} letters")),
            },
        )
        .await;
        service.terminate().await;
    }
}
