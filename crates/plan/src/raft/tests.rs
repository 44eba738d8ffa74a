use std::time::Duration;

use holdfast_api::database::Origin;
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Member, Quorum, RaftCluster, Request};
use jiff::Timestamp;

use super::upkeep::{History, Revisions, Space, is_outvoted};
use super::*;
use crate::founding::first_record;

const VERSION: Release = Release::new(5, 16);

fn member(ordinal: u8) -> Member {
    Member { ordinal, nonce: 7 }
}

/// A cluster that is at rest, led by the first. etcd's ID of the instance N is 100 + N.
struct Case {
    beats: Vec<Beat>,
    record: Record,
    instances: Vec<u8>,
    existing: Vec<u8>,
    doomed: Vec<u8>,
    stored: Stored,
    request: Option<Request>,
    stopped: Vec<u8>,
}

impl Case {
    fn of(size: u8) -> Self {
        let id = |ordinal: u8| 100 + u64::from(ordinal);
        let beat = |ordinal| Beat {
            seat: Some(Seat { id: Some(id(ordinal)), index: 5, founded: 1 }),
            pulse: Some(Pulse {
                term: 2,
                has_leader: true,
                learner: false,
                current: true,
                full: false,
                version: VERSION,
            }),
            member: member(ordinal),
            volume: Volume::Whole,
            ..empty(ordinal)
        };
        let listed = |ordinal| Listed {
            id: id(ordinal),
            ordinal: Some(ordinal),
            learner: false,
            started: true,
        };
        let mut beats: Vec<_> = (1..=size).map(beat).collect();
        let members = (1..=size).map(listed).collect();
        beats[0].lead = Some(Lead {
            members,
            index: 9,
            no_space: false,
            compacted: 0,
            turn: None,
            audit: None,
        });
        let record = Record {
            established: 1,
            quorums: vec![Quorum {
                voters: (2..=size).map(member).collect(),
                acks: usize::from(size / 2),
            }],
            cluster: Some(RaftCluster { founded: 1, version: Some(VERSION) }),
            ..first_record(member(1), 1, Mode::Strict, "l".into(), Origin::default())
        };
        let all: Vec<_> = (1..=size).collect();
        Case {
            beats,
            record,
            instances: all.clone(),
            existing: all,
            doomed: Vec::new(),
            stored: Stored::Current,
            request: None,
            stopped: Vec::new(),
        }
    }

    fn beat(&mut self, ordinal: u8) -> &mut Beat {
        self.beats.iter_mut().find(|beat| beat.member.ordinal == ordinal).unwrap()
    }

    fn lead(&mut self) -> &mut Lead {
        self.beats.iter_mut().find_map(|beat| beat.lead.as_mut()).unwrap()
    }

    fn stop(&mut self, ordinal: u8) {
        (self.beat(ordinal).pulse, self.beat(ordinal).lead) = (None, None);
        self.stopped.push(ordinal);
    }

    fn silence(&mut self, ordinal: u8) {
        self.beats.retain(|beat| beat.member.ordinal != ordinal);
    }

    fn step(&self, ordinal: u8) -> Step {
        let (me, peers): (Vec<_>, Vec<_>) =
            self.beats.iter().cloned().partition(|beat| beat.member.ordinal == ordinal);
        next(&View {
            me: &me[0],
            record: Some(&self.record),
            stored: self.stored,
            request: self.request,
            peers: &peers,
            instances: &self.instances,
            existing: &self.existing,
            doomed: &self.doomed,
            can_bootstrap: true,
            running: me[0].volume != Volume::Empty && !self.stopped.contains(&ordinal),
            hung: false,
            restart_pending: false,
            patient: false,
            compactable: None,
        })
    }

    fn write(&mut self, ordinal: u8) {
        match self.step(ordinal) {
            Step::Write(record) => self.record = record,
            other => panic!("{other:?}"),
        }
    }
}

fn empty(ordinal: u8) -> Beat {
    Beat {
        member: Member { ordinal, nonce: 8 },
        generation: 1,
        volume: Volume::Empty,
        seat: None,
        pulse: None,
        broken: false,
        disk_stalls: false,
        leaving: false,
        defragmentation: Defragmentation::Needless,
        finding: None,
        sealed: None,
        handed_over: None,
        lead: None,
    }
}

