//! Sends and hears the heartbeats of [`Leases`].

use std::{rc::Rc, time::Duration};

use futures_util::{StreamExt, future::OptionFuture, stream::LocalBoxStream};
use tokio::time::{Instant, timeout};

use super::{Heartbeat, Leases};
use crate::{
    BrokerError,
    broker::{BrokerFuture, Heard, LogStore},
    until,
};

/// A broker that is away must not hold up a shutdown.
const FAREWELL: Duration = Duration::from_secs(1);

/// One replica among those that share a source.
pub struct Membership {
    /// What it has heard so far.
    pub leases: Leases,
    logs: Rc<dyn LogStore>,
    channel: Rc<str>,
    heard: LocalBoxStream<'static, Heard>,
    sending: Option<BrokerFuture<'static, ()>>,
    refusal: Option<BrokerError>,
}

impl Membership {
    /// Starts to listen for those that share the source `name`. It asks for nothing until
    /// [`changed`](Self::changed) is polled, but fails here if it may not send.
    pub async fn join(
        logs: Rc<dyn LogStore>,
        name: &str,
        replica: &str,
        partitions: u32,
    ) -> Result<Self, BrokerError> {
        let channel = Rc::from(format!("{name} leases"));
        let heard = logs.listen(&channel, true).await?;
        // Not a heartbeat, which would reserve a share for a replica that may yet fail to start.
        logs.send(&channel, "null".into()).await?;
        Ok(Self {
            leases: Leases::new(replica, partitions, logs.is_local(), Instant::now()),
            logs,
            channel,
            heard,
            sending: None,
            refusal: None,
        })
    }

    /// Keeps the lease, and returns whenever [`leases`](Self::leases) may have changed. Safe to cancel.
    pub async fn changed(&mut self) {
        loop {
            let due = self.leases.next_heartbeat();
            if self.sending.is_none() && due.is_some_and(|due| due <= Instant::now()) {
                let heartbeat = self.leases.heartbeat(Instant::now());
                self.sending = Some(self.send(&heartbeat));
            }
            let due = (self.leases.next_heartbeat()).filter(|_| self.sending.is_none());
            tokio::select! {
                biased;
                Some(heard) = self.heard.next() => {
                    if let Ok(heartbeat) = serde_json::from_slice(&heard.payload) {
                        return self.leases.hear(heartbeat, heard.at, Instant::now());
                    }
                }
                Some(sent) = OptionFuture::from(self.sending.as_mut()) => {
                    return (self.sending, self.refusal) = (None, sent.err());
                }
                () = self.logs.until_cut(), if self.leases.is_alone() => {
                    return self.leases.cut(Instant::now());
                }
                () = until(due) => {}
            }
        }
    }

    /// For health: why it starts no call, if its lease is in doubt.
    pub fn trouble(&self) -> Option<String> {
        if let Some(count) = self.leases.other_count() {
            return Some(format!(
                "another replica works with {count} partitions, and this one has {}; give all the same number",
                self.leases.partitions
            ));
        }
        let has_lapsed = self.leases.until().is_some_and(|it| it <= Instant::now());
        let cause = match &self.refusal {
            Some(cause) if has_lapsed || !self.leases.has_joined() => cause.to_string(),
            _ if has_lapsed => "its heartbeats do not come back".to_owned(),
            _ => return None,
        };
        Some(format!(
            "no call starts, since this replica cannot renew its lease: {cause}"
        ))
    }

    /// Gives every partition up, so that the others need not wait for its lease to end.
    pub async fn leave(&mut self) {
        let farewell = self.leases.farewell(Instant::now());
        let (earlier, last) = (self.sending.take(), self.send(&farewell));
        let both = async {
            OptionFuture::from(earlier).await;
            last.await
        };
        let _ = timeout(FAREWELL, both).await;
    }

    fn send(&self, heartbeat: &Heartbeat) -> BrokerFuture<'static, ()> {
        let (logs, channel) = (self.logs.clone(), self.channel.clone());
        let json = serde_json::to_vec(heartbeat).expect("numbers and text always have a JSON form");
        Box::pin(async move { logs.send(&channel, json.into()).await })
    }
}
