//! The steps of the recorded primary.

use holdfast_api::protocol::record::{Cause, Ordinal, Record};

use super::{Lead, Role, Step, Stored, View, Volume, Wait, election, isolation, ranking, voters};

pub(super) fn lead(view: &View, record: &Record) -> Step {
    let must_stop = isolation::of_primary(view, record);
    match &view.me.role {
        _ if view.me.volume != Volume::Whole => Step::Wait(Wait::DamagedVolume),
        Role::Leading(lead) if lead.epoch == record.epoch && !must_stop => {
            serve(view, record, lead)
        }
        Role::Leading(_) => Step::Seal(record.epoch),
        _ if must_stop => Step::Wait(Wait::Isolated),
        Role::Retired(epoch) if *epoch == record.epoch => hand_over(view, record),
        _ if view.led == record.epoch => Step::Resume,
        Role::Sealed { epoch, end } if *epoch == record.epoch => {
            if end.epoch < record.epoch {
                Step::Promote
            } else {
                election::claim(record, Cause::PromotionInterrupted, None)
            }
        }
        _ => Step::Seal(record.epoch),
    }
}

fn serve(view: &View, record: &Record, lead: &Lead) -> Step {
    let can_record = view.stored == Stored::Current;
    let leaving = leave(view, record, lead);
    if leaving == Some(Step::Retire) {
        return Step::Retire;
    }
    // A quorum is recorded before commits rely on it, and stays until a marker has passed the next.
    if lead.requires.as_ref() != Some(record.quorum()) {
        return Step::Require(record.quorum().clone());
    }
    let wanted = voters::wanted(view, record);
    if wanted != *record.quorum() && can_record {
        let mut next = record.successor();
        next.quorums.retain(|quorum| *quorum != wanted);
        next.quorums.push(wanted);
        return Step::Write(next);
    }
    if !lead.confirmed {
        return Step::Confirm;
    }
    if view.me.missorts
        && can_record
        && let Some(step) = make_way(view, record, lead, None)
    {
        return step;
    }
    if !lead.open {
        return match view.me.missorts {
            true => Step::Wait(Wait::Collation),
            // The operator may replace a founder whose first record was never stored.
            false if record.generation == 1 && !can_record => Step::Wait(Wait::ApiServer),
            false if view.vetted => Step::Open,
            false => Step::Wait(Wait::Server),
        };
    }
    if !view.routed {
        return Step::Route;
    }
    if !can_record {
        return Step::Rest;
    }
    if record.quorums.len() > 1 || record.established != record.epoch {
        let quorums = vec![record.quorum().clone()];
        return Step::Write(Record { quorums, established: record.epoch, ..record.successor() });
    }
    match view.request_for(record) {
        _ if let Some(wait) = leaving => wait,
        Some(request) if request.to == Some(view.me.member.ordinal) && view.restart_pending => {
            Step::Retire
        }
        Some(request) => make_way(view, record, lead, request.to).unwrap_or(Step::DropRequest),
        None => Step::Rest,
    }
}

pub(super) fn leave(view: &View, record: &Record, lead: &Lead) -> Option<Step> {
    let hands_over = view.me.leaving && view.stored == Stored::Current && !view.upgrading;
    hands_over.then(|| make_way(view, record, lead, None))?
}

/// The next step towards a planned change, unless nobody could take over.
fn make_way(view: &View, record: &Record, lead: &Lead, to: Option<Ordinal>) -> Option<Step> {
    let successors = ranking::successors(view, record, to);
    let has_clients = lead.open && view.routed;
    let is_due = !has_clients || successors.iter().any(|member| view.close.contains(member));
    (!successors.is_empty()).then(|| match is_due {
        true => Step::Retire,
        false => Step::Wait(Wait::Successor(successors.iter().map(|one| one.ordinal).collect())),
    })
}

fn hand_over(view: &View, record: &Record) -> Step {
    let request =
        view.request_for(record).filter(|request| request.to != Some(view.me.member.ordinal));
    let closest = ranking::closest(view, record);
    match request {
        _ if view.stored != Stored::Current => Step::Resume,
        Some(request) => election::claim(record, request.cause, request.to.or(closest)),
        None if view.me.leaving => election::claim(record, Cause::PodDeleted, closest),
        None if view.me.missorts => election::claim(record, Cause::Rollout, closest),
        None => Step::Resume,
    }
}
