//! The names, labels, paths and ports that the operator, the agents and users agree on.

use crate::protocol::record::Ordinal;

pub mod label {
    pub const DATABASE: &str = "holdfast.dev/database";
    pub const REPOSITORY: &str = "holdfast.dev/repository";
    pub const SCHEDULE: &str = "holdfast.dev/schedule";
    /// The UID of the Backup that a pod works for, since its name may be too long for a label.
    pub const BACKUP: &str = "holdfast.dev/backup";
    pub const KIND: &str = "holdfast.dev/kind";
    /// The name of the pod.
    pub const INSTANCE: &str = "holdfast.dev/instance";
    /// `primary` or `replica`.
    pub const ROLE: &str = "holdfast.dev/role";
    /// On an etcd member's pod: the database whose volumes it runs on.
    pub const PEERS: &str = "holdfast.dev/peers";
    /// On a pooler's pod: the name of its Deployment and its Service.
    pub const POOLER: &str = "holdfast.dev/pooler";
    /// On what an older operator's manifest has become: that one's kind, and a short form of its name.
    pub const MANIFEST_KIND: &str = "holdfast.dev/manifest-kind";
    pub const MANIFEST: &str = "holdfast.dev/manifest";
    /// On a claim that an in-place restore has set aside.
    pub const KEPT: &str = "holdfast.dev/kept";
}

pub mod annotation {
    /// On `NAME-rw`: the lineage and the epoch of the primary that it selects.
    pub const LINEAGE: &str = "holdfast.dev/lineage";
    pub const EPOCH: &str = "holdfast.dev/epoch";
    /// A fingerprint of what the operator last asked an object to be.
    pub const REVISION: &str = "holdfast.dev/revision";
    /// On a pod: the image as the spec names it, before its tag was resolved.
    pub const IMAGE: &str = "holdfast.dev/image";
    /// On a VolumeSnapshot: what it is a backup of.
    pub const BACKUP: &str = "holdfast.dev/backup";
    /// On a Backup that takes none: the ID of the stored backup that it is there to drill.
    pub const ADOPTS: &str = "holdfast.dev/adopts";
    /// On a claim: the ID of the backup whose snapshot it was made from.
    pub const SNAPSHOT: &str = "holdfast.dev/snapshot";
    /// On a database that prepares another's new volumes: the name of the first of those.
    pub const PREPARES: &str = "holdfast.dev/prepares";
    /// On a database: any new value asks for new pods. On a pod: the value that it was made under.
    pub const RESTART: &str = "holdfast.dev/restart";
    /// On a pod: the names of the labels that `spec.roleLabels` has given it.
    pub const ROLE_LABELS: &str = "holdfast.dev/role-labels";
    /// On a claim: the size that Holdfast last asked for. Someone else may have raised it.
    pub const SIZE: &str = "holdfast.dev/size";
    /// On a claim that stands by while the others are replaced.
    pub const TEMPORARY: &str = "holdfast.dev/temporary";
    /// On `NAME-tls`: when its authorities or its own certificate last changed.
    /// On a user's Secret: when its password was last rotated.
    pub const CHANGED_AT: &str = "holdfast.dev/changed-at";
}

/// Keys of the ConfigMap `NAME-record`.
pub mod key {
    use super::Ordinal;

    pub const RECORD: &str = "record";
    /// The record's generation, on which writes compare and swap. `0` while there is no record.
    pub const GENERATION: &str = "generation";
    pub const REQUEST: &str = "request";
    /// The instance that may create the database. It is removed with the first record.
    pub const FOUNDER: &str = "founder";
    /// The UID of the resource for which the data was created.
    pub const CREATED_FOR: &str = "createdFor";
    pub const IMAGE: &str = "image";
    /// The spec's image, once it has been found to sort text differently.
    pub const REFUSED_IMAGE: &str = "refusedImage";
    /// Where the first data comes from, once a repository has been consulted.
    pub const DECISION: &str = "decision";
    /// No volume waits for that any more. Agents cannot remove this, and so never get its Secrets again.
    pub const BOOTSTRAPPED: &str = "seeded";
    pub const STANDBY: &str = "standby";
    pub const UPGRADE: &str = "upgrade";
    pub const VOLUMES: &str = "volumes";
    /// The UID of the Restore that last switched the volumes.
    pub const SWITCHED_BY: &str = "switchedBy";
    /// Changes when something has been removed from a repository, which the primary then lists afresh.
    pub const PRUNED: &str = "pruned";
    /// The moves of replicas off a shared node that have yet to lead anywhere.
    pub const MOVES: &str = "moves";
    /// The replica that is to have no vote, since its volume is about to be given up.
    pub const VACATING: &str = "vacating";
    /// The primary's logical replication slots, and those that a change of primary has lost.
    pub const SLOTS: &str = "slots";
    pub const KEPT_PREFIX: &str = "kept-";
    pub const REPORT_PREFIX: &str = "report-";
    /// The one key of the ConfigMap `NAME-config`.
    pub const CONFIG: &str = "config";

    pub fn kept(first: Ordinal) -> String {
        format!("{KEPT_PREFIX}{first}")
    }

    pub fn report(ordinal: Ordinal) -> String {
        format!("{REPORT_PREFIX}{ordinal}")
    }
}

