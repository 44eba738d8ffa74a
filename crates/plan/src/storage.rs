//! How full a volume is, how large a database's volumes are to be, and which must be replaced.

use holdfast_api::protocol::{Disk, Pressure};
use holdfast_api::quantity;

/// Sizes that Holdfast chooses are whole multiples of this.
pub const SIZE_STEP: u64 = 256 << 20;
/// Pressure begins at the first share of a volume, and ends below the second.
const FULL_PERCENT: u64 = 80;
const RELIEVED_PERCENT: u64 = 75;
/// Data moves to a smaller volume only if it leaves room for the file system, and to grow.
const FITTING_PERCENT: u64 = 60;

pub fn percent(part: u64, whole: u64) -> u64 {
    (u128::from(part) * 100 / u128::from(whole.max(1))).try_into().unwrap_or(u64::MAX)
}

pub fn is_pressed(last: Option<&Disk>, capacity: u64, needed: u64) -> bool {
    let was_pressed = last.is_some_and(|last| last.pressure.is_some() && last.capacity == capacity);
    percent(needed, capacity) >= if was_pressed { RELIEVED_PERCENT } else { FULL_PERCENT }
}

pub fn fills_quota(last: Option<&Disk>, data: u64, quota: u64) -> bool {
    let did = last.is_some_and(|last| last.pressure == Some(Pressure::QuotaInForce));
    quota > 0 && percent(data, quota) >= if did { RELIEVED_PERCENT } else { FULL_PERCENT }
}

/// `holder` is what keeps the most log from being removed, with the bytes of that.
pub fn cause(capacity: u64, holder: Option<(Pressure, u64)>) -> Pressure {
    holder.filter(|(_, bytes)| *bytes >= capacity / 10).map_or(Pressure::Data, |(holder, _)| holder)
}

/// Each report is a write to the API server, so one follows only a change that matters.
pub fn is_news(last: &Disk, now: &Disk) -> bool {
    let margin = now.needed.min(now.capacity.saturating_sub(now.needed));
    let least = (now.capacity / 25).min(64 << 20);
    (last.capacity, &last.pressure) != (now.capacity, &now.pressure)
        || last.needed.abs_diff(now.needed) > least.max(margin / 8)
}

/// The spec's request.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    pub bytes: u64,
    pub grow_to: Option<u64>,
    pub class: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
pub struct PvcSize<'a> {
    /// What Holdfast last asked for.
    pub asked: u64,
    /// `None` until it has a volume.
    pub capacity: Option<u64>,
    pub class: Option<&'a str>,
    pub disk: Option<&'a Disk>,
}

impl PvcSize<'_> {
    /// Not what a driver has rounded it up to, and not a growth that has yet to come, or never will.
    fn size(&self) -> u64 {
        self.capacity.map_or(self.asked, |capacity| capacity.min(self.asked))
    }

    /// Whether only another volume can meet the spec, where that comes to `bytes`.
    pub fn is_outdated(&self, wanted: Wanted, bytes: u64) -> bool {
        self.has_other_class(wanted) || self.size() > bytes
    }

    fn has_other_class(&self, wanted: Wanted) -> bool {
        wanted.class.is_some_and(|class| Some(class) != self.class)
    }
}

#[derive(Debug, PartialEq)]
pub struct Sizing {
    pub bytes: u64,
    /// Why that is more than the spec asks for.
    pub refusal: Option<String>,
}

