//! Where a pooler sends its clients.

use holdfast_api::database::pooler::{Offer, Serves};
use holdfast_api::protocol::record::Ordinal;

/// An instance's last word.
#[derive(Clone, Debug)]
pub struct Heard {
    pub offer: Offer,
    pub is_silent: bool,
}

/// The instances to use for `wanted`. With none, clients are held.
///
/// Silence alone changes nothing, since it may be only an agent's, or the pooler's own doing.
pub fn targets(heard: &[Heard], wanted: Serves) -> Vec<Ordinal> {
    let epoch = heard.iter().map(|one| one.offer.epoch).max();
    let offering = |serves: Serves| {
        heard.iter().filter(move |one| Some(one.offer.epoch) == epoch && one.offer.serves == serves)
    };
    let primary = offering(Serves::Writes).find(|one| !one.is_silent);
    let is_there = |one: &&Heard| {
        !one.is_silent
            || wanted == Serves::Writes
            || primary.is_some_and(|primary| primary.offer.streaming.contains(&one.offer.ordinal))
    };
    offering(wanted).filter(is_there).map(|one| one.offer.ordinal).collect()
}

#[cfg(test)]
mod tests {
    use Serves::{Nothing, Reads, Writes};

    use super::*;

    /// By ordinal: the epoch, the offer, and whether it is silent. The primary lists instance 2.
    fn both(instances: [(u64, Serves, bool); 3]) -> [Vec<Ordinal>; 2] {
        let heard = instances.into_iter().zip(1..).map(|((epoch, serves, is_silent), ordinal)| {
            Heard { offer: Offer { ordinal, epoch, serves, streaming: vec![2] }, is_silent }
        });
        let heard = Vec::from_iter(heard);
        [Writes, Reads].map(|wanted| targets(&heard, wanted))
    }

    #[test]
    fn a_silent_primary_is_kept_until_a_later_epoch_is_known() {
        assert_eq!(
            both([(1, Writes, true), (1, Reads, false), (1, Reads, false)]),
            [vec![1], vec![2, 3]]
        );
        assert_eq!(both([(1, Writes, true), (2, Nothing, false), (1, Reads, false)]), [[0; 0]; 2]);
        assert_eq!(both([(1, Writes, false), (2, Writes, false), (2, Reads, false)]), [[2], [3]]);
    }

    #[test]
    fn clients_are_held_while_the_primary_hands_over() {
        assert_eq!(
            both([(1, Nothing, false), (1, Reads, false), (1, Nothing, false)]),
            [vec![], vec![2]]
        );
    }

    #[test]
    fn a_silent_replica_is_kept_only_while_the_primary_vouches_for_it() {
        assert_eq!(both([(1, Writes, false), (1, Reads, true), (1, Reads, true)]), [[1], [2]]);
    }
}
