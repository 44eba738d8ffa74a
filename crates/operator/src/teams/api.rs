//! Asking the Teams API for one team.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use holdfast_api::database::access::postgres::MOST_MEMBERS;
use holdfast_net::web;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, Url};
use serde_json::Value;

/// So that a database's sixteen teams fit into its ConfigMap.
const MOST_BYTES: usize = 32 << 10;
/// One letter more than any role has, so that such a name is still refused.
const LONGEST_NAME: usize = 64;

/// From the entries of the Secret. The longer keys are those that Zalando's operator reads.
pub fn authorization(entries: &BTreeMap<String, String>) -> Result<HeaderValue> {
    let entry = |key: &str| {
        let text = entries.get(key).map(|text| text.trim_start_matches('\u{feff}').trim());
        text.filter(|text| !text.is_empty())
    };
    let token = entry("token").or(entry("read-only-token-secret"));
    let token = token.context("it has no text under the key token: add it")?;
    let scheme = entry("read-only-token-type").unwrap_or("Bearer");
    let header = HeaderValue::try_from(format!("{scheme} {token}"));
    let mut header = header.ok().context("its token is not one line: correct it")?;
    header.set_sensitive(true);
    Ok(header)
}

pub async fn members(
    client: &Client,
    base: &str,
    authorization: HeaderValue,
    team: &str,
) -> Result<Vec<String>> {
    let request = client.get(url_of(base, team)?).header(AUTHORIZATION, authorization);
    members_in(&web::json(request).await?)
}

fn url_of(base: &str, team: &str) -> Result<Url> {
    let mut url = Url::parse(base)?;
    url.path_segments_mut()
        .ok()
        .context("its URL has no path")?
        .pop_if_empty()
        .extend(["teams", team]);
    Ok(url)
}

/// An answer that is not understood must not pass for a team that everyone has left.
fn members_in(answer: &Value) -> Result<Vec<String>> {
    let listed = answer["member"].as_array().context("its answer has no list `member`")?;
    let name = |entry: &Value| Some(entry.as_str()?.chars().take(LONGEST_NAME).collect());
    let names: Option<BTreeSet<String>> = listed.iter().map(name).collect();
    let names = Vec::from_iter(names.context("its list `member` holds more than names")?);
    ensure!(
        names.len() <= MOST_MEMBERS && serde_json::to_vec(&names)?.len() <= MOST_BYTES,
        "it names more than {MOST_MEMBERS} members, or 32 KiB: use smaller teams"
    );
    Ok(names)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_teams_name_is_one_segment_of_the_path() {
        let url = url_of("https://teams.example/api/", "../a b?c#ö").unwrap();
        assert_eq!(url.as_str(), "https://teams.example/api/teams/..%2Fa%20b%3Fc%23%C3%B6");
    }

    #[test]
    fn only_a_list_of_names_is_an_answer() {
        assert_eq!(members_in(&json!({"member": ["b", "a", "b"]})).unwrap(), ["a", "b"]);
        assert!(members_in(&json!({"member": []})).unwrap().is_empty());
        let crowd = Vec::from_iter((0..=MOST_MEMBERS).map(|number| number.to_string()));
        for answer in [
            json!({}),
            json!([]),
            json!({"member": null}),
            json!({"member": [1]}),
            json!({"member": crowd}),
        ] {
            assert!(members_in(&answer).is_err(), "{answer}");
        }
    }

    #[test]
    fn a_token_is_read_under_either_key_and_never_repeated() {
        let read = |entries: Value| authorization(&serde_json::from_value(entries).unwrap());
        assert_eq!(read(json!({"token": "\u{feff}abc\r\n"})).unwrap(), "Bearer abc");
        assert_eq!(
            read(json!({"read-only-token-secret": "abc", "read-only-token-type": "Mac"})).unwrap(),
            "Mac abc"
        );
        assert!(!format!("{:#}", read(json!({"token": "abc\ndef"})).unwrap_err()).contains("abc"));
    }
}