#[test]
fn a_whole_cluster_rests_with_or_without_the_api_server() {
    for (size, stored) in [(1, Stored::Current), (3, Stored::Unreachable), (7, Stored::Current)] {
        let case = Case { stored, ..Case::of(size) };
        assert!((1..=size).all(|ordinal| case.step(ordinal) == Step::Rest));
    }
}

#[test]
fn a_lost_volume_leaves_and_comes_back_as_a_learner_that_is_recorded_before_it_votes() {
    let mut case = Case::of(3);
    *case.beat(3) = empty(3);
    assert_eq!([1, 3].map(|one| case.step(one)), [Step::Remove(103), Step::Wait(Wait::Admission)]);
    case.lead().members.pop();
    case.write(1);
    assert_eq!(case.step(1), Step::Admit(3));

    case.lead().members.push(Listed { id: 203, ordinal: Some(3), learner: true, started: false });
    let seat = Seat { id: Some(203), index: 9, founded: 1 };
    assert_eq!([1, 3].map(|one| case.step(one)), [Step::Rest, Step::Sit(seat)]);
    (case.beat(3).seat, case.beat(3).volume, case.stopped) =
        (Some(seat), Volume::Copied(1), vec![3]);
    assert_eq!(case.step(3), Step::Start(vec![1, 2, 3]));

    (case.beat(3).volume, case.beat(3).pulse) = (Volume::Whole, case.beats[0].pulse);
    case.stored = Stored::Unreachable;
    assert_eq!(case.step(1), Step::Rest);
    case.stored = Stored::Current;
    case.write(1);
    assert_eq!(case.step(1), Step::Promote(203));
    assert_eq!(case.step(3), Step::Start(Vec::new()));
}

#[test]
fn silence_removes_nobody_and_a_removal_never_costs_the_quorum() {
    let mut case = Case::of(3);
    case.silence(2);
    assert_eq!(case.step(1), Step::Rest);

    let mut case = Case::of(5);
    case.instances = vec![1, 2, 3];
    assert_eq!(case.step(1), Step::Remove(105));
    case.silence(4);
    assert_eq!(case.step(1), Step::Remove(104));
    let mut case = Case { instances: vec![1, 2, 3], ..Case::of(5) };
    [2, 3].into_iter().for_each(|one| case.silence(one));
    assert_eq!(case.step(1), Step::Rest);
}

#[test]
fn a_surplus_member_stays_until_the_wanted_ones_have_the_data() {
    let mut case = Case { instances: vec![1, 2, 3], ..Case::of(5) };
    (*case.beat(2), *case.beat(3)) = (empty(2), empty(3));
    case.lead().members.retain(|listed| ![102, 103].contains(&listed.id));
    case.write(1);
    assert_eq!(case.step(1), Step::Admit(2));
}

#[test]
fn a_cluster_with_a_leader_is_not_recovered() {
    let request = Some(Request { epoch: 1, cause: Cause::Forced, to: None });
    let case = Case { request, ..Case::of(3) };
    assert_eq!([1, 2].map(|one| case.step(one)), [Step::DropRequest, Step::DropRequest]);
}

#[test]
fn a_volume_is_wiped_only_on_the_word_of_a_leader_that_knows_of_its_admission() {
    let mut case = Case::of(3);
    case.beat(3).broken = true;
    assert_eq!([1, 3].map(|one| case.step(one)), [Step::Rest, Step::Stop]);
    case.stop(3);
    assert_eq!([1, 3].map(|one| case.step(one)), [Step::Remove(103), Step::Wait(Wait::Removal)]);
    case.lead().members.pop();
    case.lead().index = 4;
    assert_eq!(case.step(3), Step::Wait(Wait::Removal));
    case.lead().index = 5;
    assert_eq!(case.step(3), Step::Wipe);
    // A leader of an earlier term is none.
    case.beat(2).pulse.as_mut().unwrap().term = 3;
    assert_eq!(case.step(3), Step::Start(Vec::new()));
}

