//! Deciding where a database's first data comes from. A pod looks into the repository before any
//! volume is made, so that they can be sized to fit and a mistake costs nothing.

use anyhow::Result;
use holdfast_api::backup::repository::Location;
use holdfast_api::backup::restore::{Address, Finding, Found, Goal, IfMissing, Query, Search};
use holdfast_api::condition::{Condition, Verdict};
use holdfast_api::database::Kind;
use holdfast_api::fingerprint;
use holdfast_api::protocol::{Bootstrap, Decision};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::observe::Observed;
use super::source::{self, Question};
use super::spec::Database;
use crate::Context;
use crate::kube_api::Namespace;
use crate::repository::{self, Known};
use crate::task_pod::{self, Outcome, TaskPod};

pub const REFUSED: &str = "RestoreRefused";
const DATA_EXISTS: &str = "DataInRepository";
const UNREADABLE: &str = "RepositoryUnreadable";

pub struct FirstData {
    pub decision: Decision,
    /// The size that its volumes need.
    pub least_bytes: u64,
}

/// One database's way to its first data.
pub struct Inquiry<'a> {
    pub context: &'a Context,
    pub namespace: Namespace<'a>,
    pub database: &'a Database,
    pub observed: &'a Observed,
    /// The condition Ready, as it stands.
    pub ready: Option<&'a Condition>,
}

fn check_version(database: &Database, found: &Found) -> Result<(), String> {
    let check = if found.logical { Kind::check_load } else { Kind::check_restore };
    check(database.kind, &found.version, &database.spec.version.0.to_string())
}

