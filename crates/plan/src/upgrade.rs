//! What an agent does while its image, its volume and the record are not all of one major version.
//!
//! One write of the record decides an upgrade. Until then the primary's volume holds both versions,
//! and the replicas' are untouched.

use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Epoch, Member, Quorum, Record, Switch};
use serde::{Deserialize, Serialize};

/// How far the primary's volume is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Converting,
    /// A write of the record may be on its way.
    Converted,
}

#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub me: Member,
    /// The major versions of the image and of the volume's data, and the one that is asked for.
    pub image: u32,
    pub held: Option<u32>,
    pub ordered: Option<u32>,
    pub phase: Option<Phase>,
    /// The last epoch that this volume began as the primary, if it is whole.
    pub led: Option<Epoch>,
    /// The newest record, and whether the API server has just confirmed it.
    pub record: &'a Record,
    pub is_current: bool,
    /// This agent has tried to convert the data.
    pub has_tried: bool,
    /// The record has changed since this agent started, so no earlier agent's write can land.
    pub is_fenced: bool,
    /// The recorded primary runs, and no other replica is being rebuilt or comes first.
    pub has_its_turn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// All agree.
    Rest,
    /// The pod has the wrong image for the record.
    WaitForPod,
    WaitForPrimary,
    WaitForApiServer,
    Convert,
    /// An earlier agent was stopped halfway, as this one might be again.
    GiveUp,
    Commit,
    /// Put the converted data in the place of the old.
    Finish,
    /// Write the record again, unchanged.
    Fence,
    /// Drop the converted data.
    Revert,
    /// Empty a replica's volume.
    Rebuild,
}

pub fn next(view: &View) -> Step {
    let (record, major) = (view.record, view.record.major.unwrap_or(view.image));
    let is_primary = record.primary == view.me && record.election.is_none();
    if major != view.image {
        let may_convert = major < view.image
            && view.ordered == Some(view.image)
            && is_primary
            && view.led == Some(record.epoch);
        return match view.phase {
            _ if !may_convert => Step::WaitForPod,
            _ if !view.is_current => Step::WaitForApiServer,
            Some(Phase::Converted) => Step::Commit,
            _ if view.has_tried => Step::WaitForPod,
            Some(Phase::Converting) => Step::GiveUp,
            None => Step::Convert,
        };
    }
    match (view.held.is_some_and(|held| held < major), view.phase) {
        (false, None) => Step::Rest,
        (false, Some(Phase::Converted)) if !view.is_current => Step::WaitForApiServer,
        (false, Some(Phase::Converted)) if !view.is_fenced => Step::Fence,
        (false, Some(_)) => Step::Revert,
        (true, Some(Phase::Converted)) if record.primary == view.me => Step::Finish,
        (true, _) if view.has_its_turn => Step::Rebuild,
        (true, _) => Step::WaitForPrimary,
    }
}

/// The record of the converted data. No replica has that yet, and it is archived as `lineage`.
pub fn committed(record: &Record, major: u32, mode: Mode, lineage: String) -> Record {
    let parents = vec![record.archive_lineage().to_owned()];
    Record {
        major: Some(major),
        unanalyzed: true,
        epoch: record.epoch.saturating_add(1),
        quorums: vec![Quorum { voters: Vec::new(), acks: usize::from(mode == Mode::Strict) }],
        switch: Some(Switch { lineage, parents, unused_archive: None }),
        succession: None,
        ..record.successor()
    }
}

#[cfg(test)]
mod tests {
    use holdfast_api::protocol::record::{Cause, Election};

    use super::*;
    use crate::founding::first_record;

    const PRIMARY: Member = Member { ordinal: 1, nonce: 7 };
    const REPLICA: Member = Member { ordinal: 2, nonce: 7 };

    fn old() -> Record {
        let first = first_record(PRIMARY, 4, Mode::Strict, "l".into(), Default::default());
        Record { major: Some(17), ..first }
    }

    fn view(record: &Record) -> View<'_> {
        View {
            me: PRIMARY,
            image: 18,
            held: Some(17),
            ordered: Some(18),
            phase: None,
            led: Some(4),
            record,
            is_current: true,
            has_tried: false,
            is_fenced: false,
            has_its_turn: false,
        }
    }

    #[test]
    fn only_the_undisputed_primary_converts_and_commits() {
        let (record, converted) = (old(), Some(Phase::Converted));
        assert_eq!(next(&view(&record)), Step::Convert);
        assert_eq!(next(&View { phase: converted, ..view(&record) }), Step::Commit);

        let election = Some(Election { epoch: 5, cause: Cause::Silent, prefer: None });
        let (electing, later) = (Record { election, ..old() }, Record { epoch: 5, ..old() });
        for view in [
            View { me: REPLICA, ..view(&record) },
            View { ordered: None, ..view(&record) },
            View { led: None, ..view(&record) },
            view(&electing),
            view(&later),
        ] {
            for phase in [None, converted] {
                assert_eq!(next(&View { phase, ..view }), Step::WaitForPod, "{view:?}");
            }
        }
    }

    #[test]
    fn a_conversion_is_tried_once() {
        let record = old();
        let halfway = View { phase: Some(Phase::Converting), ..view(&record) };
        assert_eq!(next(&halfway), Step::GiveUp);
        assert_eq!(next(&View { has_tried: true, ..halfway }), Step::WaitForPod);
    }

    #[test]
    fn the_old_version_goes_back_only_once_no_commit_can_land() {
        let record = old();
        let back = View { image: 17, phase: Some(Phase::Converted), ..view(&record) };
        assert_eq!(next(&View { is_current: false, ..back }), Step::WaitForApiServer);
        assert_eq!(next(&back), Step::Fence);
        assert_eq!(next(&View { is_fenced: true, ..back }), Step::Revert);
        assert_eq!(next(&View { phase: Some(Phase::Converting), ..back }), Step::Revert);
        assert_eq!(next(&View { phase: None, ..back }), Step::Rest);

        let landed = committed(&record, 18, Mode::Strict, "m".into());
        assert_eq!(next(&View { record: &landed, is_fenced: true, ..back }), Step::WaitForPod);
    }

    #[test]
    fn after_the_commit_a_replica_keeps_its_data_until_its_turn() {
        let record = committed(&old(), 18, Mode::Strict, "m".into());
        assert_eq!((record.epoch, record.archive_lineage(), record.quorum().acks), (5, "m", 1));
        assert_eq!(next(&View { phase: Some(Phase::Converted), ..view(&record) }), Step::Finish);

        let replica = View { me: REPLICA, ordered: None, ..view(&record) };
        assert_eq!(next(&replica), Step::WaitForPrimary);
        assert_eq!(next(&View { has_its_turn: true, ..replica }), Step::Rebuild);
        assert_eq!(next(&View { held: Some(18), ..replica }), Step::Rest);
    }
}
