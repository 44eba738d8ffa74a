use proptest::prelude::*;

use super::simulation::*;
use super::*;

fn goals(simulation: &Simulation) -> impl Iterator<Item = Goal> {
    let times = (95..simulation.now + 5).map(|second| Goal::Time(at(second)));
    let positions = (0..simulation.log().len() as u64 + 3).map(Goal::Position);
    times.chain(positions).chain([Goal::EndOfLog, Goal::EndOfBackup])
}

proptest! {
    #![proptest_config(holdfast_fuzz::seeded(256))]

    #[test]
    fn an_intact_archive_restores_exactly_what_is_in_its_window(simulation in simulations()) {
        let lineages = [simulation.lineage.clone()];
        let window = (102, simulation.now);
        let windows: Vec<_> = lineages[0].windows().into_iter().map(|one| (one.from.0, one.until.unwrap().0)).collect();
        prop_assert_eq!(windows, [(at(window.0), at(window.1))]);
        for goal in goals(&simulation) {
            let reachable = match goal {
                Goal::Time(time) => (window.0..=window.1).contains(&time.as_second()),
                Goal::Position(offset) => (1..=simulation.log().len() as u64).contains(&offset),
                _ => true,
            };
            let planned = ask(&lineages, query(goal));
            prop_assert_eq!(planned.is_ok(), reachable, "{:?}: {:?}", goal, planned);
            planned.iter().for_each(|plan| simulation.judge(goal, plan));
        }
    }

    #[test]
    fn joining_chunks_changes_no_window(simulation in simulations()) {
        let mut lineage = simulation.lineage.clone();
        let history = lineage.history().unwrap();
        lineage.chunks.dedup_by(|next, last| last.absorb(next, history.shares(last.epoch).unwrap_or(0)));
        prop_assert_eq!(lineage.windows(), simulation.lineage.windows());
    }

    #[test]
    fn with_objects_missing_it_is_exact_or_refuses(simulation in simulations(), lost in any::<[prop::sample::Index; 3]>()) {
        let mut lineage = simulation.lineage.clone();
        lineage.backups.remove(lost[0].index(lineage.backups.len()));
        for index in &lost[1..] {
            // Only a later object can show that the last one is missing.
            lineage.chunks.remove(index.index(lineage.chunks.len() - 1));
        }
        let windows = lineage.windows();
        for goal in goals(&simulation) {
            let planned = ask(std::slice::from_ref(&lineage), query(goal));
            planned.iter().for_each(|plan| simulation.judge(goal, plan));
            if let Goal::Time(time) = goal {
                let advertised = windows.iter().any(|one| (one.from.0..=one.until.as_ref().unwrap().0).contains(&time));
                prop_assert_eq!(planned.is_ok(), advertised, "{}: {:?}", time, planned);
            }
        }
    }
}

/// A lineage with a backup at `from` + 2, and a log up to `from` + 100.
fn lineage(id: &str, from: i64, follows: &[&str]) -> Lineage {
    let mut simulation = Simulation::start(id, from);
    simulation.now = from + 98;
    simulation.run(&[Event::Write(1), Event::Ship(0)]);
    let follows: Vec<_> = follows.iter().map(|id| id.to_string()).collect();
    Lineage { ancestors: follows.clone(), follows, ..simulation.lineage }
}

#[test]
fn a_restore_follows_the_ancestry_to_the_lineage_that_was_live() {
    let lineages =
        [lineage("a", 0, &[]), lineage("b", 200, &["a"]), lineage("c", 400, &["a", "b"])];
    let chosen = |goal| ask(&lineages, query(goal)).map(|plan| plan.lineage);
    assert_eq!(
        [Goal::EndOfLog, Goal::Time(at(50)), Goal::Time(at(250))].map(|goal| chosen(goal).unwrap()),
        ["c", "a", "b"]
    );
    let between = chosen(Goal::Time(at(150))).unwrap_err();
    assert!(
        between.contains("from 1970-01-01T00:00:02Z to 1970-01-01T00:01:40Z, and from"),
        "{between}"
    );
}

#[test]
fn a_time_is_never_taken_from_a_history_that_was_not_this_databases() {
    let named = |time| Query { lineage: Some("b".into()), ..query(Goal::Time(at(time))) };
    let stranger =
        [lineage("a", 0, &[]), Lineage { ancestors: Vec::new(), ..lineage("b", 200, &["a"]) }];
    assert!(ask(&stranger, named(50)).is_err());
    let went_on_elsewhere = [lineage("a", 0, &[]), lineage("b", 50, &["a"])];
    assert_eq!([50, 51].map(|time| ask(&went_on_elsewhere, named(time)).is_ok()), [true, false]);
}

#[test]
fn an_ancestors_backup_does_not_pass_for_the_end_of_its_descendant() {
    let lineages = [lineage("a", 0, &[]), lineage("b", 200, &["a"])];
    let from_a =
        |goal| Query { lineage: Some("b".into()), backup_id: Some("0002".into()), ..query(goal) };
    assert!(ask(&lineages, from_a(Goal::EndOfLog)).unwrap_err().contains("earlier lineage a"));
    assert_eq!(ask(&lineages, from_a(Goal::Time(at(50)))).unwrap().lineage, "a");
}

