//! The examples do what they say.

use callboard_tests::{Process, Server, eventually};
use test_brokers::Postgres;

#[tokio::test]
async fn quickstart_shows_each_outcome() {
    let mut example = Process::spawn(env!("CARGO_BIN_EXE_example-quickstart"), &[], &[]);
    assert!(example.exit().await.success());
    for line in [
        "book: shipped on attempt 1",
        "lamp: shipped on attempt 2",
        "vase: shipped on attempt 2",
        "survived",
        "dead letter after 3",
    ] {
        example.line(&[line]).await;
    }
}

async fn retries_on_both_sources(program: &str) {
    let server = Server::start().await;
    let variables = [
        ("NATS_URL", &*server.url()),
        ("CALLBOARD_STATE_DIR", server.state.path().to_str().unwrap()),
    ];
    let mut example = Process::service(program, &variables).await;
    let subjects = ["payments.settled", "payments.stored"];
    for subject in subjects {
        server
            .send_with(subject, &[], r#"{"id": 1, "settled": false}"#)
            .await;
        server
            .send_with(subject, &[], r#"{"id": 2, "settled": true}"#)
            .await;
    }
    for subject in subjects {
        example.line(&[subject, "payment.id=2", "attempt=1"]).await;
        example.line(&[subject, "payment.id=1", "attempt=2"]).await;
    }
    example.terminate().await;
}

#[tokio::test]
async fn nats_retry_retries_on_both_sources_in_both_forms() {
    tokio::join!(
        retries_on_both_sources(env!("CARGO_BIN_EXE_example-nats-retry")),
        retries_on_both_sources(env!("CARGO_BIN_EXE_example-manual-nats-retry")),
    );
}

/// `.ci/release` sets `FIRST_SERVICE` to the same program, built outside the checkout.
#[tokio::test]
async fn the_readme_s_first_service_books_a_payment() {
    let (_, source) = include_str!("../../../examples/payments.rs")
        .split_once("\n\n")
        .unwrap();
    assert!(include_str!("../../../README.md").contains(source));
    let program =
        std::env::var("FIRST_SERVICE").unwrap_or(env!("CARGO_BIN_EXE_example-payments").into());
    let server = Server::start().await;
    let mut service = Process::service(&program, &[("NATS_URL", &server.url())]).await;
    server
        .send_with("payments", &[], r#"{"id": 7, "settled": true}"#)
        .await;
    service.line(&["booked 7"]).await;
    service.terminate().await;
}

#[tokio::test]
async fn orders_takes_an_order_over_http_and_records_its_payment() {
    let (server, postgres) = (Server::start().await, Postgres::start());
    let variables = [
        ("NATS_URL", &*server.url()),
        ("DATABASE_URL", &*postgres.url()),
        ("ADDRESS", "127.0.0.1:0"),
        ("CALLBOARD_STATE_DIR", server.state.path().to_str().unwrap()),
    ];
    let mut example = Process::service(env!("CARGO_BIN_EXE_example-orders"), &variables).await;
    let line = example.line(&["listening on "]).await;
    let url = format!("http://{}/orders/1", line.rsplit(' ').next().unwrap());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let order = client.put(&url).header("content-type", "application/json");
    let answer = order
        .body(r#"{"item": "lamp", "cents": 3999}"#)
        .send()
        .await;
    assert_eq!(answer.unwrap().status(), 201);
    server
        .send_with("orders.1.paid", &[], r#"{"cents": 3999}"#)
        .await;
    eventually(async || {
        let status = client.get(&url).send().await.unwrap().text().await.unwrap();
        (status == "paid").then_some(()).ok_or(status)
    })
    .await;
    server
        .send_with("orders.2.placed", &[], r#"{"cents": 10}"#)
        .await;
    server
        .send_with("orders.2.paid", &[], r#"{"cents": 7}"#)
        .await;
    example.line(&["refunding 7 cents"]).await;
    example.terminate().await;
}
