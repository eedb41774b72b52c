//! Settings from a file and the environment.

use callboard::App;
use callboard_tests::{Job, Scripted, Server, Step, assert_mentions, health};
use test_brokers::Nats;

use crate::shop::{NATS_URL, Shop, console_of, order};

fn with_file(server: &Server, shop: &Shop, content: impl AsRef<[u8]>) -> Shop {
    let path = server.state.path().join("settings.toml");
    std::fs::write(&path, content).unwrap();
    shop.with("CALLBOARD_SETTINGS", path.to_str().unwrap())
}

#[tokio::test]
async fn the_environment_overrides_a_file_as_windows_saves_it() {
    let server = Server::start().await;
    let file = format!(
        "\u{feff}[Brokers.NATS]\r\nURL = ' {} '\r\n[subscriptions.billing]\r\nworkers = 4\r\nmailbox = '9'\r\nrate = '5 / 2 Min'\r\n",
        server.url()
    );
    let shop = with_file(&server, &Shop::default(), file);
    let service = shop
        .with("CALLBOARD__SUBSCRIPTIONS__BILLING__WORKERS", "6")
        .serve()
        .await;
    let status = shop
        .run(&format!(
            "status --json --admin {}",
            console_of(&service).await
        ))
        .await;
    let it = &status.exits(0).json()[0]["subscriptions"][1];
    assert_eq!(
        format!("{} {} {}", it["workers"], it["mailbox"], it["rate"]),
        r#"6 9 "5/120s""#
    );
}

#[tokio::test]
async fn a_file_sets_the_timeout_and_the_attempts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("settings.toml");
    std::fs::write(
        &path,
        "[subscriptions.jobs]\ntimeout = '250ms'\nmax-attempts = 1",
    )
    .unwrap();
    let (broker, handler) = (callboard::MemoryBroker::new(), Scripted::default());
    let app =
        crate::replay::engine().with_broker(broker.clone(), |b| _ = b.include(handler.on("jobs")));
    let app = App::start(app.load_settings(Some(&path)).unwrap())
        .await
        .unwrap();
    broker
        .publish("jobs", Job::bytes(1, &[Step::Hang]))
        .unwrap();
    health(&app, |it| it.counts.dead_lettered == 1).await;
    assert_mentions(&broker.dead_letters()[0].error, &["timed out after 250ms"]);
}

#[tokio::test]
async fn each_mistake_is_named_with_its_place() {
    let server = Server::start().await;
    let shop = Shop::on(&server);
    let utf16: Vec<_> = "\u{feff}[brokers]"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let cases: [(&[u8], &[&str]); 14] = [
        (
            b"subscriptions.billing.wokers = 1",
            &[
                "settings.toml",
                "no key \"wokers\"; did you mean \"workers\"?",
            ],
        ),
        (
            b"subscriptions.biling.workers = 1",
            &["did you mean \"billing\"?"],
        ),
        (
            b"subscription.billing.workers = 1",
            &["did you mean \"subscriptions\"?"],
        ),
        (b"brokers.nast.url = 'x'", &["did you mean \"nats\"?"]),
        (
            b"brokers.nats.secret = 'x'",
            &["no key \"secret\"; there are url, user, password,"],
        ),
        (b"subscriptions.billing.backoff = '5m..1s'", &["must rise"]),
        (b"subscriptions.billing.backoff = 'soon'", &["\"1s..5m\""]),
        (
            b"subscriptions.billing.paused = 'maybe'",
            &["true or false"],
        ),
        (b"subscriptions.workers = 1", &["subscriptions.NAME.KEY"]),
        (
            b"subscriptions.billing.timeout = 30",
            &["billing.timeout", "\"30s\""],
        ),
        (b"subscriptions.billing.workers = -1", &["is no count"]),
        (b"subscriptions.billing.workers = 1.5", &["whole number"]),
        (b"\n\n[subscriptions.billing", &["line 3"]),
        (&utf16, &["save it as UTF-8"]),
    ];
    for (file, parts) in cases {
        assert_mentions(
            with_file(&server, &shop, file)
                .run("check")
                .await
                .exits(1)
                .err,
            parts,
        );
    }
    let variable = "CALLBOARD__SUBSCRIPTIONS__AUDIT__MAILBX";
    assert_mentions(
        shop.with(variable, "1").run("run").await.exits(1).err,
        &[variable, "\"mailbox\"?"],
    );
    assert_mentions(
        shop.run("check --settings nowhere.toml").await.exits(1).err,
        &["nowhere.toml"],
    );
}

