//! Where teams and tokens are looked up. It is the same for every database.

use holdfast_api::database::access::client_auth::{TokenCheck, TokenSource};
use reqwest::Url;

use crate::settings::parse_name;

pub const DEFAULT_INTERVAL: u32 = 60;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Team login")]
#[command(group = clap::ArgGroup::new("token-check").args(["token_info_url", "oidc_issuer"]))]
pub struct TeamSettings {
    /// The Teams API, which answers GET URL/teams/TEAM
    #[arg(long, value_name = "URL", value_parser = parse_url, requires_all = ["teams_secret", "token-check"])]
    pub teams_url: Option<String>,
    /// A Secret in the operator's namespace with that API's `token`, and a `ca.crt` if any of these servers needs one
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires = "token-check")]
    pub teams_secret: Option<String>,
    /// How often to ask that API [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..=86400), requires = "teams_url")]
    pub teams_interval: Option<u32>,
    /// Check members' tokens here. A token is appended if the URL ends in =, and else sent as a bearer token
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub token_info_url: Option<String>,
    /// Or check them against the keys of this OpenID Connect issuer
    #[arg(long, value_name = "URL", value_parser = parse_url, requires = "oidc_audience")]
    pub oidc_issuer: Option<String>,
    /// The audience that the issuer's tokens must be for
    #[arg(long, value_name = "TEXT", value_parser = parse_text, requires = "oidc_issuer")]
    pub oidc_audience: Option<String>,
    /// The field of a token that holds the member's name [default: uid, or sub with an issuer]
    #[arg(long, value_name = "FIELD", value_parser = parse_text, requires = "token-check")]
    pub token_user_field: Option<String>,
    /// Another field that a token must have, such as realm=/employees. Repeat it for more
    #[arg(long, value_name = "FIELD=VALUE", value_parser = parse_requirement, requires = "token-check")]
    pub token_require: Vec<(String, String)>,
}

/// The text is kept as it is, since an issuer is compared letter by letter.
fn parse_url(text: &str) -> Result<String, &'static str> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    match url.ok_or("write such as https://auth.example.com/path")? {
        url if !url.username().is_empty() || url.password().is_some() => {
            Err("anyone who can read a pod would see the login in it: remove that")
        }
        _ => parse_text(text),
    }
}

fn parse_text(text: &str) -> Result<String, &'static str> {
    let is_text = !text.is_empty() && text.trim() == text && !text.contains(char::is_control);
    is_text.then(|| text.into()).ok_or("write one line, with no space around it")
}

fn parse_requirement(text: &str) -> Result<(String, String), &'static str> {
    let (field, value) = text.split_once('=').ok_or("write such as realm=/employees")?;
    Ok((parse_text(field)?, parse_text(value)?))
}

impl TeamSettings {
    /// The flags that give the same settings, each with its value.
    pub(crate) fn flags(&self) -> Vec<(&'static str, String)> {
        let single = [
            ("teams-url", self.teams_url.clone()),
            ("teams-secret", self.teams_secret.clone()),
            ("teams-interval", self.teams_interval.map(|seconds| seconds.to_string())),
            ("token-info-url", self.token_info_url.clone()),
            ("oidc-issuer", self.oidc_issuer.clone()),
            ("oidc-audience", self.oidc_audience.clone()),
            ("token-user-field", self.token_user_field.clone()),
        ];
        let required = self.token_require.iter();
        let required = required.map(|(field, value)| ("token-require", format!("{field}={value}")));
        single
            .into_iter()
            .filter_map(|(flag, value)| Some((flag, value?)))
            .chain(required)
            .collect()
    }

    pub(crate) fn token_check(&self, authority: Option<String>) -> Option<TokenCheck> {
        let (source, user_field) = match self.oidc_issuer.clone().zip(self.oidc_audience.clone()) {
            Some((issuer, audience)) => (TokenSource::Oidc { issuer, audience }, "sub"),
            None => (TokenSource::Info { url: self.token_info_url.clone()? }, "uid"),
        };
        Some(TokenCheck {
            source,
            user_field: self.token_user_field.clone().unwrap_or(user_field.into()),
            required: self.token_require.iter().cloned().collect(),
            authority,
        })
    }
}
