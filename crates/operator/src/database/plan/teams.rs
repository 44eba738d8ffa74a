//! Completing a database's teams with their members, and with the check of their tokens.

use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::database::access::Roster;
use holdfast_api::database::access::client_auth::ClientAuth;

use crate::Install;
use crate::database::observe::Observed;

pub(super) struct Teams {
    pub roster: Roster,
    pub client_auth: ClientAuth,
    /// Why something stays as in the last config.
    pub verdict: Option<Verdict>,
}

pub(super) fn complete(
    install: &Install,
    Observed { database, own, teams: answers, .. }: &Observed,
    mut roster: Roster,
) -> Teams {
    let mut client_auth = database.spec.client_auth.clone();
    let Some(spec) = roster.postgres.as_mut().filter(|spec| !spec.teams.is_empty()) else {
        return Teams { roster, client_auth, verdict: None };
    };
    let (settings, last) = (&install.settings.teams, own.last_config.as_ref());
    let last_teams =
        last.and_then(|last| last.roster.postgres.as_ref()).map_or(&[][..], |last| &last.teams);
    let last_authority =
        || settings.teams_secret.as_ref().and(last?.client_auth.tokens.as_ref()?.authority.clone());
    client_auth.tokens =
        settings.token_check(answers.authority.clone().unwrap_or_else(last_authority));

    let mut verdict = client_auth.tokens.is_none().then(|| {
        Verdict::no(
            Reason::TeamsUnavailable,
            "no member can sign in: install Holdfast with --token-info-url or --oidc-issuer",
        )
    });
    for team in spec.teams.iter_mut().filter(|team| team.members.is_none()) {
        let name = &team.name;
        let unavailable = |why: &str| {
            Verdict::no(
                Reason::TeamsUnavailable,
                format!("the members of {name} stay as they were: {why}"),
            )
        };
        let last =
            last_teams.iter().find(|last| last.name == *name).and_then(|last| last.members.clone());
        let answer = answers.of.get(name);
        let trouble = match answer {
            Some(answer) => answer.failure.as_deref().map(unavailable),
            None if settings.teams_url.is_none() => {
                Some(unavailable("list them, or install Holdfast with --teams-url"))
            }
            // A new operator asks again, which is no news.
            None if last.is_some() => None,
            None => Some(Verdict::yes(
                Reason::AskingTeams,
                format!("asking the Teams API who is in {name}"),
            )),
        };
        verdict = verdict.or(trouble);
        team.members = answer.and_then(|answer| answer.members.clone()).or(last);
    }
    Teams { roster, client_auth, verdict }
}