pub fn size(wanted: Wanted, claims: &[PvcSize]) -> Sizing {
    let bound = || claims.iter().filter(|claim| claim.capacity.is_some());
    let disks = || bound().filter_map(|claim| claim.disk);
    let needed = disks().map(|disk| disk.needed).max();
    // The log that a move itself holds back must not turn it round.
    let has_begun = bound().any(|claim| !claim.is_outdated(wanted, wanted.bytes));
    let most = if has_begun { FULL_PERCENT } else { FITTING_PERCENT };
    let fits = needed.is_some_and(|needed| percent(needed, wanted.bytes) <= most);
    // A successor in another class does not get the room that someone has added by hand.
    let room = |claim: &PvcSize| match claim.has_other_class(wanted) && !fits {
        true => claim.capacity.unwrap_or(0),
        false => claim.size(),
    };
    let largest = bound().map(room).max().unwrap_or(0);
    if let Some(limit) = wanted.grow_to {
        // It follows from the report alone, so one that is stale asks for nothing more.
        let would_help =
            |disk: &&Disk| !matches!(disk.pressure, None | Some(Pressure::QuotaInForce));
        let relief = disks().filter(would_help).map(|disk| {
            let half_more = disk.capacity.saturating_add(disk.capacity / 2);
            half_more.div_ceil(SIZE_STEP).saturating_mul(SIZE_STEP).min(limit)
        });
        return Sizing { bytes: relief.fold(wanted.bytes.max(largest), u64::max), refusal: None };
    }
    if largest <= wanted.bytes || fits {
        return Sizing { bytes: wanted.bytes, refusal: None };
    }
    let why = needed.map_or("no instance has told how much data it has".into(), |needed| {
        let least = quantity::display((needed / FITTING_PERCENT).saturating_mul(100));
        format!("the data needs a spec.storage.size of at least {least}")
    });
    let refusal = format!("the volumes keep their {}, since {why}", quantity::display(largest));
    Sizing { bytes: largest, refusal: Some(refusal) }
}

/// What every volume has, or is about to. A driver or a person may have given more than was asked for.
pub fn usable(wanted: Wanted, claims: &[PvcSize]) -> u64 {
    let bytes = size(wanted, claims).bytes;
    let staying = claims.iter().filter(|claim| !claim.is_outdated(wanted, bytes));
    staying.filter_map(|claim| claim.capacity).min().unwrap_or(0).max(bytes)
}

