//! A lock between processes that needs no stream, and ends with its holder's connection.
//!
//! A holder answers requests on one subject. Contenders that all found it silent announce
//! themselves on another, and the first to be heard wins.

use std::{error::Error, time::Duration};

use async_nats::Client;
use callboard_core::{BrokerError, broker::Lock};
use futures_util::StreamExt;
use tokio::{task::JoinSet, time::timeout};

use crate::connection::link::Link;

/// How long a holder has to answer. It matters only if some wildcard listens on its subject.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// `None` if another has the lock.
pub(crate) async fn take(link: &Link, name: &str) -> Result<Option<Lock>, BrokerError> {
    let (held, claims) = (format!("{name}.held"), format!("{name}.claims"));
    let taking = async {
        let lock = contend(link.client.clone(), held.clone(), claims.clone()).await;
        lock.map_err(BrokerError::unavailable)
    };
    let lock = link.unless_denied(&[&held, &claims], taking).await;
    lock.map_err(|cause| cause.context(format!("cannot lock the letters on {name:?}")))
}

async fn contend(
    client: Client,
    held: String,
    claims: String,
) -> Result<Option<Lock>, Box<dyn Error>> {
    let mut heard = client.subscribe(claims.clone()).await?;
    if let Ok(Ok(_)) = timeout(ANSWER_TIME, client.request(held.clone(), "".into())).await {
        return Ok(None);
    }
    let mut requests = client.subscribe(held).await?;
    let own = fastrand::u128(..).to_string();
    client.publish(claims, own.clone().into()).await?;
    if heard.next().await.is_none_or(|first| first.payload != own) {
        return Ok(None);
    }
    // Dropping the set ends the task, and with it the subscription.
    let mut holder = JoinSet::new();
    holder.spawn_local(async move {
        while let Some(request) = requests.next().await {
            if let Some(reply) = request.reply {
                let _ = client.publish(reply, "".into()).await;
            }
        }
    });
    Ok(Some(Box::new(holder)))
}
