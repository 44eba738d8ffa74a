//! Development tasks. The tests drive the lab through this library too.

pub mod cargo;
pub mod fuzz;
pub mod lab;
pub mod oci;
pub mod released;
pub mod shell;
pub mod test;
