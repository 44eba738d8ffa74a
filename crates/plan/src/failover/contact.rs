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
    /// How many of those it had sent when the API server answered, which shows that its own link is up.
    linked_at: Option<u32>,
}

impl Contact {
    pub fn heard(now: Duration) -> Self {
        Contact {
            heard_at: now,
            refuses: false,
            greeted_at: None,
            answered_at: now,
            unanswered_knocks: 0,
            linked_at: None,
        }
    }

    pub fn note_knock(&mut self) {
        self.unanswered_knocks += 1;
    }

    pub fn doubts_own_link(&self) -> bool {
        self.unanswered_knocks > 1 && self.linked_at.is_none()
    }

    pub fn note_own_link(&mut self) {
        if self.doubts_own_link() {
            self.linked_at = Some(self.unanswered_knocks);
        }
    }

    pub fn note_answer(&mut self, answer: Answer, now: Duration) {
        (self.answered_at, self.unanswered_knocks, self.linked_at) = (now, 0, None);
        if answer == Answer::Server {
            self.greeted_at = Some(now);
        }
    }

    /// Whether its container has ended, or its node has answered nothing for `unreachable_after`.
    /// The last knock does not count, since its answer may be on the way.
    pub fn is_gone(&self, now: Duration, unreachable_after: Option<Duration>) -> bool {
        let is_silent =
            self.linked_at.is_some_and(|sent| self.unanswered_knocks > KNOCKS.max(sent + 1));
        unreachable_after
            .is_some_and(|patience| self.refuses || is_silent && now - self.answered_at >= patience)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_gone_only_if_a_knock_goes_unanswered_while_the_own_link_is_up() {
        let (second, patience) = (Duration::from_secs(1), Some(Duration::from_millis(700)));
        let mut contact = Contact::heard(Duration::ZERO);
        (0..9).for_each(|_| contact.note_knock());
        contact.note_own_link();
        contact.note_knock();
        assert!(!contact.is_gone(second, patience));
        contact.note_knock();
        assert!(contact.is_gone(second, patience) && !contact.is_gone(second, None));
        assert!(!contact.is_gone(second / 2, patience));
        contact.note_answer(Answer::Kernel, second);
        assert!(!contact.is_gone(9 * second, patience));
    }
}
