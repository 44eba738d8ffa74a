use holdfast_api::database::Origin;
use holdfast_api::protocol::record::{Cause, Member, Quorum, Request};
use holdfast_api::protocol::{Build, Disk, Pressure, Restart};

use super::*;
use crate::founding::first_record;

const WAIT: Duration = Duration::from_secs(60);

/// Three healthy instances, led by the first.
struct Case {
    record_map: RecordMap,
    instances: Vec<Instance>,
    size: u8,
    image: &'static str,
    hibernated: bool,
    can_make_pods: bool,
    closed_until: Option<Timestamp>,
}

impl Case {
    fn new() -> Self {
        let member = |ordinal| Member { ordinal, nonce: 7 };
        let origin = Origin::default();
        let quorums = vec![Quorum { voters: vec![member(2), member(3)], acks: 1 }];
        let report = |ordinal| Report {
            member: Some(member(ordinal)),
            epoch: 1,
            activity: if ordinal == 1 { Activity::Serving } else { Activity::Streaming },
            has_data: true,
            revision: "r".into(),
            accounts: "a".into(),
            streaming: if ordinal == 1 { vec![2, 3] } else { Vec::new() },
            ..Report::default()
        };
        let pod = |ordinal| Pod {
            node: Some(format!("n{ordinal}")),
            image: "pg:1".into(),
            ready: true,
            agent_runs: true,
            ..Pod::default()
        };
        let instance = |ordinal| Instance {
            ordinal,
            claim: Some(Pvc::default()),
            pod: Some(pod(ordinal)),
            lost_for: None,
        };
        let record_map = RecordMap {
            record: Some(Record {
                established: 1,
                quorums,
                ..first_record(member(1), 1, Mode::Strict, "l".into(), origin)
            }),
            build: Some(Build { requested: "pg:1".into(), resolved: "pg@1".into() }),
            reports: (1..=3).map(|ordinal| (ordinal, report(ordinal))).collect(),
            ..RecordMap::default()
        };
        Case {
            record_map,
            instances: (1..=3).map(instance).collect(),
            size: 3,
            image: "pg:1",
            hibernated: false,
            can_make_pods: true,
            closed_until: None,
        }
    }

    fn pod(&mut self, ordinal: usize) -> &mut Pod {
        self.instances[ordinal - 1].pod.as_mut().unwrap()
    }

    fn claim(&mut self, ordinal: usize) -> &mut Pvc {
        self.instances[ordinal - 1].claim.as_mut().unwrap()
    }

    fn report(&mut self, ordinal: u8) -> &mut Report {
        self.record_map.reports.get_mut(&ordinal).unwrap()
    }

    fn view(&self) -> DatabaseView<'_> {
        DatabaseView {
            allow_collation_change: false,
            names: Names("db"),
            last: self.size,
            mode: Mode::Strict,
            rebuild_after: WAIT,
            hibernated: self.hibernated,
            can_make_pods: self.can_make_pods,
            closed_until: self.closed_until,
            image: self.image,
            revision: "r",
            accounts: "a",
            record_map: &self.record_map,
            routed_epoch: 0,
            instances: self.instances.clone(),
        }
    }

    fn actions(&self) -> Vec<Action> {
        plan(&self.view()).actions
    }
}

fn request(to: Option<u8>) -> Action {
    Action::Request(Request { epoch: 1, cause: Cause::Rollout, to })
}

fn create(ordinal: u8, requested: &str, image: &str) -> Action {
    Action::CreatePod { ordinal, requested: requested.into(), image: image.into() }
}

#[test]
fn a_settled_database_needs_nothing() {
    let case = Case::new();
    let (plan, health) = (plan(&case.view()), health(&case.view()));
    assert_eq!((plan.actions, plan.progressing.reason.name()), (Vec::new(), "UpToDate"));
    assert!(health.ready.holds && health.healthy.holds && health.durable.holds);
}

#[test]
fn replicas_roll_one_at_a_time_and_then_the_primary_hands_over() {
    let mut case = Case::new();
    (1..=3).for_each(|ordinal| case.pod(ordinal).outdated = true);
    for ordinal in [3, 2] {
        assert_eq!(case.actions(), [Action::DeletePod(ordinal as u8)]);
        (case.pod(ordinal).outdated, case.pod(ordinal).ready) = (false, false);
        assert_eq!(case.actions(), []);
        case.pod(ordinal).ready = true;
    }
    assert_eq!(case.actions(), [request(None)]);
}