#[test]
fn a_copy_of_a_volume_never_runs_and_is_kept_while_there_is_no_leader() {
    let mut case = Case::of(3);
    *case.beat(3) = Beat { volume: Volume::Whole, ..empty(3) };
    case.stop(3);
    assert_eq!(case.step(3), Step::SetAside);
    case.stop(2);
    assert_eq!(case.step(3), Step::Wait(Wait::Leader));
    *case.beat(2) = Case::of(3).beat(2).clone();
    case.silence(1);
    assert_eq!(case.step(3), Step::Wait(Wait::Quorum(vec![1, 3])));
}

#[test]
fn a_leader_hands_over_before_it_goes_and_its_successor_records_why() {
    let mut case = Case::of(3);
    (case.beat(1).leaving, case.beat(2).leaving) = (true, true);
    assert_eq!(
        [1, 2].map(|one| case.step(one)),
        [Step::HandOver(103, Cause::PodDeleted), Step::Exit]
    );
    case.beat(3).lead = case.beat(1).lead.take();
    case.beat(1).handed_over = Some(Cause::PodDeleted);
    assert_eq!(case.step(1), Step::Exit);
    case.write(3);
    let Record { epoch, primary, succession, .. } = case.record;
    assert_eq!((epoch, primary, succession.unwrap().cause), (2, member(3), Cause::PodDeleted));
    assert_eq!(case.record.quorum().voters, [member(1), member(2)]);
}

#[test]
fn members_are_defragmented_one_at_a_time_and_the_leader_hands_over_first() {
    let mut case = Case::of(3);
    [1, 2, 3].into_iter().for_each(|one| case.beat(one).defragmentation = Defragmentation::Wanted);
    assert_eq!([1, 2].map(|one| case.step(one)), [Step::GiveTurn(Some(2)), Step::Rest]);
    case.lead().turn = Some(2);
    assert_eq!([1, 2, 3].map(|one| case.step(one)), [Step::Rest, Step::Defragment, Step::Rest]);
    // A new leader knows of no turn.
    (case.lead().turn, case.beat(2).defragmentation) = (None, Defragmentation::Running);
    assert_eq!(case.step(1), Step::Rest);
    [2, 3].into_iter().for_each(|one| case.beat(one).defragmentation = Defragmentation::Needless);
    assert_eq!(case.step(1), Step::HandOver(102, Cause::Defragmentation));
    case.silence(3);
    assert_eq!(case.step(1), Step::Rest);
}

#[test]
fn an_alarm_is_lifted_only_once_every_member_has_room() {
    let mut case = Case::of(3);
    case.lead().no_space = true;
    assert_eq!(case.step(1), Step::Disarm);
    case.beat(3).pulse.as_mut().unwrap().full = true;
    assert_eq!(case.step(1), Step::Rest);
}

#[test]
fn a_recovery_takes_the_highest_revision_and_the_others_keep_theirs_until_it_has_a_leader() {
    let mut case = Case::of(5);
    [1, 2].into_iter().for_each(|one| case.silence(one));
    *case.beat(3) = empty(3);
    case.beat(4).pulse = None;
    assert_eq!(case.step(4), Step::Wait(Wait::Quorum(vec![1, 2, 3])));

    case.request = Some(Request { epoch: 1, cause: Cause::Forced, to: None });
    case.write(4);
    for (ordinal, revision) in [(3, None), (4, Some(70)), (5, Some(71))] {
        assert_eq!(case.step(ordinal), Step::Seal(2));
        case.stop(ordinal);
        case.beat(ordinal).sealed = Some(Sealed { epoch: 2, revision });
    }
    assert_eq!(case.step(4), Step::Wait(Wait::Refounder(5)));
    case.write(5);
    assert_eq!((case.record.founded(), case.record.voters().count()), (2, 0));
    assert_eq!([4, 5].map(|one| case.step(one)), [Step::Wait(Wait::Refounder(5)), Step::Refound]);
    case.beat(5).seat = Some(Seat::of_founder(2));
    assert_eq!(
        [4, 5].map(|one| case.step(one)),
        [Step::Wait(Wait::Leader), Step::Start(Vec::new())]
    );
}

