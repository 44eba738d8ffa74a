use holdfast_api::protocol::Moves;

use super::*;
use crate::database::spread::{fruitless, is_worth_trying, notes};

impl Case {
    /// The second instance is on the primary's node.
    fn crowded(relocation: Relocation) -> Self {
        let mut case = Case::new();
        (case.pod(2).node, case.pod(2).relocation) = (Some("n1".into()), relocation);
        case
    }
}

#[test]
fn a_replica_leaves_a_shared_node_with_its_volume_if_it_can() {
    assert_eq!(Case::crowded(Relocation::Volume).actions(), [Action::Vacate(Some(2))]);

    let mut case = Case::crowded(Relocation::Pod);
    (case.pod(3).node, case.pod(3).relocation) = (Some("n1".into()), Relocation::Volume);
    case.pod(1).relocation = Relocation::Pod;
    assert_eq!(case.actions(), [Action::DeletePod(2)]);
}

#[test]
fn nothing_moves_unless_all_is_well_and_a_window_is_open() {
    let obstacles: [fn(&mut Case); 6] = [
        |case| case.pod(3).ready = false,
        |case| case.report(1).streaming = vec![2],
        |case| case.report(3).member = Some(Member { ordinal: 3, nonce: 8 }),
        |case| case.can_make_pods = false,
        |case| case.closed_until = Some(Timestamp::UNIX_EPOCH),
        |case| {
            case.record_map.request = Some(Request { epoch: 1, cause: Cause::Requested, to: None })
        },
    ];
    for obstruct in obstacles {
        let mut case = Case::crowded(Relocation::Volume);
        obstruct(&mut case);
        assert_eq!(case.actions(), []);
    }
}

#[test]
fn of_two_instances_none_loses_its_volume() {
    let mut case = Case { size: 2, ..Case::crowded(Relocation::Volume) };
    case.instances.pop();
    case.record_map.record.as_mut().unwrap().quorums[0].voters.pop();
    assert_eq!(case.actions(), []);
    assert!(notes(&case.view())[0].ends_with("add a third instance"));
    assert_eq!(plan(&DatabaseView { mode: Mode::Available, ..case.view() }).actions, []);
}

#[test]
fn no_volume_is_given_up_while_a_clone_would_lack_some_of_its_data() {
    use holdfast_api::protocol::hazard::{Hazard, HazardKind};
    let mut case = Case::crowded(Relocation::Volume);
    assert_eq!(case.actions(), [Action::Vacate(Some(2))]);
    case.report(1).hazards = vec![Hazard { kind: HazardKind::UncopiedData, message: "t".into() }];
    assert_eq!(case.actions(), []);
}

#[test]
fn a_replica_that_has_to_stay_is_a_note_and_no_change() {
    let case = Case::crowded(Relocation::Impossible("it is the only node".into()));
    assert_eq!(
        (case.actions(), plan(&case.view()).progressing.reason.name()),
        (Vec::new(), "UpToDate")
    );
    assert_eq!(
        notes(&case.view()),
        ["the node n1 holds 2 instances, and db-2 stays there, because it is the only node"]
    );
}

#[test]
fn a_move_that_led_nowhere_is_not_made_again_until_something_differs() {
    let mut case = Case::crowded(Relocation::Volume);
    case.record_map.moves =
        Some(Moves { revision: "r".into(), crowding: 1, offers: vec!["a".into()] });
    let tries =
        |case: &Case, revision, offer| is_worth_trying(fruitless(&case.view(), revision), offer);
    assert!(!tries(&case, "r", "a") && tries(&case, "r", "b") && tries(&case, "other", "a"));
    case.record_map.moves.as_mut().unwrap().offers.extend(["b".into(), "c".into()]);
    assert!(!tries(&case, "r", "d"));

    // A pod that is only on its way proves nothing.
    (case.pod(2).node, case.pod(2).ready) = (Some("n2".into()), false);
    assert!(fruitless(&case.view(), "r").is_some());
    case.pod(2).ready = true;
    assert!(fruitless(&case.view(), "r").is_none());
}
