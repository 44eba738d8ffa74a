//! Remembering a primary's logical replication slots, to tell when its successor lacks one.

use anyhow::Result;
use holdfast_api::names::key;
use holdfast_api::protocol::SlotHistory;
use holdfast_plan::database::slots::{self, SLOT_LOST};
use kube::api::DynamicObject;
use serde_json::json;

use super::observe::Observed;
use super::record;
use super::spec::Database;
use crate::events::{self, Event};
use crate::kube_api::Namespace;

pub async fn remember(
    namespace: Namespace<'_>,
    object: &DynamicObject,
    database: &Database,
    observed: &mut Observed,
    history: SlotHistory,
) -> Result<()> {
    if history == observed.record_map.slots {
        return Ok(());
    }
    let is_news = |one: &&_| !observed.record_map.slots.lost.contains(one);
    for lost in history.lost.iter().filter(|one| one.is_certain).filter(is_news) {
        let (id, message) = (format!("{}.{}", lost.name, lost.epoch), slots::explain(lost));
        let news = Event { is_warning: true, reason: SLOT_LOST, id: &id, message: &message };
        events::record(namespace, object, news).await;
    }
    let entry = (history != SlotHistory::default()).then(|| serde_json::to_string(&history));
    record::amend(namespace, database, observed, json!({key::SLOTS: entry.transpose()?}))
        .await
        .map(drop)
}
