//! etcd-operator's EtcdCluster, EtcdBackup and EtcdRestore.

mod backups;
mod cluster;
mod store;

pub use backups::{backup, restore};
pub use cluster::cluster;
