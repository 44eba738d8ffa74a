//! The server's command line.

use std::path::{Path, PathBuf};

use holdfast_api::database::etcd::{Release, TlsMode};
use holdfast_api::names::{Names, path};
use holdfast_api::protocol::record::Ordinal;
use holdfast_net::Identity;

use super::{PEER_PORT, PORT};
use crate::{Settings, Site};

/// The agent's own way in, with TLS whatever the clients use: that is how etcd knows it as root.
pub const AGENT_PORT: u16 = 2378;
pub const SOCKET: &str = "etcd.sock";
/// The authorities that may sign a client's certificate.
pub const CLIENT_AUTHORITIES: &str = "clients.crt";
/// The default quota is this part of the volume, which also holds the log, and a second copy of the
/// data during a backup or a defragmentation.
pub const QUOTA_SHARE: u64 = 4;
pub const QUOTA: &str = "quota-backend-bytes";
/// What etcd takes a quota of 0 for, and the largest that it recommends.
const ETCDS_QUOTA: u64 = 2 << 30;
const LARGEST_QUOTA: u64 = 8 << 30;

/// Where a member is. A copy that nothing may reach has no site.
pub struct Place {
    pub site: Option<Site>,
    pub run: PathBuf,
}

impl Place {
    pub fn tls(&self) -> TlsMode {
        self.site.as_ref().map_or(TlsMode::Generated, |site| site.tls)
    }

    fn own(&self) -> Ordinal {
        self.site.as_ref().map_or(1, |site| site.ordinal)
    }

    fn name(&self, ordinal: Ordinal) -> String {
        Names(self.site.as_ref().map_or("copy", |site| &site.database)).instance(ordinal)
    }

    fn host(&self, ordinal: Ordinal) -> String {
        self.site.as_ref().map_or("127.0.0.1".into(), |site| {
            format!(
                "{}.{}.{}.svc",
                self.name(ordinal),
                Names(&site.database).peer_service(),
                site.namespace
            )
        })
    }

    pub fn peer_url(&self, ordinal: Ordinal) -> String {
        format!("https://{}:{PEER_PORT}", self.host(ordinal))
    }

    pub fn ordinal_of(&self, peer_url: &str) -> Option<Ordinal> {
        let (name, _) = peer_url.strip_prefix("https://")?.split_once('.')?;
        let ordinal = Names(&self.site.as_ref()?.database).ordinal(name)?;
        (self.peer_url(ordinal) == peer_url).then_some(ordinal)
    }

    /// Who it is, among `members`. The server and `etcdutl` both take these.
    pub fn identity_flags(&self, members: &[Ordinal]) -> [String; 3] {
        let own = self.own();
        let all = members.iter().copied().filter(|ordinal| *ordinal != own).chain([own]);
        let all: Vec<_> =
            all.map(|one| format!("{}={}", self.name(one), self.peer_url(one))).collect();
        [
            format!("--name={}", self.name(own)),
            format!("--initial-advertise-peer-urls={}", self.peer_url(own)),
            format!("--initial-cluster={}", all.join(",")),
        ]
    }

