//! Patroni, as what a failover is compared with.

use anyhow::Context;
use holdfast_tests::patroni::{NAME, Patroni};
use holdfast_tests::{Judge, eventually};

use crate::failover::Subject;

impl Subject for Patroni<'_> {
    async fn settled(&self) {
        self.in_sync().await;
    }

    async fn judge(&self) -> Judge {
        Judge::start(self.login.clone()).await
    }

    async fn primary(&self) -> String {
        eventually("Patroni's leader", async || {
            let leader =
                ["get", "endpoints", NAME, "-o", "jsonpath={.metadata.annotations.leader}"];
            Some(self.sandbox.kubectl(&leader).await?)
                .filter(|pod| !pod.is_empty())
                .context("there is none")
        })
        .await
    }

    async fn switch_over(&self) {
        let primary = self.primary().await;
        let candidate = if primary.ends_with('0') { "patroni-1" } else { "patroni-0" };
        let command = [
            "exec",
            &primary,
            "--",
            "patronictl",
            "-c",
            "/tmp/patroni.yml",
            "switchover",
            "--force",
            "--candidate",
            candidate,
        ];
        self.sandbox.kubectl(&command).await.unwrap();
    }
}
