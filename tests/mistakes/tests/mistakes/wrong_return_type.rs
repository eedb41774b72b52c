use callboard::prelude::*;

#[subscriber("orders")]
async fn ship(order: &u32) -> bool {
    *order > 0
}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(ship);
    });
}
