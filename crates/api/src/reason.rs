//! Every reason that a condition or an Event can give, with its meaning and its mend.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

/// What the manual says of a reason.
pub struct Entry {
    pub reason: Reason,
    pub topic: &'static str,
    pub meaning: &'static str,
    /// Empty where there is nothing to do.
    pub mend: &'static str,
}

macro_rules! reasons {
    ($($topic:literal { $($name:ident: $meaning:literal $(, $mend:literal)?;)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[doc = $meaning] $name,)*)*
        }

        impl Reason {
            pub const ALL: &[Entry] = &[$($(Entry {
                reason: Reason::$name,
                topic: $topic,
                meaning: $meaning,
                mend: concat!($($mend)?),
            },)*)*];

            pub fn name(self) -> &'static str {
                match self {
                    $($(Reason::$name => stringify!($name),)*)*
                }
            }
        }
    };
}

impl Reason {
    /// `None` for one that this build does not know.
    pub fn of(condition: &Condition) -> Option<Reason> {
        Reason::ALL.iter().map(|entry| entry.reason).find(|reason| reason.is_in(condition))
    }

    pub fn is_in(self, condition: &Condition) -> bool {
        condition.reason == self.name()
    }

    /// As a reason of Progressing: the database runs on, but a change to it is not applied.
    pub fn refuses_change(self) -> bool {
        use Reason::*;
        matches!(
            self,
            AccessRefused
                | ApplyFailed
                | CertificateRefused
                | CollationChanged
                | InvalidSpec
                | NameTaken
                | ParametersRefused
                | PasswordMissing
                | PodRefused
                | SourceRefused
                | StorageNotChanged
                | UpgradeFailed
                | UpgradeRefused
                | VersionRefused
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

reasons! {
    "Databases" {
        Serving: "The primary takes writes.";
        Healthy: "Every instance is ready.";
        Degraded: "An instance is not ready.",
            "See the message, which says what each one waits for.";
        Creating: "The first data is being created, restored or copied.";
        CreationFailed: "The first data could not be created or restored.",
            "Mend what the message names. It is tried again by itself.";
        Surveying: "A pod looks into a Repository, to decide where the first data comes from.";
        RestoreRefused: "The Repository or the Backup does not hold what `spec.restore` asks for.",
            "Correct `spec.restore`.";
        DataInRepository: "The Repository holds data of this database that the spec would pass over.",
            "Restore that data, or choose another name.";
        RepositoryUnreadable: "The pod could not look into the Repository.",
            "Mend the Repository or its Secrets.";
        ApplyingPasswords: "The primary has yet to apply a change of users or passwords.";
        WaitingForService: "The primary serves, and the Service has yet to lead to it.",
            "If this lasts, see whether Kubernetes' controller manager runs.";
        ChoosingPrimary: "A failover or a switchover is under way.",
            "If this lasts, see the message for the instance that it waits for.";
        NoPrimary: "No instance serves as the primary.",
            "See the message, which says what each one waits for.";
        TooFewReplicas: "Commits wait, because too few replicas can acknowledge them.",
            "Bring a replica back.";
        QuorumLost: "Too few of etcd's members run to elect a leader.",
            "Bring members back, or run `holdfast recover`.";
        QuotaFull: "etcd has filled its quota, and takes no writes.",
            "Delete keys, or raise `spec.storage.size`.";
        VolumesLost: "No volume holds the data.",
            "Run `holdfast restore --in-place`.";
        RecordUnreadable: "An entry of the ConfigMap `NAME-record` is damaged, or was written by a later release.",
            "Run the release that wrote it, or remove the damaged entry.";
        Hibernating: "The instances are stopping for `spec.hibernated`.";
        Hibernated: "Every instance has stopped, and the volumes are kept.",
            "Set `spec.hibernated` to false.";
        Paused: "`spec.paused` is set, or the consumers of a slot wait for an instance.",
            "Set `spec.paused` to false, or bring the instance back.";
    }
    "Durability" {
        Replicated: "Each commit is on more than one volume.";
        NoData: "The database has no data yet.";
        OneCopy: "Commits are on the primary's volume only.",
            "Add instances.";
        Async: "Commits wait for no replica.",
            "Change `spec.durability`.";
        SharedNode: "One node could hold every copy of a commit.",
            "Add a node.";
        VolumeMissing: "Commits count on a volume that is gone or out of reach.",
            "Bring its node back, or wait until it is rebuilt.";
        UnguardedCommits: "A client could be told of a commit that no replica has.",
            "Follow the message.";
        UncopiedData: "A server holds data that replicas or backups do not get.",
            "Follow the message.";
    }
    "Changes" {
        UpToDate: "Everything runs the current spec.";
        Starting: "An instance is starting.";
        RollingOut: "Pods are being replaced, one at a time.";
        ScalingDown: "An instance is being removed.";
        Spreading: "A replica is leaving a node that it shares.";
        Growing: "A volume is growing.";
        Rebuilding: "An instance is being rebuilt on a new volume.";
        WaitingForNode: "An instance has lost its node or its volume.",
            "Bring the node back, or wait for `spec.failover.rebuildAfter`.";
        WaitingForWindow: "A change waits for a maintenance window.",
            "Wait, or change `spec.maintenanceWindows`.";
        LastCopy: "A claim that holds the only copy is being deleted.",
            "Add an instance, so that the data can move.";
        InvalidSpec: "The spec cannot be used. If `Ready` has this reason, no pod is replaced meanwhile.",
            "Correct the field that the message names.";
        NameTaken: "Another object has a name that is needed.",
            "Delete that object, or choose another name.";
        ApplyFailed: "The API server refused a request, or did not answer. The operator tries again.",
            "Mend the quota, the policy or the webhook that the message names.";
        PodRefused: "The API server would refuse a new pod, so none is replaced.",
            "Correct `spec.podTemplate` or `spec.resources`, or mend the policy.";
        ParametersRefused: "The server refuses `spec.parameters`, and runs with the last good ones, or with none if it is new.",
            "Correct them.";
        VersionRefused: "The data cannot go to `spec.version`.",
            "Choose a version that the message allows.";
        CollationChanged: "The image may sort text in another order than the indexes have.",
            "Name a tag of the data's distribution, or set `spec.allowCollationChange`.";
        StorageNotChanged: "The volumes cannot follow `spec.storage`.",
            "Follow the message, or take the change back.";
        AccessRefused: "The server refuses part of the users, databases or teams.",
            "Correct what the message names.";
        PasswordMissing: "A user's password cannot be read from its Secret.",
            "Create or mend that Secret.";
        LoadingCertificates: "The instances are taking up new certificates.";
        WaitingForClients: "The CA is being replaced, and clients get time to read the new one.",
            "Wait, or shorten `spec.tls.overlap`.";
        CertificateRefused: "A certificate or a CA cannot be used.",
            "Mend the Secret that the message names.";
        AskingTeams: "The Teams API is being asked who is in a team.";
        TeamsUnavailable: "A team's members cannot be learnt, or cannot sign in.",
            "Follow the message.";
        StartingPooler: "A pooler's pods are starting.";
        PoolerFailing: "A pooler's pod does not run.",
            "Correct `spec.pooler` or `spec.readPooler`.";
    }
    "Upgrades and standbys" {
        Upgrading: "A major upgrade is being checked, backed up for or carried out.";
        UpgradeRefused: "The upgrade's check or its backup failed. Nothing has changed.",
            "Mend what the message names. The check is repeated by itself.";
        UpgradeFailed: "The conversion failed, and the old version serves again.",
            "Mend the cause, and set `spec.version` to the old one and then back.";
        Standby: "It follows a source, and takes no writes.",
            "Remove `spec.standby` to promote it.";
        Following: "The standby keeps up with its source.";
        Promoting: "The standby is becoming a primary.";
        SourceUnusable: "The source cannot be copied or followed.",
            "Mend what the message names.";
        SourceRefused: "The standby is a copy of another source than the spec names.",
            "Take the change back, or create another standby.";
    }
    "Logical replication slots" {
        Synced: "Every replica that could take over has each slot.";
        Copying: "A replica has no copy of a slot yet.",
            "Let the slot's consumer move on.";
        NotFailoverSlot: "A failover would lose a slot.",
            "Create it with the option `failover`.";
        VersionTooOld: "This version cannot copy slots to replicas.",
            "Upgrade to PostgreSQL 17 or later.";
        Invalidated: "The server no longer has the log for a slot.",
            "Drop the slot, and create it again.";
        SlotLost: "A change of primary has lost a slot.",
            "Create it again, and give its consumer a fresh copy.";
    }
    "Disks" {
        Room: "The volumes have room.";
        Data: "A volume is nearly full of data.",
            "Raise `spec.storage.size` or `spec.storage.growTo`.";
        Slot: "A volume is filling with log for a replication slot.",
            "Bring its reader back, or drop it.";
        Archive: "A volume is filling with log that is not archived.",
            "See the condition `Recoverable`.";
        Unapplied: "A replica's volume is filling with log that it has yet to apply.",
            "Write more slowly, or give it more room.";
        NearlyFull: "A `volume` repository is nearly full.",
            "Raise its size, or keep less.";
        Unmeasured: "The operator cannot ask a `volume` repository how full it is.",
            "Let it reach the repository's Service.";
    }
    "The archive" {
        Archiving: "The database can be restored to any time up to now.";
        InsideNamespace: "The archive works, but is on a volume that is destroyed with the namespace.",
            "Use a bucket.";
        NotArchived: "No log is archived.",
            "Set `spec.backup.repository`.";
        TakingBackup: "The archive waits for its first base backup.";
        WaitingForPrimary: "No primary runs that could tell what the archive holds.";
        ArchiveFailing: "Log or a base backup cannot be stored.",
            "Mend what the message names.";
        BackupDamaged: "The newest backup is damaged, or has failed its drill.",
            "Follow the message.";
    }
    "Repositories" {
        Checked: "The store has been tried, and works.";
        NotChecked: "Each database signs in as itself, so the store cannot be tried ahead.";
        Checking: "A pod is trying the store.";
        CheckFailed: "The store cannot be used.",
            "Mend what the message names.";
        SecretMissing: "A Secret that is named does not exist.",
            "Create it.";
        ServerNotReady: "The pod of a `volume` repository does not run yet.",
            "See the message.";
        ReadOnly: "The Repository is read-only.",
            "Name another.";
    }
    "Backups, schedules and restores" {
        Running: "The work is under way, or the snapshot controller runs.";
        Stored: "The backup is complete.";
        Failed: "The work has failed.",
            "Mend what the message names, and try again.";
        Queued: "It waits for its turn behind other backups or drills.",
            "Wait, or raise `--max-backups` or `--max-drills`.";
        WaitingForDatabase: "The database does not exist, or is not ready.",
            "See the database's status.";
        WaitingForRepository: "The Repository does not exist, or is not ready.",
            "See the Repository's status.";
        WaitingForClaim: "The claim does not exist, or has no volume yet.",
            "Create or bind it.";
        WaitingForBackup: "It waits for a Backup to exist or to finish.",
            "See that Backup's status.";
        WaitingForRestore: "It waits for a restore to finish.",
            "See that restore's status.";
        Drilling: "A drill is restoring the backup.";
        DrillPassed: "A drill has restored and checked the backup.";
        DrillFailed: "A drill could not restore the backup, or found damage. Nothing expires until one passes.",
            "Mend the cause, and take another backup.";
        Pruning: "A pod is removing what has expired or was deleted.";
        Pruned: "What had expired has been removed.";
        Confined: "An operator that is confined to namespaces keeps the stored backup when its Backup is deleted.",
            "Leave it to a schedule's retention.";
        Scheduled: "The next run can start on time.";
        Suspended: "The schedule takes no backups.",
            "Set `spec.suspend` to false.";
        SetUpFailed: "The schedule cannot make a Repository of its own.",
            "Mend the storage class or the quota, or name a Repository.";
        Restoring: "The new volumes are being restored and checked.";
        Switching: "The database is moving to the new volumes.";
        Switched: "The database takes writes on the new volumes.";
    }
    "The snapshot controller" {
        AsExpected: "Nothing needs attention.";
        InstallingCRDs: "The snapshot CRDs are being installed.";
        NoPod: "No pod of the controller is available.",
            "See the condition `Degraded`.";
        PodFailing: "A pod of the controller does not run.",
            "Mend what the message names.";
        NotAllowed: "The operator lacks the rights to run the controller.",
            "Run `holdfast install --manage-snapshot-controller`.";
        Unmanaged: "The operator changes nothing.",
            "Set `spec.managementState` to `Managed`.";
        Removed: "The controller has been removed, as the spec asks.";
        ProvidedByPlatform: "The cluster has a snapshot controller of its own.";
        SecondController: "Another workload looks like a snapshot controller.",
            "Delete it, or set `spec.managementState` to `Removed`.";
        NewerCRDs: "The snapshot CRDs are newer than Holdfast's, and are left alone.",
            "Upgrade Holdfast.";
        OldVersionStored: "A snapshot CRD may hold objects of an earlier version.",
            "Follow the message.";
    }
    "Older operators' manifests" {
        Served: "Holdfast acts on the manifest.";
        LeftAlone: "It has run under the older operator, and is not run again.";
        NotSelected: "`--serve-selector` no longer takes the manifest.",
            "Label it again.";
        OlderOperator: "The older operator's pods or claims still exist.",
            "Follow the hand-over in the guide to older operators.";
        Refused: "The manifest asks for something that Holdfast cannot do.",
            "Correct the field that the message names.";
        InvalidStore: "The store that an EtcdBackup names cannot be used.",
            "Correct it.";
        Honoured: "Every field means what it did.";
        FieldsChanged: "Some fields have changed in meaning.",
            "Read the message.";
        FieldsLeftOut: "Some fields have no effect.",
            "Read the message.";
        NoBackups: "Nothing backs the database up.",
            "Name a Repository.";
    }
    "Events only" {
        Failover: "Another instance took over from a primary that had failed.",
            "Find out why it failed.";
        Switchover: "Another instance took over as planned.";
        Resumed: "The same instance is the primary again, in a new epoch.";
        Promoted: "A standby has become a primary.";
        Upgraded: "The data has been converted to a new major version.";
        Certificates: "The CA or the instances' certificate has changed.";
        DiskPressure: "A volume has become nearly full.",
            "See the condition of that name.";
        BackupFailed: "A backup has failed.",
            "Mend what the message names.";
    }
}
