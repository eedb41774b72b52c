//! The orders example on real brokers.

use callboard_tests::{Process, Server};
use test_brokers::Pulsar;

#[tokio::test]
async fn it_quotes_charges_and_archives() {
    let server = Server::start().await;
    let variables = [
        ("NATS_URL", &*server.url()),
        ("PULSAR_URL", &*Pulsar::shared().url()),
        ("CALLBOARD_STATE_DIR", server.state.path().to_str().unwrap()),
    ];
    let mut example = Process::service(env!("CARGO_BIN_EXE_example-orders"), &variables).await;
    let basket = r#"{"item": "book", "quantity": 2}"#;
    let quote = server.client.request("prices.quote", basket.into()).await;
    assert_eq!(quote.unwrap().payload, "2500");
    let order = format!(r#"{{"id": 1, "card": "visa", "basket": {basket}}}"#);
    server.send_with("orders.placed", &[], order).await;
    example.line(&["archived", "rows=1"]).await;
    example.terminate().await;
}
