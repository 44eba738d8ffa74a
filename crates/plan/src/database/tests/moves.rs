use holdfast_api::database::standby::{self as api, Remote, Source, Task};
use holdfast_api::protocol::Slot;
use holdfast_api::protocol::record::Position;
use holdfast_api::protocol::upgrade::{Stage, Upgrade};

use super::*;

impl Case {
    fn of(&mut self, ordinal: u8) -> &mut Report {
        self.record_map.reports.get_mut(&ordinal).unwrap()
    }

    fn converting() -> Self {
        let mut case = Case::new();
        case.record_map.upgrade = Some(Upgrade {
            inputs: String::new(),
            checked_at: Timestamp::UNIX_EPOCH,
            major: 18,
            build: Build { requested: "pg:2".into(), resolved: "pg@2".into() },
            stage: Stage::Converting { since: Timestamp::UNIX_EPOCH, epoch: 1 },
        });
        (1..=3).for_each(|ordinal| case.pod(ordinal).outdated = true);
        case
    }

    /// Its copies are at these offsets, and the first leads.
    fn standby(offsets: [u64; 3]) -> (Self, Task) {
        let mut case = Case::new();
        case.record_map.record = None;
        for (ordinal, offset) in (1..).zip(offsets) {
            let position = Some(Position { epoch: 1, offset });
            case.of(ordinal).standby = Some(api::Report { position, ..Default::default() });
        }
        let remote =
            Remote { host: "h".into(), port: 1, secret: "s".into(), user: None, ssl_mode: None };
        let source = Source::Server { remote, slot: None };
        (
            case,
            Task { source, major: 17, leader: 1, is_clone: false, promote: false, pinned: false },
        )
    }

    fn steered(&self, task: &Task) -> (u8, bool) {
        let task = standby::steer(&self.view(), task.clone());
        (task.leader, task.pinned)
    }
}

#[test]
fn an_upgrade_takes_writes_away_only_once_all_know_and_the_spare_replica_runs_the_new_image() {
    let mut case = Case::converting();
    case.of(2).revision = "older".into();
    assert_eq!(case.actions(), []);
    case.of(2).revision = "r".into();
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
    case.pod(3).outdated = false;
    assert_eq!(case.actions(), []);
    case.of(3).activity = Activity::OtherVersion;
    assert_eq!(case.actions(), [Action::DeletePod(1), Action::DeletePod(2)]);
}

#[test]
fn an_upgrade_is_given_up_for_a_pod_that_is_stuck_and_not_for_a_slow_conversion() {
    let (mut case, long) = (Case::converting(), Duration::from_secs(3000));
    let failure = |case: &Case, age| upgrade::failure(&case.view(), 1, age);
    assert!(failure(&case, long).unwrap().contains("ten minutes"));
    case.of(1).activity = Activity::OtherVersion;
    assert_eq!(failure(&case, long), None);
    case.pod(1).problem = Some("no such image".into());
    assert_eq!(failure(&case, long).unwrap(), "db-1: no such image");
    case.instances[0].pod = None;
    assert_eq!(failure(&case, 2 * WAIT), None);
}

#[test]
fn the_furthest_copy_takes_the_place_of_a_lost_leader_unless_that_may_have_promoted() {
    let (mut case, task) = Case::standby([9, 8, 7]);
    assert_eq!(case.steered(&task), (1, false));
    case.instances[0].lost_for = Some(WAIT);
    assert_eq!(case.steered(&task), (2, false));
    let pinned = Task { promote: true, pinned: true, ..task };
    assert_eq!(case.steered(&pinned), (1, true));
    case.instances[0].claim = None;
    assert_eq!(case.steered(&pinned), (2, false));
}

#[test]
fn a_leader_is_pinned_once_it_is_willing_and_no_other_copy_is_ahead() {
    for (offsets, expected) in [([9, 9, 7], (1, true)), ([8, 7, 9], (3, false))] {
        let (mut case, task) = Case::standby(offsets);
        let task = Task { promote: true, ..task };
        assert_eq!(case.steered(&task), (1, false));
        case.of(1).standby.as_mut().unwrap().may_promote = true;
        assert_eq!(case.steered(&task), expected);
    }
}

