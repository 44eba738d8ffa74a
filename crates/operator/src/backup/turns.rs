//! Which Backups run, and the queue of those that wait for a place.
//!
//! Only the leader starts one, so after one list it knows them all without asking again.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use holdfast_api::Backup;
use holdfast_api::backup::{BackupStatus, Phase, Target};
use holdfast_api::condition::{Reason, Verdict};
use holdfast_plan::kubernetes::is_deleted;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use parking_lot::Mutex;

use crate::controllers::{Key, Subject};
use crate::kube_api::{Namespace, has_code};
use crate::{Context, Settings};

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Backup,
    Drill,
}

struct Entry {
    work: Work,
    target: Target,
    created: Option<Timestamp>,
}

#[derive(Default)]
pub struct Turns {
    state: Mutex<State>,
    /// The scopes whose running Backups are known.
    listed: tokio::sync::Mutex<HashSet<String>>,
}

#[derive(Default)]
struct State {
    running: BTreeMap<Key, Entry>,
    waiting: BTreeMap<Key, Entry>,
}

pub fn is_queued(status: &BackupStatus) -> bool {
    status.conditions.iter().any(|one| Reason::Queued.is_in(one))
}

fn is_running(status: &BackupStatus) -> bool {
    status.phase == Phase::Running
        || status.drill.as_ref().is_some_and(|drill| drill.phase == Phase::Running)
}

fn key_of(backup: &Backup) -> Key {
    (backup.namespace().unwrap_or_default(), backup.name_any())
}

fn entry(backup: &Backup, phase: Phase) -> Entry {
    let work = if phase.is_finished() { Work::Drill } else { Work::Backup };
    Entry {
        work,
        target: backup.spec.target.clone(),
        created: backup.creation_timestamp().map(|time| time.0),
    }
}

impl Work {
    /// Its name, and how many may run at once.
    fn terms(self, settings: &Settings) -> (&'static str, usize) {
        match self {
            Work::Backup => ("backup", settings.max_backups.into()),
            Work::Drill => ("drill", settings.max_drills.into()),
        }
    }
}

impl State {
    fn rival(&self, (namespace, name): &Key, entry: &Entry) -> Option<&Key> {
        let is_rival = |(key, other): &(&Key, &Entry)| {
            key.0 == *namespace
                && key.1 != *name
                && other.work == entry.work
                && other.target.is(&entry.target)
        };
        self.running.iter().find(is_rival).map(|(key, _)| key)
    }

    fn free_places(&self, work: Work, settings: &Settings) -> usize {
        work.terms(settings)
            .1
            .saturating_sub(self.running.values().filter(|one| one.work == work).count())
    }

    /// Those that wait for nothing but a place, the oldest first, and no more than there are places.
    fn next_in_line(&self, work: Work, settings: &Settings) -> Vec<(Option<Timestamp>, &Key)> {
        let places = self.free_places(work, settings);
        let waiting = self
            .waiting
            .iter()
            .filter(|(key, one)| places > 0 && one.work == work && self.rival(key, one).is_none());
        let mut line = Vec::from_iter(waiting.map(|(key, one)| (one.created, key)));
        line.sort_unstable();
        line.truncate(places);
        line
    }
}

impl Turns {
    /// Lists the Backups that an earlier leader has started, unless they are known.
    pub(super) async fn learn(&self, context: &Context, own: Namespace<'_>) -> Result<()> {
        for scope in context.scopes() {
            match self.learn_in(context, scope).await {
                // A namespace that is deleted takes the operator's Role with it.
                Err(error) if has_code(&error, 403) && ![own.name, ""].contains(&scope.name) => {}
                learnt => learnt?,
            }
        }
        Ok(())
    }

    async fn learn_in(&self, context: &Context, scope: Namespace<'_>) -> Result<()> {
        let mut listed = self.listed.lock().await;
        if !listed.contains(scope.name) {
            for field in ["status.phase", "status.drill.phase"] {
                for backup in scope
                    .list_valid::<Backup>(
                        &ListParams::default().fields(&format!("{field}=Running")),
                    )
                    .await?
                {
                    self.note(&backup, backup.status.as_ref());
                    // It may have finished since.
                    context.controllers.remind(Subject::Backup, key_of(&backup));
                }
            }
            listed.insert(scope.name.into());
        }
        Ok(())
    }

    /// The names of a target's Backups that may be running.
    pub async fn backups_of(
        &self,
        context: &Context,
        namespace: Namespace<'_>,
        target: &Target,
    ) -> Result<Vec<String>> {
        self.learn_in(
            context,
            if context.install.settings.is_confined() { namespace } else { namespace.cluster() },
        )
        .await?;
        let state = self.state.lock();
        let own = state.running.iter().filter(|(key, one)| {
            key.0 == namespace.name && one.work == Work::Backup && one.target.is(target)
        });
        Ok(own.map(|((_, name), _)| name.clone()).collect())
    }

    /// What it has to wait for before it may begin its backup, or once that is done, its drill.
    pub(super) fn obstacle(&self, backup: &Backup, settings: &Settings) -> Option<Verdict> {
        let (state, key, entry) =
            (self.state.lock(), key_of(backup), entry(backup, backup.phase()));
        let (what, cap) = entry.work.terms(settings);
        let ahead = state
            .next_in_line(entry.work, settings)
            .into_iter()
            .filter(|other| *other < (entry.created, &key))
            .count();
        let why = match state.rival(&key, &entry) {
            Some((_, rival)) => {
                format!("a database has one {what} at a time, and that of {rival} is running")
            }
            None if ahead < state.free_places(entry.work, settings) => return None,
            None => {
                format!("the cluster runs as many as `holdfast install --max-{what}s={cap}` allows")
            }
        };
        Some(Verdict::no(Reason::Queued, why))
    }

    /// Takes a place for it, if this status, which is yet to be stored, says that it runs.
    pub(super) fn reserve(&self, backup: &Backup, status: Option<&BackupStatus>) {
        if status.is_some_and(is_running) {
            self.note(backup, status);
        }
    }

    /// For a status that is known to be stored.
    pub(super) fn note(&self, backup: &Backup, status: Option<&BackupStatus>) {
        let (mut state, key) = (self.state.lock(), key_of(backup));
        state.running.remove(&key);
        state.waiting.remove(&key);
        let Some(status) = status else { return };
        if is_running(status) {
            state.running.insert(key, entry(backup, status.phase));
        } else if is_queued(status) && !is_deleted(backup) {
            state.waiting.insert(key, entry(backup, status.phase));
        }
    }

    /// For one that the operator may no longer read. If it still runs, the next list finds it.
    pub(super) async fn lose_sight_of(&self, namespace: &str, name: &str) {
        let mut listed = self.listed.lock().await;
        if self.state.lock().running.remove(&(namespace.into(), name.into())).is_some() {
            listed.retain(|scope| ![namespace, ""].contains(&scope.as_str()));
        }
    }

    /// One whose look then fails holds up no other.
    pub(super) fn leave_queue(&self, namespace: &str, name: &str) {
        self.state.lock().waiting.remove(&(namespace.into(), name.into()));
    }

    pub(super) fn forget(&self, namespace: &str, name: &str) {
        self.state.lock().running.remove(&(namespace.into(), name.into()));
    }

    /// Those whose turn it is.
    pub(super) fn due(&self, settings: &Settings) -> Vec<Key> {
        let state = self.state.lock();
        [Work::Backup, Work::Drill]
            .into_iter()
            .flat_map(|work| state.next_in_line(work, settings))
            .map(|(_, key)| key.clone())
            .collect()
    }
}
