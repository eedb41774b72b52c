//! The task that feeds one broker's sender.

use std::rc::Rc;

use callboard_core::publish::{Parcel, Sender};
use tokio::{sync::mpsc, task::spawn_local, time::timeout};

/// Sends parcels in the order that they come, and never waits for one's receipts to send the next.
pub async fn serve_post(sender: Rc<dyn Sender>, mut parcels: mpsc::UnboundedReceiver<Parcel>) {
    while let Some(parcel) = parcels.recv().await {
        match parcel {
            Parcel::Send(batch, confirm) => {
                let receipts = sender.send(batch).await;
                spawn_local(async { confirm(receipts.0.await) });
            }
            Parcel::Request(request, limit, mut answer) => {
                let answered = timeout(limit, sender.request(request));
                spawn_local(async move {
                    tokio::select! {
                        biased;
                        result = answered => drop(answer.send(result.unwrap_or_else(|_| Err(format!("no answer within {limit:?}"))))),
                        () = answer.closed() => {}
                    }
                });
            }
        }
    }
}
