//! The examples that need no broker do what they say.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use callboard_tests::{Process, assert_mentions, eventually};

async fn output(program: &str) -> Vec<String> {
    let mut example = Process::spawn(program, &[], &[]);
    assert!(example.exit().await.success(), "{:#?}", example.lines());
    example.lines()
}

#[tokio::test]
async fn axum_publishes_from_a_route_and_shares_its_state() {
    let program = env!("CARGO_BIN_EXE_example-axum");
    let example = Process::spawn(program, &[], &[("ADDRESS", "127.0.0.1:0")]);
    let line = example.line(&["listening on "]).await;
    let ask = |request: &str| {
        let mut socket = TcpStream::connect(line.trim_start_matches("listening on ")).unwrap();
        write!(socket, "{request} HTTP/1.0\r\n\r\n").unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        answer
    };
    assert_mentions(ask("POST /orders/lamp"), &["202 Accepted"]);
    eventually(async || match ask("GET /shipped") {
        answer if answer.ends_with(r#"["lamp"]"#) => Ok(()),
        answer => Err(answer),
    })
    .await;
    let mut example = example;
    example.signal("INT");
    assert!(example.exit().await.success());
}

#[tokio::test]
async fn actix_system_feeds_the_host_s_actor_and_leaves_it_running() {
    let lines = output(env!("CARGO_BIN_EXE_example-actix-system")).await;
    assert_eq!(
        lines[2..],
        [
            "sold for 25, 42 in the till",
            "the till outlives the engine: 42"
        ]
    );
}

#[tokio::test]
async fn supervised_actor_is_replaced_and_prints_every_page() {
    let lines = output(env!("CARGO_BIN_EXE_example-supervised-actor")).await;
    let count = |text| lines.iter().filter(|line| line.starts_with(text)).count();
    assert_eq!((count("a fresh printer"), count("printed")), (2, 4));
    assert_mentions(
        lines.join("\n"),
        &[
            "printed story on attempt 2",
            "the supervisor saw: the handler panicked: paper jam",
        ],
    );
}

#[tokio::test]
async fn tuning_prints_a_row_of_figures_for_each_setting() {
    let lines = output(env!("CARGO_BIN_EXE_example-tuning")).await;
    assert_eq!(lines.len(), 7, "{lines:#?}");
    for row in &lines[1..] {
        let figures = row.split_whitespace().map(|it| it.parse().unwrap());
        let [workers, _, rate, _, in_handler] = figures.collect::<Vec<f64>>()[..] else {
            panic!("{row}");
        };
        // Limits that hold on a machine of any speed.
        assert!(rate > 0.0 && rate <= workers * 210.0, "{row}");
        assert!(in_handler >= 4.0, "{row}");
    }
}

#[tokio::test]
async fn bank_finishes_every_transfer_once_after_a_kill() {
    let lines = output(env!("CARGO_BIN_EXE_example-bank")).await;
    assert!(!lines[2].contains("after 200"), "{lines:#?}");
    assert_eq!(
        lines[3..],
        [
            "ten seconds later, the other has made it 200",
            "  ada 10150  bob 9950  cy 9950  dee 9950  in all 40000"
        ]
    );
}
