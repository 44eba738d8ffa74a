//! Renewing a database's certificate, and replacing its authority so that nobody meets one that
//! they do not trust yet.

use jiff::{SignedDuration, Timestamp};

const fn days(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

pub const LIFETIME: SignedDuration = days(365);
/// A certificate is renewed once it has this long left, and an authority is replaced.
pub const RENEWAL: SignedDuration = days(120);
pub const AUTHORITY_RENEWAL: SignedDuration = days(2 * 365);
/// With this little left, an expiry would be worse than anyone who is not ready.
const LAST_MOMENT: SignedDuration = days(7);

/// The instances' certificate and the authorities that they trust, beside the present authority.
#[derive(Clone, Copy, Debug)]
pub struct TrustState {
    pub trusts_it: bool,
    pub trusts_others: bool,
    pub signed_by_it: bool,
    /// It holds each name that the servers are reached by.
    pub has_every_name: bool,
    pub expires_at: Timestamp,
    pub changed_at: Timestamp,
    /// Every instance runs with the last change.
    pub has_spread: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Rest,
    Trust,
    Issue,
    DropOthers,
    WaitForInstances,
    WaitForClients(Timestamp),
}

pub fn next(standing: TrustState, overlap: SignedDuration, now: Timestamp) -> Step {
    let left = standing.expires_at.duration_since(now);
    let read_by = standing.changed_at.checked_add(overlap).unwrap_or(Timestamp::MAX);
    match standing {
        TrustState { trusts_it: false, .. } => Step::Trust,
        _ if left < if standing.signed_by_it { RENEWAL } else { LAST_MOMENT } => Step::Issue,
        TrustState { signed_by_it: true, has_every_name: false, .. } => Step::Issue,
        TrustState { signed_by_it: true, trusts_others: false, .. } => Step::Rest,
        TrustState { has_spread: false, .. } => Step::WaitForInstances,
        _ if now < read_by => Step::WaitForClients(read_by),
        TrustState { signed_by_it: false, .. } => Step::Issue,
        _ => Step::DropOthers,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    #[test]
    fn a_new_name_needs_a_new_certificate() {
        assert_eq!(
            next(TrustState { has_every_name: false, ..settled() }, days(30), NOW),
            Step::Issue
        );
    }

    fn settled() -> TrustState {
        TrustState {
            has_every_name: true,
            trusts_it: true,
            trusts_others: false,
            signed_by_it: true,
            expires_at: NOW + LIFETIME,
            changed_at: NOW - days(31),
            has_spread: true,
        }
    }

    fn step(standing: TrustState) -> Step {
        next(standing, days(30), NOW)
    }

    #[test]
    fn a_renewal_waits_for_nobody() {
        assert_eq!(step(settled()), Step::Rest);
        let due = TrustState { expires_at: NOW + days(119), has_spread: false, ..settled() };
        assert_eq!(step(due), Step::Issue);
    }

    #[test]
    fn a_new_authority_signs_and_the_old_one_goes_only_once_everyone_has_had_the_last_change() {
        let both = TrustState { trusts_others: true, ..settled() };
        assert_eq!(step(TrustState { trusts_it: false, signed_by_it: false, ..both }), Step::Trust);
        for (signed_by_it, then) in [(false, Step::Issue), (true, Step::DropOthers)] {
            let ripe = TrustState { signed_by_it, ..both };
            assert_eq!(step(TrustState { has_spread: false, ..ripe }), Step::WaitForInstances);
            let fresh = TrustState { changed_at: NOW, ..ripe };
            assert_eq!(step(fresh), Step::WaitForClients(NOW + days(30)));
            assert_eq!(step(ripe), then);
        }
        let stuck = TrustState { signed_by_it: false, has_spread: false, ..both };
        assert_eq!(
            step(TrustState { expires_at: NOW + days(60), ..stuck }),
            Step::WaitForInstances
        );
        assert_eq!(step(TrustState { expires_at: NOW + days(6), ..stuck }), Step::Issue);
    }
}
