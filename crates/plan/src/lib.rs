//! Holdfast's decisions, as pure functions of what was observed: no I/O, no async and no clock.

pub mod backup;
pub mod certificates;
pub mod database;
pub mod export;
pub mod failover;
pub mod founding;
pub mod kubernetes;
pub mod maintenance;
pub mod pooler;
pub mod raft;
pub mod recovery;
pub mod repository;
pub mod restore;
pub mod retention;
pub mod schedule;
pub mod snapshot;
pub mod snapshot_controller;
pub mod standby;
pub mod storage;
pub mod task_pod;
pub mod timers;
pub mod upgrade;
pub mod wait;
