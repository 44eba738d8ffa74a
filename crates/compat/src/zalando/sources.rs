//! `clone` and `standby`.

use holdfast_api::scalar::Moment;
use serde_json::{Value, json};

use super::{REPLICATOR, secret_name};
use crate::draft::{Draft, tidy};
use crate::fields::Fields;
use crate::finding::Weight;

const NO_ARCHIVES: &str = "Holdfast cannot read an archive of WAL-E or WAL-G: restore it with the older operator, and clone or follow that server";

pub fn add(draft: &Draft, spec: &mut Fields, native: &mut Value) {
    let (clone, standby) = (spec.within("clone").vital(), spec.within("standby").vital());
    match (clone.is_blank(), standby.is_blank()) {
        (true, true) => {}
        (false, true) => add_clone(draft, clone, native),
        (is_alone, false) => {
            if !is_alone {
                clone.refuse("", "the first data has one source: remove clone or standby");
                add_clone(draft, clone, &mut json!({}));
            }
            native["standby"] = follow(draft, standby);
        }
    }
}

fn server(host: &str, cluster: &str) -> Value {
    json!({"host": host, "secret": secret_name(REPLICATOR, cluster), "user": REPLICATOR})
}

fn add_clone(draft: &Draft, mut clone: Fields, native: &mut Value) {
    let cluster = clone.required("cluster", "the name of the cluster to copy");
    let (time, has_uid) = (clone.text("timestamp"), clone.text("uid").is_some());
    let archive = [
        "s3_wal_path",
        "s3_endpoint",
        "s3_access_key_id",
        "s3_secret_access_key",
        "s3_force_path_style",
    ];
    clone.dismiss(Weight::Refused, &archive, NO_ARCHIVES);
    let Some(time) = time else { return native["clone"] = server(&cluster, &cluster) };
    if has_uid {
        clone.refuse(
            "uid",
            format!("{NO_ARCHIVES}. If Holdfast has archived the source, remove this"),
        );
    }
    match (Moment(time).timestamp(), draft.around.default_repository) {
        (Err(why), _) => clone.refuse("timestamp", why),
        (Ok(time), Some(repository)) => {
            let why = format!(
                "it is restored from what Holdfast has archived of {cluster} in the Repository {repository}"
            );
            clone.note(Weight::Changed, "timestamp", why);
            native["restore"] = json!({"repository": repository, "source": cluster, "time": time});
        }
        (Ok(_), None) => {
            clone.refuse("timestamp", format!("{NO_ARCHIVES}. If Holdfast has archived the source, name that Repository in --default-repository"));
        }
    }
}

fn follow(draft: &Draft, mut standby: Fields) -> Value {
    standby.dismiss(Weight::Refused, &["s3_wal_path", "gs_wal_path"], NO_ARCHIVES);
    let mut server =
        server(&standby.required("standby_host", "the name of the server to follow"), draft.name());
    if server["host"]
        .as_str()
        .is_some_and(|host| host.matches(':').count() == 1 || host.contains([',', '/', ' ']))
    {
        standby.refuse("standby_host", "must be one name or address: put a port into standby_port");
    }
    match standby.text("standby_port").map(|port| port.parse::<std::num::NonZeroU16>()) {
        Some(Ok(port)) => server["port"] = json!(port),
        Some(Err(_)) => {
            standby.refuse("standby_port", "must be a number from 1 to 65535: correct it")
        }
        None => {}
    }
    let why = format!("until it is promoted, only {}-repl leads to it", draft.name());
    standby.note(Weight::Changed, "", why);
    tidy(json!({"server": server, "slot": standby.text("standby_primary_slot_name")}))
}
