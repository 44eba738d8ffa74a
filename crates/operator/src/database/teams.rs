//! Completing a database's teams with their members, and with the check of their tokens.

use holdfast_api::condition::Verdict;
use holdfast_api::protocol::Config;

use super::spec::Database;
use crate::Context;

pub const UNAVAILABLE: &str = "TeamsUnavailable";

/// The teams that the Teams API is asked for, if it has any teams at all.
pub fn asked_for(database: &Database) -> Option<Vec<String>> {
    let teams = &database.access.roster.postgres.as_ref()?.teams;
    let asked = teams.iter().filter(|team| team.members.is_none()).map(|team| team.name.clone());
    (!teams.is_empty()).then(|| asked.collect())
}

/// What is not known now stays as in the `last` config. Returns why that is so.
pub fn complete(
    context: &Context,
    database: &mut Database,
    last: Option<&Config>,
) -> Option<Verdict> {
    let spec = database.access.roster.postgres.as_mut().filter(|spec| !spec.teams.is_empty())?;
    let (settings, directory) = (&context.settings.teams, &context.teams);
    let last_teams =
        last.and_then(|last| last.roster.postgres.as_ref()).map_or(&[][..], |last| &last.teams);
    let last_authority =
        || settings.teams_secret.as_ref().and(last?.client_auth.tokens.as_ref()?.authority.clone());
    database.client_auth.tokens =
        settings.token_check(directory.authority().unwrap_or_else(last_authority));

    let mut verdict = database.client_auth.tokens.is_none().then(|| {
        let why = "no member can sign in: install Holdfast with --token-info-url or --oidc-issuer";
        Verdict::no(UNAVAILABLE, why)
    });
    for team in spec.teams.iter_mut().filter(|team| team.members.is_none()) {
        let name = &team.name;
        let unavailable = |why: &str| {
            Verdict::no(UNAVAILABLE, format!("the members of {name} stay as they were: {why}"))
        };
        let last =
            last_teams.iter().find(|last| last.name == *name).and_then(|last| last.members.clone());
        let answer = directory.answer(name);
        let trouble = match &answer {
            Some(answer) => answer.failure.as_deref().map(unavailable),
            None if settings.teams_url.is_none() => {
                Some(unavailable("list them, or install Holdfast with --teams-url"))
            }
            // A new operator asks again, which is no news.
            None if last.is_some() => None,
            None => {
                Some(Verdict::yes("AskingTeams", format!("asking the Teams API who is in {name}")))
            }
        };
        verdict = verdict.or(trouble);
        team.members = answer.and_then(|answer| answer.members).or(last);
    }
    verdict
}
