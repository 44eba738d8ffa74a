//! A database's objects as they should be. Nothing here reads or decides.

pub mod config;
pub mod pod;
pub mod pooler;
pub mod rights;
pub mod services;
