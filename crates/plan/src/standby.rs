//! What a promoted standby has to say of the data that stayed with its source.

use holdfast_api::quantity;
use jiff::Timestamp;

/// What a standby last learned of its source.
#[derive(Clone, Debug, PartialEq)]
pub enum Contact {
    /// A server answered after the promotion.
    Running,
    /// The log that it sent ends as that of a server which has stopped cleanly.
    ShutDown,
    /// An archive was read to its end, which has every commit up to this time.
    Archive(Option<Timestamp>),
    /// With why it could not be asked.
    Lost(String),
}

/// How many bytes are known to be left behind, and all that is known in words. The standby's log
/// ends at `end`, and the source's went at least to `known`.
pub fn parting(end: u64, known: u64, contact: &Contact) -> (u64, String) {
    let bytes = known.saturating_sub(end);
    let amount = quantity::display(bytes);
    let message = match (contact, bytes) {
        (Contact::ShutDown, 0) => {
            "the source had shut down, and nothing was left behind unless it was started again"
                .into()
        }
        (Contact::Running, 0) => {
            "nothing was left behind, but the source still runs, and its later writes stay there"
                .into()
        }
        (Contact::Running, _) => format!(
            "{amount} of log was left behind. The source still runs, and its later writes stay there too"
        ),
        (Contact::Archive(until), 0) => format!(
            "it has all of the archive. Whatever the source committed {} was left behind",
            until.map_or("and did not archive".into(), |time| format!("after {time:.0}"))
        ),
        (Contact::Lost(why), 0) => format!(
            "it has all the log that it heard of, and any later write was left behind. The source could not be asked: {why}"
        ),
        (Contact::Lost(why), _) => format!(
            "at least {amount} of log was left behind. The source could not be asked: {why}"
        ),
        (Contact::ShutDown | Contact::Archive(_), _) => {
            format!("at least {amount} of log was left behind")
        }
    };
    (bytes, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_source_that_answered_or_shut_down_is_said_to_have_left_nothing() {
        let lost = Contact::Lost("timeout".into());
        let contacts = [Contact::Running, Contact::ShutDown, Contact::Archive(None), lost];
        let is_sure = contacts.each_ref().map(|one| parting(9, 9, one).1.contains("nothing"));
        assert_eq!(is_sure, [true, true, false, false]);
        for contact in contacts {
            let (bytes, message) = parting(100, 100 + (3 << 20), &contact);
            assert!(bytes == 3 << 20 && message.contains(&quantity::display(bytes)), "{message}");
        }
    }
}
