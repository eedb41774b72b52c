use callboard::prelude::*;

#[subscriber("orders")]
fn ship(_order: &u32) {}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(ship);
    });
}
