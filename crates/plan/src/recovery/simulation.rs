//! A database and its archive, for tests of what is planned from that.

use holdfast_api::backup::restore::Address;
use holdfast_api::database::Kind;
use holdfast_api::protocol::record::Position;
use jiff::SignedDuration;
use proptest::prelude::*;

use super::*;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn query(goal: Goal) -> Query {
    let database = Address { namespace: "ns".into(), kind: Kind::Postgres, name: "db".into() };
    Query::new(database, goal)
}

pub fn ask(lineages: &[Lineage], query: Query) -> Result<Plan, String> {
    plan(lineages, &query, &|offset| offset.to_string()).map_err(|refusal| format!("{refusal:?}"))
}

/// A database that writes, is archived and fails over, a second at each step. Each unit of its log
/// is a commit, known by the epoch that wrote it and the time.
pub struct Simulation {
    pub lineage: Lineage,
    history: History,
    logs: std::collections::BTreeMap<u64, Vec<(u64, i64)>>,
    archived: u64,
    pub now: i64,
}

#[derive(Clone, Debug)]
pub enum Event {
    Write(u64),
    /// It starts this much before what is archived already, as after an upload that timed out.
    Ship(u64),
    Backup,
    /// This much is discarded, as under Async, and the deposed primary then ships all that it has.
    Failover(u64),
}

impl Simulation {
    pub fn start(id: &str, now: i64) -> Self {
        let history = History { epoch: 1, forks: Vec::new() };
        let epochs = [(1, Some(Vec::new()))].into();
        let lineage =
            Lineage { id: id.into(), created_at: Some(at(now)), epochs, ..Lineage::default() };
        let mut simulation =
            Simulation { lineage, history, logs: [(1, vec![(1, now)])].into(), archived: 0, now };
        simulation.run(&[Event::Ship(0), Event::Backup]);
        simulation
    }

    pub fn log(&self) -> &Vec<(u64, i64)> {
        &self.logs[&self.history.epoch]
    }

    pub fn run(&mut self, events: &[Event]) {
        for event in events {
            self.now += 1;
            let (epoch, end, time) = (self.history.epoch, self.log().len() as u64, at(self.now));
            let chunk = |start| Chunk { epoch, start, end, time, ..Chunk::default() };
            match *event {
                Event::Write(count) => {
                    self.logs.get_mut(&epoch).unwrap().extend((0..count).map(|_| (epoch, self.now)))
                }
                Event::Ship(again) => {
                    self.lineage.chunks.push(chunk(self.archived.saturating_sub(again)));
                    self.archived = end;
                }
                Event::Backup => self.lineage.backups.push(Base {
                    id: format!("{:04}", self.now),
                    end: Position { epoch, offset: end },
                    finished_at: time,
                    automatic: true,
                    ..Base::default()
                }),
                Event::Failover(lost) => {
                    let offset = end
                        .saturating_sub(lost)
                        .max(self.history.forks.last().map_or(0, |fork| fork.offset) + 1);
                    let mut log = self.log()[..offset as usize].to_vec();
                    log.push((epoch + 1, self.now));
                    self.logs.insert(epoch + 1, log);
                    let last_undisputed = time - SignedDuration::from_millis(500);
                    self.lineage
                        .chunks
                        .push(Chunk { time: last_undisputed, ..chunk(self.archived) });
                    self.history.forks.push(Position { epoch, offset });
                    self.history.epoch += 1;
                    self.lineage.epochs.insert(epoch + 1, Some(self.history.forks.clone()));
                    self.archived = offset;
                }
            }
        }
    }

    /// What the backup and the pieces of a plan hold.
    fn restore(&self, plan: &Plan) -> Vec<(u64, i64)> {
        let mut restored =
            self.logs[&plan.base.end.epoch][..plan.base.end.offset as usize].to_vec();
        for piece in &plan.log {
            assert!(
                piece.start == restored.len() as u64
                    && piece.chunk.start <= piece.start
                    && piece.end <= piece.chunk.end
            );
            restored
                .extend(&self.logs[&piece.chunk.epoch][piece.start as usize..piece.end as usize]);
        }
        assert_eq!(restored.len() as u64, plan.end);
        assert_eq!(plan.history.epoch, restored.last().unwrap().0.max(plan.base.end.epoch));
        restored
    }

    /// Checks that a plan gives exactly what the goal means.
    pub fn judge(&self, goal: Goal, plan: &Plan) {
        let (restored, truth) = (self.restore(plan), self.log());
        assert!(truth.starts_with(&restored), "it holds what was discarded");
        match goal {
            Goal::EndOfLog => assert_eq!(restored, *truth),
            Goal::EndOfBackup => assert!(plan.log.is_empty()),
            Goal::Position(offset) => assert_eq!(plan.end, offset),
            Goal::Transaction(_) => panic!("it was planned without a search"),
            Goal::Time(time) => {
                let wanted =
                    truth.iter().filter(|(_, written)| at(*written) <= time).count() as u64;
                assert!(
                    (plan.search_from.unwrap()..=plan.end).contains(&wanted),
                    "{wanted} in {plan:?}"
                );
            }
        }
    }
}

pub fn simulations() -> impl Strategy<Value = Simulation> {
    let event = prop_oneof![
        4 => (1..5u64).prop_map(Event::Write),
        4 => prop_oneof![3 => Just(0), 1 => 1..4u64].prop_map(Event::Ship),
        1 => Just(Event::Backup),
        2 => prop_oneof![Just(0), 1..6u64].prop_map(Event::Failover),
    ];
    prop::collection::vec(event, 0..30).prop_map(|events| {
        let mut simulation = Simulation::start("a", 100);
        simulation.run(&events);
        simulation.run(&[Event::Ship(0), Event::Ship(0)]);
        simulation
    })
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.lineage.fmt(out)
    }
}
