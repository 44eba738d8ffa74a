//! The choices that the model checker leaves open, and the steps that it does not model.

use std::time::Duration;

use holdfast_api::database::Origin;
use holdfast_api::database::replication::Mode;
use holdfast_api::protocol::record::{Cause, Election, Member, Position, Request};

use super::*;
use crate::founding::first_record;

fn member(ordinal: u8) -> Member {
    Member { ordinal, nonce: ordinal.into() }
}

fn quorum(voters: &[u8], acks: usize) -> Quorum {
    Quorum { voters: voters.iter().copied().map(member).collect(), acks }
}

/// Epoch 1, led by instance 1.
fn record(quorums: Vec<Quorum>) -> Record {
    let origin = Origin::default();
    Record {
        established: 1,
        quorums,
        ..first_record(member(1), 1, Mode::Strict, "l".into(), origin)
    }
}

fn claimed(cause: Cause, prefer: Option<u8>) -> Record {
    Record {
        election: Some(Election { epoch: 2, cause, prefer }),
        ..record(vec![quorum(&[2, 3], 1)])
    }
}

fn beat(ordinal: u8, role: Role) -> Beat {
    Beat {
        member: member(ordinal),
        epoch: 1,
        generation: 1,
        volume: Volume::Whole,
        role,
        suspects: None,
        leaving: false,
        stranded: false,
        disk_stalls: false,
        missorts: false,
        slots: 0,
        delay: 0,
    }
}

fn sealed(ordinal: u8, offset: u64) -> Beat {
    beat(ordinal, Role::Sealed { epoch: 2, end: Position { epoch: 1, offset } })
}

fn leading(record: &Record) -> Beat {
    let requires = Some(record.quorum().clone());
    beat(
        1,
        Role::Leading(Lead { epoch: 1, forks: Vec::new(), requires, confirmed: true, open: true }),
    )
}

/// The view of the first of `beats`.
fn view<'a>(record: &'a Record, beats: &'a [Beat]) -> View<'a> {
    View {
        me: &beats[0],
        led: 0,
        record: Some(record),
        stored: Stored::Current,
        request: None,
        peers: &beats[1..],
        instances: &[1, 2, 3],
        existing: &[1, 2, 3],
        doomed: &[],
        mode: Mode::Strict,
        can_bootstrap: true,
        stands_by: false,
        upgrading: false,
        election_age: 0,
        streaming: &[],
        close: &[],
        absent: &[],
        neighbours: &[],
        routed: true,
        routed_epoch: 0,
        restart_pending: false,
        receiving: false,
        vetted: true,
    }
}

fn written(view: &View) -> Record {
    match next(view) {
        Step::Write(record) => record,
        other => panic!("expected a write, got {other:?}"),
    }
}

#[test]
fn a_seal_needs_all_but_w_minus_one_voters_of_every_quorum() {
    let seals = |quorums: Vec<Quorum>, sealed: &[u8]| {
        election::is_seal_quorum(&record(quorums), &quorum(sealed, 0).voters)
    };
    assert!(seals(vec![quorum(&[2, 3, 4, 5], 2)], &[2, 4, 5]));
    assert!(!seals(vec![quorum(&[2, 3, 4, 5], 2)], &[2, 4]));
    assert!(!seals(vec![quorum(&[2], 1), quorum(&[2, 3], 1)], &[2]));
    assert!(!seals(vec![quorum(&[], 0)], &[2, 3]));
    assert!(seals(vec![quorum(&[], 0)], &[1]));
}

#[test]
fn the_most_advanced_replica_is_chosen_and_the_old_primary_takes_its_seat() {
    let record = claimed(Cause::ServerDown, None);
    let next = written(&view(&record, &[sealed(2, 10), sealed(3, 11), sealed(1, 12)]));
    assert_eq!((next.epoch, next.primary, next.quorums), (2, member(3), vec![quorum(&[1, 2], 1)]));
}

#[test]
fn with_one_replica_away_only_a_log_as_long_as_the_old_primarys_will_do() {
    let record = claimed(Cause::ServerDown, None);
    assert_eq!(written(&view(&record, &[sealed(2, 10), sealed(1, 12)])).primary, member(1));
    assert_eq!(written(&view(&record, &[sealed(2, 12), sealed(1, 12)])).primary, member(2));
    assert_eq!(next(&view(&record, &[sealed(2, 10)])), Step::Wait(Wait::Votes(vec![1, 3])));
}

