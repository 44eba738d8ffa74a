//! One database under test.

use anyhow::{Context, Result, ensure};
use holdfast_api::database::Kind;
use holdfast_api::names::Names;
use holdfast_api::protocol::RecordMap;
use serde_json::{Value, json};
use xtask::lab::Node;

use crate::{Judge, Login, Sandbox, Subject, eventually};

pub struct Database<'a> {
    pub sandbox: &'a Sandbox,
    pub kind: Kind,
    pub name: String,
}

impl<'a> Database<'a> {
    pub(crate) fn new(sandbox: &'a Sandbox, kind: Kind, name: &str) -> Self {
        Database { sandbox, kind, name: name.into() }
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.name)
    }

    pub async fn status(&self) -> Value {
        self.sandbox.get(&self.kind.to_string(), &self.name).await.unwrap()["status"].take()
    }

    pub async fn edit(&self, spec: Value) {
        self.sandbox.patch(&self.kind.to_string(), &self.name, json!({"spec": spec})).await;
    }

    pub async fn wait_for(&self, condition: &str, reason: &str, text: &str) {
        self.sandbox.wait_for(&self.kind.to_string(), &self.name, condition, reason, text).await;
    }

    pub async fn record_map(&self) -> Result<RecordMap> {
        Ok(RecordMap::read(&serde_json::from_value(
            self.sandbox.get("ConfigMap", &self.names().record()).await?,
        )?))
    }

    /// Waits until it is Healthy and up to date, with every replica a voter.
    pub async fn settled(&self) {
        eventually(&format!("{} to settle", self.name), async || {
            let record_map = self.record_map().await?;
            let record = record_map.record.context("there is no record")?;
            let object = self.sandbox.get(&self.kind.to_string(), &self.name).await?;
            let status = &object["status"];
            let reasons: Vec<_> = status["conditions"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|one| &one["reason"])
                .collect();
            let current = status["observedGeneration"] == object["metadata"]["generation"]
                && status["epoch"] == record.epoch;
            ensure!(
                current
                    && reasons.contains(&&json!("Healthy"))
                    && reasons.contains(&&json!("UpToDate")),
                "{status}"
            );

            let mut members = record_map.reports.values().filter_map(|report| report.member);
            let seated = |member| member == record.primary || record.is_voter(member);
            let size = object["spec"]["instances"].as_u64().context("no size")? as usize;
            let steady = record.election.is_none()
                && record.quorums.len() == 1
                && record.established == record.epoch;
            ensure!(
                steady
                    && record.voters().count() + 1 == size
                    && members.by_ref().take(size).all(seated),
                "{record:?}"
            );
            // Status may not have noticed yet that a replica went away, but the primary has.
            let present = match self.kind {
                Kind::Etcd => self.live_voters().await?,
                _ => 1 + self.connected_replicas().await?,
            };
            ensure!(present == size, "{present} instances take part");
            Ok(())
        })
        .await;
    }

    /// Waits until every instance of a standby follows.
    pub async fn following(&self) {
        self.wait_for("Following", "Following", "").await;
    }

    /// Waits until an upgrade to `major` is done.
    pub async fn upgraded_to(&self, major: u32) {
        eventually(&format!("{} to be of version {major}", self.name), async || {
            let status = self.status().await;
            ensure!(status["majorVersion"] == major, "{status}");
            Ok(())
        })
        .await;
        self.settled().await;
    }

    pub async fn epoch(&self) -> u64 {
        self.record_map().await.unwrap().record.unwrap().epoch
    }

    /// The primary's pod and the others, by the record.
    pub async fn roles(&self) -> (String, Vec<String>) {
        let record = self.record_map().await.unwrap().record.unwrap();
        let pod = |ordinal| self.names().instance(ordinal);
        (
            pod(record.primary.ordinal),
            record.quorum().voters.iter().map(|voter| pod(voter.ordinal)).collect(),
        )
    }

    pub async fn primary(&self) -> String {
        self.roles().await.0
    }

    /// Waits for another primary than `old` to be recorded.
    pub async fn successor_of(&self, old: &str) -> String {
        eventually(&format!("a successor of {old}"), async || {
            let record = self.record_map().await?.record.context("there is no record")?;
            Some(self.names().instance(record.primary.ordinal))
                .filter(|primary| primary != old)
                .context("it is still the primary")
        })
        .await
    }

    pub async fn pod(&self, pod: &str) -> Value {
        self.sandbox.get("Pod", pod).await.unwrap()
    }

    pub async fn node_of(&self, pod: &str) -> Node {
        self.pod(pod).await["spec"]["nodeName"].as_str().unwrap().parse().unwrap()
    }

    pub async fn address_of(&self, pod: &str) -> String {
        self.pod(pod).await["status"]["podIP"].as_str().unwrap().into()
    }

    pub async fn service_address(&self, service: &str) -> String {
        self.sandbox.get("Service", service).await.unwrap()["spec"]["clusterIP"]
            .as_str()
            .unwrap()
            .into()
    }

    pub async fn login(&self) -> Login {
        Login::from_secret(self.sandbox.get("Secret", &self.names().app_secret()).await.unwrap())
            .unwrap()
    }

    /// Runs statements as the application, through the write Service.
    pub async fn sql(&self, statements: &str) -> Vec<String> {
        // kube-proxy can be a second behind the Service.
        let login = self.login().await;
        let client = eventually("the write Service", async || {
            let client = login.connect().await?;
            ensure!(client.query(self.is_replica_query()).await? == ["0"]);
            Ok(client)
        });
        client.await.query(statements).await.unwrap()
    }

    /// Runs a statement as the superuser in one pod.
    pub async fn sql_in(&self, pod: &str, statement: &str) -> Result<String> {
        let arguments = [
            "connect",
            &self.name,
            "--superuser",
            "--instance",
            pod,
            "--",
            self.by_engine("-XAtc", "-NBe"),
            statement,
        ];
        Ok(self.sandbox.holdfast(&arguments).await?.trim().to_owned())
    }

    /// To the write Service by its address, so that DNS plays no part.
    pub async fn fixed_login(&self) -> Login {
        self.login().await.at(&self.service_address(&self.names().write_service()).await)
    }

    /// Starts writing through the write Service.
    /// Waits until a query of the superuser's gives this answer.
    pub async fn answers(&self, pod: &str, query: &str, expected: &str) {
        eventually(&format!("{pod} to answer {expected:?} to {query}"), async || {
            let answer = self.sql_in(pod, query).await?;
            ensure!(answer == expected, "it answers {answer:?}");
            Ok(())
        })
        .await;
    }

    pub async fn judge(&self) -> Judge {
        self.judge_with(self.fixed_login().await).await
    }

    pub async fn judge_with<S: Subject>(&self, login: S) -> Judge<S> {
        if self.sandbox.is_alone() {
            Judge::start(login).await
        } else {
            Judge::start_gently(login).await
        }
    }
}
