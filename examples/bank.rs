//! Accounts as entities. A replica is killed in the middle of transfers, and no cent is lost or made.
//!
//!     cargo run --example bank
//!
//! `TestApp` stands in for JetStream and does the killing. With `bank().start()` it runs on a server.

use std::{error::Error, time::Duration};

use callboard::{prelude::*, testing::TestApp};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

const NAMES: [&str; 4] = ["ada", "bob", "cy", "dee"];
const TRANSFERS: usize = 200;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Account {
    cents: i64,
}

#[derive(Serialize, Deserialize)]
enum Command {
    Deposit { cents: i64 },
    Transfer { to: String, cents: i64 },
}

/// The debit and the deposit that it sends commit together, or not at all.
#[subscriber(JetStreamSubject::new("accounts.*", "BANK").durable("accounts").create_stream())]
async fn book(command: &Command, mut account: Entity<Account>) {
    match *command {
        Command::Deposit { cents } => account.cents += cents,
        Command::Transfer { ref to, cents } => {
            account.cents -= cents;
            // A check for fraud, say. The kill finds calls here, half done.
            sleep(Duration::from_millis(10)).await;
            let to = Destination::stream(format!("accounts.{to}"));
            account.publish(to, &Command::Deposit { cents });
        }
    }
}

fn bank() -> impl App {
    Engine::new(AppInfo::new("bank", "0.1.0")).with_broker(
        NatsBroker::new("nats://localhost:4222"),
        |b| {
            b.include(book).by_token(1).partitions(4).workers(4);
        },
    )
}

async fn show(bank: &TestApp) -> Result<(), Box<dyn Error>> {
    let mut total = 0;
    for name in NAMES {
        let account: Account = bank.entity("book", name).await?.unwrap_or_default();
        print!("  {name} {}", account.cents);
        total += account.cents;
    }
    println!("  in all {total}");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let replicas = TestApp::start(bank()).await?;
    let second = replicas.add_replica(bank()).await?;
    let send = async |name, command| {
        replicas
            .publish(&format!("accounts.{name}"), &command)
            .await
    };
    for name in NAMES {
        send(name, Command::Deposit { cents: 10_000 }).await;
    }
    println!("two replicas share four accounts");
    show(&replicas).await?;

    for number in 0..TRANSFERS {
        let (to, cents) = (NAMES[(number + 1) % 4].to_owned(), number as i64);
        send(NAMES[number % 4], Command::Transfer { to, cents }).await;
    }
    replicas.advance(Duration::from_millis(255)).await;
    second.kill().await;
    let done = replicas.published("accounts.*").len();
    println!("one is killed after {done} of {TRANSFERS} transfers");

    replicas.advance(Duration::from_secs(10)).await;
    let done = replicas.published("accounts.*").len();
    println!("ten seconds later, the other has made it {done}");
    show(&replicas).await?;
    Ok(replicas.shutdown().await?)
}
