use callboard::prelude::*;

struct Depot;

#[subscriber("orders")]
async fn ship(_order: &u32, _ctx: &mut Context<'_, (), Depot>) {}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(ship);
    });
}
