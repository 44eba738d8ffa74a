//! Searches of the model. With `--nocapture`, each prints how many states it visited.

use holdfast_api::database::replication::Mode;
use holdfast_model::*;
use stateright::{Checker, Expectation, HasDiscoveries, Model, UniformChooser};

const ONE_FAILOVER: Budget = Budget {
    writes: 2,
    claims: 1,
    crashes: 0,
    lost_volumes: 0,
    voter_changes: 0,
    delayed_beats: 0,
};
const EVERYTHING: Budget = Budget {
    writes: 4,
    claims: 4,
    crashes: 3,
    lost_volumes: 1,
    voter_changes: 3,
    delayed_beats: 2,
};

fn database(instances: u8, mode: Mode, budget: Budget) -> Database {
    Database { instances, mode, budget, election_only: false, seal_one_too_few: false }
}

fn assert_safe(checker: impl Checker<Database>, reached: &[&'static str]) {
    let checker = checker.join();
    println!(
        "{:?}: {} states, depth {}",
        checker.model(),
        checker.unique_state_count(),
        checker.max_depth()
    );
    for property in checker
        .model()
        .properties()
        .iter()
        .filter(|property| property.expectation == Expectation::Always)
    {
        if let Some(run) = checker.discovery(property.name) {
            panic!("violated: {}\n{:#?}", property.name, run.into_actions());
        }
    }
    for name in reached {
        assert!(checker.discovery(name).is_some(), "no run reached: {name}");
    }
}

/// Visits every state within the budget.
fn exhaust(model: Database, reached: &[&'static str]) {
    assert_safe(model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs(), reached);
}

/// Takes seeded random runs, for budgets too large to exhaust.
fn sample(model: Database, states: usize) {
    let checker =
        model.checker().finish_when(HasDiscoveries::AnyFailures).target_state_count(states);
    assert_safe(
        checker.spawn_simulation(1, UniformChooser),
        &[WRITE_AFTER_FAILOVER, FAILOVER_DURING_CHANGE],
    );
}

fn violates(model: Database, property: &'static str) -> bool {
    let finish = HasDiscoveries::AnyOf([property].into());
    model.checker().finish_when(finish).spawn_bfs().join().discovery(property).is_some()
}

#[test]
fn two_instances_going_alone_and_back() {
    let budget = Budget { voter_changes: 2, ..ONE_FAILOVER };
    exhaust(
        database(2, Mode::Available, budget),
        &[WRITE_AFTER_FAILOVER, REWIND, FAILOVER_DURING_CHANGE],
    );
}

#[test]
fn two_instances_failing_over_twice_with_a_crash_and_a_delayed_beat() {
    let budget = Budget { writes: 1, claims: 2, crashes: 1, delayed_beats: 1, ..ONE_FAILOVER };
    exhaust(database(2, Mode::Strict, budget), &[WRITE_AFTER_FAILOVER, REWIND]);
}

#[test]
fn three_instances_with_a_crash_and_a_delayed_beat() {
    let budget = Budget { writes: 1, crashes: 1, delayed_beats: 1, ..ONE_FAILOVER };
    exhaust(database(3, Mode::Strict, budget), &[WRITE_AFTER_FAILOVER, REWIND]);
}

#[test]
fn five_instances_electing() {
    let budget = Budget { writes: 1, ..ONE_FAILOVER };
    let model = Database { election_only: true, ..database(5, Mode::Strict, budget) };
    exhaust(model, &[FAILOVER_AFTER_WRITE]);
}

#[test]
fn three_instances_changing_voters() {
    let budget = Budget { writes: 1, voter_changes: 2, ..ONE_FAILOVER };
    exhaust(database(3, Mode::Strict, budget), &[WRITE_AFTER_FAILOVER, FAILOVER_DURING_CHANGE]);
}

#[test]
fn random_runs_with_every_fault() {
    for (instances, mode) in
        [(2, Mode::Available), (3, Mode::Strict), (3, Mode::Available), (5, Mode::Strict)]
    {
        sample(database(instances, mode, EVERYTHING), 100_000);
    }
}

#[test]
fn a_planted_bug_in_the_quorum_rule_is_found() {
    for instances in [3, 5] {
        let budget = Budget { writes: 1, ..ONE_FAILOVER };
        let model =
            Database { seal_one_too_few: true, ..database(instances, Mode::Strict, budget) };
        assert!(violates(model, NO_LOSS) && violates(model, NO_STALE_ACKNOWLEDGEMENT));
    }
}

#[test]
fn async_can_lose_a_write() {
    assert!(violates(database(3, Mode::Async, ONE_FAILOVER), NO_LOSS));
}

mod long_tail {
    use super::*;

    #[test]
    fn three_instances_failing_over_twice() {
        let budget = Budget { claims: 2, ..ONE_FAILOVER };
        exhaust(database(3, Mode::Strict, budget), &[WRITE_AFTER_FAILOVER, REWIND]);
    }

    #[test]
    fn three_instances_losing_a_volume() {
        let budget = Budget { writes: 1, lost_volumes: 1, voter_changes: 1, ..ONE_FAILOVER };
        exhaust(database(3, Mode::Strict, budget), &[WRITE_AFTER_FAILOVER, FAILOVER_DURING_CHANGE]);
    }

    #[test]
    fn many_random_runs_of_five_instances() {
        for mode in [Mode::Strict, Mode::Available] {
            sample(database(5, mode, EVERYTHING), 250_000);
        }
    }
}
