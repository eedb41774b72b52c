//! A stopping member of a queue group gives its pending retries to one that goes on.

use std::{fs, path::Path};

use callboard::prelude::*;
use callboard_tests::{Job, Scripted, Server, Step::*, health};
use futures_util::StreamExt;
use tempfile::TempDir;
use test_brokers::{Nats, Proxy};

const HOUR: u64 = 3_600_000;
/// That of the subject `jobs`.
const OFFERS: &str = "_CALLBOARD.handover.test.6a6f6273.g";

async fn member(url: &str, state: &Path) -> RunningApp {
    let source = CoreSubject::new("jobs").queue_group("g");
    let app = Engine::new(AppInfo::new("test", "1")).state_dir(state);
    let mount = |b: &mut callboard::Mounts<()>| _ = b.include(Scripted::default().on(source));
    let app = app.with_broker(NatsBroker::new(url), mount);
    app.start().await.unwrap()
}

/// A member with the server's state folder and ten retries.
async fn giver(server: &Server) -> RunningApp {
    let app = member(&server.url(), server.state.path()).await;
    server.send_all("jobs", 0..10, &[RetryAfter(HOUR)]).await;
    health(&app, |it| it.pending_retries == 10).await;
    app
}

/// The bytes of every file in the app's folder.
fn saved(state: &Path) -> Vec<u8> {
    let files = state.join("test").read_dir().unwrap();
    let contents = files.flat_map(|file| fs::read(file.unwrap().path()).unwrap());
    contents.collect()
}

fn has_job(bytes: &[u8], id: u64) -> bool {
    let job = Job::bytes(id, &[RetryAfter(HOUR)]);
    bytes.windows(job.len()).any(|it| it == job)
}

fn unwritable() -> TempDir {
    let state = TempDir::new().unwrap();
    fs::write(state.path().join("test"), "").unwrap();
    state
}

#[tokio::test]
async fn an_offer_is_saved_before_it_is_taken() {
    let server = Server::start().await;
    let _taker = member(&server.url(), server.state.path()).await;
    for id in 0..20 {
        // As the first release makes it.
        let job = Job::bytes(id, &[RetryAfter(HOUR)]);
        let copy = [b"\x01\x04jobs\0\0", &[job.len() as u8][..], &job].concat();
        let length = (copy.len() as u32).to_be_bytes();
        let offer = [&[1], &HOUR.to_be_bytes()[..], &length, &copy].concat();
        let answer = server.client.request(OFFERS, offer.into()).await.unwrap();
        assert_eq!(answer.payload, "taken");
        assert!(has_job(&saved(server.state.path()), id));
    }
}

#[tokio::test]
async fn copies_near_max_payload_and_all_later_ones_reach_another_node() {
    let server = Server::on_all(Nats::cluster(3)).await;
    let old = member(&server.nodes[0].url(), server.state.path()).await;
    server.await_interest().await;
    for id in 0..12 {
        let mut payload = Job::bytes(id, &[RetryAfter(HOUR)]).to_vec();
        if id % 4 < 2 {
            payload.resize(server.client.max_payload(), b' ');
        }
        server.client.publish("jobs", payload.into()).await.unwrap();
    }
    health(&old, |it| it.pending_retries == 12).await;
    let disks = [(); 2].map(|()| TempDir::new().unwrap());
    let new = [
        member(&server.nodes[1].url(), disks[0].path()).await,
        member(&server.nodes[2].url(), disks[1].path()).await,
    ];
    // The old member's own node must know of them.
    let near = async_nats::connect(server.nodes[0].url()).await.unwrap();
    let server = Server {
        client: near,
        ..server
    };
    server.await_interest().await;

    old.shutdown().await.unwrap();
    assert_eq!(saved(server.state.path()).len(), 0);
    let held = new
        .each_ref()
        .map(|it| it.health().subscriptions[0].pending_retries);
    assert_eq!(held[0] + held[1], 12);
}

#[tokio::test]
async fn a_member_of_the_first_release_gets_all_but_the_copy_that_is_too_large() {
    let server = Server::on(Nats::with_config("max_payload: 2000")).await;
    let old = giver(&server).await;
    let mut large = Job::bytes(10, &[RetryAfter(HOUR / 2)]).to_vec();
    large.resize(2000, b' ');
    server.client.publish("jobs", large.into()).await.unwrap();
    health(&old, |it| it.pending_retries == 11).await;
    let mut offers = server
        .client
        .queue_subscribe(OFFERS, "g".into())
        .await
        .unwrap();
    server.round_trip().await;

    let mut taken = Vec::new();
    let first_release = async {
        while let Some(offer) = offers.next().await {
            let is_known = offer.payload[0] == 1;
            taken.extend(offer.payload.iter().filter(|_| is_known));
            let answer = if is_known { "taken" } else { "refused" };
            let sent = server.client.publish(offer.reply.unwrap(), answer.into());
            sent.await.unwrap();
        }
    };
    tokio::select! {
        stopped = old.shutdown() => stopped.unwrap(),
        () = first_release => panic!("the connection has closed"),
    }
    assert!((0..10).all(|id| has_job(&taken, id)));
    let next = member(&server.url(), server.state.path()).await;
    let next = health(&next, |it| it.pending_retries > 0).await;
    assert_eq!(next.pending_retries, 1);
}

#[tokio::test]
async fn copies_stay_saved_if_the_other_member_is_silent_or_cannot_save_them() {
    for is_silent in [true, false] {
        let server = Server::start().await;
        let (old, proxy, disk) = (
            giver(&server).await,
            Proxy::start(server.port()),
            unwritable(),
        );
        let other = member(&format!("127.0.0.1:{}", proxy.port()), disk.path()).await;
        if is_silent {
            proxy.swallow();
        }
        old.shutdown().await.unwrap();
        health(&other, |it| {
            it.pending_retries == if is_silent { 0 } else { 10 }
        })
        .await;
        let next = member(&server.url(), server.state.path()).await;
        health(&next, |it| it.pending_retries == 10).await;
    }
}

#[tokio::test]
async fn between_members_that_cannot_save_them_copies_pass_in_memory() {
    let mut server = Server::start().await;
    server.state = unwritable();
    let (old, disk) = (giver(&server).await, unwritable());
    let new = member(&server.url(), disk.path()).await;
    old.shutdown().await.unwrap();
    assert_eq!(new.health().subscriptions[0].pending_retries, 10);
}
