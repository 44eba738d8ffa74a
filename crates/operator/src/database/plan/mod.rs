//! What to write for a database, as a function of what was observed. Its only other input is the
//! randomness in new keys and passwords.

mod aliases;
mod bootstrap;
pub mod certificates;
pub mod drills;
mod instances;
mod logins;
pub mod ownership;
mod poolers;
mod record;
mod secrets;
pub mod source;
mod storage;
mod teams;
mod upgrade;

use anyhow::Result;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::names::annotation::PREPARES;
use holdfast_api::protocol::Config;
use holdfast_plan::database::conditions::Findings;
use holdfast_plan::database::{self as steps, slots};
use holdfast_plan::task_pod::dismissal;
use jiff::Timestamp;

use super::observe::{Observed, Own};
use super::render::{config, rights, services};
use crate::kube_api::Write;
use crate::objects::{apply_failed, ensure};
use crate::{Install, task_pod};

pub struct Plan {
    /// What the rest builds on. If any of this takes effect, the database is observed again.
    pub first: Vec<Group>,
    /// Holds for the database as it was observed, and so also if `first` fails.
    pub then: Vec<Group>,
    pub outcome: Outcome,
}

/// Writes that depend on each other: they are made in order, up to the first that fails.
pub struct Group {
    pub part: Part,
    pub writes: Vec<Write>,
}

/// Which finding a group's failure becomes.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Core,
    Growth,
    Aliases,
    Poolers,
}

/// What the status is to say, unless a write fails.
pub enum Outcome {
    /// Nothing else can be planned until the record has been amended.
    Amending,
    Blocked(Verdict),
    Paused,
    Converging(Box<Course>),
}

pub struct Course {
    pub config: Config,
    /// The verdict on Progressing, as far as the instances go.
    pub change: Verdict,
    pub findings: Findings,
    /// When the passing of time next changes anything.
    pub deadline: Option<Timestamp>,
}

impl Plan {
    pub fn deletes(&self) -> bool {
        self.first.iter().chain(&self.then).flat_map(|group| &group.writes).any(Write::deletes)
    }
}

#[derive(Default)]
struct Groups(Vec<Group>);

impl Groups {
    fn in_order(&mut self, part: Part, writes: impl IntoIterator<Item = Write>) {
        let writes = Vec::from_iter(writes);
        self.0.extend((!writes.is_empty()).then_some(Group { part, writes }));
    }

    fn each(&mut self, writes: impl IntoIterator<Item = Write>) {
        writes.into_iter().for_each(|write| self.in_order(Part::Core, [write]));
    }
}

pub fn plan(install: &Install, observed: &Observed) -> Plan {
    let (mut first, mut then) = (Groups::default(), Groups::default());
    let outcome = match obstacle(observed) {
        Some(why) => Outcome::Blocked(why),
        None if let Some(write) = record::precondition(observed) => {
            first.each([write]);
            Outcome::Amending
        }
        None if observed.database.spec.common.paused => Outcome::Paused,
        None => converge(install, observed, &mut first, &mut then)
            .unwrap_or_else(|error| Outcome::Blocked(apply_failed(&error))),
    };
    // Whatever else is held up, `Retain` holds as soon as the spec says so.
    if matches!(outcome, Outcome::Converging(_)) || !observed.database.deletes_data() {
        then.each(ownership::of_data(observed));
    }
    Plan { first: first.0, then: then.0, outcome }
}

/// What is done even for a database of which only its own objects could be read.
pub fn rescue(observed: &Observed) -> Vec<Group> {
    let mut groups = Groups::default();
    if obstacle(observed).is_none() && !observed.database.spec.common.paused {
        storage::grow(observed, &mut groups);
    }
    if !observed.database.deletes_data() {
        groups.each(ownership::of_data(observed));
    }
    groups.0
}

fn obstacle(Observed { database, account, own, .. }: &Observed) -> Option<Verdict> {
    if let Some((target, _)) = database.prepares.as_ref().filter(|_| account.is_none()) {
        let why = format!(
            "the annotation {PREPARES} is a Restore's, and {target} is no {} here: remove it",
            database.kind
        );
        return Some(Verdict::no(Reason::InvalidSpec, why));
    }
    database.owner.name_taken(own.everything()).or_else(|| {
        let why = format!(
            "in the ConfigMap {}, the entry {}: run the release that wrote it, or remove it",
            database.names().record(),
            own.record_map.unreadable_note.as_ref()?
        );
        Some(Verdict::no(Reason::RecordUnreadable, why))
    })
}

/// An edit that cannot be applied must keep nothing else from the agents, such as a backup.
fn without_the_edit(own: &Own, mut parts: config::Parts, is_too_large: bool) -> config::Parts {
    let Some(last) = own.last_config.clone() else {
        parts.roster.logins.retain(|login| own.secrets.contains_key(&login.secret));
        return parts;
    };
    if is_too_large {
        (parts.parameters, parts.client_auth) = (last.parameters, last.client_auth);
    }
    config::Parts { roster: last.roster, accounts: last.accounts, ..parts }
}

