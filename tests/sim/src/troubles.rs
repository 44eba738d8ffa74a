//! The faults that last a while, and what gets through the network meanwhile.

use std::time::Duration;

use crate::state::{Node, State, VolumeId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Off(Node),
    /// It is off for good.
    Lost(Node),
    /// Nothing passes to or from it.
    Cut(Node),
    /// What the first node sends to the second is dropped.
    Blocked(Node, Node, Traffic),
    ApiBlocked(Node),
    ApiAway,
    /// The node's watches lag by seconds.
    StaleWatches(Node),
    /// The API server makes writes, and half of its answers are lost.
    LostAnswers,
    OperatorAway,
    Stalled(VolumeId),
    Full(VolumeId),
    /// The agent or the server of this ID is stopped by a signal.
    Paused(u64),
    /// The server of this ID receives its log, and applies none of it.
    ReplayHeld(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    Heartbeats,
    /// The log one way, and its acknowledgements the other.
    Replication,
}

/// Each with its end.
#[derive(Default)]
pub struct Troubles(Vec<(Trouble, Duration)>);

impl Troubles {
    pub fn has(&self, trouble: Trouble) -> bool {
        self.0.iter().any(|(own, _)| *own == trouble)
    }

    pub fn is_off(&self, node: Node) -> bool {
        self.has(Trouble::Off(node)) || self.has(Trouble::Lost(node))
    }

    fn is_away(&self, node: Node) -> bool {
        self.is_off(node) || self.has(Trouble::Cut(node))
    }

    pub fn reaches_api(&self, node: Option<Node>) -> bool {
        let is_connected = |node| !self.is_away(node) && !self.has(Trouble::ApiBlocked(node));
        !self.has(Trouble::ApiAway) && node.is_some_and(is_connected)
    }
}

impl State {
    pub fn begin(&mut self, trouble: Trouble, length: Duration) {
        match length {
            Duration::MAX => tracing::info!("begins: {trouble:?}"),
            _ => tracing::info!("begins: {trouble:?}, for {length:?}"),
        }
        self.troubles.0.push((trouble, self.now.saturating_add(length)));
    }

    /// Ends those whose time has come by `when`.
    pub fn end_troubles(&mut self, when: Duration) {
        for (trouble, _) in self.troubles.0.extract_if(.., |(_, end)| *end <= when) {
            tracing::info!("ends: {trouble:?}");
            self.news.send_replace(());
        }
    }

    /// Whether what one pod sends reaches the node of another.
    pub fn passes(&self, from: usize, to: usize, traffic: Traffic) -> bool {
        let (Some(from), Some(to)) = (self.pods[from].node, self.pods[to].node) else {
            return false;
        };
        let troubles = &self.troubles;
        from == to
            || !troubles.is_away(from)
                && !troubles.is_away(to)
                && !troubles.has(Trouble::Blocked(from, to, traffic))
    }

    pub fn disk_stalls(&self, pod: usize) -> bool {
        self.troubles.has(Trouble::Stalled(self.pods[pod].volume))
    }

    pub fn disk_is_full(&self, pod: usize) -> bool {
        self.troubles.has(Trouble::Full(self.pods[pod].volume))
    }

    /// Whether the pod's server runs, and is not paused.
    pub fn server_is_awake(&self, pod: usize) -> bool {
        self.pods[pod].server().is_some_and(|server| !self.troubles.has(Trouble::Paused(server.id)))
    }

    pub fn agent_is_awake(&self, pod: usize) -> bool {
        let container = self.pods[pod].container.as_ref();
        container.is_some_and(|container| !self.troubles.has(Trouble::Paused(container.id)))
    }
}
