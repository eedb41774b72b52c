use callboard::prelude::*;

#[derive(Clone)]
struct Van;

#[subscriber("orders")]
async fn ship(_order: &u32, _van: State<Van>) {}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(ship);
    });
}
