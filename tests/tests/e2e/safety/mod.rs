//! What could break the failover's promises, or keep a database from healing, on real servers.

mod agent;
mod mysql;
mod operator;
mod postgres;
