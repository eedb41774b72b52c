//! The `entity` commands, and partitions in `status`.

use std::cell::Cell;

use callboard_tests::{Server, assert_mentions, eventually};
use pulsar::{message::Payload, proto::MessageMetadata};
use serde_json::{Value, json};

use crate::{
    fleet::{on_jetstream, status},
    shop::{Shop, console_of, order},
    stores::pulsar,
};

/// By key.
async fn export(shop: &Shop) -> Vec<Value> {
    let mut lines = shop.run("entity export tally").await.exits(0).json();
    lines.retain(|it| it.get("position").is_none());
    lines.sort_by_key(|it| it["key"].to_string());
    lines
}

/// Waits until the entities, in the order of their keys, have this many orders.
async fn orders_are(shop: &Shop, counts: &[u64]) -> Vec<Value> {
    eventually(async || {
        let lines = export(shop).await;
        let is_met = lines.iter().map(|it| &it["state"]["orders"]).eq(counts);
        is_met
            .then(|| lines.clone())
            .ok_or_else(|| format!("{lines:?}"))
    })
    .await
}

/// `change` comes once the old replicas have stopped. Each id is a key.
async fn entities_are_moved(old: Shop, new: Shop, send: impl AsyncFn(u64), change: impl FnOnce()) {
    assert_mentions(
        old.run("entity list tally").await.exits(0).out,
        &["No entities."],
    );
    let mut service = old.serve().await;
    for id in [1, 2, 2, 30] {
        send(id).await;
    }
    let before = orders_are(&old, &[1, 2, 1]).await;
    service.terminate().await;
    let shown = old.run("entity show tally 2").await.exits(0);
    assert_mentions(
        shown.out,
        &["\"cents\": 18014398509481986", "Reminder \"dormant\" at 20"],
    );
    assert!(!shown.err.contains("on_startup"));

    change();
    // The producers go on meanwhile.
    for id in [1, 4, 5] {
        send(id).await;
    }
    let backup = old.run("entity export tally").await.exits(0).out;
    let without = |is_left_out: &dyn Fn(usize, &str) -> bool| {
        let lines = backup.lines().rev().enumerate();
        String::from_iter(lines.filter(|it| !is_left_out(it.0, it.1)).map(|it| it.1))
    };
    for (part, cause) in [
        (without(&|_, it| it.contains("position")), "has not run yet"),
        (without(&|number, _| number == 0), "one position for each"),
    ] {
        let refused = new.answering("entity import tally -", &part).await;
        assert_mentions(refused.exits(1).err, &["nothing is imported", cause]);
    }
    let imported = new.answering("entity import tally -", &backup).await;
    assert_mentions(imported.exits(0).out, &["Added: 3."]);
    let again = new.answering("entity import tally -", &backup).await;
    assert_mentions(again.exits(3).out, &["Skipped: 3.", "--replace"]);
    assert_eq!(export(&new).await, before);
    let _service = new.serve().await;
    send(2).await;
    orders_are(&new, &[2, 3, 1, 1, 1]).await;

    // While a replica owns them.
    let late = new
        .answering("entity import tally - --replace", &backup)
        .await;
    assert_mentions(
        late.exits(1).err,
        &["has run", "new durable", "--states-only"],
    );
    let edited = r#"{"key": 2, "state": {"orders": 70, "cents": 0}}"#;
    let replaced = new
        .answering("entity import tally - --replace --json", edited)
        .await;
    assert_eq!(replaced.exits(0).json()[0]["replaced"], 1);
    send(2).await;
    orders_are(&new, &[2, 71, 1, 1, 1]).await;
}

#[tokio::test]
async fn on_nats_entities_are_moved_to_other_partitions_wherever_the_new_durable_starts() {
    let moved = async |name, from, to| {
        let (server, shop) = on_jetstream().await;
        let old = shop.with("TALLY", "tally").with("PARTITIONS", from);
        let new = shop.with("TALLY", name).with("PARTITIONS", to);
        let send = async |id| server.send_with("orders", &[], order(id)).await;
        entities_are_moved(old, new, send, || ()).await;
    };
    tokio::join!(moved("earliest", "2", "5"), moved("latest2", "7", "3"));
}

