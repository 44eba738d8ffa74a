//! How a server probes a silent client. By default, one whose node is lost would keep its locks for hours.

pub const IDLE_SECONDS: u32 = 20;
pub const INTERVAL_SECONDS: u32 = 5;
pub const PROBES: u32 = 4;
