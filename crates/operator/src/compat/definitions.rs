//! Installing the older kinds' CRDs. One that exists is left as it is, whoever made it.

use std::time::Duration;

use anyhow::Result;
use holdfast_compat::OlderKind;
use kube::api::DynamicObject;
use serde::de::IgnoredAny;

use crate::Context;
use crate::kube_api::Write;
use crate::snapshot_controller::crds;

pub async fn install(context: &Context) {
    let settings = &context.install.settings.older;
    for kind in settings.kinds().filter(|_| !settings.skip_older_crds) {
        while let Err(error) = ensure(context, kind).await {
            tracing::warn!("cannot install the CRD {}: {error:#}", kind.crd_name());
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }
}

async fn ensure(context: &Context, kind: OlderKind) -> Result<()> {
    let cluster = context.api.namespace("");
    if cluster.get_in::<IgnoredAny>(&crds::resource(), &kind.crd_name()).await?.is_none() {
        // The right to create can name its objects only this way.
        let crd: DynamicObject = serde_json::from_value(serde_json::to_value(kind.crd())?)?;
        cluster.apply(&[Write::apply(&crd, None)]).await?;
    }
    Ok(())
}
