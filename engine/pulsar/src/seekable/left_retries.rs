//! Retries that a mount left in its retry topic before it had partitions, and that nothing reads now.

use std::{convert::Infallible, time::Duration};

use tokio::time::sleep;

use super::Shared;
use crate::{client::stats, protocol::fault::Fault, retention::Content, source::topic};

/// A replica of the release before may still be adding some.
const LOOK_EVERY: Duration = Duration::from_secs(60);

pub(super) async fn watch(shared: &Shared) -> Infallible {
    let name = shared.source.retry_topic(&shared.topic);
    loop {
        if let Ok(count @ 1..) = count(shared, &name).await {
            shared.lose(format!(
                "{count} retries wait in {:?}, which a mount with partitions or entities does not \
                 read; run the mount without those until that topic is empty",
                topic::short(&name)
            ));
        }
        sleep(LOOK_EVERY).await;
    }
}

async fn count(shared: &Shared, name: &str) -> Result<u64, Fault> {
    let (connection, mut count) = (&shared.connection, 0);
    for partition in connection.lookup.existing_partitions(name).await? {
        let command = Content::Retries.subscription(&partition, &shared.source.name);
        let consumer = connection.subscribe_durably(&command).await?;
        count += stats(&consumer).await.map_or(0, |it| it.msg_backlog());
    }
    Ok(count)
}
