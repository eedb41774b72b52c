//! The `entity` commands, and partitions in `status`.

use callboard_tests::{assert_mentions, eventually};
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

async fn entities_are_moved(old: Shop, new: Shop, send: impl AsyncFn(u64)) {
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

    let backup = old.run("entity export tally").await.out;
    let imported = new
        .answering("entity import tally -", &backup)
        .await
        .exits(0);
    assert_mentions(imported.out, &["Added: 3."]);
    assert_eq!(export(&new).await, before);
    let _service = new.serve().await;
    send(2).await;
    orders_are(&new, &[1, 3, 1]).await;

    // While a replica owns them.
    let again = new
        .answering("entity import tally -", &backup)
        .await
        .exits(3);
    assert_mentions(again.out, &["Skipped: 3.", "--replace"]);
    let edited = r#"{"key": 2, "state": {"orders": 70, "cents": 0}}"#;
    let replaced = new
        .answering("entity import tally - --replace --json", edited)
        .await;
    assert_eq!(replaced.exits(0).json()[0]["replaced"], 1);
    send(2).await;
    orders_are(&new, &[1, 71, 1]).await;
}

#[tokio::test]
async fn on_nats_entities_are_moved_to_more_partitions() {
    let (server, shop) = on_jetstream().await;
    let old = shop.with("TALLY", "tally").with("PARTITIONS", "2");
    let new = shop.with("TALLY", "tally2").with("PARTITIONS", "5");
    entities_are_moved(old, new, async |id| {
        server.send_with("orders", &[], order(id)).await
    })
    .await;
}

#[tokio::test]
async fn on_pulsar_entities_are_moved_to_another_subscription() {
    let (topic, shop) = pulsar();
    let send = async |id: u64| {
        let metadata = MessageMetadata {
            partition_key: Some(id.to_string()),
            ..Default::default()
        };
        let data = order(id).into();
        topic.send_entries([Payload { metadata, data }]).await;
    };
    let shop = shop.fixed();
    entities_are_moved(
        shop.with("TALLY", "tally"),
        shop.with("TALLY", "tally2"),
        send,
    )
    .await;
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

    shop.answering("entity import tally -", &(good + &line("\x1b[2J".into())))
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
