use super::*;

fn lose(case: &mut Case, ordinal: usize) {
    (case.instances[ordinal - 1].lost_for, case.pod(ordinal).ready) = (Some(WAIT), false);
}

#[test]
fn a_lost_volume_stays_until_a_replica_has_caught_up_or_none_can() {
    let (mut case, rebuild) = (Case::new(), [Action::DeleteClaim(3), Action::AbandonPod(3)]);
    lose(&mut case, 3);
    case.report(1).streaming.clear();
    assert_eq!(case.actions(), []);
    case.report(1).streaming = vec![2];
    assert_eq!(case.actions(), rebuild);

    case.report(1).streaming.clear();
    case.instances[2].lost_for = Some(2 * WAIT);
    assert_eq!(case.actions(), rebuild);
    case.report(2).has_data = false;
    assert_eq!(case.actions(), []);
}

#[test]
fn of_two_lost_volumes_one_is_replaced_first() {
    let mut case = Case::new();
    case.report(1).streaming.clear();
    [2, 3].into_iter().for_each(|ordinal| lose(&mut case, ordinal));
    assert_eq!(case.actions(), [Action::DeleteClaim(2), Action::AbandonPod(2)]);
}

#[test]
fn a_lost_founder_is_replaced_only_if_nobody_has_seen_its_record() {
    let mut case = Case::new();
    (case.record_map.record, case.record_map.founder) = (None, Some(1));
    lose(&mut case, 1);
    assert_eq!(case.actions(), []);
    (case.report(2).epoch, case.report(3).epoch) = (0, 0);
    assert_eq!(case.actions(), [Action::DeleteClaim(1), Action::AbandonPod(1)]);
    case.record_map.founder = None;
    assert_eq!(case.actions(), []);

    case.record_map.founder = Some(1);
    case.record_map.reports.retain(|ordinal, _| *ordinal == 1);
    assert_eq!(case.actions(), []);
}

#[test]
fn a_stuck_primary_whose_claim_is_being_deleted_keeps_its_pod_while_it_has_data() {
    let mut case = Case { size: 1, ..Case::new() };
    case.instances.truncate(1);
    (case.claim(1).deleting, case.report(1).has_data) = (true, true);
    (case.pod(1).ready, case.pod(1).agent_runs) = (false, false);
    case.pod(1).problem = Some("it keeps exiting".into());
    assert_eq!(case.actions(), []);
    case.report(1).has_data = false;
    assert_eq!(case.actions(), [Action::DeletePod(1)]);
}

#[test]
fn no_volume_is_deleted_on_the_word_of_a_record_that_the_route_has_passed() {
    let mut case = Case::new();
    lose(&mut case, 3);
    let epoch = case.record_map.record.as_ref().unwrap().epoch;
    let actions = |routed_epoch| plan(&DatabaseView { routed_epoch, ..case.view() }).actions;
    assert_eq!(actions(epoch), [Action::DeleteClaim(3), Action::AbandonPod(3)]);
    assert_eq!(actions(epoch + 1), []);
}

#[test]
fn a_lost_volume_also_waits_for_a_replica_that_is_to_be_removed() {
    let mut case = Case { size: 2, ..Case::new() };
    lose(&mut case, 2);
    case.report(1).streaming.clear();
    assert_eq!(case.actions(), []);
    case.report(1).streaming = vec![3];
    assert_eq!(case.actions(), [Action::DeleteClaim(2), Action::AbandonPod(2)]);
}
