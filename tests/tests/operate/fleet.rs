//! Several replicas as real processes, and the commands with `--all`.

use callboard::prelude::*;
use callboard_tests::{
    Process, Scripted, Server, Step, assert_mentions, cause, eventually, health, ms,
};
use futures_util::{StreamExt, future::join_all};
use serde_json::{Value, json};
use test_brokers::{Nats, Proxy};

use crate::{
    shop::{NATS_URL, Shop, console_of, order},
    stores::{jetstream, pulsar},
};

/// Where the fleet of the app `test` meets on NATS.
const CHANNEL: &str = "_CALLBOARD.dead.test~channels.fleet";
const LOG: &str = "_CALLBOARD.dead.test~logs.fleet-overrides";

pub async fn on_jetstream() -> (Server, Shop) {
    let (server, shop) = jetstream().await;
    (server, shop.fixed().with("FLEET", "test"))
}

/// Asks `status --all` until `is_met`.
pub async fn status(shop: &Shop, is_met: impl Fn(&Value) -> bool) -> Value {
    eventually(async || {
        let ran = shop.run("status --all --json").await;
        let status = ran.json().pop().filter(&is_met);
        status.ok_or_else(|| format!("{ran:#?}"))
    })
    .await
}

fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a Value> {
    Vec::from_iter(list.as_array().unwrap().iter().map(|it| &it[field]))
}

fn billing(status: &Value) -> &Value {
    let mut all = status["subscriptions"].as_array().unwrap().iter();
    all.find(|it| it["name"] == "billing")
        .unwrap_or(&Value::Null)
}

/// `billing`, as one replica's own endpoint has it.
async fn billing_in(replica: &Process) -> Value {
    let line = format!("status --json --admin {}", console_of(replica).await);
    billing(&Shop::default().run(&line).await.json()[0]).clone()
}

async fn a_pause_and_a_tuning_outlast_every_replica(shop: Shop, send: impl AsyncFn(u64)) {
    let newer = shop.with("VERSION", "2");
    let (mut first, mut second) = (shop.serve().await, newer.serve().await);
    let all = status(&shop, |it| {
        it["healthy"] == true && billing(it)["workers"] == 2
    })
    .await;
    assert_eq!(each(&all["replicas"], "version"), ["1", "2"]);
    assert_eq!(each(&all["replicas"], "pid"), [first.pid(), second.pid()]);

    let paused = shop.run("pause billing --all").await.exits(0);
    assert_mentions(
        paused.out,
        &[
            "confirmed by 2 of 2",
            "overridden for all replicas since 20",
        ],
    );
    assert!(!paused.err.contains("on_startup"));
    shop.run("tune billing --all --workers 7 --mailbox 90 --rate 500/s")
        .await
        .exits(0);
    for id in 0..5 {
        send(id).await;
    }
    first.terminate().await;
    let third = shop.serve().await;
    status(&shop, |it| {
        each(&it["replicas"], "pid") == [second.pid(), third.pid()]
    })
    .await;
    second.terminate().await;
    let all = status(&shop, |it| each(&it["replicas"], "pid") == [third.pid()]).await;
    assert_eq!(
        each(&billing(&all)["overrides"], "text"),
        ["paused", "workers 7", "mailbox 90", "rate limit 500/1s"]
    );
    let own = billing_in(&third).await;
    assert_eq!(
        json!([own["paused"], own["workers"], own["mailbox"], own["rate"]]),
        json!([true, 7, 90, "500/1s"])
    );
    for replica in [&first, &second, &third] {
        assert!(!replica.lines().iter().any(|it| it.starts_with("billing ")));
    }

    shop.run("resume billing --all").await.exits(0);
    status(&shop, |it| billing(it)["counts"]["acked"] == 5).await;
    shop.run("lift billing workers").await.exits(0);
    let own = billing_in(&third).await;
    assert_eq!(json!([own["workers"], own["mailbox"]]), json!([1, 90]));
    let lifted = shop.run("lift billing --json").await.exits(0).json();
    assert_eq!(billing(&lifted[0])["overrides"], json!([]));
    let own = billing_in(&third).await;
    assert_eq!(json!([own["mailbox"], own["rate"]]), json!([null, null]));
}

#[tokio::test]
async fn on_nats_a_pause_and_a_tuning_outlast_every_replica() {
    let (server, shop) = on_jetstream().await;
    let send = async |id| server.send_with("orders", &[], order(id)).await;
    a_pause_and_a_tuning_outlast_every_replica(shop, send).await;
}

#[tokio::test]
async fn on_pulsar_a_pause_and_a_tuning_outlast_every_replica() {
    let (topic, shop) = pulsar();
    let shop = shop
        .fixed()
        .with("FLEET", &format!("fleet-{}", fastrand::u64(..)));
    let send = async |id| topic.send_with(&[], order(id)).await;
    a_pause_and_a_tuning_outlast_every_replica(shop, send).await;
}

