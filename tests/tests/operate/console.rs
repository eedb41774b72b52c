//! The console in headless Chromium. The steps are in `tests/web/console.js`.

use callboard_tests::{Process, Step};

use crate::{
    admin::{TOKEN, nest},
    replay::{engine, with_letters},
    shop::console_of,
    web::node,
};

#[tokio::test]
async fn the_example_is_watched_and_steered_and_its_payloads_stay_text() {
    let example = Process::service(
        env!("CARGO_BIN_EXE_example-console"),
        &[("CALLBOARD_ADMIN", "127.0.0.1:0")],
    )
    .await;
    node(&["console.js", "example", &console_of(&example).await]).await;
}

#[tokio::test]
async fn nested_in_a_host_it_asks_for_the_token_and_replays() {
    let (app, broker, handler) = with_letters(engine(), &[&[], &[Step::Reject], &[]]).await;
    node(&["console.js", "nested", &nest(&app).await, TOKEN]).await;
    assert_eq!(
        (handler.ids(), broker.dead_letters().len()),
        (vec![0, 1, 2], 1)
    );
}