#[test]
fn a_lowered_capacity_restarts_the_primary_in_place() {
    let mut case = Case::new();
    case.report(1).restart = Restart::NeededFirst;
    case.report(2).restart = Restart::AfterPrimary;
    assert_eq!(case.actions(), [request(Some(1))]);

    // The change is not done until the replicas have noticed that it is their turn.
    case.report(1).restart = Restart::NotNeeded;
    assert!(case.actions().is_empty() && plan(&case.view()).progressing.holds);
}

#[test]
fn one_pod_tries_a_new_image_and_the_others_keep_the_known_build() {
    let mut case = Case { image: "pg:2", ..Case::new() };
    (case.instances[1].pod, case.instances[2].pod) = (None, None);
    assert_eq!(case.actions(), [create(2, "pg:2", "pg:2"), create(3, "pg:1", "pg@1")]);
}

#[test]
fn a_stuck_pod_is_replaced_at_once_when_its_spec_is_taken_back() {
    let mut case = Case::new();
    *case.pod(3) = Pod {
        image: "bad".into(),
        outdated: true,
        problem: Some("ErrImagePull".into()),
        ..Pod::default()
    };
    case.pod(2).ready = false;
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
}

#[test]
fn a_lost_instance_is_rebuilt_after_the_wait_unless_it_may_hold_the_last_copy() {
    let mut case = Case::new();
    case.instances[2].lost_for = Some(WAIT / 2);
    assert_eq!(case.actions(), []);
    case.instances[2].lost_for = Some(WAIT);
    assert_eq!(case.actions(), [Action::DeleteClaim(3), Action::AbandonPod(3)]);

    (case.instances[0].lost_for, case.pod(1).ready) = (Some(WAIT), false);
    assert_eq!(case.actions(), []);
}

#[test]
fn an_instance_is_removed_only_once_it_is_no_voter() {
    let mut case = Case { size: 2, ..Case::new() };
    assert_eq!(case.actions(), []);
    case.record_map.record.as_mut().unwrap().quorums[0].voters.pop();
    case.report(1).revision = "older".into();
    assert_eq!(case.actions(), []);
    case.report(1).revision = "r".into();
    assert_eq!(case.actions(), [Action::DeleteClaim(3), Action::DeletePod(3)]);
}

#[test]
fn an_agent_that_has_yet_to_take_a_step_is_starting() {
    let mut case = Case::new();
    case.report(2).activity = Activity::Other;
    assert_eq!(case.view().state(&case.instances[1]), "starting");
}

#[test]
fn a_dead_primarys_last_report_is_not_believed() {
    let mut case = Case::new();
    case.report(2).lost_primary = true;
    assert!(!health(&case.view()).ready.holds);
    // A live primary would have noticed that replica's trouble too.
    case.report(1).streaming = vec![3];
    let health = health(&case.view());
    assert!(health.ready.holds && health.healthy.message.starts_with("db-2"));
}

#[test]
fn a_window_holds_back_changes_but_not_a_requested_restart_or_a_repair() {
    let mut case = Case { closed_until: Some(Timestamp::UNIX_EPOCH), ..Case::new() };
    assert_eq!(plan(&case.view()).progressing.reason.name(), "UpToDate");
    (case.pod(3).outdated, case.report(1).restart) = (true, Restart::NeededFirst);
    case.claim(2).outdated = true;
    let held = plan(&case.view());
    assert_eq!((held.actions, held.progressing.reason.name()), (Vec::new(), "WaitingForWindow"));

    case.pod(2).restart_requested = true;
    assert_eq!(case.actions(), [Action::DeletePod(2)]);
    (case.pod(2).restart_requested, case.pod(3).ready) = (false, false);
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
}

