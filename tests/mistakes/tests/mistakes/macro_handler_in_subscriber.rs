use callboard::prelude::*;

#[subscriber("orders")]
async fn ship(_order: &u32) {}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(subscriber("returns", ship).build());
    });
}
