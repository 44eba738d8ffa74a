use holdfast_api::backup::restore::Goal;
use proptest::prelude::*;

use super::*;
use crate::recovery::Unfinished;
use crate::recovery::simulation::*;

/// A lineage with a first backup at `from` + 2, and then `count` of the schedule `s`, 10 s apart.
fn scheduled(id: &str, from: i64, count: i64) -> Lineage {
    let mut simulation = Simulation::start(id, from);
    for number in 1..=count {
        simulation.now = from + 10 * number - 3;
        simulation.run(&[
            Event::Write(2),
            Event::Ship(0),
            Event::Backup,
            Event::Write(1),
            Event::Ship(0),
        ]);
    }
    simulation.lineage.backups[1..].iter_mut().for_each(|base| base.schedule = Some("s".into()));
    simulation.lineage
}

fn rules(now: i64, count: Option<u16>, window: Option<i64>) -> Rules {
    let policy = Policy { count, window: window.map(SignedDuration::from_secs) };
    Rules { now: at(now), policies: [("s".into(), policy)].into(), ..Rules::default() }
}

fn apply(lineage: &Lineage, removal: &Removal) -> Lineage {
    let mut left = lineage.clone();
    left.backups.retain(|base| !removal.backups.contains(&base.id));
    left.chunks.retain(|chunk| !removal.chunks.contains(chunk));
    left
}

/// The seconds at which the remaining backups finished, and the first that can be restored.
fn outcome(lineage: &Lineage, rules: &Rules) -> (Vec<i64>, i64) {
    let left = apply(lineage, &plan(std::slice::from_ref(lineage), &lineage.id, rules).unwrap()[0]);
    let finished = left.backups.iter().map(|base| base.finished_at.as_second());
    (finished.collect(), left.windows()[0].from.0.as_second())
}

#[test]
fn a_snapshot_holds_the_log_after_it_and_no_stored_backup() {
    let lineage = scheduled("a", 0, 5);
    let needed = lineage.backups[2].end.offset;
    let held = Rules { snapshots_need: [("a".into(), needed)].into(), ..rules(60, Some(1), None) };
    let left = apply(&lineage, &plan(std::slice::from_ref(&lineage), "a", &held).unwrap()[0]);
    let spans = left.spans(&left.history().unwrap());
    assert!(
        spans.len() == 1 && spans[0].start <= needed && left.chunks.len() < lineage.chunks.len()
    );
    assert_eq!(left.backups.len(), 1);
}

#[test]
fn a_count_and_a_window_keep_what_either_asks_for() {
    let lineage = scheduled("a", 0, 5);
    for (count, window, backups, from) in [
        (None, None, vec![2, 10, 20, 30, 40, 50], 2),
        (Some(9), None, vec![2, 10, 20, 30, 40, 50], 2),
        (Some(2), None, vec![40, 50], 40),
        (None, Some(25), vec![30, 40, 50], 30),
        (Some(1), Some(25), vec![30, 40, 50], 30),
        (Some(4), Some(5), vec![20, 30, 40, 50], 50),
    ] {
        assert_eq!(
            outcome(&lineage, &rules(60, count, window)),
            (backups, from),
            "{count:?} {window:?}"
        );
    }
}

#[test]
fn a_backup_that_a_person_took_stays_without_its_log() {
    let mut lineage = scheduled("a", 0, 3);
    (lineage.backups[1].schedule, lineage.backups[1].automatic) = (None, false);
    assert_eq!(outcome(&lineage, &rules(9_000_000, Some(1), None)), (vec![10, 30], 30));
}

#[test]
fn an_attachment_stays_with_the_chunk_that_its_entry_begins_in() {
    let mut lineage = scheduled("a", 0, 3);
    let (floor, time) = (lineage.backups[3].end.offset, Timestamp::from_millisecond(1).unwrap());
    let attachment = |start| Chunk { epoch: 1, start, end: start, time, ..Chunk::default() };
    lineage.chunks.extend([attachment(0), attachment(floor - 1)]);
    let removal = plan(&[lineage], "a", &rules(60, Some(1), None)).unwrap().remove(0);
    let removed = removal.chunks.into_iter().filter(|chunk| chunk.attachment().is_some());
    assert_eq!(Vec::from_iter(removed), [attachment(0)]);
}

#[test]
fn the_last_good_backup_stays_however_old_it_is() {
    let lineage = scheduled("a", 0, 3);
    assert_eq!(outcome(&lineage, &rules(9_000_000, None, Some(5))), (vec![30], 30));
    let doubtful = ["0020".into(), "0030".into()].into();
    let rules = Rules { doubtful, ..rules(9_000_000, Some(1), None) };
    assert_eq!(outcome(&lineage, &rules), (vec![10, 20, 30], 10));
}

