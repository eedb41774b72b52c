//! Protects a running subscription's letter topics, and reports letters that the broker has removed.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use callboard_core::broker::Plan;
use tokio::time::{Instant, sleep};

use super::{letter_topics, with_subscription};
use crate::{
    PulsarSubscription,
    client::{PulsarConnection, stats},
    retention::{
        Content, Expiry, LOSS_SHOWS,
        policies::{self, Action},
    },
    source::topic,
};

const FIRST_LOOK: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_secs(15);
const BETWEEN_TOPICS: Duration = Duration::from_millis(100);
/// How long policies that threaten nothing are trusted.
const POLICIES_LAST: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Watched {
    /// Each partition's letters at the last look.
    partitions: BTreeMap<String, (u64, Expiry)>,
    protected_at: Option<Instant>,
    threat: Option<String>,
    /// What was removed, and when.
    loss: Option<(String, Instant)>,
}

pub(crate) async fn run(
    connection: &PulsarConnection,
    plan: &Plan,
    source: &PulsarSubscription,
    report: impl Fn(Option<String>),
) -> Infallible {
    let mut topics = BTreeMap::<String, Watched>::new();
    sleep(FIRST_LOOK).await;
    loop {
        for name in letter_topics(connection, plan, source)
            .await
            .unwrap_or_default()
        {
            topics.entry(name).or_default();
        }
        for (name, topic) in &mut topics {
            topic.look(connection, source, name).await;
            sleep(BETWEEN_TOPICS).await;
        }
        topics.retain(|_, it| !it.partitions.is_empty() || it.cause().is_some());
        report(topics.values().find_map(Watched::cause));
        sleep(INTERVAL).await;
    }
}

impl Watched {
    fn cause(&self) -> Option<String> {
        let loss = self
            .loss
            .as_ref()
            .filter(|(_, at)| at.elapsed() < LOSS_SHOWS);
        loss.map(|(text, _)| text).or(self.threat.as_ref()).cloned()
    }

    fn lose(&mut self, text: String) {
        tracing::error!("{text}");
        self.loss = Some((text, Instant::now()));
    }

    /// What keeps it from looking also keeps letters from being stored, and is reported then.
    async fn look(
        &mut self,
        connection: &PulsarConnection,
        source: &PulsarSubscription,
        name: &str,
    ) {
        let (short, lookup) = (topic::short(name), &connection.lookup);
        let Ok(partitions) = lookup.existing_partitions(name).await else {
            return;
        };
        if partitions.is_empty() {
            let letters: u64 = std::mem::take(&mut self.partitions)
                .values()
                .map(|it| it.0)
                .sum();
            (self.protected_at, self.threat) = (None, None);
            if letters > 0 {
                self.lose(format!(
                    "{short:?} was deleted, and had {letters} dead letters shortly before"
                ));
            }
            return;
        }
        if self
            .protected_at
            .is_none_or(|at| at.elapsed() >= POLICIES_LAST)
        {
            self.threat =
                match policies::threats(connection, name, Content::Letters, Action::Override).await
                {
                    Ok(threats) => threats.into_iter().next().map(|it| it.text),
                    Err(fault) => Some(fault.text),
                };
            self.protected_at = self.threat.is_none().then(Instant::now);
        }
        for partition in partitions {
            let attach = async |subscription: &str| {
                connection
                    .subscribe(
                        &lookup.pool,
                        &Content::Letters.subscription(&partition, subscription),
                    )
                    .await
            };
            // While someone else reads the letters, it is refused.
            let (_, Ok(consumer)) =
                with_subscription(connection, source, Some(&partition), attach).await
            else {
                continue;
            };
            let Some(stats) = stats(&consumer).await else {
                continue;
            };
            let (letters, expiry) = self.partitions.entry(partition).or_default();
            let gone =
                std::mem::replace(letters, stats.msg_backlog()).saturating_sub(stats.msg_backlog());
            if expiry.has_struck(&stats) {
                let count = if gone > 0 {
                    format!("at least {gone} ")
                } else {
                    String::new()
                };
                let command = policies::ttl_command(name);
                self.lose(format!("{count}dead letters in {short:?} have expired under a message TTL; run {command}"));
            } else if gone > 0 {
                tracing::info!(
                    "{gone} dead letters have left {short:?}: by a replay, a purge, or a backlog quota that evicts"
                );
            }
        }
    }
}