#[test]
fn of_equal_survivors_a_recovery_takes_one_whose_claim_stays() {
    let mut case = Case { doomed: vec![1], ..Case::of(3) };
    case.record = after_undo(case.record);
    for ordinal in 1..=3 {
        case.beat(ordinal).sealed = Some(Sealed { epoch: 2, revision: Some(9) });
    }
    assert_eq!(case.step(3), Step::Wait(Wait::Refounder(2)));
    case.beat(1).sealed = Some(Sealed { epoch: 2, revision: Some(10) });
    assert_eq!(case.step(3), Step::Wait(Wait::Refounder(1)));
}

#[test]
fn an_undo_waits_for_every_volume() {
    let mut case = Case::of(3);
    case.record = after_undo(case.record);
    case.silence(3);
    [1, 2]
        .into_iter()
        .for_each(|one| case.beat(one).sealed = Some(Sealed { epoch: 2, revision: Some(9) }));
    assert_eq!(case.step(1), Step::Wait(Wait::Survivors(vec![3])));
}

#[test]
fn each_restore_starts_above_all_that_came_before() {
    let at = |second: i64| Timestamp::from_second(1_800_000_000 + second).unwrap();
    let first = restored_revision(500, at(0));
    assert!(restored_revision(first + 10, at(2)) > restored_revision(first + 10, at(1)));
    assert!(restored_revision(500, at(1)) > first + 50_000);
    assert_eq!(restored_revision(1 << 60, at(0)), (1 << 60) + 1_000_000_000);
    assert_eq!(restored_revision(5, Timestamp::UNIX_EPOCH), 1_000_000_005);
}

#[test]
fn history_is_kept_for_its_time_and_for_the_archive_unless_space_runs_out() {
    let (keep, mut revisions) = (Duration::from_secs(100), Revisions::default());
    (0..=300).for_each(|second| revisions.note(Duration::from_secs(second), second, keep));
    let compactable = |archived, in_use, no_space| {
        let archive_stalled = Duration::from_secs(if archived == Some(50) { 60 } else { 1 });
        let (now, space) = (Duration::from_secs(300), Space { size: 100, in_use, quota: 100 });
        History {
            revisions: &revisions,
            now,
            keep,
            latest: 301,
            compacted: 50,
            archived,
            archive_stalled,
            space,
            no_space,
        }
        .compactable()
    };
    assert_eq!(compactable(None, 10, false), Some(200));
    assert_eq!(compactable(Some(120), 10, false), Some(120));
    assert_eq!(compactable(Some(50), 10, false), None);
    assert_eq!(compactable(Some(50), 80, false), Some(290));
    assert_eq!(compactable(Some(50), 80, true), Some(301));
    assert_eq!(compactable(Some(299), 80, true), Some(299));
}

#[test]
fn only_a_majority_with_the_same_history_outvotes_a_member() {
    let finding = |hash| Finding { audit: Audit { revision: 9, index: 9 }, version: VERSION, hash };
    let outvoted = |mine, others: [_; 2]| {
        is_outvoted(
            finding(mine),
            &others.map(|hash| Beat { finding: Some(finding(hash)), ..empty(2) }),
            3,
        )
    };
    assert!(outvoted(Some((1, 7)), [Some((1, 8)); 2]) && outvoted(None, [Some((1, 8)); 2]));
    assert!(!outvoted(Some((1, 7)), [Some((1, 8)), Some((1, 9))]));
    assert!(!outvoted(Some((1, 7)), [Some((2, 8)); 2]) && !outvoted(Some((1, 7)), [None; 2]));
}

#[test]
fn an_upgrade_takes_one_minor_version_from_a_late_release() {
    let check = |from: &str, to: &str| check_upgrade(from.parse().unwrap(), to.parse().unwrap());
    assert_eq!([check("3.5.20", "3.5.16"), check("3.5.26", "3.6.1")], [Ok(()), Ok(())]);
    for (from, to, words) in [
        ("3.5.16", "3.6.1", "3.5.26"),
        ("3.5.26", "3.7.0", "skips"),
        ("3.6.1", "3.5.26", "cannot read"),
    ] {
        assert!(check(from, to).unwrap_err().contains(words), "{from} to {to}");
    }
}
