//! The controller of every kind of database.

mod observe;
mod plan;
mod render;
mod spec;
mod status;
mod stopwatches;

use std::time::Duration;

use anyhow::Result;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::Kind;
use holdfast_plan::kubernetes::is_deleted;
use jiff::Timestamp;
use kube::api::DynamicObject;

use crate::Context;
use crate::controllers::{Round, Subject};
use crate::kube_api::{Namespace, has_code, is_race, is_refusal};
use crate::objects::apply_failed;
use observe::Depth;
pub use plan::certificates::server_identity;
use plan::{Group, Part};
use spec::Database;
use status::Status;
use stopwatches::Sign;
pub use stopwatches::Stopwatches;

/// After so many looks in one round, the pods get their turn although the foundations keep changing.
const MOST_LOOKS: usize = 6;
/// A read that fails for no longer than this leaves the status as it is.
const PASSING: Duration = Duration::from_secs(10);

pub async fn reconcile(
    context: &Context,
    kind: Kind,
    namespace: &str,
    name: &str,
) -> Result<Round> {
    let (subject, namespace) = (Subject::Database(kind), context.api.namespace(namespace));
    let follow = |database: Option<&Database>| {
        let topics = database.map(Database::dependencies).unwrap_or_default();
        context.controllers.depend(subject, namespace.name, name, topics);
        context.teams.enrol(
            subject,
            (namespace.name.into(), name.into()),
            database.and_then(Database::teams),
        );
    };
    let (mut depth, mut looks) = (Depth::Usual, 0);
    loop {
        looks += 1;
        let object: Option<DynamicObject> = namespace.get_in(&kind.resource(), name).await?;
        let Some(object) = object.filter(|object| !is_deleted(object)) else {
            follow(None);
            context.metrics.forget(namespace.name, kind.into(), name);
            context.stopwatches.forget(namespace.name, kind, name);
            return Ok(Round::default());
        };
        let now = Timestamp::now();
        let status = Status::of(kind, &object, now);
        let database = match Database::validate(kind, &object, now) {
            Ok(database) => database,
            Err(why) => {
                let owned = observe::data_objects(namespace, kind, &object).await?;
                let retained =
                    namespace.apply(&plan::ownership::retain(kind, &object, &owned)).await;
                let report = status.blocked(Verdict::no(Reason::InvalidSpec, why));
                return Ok(Round::default()
                    .after(retained)
                    .after(report.publish(context, namespace).await));
            }
        };
        follow(Some(&database));
        let observed =
            match observe::observe(context, namespace, &object, database, depth, now).await {
                Ok((observed, Err(error))) => {
                    Failures::default().apply(namespace, &plan::rescue(&observed)).await;
                    Err(error)
                }
                observed => observed.map(|(observed, _)| observed),
            };
        let unread_for =
            context.stopwatches.note(namespace.name, kind, name, Sign::Unread, observed.is_err());
        let observed = match observed {
            Err(error) if is_refusal(&error) || unread_for > Some(PASSING) => {
                status.blocked(apply_failed(&error)).publish(context, namespace).await?;
                return Err(error);
            }
            observed => observed?,
        };
        let plan = plan::plan(&context.install, &observed);
        if depth == Depth::Usual && plan.deletes() {
            depth = Depth::Thorough;
            continue;
        }

        let (mut failures, may_look_again) = (Failures::default(), looks < MOST_LOOKS);
        let is_outdated = may_look_again
            && (failures.apply(namespace, &plan.first).await || failures.has_raced());
        let is_in_doubt = |failures: &Failures| depth == Depth::Usual && failures.has_collided();
        if !is_outdated && !is_in_doubt(&failures) {
            failures.apply(namespace, &plan.then).await;
        }
        if is_in_doubt(&failures) {
            depth = Depth::Thorough;
            continue;
        } else if is_outdated {
            continue;
        }
        let is_unfinished = !may_look_again && !plan.first.is_empty();
        let (report, round) = status.conclude(&context.install, &observed, plan.outcome, &failures);
        let round = failures.0.into_iter().fold(round, |round, (_, error)| round.after(Err(error)));
        let round = round.due_in(is_unfinished.then_some(Duration::from_secs(1)));
        return Ok(round.after(report.publish(context, namespace).await));
    }
}

/// The groups of a plan that have stopped short.
#[derive(Default)]
struct Failures(Vec<(Part, anyhow::Error)>);

impl Failures {
    /// One group's failure holds up no other. Returns whether anything has changed.
    async fn apply(&mut self, namespace: Namespace<'_>, groups: &[Group]) -> bool {
        let mut has_changed = false;
        for Group { part, writes } in groups {
            self.0.extend(
                namespace
                    .apply_noting(writes, &mut has_changed)
                    .await
                    .err()
                    .map(|error| (*part, error)),
            );
        }
        has_changed
    }

    /// Whether a name was taken or an object had changed, so that what was observed is not all.
    fn has_collided(&self) -> bool {
        self.0.iter().any(|(_, error)| has_code(error, 409))
    }

    fn has_raced(&self) -> bool {
        self.0.iter().any(|(_, error)| is_race(error))
    }

    fn of(&self, wanted: Part) -> Option<&anyhow::Error> {
        self.0
            .iter()
            .find(|(part, error)| *part == wanted && !is_race(error))
            .map(|(_, error)| error)
    }
}
