//! A way to a port of the hub that is as slow as one to a distant store, and that can be shut for a while.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use xtask::lab::network::HUB;

const ROUND_TRIP: Duration = Duration::from_millis(30);
/// With this many reads under way, the delay does not limit the rate.
const IN_FLIGHT: usize = 256;

pub struct Delay {
    pub port: u16,
    pub is_open: watch::Sender<bool>,
}

impl Delay {
    pub async fn before(target: u16) -> Self {
        let (listener, (is_open, gate)) =
            (TcpListener::bind((HUB, 0)).await.unwrap(), watch::channel(true));
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let Ok(server) = TcpStream::connect((HUB, target)).await else { continue };
                let [client, server] = [client, server].map(|stream| {
                    stream.set_nodelay(true).unwrap();
                    stream.into_split()
                });
                tokio::spawn(relay(client.0, server.1, gate.clone()));
                tokio::spawn(relay(server.0, client.1, gate.clone()));
            }
        });
        Delay { port, is_open }
    }
}

async fn relay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, mut gate: watch::Receiver<bool>) {
    let (sender, mut queue) = mpsc::channel(IN_FLIGHT);
    let receive = async move {
        loop {
            let mut bytes = Vec::with_capacity(64 << 10);
            let Ok(1..) = from.read_buf(&mut bytes).await else { break };
            let Ok(()) = sender.send((Instant::now() + ROUND_TRIP / 2, bytes)).await else { break };
        }
    };
    let send = async move {
        while let Some((due, bytes)) = queue.recv().await {
            tokio::time::sleep_until(due).await;
            let is_open = gate.wait_for(|is_open| *is_open).await.is_ok();
            if !is_open || to.write_all(&bytes).await.is_err() {
                break;
            }
        }
    };
    tokio::join!(receive, send);
}
