//! Checking a signed token against its issuer's keys.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use holdfast_net::web;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk};
use jsonwebtoken::{DecodingKey, Validation};
use reqwest::Client;
use serde_json::Value;
use tokio::sync::Mutex;

/// A key that the issuer has withdrawn counts for this long at most, unless the issuer is down.
const FRESH: Duration = Duration::from_secs(300);
/// Anyone can present a token that names an unknown key.
const LEAST_PAUSE: Duration = Duration::from_secs(3);
const CLOCK_SKEW_SECONDS: u64 = 30;

#[derive(Default)]
pub struct Keys {
    known: parking_lot::Mutex<Vec<Jwk>>,
    /// When they were last asked for, and why in vain.
    asked: Mutex<Option<(Instant, Option<String>)>>,
}

impl Keys {
    pub async fn verify(
        &self,
        client: &Client,
        issuer: &str,
        audience: &str,
        token: &str,
    ) -> Result<Value> {
        let header = jsonwebtoken::decode_header(token).ok().context("it is not a signed token")?;
        let named = || {
            let known = self.known.lock();
            Vec::from_iter(
                known
                    .iter()
                    .filter(|key| header.kid.is_none() || key.common.key_id == header.kid)
                    .cloned(),
            )
        };
        // With a key at hand, nobody waits for another's request.
        let turn = match named().is_empty() {
            true => Some((self.asked.lock().await, LEAST_PAUSE)),
            false => self.asked.try_lock().ok().map(|asked| (asked, FRESH)),
        };
        let mut outcome = Err(anyhow!("the issuer has no such key"));
        if let Some((mut asked, pause)) = turn {
            if asked.as_ref().is_none_or(|(at, _)| at.elapsed() >= pause) {
                let fetched = fetch(client, issuer).await.map(|keys| *self.known.lock() = keys);
                *asked = Some((Instant::now(), fetched.err().map(|error| format!("{error:#}"))));
            }
            if let Some((_, Some(why))) = &*asked {
                outcome = Err(anyhow!("cannot get the issuer's keys: {why}"));
            }
        }
        let mut rules = Validation::new(header.alg);
        (rules.leeway, rules.validate_nbf) = (CLOCK_SKEW_SECONDS, true);
        rules.set_required_spec_claims(&["exp", "iss", "aud"]);
        rules.set_issuer(&[issuer]);
        rules.set_audience(&[audience]);
        for key in named() {
            let decoded = DecodingKey::from_jwk(&key)
                .and_then(|key| jsonwebtoken::decode(token, &key, &rules));
            outcome =
                outcome.or(decoded.map(|token| token.claims).map_err(|error| anyhow!("{error}")));
        }
        outcome
    }
}

async fn fetch(client: &Client, issuer: &str) -> Result<Vec<Jwk>> {
    let discovery = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
    let about = web::json(client.get(discovery)).await?;
    ensure!(
        about["issuer"] == issuer,
        "it calls itself {}: give --oidc-issuer exactly that",
        about["issuer"]
    );
    let url = about["jwks_uri"].as_str().context("it names no jwks_uri")?;
    let set = web::json(client.get(url)).await?;
    let keys = set["keys"].as_array().context("its jwks_uri lists no keys")?;
    // A shared secret that has been published is none.
    let is_public = |key: &Jwk| !matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
    Ok(keys.iter().cloned().flat_map(serde_json::from_value).filter(is_public).collect())
}
