//! When a server must stop because the database may have gone on without it.
//!
//! Kubernetes cannot take a pod that it does not reach out of a Service, so clients on that node
//! would read old data for as long as the cut lasts.

use holdfast_api::protocol::record::{Member, Record};

use super::{View, election};

fn unheard_voters(view: &View, record: &Record) -> Vec<Member> {
    record.voters().filter(|voter| view.beat_of(*voter).is_none()).collect()
}

/// With only the API server away, it hears its voters, and they would have told it of a successor.
pub(super) fn of_primary(view: &View, record: &Record) -> bool {
    !view.can_write()
        && match record.quorum().is_async() {
            true => view.peers.is_empty(),
            false => election::is_seal_quorum(record, &unheard_voters(view, record)),
        }
}

pub(super) fn of_replica(view: &View, record: &Record) -> bool {
    let others_can_commit = || {
        let unheard = unheard_voters(view, record);
        view.peers.is_empty() || !unheard.is_empty() && unheard.len() >= record.quorum().acks
    };
    !view.can_write()
        && !view.receiving
        && view.beat_of(record.primary).is_none()
        && others_can_commit()
}
