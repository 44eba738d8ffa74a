//! Which finding a database's conditions tell of, where there are several.

use holdfast_api::condition::{Reason, Verdict};

use super::{DatabaseView, Health, health, standby};

/// What a round has found beside the state of the instances.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Why it is not known where the first data comes from.
    pub bootstrap: Option<Verdict>,
    /// A write that has failed.
    pub failure: Option<Verdict>,
    /// Why clients would not get through to a primary that serves.
    pub unrouted: Option<Verdict>,

    // Why the instances do not follow the spec. The first of these wins.
    pub pod_refusal: Option<Verdict>,
    pub spec_refusal: Option<Verdict>,
    pub source_refusal: Option<Verdict>,
    pub upgrade: Option<Verdict>,

    // These wait for their turn while a change is under way. Of them too, the first wins.
    pub growth: Option<Verdict>,
    pub accounts: Option<Verdict>,
    pub certificates: Option<Verdict>,
    pub aliases: Option<Verdict>,
    pub poolers: Option<Verdict>,
    pub teams: Option<Verdict>,
}

#[derive(Debug)]
pub struct Conclusion {
    pub health: Health,
    pub progressing: Verdict,
    /// It waits for nothing that no watch would tell of.
    pub is_settled: bool,
}

/// `change` is the plan's verdict on Progressing, and `was_healthy` what the last status said.
pub fn conclude(
    view: &DatabaseView,
    change: Verdict,
    found: Findings,
    was_healthy: bool,
) -> Conclusion {
    let mut health = health(view);
    let is_new = view.record().is_none();
    let unready = found.bootstrap.or(found.failure.clone().filter(|_| is_new));
    if let Some(waiting) = unready.or(found.unrouted.filter(|_| health.ready.holds)) {
        (health.ready, health.healthy) = (waiting.clone(), waiting);
    }
    // It would pass for well without ever having run as it was asked to.
    let without_parameters =
        view.serving().filter(|report| report.proven_parameters.is_empty() && !was_healthy);
    if let Some(why) = without_parameters
        .and_then(|report| report.refused_parameters.as_ref())
        .filter(|_| health.healthy.holds)
    {
        let message =
            format!("the server refuses spec.parameters, and runs with none of them: {why}");
        health.healthy = Verdict::no(Reason::ParametersRefused, message);
    }

    let is_unwatched = found.growth.is_some()
        || found.aliases.is_some()
        || view.crowding() > Some(0)
        || found.poolers.as_ref().is_some_and(|one| one.reason != Reason::WaitingForWindow);
    let greater = found
        .failure
        .or(found.pod_refusal)
        .or(found.spec_refusal)
        .or(found.source_refusal)
        .or(found.upgrade);
    let lesser = [
        found.growth,
        found.accounts,
        found.certificates,
        found.aliases,
        found.poolers,
        found.teams,
    ];
    // A change that is held back hides only a wait.
    let lesser = lesser
        .into_iter()
        .flatten()
        .find(|one| change.reason == Reason::UpToDate || !change.holds && !is_wait(one));

    let follows = standby::following(view).is_some_and(|following| following.holds);
    let is_well = health.healthy.holds || view.hibernated || follows;
    Conclusion {
        health,
        is_settled: is_well && !change.holds && greater.is_none() && !is_unwatched,
        progressing: greater.or(lesser).unwrap_or(change),
    }
}

fn is_wait(verdict: &Verdict) -> bool {
    verdict.holds
        || matches!(
            verdict.reason,
            Reason::WaitingForClients | Reason::WaitingForWindow | Reason::TeamsUnavailable
        )
}