#[test]
fn a_requested_replica_is_chosen_only_if_that_is_safe() {
    let record = claimed(Cause::Requested, Some(3));
    assert_eq!(
        written(&view(&record, &[sealed(1, 12), sealed(2, 12), sealed(3, 12)])).primary,
        member(3)
    );
    assert_eq!(
        written(&view(&record, &[sealed(1, 12), sealed(2, 12), sealed(3, 9)])).primary,
        member(2)
    );
}

#[test]
fn a_vote_that_is_on_its_way_is_waited_for_but_not_for_ever() {
    let (record, beats) = (
        claimed(Cause::Requested, Some(3)),
        [sealed(1, 12), sealed(2, 12), beat(3, Role::Following(1))],
    );
    assert!(matches!(next(&view(&record, &beats)), Step::Wait(_)));
    assert_eq!(written(&View { election_age: 1, ..view(&record, &beats) }).primary, member(2));
}

#[test]
fn a_vote_from_before_the_record_was_put_back_does_not_count() {
    let record = Record { generation: 1002, ..claimed(Cause::Silent, None) };
    let current = |beat| Beat { generation: 1002, ..beat };
    assert!(matches!(next(&view(&record, &[current(sealed(2, 10)), sealed(3, 5)])), Step::Wait(_)));
    assert_eq!(
        written(&view(&record, &[sealed(2, 10), sealed(3, 5)].map(current))).primary,
        member(2)
    );
}

#[test]
fn a_forced_survivor_still_waits_for_a_second_copy_under_strict() {
    let (record, beats) = (claimed(Cause::Forced, None), [sealed(3, 5)]);
    assert_eq!(written(&view(&record, &beats)).quorums, [quorum(&[], 1)]);
    assert_eq!(
        written(&View { mode: Mode::Available, ..view(&record, &beats) }).quorums,
        [quorum(&[], 0)]
    );
}

#[test]
fn one_replicas_suspicion_is_not_enough_even_under_async() {
    let suspicious =
        |ordinal| Beat { suspects: Some(Cause::Silent), ..beat(ordinal, Role::Following(1)) };
    for acks in [0, 1] {
        let record = record(vec![quorum(&[2, 3], acks)]);
        assert!(matches!(
            next(&view(&record, &[suspicious(2), beat(3, Role::Following(1))])),
            Step::Wait(_)
        ));
        assert_eq!(
            written(&view(&record, &[suspicious(2), suspicious(3)])).election.unwrap().epoch,
            2
        );
    }
}

#[test]
fn going_alone_is_recorded_first_and_only_under_available() {
    let record = record(vec![quorum(&[2], 1)]);
    let (beats, absent) = ([leading(&record), beat(2, Role::Stopped)], [member(2)]);
    let strict = View { absent: &absent, ..view(&record, &beats) };
    assert_eq!(next(&strict), Step::Rest);
    let available = View { mode: Mode::Available, ..strict };
    assert_eq!(written(&available).quorums, [quorum(&[2], 1), quorum(&[], 0)]);
    assert_eq!(next(&View { stored: Stored::Unreachable, ..available }), Step::Rest);
}

#[test]
fn without_the_api_server_a_primary_stops_once_the_unheard_could_have_replaced_it() {
    for acks in [0, 1] {
        let record = record(vec![quorum(&[2, 3], acks)]);
        let beats = [leading(&record), beat(2, Role::Following(1))];
        let step = |heard, stored| next(&View { stored, ..view(&record, &beats[..heard]) });
        assert_eq!(step(1, Stored::Unreachable), Step::Seal(1));
        assert_eq!(step(2, Stored::Unreachable), Step::Rest);
    }
    let alone = record(vec![quorum(&[], 0)]);
    let beats = [leading(&alone)];
    assert_eq!(next(&View { stored: Stored::Unreachable, ..view(&alone, &beats) }), Step::Rest);
}

#[test]
fn a_replica_closes_when_it_is_cut_off_and_not_when_its_primary_is() {
    let record = record(vec![quorum(&[2, 3], 1)]);
    let beats = [beat(2, Role::Following(1)), beat(3, Role::Following(1))];
    let step = |heard, receiving| {
        next(&View { stored: Stored::Unreachable, receiving, ..view(&record, &beats[..heard]) })
    };
    assert_eq!(step(1, false), Step::Close);
    assert!(matches!([step(1, true), step(2, false)], [Step::Wait(_), Step::Wait(_)]));
}

#[test]
fn of_equal_replicas_the_one_with_the_slots_is_chosen_whatever_the_cause() {
    for cause in [Cause::PodDeleted, Cause::Requested, Cause::Silent] {
        let beats = [sealed(2, 12), Beat { slots: 1, ..sealed(3, 12) }, sealed(1, 12)];
        assert_eq!(written(&view(&claimed(cause, None), &beats)).primary, member(3));
    }
}

