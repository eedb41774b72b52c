//! The `dead` commands on each store.

use std::collections::HashSet;

use callboard_tests::{Scripted, Server, Step, Topic, assert_mentions, health};
use test_brokers::Nats;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::shop::{NATS_URL, Shop, order};

const MANY: usize = 100_000;
const SEVERAL_PAGES: usize = 20_000;
const HEADERS: &[(&str, &str)] = &[("Tenant", "acme")];

/// Lists, shows, tries, replays and purges four orders and one undecodable message.
async fn the_life_of_letters(shop: Shop, subject: &str, store: &str, send: impl AsyncFn(Vec<u8>)) {
    assert_mentions(
        shop.run("dead list").await.exits(0).out,
        &["No dead letters."],
    );
    // Each waits for the one before, since letters that are stored at once have no order.
    for id in 1..=4 {
        shop.bury(id as usize, send(order(id).into())).await;
    }
    shop.bury(5, send(b"\xff\x1b[2J".into())).await;

    let letters = shop.export("").await;
    let id = |place: usize| letters[place]["id"].as_str().unwrap();
    assert!(id(0).starts_with(&format!("billing/{store}/")), "{}", id(0));
    assert_eq!(letters[0]["headers"], serde_json::json!(HEADERS));
    assert_eq!(letters[4]["payload_base64"], "/xtbMko=");
    let shown = shop.run(&format!("dead show {}", id(1))).await.exits(0);
    assert_mentions(
        &shown.out,
        &["rejected", "no such customer", "Tenant: acme", &order(2)],
    );
    assert!(!shown.err.contains("on_startup"));
    let page = shop.payloads(&format!("--after {} --limit 2", id(0))).await;
    assert_eq!(page, [order(2), order(3)]);

    let dry = shop.run("dead replay --dry-run").await.exits(3);
    assert_mentions(
        &dry.out,
        &["4 can be decoded, and 1 cannot", id(4), "not UTF-8"],
    );
    assert_eq!(dry.err, "");
    let unfixed = shop.run("dead replay --max-failures 2").await.exits(3);
    assert_mentions(
        &unfixed.out,
        &["0 replayed", "2 failed again", "Stopped early"],
    );
    assert_eq!(unfixed.calls().len(), 2);
    assert_eq!(shop.export("").await, letters);

    let fixed = shop.fixed().with("FAILS_ON", "2");
    let replayed = fixed
        .run("dead replay --cause rejected --limit 3")
        .await
        .exits(3);
    let call = |id| format!(r#"billing {id} attempt 1 on {subject} with ["Tenant"]"#);
    assert_eq!(replayed.calls(), [1, 2, 3].map(call));
    assert_eq!(
        shop.export("").await,
        [1, 3, 4].map(|it| letters[it].clone())
    );
    shop.run(&format!("dead show {}", id(0))).await.exits(1);

    let purged = shop
        .answering("dead purge --cause undecodable", "y\n")
        .await
        .exits(0);
    assert_mentions(purged.err, &["Delete 1 dead letter for good?"]);
    let last = shop.fixed().run("dead replay --json").await.exits(0);
    assert_eq!(last.json()[0]["succeeded"], 2);
    assert_eq!(shop.export("").await.len(), 0);
}

async fn on_nats(server: &Server, shop: Shop, store: &str) {
    let send = async |payload| server.send_with("orders", HEADERS, payload).await;
    the_life_of_letters(shop, "orders", store, send).await;
}

pub async fn jetstream() -> (Server, Shop) {
    let server = Server::start().await;
    server.add_stream("ORDERS", "orders").await;
    let shop = Shop::on(&server).with("STREAM", "ORDERS");
    (server, shop)
}

pub fn pulsar() -> (Topic<'static>, Shop) {
    let topic = Topic::fresh("orders");
    let shop = Shop::default().with("CALLBOARD__BROKERS__PULSAR__URL", &topic.broker.url());
    let shop = shop.with("TOPIC", &topic.name);
    (topic, shop)
}

#[tokio::test]
async fn in_the_default_stream() {
    let (server, shop) = jetstream().await;
    on_nats(&server, shop, "stream").await;
}

#[tokio::test]
async fn in_the_mounts_own_stream_whose_other_messages_stay() {
    let (server, shop) = jetstream().await;
    server.add_stream("GRAVES", "graves").await;
    let others = [
        ("x-callboard-app", "test"),
        ("x-callboard-handler", "billing"),
        ("x-callboard-source", "another source"),
    ];
    server.send_with("graves", &others, "not ours").await;
    on_nats(&server, shop.with("DEAD_LETTER", "graves"), "own").await;
    assert_eq!(server.stored("GRAVES").await.len(), 1);
}

#[tokio::test]
async fn two_apps_with_the_same_mount_take_only_their_own_letters() {
    use callboard::{Selection, prelude::*};

    let server = Server::start().await;
    server.add_stream("GRAVES", "graves").await;
    server.add_stream("JOBS", "jobs").await;
    let mut apps = Vec::new();
    for name in ["one", "two"] {
        let source = JetStreamSubject::new("jobs", "JOBS").durable(name);
        let app =
            Engine::new(AppInfo::new(name, "1")).with_broker(NatsBroker::new(server.url()), |b| {
                b.include(Scripted::default().on(source))
                    .dead_letter("graves");
            });
        apps.push(app.start().await.unwrap());
    }
    server.send("jobs", 1, &[Step::Reject]).await;
    for app in &apps {
        health(app, |it| it.counts.dead_lettered == 1).await;
    }
    for app in &apps {
        assert_eq!(app.dead_letters().purge(Selection::default()).await, Ok(1));
    }
}

#[tokio::test]
async fn in_the_state_folder() {
    let server = Server::on(Nats::without_jetstream()).await;
    on_nats(&server, Shop::on(&server), "folder").await;
}

#[tokio::test]
async fn the_state_folder_keeps_the_letters_of_two_brokers_apart() {
    let (server, other) = (
        Server::on(Nats::without_jetstream()).await,
        Nats::without_jetstream(),
    );
    let shop = Shop::on(&server);
    shop.bury(1, server.send_with("orders", &[], order(1)))
        .await;
    assert_eq!(shop.with(NATS_URL, &other.url()).export("").await.len(), 0);
}

#[tokio::test]
async fn in_the_default_topic() {
    let (topic, shop) = pulsar();
    let dead = topic.with_suffix("-billing-DLQ");
    assert_eq!(shop.export("").await.len(), 0);
    assert!(dead.stats().is_null(), "listing made the topic");
    let send = async |payload| topic.send_with(HEADERS, payload).await;
    the_life_of_letters(shop, &topic.name, &dead.name, send).await;
    assert_eq!(dead.kept().await.len(), 0);
}

#[tokio::test]
async fn in_the_mounts_own_topic_whose_other_messages_stay() {
    let (topic, shop) = pulsar();
    let graves = topic.with_suffix("-graves");
    graves.admin("PUT", "/subscription/callboard-dead-letters", "");
    graves.send_all(0..6, &[], 3).await;
    let send = async |payload| topic.send_with(HEADERS, payload).await;
    the_life_of_letters(
        shop.with("DEAD_LETTER", &graves.name),
        &topic.name,
        &graves.name,
        send,
    )
    .await;
    assert_eq!(graves.kept().await.len(), 2);
}

#[tokio::test]
async fn a_letter_in_parts_is_put_together_and_removed_whole() {
    let (server, shop) = jetstream().await;
    let large = order(1) + &" ".repeat(server.client.max_payload() - 100);
    shop.bury(1, server.send_with("orders", HEADERS, large.clone()))
        .await;
    assert_eq!(server.stored(Server::DEFAULT_STORE).await.len(), 3);
    // A sender cannot claim those parts for its own letter.
    shop.bury(
        2,
        server.send_with("orders", &[("x-callboard-payload-at", "1")], order(2)),
    )
    .await;
    assert!(shop.payloads("").await == [large, order(2)]);
    let replayed = shop.fixed().run("dead replay").await.exits(0);
    assert_eq!(
        replayed.calls()[0],
        r#"billing 1 attempt 1 on orders with ["Tenant"]"#
    );
    assert_eq!(server.stored(Server::DEFAULT_STORE).await.len(), 0);
}

#[tokio::test]
async fn a_chunked_letter_is_put_together_and_removed_whole() {
    let (topic, shop) = pulsar();
    let large = order(1) + &" ".repeat(6 << 20);
    let chunks = large
        .as_bytes()
        .chunks(4 << 20)
        .zip(0..)
        .map(|(data, index)| pulsar::Payload {
            data: data.into(),
            metadata: pulsar::proto::MessageMetadata {
                uuid: Some("large".into()),
                chunk_id: Some(index),
                num_chunks_from_msg: Some(2),
                total_chunk_msg_size: Some(large.len() as i32),
                ..Default::default()
            },
        });
    shop.bury(1, topic.send_entries(chunks)).await;
    let dead = topic.with_suffix("-billing-DLQ");
    assert_eq!(dead.kept().await.len(), 2);
    assert!(shop.payloads("").await == [large]);
    shop.fixed().run("dead replay").await.exits(0);
    assert_eq!(dead.kept().await.len(), 0);
}

#[tokio::test]
async fn many_letters_in_a_stream() {
    let (server, shop) = jetstream().await;
    shop.bury(1, server.send_with("orders", &[], order(0)))
        .await;
    let model = server.stored(Server::DEFAULT_STORE).await.remove(0);
    let mut headers = async_nats::HeaderMap::new();
    for (name, value) in model
        .headers
        .iter()
        .filter(|(name, _)| *name != "Nats-Msg-Id")
    {
        headers.append(name, value);
    }
    let subject = "_CALLBOARD.dead.test.letter.billing";
    for index in 1..MANY {
        let (headers, payload) = (headers.clone(), model.payload.clone());
        match index % 1000 {
            999 => drop(
                server
                    .client
                    .request_with_headers(subject, headers, payload)
                    .await
                    .unwrap(),
            ),
            _ => server
                .client
                .publish_with_headers(subject, headers, payload)
                .await
                .unwrap(),
        }
    }

    lists(MANY, &shop).await;
}

#[tokio::test]
async fn many_letters_in_a_topic() {
    let (topic, shop) = pulsar();
    shop.bury(1, topic.send_with(&[], order(0))).await;
    let dead = topic.with_suffix("-billing-DLQ");
    dead.send_entries(std::iter::repeat_n(
        dead.kept().await.remove(0),
        SEVERAL_PAGES - 1,
    ))
    .await;
    lists(SEVERAL_PAGES, &shop).await;
}

#[tokio::test]
async fn many_letters_in_the_state_folder() {
    let server = Server::on(Nats::without_jetstream()).await;
    let shop = Shop::on(&server);
    shop.bury(1, server.send_with("orders", &[], order(0)))
        .await;
    let folder = server.state.path().join("test/dead");
    let mut model = folder.read_dir().unwrap().next().unwrap().unwrap().path();
    for index in 1..SEVERAL_PAGES {
        let path = folder.join(format!("{index}.letter"));
        // Links are much faster to make, but a file can have only so many.
        if index % 1000 == 0 {
            std::fs::copy(&model, &path).unwrap();
            model = path;
        } else {
            std::fs::hard_link(&model, path).unwrap();
        }
    }
    lists(SEVERAL_PAGES, &shop).await;
}

/// Lists `count` letters in pages, and all at once in bounded memory.
async fn lists(count: usize, shop: &Shop) {
    let start = std::time::Instant::now();
    let mut child = shop.command("dead list --json").spawn().unwrap();
    let status = format!("/proc/{}/status", child.id().unwrap());
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let (mut ids, mut peaks) = (Vec::new(), Vec::new());
    while let Some(line) = lines.next_line().await.unwrap() {
        ids.push(
            line.split("\"id\":\"")
                .nth(1)
                .unwrap()
                .split('"')
                .next()
                .unwrap()
                .to_owned(),
        );
        // The pipe holds few lines, so the process is still there.
        if cfg!(target_os = "linux") && [count / 10, count - 5000].contains(&ids.len()) {
            let status = std::fs::read_to_string(&status).unwrap();
            let peak = status
                .split("VmHWM:")
                .nth(1)
                .unwrap()
                .split_whitespace()
                .next();
            peaks.push(peak.unwrap().parse::<u64>().unwrap());
        }
    }
    assert!(child.wait().await.unwrap().success());
    println!(
        "listed in {:?}; peak memory in KiB: {peaks:?}",
        start.elapsed()
    );
    assert!(
        peaks.windows(2).all(|it| it[1] < it[0] + 8192),
        "{peaks:?} KiB"
    );
    assert_eq!(
        (ids.len(), ids.iter().collect::<HashSet<_>>().len()),
        (count, count)
    );

    let first = shop.run("dead list").await.exits(0).out;
    assert_eq!(first.lines().count(), 52);
    assert_mentions(first, &[&format!("--after {:?}", ids[49])]);
    let last = shop
        .run(&format!("dead list --after {}", ids[count - 3]))
        .await
        .exits(0)
        .out;
    assert_eq!(last.lines().count(), 3);
}

#[tokio::test]
async fn letters_of_a_subscription_that_is_gone_are_mentioned() {
    let (server, shop) = jetstream().await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on("jobs")))
        .await;
    server.send("jobs", 1, &[Step::Reject]).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    assert_mentions(
        shop.run("dead list").await.err,
        &["1 on", "letter.jobs", ".name(..)"],
    );
}

#[tokio::test]
async fn a_core_user_who_is_denied_jetstream_replays_from_the_state_folder() {
    let users = r#"{ user: admin, password: x }, { user: app, password: x, permissions: { publish: { deny: "$JS.>" } } }"#;
    let config = format!("authorization {{ users: [{users}] }}\nno_auth_user: admin");
    let server = Server::on(Nats::with_config(&config)).await;
    let shop = Shop::on(&server).with(NATS_URL, &server.url().replace("://", "://app:x@"));
    shop.bury(1, server.send_with("orders", &[], order(1)))
        .await;
    assert_eq!(
        shop.fixed().run("dead replay").await.exits(0).calls().len(),
        1
    );
}
