//! Deciding where a database's first data comes from. A pod looks into the repository before any
//! volume is made, so that they can be sized to fit and a mistake costs nothing.

use holdfast_api::backup::repository::Location;
use holdfast_api::backup::restore::{Finding, FirstData, Found, Goal, IfMissing, Query, Search};
use holdfast_api::condition::{self, READY, Reason, Unready, Verdict};
use holdfast_api::database::Kind;
use holdfast_api::fingerprint;
use holdfast_api::protocol::{Bootstrap, Decision};
use holdfast_plan::database::source::is_settled;
use holdfast_plan::repository;
use holdfast_plan::task_pod::{advance, answer, repetition};
use serde_json::json;

use super::Groups;
use super::source::{self, Question};
use crate::Install;
use crate::database::observe::Observed;
use crate::database::spec::Database;
use crate::task_pod::{self, TaskPod};

pub struct Decided {
    pub decision: Decision,
    /// The size that its volumes need.
    pub least_bytes: u64,
}

type Located = (Box<Found>, Option<Location>);

struct Bootstrapper<'a> {
    install: &'a Install,
    observed: &'a Observed<'a>,
    database: &'a Database,
    writes: &'a mut Groups,
}

/// `None` if there is nothing to decide. The error is why nothing can be decided yet.
pub(super) fn decide(
    install: &Install,
    observed: &Observed,
    writes: &mut Groups,
) -> Result<Option<Decided>, Verdict> {
    let (database, record_map) = (&observed.database, &observed.own.record_map);
    if record_map.has_data() || is_settled(&database.spec, record_map) {
        return Ok(None);
    }
    Bootstrapper { install, observed, database, writes }.decide().map(Some)
}

