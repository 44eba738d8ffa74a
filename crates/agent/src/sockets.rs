//! The clients' connections, as the kernel lists them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use holdfast_engine::files;

const PERIOD: Duration = Duration::from_secs(5);
/// The pauses between them double from 200 ms, so these take 25 s or more.
const RETRANSMISSIONS: u32 = 7;

#[derive(Debug, PartialEq)]
pub struct Connection {
    client: SocketAddr,
    /// How often the oldest unacknowledged packet has been sent again.
    retransmissions: u32,
}

pub async fn open_on(port: u16) -> Result<Vec<Connection>> {
    files::blocking(move || {
        let tables =
            ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
        let lines = tables.iter().flatten().flat_map(|table| table.lines());
        Ok(lines.filter_map(|line| established(line, port)).collect())
    })
    .await
}

/// Keepalives find a lost client only while nothing is on its way there, and otherwise its locks would
/// stay for a quarter of an hour. `tcp_user_timeout` would also end a client that merely reads slowly.
pub async fn end_abandoned_sessions<F>(port: u16, end: impl Fn(Vec<SocketAddr>) -> F)
where
    F: Future<Output = Result<()>>,
{
    loop {
        tokio::time::sleep(PERIOD).await;
        let open = open_on(port).await.unwrap_or_default();
        let lost = open.iter().filter(|one| one.retransmissions >= RETRANSMISSIONS);
        let lost = Vec::from_iter(lost.map(|one| one.client));
        if !lost.is_empty()
            && let Ok(Err(error)) = tokio::time::timeout(PERIOD, end(lost)).await
        {
            tracing::warn!("cannot end the sessions of lost clients: {error:#}");
        }
    }
}

fn established(line: &str, port: u16) -> Option<Connection> {
    let fields = Vec::from_iter(line.split_whitespace());
    let [_, local, client, "01", _, _, retransmissions, ..] = fields[..] else { return None };
    let retransmissions = u32::from_str_radix(retransmissions, 16).ok()?;
    (address(local)?.port() == port)
        .then_some(Connection { client: address(client)?, retransmissions })
}

/// The kernel prints an address as 32-bit words in the machine's own order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(words.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_open_connections_to_the_port_count() {
        let table = "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt\n\
                     0: 00000000:1538 00000000:0000 0A 0:0 00:0 00000000\n\
                     1: 0201F40A:1538 0202F40A:A1B2 01 0:0 01:0 0000000A\n\
                     2: 0201F40A:A1B4 0202F40A:1538 01 0:0 00:0 00000000\n\
                     3: 0201F40A:1538 0202F40A:A1B6 06 0:0 00:0 00000000\n\
                     4: 0000000000000000FFFF00000201F40A:1538 0000000000000000FFFF00000302F40A:0001 01 0:0 00:0 0\n";
        let open = table.lines().filter_map(|line| super::established(line, 5432));
        let open =
            Vec::from_iter(open.map(|one| format!("{} {}", one.client, one.retransmissions)));
        assert_eq!(open, ["10.244.2.2:41394 10", "10.244.2.3:1 0"]);
    }
}
