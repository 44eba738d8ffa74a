//! Writing an older manifest's status, under whichever CRD the cluster has for it, and its Events.

use anyhow::Result;
use holdfast_api::condition::{self, Condition, PROGRESSING};
use holdfast_compat::status::{BACKED_UP, CHANGED, HONOURED, REFUSED, SERVED, conditions_in};
use serde_json::Value;

use super::Manifest;
use crate::events::{self, Event};
use crate::kube_api::has_code;

fn is_news(one: &Condition, all: &[Condition]) -> bool {
    let is_false = one.status == "False";
    match &*one.type_ {
        SERVED | BACKED_UP => is_false,
        // A refusal is told once.
        HONOURED => {
            (is_false || one.reason == CHANGED)
                && condition::find(all, SERVED).is_some_and(|served| served.reason != REFUSED)
        }
        PROGRESSING => ["AccessRefused", "NameTaken"].contains(&&*one.reason),
        _ => false,
    }
}

impl Manifest<'_> {
    pub(super) async fn report(&self, status: &Value) -> Result<()> {
        let (before, conditions) =
            (conditions_in(&self.object.data["status"]), conditions_in(status));
        for one in
            conditions.iter().filter(|one| !before.contains(one) && is_news(one, &conditions))
        {
            let news = Event {
                is_warning: one.status == "False",
                reason: &one.reason,
                id: &one.message,
                message: &one.message,
            };
            events::record(self.namespace, &self.object, news).await;
        }
        let resource = self.kind.resource();
        match self.namespace.replace_status(&resource, &self.object, status).await {
            // Zalando's own CRD takes only texts there. The Events tell the rest.
            Err(error) if has_code(&error, 422) => {
                let mut plain = status.as_object().cloned().unwrap_or_default();
                plain.remove("conditions");
                self.namespace.replace_status(&resource, &self.object, &plain.into()).await
            }
            written => written,
        }
    }
}
