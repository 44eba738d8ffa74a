//! The steps of a member that is not the primary.

use holdfast_api::record::Record;

use super::{Role, Step, View, Volume, Wait, election};

pub(super) fn follow(view: &View, record: &Record) -> Step {
    if let Some(claim) = election::depose(view, record) {
        return claim;
    }
    let following = view.me.role == Role::Following(record.epoch);
    let sealed = match view.me.role {
        Role::Sealed { epoch, end } if epoch == record.epoch => Some(end),
        _ => None,
    };
    // A log is given up only once a later epoch, which holds all its acknowledged writes, is on
    // enough other volumes.
    let established = record.established == record.epoch;
    // The epoch may never be established without this very volume, as with two instances under Strict.
    let quorum = record.quorum();
    let indispensable =
        quorum.voters.contains(&view.me.member) && quorum.voters.len() <= quorum.acks;
    let hopeless = view.stranded && (established || indispensable) && view.leader().is_some();
    if view.me.volume == Volume::Whole && !following && sealed.is_none() && !hopeless {
        return Step::Seal(record.epoch);
    }
    let Some(leader) = view.leader() else { return Step::Wait(election::missing(view, record)) };

    // A stranded replica can acknowledge nothing, and neither can a diverged one. But that one has
    // all that the primary began with, so two copies remain while the stranded one is cloned.
    let has_a_double = leader.forks.last().is_some_and(|fork| {
        view.peers.iter().any(|peer| {
            let ahead = matches!(peer.role, Role::Sealed { end, .. } if end.epoch == fork.epoch && end > *fork);
            ahead && peer.volume == Volume::Whole && record.is_voter(peer.member)
        })
    });
    match (view.me.volume, sealed) {
        (Volume::Empty, _) => Step::Clone,
        (Volume::Whole, Some(end)) if leader.continues(end) => Step::Follow,
        (Volume::Whole, Some(end))
            if established || indispensable || record.established > end.epoch =>
        {
            Step::Rewind
        }
        (Volume::Whole, Some(_)) => Step::Wait(Wait::Marker(record.primary.ordinal)),
        (Volume::Whole, None)
            if view.stranded && (established || indispensable || has_a_double) =>
        {
            Step::Wipe
        }
        (Volume::Whole, None) => Step::Rest,
        (Volume::Copied(epoch), _) if epoch == record.epoch && !view.stranded => {
            if following {
                Step::Rest
            } else {
                Step::Follow
            }
        }
        (Volume::Copied(_) | Volume::Torn, _) => Step::Wipe,
        (Volume::Standby, _) => Step::Join,
        (Volume::Foreign, _) => Step::Wait(Wait::ForeignVolume),
    }
}
