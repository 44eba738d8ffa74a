//! Asking a database's agents for something through its record, which works without the operator.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, ensure};
use holdfast_api::names::{Names, key};
use holdfast_api::protocol::RecordMap;
use holdfast_api::protocol::record::{Cause, Ordinal, Record, Request};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::session::Session;
use super::wait::{self, Check};

/// Agents that see a request later than this ignore it. It allows for clocks that differ.
const REQUEST_LIFE: SignedDuration = SignedDuration::from_mins(10);

pub struct Agents<'a> {
    pub session: &'a Session,
    pub names: Names<'a>,
}

impl Agents<'_> {
    fn maps(&self) -> kube::Api<ConfigMap> {
        self.session.api()
    }

    pub async fn record_map(&self) -> Result<RecordMap> {
        let map = self.maps().get_opt(&self.names.record()).await?;
        Ok(map.as_ref().map(RecordMap::read).unwrap_or_default())
    }

    /// They may put it off for as long as `patience`.
    pub async fn request(&self, request: Request, patience: Duration) -> Result<()> {
        let mut request = json!(request);
        request["until"] = json!((Timestamp::now() + REQUEST_LIFE).saturating_add(patience)?);
        let patch = Patch::Merge(json!({"data": {key::REQUEST: request.to_string()}}));
        self.maps().patch(&self.names.record(), &PatchParams::default(), &patch).await?;
        Ok(())
    }

    /// Takes the request back if `reason` gives one. Another person's may have taken its place.
    pub async fn withdraw<T>(&self, reason: impl Fn(&RecordMap) -> Option<T>) -> Result<Option<T>> {
        loop {
            let Some(map) = self.maps().get_opt(&self.names.record()).await? else {
                return Ok(None);
            };
            let Some(reason) = reason(&RecordMap::read(&map)) else { return Ok(None) };
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": map.metadata.resource_version},
                "data": {key::REQUEST: null},
            }));
            match self.maps().patch(&self.names.record(), &PatchParams::default(), &patch).await {
                Err(kube::Error::Api(status)) if status.is_conflict() => {}
                patched => return Ok(patched.map(|_| Some(reason))?),
            }
        }
    }

    /// Has them put back the newest record that they have, without hearing from every volume.
    /// Where it may be outdated, they also force an election, of `to` if that is given.
    pub async fn recover_record(&self, to: Option<Ordinal>, timeout: Duration) -> Result<Record> {
        self.request(Request { epoch: 0, cause: Cause::Forced, to }, Duration::ZERO).await?;
        let recovered = async || {
            let waiting = Check::Waiting("waiting for an agent to put the record back".into());
            Ok(self.record_map().await?.record.map_or(waiting, Check::Done))
        };
        wait::until(timeout, recovered).await
    }

    /// Shows what may be lost, and fails unless a person accepts that. `yes` has done so already.
    pub fn confirm(&self, warning: &str, yes: bool) -> Result<()> {
        eprintln!("{warning}");
        if yes {
            return Ok(());
        }
        ensure!(std::io::stdin().is_terminal(), "nothing was changed: add --yes to accept that");
        eprint!("Type the database's name to go on: ");
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        ensure!(answer.trim() == self.names.0, "nothing was changed");
        Ok(())
    }
}
