//! Writing a database's status, and the Event for each change of primary.

use anyhow::Result;
use holdfast_api::API_VERSION;
use holdfast_api::condition::{self, DURABLE, HEALTHY, PROGRESSING, READY, Verdict};
use holdfast_api::database::{DatabaseStatus, InstanceStatus, Kind, Origin, OriginKind};
use holdfast_plan::fleet::{Fleet, Health};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use crate::cluster::{self, MANAGER, Namespace, resource};

pub struct Writer<'a> {
    namespace: Namespace<'a>,
    kind: Kind,
    object: &'a DynamicObject,
    previous: DatabaseStatus,
}

impl<'a> Writer<'a> {
    pub fn new(namespace: Namespace<'a>, kind: Kind, object: &'a DynamicObject) -> Self {
        let previous = serde_json::from_value(object.data["status"].clone()).unwrap_or_default();
        Writer { namespace, kind, object, previous }
    }

    /// Says why the controller goes no further. A database that runs is then of unknown health.
    pub async fn blocked(&self, why: Verdict) -> Result<()> {
        let names = [READY, HEALTHY, DURABLE, PROGRESSING];
        let mut status = self.status(names.map(|name| (name, why.clone())), self.previous.clone());
        if self.previous.primary.is_some() {
            for condition in
                status.conditions.iter_mut().filter(|condition| condition.type_ != PROGRESSING)
            {
                let before = condition::find(&self.previous.conditions, &condition.type_);
                if let Some(before) = before.filter(|before| before.status == "Unknown") {
                    condition.last_transition_time = before.last_transition_time.clone();
                }
                condition.status = "Unknown".into();
            }
        }
        self.namespace.set_status(&self.kind.resource(), self.object, &status).await
    }

    pub async fn report(
        &self,
        fleet: &Fleet<'_>,
        health: Health,
        progressing: Verdict,
    ) -> Result<()> {
        let record = fleet.record();
        let instances = fleet.instances.iter().map(|instance| InstanceStatus {
            name: fleet.names.instance(instance.ordinal),
            ready: fleet.is_ready(instance),
            state: fleet.state(instance),
            node: instance.pod.as_ref().and_then(|pod| pod.node.clone()),
        });
        let instances: Vec<_> = instances.collect();
        let adopted = fleet.board.created_for != self.object.uid();
        let origin = record.map(|record| match adopted {
            true => Origin { kind: OriginKind::Adopted, backup_id: None, position: None },
            false => record.origin.clone(),
        });
        let epoch = fleet.serving().map(|report| report.epoch).or(self.previous.epoch);
        if self.previous.epoch.is_some() && epoch != self.previous.epoch {
            self.announce(fleet).await;
        }
        let facts = DatabaseStatus {
            primary: record.map(|record| fleet.names.instance(record.primary.ordinal)),
            epoch,
            durability: health.mode,
            origin: self.previous.origin.clone().or(origin),
            image: fleet.board.build.as_ref().map(|build| build.resolved.clone()),
            ready_instances: instances
                .iter()
                .filter(|instance| instance.ready)
                .count()
                .try_into()
                .ok(),
            instances,
            ..DatabaseStatus::default()
        };
        let verdicts = [
            (READY, health.ready),
            (HEALTHY, health.healthy),
            (DURABLE, health.durable),
            (PROGRESSING, progressing),
        ];
        self.namespace
            .set_status(&self.kind.resource(), self.object, &self.status(verdicts, facts))
            .await
    }

    fn status(&self, verdicts: [(&str, Verdict); 4], facts: DatabaseStatus) -> DatabaseStatus {
        let (generation, now) = (self.object.metadata.generation, Timestamp::now());
        let conditions = verdicts.map(|(name, verdict)| {
            verdict.to_condition(name, &self.previous.conditions, generation, now)
        });
        DatabaseStatus { observed_generation: generation, conditions: conditions.into(), ..facts }
    }

    async fn announce(&self, fleet: &Fleet<'_>) {
        let Some((record, succession)) =
            fleet.record().and_then(|record| Some((record, record.succession?)))
        else {
            return;
        };
        let [from, to] =
            [succession.from, record.primary.ordinal].map(|ordinal| fleet.names.instance(ordinal));
        let outage = fleet.serving().and_then(|report| report.outage_millis);
        let outage = outage.map_or(String::new(), |millis| {
            format!(" Writes were away for {:.2} s.", millis as f64 / 1000.0)
        });
        let (level, reason) = if succession.cause.is_planned() {
            ("Normal", "Switchover")
        } else {
            ("Warning", "Failover")
        };
        let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let body = json!({
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": self.kind,
                "namespace": self.namespace.name,
                "name": self.object.name_any(),
                "uid": self.object.uid(),
            },
            "type": level,
            "reason": reason,
            "message": format!("{to} took over from {from} in epoch {}, because {}.{outage}", record.epoch, succession.cause),
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        // Its name makes it one Event, however often this is tried.
        let name = format!("{}.{}.{}", self.object.name_any(), record.lineage, record.epoch);
        match self
            .namespace
            .create(&DynamicObject::new(&name, &resource::<Event>()).data(body))
            .await
        {
            Err(error) if !cluster::has_code(&error, 409) => {
                tracing::warn!("cannot record an Event: {error:#}")
            }
            _ => {}
        }
    }
}
