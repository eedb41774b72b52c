//! A PostgreSQL server.

use std::{env, fs, path::PathBuf};

use crate::{free_port, server::Server};

/// A running PostgreSQL that trusts every role, with the superuser and the database `postgres`.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    port: u16,
}

impl Postgres {
    /// Starts one that does not wait for its disk. It still keeps what it committed when it is killed.
    pub fn start() -> Self {
        Self::with_settings(&["fsync=off", "shared_buffers=32MB", "max_connections=300"])
    }

    /// Starts one with PostgreSQL's own defaults, and these `name=value` settings.
    pub fn with_settings(settings: &[&str]) -> Self {
        let (programs, port) = (programs(), free_port());
        let port_setting = format!("port={port}");
        let own = [
            &*port_setting,
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            // In its folder, where a killed server leaves nothing behind.
            "dynamic_shared_memory_type=mmap",
        ];
        let settings = own.iter().chain(settings).flat_map(|it| ["-c", it]);
        let args = ["-D", "data"]
            .into_iter()
            .chain(settings)
            .map(str::to_owned);
        let server = Server::new(programs.join("postgres"), args.collect(), "").unprivileged();
        let made = (server.command(programs.join("initdb")))
            .args(["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8"])
            .args(["--no-locale", "--no-sync"])
            .output()
            .unwrap_or_else(|error| panic!("cannot run initdb; see tests/install: {error}"));
        let errors = String::from_utf8_lossy(&made.stderr);
        assert!(made.status.success(), "initdb failed: {errors}");
        let postgres = Self { server, port };
        postgres.restart();
        postgres
    }

    /// Its port on loopback.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The superuser's URL of the database `postgres`.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// Ends all its processes at once and without a checkpoint, so that it must recover as from a crash.
    pub fn kill(&self) {
        if !self.server.has_exited() {
            self.server.signal("QUIT");
        }
        self.server.wait_for_exit("ignored SIGQUIT");
    }

    /// Kills it if it runs, and starts it again with its data.
    pub fn restart(&self) {
        self.kill();
        self.server.spawn();
        let is_ready = || self.server.log().contains("ready to accept connections");
        self.server.wait_until("accept connections", is_ready);
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Debian keeps them off the path, in a folder for each version. An empty folder means the path.
fn programs() -> PathBuf {
    let newest = || {
        let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        let folders = versions.map(|it| it.path().join("bin"));
        folders.filter(|it| it.join("initdb").exists()).max()
    };
    let named = env::var_os("POSTGRES_BIN").map(PathBuf::from);
    named.or_else(newest).unwrap_or_default()
}
