//! A broker's process and its folder, neither of which outlives the test.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::Write,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    process::{Child, Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

/// Generous, because a JVM on a loaded machine is slow and a dead broker is noticed at once anyway.
const PATIENCE: Duration = Duration::from_secs(180);

/// Waits for a line. End of input instead means that the test process died without cleaning up.
const WATCHDOG: &str = r#"read -r _ || { kill -KILL "$1"; sleep 1; rm -rf "$2"; }"#;

#[derive(Debug)]
pub(crate) struct Server {
    program: OsString,
    args: Vec<String>,
    /// The user and group to run as, if not this process's.
    user: Option<u32>,
    running: Mutex<Option<Running>>,
    folder: TempDir,
}

#[derive(Debug)]
struct Running {
    broker: Child,
    watchdog: Child,
}

impl Server {
    /// Prepares a fresh folder for `program` to run in, holding the file `config`.
    pub(crate) fn new(program: impl Into<OsString>, args: Vec<String>, config: &str) -> Self {
        let folder = TempDir::with_prefix("callboard-broker-").expect("a temporary folder");
        fs::write(folder.path().join("config"), config).expect("the folder is writable");
        Self {
            program: program.into(),
            args,
            user: None,
            running: Mutex::default(),
            folder,
        }
    }

    /// For a program that refuses to run as root.
    pub(crate) fn unprivileged(mut self) -> Self {
        const NOBODY: u32 = 65_534;
        if fs::metadata(&self.folder).expect("the folder exists").uid() == 0 {
            self.user = Some(NOBODY);
            chown(&self.folder, self.user, self.user).expect("root can give a folder away");
        }
        self
    }

    /// A command that runs as the program does, in its folder.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).stdin(Stdio::null());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    /// Starts the program with an empty log, killing any earlier run.
    pub(crate) fn spawn(&self) {
        self.kill();
        let log = File::create(self.folder.path().join("log")).expect("the folder is writable");
        let broker = self
            .command(&self.program)
            .args(&self.args)
            .stdout(log.try_clone().expect("the log can be shared"))
            .stderr(log)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.program));
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG, "watchdog", &broker.id().to_string()])
            .arg(self.folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // In a group of its own, it survives the Ctrl-C that ends the test.
            .process_group(0)
            .spawn()
            .expect("sh can be run");
        *self.running() = Some(Running { broker, watchdog });
    }

    /// Polls until `done`. Panics with the end of the log if the program exits or takes too long.
    pub(crate) fn wait_until(&self, goal: &str, mut done: impl FnMut() -> bool) {
        let started = Instant::now();
        while !done() {
            if self.has_exited() {
                self.fail(&format!("exited before it could {goal}"));
            }
            if started.elapsed() > PATIENCE {
                self.fail(&format!("did not {goal} within {PATIENCE:?}"));
            }
            thread::sleep((started.elapsed() / 20).max(Duration::from_millis(2)));
        }
    }

    pub(crate) fn fail(&self, problem: &str) -> ! {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(40)..].join("\n");
        panic!("{:?} {problem}. Its log ends:\n{tail}", self.program);
    }

    pub(crate) fn log(&self) -> String {
        let log = fs::read(self.folder.path().join("log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    pub(crate) fn pid(&self) -> u32 {
        let pid = self.running().as_ref().map(|running| running.broker.id());
        pid.expect("the broker is running")
    }

    pub(crate) fn kill(&self) {
        let Some(mut running) = self.running().take() else {
            return;
        };
        // Each step can fail only because its process has already gone.
        let _ = running.broker.kill();
        if let Some(mut pipe) = running.watchdog.stdin.take() {
            let _ = pipe.write_all(b"\n");
        }
        let _ = running.watchdog.wait();
        let _ = running.broker.wait();
    }

    pub(crate) fn signal(&self, signal: &str) {
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", self.pid())])
            .status()
            .expect("sh can be run");
    }

    pub(crate) fn edit_config(&self, old: &str, new: &str) {
        let path = self.folder.path().join("config");
        let config = fs::read_to_string(&path).expect("the configuration is readable");
        assert!(config.contains(old), "{old:?} is not in: {config}");
        fs::write(path, config.replace(old, new)).expect("the folder is writable");
    }

    pub(crate) fn remove_folder(&self, name: &str) {
        fs::remove_dir_all(self.folder.path().join(name)).expect("the folder can be removed");
    }

    pub(crate) fn terminate(&self) {
        if !self.has_exited() {
            self.signal("TERM");
        }
        self.wait_for_exit("ignored SIGTERM");
    }

    /// Panics with `problem` if the program runs on for too long.
    pub(crate) fn wait_for_exit(&self, problem: &str) {
        let started = Instant::now();
        while !self.has_exited() {
            if started.elapsed() > PATIENCE {
                self.fail(problem);
            }
            thread::sleep(Duration::from_millis(5));
        }
        self.kill();
    }

    pub(crate) fn has_exited(&self) -> bool {
        let mut running = self.running();
        let broker = running.as_mut().map(|running| &mut running.broker);
        broker.is_none_or(|broker| !matches!(broker.try_wait(), Ok(None)))
    }

    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
