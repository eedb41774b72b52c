//! The alert rules and the metrics, as Prometheus's own `promtool` sees them.

use std::{
    env,
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
};

use callboard_tests::assert_mentions;

use crate::replay::{engine, with_letters};

const RULES: &str = include_str!("../../../docs/alerts.yml");

fn promtool(arguments: &str, input: &str) {
    // Where `tests/install` puts it, if it is not on the path.
    let cache = env::var_os("XDG_CACHE_HOME").filter(|it| !it.is_empty());
    let cache = cache.map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let cached = Some(cache.join("callboard/promtool")).filter(|it| it.exists());
    let mut child = Command::new(cached.unwrap_or("promtool".into()))
        .args(arguments.split(' '))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs `promtool`, which tests/install fetches");
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&said)
    );
}

#[test]
fn each_alert_fires_when_it_should_and_not_before() {
    promtool("check rules ../docs/alerts.yml", "");
    promtool("test rules tests/operate/alerts.yml", "");
    for alert in RULES.lines().filter_map(|it| it.split_once("- alert: ")) {
        assert_mentions(include_str!("alerts.yml"), &[alert.1]);
    }
}

#[tokio::test]
async fn the_rules_use_only_metrics_and_labels_that_are_served() {
    let (app, ..) = with_letters(engine(), &[&[]]).await;
    let metrics = app.metrics();
    promtool("check metrics", &metrics);
    for rest in RULES.split("callboard_").skip(1) {
        let end = rest.find(|it: char| !it.is_ascii_lowercase() && it != '_');
        let (name, rest) = rest.split_at(end.unwrap());
        assert_mentions(&metrics, &[&format!("# TYPE callboard_{name} ")]);
        if let Some((label, _)) = rest.strip_prefix('{').and_then(|it| it.split_once('}')) {
            assert_mentions(
                &metrics,
                &[&format!(
                    r#"callboard_{name}{{subscription="jobs",{label}}}"#
                )],
            );
        }
    }
}