impl Bootstrapper<'_> {
    fn decide(&mut self) -> Result<Decided, Verdict> {
        let (database, spec) = (self.database, &self.database.spec.common);
        let whole = Query::new(database.address(), Goal::EndOfLog);
        let archive = spec.archive().map(|name| Question {
            repository: Some(name.into()),
            query: whole,
            found: None,
        });
        let source = spec
            .restore
            .as_ref()
            .map(|restore| source::resolve(database, &self.observed.work, &restore.choice))
            .transpose()?;
        // A restore that has begun rests on its source alone, and an empty start on the archive too.
        let request = database.restore_request();
        let to_restore = self.inputs(&request, source.as_ref());
        let inputs = self.inputs(&to_restore, archive.as_ref());
        let stands = |decision: &Decision| [&to_restore, &inputs].contains(&&decision.inputs);
        if let Some(decision) = self.observed.own.record_map.decision.clone().filter(stands) {
            return Ok(Decided { decision, least_bytes: 0 });
        }
        let [source_pod, archive_pod] = database.names().bootstrap_pods();

        if let Some((question, restore)) = source.as_ref().zip(spec.restore.as_ref())
            && let Some((found, location)) = self.find(&source_pod, question, restore)?
        {
            if let Some(archive) =
                archive.as_ref().filter(|one| *one != question && !restore.repeat)
            {
                self.check_heirs(&archive_pod, archive, &found)?;
            }
            let bootstrap = Bootstrap::Restore {
                repository: location.map(Box::new),
                query: Box::new(found.query),
                check: database.prepares.is_some(),
            };
            let decision =
                Decision { request, inputs: to_restore, bootstrap, image: Some(found.image) };
            return Ok(Decided { decision, least_bytes: found.volume_bytes });
        }
        // Whatever the reason for starting empty, it never does so beside its own archive.
        if let Some(question) = archive.filter(|archive| Some(archive) != source.as_ref())
            && self.ask(&archive_pod, Search::Data, &question)?.0 != Finding::Missing
        {
            let why = format!(
                "the Repository {0} already holds {1}, so it does not start empty. To get that data, set \
                 spec.restore to {{repository: {0}}}. To start empty, choose another name, or set spec.backup only once it runs",
                question.repository_name(),
                question.query.database
            );
            return Err(self.for_now(&archive_pod, Reason::DataInRepository, why));
        }
        Ok(Decided {
            decision: Decision { request, inputs, bootstrap: Bootstrap::Empty, image: None },
            least_bytes: 0,
        })
    }

    /// `None` if there is nothing, and the spec allows that.
    fn find(
        &mut self,
        pod: &str,
        question: &Question,
        restore: &FirstData,
    ) -> Result<Option<Located>, Verdict> {
        let may_be_empty = restore.if_missing == IfMissing::Initialize;
        let search = if may_be_empty && restore.choice.source.is_none() {
            Search::DataOrNamesake
        } else {
            Search::Data
        };
        let (name, source) = (question.repository_name(), &question.query.database);
        let refusal = match self.ask(pod, search, question)? {
            (Finding::Missing, _) if may_be_empty => return Ok(None),
            (Finding::Missing, _) => format!(
                "the Repository {name} holds no {} {source}: correct the source or the Repository",
                source.kind
            ),
            (Finding::Refused(why), _) => why,
            (Finding::Found(found), location) => {
                let check = if found.logical { Kind::check_load } else { Kind::check_restore };
                match check(self.database.kind, &found.version, &self.database.asked_version()) {
                    Ok(()) => return Ok(Some((found, location))),
                    Err(why) => why,
                }
            }
        };
        Err(self.for_now(pod, Reason::RestoreRefused, refusal))
    }

    /// Refuses a restore that would pass over what the database has archived since it last had that.
    fn check_heirs(&mut self, pod: &str, archive: &Question, found: &Found) -> Result<(), Verdict> {
        let question = Question {
            repository: archive.repository.clone(),
            query: found.query.clone(),
            found: None,
        };
        let (Finding::Refused(why), _) =
            self.ask(pod, Search::Heir(archive.query.database.clone()), &question)?
        else {
            return Ok(());
        };
        let why = format!(
            "{why}. To get that data, set spec.restore to {{repository: {}}}. To go back all the same, set spec.restore.repeat",
            archive.repository_name()
        );
        Err(self.for_now(pod, Reason::DataInRepository, why))
    }

    fn inputs(&self, earlier: &str, question: Option<&Question>) -> String {
        let known = question.and_then(|question| {
            self.observed.work.repositories.get(question.repository.as_ref()?)
        });
        fingerprint(json!([earlier, question, known.map(|known| &known.location)]).to_string())
    }

    /// Has `pod` put the question.
    fn ask(
        &mut self,
        pod: &str,
        search: Search,
        Question { repository, query, found }: &Question,
    ) -> Result<(Finding, Option<Location>), Verdict> {
        let (Bootstrapper { install, observed, database, .. }, snapshot) =
            (&*self, found.clone().map(Finding::Found));
        let Some(name) = repository else {
            return Ok((snapshot.unwrap_or(Finding::Missing), None));
        };
        let known = repository::ready(name, observed.work.repositories.get(name))?;
        let live = observed.own.task_pods.get(pod);
        if let Some(taken) = database.owner.name_taken(live.map(|live| live as _)) {
            return Err(taken);
        }
        let inputs =
            fingerprint(json!([known.location, known.revision, search, query]).to_string());
        let looking =
            Verdict::no(Reason::Surveying, format!("the pod {pod} is looking into {name}"));
        let (action, outcome) = advance(live, &inputs, looking, observed.now);
        let write = task_pod::write(action, live, |inputs| {
            let task = TaskPod {
                namespace: &database.namespace,
                name: pod,
                owner: &database.owner,
                location: Some(&known.location),
                account: Some(observed.account.as_ref()?),
                command: "search",
                argument: Some(json!([search, query])),
            };
            Some(task.build(install, inputs, |spec| {
                query.file.iter().for_each(|_| task_pod::add_scratch(spec))
            }))
        });
        let (location, ready) = (Some(known.location.clone()), self.observed.condition(READY));
        self.writes.each(write);
        match outcome.and_then(answer) {
            Ok(Finding::Found(_)) if let Some(snapshot) = snapshot => Ok((snapshot, location)),
            Ok(finding) => Ok((finding, location)),
            Err(Unready::Failed(why)) => Err(self.for_now(
                pod,
                Reason::RepositoryUnreadable,
                format!("cannot look into the Repository {name}: {why}"),
            )),
            // The last answer stands while it is asked for again.
            Err(Unready::Waiting(looking)) => Err(condition::standing(
                ready,
                &[Reason::RestoreRefused, Reason::DataInRepository, Reason::RepositoryUnreadable],
            )
            .unwrap_or(looking)),
        }
    }

    /// An obstacle that `pod` has found, and will look for again.
    fn for_now(&mut self, pod: &str, reason: Reason, why: String) -> Verdict {
        let (live, observed) = (self.observed.own.task_pods.get(pod), self.observed);
        self.writes.each(task_pod::write(
            repetition(live, observed.condition(READY), observed.now),
            live,
            |_| None,
        ));
        Verdict::no(reason, why)
    }
}
