use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use callboard::testing::{Fault, TestApp};

use crate::{
    handlers::{Basket, Order, Payment},
    service,
    shop::Shop,
};

const MINUTE: Duration = Duration::from_secs(60);

fn two(item: &str) -> Basket {
    Basket {
        item: item.into(),
        quantity: 2,
    }
}

fn order(id: u64, card: &str) -> Order {
    Order {
        id,
        card: card.into(),
        basket: two("book"),
    }
}

async fn open() -> (TestApp, Shop) {
    let shop = Shop::default();
    (TestApp::start(service(shop.clone())).await.unwrap(), shop)
}

#[tokio::test]
async fn quotes_what_it_sells() {
    let (app, _) = open().await;
    for (item, price) in [("lamp", Some(7998)), ("moon", None)] {
        let answer = app.request("prices.quote", &two(item), MINUTE).await;
        assert_eq!(answer, Ok(price));
    }
}

#[tokio::test]
async fn an_order_is_charged_and_archived() {
    let (app, shop) = open().await;
    app.publish("orders.placed", &order(1, "visa")).await;
    app.wait_for("archive", 1, MINUTE).await;
    app.published("orders.paid").assert_payloads(&[Payment {
        order: 1,
        cents: 2500,
    }]);
    assert_eq!(shop.archive.0.lock().unwrap()[&1], "25.00");
}

#[tokio::test]
async fn a_declined_card_is_a_dead_letter() {
    let (app, _) = open().await;
    app.publish("orders.placed", &order(1, "expired")).await;
    app.advance(MINUTE).await;
    assert_eq!(app.dead_letters()[0].error, "the card was declined");
    app.published("orders.paid").assert_count(0);
}

#[tokio::test]
async fn an_order_waits_for_the_bank_through_a_deploy() {
    let (app, shop) = open().await;
    shop.bank.is_closed.store(true, Relaxed);
    app.publish("orders.placed", &order(1, "visa")).await;
    app.advance(55 * MINUTE).await;
    app.subscription("charge").assert_called(6);

    app.restart(service(shop.clone())).await.unwrap();
    shop.bank.is_closed.store(false, Relaxed);
    app.wait_for("archive", 1, 6 * MINUTE).await;
}

#[tokio::test]
async fn a_lost_ack_makes_no_second_payment() {
    let (app, _) = open().await;
    app.inject(Fault::LostAck, "orders.placed");
    app.publish("orders.placed", &order(1, "visa")).await;
    app.wait_for("charge", 2, MINUTE).await;
    app.published("orders.paid").assert_count(1);
}

#[tokio::test]
async fn whatever_goes_wrong_each_order_is_charged_once() {
    for seed in 0..5 {
        let shop = Shop::default();
        let state = shop.clone();
        let app = TestApp::start_seeded(seed, move || service(state.clone()));
        let app = app.await.unwrap();
        for id in 0..50 {
            app.publish("orders.placed", &order(id, "visa")).await;
            app.advance(Duration::from_secs(5)).await;
        }
        app.advance(10 * MINUTE).await;
        assert!(app.subscription("charge").len() > 50);
        assert_eq!(shop.bank.charges.lock().unwrap().len(), 50);
        assert_eq!(shop.archive.0.lock().unwrap().len(), 50);
    }
}
