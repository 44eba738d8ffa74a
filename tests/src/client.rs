//! Connecting as an application would: from its Secret, over TLS that is verified.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Secret;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, Row, SslOpts};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::Subject;

#[derive(Clone)]
pub struct Login {
    /// For MySQL too: the host, the user, the password and the database.
    pub config: Config,
    protocol: Protocol,
}

#[derive(Clone)]
enum Protocol {
    Postgres(Option<MakeRustlsConnect>),
    MySql(Option<SslOpts>),
}

pub enum Session {
    Postgres(Client),
    MySql(tokio::sync::Mutex<Conn>),
}

impl Session {
    /// Runs statements, and returns the last column of each row as text.
    pub async fn query(&self, statements: &str) -> Result<Vec<String>> {
        let mut values = Vec::new();
        match self {
            Session::Postgres(client) => {
                for message in client.simple_query(statements).await? {
                    if let SimpleQueryMessage::Row(row) = message {
                        values.push(
                            row.len()
                                .checked_sub(1)
                                .and_then(|last| row.get(last))
                                .map(str::to_owned),
                        );
                    }
                }
            }
            Session::MySql(connection) => {
                let mut connection = connection.lock().await;
                let mut result = connection.query_iter(statements).await?;
                while !result.is_empty() {
                    let rows: Vec<Row> = result.collect().await?;
                    values.extend(rows.iter().map(|row| row.get(row.len() - 1).flatten()));
                }
                result.drop_result().await?;
            }
        }
        Ok(values.into_iter().map(|value| value.unwrap_or("NULL".into())).collect())
    }
}

impl Login {
    pub fn from_secret(secret: serde_json::Value) -> Result<Self> {
        let data = serde_json::from_value::<Secret>(secret)?.data.unwrap_or_default();
        let entry = |key: &str| {
            data.get(key)
                .map(|value| &value.0[..])
                .with_context(|| format!("the Secret has no {key}"))
        };
        let uri = str::from_utf8(entry("uri")?)?;
        if entry("type")? == b"mysql" {
            let (given, mut config) = (Opts::from_url(uri)?, Config::new());
            config
                .host(given.ip_or_hostname())
                .port(given.tcp_port())
                .dbname(given.db_name().unwrap_or_default());
            config
                .user(given.user().context("no user")?)
                .password(given.pass().context("no password")?);
            let tls = SslOpts::default()
                .with_disable_built_in_roots(true)
                .with_root_certs(vec![entry("ca.crt")?.to_vec().into()]);
            return Ok(Login { config, protocol: Protocol::MySql(Some(tls)) });
        }
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(entry("ca.crt")?).flatten());
        let provider = Arc::clone(
            rustls::crypto::CryptoProvider::get_default().context("no crypto provider")?,
        );
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?;
        let tls = MakeRustlsConnect::new(tls.with_root_certificates(roots).with_no_client_auth());
        Ok(Login { config: uri.parse()?, protocol: Protocol::Postgres(Some(tls)) })
    }

    /// To a PostgreSQL that Holdfast does not run.
    pub fn plain(config: Config) -> Self {
        Login { config, protocol: Protocol::Postgres(None) }
    }

    /// To a MySQL, without TLS.
    pub fn plain_mysql(config: Config) -> Self {
        Login { config, protocol: Protocol::MySql(None) }
    }

    pub fn without_tls(&self) -> Self {
        let mut config = self.config.clone();
        config.ssl_mode(SslMode::Disable);
        match self.protocol {
            Protocol::Postgres(_) => Self::plain(config),
            Protocol::MySql(_) => Self::plain_mysql(config),
        }
    }

    /// The same login, to the server at `address` whatever its name resolves to.
    pub fn at(&self, address: &str) -> Self {
        let mut login = self.clone();
        login.config.hostaddr(address.parse().unwrap());
        login
    }

    /// The same login, to another name that the certificate must hold too.
    pub fn through(&self, host: &str) -> Self {
        let (own, mut config) = (&self.config, Config::new());
        config.host(host).ssl_mode(own.get_ssl_mode()).dbname(own.get_dbname().unwrap());
        config.user(own.get_user().unwrap()).password(own.get_password().unwrap());
        Login { config, ..self.clone() }
    }

    pub async fn connect(&self) -> Result<Session> {
        Ok(match self.protocol.clone() {
            Protocol::Postgres(Some(tls)) => {
                let (client, connection) = self.config.connect(tls).await?;
                tokio::spawn(connection);
                Session::Postgres(client)
            }
            Protocol::Postgres(None) => {
                let (client, connection) = self.config.connect(NoTls).await?;
                tokio::spawn(connection);
                Session::Postgres(client)
            }
            Protocol::MySql(tls) => {
                let (config, [Host::Tcp(host)]) = (&self.config, self.config.get_hosts()) else {
                    bail!("there is no host")
                };
                let options = OptsBuilder::default()
                    .ip_or_hostname(host)
                    .resolved_ips(config.get_hostaddrs().first().map(|address| [*address]))
                    .tcp_port(config.get_ports()[0])
                    .user(config.get_user())
                    .pass(config.get_password().map(String::from_utf8_lossy))
                    .db_name(config.get_dbname())
                    .prefer_socket(false)
                    .ssl_opts(tls);
                Session::MySql(Conn::new(options).await?.into())
            }
        })
    }

    /// See [`Session::query`].
    pub async fn query(&self, statements: &str) -> Result<Vec<String>> {
        self.connect().await?.query(statements).await
    }
}

impl Subject for Login {
    type Session = Session;

    async fn prepare(&self) -> Result<()> {
        self.query("CREATE TABLE IF NOT EXISTS ledger (id int8 PRIMARY KEY)").await.map(drop)
    }

    async fn open(&self) -> Result<Session> {
        self.connect().await
    }

    async fn write(session: &Session, id: i64) -> Result<()> {
        session.query(&format!("INSERT INTO ledger VALUES ({id})")).await.map(drop)
    }

    async fn stored(&self) -> Result<BTreeSet<i64>> {
        // Only a primary's answer counts, and the Service may lead to a deposed one for a moment.
        let session = self.connect().await?;
        Self::write(&session, -rand::random_range(1..i64::MAX)).await?;
        session.query("SELECT id FROM ledger").await?.iter().map(|id| Ok(id.parse()?)).collect()
    }
}
