//! A company's Teams API, token-info URL and OpenID Connect issuer, in one server with a private authority.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use holdfast_net::Authority;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};
use tokio::sync::watch;
use xtask::lab::network::HUB;

use crate::server::Server;

pub const API_TOKEN: &str = "hush-api";

type Shared = Arc<watch::Sender<Known>>;
type Answer = Result<Json<Value>, StatusCode>;

#[derive(Default)]
struct Known {
    url: String,
    teams: BTreeMap<String, Value>,
    is_hanging: bool,
    tokens: BTreeMap<String, Value>,
    /// As PKCS #8, and how many there have been.
    key: Vec<u8>,
    key_id: u32,
}

pub struct Provider {
    /// As PEM.
    pub authority: String,
    known: Shared,
    server: Server,
}

impl Provider {
    pub async fn start() -> Self {
        let (known, identity) =
            (Shared::default(), Authority::generate().unwrap().issue(&[HUB.into()]).unwrap());
        let routes = Router::new()
            .route("/teams/{team}", get(team))
            .route("/tokeninfo", get(token_info))
            .route("/.well-known/openid-configuration", get(discovery))
            .route("/keys", get(keys));
        let server = Server::start(routes.with_state(known.clone()), Some(&identity)).await;
        known.send_modify(|known| known.url = server.endpoint.clone());
        let provider = Provider { authority: identity.authority, known, server };
        provider.replace_key();
        provider
    }

    pub fn url(&self) -> &str {
        &self.server.endpoint
    }

    pub fn set_team(&self, name: &str, members: &[&str]) {
        self.known
            .send_modify(|known| drop(known.teams.insert(name.into(), json!({"member": members}))));
    }

    /// Of the Teams API alone.
    pub fn set_hanging(&self, is_hanging: bool) {
        self.known.send_modify(|known| known.is_hanging = is_hanging);
    }

    /// Of over 4 KB, with letters that mean something in a URL.
    pub fn opaque_token(&self, info: Value) -> String {
        let token = format!("hush+/=&%{}", format!("{:016x}", rand::random::<u64>()).repeat(256));
        self.known.send_modify(|known| drop(known.tokens.insert(token.clone(), info)));
        token
    }

    pub fn signed_token(&self, claims: &Value) -> String {
        let known = self.known.borrow();
        let header =
            Header { kid: Some(known.key_id.to_string()), ..Header::new(Algorithm::EdDSA) };
        jsonwebtoken::encode(&header, claims, &EncodingKey::from_ed_der(&known.key)).unwrap()
    }

    pub fn replace_key(&self) {
        let key = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).unwrap();
        self.known.send_modify(|known| {
            (known.key, known.key_id) = (key.as_ref().into(), known.key_id + 1)
        });
    }
}

async fn team(State(known): State<Shared>, Path(name): Path<String>, headers: HeaderMap) -> Answer {
    if headers.get("authorization").is_none_or(|given| *given != *format!("Bearer {API_TOKEN}")) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let mut changes = known.subscribe();
    let known = changes.wait_for(|known| !known.is_hanging).await.unwrap();
    known.teams.get(&name).cloned().map(Json).ok_or(StatusCode::NOT_FOUND)
}

async fn token_info(
    State(known): State<Shared>,
    Query(query): Query<BTreeMap<String, String>>,
) -> Answer {
    let info =
        query.get("access_token").and_then(|token| known.borrow().tokens.get(token).cloned());
    info.map(Json).ok_or(StatusCode::UNAUTHORIZED)
}

async fn discovery(State(known): State<Shared>) -> Json<Value> {
    let url = &known.borrow().url;
    Json(json!({"issuer": url, "jwks_uri": format!("{url}/keys")}))
}

async fn keys(State(known): State<Shared>) -> Json<Value> {
    let known = known.borrow();
    let public =
        BASE64_URL_SAFE_NO_PAD.encode(Ed25519KeyPair::from_pkcs8(&known.key).unwrap().public_key());
    Json(
        json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": known.key_id.to_string(), "x": public}]}),
    )
}
