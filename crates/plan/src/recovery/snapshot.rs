//! Planning a restore that starts from a volume snapshot. Only the snapshot tells where its log ends,
//! so the plan has the log from the earliest such place on.

use holdfast_api::backup::restore::{Goal, Query};
use holdfast_api::backup::snapshot::{Extent, Source};
use holdfast_api::protocol::record::Position;

use super::{Base, Lineage, Plan, Refusal, plan_in};

pub(super) fn plan(
    lineages: &[Lineage],
    query: &Query,
    source: &Source,
    show: &dyn Fn(u64) -> String,
) -> Result<Plan, Refusal> {
    let Extent { epoch, log_start, log_end, finished_at, .. } = source.extent;
    let mut lineage = match lineages.iter().find(|lineage| lineage.id == source.extent.lineage) {
        _ if query.goal == Goal::EndOfBackup => {
            Lineage { id: source.extent.lineage.clone(), ..Lineage::default() }
        }
        Some(lineage) => lineage.clone(),
        None => {
            return Err(Refusal::Other(format!(
                "the repository holds none of the log after the snapshot {}",
                source.name
            )));
        }
    };
    let last_active = lineage.last_active();
    let end = Position { epoch, offset: log_start };
    lineage.backups = vec![Base { id: source.id.clone(), end, finished_at, ..Base::default() }];
    lineage.damaged_backups.clear();

    let latest = Position { epoch, offset: log_end };
    if lineage.history().is_ok_and(|history| epoch <= history.epoch && !history.includes(latest)) {
        return Err(Refusal::Other("a failover has discarded the snapshot's last writes, so only its own end can be restored".into()));
    }
    if let Goal::Position(offset) = query.goal
        && offset < log_end
    {
        return Err(Refusal::Other(format!(
            "the snapshot may hold the log up to {}: name that position or a later one",
            show(log_end)
        )));
    }
    let named = Query { backup_id: Some(source.id.clone()), ..query.clone() };
    plan_in(&lineage, &named, show).map_err(|why| match (query.goal, last_active) {
        (Goal::Time(time), Some(until)) if time > until => Refusal::Later { until, why },
        _ => Refusal::Other(why),
    })
}

impl Plan {
    /// Leaves out the log that the snapshot has turned out to hold.
    pub fn start_at(&mut self, offset: u64) {
        self.base.end.offset = offset;
        self.end = self.end.max(offset);
        self.log.retain(|piece| piece.end > offset);
        self.log.iter_mut().for_each(|piece| piece.start = piece.start.max(offset));
        self.search_from = self.search_from.map(|from| from.max(offset));
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::super::simulation::query;
    use super::super::{Chunk, plan};
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_000_000 + second).unwrap()
    }

    /// The snapshot ends between 15 and 25. `fork` is where a second epoch begins.
    fn planned(goal: Goal, starts: &[u64], fork: Option<u64>) -> Result<Plan, Refusal> {
        let chunk = |start: &u64| Chunk {
            epoch: 1,
            start: *start,
            end: start + 10,
            time: at(*start as i64 + 10),
            ..Chunk::default()
        };
        let mut lineage = Lineage {
            id: "l".into(),
            chunks: starts.iter().map(chunk).collect(),
            ..Lineage::default()
        };
        lineage.epochs.insert(1, Some(Vec::new()));
        lineage.epochs.extend(fork.map(|offset| (2, Some(vec![Position { epoch: 1, offset }]))));
        let extent = Extent {
            lineage: "l".into(),
            epoch: 1,
            log_start: 15,
            log_end: 25,
            finished_at: at(26),
            version: String::new(),
            data_bytes: 0,
        };
        let snapshot = Some(Box::new(Source { name: "s".into(), id: "s".into(), extent }));
        plan(&[lineage], &Query { snapshot, ..query(goal) }, &|offset| offset.to_string())
    }

    #[test]
    fn the_log_goes_on_from_wherever_the_snapshot_ends() {
        for (goal, end) in
            [(Goal::EndOfLog, 40), (Goal::Position(33), 33), (Goal::Time(at(35)), 40)]
        {
            for found in 15..=25 {
                let mut plan = planned(goal, &[0, 10, 20, 30], None).unwrap();
                plan.start_at(found);
                let reached = plan.log.iter().try_fold(found, |reached, piece| {
                    (piece.start == reached).then_some(piece.end)
                });
                assert_eq!((reached, plan.end), (Some(end), end));
                assert!(plan.search_from.is_none_or(|from| from >= found));
            }
        }
    }

    #[test]
    fn a_snapshot_that_is_ahead_of_the_archive_is_its_own_end() {
        for goal in [Goal::EndOfLog, Goal::EndOfBackup] {
            let mut plan = planned(goal, &[0, 10], None).unwrap();
            plan.start_at(23);
            assert_eq!((plan.end, plan.log.len()), (23, 0));
        }
    }

    #[test]
    fn a_target_that_the_snapshot_may_have_passed_a_gap_and_a_discarded_end_are_refused() {
        let why =
            |goal, starts: &[u64], fork| planned(goal, starts, fork).unwrap_err().why().unwrap();
        let whole = [0, 10, 20, 30];
        assert!(why(Goal::Position(24), &whole, None).contains("up to 25"));
        assert!(why(Goal::Time(at(25)), &whole, None).contains("cannot be reached"));
        assert!(why(Goal::EndOfLog, &[20, 30], None).contains("is missing from 15"));
        assert!(why(Goal::EndOfLog, &whole, Some(20)).contains("discarded"));
        assert!(planned(Goal::EndOfBackup, &whole, Some(20)).is_ok());
    }
}