    /// All that is the same at each start, so that a difference means a restart.
    pub fn flags(&self, settings: &Settings, release: Release) -> Vec<String> {
        let listen = if self.site.is_some() { "0.0.0.0" } else { "127.0.0.1" };
        let (scheme, server_tls) = match self.tls() {
            TlsMode::Generated => ("https", &*self.run),
            TlsMode::Provided => ("https", Path::new(path::SERVER_TLS)),
            TlsMode::None => ("http", &*self.run),
        };
        let (run, [_, certificate, key]) = (self.run.display(), Identity::files(server_tls));
        // A pod's address is in no certificate, and its name in DNS may be late.
        let graduated = if release.minor < 6 { "experimental-" } else { "" };
        let mut flags = vec![
            format!(
                "--listen-client-urls={scheme}://{listen}:{PORT},https://127.0.0.1:{AGENT_PORT},unix://{run}/{SOCKET}"
            ),
            format!("--advertise-client-urls={scheme}://{}:{PORT}", self.host(self.own())),
            format!("--cert-file={}", certificate.display()),
            format!("--key-file={}", key.display()),
            format!("--trusted-ca-file={run}/{CLIENT_AUTHORITIES}"),
            "--client-cert-auth".into(),
            format!("--listen-peer-urls=https://{listen}:{PEER_PORT}"),
            format!("--peer-cert-file={run}/tls.crt"),
            format!("--peer-key-file={run}/tls.key"),
            format!("--peer-trusted-ca-file={run}/ca.crt"),
            "--peer-client-cert-auth".into(),
            format!("--peer-cert-allowed-cn={}", super::ROOT),
            format!("--{graduated}peer-skip-client-san-verification"),
            // etcd's own check admits no learner while any member is down. The planner has another.
            "--strict-reconfig-check=false".into(),
            format!("--{QUOTA}={}", default_quota(settings)),
            // The log since the last snapshot is kept, and must fit the volume even with large values.
            format!("--snapshot-count={}", (settings.volume_bytes >> 21).clamp(250, 10_000)),
            "--max-wals=2".into(),
        ];
        flags.extend(settings.parameters.iter().map(|(name, value)| format!("--{name}={value}")));
        flags
    }
}

fn default_quota(settings: &Settings) -> u64 {
    (settings.volume_bytes / QUOTA_SHARE).min(LARGEST_QUOTA) >> 20 << 20
}

pub fn quota(settings: &Settings) -> u64 {
    match settings.parameters.get(QUOTA).map(|text| text.parse::<i64>()) {
        None => default_quota(settings),
        Some(Ok(0)) => ETCDS_QUOTA,
        // A negative one turns the quota off.
        Some(bytes) => bytes.ok().and_then(|bytes| bytes.try_into().ok()).unwrap_or(u64::MAX),
    }
}

/// The entry of `feature-gates` that turns on one of the server's own checks for corruption.
pub fn corruption_check(gates: &str) -> Option<&str> {
    let mut entries = gates.split(',').filter_map(|entry| entry.split_once('='));
    let turns_on = |(name, value): &(&str, &str)| {
        ["AllAlpha", "CompactHashCheck", "InitialCorruptCheck"].contains(&name.trim())
            && value.trim().starts_with(['t', 'T', '1'])
    };
    entries.find(turns_on).map(|(name, _)| name.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place() -> Place {
        let site = Site {
            namespace: "shop".into(),
            database: "kv".into(),
            primary_host: String::new(),
            ordinal: 2,
            address: [127, 0, 0, 1].into(),
            tls: TlsMode::None,
        };
        Place { site: Some(site), run: "/run".into() }
    }

    #[test]
    fn each_release_gets_the_flags_by_its_own_names() {
        let flags = |minor| place().flags(&Settings::default(), Release::new(minor, 0));
        assert!(flags(5).contains(&"--experimental-peer-skip-client-san-verification".into()));
        assert!(flags(6).contains(&"--peer-skip-client-san-verification".into()));
        assert!(!flags(6).iter().any(|flag| flag.contains("experimental")));
    }

    #[test]
    fn only_its_own_members_have_an_ordinal() {
        let urls =
            [&place().peer_url(12), "https://kv-1.kv-peers.other.svc:2380", "http://10.0.0.1:2380"];
        assert_eq!(urls.map(|url| place().ordinal_of(url)), [Some(12), None, None]);
    }

    #[test]
    fn a_check_for_corruption_is_found_only_where_it_is_turned_on() {
        let gates = ["A=true, AllAlpha=True", "CompactHashCheck=1", "CompactHashCheck=false", ""];
        assert_eq!(
            gates.map(corruption_check),
            [Some("AllAlpha"), Some("CompactHashCheck"), None, None]
        );
    }
}