#[tokio::test]
async fn on_pulsar_entities_are_moved_to_a_topic_that_has_gained_partitions() {
    let moved = async |name| {
        let (topic, shop) = pulsar();
        topic.admin("PUT", "/partitions", "2");
        let count = Cell::new(2);
        let send = async |id: u64| {
            let key = id.to_string();
            // As Java hashes a string.
            let partition =
                key.bytes().fold(0, |hash, it| hash * 31 + usize::from(it)) % count.get();
            let metadata = MessageMetadata {
                partition_key: Some(key),
                ..Default::default()
            };
            let (topic, data) = (
                topic.with_suffix(&format!("-partition-{partition}")),
                order(id).into(),
            );
            topic.send_entries([Payload { metadata, data }]).await;
        };
        let grow = || {
            topic.admin("POST", "/partitions", "3");
            count.set(3);
        };
        let shop = shop.fixed();
        entities_are_moved(
            shop.with("TALLY", "tally"),
            shop.with("TALLY", name),
            send,
            grow,
        )
        .await;
    };
    tokio::join!(moved("earliest"), moved("latest2"));
}

#[tokio::test]
async fn a_backup_is_restored_with_the_keys_that_lagged_and_the_inputs_since() {
    let (server, shop) = on_jetstream().await;
    let send = async |ids: &[u64]| {
        for id in ids {
            server.send_with("orders", &[], order(*id)).await;
        }
    };
    let old = shop.with("TALLY", "tally").with("PARTITIONS", "2");
    let mut service = old.with("TALLY_HOLDS", "1").serve().await;
    send(&[1, 2, 1, 3, 4, 5]).await;
    orders_are(&old, &[1; 4]).await;
    let backup = old.run("entity export tally").await.exits(0).out;
    send(&[2, 3]).await;
    orders_are(&old, &[2, 2, 1, 1]).await;
    service.terminate().await;

    // An export of an import that has not run yet is as good.
    let [between, new] = [("between", "3"), ("new", "4")]
        .map(|(name, count)| shop.with("TALLY", name).with("PARTITIONS", count));
    between
        .answering("entity import tally -", &backup)
        .await
        .exits(0);
    let again = between.run("entity export tally").await.exits(0).out;
    new.answering("entity import tally -", &again)
        .await
        .exits(0);
    let mut service = new.serve().await;
    orders_are(&new, &[2, 2, 2, 1, 1]).await;
    service.terminate().await;

    server.api("STREAM.DELETE.ORDERS", json!(null)).await;
    server.add_stream("ORDERS", "orders").await;
    let other = shop.with("TALLY", "other");
    let refused = other.answering("entity import tally -", &backup).await;
    assert_mentions(refused.exits(1).err, &["was made again", "--states-only"]);
    let line = "entity import tally - --states-only";
    other.answering(line, &backup).await.exits(0);
    let _service = other.serve().await;
    send(&[2]).await;
    orders_are(&other, &[2, 1, 1, 1]).await;
}