#[test]
fn what_builds_on_a_doubtful_backup_replaces_none() {
    let mut lineage = scheduled("a", 0, 3);
    lineage.backups[3].parents = vec!["0020".into()];
    let rules = Rules { doubtful: ["0020".into()].into(), ..rules(40, Some(1), None) };
    assert_eq!(outcome(&lineage, &rules), (vec![10, 20, 30], 10));
}

#[test]
fn of_the_damaged_backups_after_the_last_good_one_the_first_and_the_last_stay() {
    let mut lineage = scheduled("a", 0, 6);
    lineage.backups[3..].iter_mut().for_each(|base| base.damage = Some("a page".into()));
    assert_eq!(outcome(&lineage, &rules(70, Some(1), None)), (vec![20, 30, 60], 20));
}

#[test]
fn a_backup_keeps_its_log_until_its_drill_is_over() {
    let (pinned, awaiting_drill) = (["0010".into()].into(), ["0010".into()].into());
    let rules = Rules { pinned, awaiting_drill, ..rules(40, Some(1), None) };
    assert_eq!(outcome(&scheduled("a", 0, 3), &rules), (vec![10, 30], 10));
}

#[test]
fn the_log_waits_a_while_for_a_schedule_that_is_gone() {
    let mut lineage = scheduled("a", 0, 3);
    lineage.backups[1].schedule = Some("absent".into());
    let from = |now| outcome(&lineage, &rules(now, Some(1), None)).1;
    assert_eq!([9, 10].map(|second| from(ABSENCE.as_secs() + second)), [2, 30]);
}

#[test]
fn what_is_pinned_built_on_or_another_schedules_stays_without_its_log() {
    let mut lineage = scheduled("a", 0, 6);
    lineage.backups[1].schedule = Some("absent".into());
    let now = ABSENCE.as_secs() + 70;
    lineage.backups[6].parents = vec!["0050".into()];
    let running =
        Unfinished { id: "0065".into(), started_at: at(now), parents: vec!["0030".into()] };
    lineage.unfinished.push(running);
    let rules = Rules { pinned: ["0002".into()].into(), ..rules(now, Some(1), None) };
    assert_eq!(outcome(&lineage, &rules), (vec![2, 10, 30, 50, 60], 60));
    assert!(plan_one(&lineage, "0050", at(70)).unwrap_err().ends_with("0060"));
    assert!(plan_one(&lineage, "0030", at(70)).unwrap_err().ends_with("0065"));
    assert_eq!(plan_one(&lineage, "0060", at(70)).unwrap().backups, ["0060"]);
}

#[test]
fn leftovers_are_swept_only_after_their_backup_must_have_given_up() {
    let mut lineage = scheduled("a", 0, 1);
    lineage.unfinished.push(Unfinished { id: "u".into(), started_at: at(0), parents: Vec::new() });
    let swept =
        |now| plan(&[lineage.clone()], "a", &rules(now, None, None)).unwrap()[0].leftovers.len();
    assert_eq!([LONGEST_BACKUP.as_secs() + 3600, GRACE.as_secs()].map(swept), [0, 1]);
}

#[test]
fn an_ancestor_expires_with_its_heir_and_no_other_lineage_is_touched() {
    let heir = |from| Lineage { ancestors: vec!["a".into()], ..scheduled("b", from, 2) };
    let of_a = |lineages: [Lineage; 2], count| {
        let removals = plan(&lineages, "b", &rules(900, Some(count), None)).unwrap();
        removals
            .into_iter()
            .find(|one| one.lineage == "a")
            .map(|one| (one.backups.len(), one.whole))
    };
    assert_eq!(of_a([scheduled("a", 0, 3), heir(100)], 3), Some((3, false)));
    assert_eq!(of_a([scheduled("a", 0, 3), heir(100)], 2), Some((3, false)));
    let mut later = heir(100);
    later.created_at = Some(at(40));
    assert_eq!(of_a([scheduled("a", 0, 3), later], 2), Some((4, true)));

    let (stranger, went_on_elsewhere) = (scheduled("b", 100, 2), scheduled("a", 0, 30));
    assert_eq!(of_a([scheduled("a", 0, 3), stranger], 1), None);
    assert_eq!(of_a([went_on_elsewhere, heir(100)], 1), None);
    let unlisted = Lineage { backups: Vec::new(), chunks: Vec::new(), ..scheduled("a", 0, 3) };
    assert_eq!(of_a([unlisted, heir(100)], 1), None);
    let no_backup_yet = Lineage { backups: Vec::new(), ..heir(100) };
    assert_eq!(of_a([scheduled("a", 0, 3), no_backup_yet], 1), Some((0, false)));
}

