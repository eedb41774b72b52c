use callboard::prelude::*;

struct Order;

#[subscriber("orders")]
async fn ship(_order: &Order) {}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(ship);
    });
}