impl Inquiry<'_> {
    /// What was decided, or why nothing can be yet.
    pub async fn decide(&self) -> Result<Result<FirstData, Verdict>> {
        let Inquiry { namespace, database, observed, .. } = *self;
        let own = Address {
            namespace: namespace.name.into(),
            kind: database.kind,
            name: database.name.clone(),
        };
        let whole = Query::new(own.clone(), Goal::EndOfLog);
        let archive = database.spec.backup.as_ref().map(|backup| Question {
            repository: Some(backup.repository.clone()),
            query: whole,
            found: None,
        });
        let source = match &database.spec.restore {
            Some(restore) => {
                match source::resolve(namespace, database, own, &restore.choice).await? {
                    Ok(question) => Some(question),
                    Err(obstacle) => return Ok(Err(obstacle)),
                }
            }
            None => None,
        };
        // A restore that has begun rests on its source alone, and an empty start on the archive too.
        let to_restore = self.inputs(&database.restore_request(), source.as_ref()).await?;
        let inputs = self.inputs(&to_restore, archive.as_ref()).await?;
        let stands = |decision: &Decision| [&to_restore, &inputs].contains(&&decision.inputs);
        if let Some(decision) = observed.record_map.decision.clone().filter(stands) {
            return Ok(Ok(FirstData { decision, least_bytes: 0 }));
        }
        let decision = Decision {
            request: database.restore_request(),
            inputs,
            bootstrap: Bootstrap::Empty,
            image: None,
        };
        let [source_pod, archive_pod] = database.names().bootstrap_pods();

        if let Some((question, restore)) = source.as_ref().zip(database.spec.restore.as_ref()) {
            let (name, source) = (question.repository_name(), &question.query.database);
            let may_mean_another =
                restore.if_missing == IfMissing::Initialize && restore.choice.source.is_none();
            let search = if may_mean_another { Search::DataOrNamesake } else { Search::Data };
            let refusal = match self.ask(&source_pod, search, question).await? {
                Err(waiting) => return Ok(Err(waiting)),
                Ok((Finding::Missing, _)) if restore.if_missing == IfMissing::Initialize => None,
                Ok((Finding::Missing, _)) => Some(format!(
                    "the Repository {name} holds no {} {source}: correct the source or the Repository",
                    source.kind
                )),
                Ok((Finding::Refused(why), _)) => Some(why),
                Ok((Finding::Found(found), _))
                    if let Err(why) = check_version(database, &found) =>
                {
                    Some(why)
                }
                Ok((Finding::Found(found), location)) => {
                    let other = archive.as_ref().filter(|one| *one != question && !restore.repeat);
                    if let Some(archive) = other
                        && let Err(why) = self.check_heirs(&archive_pod, archive, &found).await?
                    {
                        return Ok(Err(why));
                    }
                    let bootstrap = Bootstrap::Restore {
                        repository: location.map(Box::new),
                        query: found.query,
                        check: database.prepares.is_some(),
                    };
                    let decision = Decision {
                        inputs: to_restore,
                        bootstrap,
                        image: Some(found.image),
                        ..decision
                    };
                    return Ok(Ok(FirstData { decision, least_bytes: found.volume_bytes }));
                }
            };
            if let Some(why) = refusal {
                return self.for_now(&source_pod, Verdict::no(REFUSED, why)).await;
            }
        }
        // Whatever the reason for starting empty, it never does so beside its own archive.
        if let Some(question) = archive.filter(|archive| Some(archive) != source.as_ref()) {
            match self.ask(&archive_pod, Search::Data, &question).await? {
                Err(waiting) => return Ok(Err(waiting)),
                Ok((Finding::Missing, _)) => {}
                Ok(_) => {
                    let why = format!(
                        "the Repository {0} already holds {1}, so it does not start empty. To get that data, set \
                         spec.restore to {{repository: {0}}}. To start empty, choose another name, or set spec.backup only once it runs",
                        question.repository_name(),
                        question.query.database
                    );
                    return self.for_now(&archive_pod, Verdict::no(DATA_EXISTS, why)).await;
                }
            }
        }
        Ok(Ok(FirstData { decision, least_bytes: 0 }))
    }

    /// Refuses a restore that would pass over what the database has archived since it last had that.
    async fn check_heirs(
        &self,
        pod: &str,
        archive: &Question,
        found: &Found,
    ) -> Result<Result<(), Verdict>> {
        let (repository, query) = (archive.repository.clone(), found.query.clone());
        let question = Question { repository, query, found: None };
        match self.ask(pod, Search::Heir(archive.query.database.clone()), &question).await? {
            Ok((Finding::Refused(why), _)) => {
                let why = format!(
                    "{why}. To get that data, set spec.restore to {{repository: {}}}. To go back all the same, set spec.restore.repeat",
                    archive.repository_name()
                );
                self.for_now(pod, Verdict::no(DATA_EXISTS, why)).await
            }
            other => Ok(other.map(drop)),
        }
    }

    async fn inputs(&self, earlier: &str, question: Option<&Question>) -> Result<String> {
        let known = match question.and_then(|question| question.repository.as_ref()) {
            Some(name) => repository::find(self.namespace, name).await?,
            None => None,
        };
        Ok(fingerprint(json!([earlier, question, known.map(|known| known.location)]).to_string()))
    }

    /// Has `pod` put the question.
    async fn ask(
        &self,
        pod: &str,
        search: Search,
        Question { repository, query, found }: &Question,
    ) -> Result<Result<(Finding, Option<Location>), Verdict>> {
        let snapshot = found.clone().map(Finding::Found);
        let Some(name) = repository else {
            return Ok(Ok((snapshot.unwrap_or(Finding::Missing), None)));
        };
        let Known { location, revision, .. } = match repository::ready(self.namespace, name).await?
        {
            Ok(known) => known,
            Err(waiting) => return Ok(Err(waiting)),
        };
        let inputs = &fingerprint(json!([location, revision, search, query]).to_string());
        let (owner, argument) =
            (&self.database.owner, Some(serde_json::to_string(&(&search, query))?));
        let task_pod = TaskPod {
            name: pod,
            owner,
            location: Some(&location),
            account: Some((self.database.kind, &self.database.account.name)),
            command: "search",
            argument,
            inputs,
        };
        let make_room =
            |spec: &mut Value| query.file.iter().for_each(|_| task_pod::add_scratch(spec));
        let finding = match task_pod
            .advance_with(self.context, self.namespace, self.observed.get::<Pod>(pod), make_room)
            .await?
        {
            Outcome::Succeeded(answer) => {
                serde_json::from_str(&answer).map_err(|error| error.to_string())
            }
            Outcome::Failed(why) => Err(why),
            Outcome::Pending(problem) => {
                // The last answer stands while it is asked for again.
                let standing = [REFUSED, DATA_EXISTS, UNREADABLE].into_iter().find_map(|reason| {
                    self.ready
                        .filter(|ready| ready.reason == reason)
                        .map(|ready| Verdict::no(reason, &ready.message))
                });
                let looking = Verdict::no(
                    "Surveying",
                    format!("the pod {pod} is looking into {name}{problem}"),
                );
                return Ok(Err(standing.unwrap_or(looking)));
            }
        };
        match finding {
            Ok(Finding::Found(_)) if let Some(snapshot) = snapshot => {
                Ok(Ok((snapshot, Some(location))))
            }
            Ok(finding) => Ok(Ok((finding, Some(location)))),
            Err(why) => {
                self.for_now(
                    pod,
                    Verdict::no(
                        UNREADABLE,
                        format!("cannot look into the Repository {name}: {why}"),
                    ),
                )
                .await
            }
        }
    }

    /// An obstacle that `pod` has found, and will look for again.
    async fn for_now<T>(&self, pod: &str, obstacle: Verdict) -> Result<Result<T, Verdict>> {
        task_pod::repeat_later(self.namespace, self.observed.get::<Pod>(pod), self.ready).await?;
        Ok(Err(obstacle))
    }
}
