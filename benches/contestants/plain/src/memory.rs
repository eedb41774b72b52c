//! A channel in place of a broker.

use anyhow::Result;
use bytes::Bytes;
use common::{Usage, job};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::{decode, during};

pub async fn drain() -> Result<Usage> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let publish = move |_, payload: &[u8]| {
        let sent = sender.send(Bytes::copy_from_slice(payload));
        sent.expect("the consumer is running");
    };
    during(common::measure_backlogs(publish), async move {
        let payloads = stream::poll_fn(|cx| receiver.poll_recv(cx));
        let handle = |payload: Bytes| async move { common::handle(&decode(&payload)).await };
        match job().workers {
            1 => payloads.for_each(handle).await,
            workers => payloads.for_each_concurrent(workers, handle).await,
        }
        // The channel closes just before the measuring ends.
        std::future::pending().await
    })
    .await
}