#[test]
fn hibernation_deletes_the_pods_and_nothing_else() {
    let mut case = Case { hibernated: true, size: 2, ..Case::new() };
    case.instances[2].lost_for = Some(WAIT);
    assert_eq!(case.actions(), [2, 3].map(Action::DeletePod));
    (case.instances[1].pod, case.pod(3).deleting) = (None, true);
    assert_eq!(case.actions(), [Action::DeletePod(1)]);
    case.claim(1).deleting = true;
    assert_eq!(
        (case.actions(), plan(&case.view()).progressing.reason.name()),
        (Vec::new(), "LastCopy")
    );
    case.instances.iter_mut().for_each(|instance| instance.pod = None);
    assert_eq!(
        (case.actions(), health(&case.view()).ready.reason.name()),
        (Vec::new(), "Hibernated")
    );
}

#[test]
fn volumes_move_one_at_a_time_and_never_the_primarys() {
    let mut case = Case::new();
    (1..=3).for_each(|ordinal| case.claim(ordinal).outdated = true);
    for ordinal in [3, 2] {
        assert_eq!(case.actions(), [Action::Vacate(Some(ordinal as u8))]);
        (*case.claim(ordinal), case.pod(ordinal).ready) = (Pvc::default(), false);
        assert_eq!(case.actions(), []);
        case.pod(ordinal).ready = true;
    }
    assert_eq!(case.actions(), [request(None)]);

    case.claim(2).outdated = true;
    for size in [2, 1] {
        case.size = size;
        case.instances.truncate(size.into());
        assert_eq!(case.actions(), []);
    }
}

#[test]
fn a_claim_that_never_got_a_volume_is_made_anew_at_once() {
    let mut case = Case::new();
    (case.record_map.record, *case.claim(1)) =
        (None, Pvc { outdated: true, unbound: true, deleting: false });
    assert_eq!(case.actions(), [Action::DeleteClaim(1)]);
    case.claim(1).deleting = true;
    assert_eq!(case.actions(), [Action::DeletePod(1)]);
}

#[test]
fn pressure_names_the_instance_that_knows_its_cause() {
    let mut case = Case::new();
    assert!(!disk_pressure(&case.view(), "").holds);
    let disk = |needed, cause| Some(Disk { capacity: 100, needed, pressure: Some(cause) });
    case.report(1).disk = disk(85, Pressure::Slot("reader".into()));
    case.report(2).disk = disk(90, Pressure::Data);
    let verdict = disk_pressure(&case.view(), "");
    assert!(verdict.reason.name() == "Slot" && verdict.message.starts_with("db-1 has filled 85%"));
}

#[test]
fn pods_with_a_broken_sidecar_go_one_at_a_time_and_the_primarys_last() {
    let mut case = Case::new();
    for ordinal in 1..=3 {
        let pod = case.pod(ordinal);
        (pod.ready, pod.outdated, pod.problem) = (false, true, Some("it keeps exiting".into()));
    }
    for ordinal in [2, 3] {
        assert_eq!(case.actions(), [Action::DeletePod(ordinal as u8)]);
        *case.pod(ordinal) = Pod::default();
        assert_eq!(case.actions(), []);
        (case.pod(ordinal).agent_runs, case.pod(ordinal).ready) = (true, true);
    }
    assert_eq!(case.actions(), [Action::DeletePod(1)]);
    case.claim(1).deleting = true;
    assert_eq!(case.actions(), []);
}

#[test]
fn nothing_is_taken_down_that_could_not_come_back() {
    let mut case = Case { can_make_pods: false, ..Case::new() };
    (case.claim(3).outdated, case.report(2).restart) = (true, Restart::Needed);
    assert_eq!(case.actions(), []);
}

#[test]
fn a_quota_that_is_nearly_full_waits_for_no_window() {
    let mut case = Case { closed_until: Some(Timestamp::UNIX_EPOCH), ..Case::new() };
    case.report(3).restart = Restart::Needed;
    assert_eq!(case.actions(), []);
    let pressure = Some(Pressure::QuotaInForce);
    case.report(1).disk = Some(Disk { capacity: 100, needed: 40, pressure });
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
}

#[test]
fn a_restart_that_clients_wait_for_waits_for_no_window() {
    let mut case = Case { closed_until: Some(Timestamp::UNIX_EPOCH), ..Case::new() };
    case.report(2).restart = Restart::Urgent;
    assert_eq!(case.actions(), [Action::DeletePod(2)]);
}

mod conditions;
mod images;
mod moves;
mod removal;
mod spreading;
mod vacating;
