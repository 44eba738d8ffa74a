//! Who is in which team. The Teams API is asked in the background, so no controller waits for it.

mod api;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::StreamExt;
use holdfast_net::web;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::MissedTickBehavior;

use crate::Context;
use crate::controllers::{Key, Subject};
use crate::objects::secret_entries;
pub use settings::TeamSettings;

const AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Directory {
    known: Mutex<Known>,
    asked: Notify,
}

#[derive(Default)]
struct Known {
    /// The databases that have teams, and those of them that the API is asked for.
    readers: HashMap<(Subject, Key), Vec<String>>,
    answers: BTreeMap<String, Answer>,
    /// Once the Secret has been read: its `ca.crt`.
    authority: Option<Option<String>>,
}

/// What is known now of some teams.
pub struct Answers {
    pub of: BTreeMap<String, Answer>,
    /// Once the Secret has been read: its `ca.crt`.
    pub authority: Option<Option<String>>,
}

#[derive(Clone, PartialEq)]
pub struct Answer {
    /// From the last time that it worked.
    pub members: Option<Vec<String>>,
    pub failure: Option<String>,
}

impl Directory {
    /// Has a database woken by a change to these `teams`, or to the authority. None is for one without teams.
    pub fn enrol(&self, subject: Subject, key: Key, teams: Option<Vec<String>>) {
        let (mut known, key) = (self.known.lock(), (subject, key));
        match teams {
            Some(teams) if known.readers.get(&key) != Some(&teams) => {
                known.readers.insert(key, teams);
                self.asked.notify_one();
            }
            Some(_) => {}
            None => drop(known.readers.remove(&key)),
        }
    }

    pub fn answers(&self, teams: &[String]) -> Answers {
        let known = self.known.lock();
        let of =
            teams.iter().filter_map(|team| Some((team.clone(), known.answers.get(team)?.clone())));
        Answers { of: of.collect(), authority: known.authority.clone() }
    }
}

impl Known {
    /// Those whose teams are `concerned`.
    fn wake(&self, context: &Context, concerned: impl Fn(&[String]) -> bool) {
        for ((subject, key), _) in self.readers.iter().filter(|(_, teams)| concerned(teams)) {
            context.controllers.remind(*subject, key.clone());
        }
    }
}

pub async fn run(context: &Context) {
    let (settings, directory) = (&context.install.settings.teams, &context.teams);
    let Some(secret) = &settings.teams_secret else { return std::future::pending().await };
    let seconds = settings.teams_interval.unwrap_or(settings::DEFAULT_INTERVAL);
    let mut rounds = tokio::time::interval(Duration::from_secs(seconds.into()));
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let is_round = tokio::select! {
            _ = rounds.tick() => true,
            () = directory.asked.notified() => false,
        };
        let teams = {
            let mut known = directory.known.lock();
            let mut teams: BTreeSet<_> = known.readers.values().flatten().cloned().collect();
            known.answers.retain(|team, _| teams.contains(team));
            teams.retain(|team| is_round || !known.answers.contains_key(team));
            (!known.readers.is_empty()).then_some(teams)
        };
        if let Some(teams) = teams {
            ask(context, secret, teams).await;
        }
    }
}

async fn ask(context: &Context, secret: &str, teams: BTreeSet<String>) {
    let entries = read_secret(context, secret).await;
    let access = entries.and_then(|entries| {
        let client = web::client(entries.get("ca.crt").map(String::as_str))?;
        Ok((client, api::authorization(&entries)?))
    });
    let access = &access.map_err(|error| {
        format!("the Secret {secret} in {}: {error:#}", context.install.namespace)
    });
    let Some(url) = &context.install.settings.teams.teams_url else { return };
    let one = async |team: String| {
        let outcome = match access.clone() {
            Ok((client, authorization)) => {
                let members = api::members(&client, url, authorization, &team).await;
                members.map_err(|error| format!("the Teams API: {error:#}"))
            }
            Err(why) => Err(why),
        };
        note(context, team, outcome);
    };
    futures::stream::iter(teams).for_each_concurrent(AT_ONCE, one).await;
}

async fn read_secret(context: &Context, name: &str) -> Result<BTreeMap<String, String>> {
    let secret = context.api.namespace(&context.install.namespace).get::<Secret>(name).await?;
    let entries = secret_entries(&secret.context("it does not exist: create it")?);
    let (mut known, authority) = (context.teams.known.lock(), entries.get("ca.crt").cloned());
    if known.authority.replace(authority.clone()) != Some(authority) {
        known.wake(context, |_| true);
    }
    Ok(entries)
}

fn note(context: &Context, team: String, outcome: Result<Vec<String>, String>) {
    let mut known = context.teams.known.lock();
    let last = known.answers.get(&team).and_then(|answer| answer.members.clone());
    let answer = Answer { failure: outcome.clone().err(), members: outcome.ok().or(last) };
    if known.answers.insert(team.clone(), answer.clone()) != Some(answer) {
        known.wake(context, |teams| teams.contains(&team));
    }
}
