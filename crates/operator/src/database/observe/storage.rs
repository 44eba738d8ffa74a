//! The size of a database's volumes, and the instances that stand by while those are replaced.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use holdfast_api::database::Storage;
use holdfast_api::names::annotation;
use holdfast_api::protocol::record::Ordinal;
use holdfast_plan::kubernetes::{is_deleted, pvc};
use holdfast_plan::storage::{self, PvcSize, Sizing, Wanted};
use kube::ResourceExt;

use super::Own;
use crate::database::spec::Database;

/// While one is replaced, two others hold the data, and a Raft cluster keeps its quorum.
const WHILE_MOVING: u8 = 3;

impl Own {
    pub fn wanted_size<'a>(&self, Database { spec, .. }: &'a Database) -> Wanted<'a> {
        Wanted {
            bytes: spec.volume_bytes.max(self.volumes.least_bytes),
            grow_to: spec.grow_to,
            class: spec.common.storage.volume.class_name.as_deref(),
        }
    }

    fn size_of(&self, ordinal: Ordinal) -> Option<PvcSize<'_>> {
        let claim = self.claims.get(&ordinal)?;
        Some(PvcSize {
            asked: pvc::asked(claim),
            capacity: pvc::capacity(claim),
            class: pvc::class(claim),
            disk: self.record_map.reports.get(&ordinal).and_then(|report| report.disk.as_ref()),
        })
    }

    pub fn sizes(&self) -> Vec<PvcSize<'_>> {
        self.claims.keys().filter_map(|ordinal| self.size_of(*ordinal)).collect()
    }

    pub fn sizing(&self, database: &Database) -> Sizing {
        storage::size(self.wanted_size(database), &self.sizes())
    }

    /// The spec's, with the size that it has come to.
    pub fn storage(&self, database: &Database) -> Storage {
        database.spec.common.storage.volume.sized(self.sizing(database).bytes)
    }

    pub(super) fn is_outdated(&self, database: &Database, ordinal: Ordinal) -> bool {
        self.size_of(ordinal).is_some_and(|claim| {
            claim.is_outdated(self.wanted_size(database), self.sizing(database).bytes)
        })
    }

    /// The spec's instances, or more while its volumes are replaced.
    pub fn wanted(&self, database: &Database) -> RangeInclusive<Ordinal> {
        let spec = &database.spec.common;
        let own = self.volumes.ordinals(spec.instances);
        let Some(record) =
            self.record_map.record.as_ref().filter(|_| spec.instances < WHILE_MOVING)
        else {
            return own;
        };
        let must_move = own.clone().any(|ordinal| self.is_outdated(database, ordinal));
        let may_begin = database.closed_until.is_none() && !spec.paused && !spec.hibernated;
        let stands_by = self.claims.iter().any(|(ordinal, claim)| {
            !own.contains(ordinal)
                && !is_deleted(claim)
                && claim.annotations().contains_key(annotation::TEMPORARY)
        });
        let has_arrived = |ordinal: Ordinal| {
            let (claim, report) = (self.claims.get(&ordinal)?, self.report(ordinal)?);
            let is_seated = |member: &_| record.primary == *member || record.is_voter(*member);
            report.member.filter(is_seated).filter(|_| report.has_data && !is_deleted(claim))
        };
        let is_under_way =
            stands_by && (must_move || own.clone().any(|one| has_arrived(one).is_none()));
        if is_under_way || must_move && may_begin {
            self.volumes.ordinals(WHILE_MOVING)
        } else {
            own
        }
    }

    /// The wanted instances, and any others that still exist.
    pub fn ordinals(&self, database: &Database) -> BTreeSet<Ordinal> {
        self.wanted(database)
            .chain(self.claims.keys().copied())
            .chain(self.pods.keys().copied())
            .collect()
    }

    /// Whether a volume that was made from a snapshot has yet to be restored.
    pub fn awaits_shared_bootstrap(&self) -> bool {
        let has_data =
            |ordinal| self.record_map.reports.get(ordinal).is_some_and(|report| report.has_data);
        let mut claims = self.claims.iter();
        !self.record_map.is_bootstrapped
            && claims.any(|(ordinal, claim)| {
                claim.annotations().contains_key(annotation::SNAPSHOT) && !has_data(ordinal)
            })
    }
}