#[test]
fn a_chunk_without_a_time_does_not_move_the_search() {
    let mut lineage = lineage("a", 0, &[]);
    let timeless =
        Chunk { start: 2, end: 3, time: Timestamp::UNIX_EPOCH, ..lineage.chunks.remove(0) };
    lineage.chunks.push(timeless);
    assert_eq!(ask(&[lineage], query(Goal::Time(at(50)))).unwrap().search_from, Some(1));
}

#[test]
fn unrelated_or_concurrent_lineages_must_be_named() {
    for lineages in [
        [lineage("a", 0, &[]), lineage("b", 200, &[])],
        [lineage("a", 0, &[]), lineage("b", 10, &["a"])],
    ] {
        assert!(ask(&lineages, query(Goal::EndOfLog)).unwrap_err().contains("several histories"));
        let named = Query { lineage: Some("a".into()), ..query(Goal::EndOfLog) };
        assert_eq!(ask(&lineages, named).unwrap().lineage, "a");
    }
}

#[test]
fn only_a_repository_with_no_trace_of_data_is_missing_it() {
    assert_eq!(ask(&[Lineage::default()], query(Goal::EndOfLog)).unwrap_err(), "Missing");
    let unfinished = Lineage { backups: Vec::new(), ..lineage("b", 200, &["a"]) };
    let why = ask(&[lineage("a", 0, &[]), unfinished], query(Goal::EndOfLog)).unwrap_err();
    assert!(why.contains("b has no complete backup") && why.contains("such as a"), "{why}");
}

#[test]
fn a_damaged_newest_backup_is_never_passed_over_in_silence() {
    let mut lineage = lineage("a", 0, &[]);
    lineage.damaged_backups.insert("0050".into(), "checksum".into());
    let lineages = [lineage];
    assert!(
        ask(&lineages, query(Goal::EndOfBackup))
            .unwrap_err()
            .contains("0050 cannot be used (checksum)")
    );
    assert!(
        ask(&lineages, Query { backup_id: Some("0002".into()), ..query(Goal::EndOfLog) }).is_ok()
    );
    assert!(ask(&lineages, query(Goal::Time(at(60)))).is_ok());
}

#[test]
fn a_backup_that_is_known_to_be_damaged_is_restored_only_by_name() {
    let mut simulation = Simulation::start("a", 0);
    let round = [Event::Write(2), Event::Ship(0), Event::Backup];
    simulation.run(&[&round[..], &round, &[Event::Write(1), Event::Ship(0)]].concat());
    let mut lineages = [simulation.lineage];
    let ids = Vec::from_iter(lineages[0].backups.iter().map(|base| base.id.clone()));
    lineages[0].backups[2].parents = vec![ids[1].clone()];
    lineages[0].backups[1].damage = Some("a page".into());
    lineages[0].pass_damage_on();
    for goal in [Goal::EndOfLog, Goal::Time(at(simulation.now)), Goal::Position(6)] {
        assert_eq!(ask(&lineages, query(goal)).unwrap().base.id, ids[0]);
        let named = Query { backup_id: Some(ids[2].clone()), ..query(goal) };
        assert_eq!(ask(&lineages, named).unwrap().base.id, ids[2]);
    }
    assert!(ask(&lineages, query(Goal::EndOfBackup)).unwrap_err().contains("name its ID"));

    // The earlier one would come up without the authentication that was turned on since.
    lineages[0].backups[2].unlogged = Some("closed".into());
    assert!(ask(&lineages, query(Goal::EndOfLog)).unwrap_err().contains("name its ID"));

    lineages[0].backups.remove(0);
    assert!(lineages[0].windows().is_empty());
    assert!(ask(&lineages, query(Goal::EndOfLog)).unwrap_err().contains("which is damaged"));
}

#[test]
fn chunks_that_overtook_another_are_no_gap_until_one_has_a_time() {
    let mut lineages = [lineage("a", 0, &[])];
    let end = ask(&lineages, query(Goal::EndOfLog)).unwrap().end;
    let early = Chunk { epoch: 1, start: end + 4, end: end + 8, ..Chunk::default() };
    lineages[0].chunks.push(early);
    assert_eq!(ask(&lineages, query(Goal::EndOfLog)).unwrap().end, end);
    lineages[0].chunks.push(Chunk { start: end + 8, end: end + 9, time: at(200), ..early });
    assert!(ask(&lineages, query(Goal::EndOfLog)).unwrap_err().contains("is missing"));
}

#[test]
fn a_restore_repeats_the_one_that_had_its_source_and_its_goal() {
    let own = query(Goal::EndOfLog).database;
    let origin = holdfast_api::database::Origin {
        source: Some(own.to_string()),
        lineage: Some("a".into()),
        time: Some(at(50).to_string()),
        ..Default::default()
    };
    let of = |lineage: &str, goal| Query { lineage: Some(lineage.into()), ..query(goal) };
    let queries = [
        of("a", Goal::Time(at(50))),
        of("a", Goal::Time(at(51))),
        of("a", Goal::EndOfLog),
        of("b", Goal::EndOfLog),
    ];
    assert_eq!(
        queries.each_ref().map(|one| repeats(one, &own, &origin)),
        [true, false, true, false]
    );
    assert!(repeats(&queries[3], &own.resolve("renamed"), &origin));
}
