//! How full a `volume` repository is, and growing it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use holdfast_api::backup::repository::{RepositoryStatus, Room};
use holdfast_api::condition::{self, DISK_PRESSURE, Reason, Verdict};
use holdfast_api::database::{GrowingStorage, Storage};
use holdfast_api::names::port;
use holdfast_api::protocol::{Disk, Pressure};
use holdfast_api::quantity;
use holdfast_api::scalar::Size;
use holdfast_net::{Identity, web};
use holdfast_plan::kubernetes::pvc;
use holdfast_plan::storage::{self, PvcSize, Wanted};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret, Service};

use crate::objects;

const PATIENCE: Duration = Duration::from_secs(3);

/// What the last status said.
pub fn last(status: &RepositoryStatus) -> Option<Disk> {
    let pressure = condition::is_true(&status.conditions, DISK_PRESSURE).then_some(Pressure::Data);
    let Room { capacity_bytes, used_bytes } = status.room?;
    Some(Disk { capacity: capacity_bytes, needed: used_bytes, pressure })
}

/// Asks the server, at its Service's own address: no name that a user could point elsewhere.
pub async fn measure(
    host: &str,
    service: &Service,
    secret: &Secret,
    last: Option<Disk>,
) -> Result<Disk> {
    let address = service
        .spec
        .as_ref()
        .and_then(|spec| spec.cluster_ip.as_deref())
        .unwrap_or_default()
        .parse()?;
    let entries = objects::secret_entries(secret);
    let identity = Identity::read(|key| entries.get(key).cloned().context("a key is missing"))?;
    let client = identity.client()?.resolve(host, SocketAddr::new(address, port::PEERS));
    let request = client.build()?.get(format!("https://{host}:{}{}", port::PEERS, Room::PATH));
    let Room { capacity_bytes: capacity, used_bytes: needed } =
        serde_json::from_value(web::json(request.timeout(PATIENCE)).await?)?;
    let pressure = storage::is_pressed(last.as_ref(), capacity, needed).then_some(Pressure::Data);
    let disk = Disk { capacity, needed, pressure };
    Ok(last.filter(|last| !storage::is_news(last, &disk)).unwrap_or(disk))
}

/// The spec's, or as much more as `growTo` allows and the content needs.
pub fn in_force(
    spec: &GrowingStorage,
    claim: &PersistentVolumeClaim,
    disk: Option<&Disk>,
) -> Result<Storage> {
    let Some(limit) = spec.grow_to.as_ref().map(Size::bytes).transpose()? else {
        return Ok(spec.volume.clone());
    };
    let wanted = Wanted { bytes: spec.volume.size.bytes()?, grow_to: Some(limit), class: None };
    // A growth that has been asked for stands, also while the server cannot be reached.
    let asked = pvc::requested(claim);
    let claim = PvcSize { asked, capacity: Some(asked), class: None, disk };
    Ok(spec.volume.sized(storage::size(wanted, &[claim]).bytes))
}

/// The condition DiskPressure.
pub fn verdict(disk: &Result<Disk>) -> Verdict {
    let Disk { capacity, needed, pressure } = match disk {
        Ok(disk) => disk,
        Err(error) => {
            return Verdict::no(
                Reason::Unmeasured,
                format!("the operator cannot ask its server: {error:#}"),
            );
        }
    };
    let (percent, size) = (storage::percent(*needed, *capacity), quantity::display(*capacity));
    let state = format!("about {percent}% of its {size} are in use");
    match pressure {
        None => Verdict::no(Reason::Room, state),
        Some(_) => Verdict::yes(
            Reason::NearlyFull,
            format!(
                "{state}: raise spec.volume.size or spec.volume.growTo, or have a schedule's retention keep less"
            ),
        ),
    }
}
