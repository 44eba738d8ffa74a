//! Claiming an epoch, sealing, and choosing its primary.

use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{
    Cause, Election, Member, Ordinal, Position, Quorum, Record, Succession,
};

use super::ranking::Rank;
use super::{Beat, Role, Step, View, Volume, Wait};

/// A forced choice can lose writes, so it waits for so many times `failover.after` for a member
/// that is still sealing, as one does that must first recover from a crash.
const FORCED_PATIENCE: u32 = 30;

/// A sealed member, and the end of its log.
#[derive(Clone, Copy)]
struct Vote {
    member: Member,
    end: Position,
}

/// Whether every acknowledged write is on one of the `sealed` members, and no more can follow.
pub fn is_seal_quorum(record: &Record, sealed: &[Member]) -> bool {
    let holds = |quorum: &Quorum| {
        // Of N voters, any W may have acknowledged a commit, so N - W + 1 must include one.
        let needed = if quorum.is_async() {
            1
        } else {
            (quorum.voters.len() + 1).saturating_sub(quorum.acks)
        };
        quorum.voters.iter().filter(|voter| sealed.contains(voter)).count() >= needed.max(1)
    };
    sealed.contains(&record.primary) || record.quorums.iter().all(holds)
}

pub(super) fn claim(record: &Record, cause: Cause, prefer: Option<Ordinal>) -> Step {
    let epoch = record.election.map_or(record.epoch, |claim| claim.epoch).saturating_add(1);
    Step::Write(Record { election: Some(Election { epoch, cause, prefer }), ..record.successor() })
}

/// A replica's claim, once enough replicas suspect the primary to seal it out.
pub(super) fn depose(view: &View, record: &Record) -> Option<Step> {
    let cause = view.me.suspects.filter(|_| !view.upgrading)?;
    let voters = || view.beats().filter(|beat| record.is_voter(beat.member) && beat.can_vote());
    let agreeing = voters().filter(|beat| beat.epoch == record.epoch && beat.suspects.is_some());
    let agreeing: Vec<_> = agreeing.map(|beat| beat.member).collect();
    // One replica can be a quorum, as under Async, and a single bad link must not be enough.
    let unopposed =
        agreeing.len() == voters().count() || agreeing.len() > 1 && !record.quorum().is_async();
    (unopposed && is_seal_quorum(record, &agreeing)).then(|| claim(record, cause, None))
}

pub(super) fn force(view: &View, record: &Record) -> Option<Step> {
    let request = view.request_for(record).filter(|request| request.cause == Cause::Forced)?;
    let claimed = record.election.is_some_and(|claim| {
        claim.cause == Cause::Forced
            && claim.prefer == request.to
            && claim.epoch > view.routed_epoch
    });
    (!claimed && view.me.volume == Volume::Whole)
        .then(|| Step::Write(forced(view, record.successor(), request.to)))
}

/// The record may be outdated, and no two primaries may share an epoch.
pub(super) fn forced(view: &View, record: Record, prefer: Option<Ordinal>) -> Record {
    let last = record.election.map_or(record.epoch, |claim| claim.epoch).max(view.routed_epoch);
    Record {
        election: Some(Election { epoch: last.saturating_add(1), cause: Cause::Forced, prefer }),
        ..record
    }
}

/// The members without which no failover is safe.
pub(super) fn missing(view: &View, record: &Record) -> Wait {
    let can_vote = |member: &Member| view.beat_of(*member).is_some_and(Beat::can_vote);
    let members = record.voters().chain([record.primary]);
    let mut missing: Vec<_> =
        members.filter(|member| !can_vote(member)).map(|member| member.ordinal).collect();
    missing.sort_unstable();
    missing.dedup();
    let present: Vec<_> = record.voters().chain([record.primary]).filter(can_vote).collect();
    if is_seal_quorum(record, &present) {
        Wait::Primary(record.primary.ordinal)
    } else {
        Wait::Votes(missing)
    }
}

