//! A client of one etcd server. No call is retried, and the caller sets the deadline.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::stream::{self, StreamExt};
use hyper_util::rt::TokioIo;
use prost::Message;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Streaming};
use tonic_prost::ProstCodec;

use super::proto::{self, EVERY_KEY};

const LARGEST_MESSAGE: usize = 32 << 20;
const WINDOW: u32 = 2 << 20;
/// A server that has frozen ends a call within twice this time.
const PING: Duration = Duration::from_secs(30);

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// It connects when it is first used, and again whenever it has to.
#[derive(Clone)]
pub struct Client(Channel);

impl Client {
    pub fn tcp(host: &str, port: u16, tls: Option<ClientConfig>) -> Result<Self> {
        let name = ServerName::try_from(host.to_owned())
            .with_context(|| format!("{host:?} is not a host's name"))?;
        let tls = tls.map(|mut tls| {
            tls.alpn_protocols = vec![b"h2".into()];
            TlsConnector::from(Arc::new(tls))
        });
        Ok(Self::over(move || {
            let (name, tls) = (name.clone(), tls.clone());
            async move {
                let stream = TcpStream::connect((&*name.to_str(), port)).await?;
                stream.set_nodelay(true)?;
                Ok(match tls {
                    Some(tls) => Box::new(tls.connect(name, stream).await?) as Box<dyn Connection>,
                    None => Box::new(stream),
                })
            }
        }))
    }

    pub(super) fn unix(socket: PathBuf) -> Self {
        Self::over(move || {
            let socket = socket.clone();
            async move { Ok(Box::new(UnixStream::connect(socket).await?) as Box<dyn Connection>) }
        })
    }

    fn over<F>(connect: impl Fn() -> F + Send + 'static) -> Self
    where
        F: Future<Output = io::Result<Box<dyn Connection>>> + Send + 'static,
    {
        let connector = tower::service_fn(move |_| {
            let connecting = connect();
            async move { connecting.await.map(TokioIo::new) }
        });
        let endpoint = Endpoint::from_static("http://etcd")
            .connect_timeout(PING)
            .http2_keep_alive_interval(PING)
            .keep_alive_timeout(PING)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(2 * WINDOW);
        Client(endpoint.connect_with_connector_lazy(connector))
    }

    async fn ready(&self) -> Result<Grpc<Channel>> {
        let mut grpc = Grpc::new(self.0.clone()).max_decoding_message_size(LARGEST_MESSAGE);
        grpc.ready().await?;
        Ok(grpc)
    }

    /// `method` is such as `KV/Range`.
    pub async fn call<A: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
    ) -> Result<A> {
        let answer = self
            .ready()
            .await?
            .unary(Request::new(request), path(method)?, ProstCodec::default())
            .await;
        Ok(answer.map_err(refusal)?.into_inner())
    }

    pub async fn status(&self) -> Result<proto::Status> {
        self.call("Maintenance/Status", ()).await
    }

    /// A revision that includes every write that was acknowledged before the call.
    pub async fn acknowledged(&self) -> Result<u64> {
        let range = proto::Range { key: EVERY_KEY, count_only: true, ..Default::default() };
        let reply: proto::Reply = self.call("KV/Range", range).await?;
        Ok(reply.header.context("the answer has no revision")?.revision)
    }

    /// `None` if the lease has ended.
    pub async fn granted_ttl(&self, id: i64) -> Result<Option<i64>> {
        let reply: proto::LeaseReply =
            self.call("Lease/LeaseTimeToLive", proto::Lease { id, ttl: 0 }).await?;
        Ok(Some(reply.granted_ttl).filter(|ttl| *ttl > 0))
    }

    pub(super) async fn snapshot(&self) -> Result<Answers<proto::SnapshotReply>> {
        let (mut grpc, path) = (self.ready().await?, path("Maintenance/Snapshot")?);
        let answer = grpc.server_streaming(Request::new(()), path, ProstCodec::default()).await;
        Ok(Answers(answer.map_err(refusal)?.into_inner()))
    }

    /// Watches every key from the revision `from`, or with 0 from now on.
    pub async fn watch<A: Message + Default + 'static>(
        &self,
        from: u64,
        fragment: bool,
    ) -> Result<Answers<A>> {
        let create = Some(proto::Watch { key: EVERY_KEY, end: EVERY_KEY, from, fragment });
        let requests = stream::iter([proto::WatchRequest { create }]).chain(stream::pending());
        let (mut grpc, path) = (self.ready().await?, path("Watch/Watch")?);
        let answer = grpc.streaming(Request::new(requests), path, ProstCodec::default()).await;
        Ok(Answers(answer.map_err(refusal)?.into_inner()))
    }
}

fn path(method: &str) -> Result<PathAndQuery> {
    Ok(format!("/etcdserverpb.{method}").try_into()?)
}

pub struct Answers<A>(Streaming<A>);

impl<A> Answers<A> {
    pub async fn next(&mut self) -> Result<Option<A>> {
        self.0.message().await.map_err(refusal)
    }
}

/// The server's own words, or the cause of a failed connection.
#[derive(Debug)]
struct RpcError(Code, String);

impl std::fmt::Display for RpcError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.1)
    }
}

fn refusal(status: tonic::Status) -> anyhow::Error {
    let causes = std::iter::successors(std::error::Error::source(&status), |cause| cause.source());
    let words = causes.last().map_or(status.message().to_owned(), ToString::to_string);
    anyhow!(RpcError(status.code(), words.trim_start_matches("etcdserver: ").into()))
}

fn is_out_of_range(error: &anyhow::Error, words: &str) -> bool {
    matches!(error.downcast_ref(), Some(RpcError(Code::OutOfRange, message)) if message.contains(words))
}

pub(super) fn is_compacted(error: &anyhow::Error) -> bool {
    is_out_of_range(error, "compacted")
}

pub(super) fn is_in_the_future(error: &anyhow::Error) -> bool {
    is_out_of_range(error, "future")
}

pub(super) fn is_too_large(error: &anyhow::Error) -> bool {
    is_out_of_range(error, "too large")
}
