//! Which replicas a primary's commits should wait for.

use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Member, Quorum, Record};

use super::View;

pub(super) fn wanted(view: &View, record: &Record) -> Quorum {
    let current = record.quorum();
    // An instance's seat goes to the volume that streams, or else stays with the one that has it.
    let holder = |ordinal| {
        view.streaming.iter().chain(&current.voters).find(|member| member.ordinal == ordinal)
    };
    let replicas =
        view.instances.iter().copied().filter(|ordinal| *ordinal != record.primary.ordinal);
    let mut seats: Vec<Member> = replicas.filter_map(holder).copied().collect();
    seats.sort_unstable();

    let quorum = match view.mode {
        Mode::Async => return Quorum { voters: seats, acks: 0 },
        Mode::Available => {
            let present: Vec<_> =
                seats.iter().copied().filter(|seat| !view.absent.contains(seat)).collect();
            let everyone = everyone(view, seats);
            if present.len().min(everyone.voters.len()) >= everyone.acks {
                everyone
            } else {
                half_of(present)
            }
        }
        Mode::Strict => {
            // A change of spec must not be what stops the writes.
            let streaming = seats.iter().filter(|seat| view.streaming.contains(seat)).count();
            let everyone = everyone(view, seats);
            if streaming < everyone.acks.max(1) {
                return current.clone();
            }
            everyone
        }
    };
    beyond_this_node(view, current, quorum)
}

/// Makes commits wait for more voters than the primary's own node holds, while enough are there.
fn beyond_this_node(view: &View, current: &Quorum, quorum: Quorum) -> Quorum {
    let voters = || quorum.voters.iter();
    let acks = 1 + voters().filter(|voter| view.neighbours.contains(&voter.ordinal)).count();
    let there = match current.acks == acks {
        true => voters().filter(|voter| !view.absent.contains(voter)).count(),
        false => voters()
            .filter(|voter| view.streaming.contains(voter) && !view.absent.contains(voter))
            .count(),
    };
    if there >= acks { Quorum { acks: acks.max(quorum.acks), ..quorum } } else { quorum }
}

/// A volume whose instance now has another can never be sealed, and would bar every election until
/// that one is filled. It loses its vote, and commits wait for as many replicas as before.
fn everyone(view: &View, seats: Vec<Member>) -> Quorum {
    let is_gone = |seat: &Member| {
        view.peers.iter().any(|beat| beat.member.ordinal == seat.ordinal && beat.member != *seat)
    };
    let mut quorum = half_of(seats);
    quorum.voters.retain(|seat| !is_gone(seat));
    quorum
}

/// Commits wait for half the instances, rounded down. The primary is one of them.
fn half_of(voters: Vec<Member>) -> Quorum {
    Quorum { acks: voters.len().div_ceil(2), voters }
}
