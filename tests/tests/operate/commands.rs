//! The subcommands' output, questions and exit codes.

use callboard_tests::{Scripted, assert_mentions, health};
use futures_util::StreamExt;

use crate::{
    shop::{Shop, console_of, order},
    stores::jetstream,
};

#[tokio::test]
async fn check_finds_mistakes_and_changes_nothing() {
    let (server, shop) = jetstream().await;
    let checked = shop.run("check").await.exits(0);
    assert_mentions(checked.out, &["valid"]);
    assert_eq!(checked.err, "");
    let stream = server.jetstream.get_stream("ORDERS").await.unwrap();
    assert_eq!(stream.cached_info().state.consumer_count, 0);
    assert_eq!(server.jetstream.stream_names().count().await, 1);
    assert_eq!(server.state.path().read_dir().unwrap().count(), 0);

    let report = shop
        .with("STREAM", "NOWHERE")
        .run("check --json")
        .await
        .exits(1)
        .json()
        .remove(0);
    assert_eq!(
        (&report["ok"], &report["problems"][1]["subscription"]),
        (&false.into(), &"billing".into())
    );
    assert_mentions(&report["problems"][1]["text"], &["NOWHERE"]);
    assert_mentions(
        shop.run("check --admin 0.0.0.0:0").await.exits(1).err,
        &["needs a token"],
    );
}

#[tokio::test]
async fn letters_of_a_subscription_that_a_hook_mounts_are_reached_on_request() {
    let (server, shop) = jetstream().await;
    shop.bury(1, server.send_with("orders", &[], order(1)))
        .await;
    server.send_with("orders", &[], order(2)).await;
    let shop = shop.fixed().with("MOUNTS_LATER", "1");
    let listed = shop.run("dead list").await.exits(0);
    assert_mentions(
        listed.out + &listed.err,
        &["No dead letters", "--run-hooks"],
    );
    assert_eq!(shop.payloads("--run-hooks").await, [order(1)]);
    let replayed = shop.run("dead replay --run-hooks").await.exits(0);
    assert_mentions(&replayed.out, &["1 replayed"]);
    // It has not subscribed, so the second order still waits.
    assert_eq!(replayed.calls().len(), 1);
}

#[tokio::test]
async fn purge_asks_first() {
    let (server, shop) = jetstream().await;
    shop.bury(2, server.send_all("orders", 0..2, &[])).await;
    assert_mentions(
        shop.answering("dead purge", "\n").await.exits(3).err,
        &["Delete 2 ", "Nothing was deleted"],
    );
    assert_mentions(shop.run("dead purge").await.exits(2).err, &["--yes"]);
    assert_eq!(
        shop.run("dead purge --yes --json").await.exits(0).json()[0]["purged"],
        2
    );
}

#[tokio::test]
async fn letters_are_selected_by_subscription_cause_and_time() {
    let (server, shop) = jetstream().await;
    for id in 1..=2 {
        shop.bury(id as usize, server.send_with("orders", &[], order(id)))
            .await;
    }
    let second = shop.export("").await[1]["time"]
        .as_str()
        .unwrap()
        .to_owned();
    for (filter, ids) in [
        (format!("--since {second}"), &[2][..]),
        (format!("--until {second}"), &[1]),
        ("--since 1h --cause Rejected -s billing".into(), &[1, 2]),
        ("--since 2020-01-31 --until 2d".into(), &[]),
        ("--cause max-attempts".into(), &[]),
        ("--error broken".into(), &[]),
        ("-s audit".into(), &[]),
    ] {
        assert_eq!(
            shop.payloads(&filter).await,
            Vec::from_iter(ids.iter().copied().map(order)),
            "{filter}"
        );
    }
    for (filter, cause) in [
        ("-s biling", "no subscription \"biling\""),
        ("--cause boredom", "max-attempts"),
        ("--until 6M", "is no time"),
        ("--since 01/02/2027", "is no time"),
        ("--since 2027-01-31T09:00", "is no time"),
        ("--id billing/stream/x", "not the id"),
        ("--limit 0", "--limit"),
    ] {
        assert_mentions(
            shop.run(&format!("dead purge --yes {filter}"))
                .await
                .exits(2)
                .err,
            &[cause],
        );
    }
    shop.run("dead replay -s biling").await.exits(2);
    assert_eq!(shop.export("").await.len(), 2);
}

#[tokio::test]
async fn control_characters_never_reach_the_terminal() {
    let (server, shop) = jetstream().await;
    let nasty = "\x1b[2J\u{9b}31m\u{202e}\x7f";
    shop.bury(
        1,
        server.send_with("orders", &[("Note", &format!("a{nasty}"))], nasty),
    )
    .await;
    for command in [
        "list",
        "list --json",
        "show billing/stream/1",
        "export",
        "replay --dry-run",
    ] {
        let out = shop.run(&format!("dead {command}")).await.out;
        assert_mentions(&out, &["billing/stream/1"]);
        assert!(
            !out.contains(['\x1b', '\u{9b}', '\u{202e}', '\x7f']),
            "{out:?}"
        );
    }
    assert_eq!(shop.payloads("").await, [nasty]);
}

#[tokio::test]
async fn a_running_service_is_read_and_steered() {
    let (server, shop) = jetstream().await;
    let token = ("CALLBOARD_ADMIN_TOKEN", "0123456789abcdef");
    let service = shop.fixed().with(token.0, token.1).serve().await;
    let stranger = Shop::default().with("CALLBOARD_ADMIN", &console_of(&service).await);
    assert_mentions(stranger.run("status").await.exits(1).err, &[token.0]);
    assert_mentions(
        Shop::default().run("status").await.exits(2).err,
        &["--admin"],
    );
    let operator = stranger.with(token.0, token.1);

    assert_mentions(
        operator.run("pause billing").await.exits(0).out,
        &["paused", "resume it"],
    );
    let tuned = operator
        .run("tune billing --workers 7 --mailbox 40 --rate 600/min --json")
        .await;
    let tuned = tuned.exits(0).json().remove(0);
    assert_eq!(
        format!(
            "{} {} {}",
            tuned["workers"], tuned["mailbox"], tuned["rate"]
        ),
        r#"7 40 "600/60s""#
    );
    assert_mentions(
        operator.run("tune billing --rate fast").await.exits(2).err,
        &["is no rate"],
    );
    assert_mentions(
        operator.run("pause a/b").await.exits(2).err,
        &["no subscription \"a/b\""],
    );
    operator.run("tune billing").await.exits(2);
    operator.run("resume billing").await.exits(0);
    server.send("orders", 1, &[]).await;
    service.line(&["billing 1 attempt 1"]).await;
    assert_mentions(
        operator.run("status").await.exits(0).out,
        &["SUBSCRIPTION", "audit", "600/60s"],
    );

    server.kill();
    service.lines_with(2, &["WARN", "subscription="]).await;
    assert_mentions(
        operator.run("status").await.exits(3).out,
        &["stalled", "reconnects by itself"],
    );
}

#[tokio::test]
async fn pulsar_reports_its_backlog() {
    let (topic, _) = crate::stores::pulsar();
    let app = topic
        .run(&Scripted::default(), topic.source(), |_| {})
        .await;
    let subscription = app.subscription("jobs").unwrap();
    subscription.pause();
    topic.send_all(0..30, &[], 1).await;
    health(&app, |it| it.backlog == Some(30)).await;
    subscription.resume();
    health(&app, |it| it.backlog == Some(0)).await;
}
