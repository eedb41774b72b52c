//! JSON logs, and the errors of the function that builds the app.

use callboard_tests::{Server, assert_mentions};
use serde_json::Value;

use crate::shop::{Shop, order};

fn parse(line: &str) -> Value {
    let event: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}"));
    let has = |field: &&str| event[field].is_string();
    assert!(
        ["timestamp", "level", "message", "target"].iter().all(has),
        "{line}"
    );
    event
}

#[tokio::test]
async fn a_service_logs_one_object_a_line() {
    let server = Server::start().await;
    let mut service = Shop::on(&server).spawn("--log-format json");
    service.line(&["started"]).await;
    server.send_with("orders", &[], order(1)).await;
    let failure = parse(&service.line(&["is now a dead letter"]).await);
    assert_eq!(failure["subscription"], "billing");
    service.terminate().await;
    let is_printed_by_shop = |line: &str| {
        ["on_startup", "billing ", "audit "]
            .iter()
            .any(|it| line.starts_with(it))
    };
    for line in service.lines().iter().filter(|it| !is_printed_by_shop(it)) {
        parse(line);
    }
}

#[tokio::test]
async fn fatal_errors_are_json_too_whatever_the_filter() {
    let shop = Shop::default()
        .with("CALLBOARD_LOG_FORMAT", "JSON")
        .with("RUST_LOG", "off");
    for (shop, line, code, cause) in [
        (
            shop.with("CALLBOARD__BROKERS__NATS__ULR", "x"),
            "run",
            1,
            "no key",
        ),
        (shop.with("RUST_LOG", "a=b=c"), "run", 1, "is no filter"),
        (
            shop.with("CATALOG", "/nowhere"),
            "run",
            1,
            "cannot start: No such file",
        ),
        (shop.with("PANICS", "1"), "run", 101, "told to panic"),
        (shop.clone(), "rnu", 2, "rnu"),
    ] {
        let event = parse(&shop.run(line).await.exits(code).err);
        assert_eq!(event["level"], "ERROR");
        assert_mentions(&event["message"], &[cause]);
    }
    let unknown = shop.with("CALLBOARD_LOG_FORMAT", "xml");
    assert_mentions(unknown.run("run").await.exits(2).err, &["text or json"]);
}
