//! The steps of a member that is not the primary.

use holdfast_api::protocol::record::{Position, Record};

use super::{Beat, Lead, Role, Step, Stored, View, Volume, Wait, election, isolation};

pub(super) fn follow(view: &View, record: &Record) -> Step {
    if let Some(claim) = election::depose(view, record) {
        return claim;
    }
    if isolation::of_replica(view, record) {
        return if view.me.role == Role::Stopped {
            Step::Wait(Wait::Isolated)
        } else {
            Step::Close
        };
    }
    let following = view.me.role == Role::Following(record.epoch);
    let sealed = match view.me.role {
        Role::Sealed { epoch, end } if epoch == record.epoch => Some(end),
        _ => None,
    };
    // A log is given up once a later epoch, which holds all its acknowledged writes, is on enough
    // other volumes, or else if the epoch cannot get there without this very volume.
    let may_give_up = view.leader().is_some_and(|leader| {
        record.established == record.epoch || is_needed(view, record, leader)
    });
    // An emptied volume is another member, and the primary needs its voters to put back a lost record.
    let hopeless = view.me.stranded && may_give_up && view.stored == Stored::Current;
    if view.me.volume == Volume::Whole && !following && sealed.is_none() && !hopeless {
        return Step::Seal(record.epoch);
    }
    let Some(leader) = view.leader() else { return Step::Wait(election::missing(view, record)) };

    match (view.me.volume, sealed) {
        (Volume::Empty, _) => Step::Clone,
        (Volume::Whole, Some(end)) if leader.continues(end) => Step::Follow,
        (Volume::Whole, Some(end)) if may_give_up || record.established > end.epoch => Step::Rewind,
        (Volume::Whole, Some(_)) => Step::Wait(Wait::Marker(record.primary.ordinal)),
        (Volume::Whole, None) if hopeless => Step::Wipe,
        (Volume::Whole, None) => Step::Rest,
        (Volume::Copied(epoch), _) if epoch == record.epoch && !view.me.stranded => {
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

/// Whether too few replicas can acknowledge the leader's marker, and of those that cannot, this one
/// holds the least. It can once it is being refilled, so no more logs are given up than must be.
fn is_needed(view: &View, record: &Record, leader: &Lead) -> bool {
    // What a replica that cannot follow holds. A stranded one has less than the leader began with.
    let holding = |beat: &Beat| match beat.role {
        _ if beat.volume != Volume::Whole => None,
        Role::Sealed { end, .. } if !leader.continues(end) => Some(end),
        _ => beat.stranded.then(Position::default),
    };
    let replicas = || {
        view.beats().filter(|beat| {
            beat.member != record.primary && beat.volume != Volume::Foreign && !beat.disk_stalls
        })
    };
    let able = || replicas().filter(|beat| holding(beat).is_none());
    let stays = |beat: &&Beat| view.instances.contains(&beat.member.ordinal);
    // The marker passes the quorum in force, or the one that the leader makes of the instances that stay.
    let quorum = record.quorum();
    let seats = view.instances.iter().filter(|ordinal| **ordinal != record.primary.ordinal).count();
    let has_enough = able().filter(|beat| quorum.voters.contains(&beat.member)).count()
        >= quorum.acks
        || able().filter(stays).count() >= seats.div_ceil(2).max(1);
    let first =
        replicas().filter_map(|beat| Some((!stays(&beat), holding(beat)?, beat.member))).min();
    !has_enough && first.is_some_and(|(_, _, member)| member == view.me.member)
}
