//! The engine inside a program's own actix `System`, feeding one of that program's actors.
//!
//!     cargo run --example actix_system

use callboard::{
    actix::{self, Actor, Handler, System},
    prelude::*,
    recipient,
};
use tokio::sync::mpsc;

struct Till {
    total: u32,
    totals: mpsc::UnboundedSender<u32>,
}

impl Actor for Till {
    type Context = actix::Context<Self>;
}

impl Handler<Incoming<u32>> for Till {
    type Result = Result<(), HandlerOutcome>;

    fn handle(&mut self, sale: Incoming<u32>, _: &mut Self::Context) -> Self::Result {
        self.total += sale.payload;
        self.totals.send(self.total).map_err(HandlerOutcome::fail)
    }
}

/// What the rest of the program sends to the same actor.
struct CashUp;

impl actix::Message for CashUp {
    type Result = u32;
}

impl Handler<CashUp> for Till {
    type Result = u32;

    fn handle(&mut self, _: CashUp, _: &mut Self::Context) -> u32 {
        std::mem::take(&mut self.total)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    System::new().block_on(async {
        let (totals, mut rung_up) = mpsc::unbounded_channel();
        let till = Till { total: 0, totals }.start();
        let app = Engine::new(AppInfo::new("shop", "0.1.0"))
            .with_broker(MemoryBroker::new(), |b| {
                let till = recipient::<u32>("sales", till.clone().recipient());
                b.include(till.name("till").build());
            })
            .start()
            .await?;

        for price in [5, 12, 25] {
            app.publisher().publish("sales", &price).await?;
            let total = rung_up.recv().await.ok_or("the till has stopped")?;
            println!("sold for {price}, {total} in the till");
        }
        app.shutdown().await?;
        println!("the till outlives the engine: {}", till.send(CashUp).await?);
        Ok(())
    })
}
