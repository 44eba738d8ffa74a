//! Which of a database's volumes are in use, and which an in-place restore has set aside.
//!
//! Each set has ten numbers to itself: `NAME-1` onwards, `NAME-11` onwards, and so on.

use serde::{Deserialize, Serialize};

use crate::protocol::record::{Ordinal, Record};

const STRIDE: Ordinal = 10;
const SETS: Ordinal = 25;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSet {
    pub first: Ordinal,
    /// The size that restored data needed, whatever the spec says.
    pub least_bytes: u64,
}

impl VolumeSet {
    pub fn containing(ordinal: Ordinal) -> Self {
        let set = (ordinal.saturating_sub(1) / STRIDE).min(SETS - 1);
        VolumeSet { first: set * STRIDE + 1, least_bytes: 0 }
    }

    pub fn contains(self, ordinal: Ordinal) -> bool {
        Self::containing(ordinal).first == self.first
    }

    /// The first set from the one of `from` onwards, and around, in which no number is `taken`.
    pub fn vacant(from: Ordinal, taken: &[Ordinal]) -> Option<Self> {
        let sets = (0..SETS).cycle().skip((Self::containing(from).first / STRIDE).into());
        sets.take(SETS.into())
            .map(|set| Self::containing(set * STRIDE + 1))
            .find(|set| !taken.iter().any(|ordinal| set.contains(*ordinal)))
    }

    pub fn ordinals(self, instances: u8) -> std::ops::RangeInclusive<Ordinal> {
        self.first..=self.first.saturating_add(instances.saturating_sub(1))
    }
}

/// A set that was switched away from, with all that switching back needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kept {
    pub volumes: VolumeSet,
    pub record: Record,
    /// The names and the UIDs of its claims.
    pub claims: Vec<(String, String)>,
    /// The name of the Restore that replaced it.
    pub replaced_by: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_set_avoids_every_taken_number_and_wraps_around() {
        let vacant = |from, taken: &[u8]| VolumeSet::vacant(from, taken).map(|set| set.first);
        assert_eq!(vacant(1, &[]), Some(1));
        assert_eq!(vacant(1, &[1, 2, 19]), Some(21));
        assert_eq!(vacant(241, &[241, 255]), Some(1));
        assert_eq!(vacant(11, &(1..=255).collect::<Vec<_>>()), None);
    }
}