fn converge(
    install: &Install,
    observed: &Observed,
    first: &mut Groups,
    then: &mut Groups,
) -> Result<Outcome> {
    let Observed { database, own, now, .. } = observed;
    // Before all else, since nothing that fails may keep a full disk from its cure.
    let growth = storage::grow(observed, then);
    // A look into a repository may have to sign in with it.
    if database.prepares.is_none() {
        first.each(ensure(own.account.as_ref(), rights::account(database, &database.name)));
    }
    let (decided, undecided) = match bootstrap::decide(install, observed, then) {
        // With no volume yet, none is made until it is known what goes on it.
        Err(waiting) if own.claims.is_empty() => return Ok(Outcome::Blocked(waiting)),
        Err(waiting) => (None, Some(waiting)),
        Ok(decided) => {
            let pods = database
                .names()
                .bootstrap_pods()
                .map(|name| own.task_pods.get(&name).filter(|pod| database.owner.has(*pod)));
            then.each(
                pods.into_iter()
                    .filter_map(|pod| task_pod::write(dismissal(pod, *now), pod, |_| None)),
            );
            (decided, None)
        }
    };
    let secrets = secrets::plan(observed, first)?;
    let upgrade = upgrade::plan(install, observed, then);
    let standby =
        source::follow(observed, decided.as_ref().map(|decided| &decided.decision.bootstrap));
    let slots = slots::history(&observed.view(None), *now);
    let amendment =
        record::amendment(observed, decided.as_ref(), &upgrade.state, &standby.task, &slots);
    // No agent is told of first data, or of a source, that the record does not have.
    let is_unrecorded = !amendment.is_empty() && !own.record_map.has_data();
    first.in_order(Part::Core, amendment);
    first.each(
        services::own(database)
            .filter_map(|wanted| ensure(own.services.get(wanted.metadata.name.as_ref()?), wanted)),
    );
    let aliases = aliases::plan(observed, first);

    // The config sends a pooler to its Secret, which must have the new certificates by then.
    let poolers = poolers::plan(install, observed, &secrets.certificates, then);
    let bootstrap =
        decided.map(|decided| decided.decision.bootstrap).filter(|_| standby.task.is_none());
    instances::renew_for_snapshot(observed, bootstrap.as_ref().filter(|_| !is_unrecorded), then);
    let teams = teams::complete(install, observed, secrets.roster);
    let parts = config::Parts {
        parameters: config::parameters(database),
        client_auth: teams.client_auth,
        accounts: secrets.revision.unwrap_or_else(|| logins::revision(&teams.roster)),
        roster: teams.roster,
        certificates: secrets.certificates.stored_revision.clone().unwrap_or_default(),
        aliases: aliases.own,
        routes: aliases.routes,
        poolers: poolers.names,
        bootstrap,
    };
    let mut config = config::config(observed, parts.clone());
    let too_large = config.check_size().err().map(|why| Verdict::no(Reason::InvalidSpec, why));
    let has_data = own.record_map.has_data() || own.record_map.has_copy();
    let mut is_sound = secrets.are_stored && too_large.is_none();
    if !is_sound && has_data && secrets.certificates.stored_revision.is_some() {
        config = config::config(observed, without_the_edit(own, parts, too_large.is_some()));
        is_sound = config.check_size().is_ok();
    }
    let may_tell = is_sound && !is_unrecorded;
    first.each(secrets.removals.into_iter().filter(|_| too_large.is_none()));

    let view = observed.view(Some(&config));
    let change = steps::plan(&view);
    let groups = instances::groups(install, observed, &view, &change);
    let (role, binding) = rights::of_agents(database, &config);
    // A binding needs its Role, and the config sends agents to Secrets that it allows.
    let telling = [
        ensure(own.role.as_ref(), role),
        ensure(own.binding.as_ref(), binding),
        ensure(own.config.as_ref(), config::map(database, &config)),
    ];
    let telling = telling.into_iter().flatten().filter(|_| may_tell);
    then.each(ensure(own.budget.as_ref(), rights::budget(database, config.peers.len())));
    if has_data {
        then.in_order(Part::Core, telling);
        groups.into_iter().for_each(|writes| then.in_order(Part::Core, writes));
    } else if may_tell {
        // Until there is data, the config says what a new volume is to be filled with.
        then.in_order(Part::Core, telling.chain(groups.into_iter().flatten()));
    }
    then.in_order(Part::Core, drills::plan(observed, &view));
    then.each(ownership::of_instances(observed, aliases.is_contested, view.serving().is_some()));

    let pod_refusal = observed
        .probes
        .objection
        .as_ref()
        .map(|why| format!("no pod is replaced, since a new one would be refused: {why}"));
    let findings = Findings {
        bootstrap: undecided,
        failure: too_large,
        unrouted: None,
        pod_refusal: pod_refusal.map(|why| Verdict::no(Reason::PodRefused, why)),
        spec_refusal: observed
            .version
            .refusal
            .clone()
            .or(database.bad_window.as_ref().map(|why| Verdict::no(Reason::InvalidSpec, why))),
        source_refusal: standby.refusal,
        upgrade: upgrade.verdict,
        growth,
        accounts: secrets.trouble,
        certificates: secrets.certificates.verdict,
        aliases: aliases.verdict,
        poolers: poolers.verdict,
        teams: teams.verdict,
    };
    let deadlines = [
        database.closed_until,
        secrets.certificates.deadline,
        secrets.deadline,
        slots::deadline(&slots, *now),
    ];
    let deadline = deadlines.into_iter().flatten().min();
    Ok(Outcome::Converging(Box::new(Course {
        change: change.progressing,
        config,
        findings,
        deadline,
    })))
}
