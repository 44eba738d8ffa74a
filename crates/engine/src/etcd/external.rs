//! Backing up an etcd that Holdfast does not run.

use std::cmp::Reverse;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use holdfast_net::Identity;
use holdfast_repo::{BackupWriter, Description, Meter};
use jiff::Timestamp;

use super::Client;
pub use super::backup::Snapshot;

const PATIENCE: Duration = Duration::from_secs(5);

/// The snapshot passes through `folder`.
pub async fn back_up(
    endpoints: &[String],
    identity: Option<&Identity>,
    folder: &Path,
    writer: &mut BackupWriter,
    for_drill: bool,
) -> Result<Description> {
    let (snapshot, client) = snapshot(endpoints, identity, folder, &writer.meter).await?;
    let description = snapshot.store(writer, for_drill.then_some(&client)).await?;
    // Its owner may restore it, which takes its revision back. So the later backup wins.
    Ok(Description { epoch: Timestamp::now().as_second().unsigned_abs(), ..description })
}

/// That of the member with the highest revision, or if that fails, of the next.
pub async fn snapshot(
    endpoints: &[String],
    identity: Option<&Identity>,
    folder: &Path,
    meter: &Meter,
) -> Result<(Snapshot, Client)> {
    let look = async |endpoint: &String| {
        let client = connect(endpoint, identity)?;
        let status = tokio::time::timeout(PATIENCE, client.status())
            .await
            .ok()
            .context("it does not answer")??;
        ensure!(!status.learner, "it is a learner");
        Ok((client, status))
    };
    let (mut members, mut troubles) = (Vec::new(), Vec::new());
    for (endpoint, answer) in endpoints.iter().zip(join_all(endpoints.iter().map(look)).await) {
        match answer {
            Ok((client, status)) => {
                let is_corrupt = status.is_corrupt();
                members.push((endpoint, client, status.header.unwrap_or_default(), is_corrupt))
            }
            Err(error) => troubles.push(format!("{endpoint}: {error:#}")),
        }
    }
    if let Some(pair) = members.windows(2).find(|pair| pair[0].2.cluster_id != pair[1].2.cluster_id)
    {
        bail!(
            "{} and {} are members of different clusters: name the endpoints of one",
            pair[0].0,
            pair[1].0
        );
    }
    members.sort_by_key(|(.., header, is_corrupt)| (*is_corrupt, Reverse(header.revision)));
    for (endpoint, client, ..) in members {
        match Snapshot::fetch(&client, folder, meter).await {
            Ok(snapshot) => return Ok((snapshot, client)),
            Err(error) => troubles.push(format!("{endpoint}: {error:#}")),
        }
    }
    bail!("no member gave a snapshot. {}", troubles.join("; "))
}

/// `endpoint` is such as `https://10.0.0.1:2379`.
pub fn connect(endpoint: &str, identity: Option<&Identity>) -> Result<Client> {
    const MALFORMED: &str = "it is not a URL such as https://10.0.0.1:2379";
    let (scheme, address) = endpoint.trim_end_matches('/').split_once("://").context(MALFORMED)?;
    let (host, port) = address.rsplit_once(':').context(MALFORMED)?;
    let tls = match (scheme, identity) {
        ("https", Some(identity)) => Some(identity.client_tls()?),
        ("https", None) => bail!("https needs certificates: name a Secret in tlsSecret"),
        ("http", None) => None,
        ("http", Some(_)) => bail!("http would not use tlsSecret: write https, or remove that"),
        _ => bail!(MALFORMED),
    };
    Client::tcp(host.trim_matches(['[', ']']), port.parse().context(MALFORMED)?, tls)
}
