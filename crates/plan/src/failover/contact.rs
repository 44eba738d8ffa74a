//! Telling a dead node from a slow process. An agent whose heartbeat is late gets knocks at its
//! server's port, which its kernel answers however starved the pod is.

use std::time::Duration;

/// So many unanswered knocks are no lost packets, and no stall of the agent that sent them.
const KNOCKS: u32 = 3;

/// What a knock hears.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    /// The connection was accepted or refused.
    Kernel,
    /// The server said its first word.
    Server,
}

/// What is known of a peer, since its last heartbeat.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub heard_at: Duration,
    /// Nothing listens on the agent's port, so its container has ended.
    pub refuses: bool,
    pub(super) greeted_at: Option<Duration>,
    answered_at: Duration,
    unanswered_knocks: u32,
}

impl Contact {
    pub fn heard(now: Duration) -> Self {
        let (heard_at, answered_at) = (now, now);
        Contact { heard_at, refuses: false, greeted_at: None, answered_at, unanswered_knocks: 0 }
    }

    pub fn note_knock(&mut self) {
        self.unanswered_knocks += 1;
    }

    pub fn note_answer(&mut self, answer: Answer, now: Duration) {
        (self.answered_at, self.unanswered_knocks) = (now, 0);
        if answer == Answer::Server {
            self.greeted_at = Some(now);
        }
    }

    /// Whether its container has ended, or its node has answered nothing for `unreachable_after`.
    /// The last knock does not count, since its answer may be on the way.
    pub fn is_gone(&self, now: Duration, unreachable_after: Option<Duration>) -> bool {
        unreachable_after.is_some_and(|patience| {
            self.refuses || self.unanswered_knocks > KNOCKS && now - self.answered_at >= patience
        })
    }
}