#[test]
fn a_slot_is_synced_only_on_every_replica_of_a_version_that_can() {
    let (mut case, slot) =
        (Case::new(), Slot { name: "feed".into(), failover: true, usable: true });
    let reason = |case: &Case| {
        slots::slots_synced(&case.view(), Timestamp::UNIX_EPOCH)
            .map(|verdict| verdict.reason.name())
    };
    assert_eq!(reason(&case), None);
    for (major, holder, expected) in
        [(16, 1, "VersionTooOld"), (17, 3, "Copying"), (17, 2, "Synced")]
    {
        case.record_map.record.as_mut().unwrap().major = Some(major);
        case.of(holder).slots = vec![slot.clone()];
        assert_eq!(reason(&case), Some(expected));
    }
    case.pod(3).ready = false;
    assert_eq!(reason(&case), Some("Paused"));
}

fn feed() -> Vec<Slot> {
    vec![Slot { name: "feed".into(), failover: true, usable: true }]
}

#[test]
fn a_hand_over_names_a_successor_only_if_the_replicas_differ() {
    let mut case = Case::new();
    (case.pod(1).outdated, case.of(1).slots, case.of(3).slots) = (true, feed(), feed());
    assert_eq!(case.actions(), [request(Some(3))]);
    case.of(2).slots = feed();
    assert_eq!(case.actions(), [request(None)]);
}

#[test]
fn a_handover_that_is_put_off_is_withdrawn_when_something_else_comes_first() {
    let mut case = Case::new();
    case.pod(1).outdated = true;
    let [Action::Request(pending)] = case.actions()[..] else { panic!() };
    case.record_map.request = Some(pending);
    assert_eq!(case.actions(), []);
    case.pod(2).outdated = true;
    assert_eq!(case.actions(), [Action::WithdrawRequest]);
    (case.pod(1).outdated, case.pod(2).outdated) = (false, false);
    assert_eq!(case.actions(), [Action::WithdrawRequest]);
}

#[test]
fn a_stale_replica_makes_the_database_unhealthy_and_holds_up_no_change() {
    let mut case = Case::new();
    (case.pod(2).ready, case.pod(2).agent_runs, case.of(2).stale) = (false, true, true);
    case.pod(3).outdated = true;
    assert_eq!(health(&case.view()).healthy.reason.name(), "Degraded");
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
}

#[test]
fn a_slot_that_the_next_primary_lacks_is_shown_until_it_is_back_or_for_a_day() {
    let at = |seconds| Timestamp::from_second(seconds).unwrap();
    let look = |case: &mut Case, seconds| {
        case.record_map.slots = slots::history(&case.view(), at(seconds));
        slots::slots_synced(&case.view(), at(seconds)).map(|verdict| verdict.reason.name())
    };
    let mut case = Case::new();
    case.record_map.record.as_mut().unwrap().major = Some(17);
    for (slots, expected) in
        [(feed(), Some("Copying")), (Vec::new(), None), (feed(), Some("Copying"))]
    {
        case.of(1).slots = slots;
        assert_eq!(look(&mut case, 0), expected);
    }

    (case.record_map.record.as_mut().unwrap().epoch, case.of(1).slots) = (2, Vec::new());
    assert_eq!(look(&mut case, 0), Some("Paused"));
    case.of(1).epoch = 2;
    for (seconds, is_certain, next) in [(0, false, 5), (5, true, 86400)] {
        assert_eq!(look(&mut case, seconds), Some("SlotLost"));
        assert_eq!(case.record_map.slots.lost[0].is_certain, is_certain);
        assert_eq!(slots::deadline(&case.record_map.slots, at(seconds)), Some(at(next)));
    }
    assert_eq!(slots::slots_synced(&case.view(), at(86400)), None);
    case.of(1).slots = feed();
    assert_eq!(look(&mut case, 6), Some("Copying"));
}