#[tokio::test]
async fn an_export_is_refused_once_its_entities_have_sent_more_outputs() {
    let (server, shop) = on_jetstream().await;
    let shop = shop.with("TALLY_SENDS", "1").with("PARTITIONS", "2");
    let (old, new) = (shop.with("TALLY", "tally"), shop.with("TALLY", "new"));
    let mut service = old.serve().await;
    server.send_with("orders", &[], order(1)).await;
    orders_are(&old, &[1, 1]).await;
    let stale = old.run("entity export tally").await.exits(0).out;
    server.send_with("orders", &[], order(1)).await;
    orders_are(&old, &[2, 2]).await;
    service.terminate().await;
    let refused = new.answering("entity import tally -", &stale).await;
    assert_mentions(
        refused.exits(1).err,
        &["have sent outputs since", "export again"],
    );

    let fresh = old.run("entity export tally").await.exits(0).out;
    new.answering("entity import tally -", &fresh)
        .await
        .exits(0);
    // The first output once more, as after an outage longer than the duplicate window.
    let output = server.stored("ORDERS").await.remove(1);
    let sender = [("x-callboard-sender", output.fact("sender"))];
    server
        .send_with("orders", &sender, output.payload.clone())
        .await;
    server.send_with("orders", &[], order(1)).await;
    server.send_with("orders", &[], order(3)).await;
    let mut service = new.serve().await;
    server.filled("ORDERS", 8).await;
    server.send_with("orders", &[], order(2)).await;
    orders_are(&new, &[3, 4, 1]).await;
    service.terminate().await;
    orders_are(&new, &[3, 4, 1]).await;
}

#[tokio::test]
async fn a_purge_removes_the_notes_of_its_letters_with_or_without_a_replica() {
    let (server, shop) = on_jetstream().await;
    let shop = shop.fixed().with("TALLY", "tally").with("PARTITIONS", "2");
    let store = Server::DEFAULT_STORE;
    for has_replica in [true, false] {
        let mut service = shop.with("TALLY_REJECTS", "1").serve().await;
        server.send_with("orders", &[], order(1)).await;
        let letter = server.letters(store, 1).await.remove(0);
        if !has_replica {
            service.terminate().await;
        }
        shop.run("dead purge --yes").await.exits(0);
        if has_replica {
            service.terminate().await;
        }
        // Only a letter that the log has a note of can be replayed.
        let headers = letter.headers.iter().filter(|it| it.0 != "Nats-Msg-Id");
        let subject = "_CALLBOARD.dead.test.letter.tally";
        server
            .send_with(subject, &Vec::from_iter(headers), letter.payload.clone())
            .await;
        server.letters(store, 1).await;
        let mut service = shop.serve().await;
        let replayed = shop.run("dead replay").await;
        assert_mentions(replayed.out + &replayed.err, &["no record of it"]);
        shop.run("dead purge --yes").await.exits(0);
        service.terminate().await;
    }
}

#[tokio::test]
async fn letters_that_share_a_position_count_once_for_each_message() {
    let (server, shop) = on_jetstream().await;
    let shop = shop.fixed().with("TALLY", "tally").with("PARTITIONS", "1");
    let mut service = shop.with("TALLY_REJECTS", "1").serve().await;
    server.send_with("orders", &[], order(1)).await;
    let letter = server.letters(Server::DEFAULT_STORE, 1).await.remove(0);
    service.terminate().await;
    // Two repeats of it, and a message of a stream that was made again.
    let headers = Vec::from_iter(letter.headers.iter().filter(|it| it.0 != "Nats-Msg-Id"));
    for payload in [order(1), order(1), order(4)] {
        let subject = "_CALLBOARD.dead.test.letter.tally";
        server.send_with(subject, &headers, payload).await;
    }
    server.letters(Server::DEFAULT_STORE, 4).await;
    let _service = shop.serve().await;
    shop.run("dead purge --limit 1 --yes").await.exits(0);
    shop.run("dead replay").await.exits(0);
    orders_are(&shop, &[1, 1]).await;
}

