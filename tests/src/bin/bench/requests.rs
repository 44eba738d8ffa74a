//! What the API server has been asked, by its own count.

use std::collections::BTreeMap;

use holdfast_tests::Sandbox;

/// By verb and resource, without watches and without the heartbeats of nodes and leaders.
pub struct Requests(BTreeMap<(String, String), u64>);

impl Requests {
    pub async fn so_far(sandbox: &Sandbox) -> Self {
        let (page, mut counts) =
            (sandbox.kubectl(&["get", "--raw=/metrics"]).await.unwrap(), BTreeMap::new());
        for line in page.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
            let [verb, resource] = ["verb", "resource"].map(|name| {
                let rest = line.split(&format!(",{name}=\"")).nth(1).unwrap_or_default();
                rest.split('"').next().unwrap_or_default().to_owned()
            });
            let count: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
            if verb != "WATCH" && !["", "leases", "nodes"].contains(&&*resource) {
                *counts.entry((verb, resource)).or_default() += count as u64;
            }
        }
        Requests(counts)
    }

    /// Those that have come after these.
    pub async fn since(&self, sandbox: &Sandbox) -> Self {
        let mut later = Requests::so_far(sandbox).await;
        later.0.retain(|what, count| {
            *count -= self.0.get(what).unwrap_or(&0);
            *count > 0
        });
        later
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn writes(&self) -> Vec<&(String, String)> {
        self.0.keys().filter(|(verb, _)| verb != "GET" && verb != "LIST").collect()
    }
}
