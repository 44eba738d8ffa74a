use holdfast_api::condition::{Reason, Verdict};
use holdfast_compat::OlderKind::{self, EtcdRestore, Postgresql};
use holdfast_compat::Translation;
use holdfast_compat::status::{Outcome, is_spent};
use serde_json::{Value, json};

/// Each condition is such as `Ready=False:Creating`.
fn native(conditions: &str) -> Value {
    let condition = |text: &str| {
        let parts = Vec::from_iter(text.split(['=', ':']).chain([""]));
        json!({"type": parts[0], "status": parts[1], "reason": parts[2], "message": "why", "lastTransitionTime": "2026-01-01T00:00:00Z"})
    };
    json!({"metadata": {"generation": 1}, "status": {"observedGeneration": 1, "primary": "a-1", "conditions": Vec::from_iter(conditions.split(' ').map(condition))}})
}

fn status(kind: OlderKind, before: Value, served: Reason, native: Option<Value>) -> Value {
    let served = Verdict { holds: served == Reason::Served, reason: served, message: "why".into() };
    let (manifest, translation) = (&json!({"status": before}), &Translation::default());
    Outcome {
        kind,
        manifest,
        translation,
        served,
        native: native.as_ref(),
        now: jiff::Timestamp::UNIX_EPOCH,
    }
    .status()
}

#[test]
fn zalandos_state_follows_the_database() {
    for (before, served, conditions, expected) in [
        ("", Reason::Served, Some("Ready=True Healthy=False Progressing=True"), "Creating"),
        ("Creating", Reason::Served, Some("Ready=True Healthy=True"), "Running"),
        ("Creating", Reason::Served, Some("Ready=False:SourceUnusable"), "CreateFailed"),
        ("Creating", Reason::Served, Some("Ready=False:Standby Following=True"), "Running"),
        ("Running", Reason::Served, Some("Ready=True Healthy=False"), "Running"),
        ("Running", Reason::Served, Some("Ready=True Progressing=True"), "Updating"),
        ("Running", Reason::Served, Some("Ready=False:NoPrimary"), "SyncFailed"),
        (
            "Running",
            Reason::Served,
            Some("Ready=True Progressing=False:UpgradeRefused"),
            "UpdateFailed",
        ),
        ("Running", Reason::Refused, Some("Ready=True"), "UpdateFailed"),
        ("", Reason::Refused, None, "Invalid"),
        ("Running", Reason::OlderOperator, None, "Running"),
    ] {
        let status = status(
            Postgresql,
            json!({"PostgresClusterStatus": before}),
            served,
            conditions.map(native),
        );
        assert_eq!(status["PostgresClusterStatus"], expected, "{before} {served} {conditions:?}");
    }
}

#[test]
fn a_refusal_does_not_bring_back_a_backup_that_has_succeeded() {
    let kind = OlderKind::EtcdBackup;
    assert!(is_spent(kind, &status(kind, json!({"succeeded": true}), Reason::Refused, None)));
}

#[test]
fn a_restore_that_has_ended_stays_so_and_one_that_was_refused_does_not() {
    let refused = status(EtcdRestore, Value::Null, Reason::Refused, None);
    assert!(refused["reason"] == "why" && !is_spent(EtcdRestore, &refused));
    let mut failed = native("Completed=False");
    failed["status"]["phase"] = json!("Failed");
    for ended in [
        status(EtcdRestore, refused, Reason::Served, Some(failed)),
        json!({"succeeded": true}),
        json!({"reason": "theirs"}),
    ] {
        let later = status(EtcdRestore, ended.clone(), Reason::Served, None);
        assert!(is_spent(EtcdRestore, &later) && later["reason"] == ended["reason"], "{later}");
    }
}