/// Mount points in Holdfast's pods.
pub mod path {
    /// What an agent keeps on its volume, beside the database's files.
    pub const STATE_FILE: &str = "holdfast.json";
    pub const VOLUME: &str = "/data";
    pub const PROGRAMS: &str = "/holdfast-bin";
    /// The last major version's server, for an upgrade.
    pub const OLD_SERVER: &str = "/holdfast-bin/old";
    pub const TLS: &str = "/holdfast-tls";
    /// The certificate that the user provides for the server.
    pub const SERVER_TLS: &str = "/holdfast-server-tls";
    /// Sockets and generated configuration. It lives as long as the pod.
    pub const RUN: &str = "/holdfast-run";
    /// Has a folder for each of a Repository's Secrets, by its name.
    pub const SECRETS: &str = "/holdfast-secrets";
    /// What a pod writes here becomes its termination message.
    pub const ANSWER: &str = "/dev/termination-log";
}

pub mod port {
    /// Heartbeats between agents, and a `volume` repository. Both need mutual TLS.
    pub const PEERS: u16 = 8470;
    /// Probes and metrics, which hand out no data.
    pub const PROBES: u16 = 8471;
    /// On loopback: where PostgreSQL asks its agent about a token.
    pub const TOKENS: u16 = 8472;
}

pub const CONTAINER: &str = "database";
/// The init container that copies the agent into a pod.
pub const INSTALLER: &str = "agent";
/// On a Backup whose stored data is deleted with it.
pub const FINALIZER: &str = "holdfast.dev/stored-backup";

/// The names of one database's objects.
#[derive(Clone, Copy, Debug)]
pub struct Names<'a>(pub &'a str);

impl Names<'_> {
    /// A pod, and its volume claim.
    pub fn instance(self, ordinal: Ordinal) -> String {
        format!("{}-{ordinal}", self.0)
    }

    pub fn ordinal(self, instance: &str) -> Option<Ordinal> {
        let ordinal = instance.strip_prefix(self.0)?.strip_prefix('-')?.parse().ok()?;
        (self.instance(ordinal) == instance).then_some(ordinal)
    }

    pub fn write_service(self) -> String {
        format!("{}-rw", self.0)
    }

    pub fn read_service(self) -> String {
        format!("{}-ro", self.0)
    }

    /// The pooler of the primary, and that of the replicas.
    pub fn poolers(self) -> [String; 2] {
        ["pooler", "pooler-ro"].map(|suffix| format!("{}-{suffix}", self.0))
    }

    pub fn client_service(self) -> String {
        format!("{}-client", self.0)
    }

    /// The headless Service that gives etcd's members their names.
    pub fn peer_service(self) -> String {
        format!("{}-peers", self.0)
    }

    pub fn app_secret(self) -> String {
        format!("{}-app", self.0)
    }

    /// The Secret of one of its users. A name that no object can have is told apart by a hash.
    pub fn login_secret(self, user: &str) -> String {
        let dashed = user.replace('_', "-");
        let fits = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-');
        if user == crate::database::access::APP {
            return self.app_secret();
        }
        if dashed.chars().all(fits) && !dashed.is_empty() && !dashed.ends_with('-') {
            return format!("{}-user-{dashed}", self.0);
        }
        let lowered = dashed.to_ascii_lowercase();
        let words = lowered
            .split(|letter: char| !letter.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty());
        let stem = Vec::from_iter([self.0, "user"].into_iter().chain(words)).join("-");
        format!("{stem}.{:.8}", crate::fingerprint(user))
    }

    pub fn authority_secret(self) -> String {
        format!("{}-ca", self.0)
    }

    pub fn tls_secret(self) -> String {
        format!("{}-tls", self.0)
    }

    pub fn record(self) -> String {
        format!("{}-record", self.0)
    }

    /// The pods that look at its source, and at its own archive, before it is created.
    pub fn bootstrap_pods(self) -> [String; 2] {
        ["source", "archive"].map(|what| format!("{}-{what}-survey", self.0))
    }

    /// The pod that checks an upgrade.
    pub fn upgrade_check(self) -> String {
        format!("{}-upgrade-check", self.0)
    }

    /// The Repository that a schedule makes where none is named. Its name has 40 characters at most.
    pub fn own_repository(self) -> String {
        match self.0.len() {
            ..=32 => format!("{}-backups", self.0),
            _ => format!("{:.26}{:.6}-backups", self.0, crate::fingerprint(self.0)),
        }
    }

    pub fn config(self) -> String {
        format!("{}-config", self.0)
    }
}

/// The name of every object that serves a `volume` repository.
pub fn repository_server(repository: &str) -> String {
    format!("{repository}-repository")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_user_has_a_secret_of_its_own() {
        let secrets =
            ["shop_owner", "O'Neil $x", "ö", "a_"].map(|user| Names("db").login_secret(user));
        assert_eq!(
            secrets,
            [
                "db-user-shop-owner",
                "db-user-o-neil-x.79020380",
                "db-user.6dbd11fd",
                "db-user-a.571fb0e3"
            ]
        );
    }

    #[test]
    fn only_a_databases_own_instances_have_an_ordinal() {
        let found = ["db-2", "db-02", "db-+2", "db-1-1", "db2", "other-2"]
            .map(|pod| Names("db").ordinal(pod));
        assert_eq!(found, [Some(2), None, None, None, None, None]);
    }

    #[test]
    fn fuzzed_users_get_a_secret_whose_name_is_valid() {
        holdfast_fuzz::text(&["shop_owner", "O'Neil $x"], |user| {
            let is_label = |label: &str| {
                label.chars().all(|letter| matches!(letter, 'a'..='z' | '0'..='9' | '-'))
                    && !label.is_empty()
                    && label.trim_matches('-') == label
            };
            assert!(Names("db").login_secret(user).split('.').all(is_label));
            Some(())
        });
    }
}