#[test]
fn an_instance_that_sorts_otherwise_is_chosen_last_and_never_opens() {
    let beats = [Beat { missorts: true, ..sealed(2, 12) }, sealed(3, 12), sealed(1, 12)];
    assert_eq!(written(&view(&claimed(Cause::Requested, Some(2)), &beats)).primary, member(3));

    let record = record(vec![quorum(&[2, 3], 1)]);
    let Role::Leading(lead) = leading(&record).role else { unreachable!() };
    let closed = beat(1, Role::Leading(Lead { open: false, ..lead }));
    let beats = [closed.clone()];
    assert_eq!(next(&View { vetted: false, ..view(&record, &beats) }), Step::Wait(Wait::Server));
    let beats = [Beat { missorts: true, ..closed }, beat(2, Role::Following(1))];
    assert_eq!(next(&view(&record, &beats)), Step::Wait(Wait::Collation));
    assert_eq!(next(&View { streaming: &[member(2)], ..view(&record, &beats) }), Step::Retire);
    // Taking the permission back does not stop a primary that serves.
    assert_eq!(next(&view(&record, &[Beat { missorts: true, ..leading(&record) }])), Step::Rest);
}

#[test]
fn commits_wait_for_another_node_while_a_voter_there_keeps_up() {
    let both = [member(2), member(3)];
    let wanted = |acks, neighbours, streaming, absent| {
        let record = record(vec![quorum(&[2, 3], acks)]);
        let beats = [leading(&record)];
        voters::wanted(&View { neighbours, streaming, absent, ..view(&record, &beats) }, &record)
            .acks
    };
    assert_eq!(wanted(1, &[2], &both, &[]), 2);
    assert_eq!(wanted(2, &[2], &both[..1], &[]), 2);
    assert_eq!(wanted(2, &[2], &both[..1], &both[1..]), 1);
    assert_eq!(wanted(2, &[], &both, &[]), 1);
    assert_eq!(wanted(1, &[2, 3], &both, &[]), 1);
}

#[test]
fn a_replaced_volume_loses_its_vote_so_that_the_other_replica_can_take_over() {
    let record = record(vec![quorum(&[2, 3], 1)]);
    let empty = Beat {
        member: Member { ordinal: 3, nonce: 9 },
        volume: Volume::Empty,
        ..beat(3, Role::Stopped)
    };
    let beats = [leading(&record), empty];
    let wanted = |streaming| voters::wanted(&View { streaming, ..view(&record, &beats) }, &record);
    let streaming = [member(2)];
    assert_eq!([wanted(&streaming), wanted(&[])], [quorum(&[2], 1), quorum(&[2, 3], 1)]);
}

#[test]
fn a_named_instance_that_cannot_vote_makes_way_only_for_a_safe_choice() {
    let record = claimed(Cause::Forced, Some(3));
    let beats = [sealed(2, 12), beat(3, Role::Stopped), sealed(1, 12)];
    let step = |heard, election_age| next(&View { election_age, ..view(&record, &beats[..heard]) });
    assert!(matches!([step(3, 5), step(2, 99)], [Step::Wait(_), Step::Wait(_)]));
    assert!(matches!(step(3, 99), Step::Write(next) if next.primary == member(2)));
}

#[test]
fn a_primary_whose_pod_is_deleted_hands_over_if_anyone_can_take_over() {
    let record = record(vec![quorum(&[2, 3], 1)]);
    let (beats, streaming) =
        ([Beat { leaving: true, ..leading(&record) }, beat(2, Role::Following(1))], [member(2)]);
    let behind = View { streaming: &streaming, ..view(&record, &beats) };
    assert_eq!(next(&behind), Step::Wait(Wait::Successor(vec![2])));
    assert_eq!(next(&View { close: &streaming, ..behind }), Step::Retire);
    assert_eq!(next(&view(&record, &beats)), Step::Exit);
}

#[test]
fn a_switchover_waits_for_the_replica_that_keeps_the_most_and_takes_either_of_equals() {
    let (record, both) = (record(vec![quorum(&[2, 3], 1)]), [member(2), member(3)]);
    let step = |slots, doomed, to| {
        let [two, three] = [2, 3].map(|ordinal| beat(ordinal, Role::Following(1)));
        let beats = [leading(&record), two, Beat { slots, ..three }];
        let request = Some(Request { epoch: 1, cause: Cause::Requested, to });
        next(&View {
            request,
            doomed,
            streaming: &both,
            close: &both[..1],
            ..view(&record, &beats)
        })
    };
    assert_eq!(step(0, &[], None), Step::Retire);
    assert_eq!(step(1, &[3], None), Step::Retire);
    for waits in [step(1, &[], None), step(0, &[2], None), step(0, &[], Some(3))] {
        assert_eq!(waits, Step::Wait(Wait::Successor(vec![3])));
    }
}

