//! Taking new certificates into use. The kubelet would need a minute to bring them.

use anyhow::Result;
use holdfast_api::fingerprint;
use holdfast_engine::Server;
use holdfast_net::Keyring;

use crate::Agent;
use crate::kube_api::KubeApi;
use crate::link::TlsLink;
use crate::protocol::Protocol;
use crate::upkeep::repeat;

/// The server was created with `first_keys`.
pub async fn run<P: Protocol>(
    agent: &Agent<P>,
    api: &KubeApi,
    link: &TlsLink,
    first_keys: &Keyring,
) {
    let mut installed =
        Installed { revision: fingerprint(first_keys.text()), asked_for: String::new() };
    agent.measures.lock().note_keys(first_keys);
    repeat(agent, async || installed.follow(agent, api, link).await).await;
}

struct Installed {
    revision: String,
    /// The config's revision when the Secret was last read, which may be ahead of that.
    asked_for: String,
}

impl Installed {
    async fn follow<P: Protocol>(
        &mut self,
        agent: &Agent<P>,
        api: &KubeApi,
        link: &TlsLink,
    ) -> Result<()> {
        let wanted = agent.read(|world| world.config.certificates.clone());
        if wanted != self.revision && wanted != self.asked_for {
            let keys = api.keyring().await?;
            link.identity.send_replace(keys.own.clone());
            agent.server.use_keys(keys.clone()).await?;
            agent.measures.lock().note_keys(&keys);
            (self.revision, self.asked_for) = (fingerprint(keys.text()), wanted);
            tracing::info!("uses new certificates");
        }
        if !agent.server.has_stale_keys() {
            agent.update(|world| world.progress.certificates.clone_from(&self.revision));
        }
        Ok(())
    }
}
