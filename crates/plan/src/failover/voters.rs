//! Which replicas a primary's commits should wait for.

use holdfast_api::record::{Member, Quorum, Record};
use holdfast_api::replication::Mode;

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

    match view.mode {
        Mode::Async => Quorum { voters: seats, acks: 0 },
        Mode::Available => {
            let present: Vec<_> =
                seats.iter().copied().filter(|seat| !view.absent.contains(seat)).collect();
            let everyone = half_of(seats);
            if present.len() >= everyone.acks { everyone } else { half_of(present) }
        }
        Mode::Strict => {
            // A change of spec must not be what stops the writes.
            let streaming = seats.iter().filter(|seat| view.streaming.contains(seat)).count();
            let everyone = half_of(seats);
            if streaming >= everyone.acks.max(1) { everyone } else { current.clone() }
        }
    }
}

/// Commits wait for half the instances, rounded down. The primary is one of them.
fn half_of(voters: Vec<Member>) -> Quorum {
    Quorum { acks: voters.len().div_ceil(2), voters }
}