#[test]
fn of_safe_replicas_the_one_that_serves_soonest_is_chosen_unless_seconds_save_a_slot() {
    let chosen = |seconds, slots, offset| {
        let delay = ranking::delay(Duration::from_secs(seconds));
        let beats = [Beat { delay, slots, ..sealed(2, offset) }, sealed(3, 12)];
        written(&view(&claimed(Cause::Silent, None), &beats)).primary.ordinal
    };
    assert_eq!([chosen(0, 0, 12), chosen(1, 0, 12), chosen(30, 0, 13)], [2, 3, 2]);
    assert_eq!([chosen(5, 1, 12), chosen(30, 1, 12)], [2, 3]);
}

#[test]
fn a_lost_record_comes_back_once_the_unheard_cannot_have_gone_on_or_by_force() {
    let record = record(vec![quorum(&[2, 3], 1)]);
    let [beats, from_a_replica] =
        [[1, 2, 3], [2, 1, 3]].map(|all| all.map(|one| beat(one, Role::Stopped)));
    let lost = |beats| View { stored: Stored::Lost { founder: None }, ..view(&record, beats) };
    let back = Step::Republish(Record { generation: 1001, ..record.clone() });
    assert_eq!(next(&lost(&beats[..2])), back);
    assert_eq!(next(&lost(&beats[..1])), Step::Wait(Wait::Mirrors(vec![2, 3])));
    // The primary may have written a later record since its last beat.
    assert!(matches!(next(&lost(&from_a_replica)), Step::Wait(_)));
    assert_eq!(next(&lost(&beats[1..])), Step::Wait(Wait::Mirrors(vec![1])));
    let request = Some(Request { epoch: 0, cause: Cause::Forced, to: None });
    let Step::Republish(forced) = next(&View { request, ..lost(&beats[1..]) }) else { panic!() };
    assert_eq!(forced.election, Some(Election { epoch: 2, cause: Cause::Forced, prefer: None }));
}

#[test]
fn a_record_from_before_the_services_primary_is_acted_on_only_by_force_and_in_a_later_epoch() {
    let record = record(vec![quorum(&[2], 1)]);
    let outdated = |beats| View { routed_epoch: 4, ..view(&record, beats) };
    let (serving, stopped) = ([leading(&record)], [beat(1, Role::Stopped)]);
    assert_eq!(next(&outdated(&serving)), Step::Seal(1));
    assert_eq!(next(&outdated(&stopped)), Step::Wait(Wait::Mirrors(vec![2])));
    let request = Some(Request { epoch: 1, cause: Cause::Forced, to: None });
    assert_eq!(written(&View { request, ..outdated(&stopped) }).election.unwrap().epoch, 5);
}

#[test]
fn no_database_is_created_while_any_volume_may_hold_one() {
    let empty = |ordinal| Beat {
        epoch: 0,
        generation: 0,
        volume: Volume::Empty,
        ..beat(ordinal, Role::Stopped)
    };
    let unused = record(Vec::new());
    let step = |beats: &[Beat]| {
        next(&View { record: None, stored: Stored::Lost { founder: None }, ..view(&unused, beats) })
    };
    assert_eq!(step(&[empty(1), empty(2), empty(3)]), Step::Bootstrap);
    assert_eq!(step(&[empty(1), empty(2)]), Step::Wait(Wait::Founder));
    assert_eq!(step(&[empty(1), empty(2), beat(3, Role::Stopped)]), Step::Wait(Wait::Founder));
}

/// The step of `me` under a primary whose marker no replica has acknowledged.
fn before_the_marker(me: Beat, other: Option<Beat>) -> Step {
    let record = Record { epoch: 2, ..record(vec![quorum(&[2, 3], 1)]) };
    let (forks, requires) =
        (vec![Position { epoch: 1, offset: 50 }], Some(record.quorum().clone()));
    let primary =
        beat(1, Role::Leading(Lead { epoch: 2, forks, requires, confirmed: false, open: false }));
    next(&view(&record, &Vec::from_iter([me, primary].into_iter().chain(other))))
}

