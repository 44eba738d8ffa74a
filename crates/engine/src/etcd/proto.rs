//! The fields of etcd's gRPC messages that Holdfast uses. Declaring them here spares the build a
//! protobuf compiler. Revisions are never negative, and so are read as unsigned.

use prost::Message;
pub use prost::bytes::Bytes;

pub const DELETE_EVENT: i32 = 1;
pub const NO_SPACE_ALARM: i32 = 1;
pub const DEACTIVATE_ALARM: i32 = 2;

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(uint64, tag = "3")]
    pub revision: u64,
}

/// Any answer, without its content.
#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
}

/// Any request that names one member.
#[derive(Clone, PartialEq, Message)]
pub struct Id {
    #[prost(uint64, tag = "1")]
    pub id: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(uint64, tag = "2")]
    pub create_revision: u64,
    #[prost(uint64, tag = "3")]
    pub mod_revision: u64,
    #[prost(uint64, tag = "4")]
    pub version: u64,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Event {
    #[prost(int32, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "2")]
    pub pair: Option<KeyValue>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub end: Bytes,
    #[prost(uint64, tag = "3")]
    pub limit: u64,
    #[prost(uint64, tag = "4")]
    pub revision: u64,
    #[prost(bool, tag = "7")]
    pub serializable: bool,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct RangeReply {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(message, repeated, tag = "2")]
    pub pairs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Compaction {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    #[prost(bool, tag = "2")]
    pub physical: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Hash {
    #[prost(uint64, tag = "1")]
    pub revision: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct HashReply {
    #[prost(uint32, tag = "2")]
    pub hash: u32,
    #[prost(int64, tag = "3")]
    pub compacted: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotReply {
    #[prost(uint64, tag = "2")]
    pub remaining: u64,
    #[prost(bytes = "bytes", tag = "3")]
    pub blob: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchRequest {
    #[prost(message, optional, tag = "1")]
    pub create: Option<Watch>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Watch {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub end: Bytes,
    #[prost(uint64, tag = "3")]
    pub from: u64,
    #[prost(bool, tag = "8")]
    pub fragment: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchReply {
    #[prost(bool, tag = "4")]
    pub cancelled: bool,
    #[prost(uint64, tag = "5")]
    pub compacted: u64,
    #[prost(string, tag = "6")]
    pub cancel_reason: String,
    #[prost(bool, tag = "7")]
    pub fragment: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

/// As a snapshot stores it, and as a request names it.
#[derive(Clone, PartialEq, Message)]
pub struct Lease {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(int64, tag = "2")]
    pub ttl: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct LeaseReply {
    #[prost(int64, tag = "4")]
    pub granted_ttl: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberInfo {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub learner: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct AddMember {
    #[prost(string, repeated, tag = "1")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "2")]
    pub learner: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct MembersReply {
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<MemberInfo>,
}

#[derive(Clone, PartialEq, Message)]
pub struct AlarmRequest {
    #[prost(int32, tag = "1")]
    pub action: i32,
    #[prost(uint64, tag = "2")]
    pub member: u64,
    #[prost(int32, tag = "3")]
    pub kind: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Alarm {
    #[prost(uint64, tag = "1")]
    pub member: u64,
    #[prost(int32, tag = "2")]
    pub kind: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct AlarmsReply {
    #[prost(message, repeated, tag = "2")]
    pub alarms: Vec<Alarm>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(uint64, tag = "3")]
    pub size: u64,
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    #[prost(uint64, tag = "5")]
    pub committed: u64,
    #[prost(uint64, tag = "6")]
    pub term: u64,
    #[prost(uint64, tag = "7")]
    pub applied: u64,
    #[prost(string, repeated, tag = "8")]
    pub errors: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub size_in_use: u64,
    #[prost(bool, tag = "10")]
    pub learner: bool,
}

impl Status {
    pub fn id(&self) -> u64 {
        self.header.as_ref().map_or(0, |header| header.member_id)
    }

    pub fn revision(&self) -> u64 {
        self.header.as_ref().map_or(0, |header| header.revision)
    }

    pub fn is_leader(&self) -> bool {
        self.leader == self.id()
    }

    /// Whether an alarm says that this very member's data is wrong.
    pub fn is_corrupt(&self) -> bool {
        let own = format!("memberID:{} ", self.id());
        self.errors.iter().any(|error| error.contains(&own) && error.contains("CORRUPT"))
    }

    pub fn has_no_space(&self) -> bool {
        self.errors.iter().any(|error| error.contains("NOSPACE"))
    }
}

/// As both ends of a range, it stands for every key.
pub const EVERY_KEY: Bytes = Bytes::from_static(&[0]);

#[derive(Message)]
pub struct AuthStatus {
    #[prost(bool, tag = "2")]
    pub enabled: bool,
    /// It grows with each change of a user or a role.
    #[prost(uint64, tag = "3")]
    pub revision: u64,
}
