//! An etcd under test, reached as an application would: from its Secret.

mod login;
mod outside;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::Kind;
use holdfast_engine::etcd::proto;
use serde_json::{Value, json};
use xtask::lab::images::ETCD_BUILDS;

use crate::{Database, Judge, Sandbox, eventually};
pub use login::{Login, Pairs, put};
pub use outside::{ApiServer, Outside};

impl Sandbox {
    pub fn etcd_manifest(name: &str, fields: Value) -> Value {
        Self::database_manifest(Kind::Etcd, ETCD_BUILDS[0], name, fields)
    }

    /// Applies an Etcd with these fields, beside small defaults.
    pub async fn start_etcd(&self, name: &str, fields: Value) -> Database<'_> {
        self.apply(Self::etcd_manifest(name, fields)).await;
        self.etcd_named(name)
    }

    pub fn etcd_named(&self, name: &str) -> Database<'_> {
        Database::new(self, Kind::Etcd, name)
    }

    /// The same, once it has settled.
    pub async fn etcd(&self, name: &str, fields: Value) -> Database<'_> {
        let database = self.start_etcd(name, fields).await;
        database.settled().await;
        database
    }

    /// One that archives to a new Repository `main`, once it is Recoverable.
    pub async fn archived_etcd(&self, name: &str, mut fields: Value) -> Database<'_> {
        self.bucket(json!({})).await;
        fields["backup"] =
            json!({"repository": "main", "verify": fields["backup"]["verify"] == true});
        let database = self.etcd(name, fields).await;
        database.recoverable().await;
        database
    }
}

impl Database<'_> {
    pub async fn kv(&self) -> Login {
        Login::from_secret(self.sandbox.get("Secret", &self.names().app_secret()).await.unwrap())
            .unwrap()
    }

    /// The same login, to one member.
    pub async fn member(&self, pod: &str) -> Login {
        let host = format!("{pod}.{}.{}.svc", self.names().peer_service(), self.sandbox.namespace);
        self.kv().await.at(&host)
    }

    /// How many members are voters, and answer with a leader.
    pub(crate) async fn live_voters(&self) -> Result<usize> {
        let listed: proto::MembersReply =
            self.kv().await.client()?.call("Cluster/MemberList", ()).await?;
        for member in &listed.members {
            let status = self.member(&member.name).await.client()?.status().await?;
            ensure!(
                !status.learner && status.leader != 0 && status.id() == member.id,
                "{} is not well",
                member.name
            );
        }
        Ok(listed.members.len())
    }

    /// etcd's ID of the member in a pod.
    pub async fn member_id(&self, pod: &str) -> Result<u64> {
        Ok(self.member(pod).await.client()?.status().await?.id())
    }

    /// Waits for a pod's member to be another than `old`, and for the cluster to settle.
    pub async fn replaced(&self, pod: &str, old: u64) {
        let is_new = async || {
            Some(self.member_id(pod).await?)
                .filter(|id| *id != old)
                .context("it is the same member")
        };
        eventually(&format!("{pod} to be replaced"), is_new).await;
        self.settled().await;
    }

    /// Runs etcdctl in the leader's pod.
    pub async fn etcdctl(&self, arguments: &[&str]) -> Result<String> {
        self.sandbox.holdfast(&[&["connect", &self.name, "--"], arguments].concat()).await
    }

    pub async fn kv_judge(&self) -> Judge<Login> {
        self.judge_with(self.kv().await).await
    }

    /// Deletes these instances' pods and volumes in one moment, and returns once their servers are gone.
    pub async fn destroy(&self, pods: &[&str]) {
        let agents = futures::future::join_all(pods.iter().map(|pod| self.agent(pod))).await;
        self.sandbox
            .kubectl(&[&["delete", "pvc,pod", "--wait=false"], pods].concat())
            .await
            .unwrap();
        futures::future::join_all(agents.into_iter().map(|agent| agent.ended())).await;
    }
}