/// The size of a further volume, where the data has come to need the extra room of the others.
pub fn room_to_copy(wanted: Wanted, claims: &[PvcSize]) -> Option<u64> {
    let bytes = size(wanted, claims).bytes;
    let needed = claims.iter().filter_map(|claim| claim.disk).map(|disk| disk.needed).max()?;
    let largest = claims.iter().filter_map(|claim| claim.capacity).max()?;
    (largest > bytes && percent(needed, bytes) > FULL_PERCENT).then_some(largest)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GI: u64 = 1 << 30;

    fn disk(capacity: u64, needed: u64) -> Disk {
        let pressure = is_pressed(None, capacity, needed).then_some(Pressure::Data);
        Disk { capacity, needed, pressure }
    }

    fn claim(asked: u64, capacity: u64, disk: &Disk) -> PvcSize<'_> {
        PvcSize { asked, capacity: Some(capacity), class: Some("a"), disk: Some(disk) }
    }

    fn wanted(bytes: u64, grow_to: Option<u64>) -> Wanted<'static> {
        Wanted { bytes, grow_to, class: None }
    }

    #[test]
    fn volumes_grow_by_half_once_for_each_report_up_to_the_limit_and_stay_so() {
        let (full, roomy) = (disk(10 * GI, 8 * GI), disk(15 * GI, GI));
        let bytes = |limit, claim| size(wanted(10 * GI, Some(limit)), &[claim]).bytes;
        assert_eq!(bytes(99 * GI, claim(10 * GI, 10 * GI, &full)), 15 * GI);
        assert_eq!(bytes(99 * GI, claim(15 * GI, 15 * GI, &full)), 15 * GI);
        assert_eq!(bytes(12 * GI, claim(10 * GI, 10 * GI, &full)), 12 * GI);
        assert_eq!(bytes(12 * GI, claim(15 * GI, 15 * GI, &roomy)), 15 * GI);
    }

    #[test]
    fn data_moves_to_a_smaller_volume_only_if_it_is_known_to_fit() {
        let half = disk(10 * GI, 3 * GI);
        let claims = [claim(10 * GI, 10 * GI, &half)];
        assert_eq!(size(wanted(5 * GI, None), &claims), Sizing { bytes: 5 * GI, refusal: None });
        assert!(claims[0].is_outdated(wanted(5 * GI, None), 5 * GI));
        let refused = size(wanted(4 * GI, None), &claims);
        assert!(refused.bytes == 10 * GI && refused.refusal.unwrap().contains("least 5.0 GiB"));
        let silent = PvcSize { disk: None, ..claims[0] };
        assert_eq!(size(wanted(5 * GI, None), &[silent]).bytes, 10 * GI);
    }

    #[test]
    fn another_class_replaces_a_volume_but_rounding_or_a_failed_growth_does_not() {
        let empty = disk(GI, 0);
        for claim in [claim(GI, 4 * GI, &empty), claim(900 * GI, GI, &empty)] {
            assert_eq!(size(wanted(GI, None), &[claim]), Sizing { bytes: GI, refusal: None });
            assert!(!claim.is_outdated(wanted(GI, None), GI));
            assert!(claim.is_outdated(Wanted { class: Some("b"), ..wanted(GI, None) }, GI));
        }
    }

    #[test]
    fn a_move_keeps_room_that_the_data_needs_and_does_not_turn_round() {
        let much = disk(100 * GI, 60 * GI);
        let other_class = Wanted { class: Some("b"), ..wanted(10 * GI, None) };
        assert_eq!(size(other_class, &[claim(10 * GI, 100 * GI, &much)]).bytes, 100 * GI);

        let (old, new) = (disk(100 * GI, 7 * GI), disk(10 * GI, 5 * GI));
        let claims = [claim(100 * GI, 100 * GI, &old), claim(10 * GI, 10 * GI, &new)];
        let bytes = [1, 2].map(|count| size(wanted(10 * GI, None), &claims[..count]).bytes);
        assert_eq!(bytes, [100 * GI, 10 * GI]);
    }

    #[test]
    fn room_that_was_added_by_hand_is_used_and_goes_to_a_new_volume_that_needs_it() {
        let (much, little) = (disk(100 * GI, 60 * GI), disk(100 * GI, GI));
        let [much, little] = [&much, &little].map(|disk| [claim(10 * GI, 100 * GI, disk)]);
        let spec = wanted(10 * GI, None);
        assert_eq!([&much, &little].map(|all| room_to_copy(spec, all)), [Some(100 * GI), None]);
        assert_eq!(
            [usable(spec, &little), usable(wanted(5 * GI, None), &little)],
            [100 * GI, 5 * GI]
        );
    }

    #[test]
    fn a_quota_that_no_volume_raises_is_pressure_but_grows_nothing() {
        let full = Disk { pressure: Some(Pressure::QuotaInForce), ..disk(10 * GI, GI) };
        let fills = [(None, 79), (None, 80), (Some(&full), 76)];
        assert_eq!(fills.map(|(last, data)| fills_quota(last, data, 100)), [false, true, true]);
        let claims = [claim(10 * GI, 10 * GI, &full)];
        assert_eq!(size(wanted(10 * GI, Some(99 * GI)), &claims).bytes, 10 * GI);
    }

    #[test]
    fn small_changes_are_not_reported_and_pressure_does_not_flap() {
        let last = disk(100 * GI, 40 * GI);
        let news = [41, 46].map(|needed| is_news(&last, &disk(100 * GI, needed * GI)));
        assert_eq!(news, [false, true]);
        let pressed = disk(100, 80);
        assert_eq!([76, 74].map(|needed| is_pressed(Some(&pressed), 100, needed)), [true, false]);
        let causes = [9, 10].map(|bytes| cause(100, Some((Pressure::Archive, bytes))));
        assert_eq!(causes, [Pressure::Data, Pressure::Archive]);
    }
}
