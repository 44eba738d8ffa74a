//! The way from a replica to its primary, on which nothing leaves before the relay log is synced.
//!
//! The server can sync its relay log after every event or not at all, and a transaction has many.
//! The guarantee needs a sync only before an acknowledgement. The stream is encrypted, but a replica
//! says little else, so the gate syncs before it passes on anything. One sync then serves every
//! commit that has arrived, while the server goes on receiving.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use tokio::task::AbortHandle;

use super::relay_log::RelayLog;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// A large transaction is synced as it arrives. One long sync at its end would look like a stall.
const UNSYNCED_BYTES: usize = 8 << 20;
const BUFFER_BYTES: usize = 64 << 10;

/// It admits no connection once it is dropped. One that is open ends when the server closes it.
pub struct Gate {
    pub address: SocketAddr,
    accepting: AbortHandle,
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

impl Gate {
    /// With no `log`, it only leads there.
    pub fn open(primary: SocketAddr, log: Option<&RelayLog>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (address, listener) =
            (listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?);
        let log = log.cloned();
        let accept = async move {
            loop {
                let accepted = listener.accept().await.and_then(|(replica, _)| replica.into_std());
                let log = log.clone();
                // Commits must not wait for the agent's own thread.
                let passing = accepted.and_then(|replica| {
                    std::thread::Builder::new().spawn(move || pass(&replica, primary, log.as_ref()))
                });
                if let Err(error) = passing {
                    tracing::warn!("cannot connect the replica to its primary: {error}");
                    tokio::time::sleep(CONNECT_PATIENCE).await;
                }
            }
        };
        Ok(Gate { address, accepting: tokio::spawn(accept).abort_handle() })
    }
}

/// The server logs the end of a connection, and opens another.
fn pass(replica: &TcpStream, primary: SocketAddr, log: Option<&RelayLog>) -> io::Result<()> {
    let primary = &TcpStream::connect_timeout(&primary, CONNECT_PATIENCE)?;
    replica.set_nonblocking(false)?;
    replica.set_nodelay(true).and(primary.set_nodelay(true))?;
    std::thread::scope(|threads| {
        let receive = || forward(primary, replica, log, UNSYNCED_BYTES);
        std::thread::Builder::new().spawn_scoped(threads, receive)?;
        forward(replica, primary, log, 0)
    })
}

/// Syncs the log before it passes on more than `allowance` bytes.
fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    log: Option<&RelayLog>,
    allowance: usize,
) -> io::Result<()> {
    let (mut buffer, mut tail, mut passed) = (vec![0; BUFFER_BYTES], None, 0);
    let mut copy = || loop {
        let length = match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            read => read?,
        };
        passed += length;
        if let Some(log) = log.filter(|_| passed > allowance) {
            (tail, passed) = (log.sync_from(tail.take())?, 0);
        }
        to.write_all(&buffer[..length])?;
    };
    let copied = copy();
    let _ = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
    copied
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn no_acknowledgement_passes_unless_the_log_could_be_synced() {
        let data = tempfile::tempdir().unwrap();
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let gate =
            Gate::open(listener.local_addr().unwrap(), Some(&RelayLog::new(data.path()))).unwrap();
        let mut replica = tokio::net::TcpStream::connect(gate.address).await.unwrap();
        let (mut primary, _) = listener.accept().await.unwrap();
        primary.write_u8(1).await.and(replica.write_u8(2).await).unwrap();
        assert_eq!([replica.read_u8().await.unwrap(), primary.read_u8().await.unwrap()], [1, 2]);

        data.close().unwrap();
        replica.write_u8(3).await.unwrap();
        assert_eq!(primary.read_u8().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