#[tokio::test]
async fn an_import_with_a_mistake_adds_nothing_and_a_list_is_paged() {
    let (_server, shop) = on_jetstream().await;
    let shop = shop.with("TALLY", "tally").with("PARTITIONS", "3");
    let line = |key: String| {
        format!(
            "{}\n",
            json!({ "key": key, "state": { "orders": 1, "cents": 2 } })
        )
    };
    let good: String = (0..60).map(|id| line(format!("k{id}"))).collect();
    for (last, mistake) in [
        (
            r#"{"key":"x","state":{"orders":"many"}}"#.to_owned(),
            "\"x\": it is no `shop::Customer`",
        ),
        (r#"{"key":"x","sta"#.to_owned(), "line 61"),
        (line("k7".into()), "lines 8 and 61"),
        (line("x".repeat(1025)), "the limit is 1024"),
    ] {
        let ran = shop
            .answering("entity import tally -", &(good.clone() + &last))
            .await;
        assert_mentions(ran.exits(1).err, &["nothing is imported", mistake]);
    }
    assert_eq!(export(&shop).await.len(), 0);
    shop.answering("entity import tally -", "").await.exits(3);

    shop.answering(
        "entity import tally - --states-only",
        &(good + &line("\x1b[2J".into())),
    )
    .await
    .exits(0);
    let listed = shop.run("entity list tally").await.exits(0).out;
    assert_eq!(listed.lines().count(), 52);
    assert_mentions(listed, &["There are more"]);
    let all = shop.run("entity list tally --limit 61").await.exits(0).out;
    assert!(
        all.contains("\\u{1b}[2J") && !all.contains("There are more"),
        "{all}"
    );
    assert_eq!(
        shop.run("entity list tally --prefix k5 --json")
            .await
            .json()
            .len(),
        11
    );
    assert_mentions(
        shop.run("entity show tally --base64 azc=")
            .await
            .exits(0)
            .out,
        &["\"cents\": 2"],
    );
    assert_mentions(
        shop.run("entity show tally -7").await.exits(1).err,
        &["no entity"],
    );
    assert_mentions(
        shop.run("entity list billing").await.exits(2).err,
        &["[\"tally\"]"],
    );
    assert_mentions(
        shop.run("entity import tally /nowhere").await.exits(1).err,
        &["/nowhere"],
    );
}

#[tokio::test]
async fn status_names_each_partitions_owner_and_who_stands_by() {
    let (_server, shop) = on_jetstream().await;
    let shop = shop.with("TALLY", "tally").with("PARTITIONS", "2");
    let replicas = [shop.serve().await, shop.serve().await, shop.serve().await];
    let all = status(&shop, |it| {
        let held = |it: &Value| it["partitions"]["tally"].as_array().map(Vec::len);
        let mut held = Vec::from_iter(it["replicas"].as_array().unwrap().iter().map(held));
        held.sort();
        held == [0, 1, 1].map(Some)
    })
    .await;
    let owner = all["subscriptions"][2]["partitions"][1]["owner"]
        .as_str()
        .unwrap();
    let owns = format!("tally: {owner} owns partition 1, with a lag of 0");
    assert_mentions(
        shop.run("status --all").await.out,
        &[&owns, "tally: standing by: "],
    );

    let mut listed = all["replicas"].as_array().unwrap().iter();
    let spare = listed
        .find(|it| it["partitions"]["tally"] == json!([]))
        .unwrap();
    let spare = replicas.iter().find(|it| spare["pid"] == it.pid()).unwrap();
    let line = format!("status --admin {}", console_of(spare).await);
    eventually(async || {
        let out = shop.run(&line).await.out;
        (out.contains(&owns) && out.contains("standing by"))
            .then_some(())
            .ok_or(out)
    })
    .await;
}

#[tokio::test]
async fn on_pulsar_an_export_leaves_a_deleted_subscription_for_a_replica_to_report() {
    let (topic, shop) = pulsar();
    let shop = shop.fixed().with("TALLY", "tally");
    let mut service = shop.serve().await;
    let metadata = MessageMetadata {
        partition_key: Some("1".into()),
        ..Default::default()
    };
    let data = order(1).into();
    topic.send_entries([Payload { metadata, data }]).await;
    orders_are(&shop, &[1]).await;
    service.terminate().await;
    topic.admin("DELETE", "/subscription/tally?force=true", "");
    orders_are(&shop, &[1]).await;
    assert_eq!(topic.stats()["subscriptions"]["tally"], Value::Null);
}
