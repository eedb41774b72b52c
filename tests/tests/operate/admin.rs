//! The admin endpoint: probes, metrics, dead letters and who may use it.

use std::collections::HashMap;

use callboard::prelude::*;
use callboard_tests::{
    Job, Scripted, Server, Step, assert_mentions, cause, eventually, health, ms,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::replay::{engine, with_letters};

pub const TOKEN: &str = "0123456789abcdef";
const LOOPBACK: &str = "127.0.0.1:0";

struct Http(String);

impl Http {
    fn of(app: &RunningApp) -> Self {
        Self(format!("http://{}", app.admin_address().unwrap()))
    }

    async fn send(&self, line: &str, headers: &[(&str, &str)], body: String) -> (u16, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.request(
            method.parse::<Method>().unwrap(),
            format!("{}{path}", self.0),
        );
        let request = headers
            .iter()
            .fold(request, |it, (name, value)| it.header(*name, *value));
        let response = request.body(body).send().await.unwrap();
        assert!(
            !response
                .headers()
                .contains_key("access-control-allow-origin")
        );
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn code(&self, line: &str, headers: &[(&str, &str)]) -> u16 {
        self.send(line, headers, String::new()).await.0
    }

    async fn json(&self, line: &str, body: Value) -> (u16, Value) {
        let (code, text) = self
            .send(
                line,
                &[("content-type", "application/json")],
                body.to_string(),
            )
            .await;
        (code, serde_json::from_str(&text).unwrap_or(text.into()))
    }
}

#[tokio::test]
async fn a_pause_and_an_outage_leave_it_live() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server.app(|b| _ = b.include(handler.on(Server::jobs())));
    let app = app.admin(LOOPBACK).start().await.unwrap();
    let http = Http::of(&app);
    let probes = async || {
        [
            http.code("GET /health/live", &[]).await,
            http.code("GET /health/ready", &[]).await,
        ]
    };
    server.send("jobs", 1, &[Step::Hang]).await;
    let running = health(&app, |it| it.oldest_message.is_some()).await;
    assert_eq!(running.oldest_message.unwrap(), "message 1 on `jobs`");
    assert_eq!(http.code("POST /subscriptions/jobs/pause", &[]).await, 200);
    assert_eq!(probes().await, [200, 200]);
    server.kill();
    cause(&app, &server.port().to_string()).await;
    assert_eq!(probes().await, [200, 503]);

    app.shutdown_now().await.ok();
    let address = app.admin_address().unwrap();
    eventually(async || {
        std::net::TcpStream::connect(address)
            .err()
            .ok_or("still open".into())
    })
    .await;
}

#[tokio::test]
async fn the_books_balance_and_no_label_comes_from_a_message() {
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let app = engine().admin(LOOPBACK).with_broker(broker.clone(), |b| {
        b.include(handler.on("jobs.*"))
            .name(r#"a"b\"#)
            .workers(4)
            .by_key()
            .max_attempts(2)
            .backoff(ms(1));
    });
    let app = app.start().await.unwrap();
    let send = |key, steps: &[_]| {
        broker
            .publish(&format!("jobs.secret{key}"), Job::bytes(0, steps))
            .unwrap()
    };
    for (key, step) in [Step::Ack, Step::Fail, Step::Panic, Step::Drop, Step::Reject]
        .into_iter()
        .enumerate()
    {
        send(key, &[step]);
    }
    health(&app, |it| it.counts.dead_lettered == 3 && it.unsettled == 0).await;
    for key in [0, 0, 1, 2, 3, 4] {
        send(key, &[Step::Gate]);
    }
    health(&app, |it| it.running == 4 && it.unsettled == 6).await;

    let (_, text) = Http::of(&app)
        .send("GET /metrics", &[], String::new())
        .await;
    assert!(!text.contains("secret"));
    let samples = text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| {
            let (name, value) = line
                .strip_prefix("callboard_")
                .unwrap()
                .rsplit_once(' ')
                .unwrap();
            let name = name
                .replace(r#"{subscription="a\"b\\""#, "")
                .replace(['"', '}'], "");
            (name, value.parse().unwrap())
        });
    let samples: HashMap<String, f64> = samples.collect();
    let settled: f64 = samples
        .iter()
        .filter(|(name, _)| name.starts_with("settled_total"))
        .map(|it| it.1)
        .sum();
    assert_eq!(
        samples["received_total"],
        settled + samples["queued"] + samples["running"] + samples["parked"]
    );
    for (name, value) in [
        ("received_total", 13),
        ("unsettled", 6),
        ("settled_total,outcome=retried", 2),
        ("failures_total,cause=error", 2),
        ("failures_total,cause=panic", 2),
        ("dead_letters_total,cause=max-attempts", 2),
        ("dead_letters_total,cause=rejected", 1),
        ("status,status=running", 1),
    ] {
        assert_eq!(samples[name], f64::from(value), "{name}");
    }
    let calls = samples["handler_duration_seconds_count"];
    assert!(calls > 0.0 && calls == samples["handler_duration_seconds_bucket,le=+Inf"]);
    handler.open_gate();
}

#[tokio::test]
async fn letters_are_paged_replayed_and_purged() {
    let (app, broker, handler) = with_letters(engine().admin(LOOPBACK), &[&[] as &[_]; 3]).await;
    let http = Http::of(&app);
    let get = async |path: &str| http.json(&format!("GET {path}"), Value::Null).await.1;
    assert_eq!(
        get("/dead/counts").await,
        json!([{ "subscription": "jobs", "cause": "rejected", "count": 3 }])
    );
    let page = get("/dead?limit=2").await;
    let rest = get(&format!(
        "/dead?limit=2&after={}",
        page["next"].as_str().unwrap()
    ))
    .await;
    assert_eq!(
        (rest["letters"].as_array().unwrap().len(), &rest["next"]),
        (1, &Value::Null)
    );
    let id = rest["letters"][0]["id"].as_str().unwrap();
    assert_mentions(
        &get(&format!("/dead/letter?id={id}")).await["payload"],
        &[":2,"],
    );

    assert_eq!(
        http.json("POST /dead/replay", json!({ "select": { "id": id } }))
            .await
            .0,
        200
    );
    eventually(async || {
        (get("/dead/replay").await["is_done"] == true)
            .then_some(())
            .ok_or("running".into())
    })
    .await;
    assert_eq!(handler.ids(), [2]);
    for (body, code) in [
        (json!({}), 422),
        (json!({ "select": { "subscriptoin": "other" } }), 422),
        (json!({ "select": { "subscription": "other" } }), 400),
        (
            json!({ "select": { "subscription": "x".repeat(20_000) } }),
            413,
        ),
    ] {
        assert_eq!(http.json("POST /dead/purge", body).await.0, code);
    }
    assert_eq!(
        http.json("POST /dead/purge", json!({ "select": {} }))
            .await
            .1["purged"],
        2
    );
    assert_eq!(broker.dead_letters().len(), 0);
}

#[tokio::test]
async fn pages_go_both_ways_and_keep_their_place_as_letters_go() {
    let (app, ..) = with_letters(engine().admin(LOOPBACK), &[&[] as &[_]; 12]).await;
    let http = Http::of(&app);
    let page = async |name: &Value| {
        let line = format!("GET /dead/pages/{}?limit=5", name.as_str().unwrap());
        http.json(&line, Value::Null).await.1
    };
    let letters = |page: &Value| page["letters"].as_array().unwrap().clone();
    let first = page(&json!("newest")).await;
    let second = page(&first["older"]).await;
    let third = page(&second["older"]).await;
    assert_eq!(
        (&first["newer"], &third["older"]),
        (&Value::Null, &Value::Null)
    );
    let mut oldest_first = [&first, &second, &third].map(letters).concat();
    oldest_first.reverse();
    assert_eq!(
        oldest_first,
        letters(&http.json("GET /dead", Value::Null).await.1)
    );
    assert_eq!(page(&third["newer"]).await, second);

    let edge = json!({ "select": { "id": first["letters"][4]["id"] } });
    http.json("POST /dead/purge", edge).await;
    let again = page(&first["older"]).await;
    assert_eq!(letters(&again), letters(&second));
    assert_eq!(
        (&again["skipped"], &again["total"]),
        (&json!(4), &json!(11))
    );
    assert_eq!(http.code("GET /dead/pages/2", &[]).await, 404);
}

#[tokio::test]
async fn a_request_that_is_late_or_for_another_replica_changes_nothing() {
    let (app, ..) = with_letters(engine().admin(LOOPBACK), &[]).await;
    let http = Http::of(&app);
    let status = http.json("GET /status", Value::Null).await.1;
    let pause = async |headers: &[_]| http.code("POST /subscriptions/jobs/pause", headers).await;
    let (replica, deadline) = ("Callboard-Replica", "Callboard-Deadline");
    assert_eq!(pause(&[(replica, "another")]).await, 412);
    assert_eq!(
        pause(&[(deadline, status["time"].as_str().unwrap())]).await,
        412
    );
    assert_eq!(pause(&[(deadline, "soon")]).await, 400);
    assert!(!app.health().subscriptions[0].is_paused);
    let id = status["replica"]["id"].as_str().unwrap();
    assert_eq!(
        pause(&[(replica, id), (deadline, "9000-01-01T00:00:00Z")]).await,
        200
    );
}

#[tokio::test]
async fn without_a_token_other_origins_and_rebound_names_are_refused() {
    let (app, ..) = with_letters(engine().admin(LOOPBACK), &[]).await;
    let http = Http::of(&app);
    for headers in [
        &[("origin", "http://elsewhere.test")][..],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        &[("sec-fetch-site", "same-site")],
        &[("host", "rebound.test"), ("origin", "http://rebound.test")],
        &[("host", "localhost.rebound.test")],
    ] {
        for line in [
            "GET /status",
            "GET /dead",
            "GET /metrics",
            "POST /subscriptions/jobs/pause",
        ] {
            assert_eq!(http.code(line, headers).await, 403, "{line} {headers:?}");
        }
    }
    assert!(!app.health().subscriptions[0].is_paused);
    assert_eq!(http.code("GET /status", &[("origin", &http.0)]).await, 200);
    assert_eq!(
        http.code("GET /status", &[("host", "[::1]:9090")]).await,
        200
    );
}

#[tokio::test]
async fn it_opens_only_when_asked_and_safe() {
    let start = async |engine: Engine| {
        engine
            .with_broker(MemoryBroker::new(), |_| {})
            .start()
            .await
    };
    assert_eq!(start(engine()).await.unwrap().admin_address(), None);
    let taken = std::net::TcpListener::bind(LOOPBACK).unwrap();
    for (engine, cause) in [
        (engine().admin("0.0.0.0:0"), "needs a token"),
        (engine().admin(LOOPBACK).admin_token(""), "16 or more"),
        (engine().admin("9090"), "127.0.0.1:9090"),
        (
            engine().admin(taken.local_addr().unwrap().to_string()),
            "cannot listen",
        ),
    ] {
        assert_mentions(start(engine).await.unwrap_err(), &[cause]);
    }
}

/// Serves the app's router under `/ops` in a host's axum app, and returns that address.
pub async fn nest(app: &RunningApp) -> String {
    let listener = tokio::net::TcpListener::bind(LOOPBACK).await.unwrap();
    let url = format!("http://{}/ops", listener.local_addr().unwrap());
    let host = axum::Router::new().nest("/ops", app.admin_router(TOKEN).unwrap());
    tokio::spawn(axum::serve(listener, host).into_future());
    url
}

#[tokio::test]
async fn nested_in_a_host_it_wants_its_token_for_all_but_the_probes() {
    let (app, ..) = with_letters(engine(), &[]).await;
    let http = Http(nest(&app).await);
    assert_eq!(http.code("GET /health/ready", &[]).await, 200);
    for line in [
        "GET /status",
        "GET /metrics",
        "GET /dead",
        "POST /subscriptions/jobs/pause",
    ] {
        assert_eq!(http.code(line, &[]).await, 401);
        assert_eq!(
            http.code(line, &[("authorization", "Bearer 0123456789abcdeX")])
                .await,
            401
        );
        assert_eq!(
            http.code(line, &[("authorization", &format!("Bearer {TOKEN}"))])
                .await,
            200
        );
    }
}
