//! Holdfast's decisions, as pure functions of what was observed: no I/O, no async and no clock.

pub mod certificates;
pub mod database;
pub mod export;
pub mod failover;
pub mod founding;
pub mod maintenance;
pub mod pooler;
pub mod raft;
pub mod recovery;
pub mod retention;
pub mod schedule;
pub mod snapshot;
pub mod snapshot_controller;
pub mod standby;
pub mod storage;
pub mod timers;
pub mod upgrade;
pub mod wait;
