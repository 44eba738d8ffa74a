use super::*;

impl Case {
    fn vacating() -> Self {
        let mut case = Case::new();
        (case.claim(3).outdated, case.record_map.vacating) = (true, Some(3));
        case
    }

    fn unseat(&mut self, ordinal: u8) {
        let quorum = &mut self.record_map.record.as_mut().unwrap().quorums[0];
        quorum.voters.retain(|voter| voter.ordinal != ordinal);
    }
}

#[test]
fn a_sound_volume_is_deleted_only_once_it_has_lost_its_vote() {
    let mut case = Case::vacating();
    assert_eq!(case.record_map.seats(1..=3), [1, 2]);
    assert_eq!(case.actions(), []);
    case.unseat(3);
    case.report(1).revision = "older".into();
    assert_eq!(case.actions(), []);
    case.report(1).revision = "r".into();
    assert_eq!(case.actions(), [Action::DeleteClaim(3)]);
    case.claim(3).deleting = true;
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
    case.pod(3).deleting = true;
    assert_eq!(case.actions(), []);
    (case.instances[2].claim, case.instances[2].pod) = (None, None);
    assert_eq!(case.actions(), [Action::Vacate(None), Action::CreateClaim(3)]);
}

#[test]
fn a_replica_gets_its_vote_back_when_it_is_needed_or_has_no_reason_to_move() {
    let changes: [fn(&mut Case); 6] = [
        |case| case.closed_until = Some(jiff::Timestamp::MAX),
        |case| case.report(1).streaming = vec![3],
        |case| case.claim(2).deleting = true,
        |case| case.claim(3).outdated = false,
        |case| case.size = 2,
        |case| case.can_make_pods = false,
    ];
    for change in changes {
        let mut case = Case::vacating();
        case.unseat(3);
        change(&mut case);
        assert_eq!(case.actions(), [Action::Vacate(None)]);
    }
}

#[test]
fn a_replica_that_signs_in_anew_stays_without_a_vote_and_keeps_its_volume() {
    let mut case = Case::vacating();
    case.unseat(3);
    (case.claim(3).outdated, case.report(1).streaming) = (false, vec![2]);
    assert_eq!(case.actions(), []);
}

#[test]
fn a_primary_whose_claim_is_being_deleted_hands_over_without_waiting_for_the_others() {
    let mut case = Case::new();
    (case.claim(1).deleting, case.pod(2).ready) = (true, false);
    case.instances[1].lost_for = Some(WAIT);
    assert_eq!(case.actions(), [request(Some(3))]);
    case.claim(3).deleting = true;
    assert_eq!(case.actions(), []);

    let mut case = Case { size: 2, ..Case::new() };
    case.claim(1).deleting = true;
    assert_eq!(case.actions(), [request(Some(2))]);
}
