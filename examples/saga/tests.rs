use std::time::Duration;

use callboard::testing::TestApp;

use crate::{Command::*, DEADLINE, Event, Order, Stage, app};

async fn after(events: &[Event]) -> TestApp {
    let test = TestApp::start(app()).await.unwrap();
    for event in events {
        test.publish("orders.7", event).await;
    }
    test
}

async fn stage(test: &TestApp) -> Stage {
    let order: Option<Order> = test.entity("saga", &7).await.unwrap();
    order.unwrap().stage
}

#[tokio::test]
async fn an_order_that_is_paid_and_reserved_ships_once() {
    let test = after(&[Event::Placed, Event::Paid, Event::Reserved, Event::Paid]).await;
    test.advance(DEADLINE * 2).await;
    test.published("commands.7")
        .assert_payloads(&[Charge, Reserve, Ship]);
    assert_eq!(stage(&test).await, Stage::Shipped);
}

#[tokio::test]
async fn the_deadline_outlives_a_crash_and_undoes_what_was_done() {
    let test = after(&[Event::Placed, Event::Reserved]).await;
    test.replica(0).kill().await;
    test.add_replica(app()).await.unwrap();

    test.advance(DEADLINE - Duration::from_secs(1)).await;
    assert_eq!(stage(&test).await, Stage::Open);
    test.advance(Duration::from_secs(1)).await;
    assert_eq!(stage(&test).await, Stage::Cancelled);

    test.publish("orders.7", &Event::Paid).await;
    test.published("commands.7")
        .assert_payloads(&[Charge, Reserve, Release, Refund]);
}
