use callboard::prelude::*;

static STOCK: std::sync::Mutex<u32> = std::sync::Mutex::new(9);

#[subscriber("orders")]
async fn ship(order: &u32) {
    let mut stock = STOCK.lock().unwrap();
    std::future::ready(()).await;
    *stock -= order;
}

fn main() {
    let _ = Engine::new(AppInfo::new("shop", "1")).with_broker(MemoryBroker::new(), |b| {
        b.include(ship);
    });
}
