//! `holdfast restart`. It leaves the spec alone, so a GitOps tool sees no drift.

use std::time::Duration;

use anyhow::{Result, bail};
use holdfast_api::condition::{self, HEALTHY, PROGRESSING, Reason};
use holdfast_api::names::annotation;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::session::{Database, Session};
use super::status::one_line;
use super::wait::{self, Check};

#[derive(clap::Args)]
pub struct Restart {
    /// The database
    name: String,
    /// Return once the restart is requested
    #[arg(long)]
    no_wait: bool,
    /// How long to wait for the last pod
    #[arg(long, default_value = "30m", value_parser = wait::parse_timeout)]
    timeout: Duration,
}

impl Restart {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (name, database) = (&self.name, session.database(&self.name).await?);
        for state in ["paused", "hibernated"] {
            if database.object.data["spec"][state] == true {
                bail!("{name} is {state}: set spec.{state} to false first");
            }
        }
        let id = jiff::Timestamp::now().to_string();
        let request = Patch::Merge(json!({"metadata": {"annotations": {annotation::RESTART: id}}}));
        let asked =
            session.api_of(database.kind).patch(name, &PatchParams::default(), &request).await?;
        if self.no_wait {
            return session.format.print(&asked, &format!("{name} is being restarted."));
        }
        let restarted = wait::until(self.timeout, async || self.look(session).await).await?;
        session.format.print(&restarted.object, &format!("Every pod of {name} has been replaced."))
    }

    async fn look(&self, session: &Session) -> Result<Check<Database>> {
        let database = session.database(&self.name).await?;
        let progressing = condition::find(&database.status.conditions, PROGRESSING);
        match progressing {
            Some(one)
                if matches!(
                    Reason::of(one),
                    Some(Reason::PodRefused | Reason::ParametersRefused | Reason::InvalidSpec)
                ) =>
            {
                bail!("{}. The restart follows once that is mended", one_line(&one.message))
            }
            Some(one) if one.status == "True" => return Ok(Check::Waiting(one.message.clone())),
            _ => {}
        }
        let request = database.object.annotations().get(annotation::RESTART);
        for instance in &database.status.instances {
            let pod = session.api::<Pod>().get_metadata_opt(&instance.name).await?;
            if !pod.is_some_and(|pod| {
                request.is_none() || pod.annotations().get(annotation::RESTART) == request
            }) {
                return Ok(Check::Waiting(format!("waiting for a new pod {}", instance.name)));
            }
        }
        // That status may be from before the last pod was replaced.
        let latest = session.database(&self.name).await?;
        Ok(match latest.why_not(HEALTHY) {
            Some(why) => Check::Waiting(why.into()),
            None => Check::Done(latest),
        })
    }
}
