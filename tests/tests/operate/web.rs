//! Runs the Node scripts in `tests/web`.

use std::{path::Path, process::Stdio, sync::Once};

use callboard_tests::PATIENCE;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::Command,
    time::timeout,
};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/web");

/// Fails unless the script succeeds.
pub async fn node(arguments: &[&str]) {
    node_with(arguments, async |_| {}).await;
}

/// Each line that the script prints is a step for `host`, and gets a line back once that is done.
/// The scripts' packages are installed on first use.
pub async fn node_with(arguments: &[&str], mut host: impl AsyncFnMut(&str)) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        if !Path::new(FOLDER)
            .join("node_modules/.package-lock.json")
            .exists()
        {
            let installed = std::process::Command::new("npm")
                .arg("ci")
                .current_dir(FOLDER)
                .status();
            assert!(
                installed
                    .expect("these tests need Node.js and npm")
                    .success()
            );
        }
    });
    let mut script = Command::new("node")
        .args(arguments)
        .current_dir(FOLDER)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("these tests need Node.js");
    let (mut input, mut stderr) = (script.stdin.take().unwrap(), script.stderr.take().unwrap());
    let mut steps = BufReader::new(script.stdout.take().unwrap()).lines();
    let serve = async {
        while let Some(step) = steps.next_line().await.unwrap() {
            host(&step).await;
            // A script that has failed says why itself.
            let _ = input.write_all(b"done\n").await;
        }
    };
    let mut errors = String::new();
    let run = async { tokio::join!(serve, stderr.read_to_string(&mut errors), script.wait()).2 };
    let status = timeout(PATIENCE * 3, run).await.unwrap().unwrap();
    assert!(status.success(), "{errors}");
}