#[test]
fn a_stranded_replica_is_cloned_before_the_marker_only_if_no_other_can_acknowledge_it() {
    let stranded = Beat { stranded: true, ..beat(3, Role::Following(2)) };
    let steps = [Some(sealed(2, 60)), None, Some(sealed(2, 40))]
        .map(|other| before_the_marker(stranded.clone(), other));
    assert_eq!(steps, [Step::Wipe, Step::Wipe, Step::Rest]);
}

#[test]
fn of_two_diverged_replicas_the_shorter_log_is_given_up_and_the_other_waits_for_it() {
    let (shorter, longer, waits) = (sealed(3, 55), sealed(2, 60), Step::Wait(Wait::Marker(1)));
    assert_eq!(before_the_marker(shorter.clone(), Some(longer.clone())), Step::Rewind);
    assert_eq!(before_the_marker(longer.clone(), Some(shorter)), waits);
    let refilled = Beat { volume: Volume::Torn, ..beat(3, Role::Stopped) };
    assert_eq!(before_the_marker(longer, Some(refilled)), waits);
}

#[test]
fn a_stranded_voter_keeps_its_volume_while_the_record_is_lost() {
    let record = record(vec![quorum(&[2, 3], 1)]);
    let beats = [Beat { stranded: true, ..beat(2, Role::Following(1)) }, leading(&record)];
    let steps = [Stored::Current, Stored::Lost { founder: None }]
        .map(|stored| next(&View { stored, ..view(&record, &beats) }));
    assert_eq!(steps, [Step::Wipe, Step::Rest]);
}

#[test]
fn a_founder_lets_no_client_in_before_its_first_record_is_stored() {
    let first = first_record(member(1), 1, Mode::Async, "l".into(), Origin::default());
    let requires = Some(first.quorum().clone());
    let lead = Lead { epoch: 1, forks: Vec::new(), requires, confirmed: true, open: false };
    let beats = [beat(1, Role::Leading(lead)), beat(2, Role::Stopped)];
    let steps = [first.clone(), first.successor()].map(|record| {
        next(&View { stored: Stored::Unreachable, mode: Mode::Async, ..view(&record, &beats) })
    });
    assert_eq!(steps, [Step::Wait(Wait::ApiServer), Step::Open]);
}

/// After how many tenths of a second a replica suspects a primary that was last heard at 0.
fn suspected_after(
    fault: Option<Cause>,
    each_tenth: impl Fn(&mut Contact, &mut Watch, Duration),
) -> Option<u32> {
    let (record, role) = (record(vec![quorum(&[2, 3], 1)]), Role::Following(1));
    let own = leading(&record);
    let last = Bulletin {
        own,
        fault,
        streaming: Vec::new(),
        oldest_offset: 0,
        progress: None,
        hands_over: false,
    };
    let start = Duration::from_secs(100);
    let (mut contact, mut watch) = (Contact::heard(start), Watch::default());
    (1..400).find(|tenths| {
        let now = start + Duration::from_millis(100) * *tenths;
        each_tenth(&mut contact, &mut watch, now);
        let evidence = Evidence {
            now,
            after: Duration::from_secs(2),
            unreachable_after: Some(Duration::from_millis(700)),
            listening_since: Duration::ZERO,
            peers: std::iter::empty(),
            last_of_primary: Some((&last, contact)),
            me: member(2),
            record: Some(&record),
            volume: Volume::Whole,
            between_versions: false,
            led: 0,
            disk_stalls: false,
            role: &role,
            role_since: Duration::ZERO,
            watch: &watch,
            promoted: false,
            step_failed: false,
            failed_starts: 0,
            failed_seals: 0,
            sealed_at: Position::default(),
        };
        evidence.suspicion().is_some()
    })
}

#[test]
fn the_more_of_a_silent_primary_answers_the_longer_it_is_waited_for() {
    let unanswered = |contact: &mut Contact| {
        contact.note_knock();
        contact.note_own_link();
    };
    let times = [
        suspected_after(None, |contact, _, _| contact.refuses = true),
        suspected_after(None, |contact, _, _| unanswered(contact)),
        suspected_after(None, |contact, _, now| contact.note_answer(Answer::Kernel, now)),
        suspected_after(None, |contact, _, now| contact.note_answer(Answer::Server, now)),
        suspected_after(Some(Cause::StreamStalled), |contact, _, now| {
            contact.note_answer(Answer::Server, now)
        }),
        suspected_after(None, |contact, watch, now| {
            unanswered(contact);
            watch.log_arrived_at = Some(now);
        }),
    ];
    assert_eq!(times, [1, 7, 20, 300, 300, 300].map(Some));
}