#[tokio::test]
async fn a_replica_that_is_cut_off_is_silent_and_follows_once_it_is_back() {
    let (server, shop) = on_jetstream().await;
    let link = Proxy::start(server.port());
    let far = shop.with(NATS_URL, &format!("nats://127.0.0.1:{}", link.port()));
    let (_near, far) = (shop.serve().await, far.serve().await);
    status(&shop, |it| billing(it)["workers"] == 2).await;
    link.swallow();
    let paused = shop.run("pause billing --all").await.exits(3);
    assert_mentions(
        paused.out,
        &["silent", "has not answered for", "confirmed by 1 of 2"],
    );
    // By then nothing recent is its own, so only the other replica can tell of it.
    let all = status(&shop, |it| {
        it["replicas"][1]["heard_seconds_ago"].as_u64() > Some(12)
    })
    .await;
    assert_eq!(each(&all["replicas"], "status"), ["healthy", "silent"]);
    assert_eq!(all["healthy"], false);
    assert_eq!(billing_in(&far).await["paused"], false);

    link.restore();
    link.cut();
    status(&shop, |it| {
        billing(it)["paused"] == 2 && it["healthy"] == true
    })
    .await;
}

#[tokio::test]
async fn changes_at_once_are_all_stored_with_no_replica_and_a_broken_source() {
    let (_server, shop) = on_jetstream().await;
    let broken = shop.with("STREAM", "NOWHERE");
    assert_mentions(
        broken.run("status --all").await.exits(3).out,
        &["No replica answers"],
    );
    let lines = [
        "pause billing",
        "tune billing --workers 3",
        "tune billing --mailbox 4",
        "pause audit",
    ];
    for ran in join_all(lines.map(async |it| broken.run(&format!("{it} --all")).await)).await {
        ran.exits(0);
    }
    let replica = shop.serve().await;
    let own = billing_in(&replica).await;
    assert_eq!(
        json!([own["paused"], own["workers"], own["mailbox"]]),
        json!([true, 3, 4])
    );

    // One replica may try a fix, and another change leaves it alone. The next pause does not.
    let admin = format!("--admin {}", console_of(&replica).await);
    let resumed = shop.run(&format!("resume billing {admin}")).await.exits(0);
    assert_mentions(resumed.out, &["overridden for all replicas", "add --all"]);
    shop.run("tune billing --all --workers 5").await.exits(0);
    assert_eq!(billing_in(&replica).await["paused"], false);
    shop.run("pause billing --all").await.exits(0);
    assert_eq!(billing_in(&replica).await["paused"], true);

    for (line, mistake) in [
        ("pause biling --all", r#"there are ["audit", "billing"]"#),
        ("tune billing --all --workers 0", "lets nothing run"),
        ("tune billing --all --workers 2 --rate fast", "is no rate"),
        ("lift billing colour", "workers"),
    ] {
        assert_mentions(shop.run(line).await.exits(2).err, &[mistake]);
    }
    assert_eq!(billing_in(&replica).await["workers"], 5);
    let alone = Shop::default().run("status --all").await.exits(2);
    assert_mentions(alone.err, &["Engine::fleet"]);
}

#[tokio::test]
async fn a_resume_is_stored_only_over_a_subscription_that_starts_paused() {
    let (_server, shop) = on_jetstream().await;
    let held = shop.with("CALLBOARD__SUBSCRIPTIONS__BILLING__PAUSED", "true");
    shop.run("resume billing --all").await.exits(0);
    let first = held.serve().await;
    status(&shop, |it| billing(it)["paused"] == 1).await;

    // Only the replica's report tells this command that it starts paused.
    assert_mentions(
        shop.run("resume billing --all").await.exits(0).out,
        &[": resumed"],
    );
    let second = held.serve().await;
    for replica in [&first, &second] {
        assert_eq!(billing_in(replica).await["paused"], false);
    }
    shop.run("lift billing pause").await.exits(0);
    status(&shop, |it| billing(it)["paused"] == 2).await;
}

#[tokio::test]
async fn a_subscription_that_is_mounted_later_is_overridden_before_its_first_call() {
    let (server, shop) = on_jetstream().await;
    let (server, handler) = (server.and_jobs().await, Scripted::default());
    let app = server.app(|_| {}).fleet().start().await.unwrap();
    let mount = async || {
        let mounted = app.mount(|b: &mut Mounts| _ = b.include(handler.on(Server::jobs())));
        mounted.await.unwrap();
    };
    mount().await;
    status(&shop, |it| it["subscriptions"][0]["name"] == "jobs").await;
    shop.run("pause jobs --all").await.exits(0);
    app.unmount("jobs").await.unwrap();
    server.store("jobs", 1, &[]).await;
    mount().await;
    let held = health(&app, |it| it.backlog == Some(1)).await;
    assert!(held.is_paused && held.counts.received == 0);
    shop.run("resume jobs --all").await.exits(0);
    health(&app, |it| it.counts.acked == 1).await;
}

#[tokio::test]
async fn reports_carry_no_errors_and_what_is_malformed_changes_nothing() {
    let (server, shop) = on_jetstream().await;
    let (server, handler) = (server.and_jobs().await, Scripted::default());
    let mut reports = server.client.subscribe(CHANNEL).await.unwrap();
    let app = server.app(|b| _ = b.include(handler.on(Server::jobs())).backoff(ms(50)));
    let app = app.fleet().start().await.unwrap();
    server.store("jobs", 1, &[Step::Fail; 16]).await;
    let error = "scripted failure";
    cause(&app, error).await;
    loop {
        let report = reports.next().await.unwrap().payload;
        let report = str::from_utf8(&report).unwrap();
        assert!(!report.contains(error), "{report}");
        if report.contains("a message keeps failing") {
            break;
        }
    }

    shop.run("tune jobs --all --workers 3").await.exits(0);
    let record = |format: u32, workers: u32, padding: usize| {
        let it = json!({
            "subscription": "jobs", "value": { "workers": workers }, "lifted": false, "since": "", "revision": 9,
        });
        json!({ "format": format, "revision": 9, "overrides": [it], "more": " ".repeat(padding) })
            .to_string()
    };
    let bad = [
        "{".into(),
        "[".repeat(5000),
        record(2, 8, 0),
        record(1, 0, 0),
        record(1, 8, 600_000),
    ];
    for payload in bad {
        for subject in [LOG, CHANNEL] {
            server.send_with(subject, &[], payload.clone()).await;
        }
    }
    server.send_with(CHANNEL, &[], r#""notice""#).await;
    let all = status(&shop, |it| it["error"].is_string()).await;
    assert_mentions(&all["error"], &["malformed"]);
    assert_eq!(all["replicas"].as_array().unwrap().len(), 1);
    assert_eq!(all["subscriptions"][0]["workers"], 3);

    // A change that no notice tells of is found all the same.
    server.send_with(LOG, &[], record(1, 8, 0)).await;
    health(&app, |it| it.workers == 8).await;
    shop.run("lift jobs").await.exits(0);
    health(&app, |it| it.workers == 1).await;
}

#[tokio::test]
async fn a_replica_that_cannot_read_the_overrides_does_not_start() {
    let nats = Nats::without_jetstream();
    let shop = Shop::default()
        .with(NATS_URL, &nats.url())
        .with("FLEET", "test");
    let state = tempfile::TempDir::new().unwrap();
    let shop = shop.with("CALLBOARD_STATE_DIR", state.path().to_str().unwrap());
    for line in ["run", "check", "status --all"] {
        assert_mentions(
            shop.run(line).await.exits(1).err,
            &["`fleet()`", "JetStream"],
        );
    }
}

#[tokio::test]
async fn a_user_who_may_not_write_to_the_log_takes_part_and_changes_nothing() {
    let (server, _) = Server::restricted(&format!("{{ publish: {{ deny: [{LOG:?}] }} }}")).await;
    let operator = Shop::on(&server).with("FLEET", "test");
    let app = operator.with(NATS_URL, &server.url().replace("://", "://app:x@"));
    let replica = app.serve().await;
    status(&app, |it| it["healthy"] == true).await;
    let refused = app.run("pause billing --all").await.exits(1);
    assert_mentions(refused.err, &["nothing was changed", LOG]);
    assert_eq!(billing_in(&replica).await["paused"], false);
    operator.run("pause billing --all").await.exits(0);
    assert_eq!(billing_in(&replica).await["paused"], true);

    // A long log is trimmed by the next change, which keeps what is in force.
    let record = server
        .stored("CALLBOARD_LOGS_test")
        .await
        .pop()
        .unwrap()
        .payload;
    for _ in 0..40 {
        server.send_with(LOG, &[], record.clone()).await;
    }
    server.filled("CALLBOARD_LOGS_test", 42).await;
    operator
        .run("tune billing --all --workers 2")
        .await
        .exits(0);
    assert_eq!(server.stored("CALLBOARD_LOGS_test").await.len(), 1);
    let own = billing_in(&app.serve().await).await;
    assert_eq!(json!([own["paused"], own["workers"]]), json!([true, 2]));

    server.stop();
    assert_mentions(
        operator.run("status --all").await.exits(1).err,
        &["the command cannot run"],
    );
}
