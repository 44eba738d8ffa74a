//! Electing one active operator, by compare-and-swap on a Lease.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, Client};
use parking_lot::Mutex;

pub const LEASE: &str = "holdfast";
/// Others take over once the Lease has stayed the same for this long, by their own clocks.
const DURATION: Duration = Duration::from_secs(15);
/// The holder stops writing this long after it sent its last renewal.
const TRUSTED: Duration = Duration::from_secs(10);
const RENEW: Duration = Duration::from_secs(2);
const ASK: Duration = Duration::from_millis(500);

pub struct Leadership {
    leases: Api<Lease>,
    identity: String,
    held_until: Mutex<Option<Instant>>,
}

impl Leadership {
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Leadership {
            leases: Api::namespaced(client, namespace),
            identity,
            held_until: Mutex::new(None),
        }
    }

    /// Checked before every write, so that an operator that was paused does no harm on waking.
    pub fn ensure_held(&self) -> Result<()> {
        ensure!(
            self.held_until.lock().is_some_and(|until| Instant::now() < until),
            "this operator has lost its Lease"
        );
        Ok(())
    }

    pub async fn acquire(&self) {
        let mut seen = (None, Instant::now());
        loop {
            let is_free = |lease: &Lease| {
                if seen.0 != lease.metadata.resource_version {
                    seen = (lease.metadata.resource_version.clone(), Instant::now());
                }
                holder(lease).is_none_or(|holder| holder == self.identity)
                    || seen.1.elapsed() > DURATION
            };
            match self.write(Some(&self.identity), is_free).await {
                Ok(true) => return tracing::info!("leading"),
                Ok(false) => {}
                Err(error) => tracing::warn!("cannot take the Lease: {error:#}"),
            }
            tokio::time::sleep(ASK).await;
        }
    }

    /// Renews the Lease until another operator has taken it. While the API server is away, nobody can.
    pub async fn keep(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(RENEW).await;
            match self
                .write(Some(&self.identity), |lease| holder(lease) == Some(&self.identity))
                .await
            {
                Ok(true) => {}
                Ok(false) => return anyhow!("another operator has taken the Lease"),
                Err(error) => tracing::warn!("cannot renew the Lease: {error:#}"),
            }
        }
    }

    /// Spares the next operator its wait.
    pub async fn release(&self) {
        let held = self.held_until.lock().take().is_some();
        if held
            && let Err(error) =
                self.write(None, |lease| holder(lease) == Some(&self.identity)).await
        {
            tracing::warn!("cannot release the Lease: {error:#}");
        }
    }

    /// Names `next` as the holder if `allowed`, and says whether it did.
    async fn write(
        &self,
        next: Option<&str>,
        allowed: impl FnOnce(&Lease) -> bool,
    ) -> Result<bool> {
        let started = Instant::now();
        let attempt = async {
            let current = self.leases.get_opt(LEASE).await?;
            if current.as_ref().is_some_and(|lease| !allowed(lease)) {
                return anyhow::Ok(false);
            }
            let exists = current.is_some();
            let mut lease = current.unwrap_or_default();
            lease.metadata.name = Some(LEASE.into());
            lease.spec = Some(LeaseSpec {
                holder_identity: next.map(str::to_owned),
                lease_duration_seconds: Some(DURATION.as_secs().try_into()?),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            });
            let post = PostParams::default();
            if exists {
                self.leases.replace(LEASE, &post, &lease).await?
            } else {
                self.leases.create(&post, &lease).await?
            };
            *self.held_until.lock() = next.map(|_| started + TRUSTED);
            Ok(true)
        };
        tokio::time::timeout(2 * RENEW, attempt).await?
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
