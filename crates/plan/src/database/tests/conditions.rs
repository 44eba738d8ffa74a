use holdfast_api::protocol::hazard::{Hazard, HazardKind};
use holdfast_api::protocol::record::Succession;

use super::*;

impl Case {
    /// The reasons of Ready and of Durable.
    fn reasons(&self) -> [&'static str; 2] {
        let health = health(&self.view());
        [health.ready.reason.name(), health.durable.reason.name()]
    }

    fn quorum(&mut self) -> &mut Quorum {
        &mut self.record_map.record.as_mut().unwrap().quorums[0]
    }
}

#[test]
fn an_idle_primary_is_ready_only_while_enough_voters_stream() {
    let mut case = Case::new();
    (case.report(1).streaming, case.instances[2].pod) = (vec![2], None);
    assert_eq!(case.reasons(), ["Serving", "Replicated"]);
    case.quorum().acks = 2;
    assert_eq!(case.reasons(), ["TooFewReplicas"; 2]);

    // A replica that has no vote acknowledges nothing.
    (case.quorum().acks, case.report(1).streaming) = (1, vec![4]);
    let ready = health(&case.view()).ready;
    assert!(!ready.holds && ready.message.ends_with("db-3: waiting for its pod"), "{ready:?}");
    case.report(1).activity = Activity::Other;
    assert_eq!(case.reasons(), ["NoPrimary", "TooFewReplicas"]);

    (case.quorum().acks, case.report(1).activity) = (0, Activity::Serving);
    assert_eq!(case.reasons(), ["Serving", "Async"]);
}

#[test]
fn etcds_leader_needs_a_majority_but_not_a_learner() {
    let mut case = Case::new();
    case.record_map.record.as_mut().unwrap().cluster = Some(Default::default());
    case.report(1).streaming.clear();
    assert_eq!(case.reasons(), ["TooFewReplicas"; 2]);
    case.quorum().voters.pop();
    assert_eq!(case.reasons()[0], "Serving");
}

#[test]
fn durable_needs_every_volume_that_the_record_counts_on() {
    let losses: [fn(&mut Case); 6] = [
        |case| (case.instances[1].claim, case.instances[1].pod) = (None, None),
        |case| (case.claim(2).deleting, case.pod(2).deleting) = (true, true),
        |case| drop(case.record_map.reports.remove(&2)),
        |case| case.report(2).member = Some(Member { ordinal: 2, nonce: 8 }),
        |case| case.report(2).disk_failed = true,
        |case| case.instances[1].lost_for = Some(WAIT),
    ];
    for lose in losses {
        let mut case = Case::new();
        lose(&mut case);
        let durable = health(&case.view()).durable;
        assert!(durable.reason.name() == "VolumeMissing" && durable.message.ends_with(": db-2"));
    }
}

#[test]
fn durable_outlasts_new_pods_a_switchover_and_hibernation() {
    let mut case = Case::new();
    *case.pod(3) = Pod { uid: "next".into(), ..Pod::default() };
    assert_eq!(case.reasons(), ["Serving", "Replicated"]);
    let claim =
        holdfast_api::protocol::record::Election { epoch: 2, cause: Cause::Rollout, prefer: None };
    case.record_map.record.as_mut().unwrap().election = Some(claim);
    case.report(1).streaming.clear();
    assert_eq!(case.reasons(), ["ChoosingPrimary", "Replicated"]);
    case.hibernated = true;
    case.instances.iter_mut().for_each(|instance| instance.pod = None);
    assert_eq!(case.reasons(), ["Hibernated", "Replicated"]);
}

#[test]
fn a_shared_node_counts_only_if_a_commit_could_be_on_it_alone() {
    let mut case = Case::new();
    case.pod(2).node = Some("n3".into());
    assert_eq!(case.reasons()[1], "Replicated");
    case.pod(2).node = Some("n1".into());
    assert_eq!(case.reasons()[1], "SharedNode");
    case.quorum().acks = 2;
    assert_eq!(case.reasons()[1], "Replicated");
}

#[test]
fn a_hazard_is_told_once_with_the_instances_that_have_it() {
    let hazard = |kind, message: &str| Hazard { kind, message: message.into() };
    let mut case = Case::new();
    (1..=2).for_each(|one| case.report(one).hazards.push(hazard(HazardKind::Notice, "unlogged")));
    assert_eq!(notices(&case.view()), ["db-1, db-2: unlogged"]);
    assert_eq!(case.reasons()[1], "Replicated");

    case.report(3).hazards.push(hazard(HazardKind::UnguardedCommits, "no guard"));
    assert_eq!(case.reasons()[1], "UnguardedCommits");
    case.report(1).hazards.push(hazard(HazardKind::UncopiedData, "a table"));
    let durable = health(&case.view()).durable;
    assert_eq!(
        (durable.reason.name(), &*durable.message),
        ("UncopiedData", "db-1: a table; db-3: no guard")
    );
    case.quorum().acks = 0;
    assert_eq!(health(&case.view()).durable.message, "db-1: a table");
}

#[test]
fn an_event_claims_only_what_the_record_knows() {
    let mut case = Case::new();
    (1..=3).for_each(|ordinal| case.report(ordinal).epoch = 5);
    let mut told = |from, last, outage| {
        let record = case.record_map.record.as_mut().unwrap();
        (record.epoch, record.succession) = (5, Some(Succession { from, cause: Cause::Silent }));
        case.report(1).outage_millis = outage;
        announcement(&case.view(), last)
            .map(|told| format!("{}: {}", told.reason.name(), told.message))
    };
    assert_eq!(told(2, 5, None), None);
    assert_eq!(
        told(2, 4, Some(1500)).unwrap(),
        "Failover: db-1 took over from db-2 in epoch 5, because the primary was silent. Writes were away for 1.50 s."
    );
    assert_eq!(
        told(1, 4, None).unwrap(),
        "Resumed: db-1 is the primary again in epoch 5, after the primary was silent."
    );
    for (from, last) in [(1, 3), (2, 3), (2, 6)] {
        let message = told(from, last, None).unwrap();
        assert!(message.contains(&format!("Epoch {last} was the last one seen")), "{message}");
        assert!(!message.contains("took over") && !message.contains("away"), "{message}");
    }
}
