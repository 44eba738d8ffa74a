//! The server's version and settings, and what Patroni was told.

use std::collections::BTreeMap;

use holdfast_api::database::Kind;
use jiff::civil::Time;
use serde_json::{Value, json};

use super::hba;
use crate::draft::{takes_parameter, tidy};
use crate::fields::Fields;
use crate::finding::Weight;

const SPILOS_LIBRARIES: [&str; 8] = [
    "bg_mon",
    "pgextwlist",
    "pg_auth_mon",
    "set_user",
    "pg_cron",
    "pg_stat_kcache",
    "pgaudit",
    "timescaledb",
];

pub fn add(spec: &mut Fields, native: &mut Value, has_replicas: bool) {
    let mut server = spec.within("postgresql");
    let version = server.required("version", "15, 16, 17, 18 or later");
    if !version.is_empty() && !version.parse::<u8>().is_ok_and(|major| major >= 15) {
        server.refuse(
            "version",
            "Holdfast runs PostgreSQL 15, 16, 17, 18 and later: upgrade to one of those first",
        );
    }
    (native["version"], native["parameters"]) = (json!(version), json!(parameters(&mut server)));
    let why = "the official image runs in place of Spilo, without its extensions: to run another, set image in the annotation holdfast.dev/spec";
    spec.dismiss(Weight::Changed, &["dockerImage"], why);
    native["maintenanceWindows"] = json!(windows(spec));
    native["tls"] = tls(spec.within("tls").vital());

    let mut patroni = spec.within("patroni").vital();
    native["initdb"] = initdb(patroni.within("initdb").vital());
    native["pgHba"] = json!(hba::rules(&mut patroni, native["teams"] != json!([])));
    native["durability"] = json!(durability(&mut patroni, has_replicas));
    let timings = ["ttl", "loop_wait", "retry_timeout", "maximum_lag_on_failover", "failsafe_mode"];
    patroni.dismiss(
        Weight::Changed,
        &timings,
        "there is no Patroni: Holdfast fails over after 2 s, to a replica that has every commit",
    );
    let why = "Holdfast creates no slot: create a logical one with the option failover, and it outlives a failover";
    patroni.dismiss(Weight::LeftOut, &["slots"], why);
}

fn parameters(server: &mut Fields) -> BTreeMap<String, String> {
    let mut parameters = server.texts("parameters");
    let libraries =
        parameters.get("shared_preload_libraries").into_iter().flat_map(|list| list.split(','));
    for library in libraries.map(str::trim).filter(|library| SPILOS_LIBRARIES.contains(library)) {
        let why = format!(
            "the official image lacks {library}: remove it, or set an image that has it in the annotation holdfast.dev/spec"
        );
        server.note(Weight::LeftOut, "parameters.shared_preload_libraries", why);
    }
    parameters.retain(|name, value| {
        let guards =
            name.starts_with("ssl_") || name == "hba_file" || name.starts_with("recovery_");
        let weight = if guards { Weight::Refused } else { Weight::LeftOut };
        let taken = takes_parameter(Kind::Postgres, name, value);
        taken.map_err(|why| server.note(weight, &format!("parameters.{name}"), why)).is_ok()
    });
    parameters
}

fn durability(patroni: &mut Fields, has_replicas: bool) -> &'static str {
    let [is_synchronous, is_strict] = ["synchronous_mode", "synchronous_mode_strict"]
        .map(|name| patroni.flag(name) == Some(true));
    if patroni.number("synchronous_node_count") > Some(1) {
        let why = "a commit waits for as many replicas as half of the instances, rounded down: set numberOfInstances for that";
        patroni.note(Weight::Changed, "synchronous_node_count", why);
    }
    match (is_synchronous, is_strict) {
        (true, true) if has_replicas => return "Strict",
        (true, true) => patroni.refuse(
            "synchronous_mode_strict",
            "needs a replica: raise numberOfInstances, or remove it",
        ),
        (false, _) if has_replicas => {
            let why = "is off, and a commit still waits for a replica while there is one: to have it not, \
                       set durability to Async in the annotation holdfast.dev/spec";
            patroni.note(Weight::Changed, "synchronous_mode", why);
        }
        _ => {}
    }
    "Available"
}

fn initdb(mut options: Fields) -> Value {
    if options.text("data-checksums").is_some_and(|on| on != "true") {
        options.note(Weight::Changed, "data-checksums", "pages always have checksums");
    }
    options.dismiss(
        Weight::Changed,
        &["auth-host", "auth-local"],
        "has no effect, since pg_hba is written whole",
    );
    let icu = options.text("icu-locale");
    if options
        .text("locale-provider")
        .is_some_and(|name| name != if icu.is_some() { "icu" } else { "libc" })
    {
        options.refuse("locale-provider", "set it to libc, or to icu beside an icu-locale");
    }
    tidy(json!({
        "encoding": options.text("encoding"),
        "locale": options.text("locale"),
        "collate": options.text("lc-collate"),
        "ctype": options.text("lc-ctype"),
        "icuLocale": icu,
    }))
}

fn tls(mut tls: Fields) -> Value {
    let secret = tls.text("secretName");
    let usual = [
        ("certificateFile", "tls.crt"),
        ("privateKeyFile", "tls.key"),
        ("caFile", "ca.crt"),
        ("caSecretName", secret.as_deref().unwrap_or_default()),
    ];
    for (name, value) in usual {
        if tls.text(name).is_some_and(|given| given != value) {
            tls.refuse(name, "Holdfast reads tls.crt, tls.key and ca.crt of one Secret: put them there, and remove this");
        }
    }
    let Some(secret) = secret else { return Value::Null };
    let why = "the Secret also needs ca.crt, and its certificate the name NAME-rw.NAMESPACE.svc, which the replicas check";
    tls.note(Weight::Changed, "secretName", why);
    json!({"serverSecret": secret})
}

fn windows(spec: &mut Fields) -> Vec<Value> {
    let texts = spec.words("maintenanceWindows");
    let read = |text: String| {
        let read = window(&text);
        if read.is_none() {
            let why = format!(
                "{text:?} is not a window within one day: write such as 01:00-06:00 or Sat:01:00-06:00"
            );
            spec.refuse("maintenanceWindows", why);
        }
        read
    };
    texts.into_iter().filter_map(read).collect()
}

fn window(text: &str) -> Option<Value> {
    const DAYS: [&str; 7] = ["Sun:", "Mon:", "Tue:", "Wed:", "Thu:", "Fri:", "Sat:"];
    let day = DAYS.iter().position(|day| text.trim().starts_with(day));
    let time = |part: &str| {
        Time::strptime("%H:%M", part.trim().trim_start_matches(day.map_or("-", |day| DAYS[day])))
            .ok()
    };
    let (start, end) = text.split_once('-').and_then(|(start, end)| time(start).zip(time(end)))?;
    let (minutes, day) =
        (start.duration_until(end).as_mins(), day.map_or("*".into(), |day| day.to_string()));
    let schedule = format!("{} {} * * {day}", start.minute(), start.hour());
    (minutes > 0).then(|| json!({"schedule": schedule, "duration": format!("{minutes}m")}))
}