/// Any member may finish a claim, so none can stall it by dying.
pub(super) fn take_part(view: &View, record: &Record, claim: Election) -> Step {
    // An old beat may be of an earlier claim of this epoch, which went with a lost record.
    let vote_of = |beat: &Beat| match beat.role {
        Role::Sealed { epoch, end }
            if epoch == claim.epoch && beat.generation >= record.generation =>
        {
            Some(end)
        }
        _ => None,
    };
    if view.me.volume == Volume::Whole && vote_of(view.me).is_none() {
        return Step::Seal(claim.epoch);
    }
    let whole = || view.beats().filter(|beat| beat.volume == Volume::Whole);
    let votes: Vec<_> = whole()
        .filter_map(|beat| Some(Vote { member: beat.member, end: vote_of(beat)? }))
        .collect();

    let forced = claim.cause == Cause::Forced;
    let is_patient = view.election_age < if forced { FORCED_PATIENCE } else { 1 };
    let expected =
        |beat: &Beat| is_patient && vote_of(beat).is_none() && !beat.stranded && !beat.disk_stalls;
    let awaited = |member: Member| {
        forced || record.is_voter(member) || claim.cause.is_planned() && member == record.primary
    };
    if whole().any(|beat| awaited(beat.member) && expected(beat)) {
        return Step::Wait(missing(view, record));
    }

    let rank = |vote: &&Vote| {
        view.beat_of(vote.member).map(|beat| Rank::of(view, record, beat, vote.end, claim.prefer))
    };
    let overruled =
        |vote: &&Vote| forced && claim.prefer.is_some_and(|ordinal| ordinal != vote.member.ordinal);
    // If the one that a person named cannot vote, a choice that loses nothing will do.
    let is_named_there = votes.iter().any(|vote| !overruled(&vote));
    let safe = votes.iter().filter(|vote| {
        is_safe(record, claim, vote, &votes) && !(overruled(vote) && is_named_there)
    });
    if let Some(vote) = safe.max_by_key(rank) {
        return Step::Write(choose(record, claim, vote.member));
    }
    match votes
        .iter()
        .filter(|vote| forced && !overruled(vote))
        .max_by_key(|vote| (vote.end, vote.member))
    {
        Some(vote) => {
            let alone = Quorum { voters: Vec::new(), acks: usize::from(view.mode == Mode::Strict) };
            let chosen = choose(record, claim, vote.member);
            Step::Write(Record { quorums: vec![alone], established: claim.epoch, ..chosen })
        }
        None => Step::Wait(missing(view, record)),
    }
}

/// Whether `candidate` has all that a seal quorum has, and so every acknowledged write.
fn is_safe(record: &Record, claim: Election, candidate: &Vote, votes: &[Vote]) -> bool {
    let counts = |vote: &&Vote| record.is_voter(vote.member) || vote.member == record.primary;
    let (covered, ahead): (Vec<&Vote>, Vec<&Vote>) =
        votes.iter().filter(counts).partition(|vote| vote.end <= candidate.end);
    // Async promises nothing, but drops no more than it must, and a switchover drops nothing.
    let wasteful = record.quorum().is_async()
        && ahead.iter().any(|vote| vote.member != record.primary || claim.cause.is_planned());
    let covered: Vec<_> = covered.iter().map(|vote| vote.member).collect();
    counts(&candidate) && !wasteful && is_seal_quorum(record, &covered)
}

/// The old primary takes the chosen replica's seat: it has whatever that replica acknowledged.
fn choose(record: &Record, claim: Election, chosen: Member) -> Record {
    let mut next = Record {
        epoch: claim.epoch,
        primary: chosen,
        election: None,
        succession: Some(Succession { from: record.primary.ordinal, cause: claim.cause }),
        ..record.successor()
    };
    for quorum in &mut next.quorums {
        for voter in quorum.voters.iter_mut().filter(|voter| **voter == chosen) {
            *voter = record.primary;
        }
        quorum.voters.sort_unstable();
    }
    next
}