#[tokio::test]
async fn credentials_show_nowhere() {
    let (server, secured) = (
        Server::start().await,
        Nats::with_config("authorization { user: ann, password: hunter2 }"),
    );
    let url = secured.url().replace("://", "://ann:hunter2@");
    let shop = Shop::on(&server).with(NATS_URL, &url);
    let service = shop.serve().await;
    let status = format!("status --json --admin {}", console_of(&service).await);
    let runs = [
        shop.run(&status).await.exits(0),
        shop.run("asyncapi").await.exits(0),
        shop.run("--help").await.exits(0),
        shop.with(NATS_URL, &url.replace("ann", "bob"))
            .run("check")
            .await
            .exits(1),
        with_file(&server, &shop, format!("brokers.nats.url = {url}"))
            .run("check")
            .await
            .exits(1),
        with_file(&server, &shop, format!("brokers.nats.ulr = '{url}'"))
            .run("check")
            .await
            .exits(1),
    ];
    assert_mentions(&runs[1].out, &[&format!("127.0.0.1:{}", secured.port())]);
    let all = format!("{runs:?} {:?}", service.lines());
    assert!(!all.contains("hunter2"), "{all}");
}

#[tokio::test]
async fn a_subscription_starts_paused_and_takes_its_backoff_from_the_file() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let path = server.state.path().join("settings.toml");
    std::fs::write(
        &path,
        "[subscriptions.jobs]\npaused = true\nbackoff = '1ms..2ms'",
    )
    .unwrap();
    server.store("jobs", 1, &[Step::Fail, Step::Ack]).await;
    let hour = std::time::Duration::from_secs(3600);
    let app = server.app(|b| _ = b.include(handler.on(Server::jobs())).backoff(hour));
    let app = app
        .load_settings(Some(&path))
        .unwrap()
        .start()
        .await
        .unwrap();
    assert!(health(&app, |it| it.backlog == Some(1)).await.is_paused);
    assert_eq!(
        server.workers(|_| true).await.delivered.consumer_sequence,
        0
    );
    app.subscription("jobs").unwrap().resume();
    health(&app, |it| it.counts.acked == 1).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
}

#[tokio::test]
async fn a_pause_in_the_settings_holds_messages_on_pulsar_and_holds_no_replay() {
    let (topic, shop) = crate::stores::pulsar();
    shop.bury(1, topic.send_with(&[], order(1))).await;
    topic.send_with(&[], order(2)).await;
    let paused = shop
        .fixed()
        .with("CALLBOARD__SUBSCRIPTIONS__BILLING__PAUSED", "True");
    let service = paused.serve().await;
    service.line(&["audit of"]).await;
    assert_eq!(paused.run("dead replay").await.exits(0).calls().len(), 1);
    assert!(!service.lines().iter().any(|it| it.starts_with("billing")));
    let resume = format!("resume billing --admin {}", console_of(&service).await);
    paused.run(&resume).await.exits(0);
    service.line(&["billing 2 attempt 1"]).await;
}

#[tokio::test]
async fn a_blank_variable_counts_as_unset() {
    let server = Server::start().await;
    for blank in ["", " "] {
        let variables = [
            "CALLBOARD_SETTINGS",
            "CALLBOARD_ADMIN",
            "CALLBOARD_ADMIN_TOKEN",
            "CALLBOARD_LOG_FORMAT",
            "CALLBOARD__BROKERS__NATS__PASSWORD",
            "CALLBOARD__SUBSCRIPTIONS__BILLING__WORKERS",
            "RUST_LOG",
        ];
        let shop = variables
            .iter()
            .fold(Shop::on(&server), |shop, it| shop.with(it, blank));
        shop.run("check").await.exits(0);
        assert_mentions(
            shop.run("check --admin 0.0.0.0:0").await.exits(1).err,
            &["needs a token"],
        );
        let service = shop.serve().await;
        shop.run(&format!("status --admin {}", console_of(&service).await))
            .await
            .exits(0);
    }
}
