//! Runs the Node scripts in `tests/web`.

use std::{path::Path, sync::Once};

use callboard_tests::PATIENCE;
use tokio::{process::Command, time::timeout};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/web");

/// Fails unless the script succeeds. Its packages are installed on first use.
pub async fn node(arguments: &[&str]) {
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
    let mut command = Command::new("node");
    let output = command
        .args(arguments)
        .current_dir(FOLDER)
        .kill_on_drop(true)
        .output();
    let output = timeout(PATIENCE * 2, output)
        .await
        .unwrap()
        .expect("these tests need Node.js");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