/// An archive whose backups are of two schedules or of none, and some of them incremental.
fn archives() -> impl Strategy<Value = (Simulation, Rules)> {
    let policy = || (prop::option::of(1..3u16), prop::option::of(1..20i64));
    let kinds = any::<[(u8, bool); 32]>();
    (simulations(), kinds, policy(), policy()).prop_map(|(mut simulation, kinds, first, second)| {
        let mut chain = Vec::new();
        for (base, (owner, incremental)) in simulation.lineage.backups.iter_mut().zip(kinds) {
            base.schedule =
                ["s", "s", "s", "t"].get(usize::from(owner % 5)).map(|name| name.to_string());
            chain.retain(|_| incremental);
            base.parents = chain.clone();
            chain.push(base.id.clone());
        }
        let mut both = rules(simulation.now, first.0, first.1);
        if second.1.is_some() {
            both.policies.insert("t".into(), rules(0, second.0, second.1).policies["s"]);
        }
        (simulation, both)
    })
}

fn assert_keeps_its_promises(simulation: &Simulation, rules: &Rules, left: &Lineage) {
    let before = &simulation.lineage;
    let restores = |lineage: &Lineage, goal| {
        let planned = ask(std::slice::from_ref(lineage), query(goal));
        planned.iter().for_each(|plan| simulation.judge(goal, plan));
        planned.is_ok()
    };
    assert!(restores(left, Goal::EndOfLog));
    let history = before.history().unwrap();
    for (name, policy) in &rules.policies {
        let good = before.backups.iter().rev().filter(|base| history.includes(base.end));
        let counted = good.filter(|base| base.schedule.as_ref() == Some(name));
        let counted: Vec<_> = counted.take(policy.count.unwrap_or(0).into()).collect();
        assert!(counted.iter().all(|base| left.backups.contains(base)));
        let from = window_start(policy, rules).or(counted.last().map(|base| base.finished_at));
        for second in from.map_or(0, |from| from.as_second())..=simulation.now {
            assert_eq!(
                restores(left, Goal::Time(at(second))),
                restores(before, Goal::Time(at(second)))
            );
        }
    }
    for window in left.windows() {
        assert!(restores(left, Goal::Time(window.from.0)));
    }
    let mut parents = left.backups.iter().flat_map(|base| &base.parents);
    assert!(parents.all(|id| left.backups.iter().any(|base| base.id == *id)));
}

proptest! {
    #![proptest_config(holdfast_fuzz::seeded(2000))]

    #[test]
    fn all_that_was_promised_still_restores_and_a_second_pass_removes_nothing((simulation, rules) in archives()) {
        let removals = plan(std::slice::from_ref(&simulation.lineage), "a", &rules).unwrap();
        let left = apply(&simulation.lineage, &removals[0]);
        assert_keeps_its_promises(&simulation, &rules, &left);
        prop_assert_eq!(plan(&[left], "a", &rules).unwrap(), [Removal { lineage: "a".into(), ..Removal::default() }]);
    }

    #[test]
    fn a_short_listing_breaks_no_promise((simulation, rules) in archives(), hidden in any::<[u64; 2]>()) {
        let (mut listed, mut bits) = (simulation.lineage.clone(), hidden);
        let mut shows = |list: usize| {
            bits[list] = bits[list].rotate_right(1);
            bits[list] & 1 == 1
        };
        // The repository finds a hidden incremental backup through its parent.
        listed.backups.retain(|base| !base.parents.is_empty() || shows(0));
        listed.chunks.retain(|_| shows(1));
        let removals = plan(&[listed], "a", &rules).unwrap();
        assert_keeps_its_promises(&simulation, &rules, &apply(&simulation.lineage, &removals[0]));
    }
}

#[test]
fn the_last_proven_backup_stays_and_a_damaged_one_stands_in_for_none() {
    let mut lineage = scheduled("a", 0, 5);
    for proven in [1, 2] {
        lineage.backups[proven].drilled_at = Some(at(55));
    }
    assert_eq!(outcome(&lineage, &rules(60, Some(1), None)), (vec![20, 50], 50));
    lineage.backups[5].damage = Some("a page".into());
    assert_eq!(outcome(&lineage, &rules(60, Some(1), None)), (vec![20, 40, 50], 40));
}
