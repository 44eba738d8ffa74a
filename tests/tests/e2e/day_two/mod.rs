//! What a team needs to leave Holdfast running.

/// Runs these functions of the file, which take the kind, on every engine. Use it in `long_tail`.
macro_rules! on_all_engines {
    ($($test:ident),* $(,)?) => {
        on_all_engines!(@one postgres, Postgres: $($test)*);
        on_all_engines!(@one mysql, MySQL: $($test)*);
        on_all_engines!(@one etcd, Etcd: $($test)*);
    };
    (@one $module:ident, $kind:ident: $($test:ident)*) => {
        mod $module {
            use super::super as file;
            on_each_engine!(@tests $kind, file: $($test)*);
        }
    };
}

mod certificates;
mod crashes;
mod disks;
mod installs;
mod maintenance;
mod monitoring;
mod pods;
mod released;

use holdfast_api::database::Kind;
use holdfast_tests::{Database, Judge, Sandbox, etcd};
use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

/// The judge of any engine.
pub enum Writer {
    Sql(Box<Judge>),
    Keys(Judge<etcd::Login>),
}

impl Writer {
    pub async fn start(db: &Database<'_>) -> Self {
        match db.kind {
            Kind::Etcd => Writer::Keys(db.kv_judge().await),
            _ => Writer::Sql(db.judge().await.into()),
        }
    }

    pub async fn assert_nothing_lost(&self) {
        match self {
            Writer::Sql(judge) => judge.assert_nothing_lost().await,
            Writer::Keys(judge) => judge.assert_nothing_lost().await,
        }
    }
}

/// The UIDs of a kind's objects, by their names.
async fn uids(sandbox: &Sandbox, kind: &str) -> std::collections::BTreeMap<String, Value> {
    let named = |mut object: Value| {
        (object["metadata"]["name"].as_str().unwrap().into(), object["metadata"]["uid"].take())
    };
    sandbox.list(kind).await.unwrap().into_iter().map(named).collect()
}

pub fn window_in(minutes: i64) -> Value {
    let schedule = (Timestamp::now() + minutes.minutes()).strftime("%-M %-H * * *").to_string();
    json!([{"schedule": schedule, "duration": "1h"}])
}
