//! An actor that crashes. The supervisor makes a fresh one, and the message is retried.
//!
//!     cargo run --example supervised_actor

use std::time::Duration;

use callboard::{
    EventKind,
    actix::{self, Actor, Handler},
    actor,
    prelude::*,
};

/// It jams on its third page.
struct Printer {
    pages: u32,
}

impl Actor for Printer {
    type Context = actix::Context<Self>;

    fn started(&mut self, _: &mut Self::Context) {
        println!("a fresh printer");
    }
}

impl Handler<Incoming<String>> for Printer {
    type Result = Result<(), HandlerOutcome>;

    fn handle(&mut self, page: Incoming<String>, _: &mut Self::Context) -> Self::Result {
        self.pages += 1;
        assert!(self.pages < 3, "paper jam");
        println!("printed {} on attempt {}", page.payload, page.attempt);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let app = Engine::new(AppInfo::new("office", "0.1.0"))
        .with_broker(MemoryBroker::new(), |b| {
            b.include(actor("pages", |()| Printer { pages: 0 }).build())
                .backoff(Duration::from_millis(100))
                .supervision(Supervision::stop_after(10, Duration::from_secs(60)));
        })
        .start()
        .await?;

    let pages = ["cover", "index", "story", "credits"];
    for page in pages {
        app.publisher().publish("pages", page).await?;
    }
    let printer = app.subscription("Printer")?;
    while printer.snapshot().counts.acked < pages.len() as u64 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    let mut events = app.events();
    app.shutdown().await?;
    while let Some(event) = events.recv().await {
        if let EventKind::Crashed { cause, .. } = event.kind {
            println!("the supervisor saw: {cause}");
        }
    }
    Ok(())
}
