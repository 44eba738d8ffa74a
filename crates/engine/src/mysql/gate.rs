//! The way from a replica to its primary, on which nothing leaves before the relay log is synced.
//!
//! The server can sync its relay log after every event or not at all, and a transaction has many.
//! The guarantee needs a sync only before an acknowledgement. The stream is encrypted, but a replica
//! says little else, so the gate syncs before it passes on anything. One sync then serves every
//! commit that has arrived, while the server goes on receiving.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tokio::task::AbortHandle;

const STEM: &str = "relay.";
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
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
    pub fn open(primary: SocketAddr, data: &Path) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (address, listener) =
            (listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?);
        let data = data.to_owned();
        let accept = async move {
            loop {
                let accepted = listener.accept().await.and_then(|(replica, _)| replica.into_std());
                let data = data.clone();
                // Commits must not wait for the agent's own thread.
                let passing = accepted.and_then(|replica| {
                    std::thread::Builder::new().spawn(move || pass(&replica, primary, &data))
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
fn pass(replica: &TcpStream, primary: SocketAddr, data: &Path) -> io::Result<()> {
    let primary = &TcpStream::connect_timeout(&primary, CONNECT_PATIENCE)?;
    replica.set_nonblocking(false)?;
    replica.set_nodelay(true).and(primary.set_nodelay(true))?;
    let mut tail = None::<Tail>;
    let sync = || {
        let synced = match &tail {
            Some(last) if last.is_last()? => last.file.sync_data(),
            _ => sync_relay_log(data).map(|last| tail = last),
        };
        synced.inspect_err(|error| tracing::warn!("cannot sync the relay log: {error}"))
    };
    std::thread::scope(|threads| {
        std::thread::Builder::new()
            .spawn_scoped(threads, || forward(primary, replica, || Ok(())))?;
        forward(replica, primary, sync)
    })
}

fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    mut first: impl FnMut() -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut copy = || loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => first().and_then(|()| to.write_all(&buffer[..length]))?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    };
    let copied = copy();
    let _ = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
    copied
}

/// The file that the server writes to. Those before it are synced.
pub struct Tail {
    file: File,
    next: PathBuf,
}

impl Tail {
    /// The server purges in order, so a next file that has come and gone has taken this one along.
    fn is_last(&self) -> io::Result<bool> {
        Ok(!self.next.try_exists()? && self.file.metadata()?.nlink() > 0)
    }
}

/// Syncs every file. One that is purged meanwhile has been applied, and the applier syncs its commits.
pub fn sync_relay_log(data: &Path) -> io::Result<Option<Tail>> {
    let mut numbers = Vec::<u64>::new();
    for entry in std::fs::read_dir(data)? {
        let name = entry?.file_name();
        numbers.extend(name.to_str().and_then(|name| name.strip_prefix(STEM)?.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    let (path, mut tail) = (|number: u64| data.join(format!("{STEM}{number:06}")), None);
    for number in numbers {
        match File::open(path(number)) {
            Ok(file) => {
                tail = Some(file.sync_data().map(|()| Tail { file, next: path(number + 1) })?)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    File::open(data)?.sync_all()?;
    Ok(tail)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn a_new_file_is_noticed_even_if_it_has_been_purged_again() {
        let data = tempfile::tempdir().unwrap();
        let file = |number| data.path().join(format!("relay.00000{number}"));
        std::fs::write(file(1), "").unwrap();
        let tail = sync_relay_log(data.path()).unwrap().unwrap();
        assert!(tail.is_last().unwrap());
        std::fs::write(file(2), "").unwrap();
        assert!(!tail.is_last().unwrap());
        std::fs::rename(file(2), file(3)).and(std::fs::remove_file(file(1))).unwrap();
        assert!(!tail.is_last().unwrap());
        assert_eq!(sync_relay_log(data.path()).unwrap().unwrap().next, file(4));
    }

    #[tokio::test]
    async fn no_acknowledgement_passes_unless_the_log_could_be_synced() {
        let data = tempfile::tempdir().unwrap();
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let gate = Gate::open(listener.local_addr().unwrap(), data.path()).unwrap();
        let mut replica = tokio::net::TcpStream::connect(gate.address).await.unwrap();
        let (mut primary, _) = listener.accept().await.unwrap();
        primary.write_u8(1).await.and(replica.write_u8(2).await).unwrap();
        assert_eq!([replica.read_u8().await.unwrap(), primary.read_u8().await.unwrap()], [1, 2]);

        data.close().unwrap();
        replica.write_u8(3).await.unwrap();
        assert_eq!(primary.read_u8().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
