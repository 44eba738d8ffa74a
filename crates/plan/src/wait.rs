//! The reasons for which an agent waits, in the words that status shows.

use holdfast_api::names::Names;
use holdfast_api::protocol::record::Ordinal;

#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    ApiServer,
    Founder,
    Bootstrap,
    Source,
    ForeignVolume,
    DamagedVolume,
    /// The record is lost, and these instances may have mirrored a newer one.
    Mirrors(Vec<Ordinal>),
    Primary(Ordinal),
    /// No replica is known to have every acknowledged write without one of these instances.
    Votes(Vec<Ordinal>),
    /// The volume may hold writes that nobody else has yet.
    Marker(Ordinal),
    /// The primary serves on, until one of these could take over without a long pause.
    Successor(Vec<Ordinal>),
    Isolated,
    Server,
    Collation,

    // Those of etcd.
    Leader,
    /// A leader needs one of these instances.
    Quorum(Vec<Ordinal>),
    Admission,
    Removal,
    Removed,
    /// A recovery has yet to hear what these instances hold.
    Survivors(Vec<Ordinal>),
    NoSurvivor,
    Refounder(Ordinal),
}

impl Wait {
    pub fn explain(&self, names: Names) -> String {
        let list = |ordinals: &[Ordinal]| {
            ordinals
                .iter()
                .map(|ordinal| names.instance(*ordinal))
                .collect::<Vec<_>>()
                .join(" and ")
        };
        let force =
            format!("If they are gone for good, run `holdfast switchover {} --force`", names.0);
        match self {
            Wait::ApiServer => "waiting for the API server".into(),
            Wait::Founder => "waiting for the first instance to create the database".into(),
            Wait::Bootstrap => "waiting to be told where the first data comes from".into(),
            Wait::Source => {
                "the volume holds a standby's copy: set spec.standby to its source".into()
            }
            Wait::ForeignVolume => {
                "the volume holds another database's data, and is left untouched: \
                                    delete its claim to rebuild the instance"
                    .into()
            }
            Wait::DamagedVolume => {
                "its volume has lost part of its log, so another instance must take over".into()
            }
            Wait::Mirrors(silent) => format!(
                "the record is missing or outdated, and putting it back needs the volumes of {}. {force}",
                list(silent)
            ),
            Wait::Primary(primary) => {
                format!("waiting for the primary {}", names.instance(*primary))
            }
            Wait::Votes(missing) => format!(
                "no failover is safe: acknowledged writes may be only on the volumes of {}. {force}",
                list(missing)
            ),
            Wait::Marker(primary) => format!(
                "its log has diverged, and is kept until another replica acknowledges {}",
                names.instance(*primary)
            ),
            Wait::Successor(behind) => format!(
                "primary, and serves on until its successor has nearly caught up, which {} {} not",
                list(behind),
                if behind.len() == 1 { "has" } else { "have" }
            ),
            Wait::Isolated => {
                "stopped, since it reaches neither the API server nor enough of its peers".into()
            }
            Wait::Server => "waiting for its server to answer".into(),
            Wait::Collation => {
                "closed, since its image sorts text in another order than the indexes have: \
                 go back to the last image, or set spec.allowCollationChange and rebuild them"
                    .into()
            }
            Wait::Leader => "waiting for a leader".into(),
            Wait::Quorum(missing) => format!(
                "there is no quorum without the members {}. If they are gone for good, run `holdfast recover {}`",
                list(missing),
                names.0
            ),
            Wait::Admission => "waiting for the leader to admit it as a learner".into(),
            Wait::Removal => "its data cannot be used, so it waits to be replaced".into(),
            Wait::Removed => "it has left the cluster".into(),
            Wait::Survivors(silent) => {
                format!("recovering: waiting to hear what {} holds", list(silent))
            }
            Wait::NoSurvivor => format!(
                "no volume holds the data: restore it with `holdfast restore {} --in-place`",
                names.0
            ),
            Wait::Refounder(chosen) => {
                format!("recovering: {} is making a new cluster", names.instance(*chosen))
            }
        }
    }
}
