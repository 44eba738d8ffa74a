//! `cargo xtask bench sim --engine ENGINE --replay SEED` prints a history that fails here.

use holdfast_sim::{Engine, explore, replay};

fn keeps_every_promise(engine: Engine, histories: u64) {
    let found = explore(engine, 0, |found| {
        found.tally.histories >= histories || !found.failures.is_empty()
    });
    assert_eq!(found.failures, [], "{engine:?}");
    // A simulation that did nothing would keep them too.
    let tally = found.tally;
    assert!(
        tally.faults > 20 * histories && tally.acknowledged > 100 * histories && tally.forced > 0,
        "{tally:?}"
    );
}

#[test]
fn postgres_loses_no_write_and_heals() {
    keeps_every_promise(Engine::Postgres, 400);
}

#[test]
fn mysql_loses_no_write_and_heals() {
    keeps_every_promise(Engine::Mysql, 300);
}

#[test]
fn etcd_loses_no_write_and_heals() {
    keeps_every_promise(Engine::Etcd, 300);
}

#[test]
fn a_seed_replays_its_history_exactly() {
    for engine in [Engine::Postgres, Engine::Mysql, Engine::Etcd] {
        let [first, again, other] = [7, 7, 8].map(|seed| replay(engine, seed));
        assert!(first.1.contains("FAULT") && first.1.contains("writes record"), "{}", first.1);
        assert!(first == again && first.1 != other.1, "{engine:?}");
    }
}
