//! A cluster's `teamId`, and the PostgresTeams that add to it.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_api::database::access::postgres::TeamAccess;
use serde_json::{Value, json};

use crate::draft::Draft;
use crate::fields::Fields;
use crate::finding::Weight;
use crate::kinds::OlderKind;

const TEAMS: &str = "additionalTeams";
const SUPERUSER_TEAMS: &str = "additionalSuperuserTeams";
const MEMBERS: &str = "additionalMembers";
const MOST_TEAMS: usize = 16;

/// It becomes nothing by itself.
pub fn team(draft: &Draft, mut spec: Fields) {
    for field in [TEAMS, SUPERUSER_TEAMS, MEMBERS] {
        let mut lists = spec.within(field);
        lists.names().iter().for_each(|team| drop(lists.words(team)));
    }
    if !draft.around.is_served {
        let why = "it becomes part of `teams` in each Postgres that is converted with it: edit those from now on";
        spec.note(Weight::Changed, "", why);
    }
}

/// What all PostgresTeams list for a team under `field`.
fn listed<'a>(
    draft: &Draft<'a>,
    field: &'a str,
    team: &'a str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let all = draft
        .around
        .manifests
        .iter()
        .filter(|one| OlderKind::of(one) == Some(OlderKind::PostgresTeam));
    all.filter_map(move |one| one["spec"][field][team].as_array())
        .flatten()
        .filter_map(Value::as_str)
}

/// The teams that `field` leads to from `own`, however far.
fn reached<'a>(draft: &Draft<'a>, field: &'a str, own: &'a str) -> BTreeSet<&'a str> {
    let (mut found, mut open) = (BTreeSet::new(), vec![own]);
    while let Some(team) = open.pop() {
        // A cycle must not make superusers of the cluster's own team.
        open.extend(listed(draft, field, team).filter(|next| *next != own && found.insert(*next)));
    }
    found
}

pub fn of_cluster(draft: &Draft, own: Option<&str>) -> Vec<Value> {
    let Some(own) = own else { return Vec::new() };
    let mut access = BTreeMap::from([(own, TeamAccess::ReadWrite)]);
    access.extend(reached(draft, TEAMS, own).into_iter().map(|team| (team, TeamAccess::ReadWrite)));
    access.extend(
        reached(draft, SUPERUSER_TEAMS, own).into_iter().map(|team| (team, TeamAccess::Admin)),
    );
    access.extend(listed(draft, SUPERUSER_TEAMS, own).map(|team| (team, TeamAccess::Admin)));

    let mut teams = Vec::new();
    if draft.around.has_teams_api {
        teams.extend(access.iter().map(|(name, access)| json!({"name": name, "access": access})));
    } else {
        let names = Vec::from_iter(access.keys().copied()).join(", ");
        let flag = if draft.around.is_served {
            "install Holdfast with --teams-url"
        } else {
            "pass --teams-api"
        };
        let why =
            format!("with no Teams API, nobody is looked up in {names}: if there is one, {flag}");
        draft.note(
            if access.len() > 1 { Weight::LeftOut } else { Weight::Changed },
            "spec.teamId",
            why,
        );
    }
    for (name, level) in [
        ("additional members", TeamAccess::ReadWrite),
        ("additional superusers", TeamAccess::Admin),
    ] {
        let of_level = access.iter().filter(|(_, its)| **its == level);
        let members =
            BTreeSet::from_iter(of_level.flat_map(|(team, _)| listed(draft, MEMBERS, team)));
        teams.extend(
            (!members.is_empty())
                .then(|| json!({"name": name, "access": level, "members": members})),
        );
    }
    if teams.len() > MOST_TEAMS {
        draft.note(
            Weight::Refused,
            "spec.teamId",
            format!("leads to more than {MOST_TEAMS} teams: list fewer in the PostgresTeams"),
        );
    } else if !teams.is_empty() {
        draft.note(
            Weight::Changed,
            "spec.teamId",
            "its members read and write every table, in place of having the role admin",
        );
    }
    teams
}
