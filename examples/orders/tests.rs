use std::time::Duration;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use callboard::{prelude::*, testing::TestApp};
use test_brokers::Postgres;

use crate::{
    checkout::{self, Outcome, Payment, Placed, TIME_TO_PAY},
    http::{self, NewOrder},
    records::{self, Sales},
};

const SECOND: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(60);
const PAYMENT: Payment = Payment { cents: 500 };

/// It needs no database, so it runs on virtual time.
fn checkout() -> Engine {
    let nats = NatsBroker::new("nats://localhost:4222");
    Engine::new(AppInfo::new("orders", "test")).with_broker(nats, checkout::mount)
}

#[tokio::test]
async fn an_order_that_is_paid_in_time_does_not_expire() {
    let app = TestApp::start(checkout()).await.unwrap();
    app.publish("orders.1.placed", &Placed { cents: 500 }).await;
    app.advance(TIME_TO_PAY - SECOND).await;
    app.publish("orders.1.paid", &PAYMENT).await;
    app.advance(TIME_TO_PAY).await;
    app.published("outcomes.1")
        .assert_payloads(&[Outcome::Paid]);
}

#[tokio::test]
async fn a_payment_that_overtakes_its_order_counts_and_its_repeat_goes_back() {
    let app = TestApp::start(checkout()).await.unwrap();
    app.publish("orders.1.paid", &PAYMENT).await;
    app.publish("orders.1.paid", &PAYMENT).await;
    app.publish("orders.1.placed", &Placed { cents: 500 }).await;
    app.advance(2 * TIME_TO_PAY).await;
    app.published("outcomes.1")
        .assert_payloads(&[Outcome::Paid]);
    app.published("refunds.1").assert_payloads(&[PAYMENT]);
}

#[tokio::test]
async fn the_deadline_outlasts_a_deploy_and_a_late_payment_goes_back() {
    let app = TestApp::start(checkout()).await.unwrap();
    app.publish("orders.1.placed", &Placed { cents: 500 }).await;
    app.advance(SECOND).await;
    app.restart(checkout()).await.unwrap();
    app.advance(TIME_TO_PAY).await;
    app.publish("orders.1.paid", &PAYMENT).await;
    app.advance(TIME_TO_PAY).await;
    app.published("outcomes.1")
        .assert_payloads(&[Outcome::Expired]);
    app.published("refunds.1").assert_payloads(&[PAYMENT]);
}

#[tokio::test]
async fn whatever_goes_wrong_each_order_has_one_outcome() {
    for seed in 0..3 {
        let app = TestApp::start_seeded(seed, checkout).await.unwrap();
        for id in 0..30 {
            app.publish(&format!("orders.{id}.placed"), &Placed { cents: 500 })
                .await;
            if id % 2 == 0 {
                app.publish(&format!("orders.{id}.paid"), &PAYMENT).await;
            }
        }
        app.advance(2 * TIME_TO_PAY).await;
        for id in 0..30 {
            let outcome = if id % 2 == 0 {
                Outcome::Paid
            } else {
                Outcome::Expired
            };
            app.published(&format!("outcomes.{id}"))
                .assert_payloads(&[outcome]);
        }
    }
}

/// The whole service, on a real database and real time.
#[tokio::test]
async fn an_order_is_taken_once_recorded_and_reported() {
    let postgres = Postgres::start();
    let database = Database::new(postgres.url());
    let service = crate::service(MemoryBroker::new(), database.clone());
    let app = TestApp::start_live(service).await.unwrap();

    for answer in [StatusCode::CREATED, StatusCode::OK] {
        let (item, cents) = ("lamp".to_owned(), 500);
        let order = Json(NewOrder { item, cents });
        assert_eq!(
            http::place(State(database.clone()), Path(1), order).await,
            Ok(answer)
        );
    }
    app.wait_for("checkout", 1, PATIENCE).await;
    app.publish("orders.1.paid", &PAYMENT).await;
    app.wait_for("record", 1, PATIENCE).await;
    let status = http::status(State(database), Path(1)).await;
    assert_eq!(status.as_deref(), Ok("paid"));

    // The report need not wait for the night.
    let mount = |b: &mut Mounts| {
        let report = b.include(records::report).name("soon");
        report
            .source(Schedule::every(SECOND))
            .reply_to("reports.soon");
    };
    app.mount(mount).await.unwrap();
    app.wait_for("soon", 3, PATIENCE).await;
    let sales = [(1, 500), (0, 0)].map(|(orders, cents)| Sales { orders, cents });
    assert_eq!(
        app.published("reports.soon").payloads::<Sales>()[..2],
        sales
    );
}
