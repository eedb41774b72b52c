//! Keeps track of which servers make up the broker, so that what is saved for it can be recognised
//! under another address.

use std::{
    cell::OnceCell,
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use async_nats::{Client, ServerInfo};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    link::{Link, PATIENCE},
    origin::KnownServers,
};

/// Every account may ask this, and every server answers with its id.
const PING: &str = "$SYS.REQ.ACCOUNT.PING.STATZ";
/// How long answers usually take at most. Nothing says how many there will be.
const ANSWERS_TAKE: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Another server's restart changes its id, and nothing tells of that.
const ASK_INTERVAL: Duration = Duration::from_secs(60);

/// It starts at first use, so an app with no Core subscription asks nothing.
pub(crate) struct ServerWatch {
    link: Rc<Link>,
    broker: OnceCell<Arc<KnownServers>>,
}

impl ServerWatch {
    pub(crate) fn new(link: Rc<Link>) -> Self {
        Self {
            link,
            broker: OnceCell::new(),
        }
    }

    pub(crate) fn broker(&self) -> &Arc<KnownServers> {
        self.broker.get_or_init(|| {
            let broker = Arc::new(KnownServers::new(self.link.address.clone()));
            note(&broker, &self.link.client.server_info());
            spawn_local(watch(Rc::downgrade(&self.link), broker.clone()));
            broker
        })
    }
}

/// Notes what the connected server says of itself.
fn note(broker: &KnownServers, info: &ServerInfo) {
    let mut servers = broker.servers.lock();
    if !info.server_id.is_empty() && !servers.ids.contains(&info.server_id) {
        servers.ids = vec![info.server_id.clone()];
        servers.complete_at = (info.cluster.is_some()).then(|| Instant::now() + ANSWERS_TAKE);
    }
    servers.cluster.clone_from(&info.cluster);
    servers.advertised.clone_from(&info.connect_urls);
}

async fn watch(link: Weak<Link>, broker: Arc<KnownServers>) {
    // A user who may not ask gets no answer, and then asks once for each server that it uses.
    let (mut asked, mut ask_again) = (String::new(), None);
    while let Some((client, is_up)) = link.upgrade().map(|it| (it.client.clone(), it.is_up())) {
        let info = client.server_info();
        note(&broker, &info);
        let is_due = asked != info.server_id || ask_again.is_some_and(|it| it <= Instant::now());
        if is_up && is_due && info.cluster.is_some() {
            let mut ids = Vec::new();
            let _ = timeout(PATIENCE, ask(client, &info, &broker, &mut ids)).await;
            if !ids.is_empty() {
                let is_current = |id: &String| ids.contains(id) || *id == info.server_id;
                broker.servers.lock().ids.retain(is_current);
            }
            let has_answers = !ids.is_empty() || ask_again.is_some();
            ask_again = has_answers.then(|| Instant::now() + ASK_INTERVAL);
            asked = info.server_id;
        } else {
            drop(client);
        }
        sleep(CHECK_INTERVAL).await;
    }
}

/// Adds each server of the cluster that answers to `broker` and to `ids`, until it is cancelled.
async fn ask(
    client: Client,
    info: &ServerInfo,
    broker: &KnownServers,
    ids: &mut Vec<String>,
) -> Option<()> {
    let inbox = client.new_inbox();
    let mut answers = client.subscribe(inbox.clone()).await.ok()?;
    let asked = client.publish_with_reply(PING, inbox, r#"{"include_unused":true}"#.into());
    asked.await.ok()?;
    loop {
        let answer = answers.next().await?;
        let answer: Value = serde_json::from_slice(&answer.payload).unwrap_or_default();
        let server = &answer["server"];
        if let Some(id) = server["id"].as_str().map(str::to_owned)
            && server["cluster"].as_str() == info.cluster.as_deref()
        {
            let known = &mut broker.servers.lock().ids;
            known.extend((!known.contains(&id)).then(|| id.clone()));
            ids.push(id);
        }
    }
}
