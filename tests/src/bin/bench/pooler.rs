//! Outages, as a client of the pooler sees them, beside those at the write Service.

use holdfast_tests::{Database, Judge, Sandbox};
use serde_json::json;

use crate::failover::{Fault, Subject, measure};

struct Pooled<'a>(&'a Database<'a>);

impl Subject for Pooled<'_> {
    async fn settled(&self) {
        self.0.settled().await;
    }

    async fn judge(&self) -> Judge {
        Judge::start(
            self.0
                .login()
                .await
                .through("db-pooler")
                .at(&self.0.service_address("db-pooler").await),
        )
        .await
    }

    async fn primary(&self) -> String {
        self.0.primary().await
    }

    async fn switch_over(&self) {
        self.0.switch_over().await;
    }
}

pub async fn run(runs: usize) {
    let sandbox = Sandbox::alone().await;
    let db = sandbox.start_database("db", json!({"pooler": {"instances": 3}})).await;
    let pooled = measure("Pooler", &sandbox, &Pooled(&db), runs).await;
    let direct = measure("Service", &sandbox, &db, runs).await;
    println!("\n| Fault | Through the pooler | Through the write Service |\n|---|---|---|");
    for ((fault, pooled), direct) in Fault::ALL.iter().zip(pooled).zip(direct) {
        println!("| {fault:?} | {pooled:.2?} | {direct:.2?} |");
    }
}
