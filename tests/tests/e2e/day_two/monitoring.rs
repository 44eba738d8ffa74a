//! Metrics, alerts, the dashboard, Argo CD's health check, `status` and `report`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use holdfast_api::database::Kind;
use holdfast_tests::{Sandbox, blocking, eventually};
use serde_json::{Value, json};
use xtask::cmd;
use xtask::shell::Run;

fn file(path: &str) -> PathBuf {
    xtask::cargo::workspace().join(path)
}

/// The value of the first series of `name` that has all of these labels.
fn value(page: &str, name: &str, labels: &[&str]) -> Result<f64> {
    let start = format!("holdfast_{name}{{");
    let is_it =
        |line: &&str| line.starts_with(&start) && labels.iter().all(|label| line.contains(label));
    let line = page.lines().find(is_it).with_context(|| format!("no {name} in {page}"))?;
    Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("holdfast_")).collect()
}

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Null => "nil".into(),
        Value::String(text) => format!("[====[{text}]====]"),
        Value::Array(items) => table(items.iter().map(lua).collect()),
        Value::Object(fields) => table(
            fields
                .iter()
                .map(|(name, value)| format!("[ [====[{name}]====] ]={}", lua(value)))
                .collect(),
        ),
        other => other.to_string(),
    }
}

/// The status that Argo CD would show, and its message.
fn health(object: &Value) -> Result<String> {
    let script = json!(file("integrations/argocd/health.lua"));
    let program = format!(
        "obj = {}\nlocal found = dofile({script})\nprint(found.status, found.message)",
        lua(object)
    );
    cmd!("lua5.1", "-").feed(&program)
}

#[test]
fn argo_cd_tells_a_failure_from_a_wait_on_every_kind() {
    let rolling = "Progressing=True Healthy=False";
    for (kind, conditions, more, expected) in [
        ("MySQL", rolling, json!({"instances": [{"state": "starting"}]}), "Progressing"),
        ("MySQL", rolling, json!({"instances": [{"state": "ErrImagePull: no"}]}), "Degraded"),
        ("Etcd", rolling, json!({"instances": [{"state": "it keeps exiting. Error"}]}), "Degraded"),
        ("Postgres", "Healthy=False:Standby Following=True", json!({}), "Healthy"),
        ("Postgres", "Healthy=False:Standby Following=False", json!({}), "Degraded"),
        ("Backup", "Completed=False", json!({"phase": "Failed"}), "Degraded"),
        ("Backup", "Completed=True Verified=False", json!({"phase": "Completed"}), "Degraded"),
        ("Restore", "Completed=False", json!({"phase": "Running"}), "Progressing"),
        ("Restore", "Completed=True", json!({"phase": "Completed"}), "Healthy"),
        ("BackupSchedule", "Ready=True Completed=True", json!({}), "Healthy"),
        ("BackupSchedule", "Ready=True Verified=False", json!({}), "Degraded"),
        ("SnapshotController", "Available=True Degraded=False", json!({}), "Healthy"),
        ("SnapshotController", "Available=True Degraded=True", json!({}), "Degraded"),
        ("Repository", "Ready=True", json!({"observedGeneration": 1}), "Progressing"),
    ] {
        let conditions = conditions.split(' ').flat_map(|one| one.split_once('='));
        let conditions = conditions.map(|(name, verdict)| {
            let (holds, reason) = verdict.split_once(':').unwrap_or((verdict, ""));
            json!({"type": name, "status": holds, "reason": reason})
        });
        let mut status = json!({"observedGeneration": 2, "conditions": Vec::from_iter(conditions)});
        status.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let object =
            json!({"kind": kind, "metadata": {"generation": 2}, "spec": {}, "status": status});
        assert!(health(&object).unwrap().starts_with(expected), "{object}");
    }
}

async fn wait_for_health(sandbox: &Sandbox, kind: &str, name: &str, expected: &str) {
    eventually(&format!("Argo CD to find {name} {expected}"), async || {
        let found = health(&sandbox.get(kind, name).await?)?;
        ensure!(found.starts_with(expected), found);
        Ok(())
    })
    .await;
}

#[test]
fn promtool_accepts_the_alerts_and_they_fire_when_they_should() {
    let checked =
        cmd!("promtool", "check", "rules", file("charts/holdfast/monitoring/alerts.yaml")).read();
    assert!(checked.unwrap().contains("SUCCESS"));
    cmd!("promtool", "test", "rules", file("tests/alerts.test.yaml")).run().unwrap();
}

#[tokio::test]
async fn every_query_has_its_metric_and_the_tools_show_the_database_without_its_secrets() {
    let sandbox = Sandbox::shared().await;
    sandbox.bucket(json!({})).await;
    let environment = json!({"spec": {"containers": [{"name": "database", "env": [{"name": "KEY", "value": "hush-hush"}]}]}});
    let db =
        sandbox.archived_database("db", json!({"instances": 2, "podTemplate": environment})).await;
    db.back_up("proven", &["--verify"]).await.unwrap();
    for (kind, name) in [("Postgres", "db"), ("Repository", "main"), ("Backup", "proven")] {
        wait_for_health(&sandbox, kind, name, "Healthy").await;
    }

    let (namespace, operator) = (&sandbox.namespace, sandbox.leading_operator().await.unwrap());
    // They come from the database's own round, which follows the Backup's.
    let mut pages = eventually("the times of the backup and its drill", async || {
        let page = sandbox.page("holdfast-system", &operator, "metrics").await?;
        for name in ["last_backup_timestamp_seconds", "last_passed_drill_timestamp_seconds"] {
            let age = jiff::Timestamp::now().as_second() as f64 - value(&page, name, &[namespace])?;
            ensure!((0.0..3600.0).contains(&age), "{name}: {age}");
        }
        Ok(page)
    })
    .await;
    assert_eq!(value(&pages, "database_condition", &[namespace, "\"Recoverable\""]).unwrap(), 1.0);
    for pod in ["db-1", "db-2"] {
        pages += &sandbox.page(namespace, pod, "metrics").await.unwrap();
    }
    let series: String =
        pages.lines().filter(|line| !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect();
    for name in ["alerts.yaml", "dashboard.json"] {
        let text = std::fs::read_to_string(file("charts/holdfast/monitoring").join(name)).unwrap();
        let (used, served) = (metric_names(&text), metric_names(&series));
        assert!(used.len() > 5 && used.is_subset(&served), "{:?}", used.difference(&served));
    }

    let status = sandbox.holdfast(&["status", "db"]).await.unwrap();
    let replica = status.lines().find(|line| line.starts_with("db-2")).unwrap();
    assert!(
        status.contains("to now, from main")
            && replica.contains(" s ")
            && replica.contains("% of "),
        "{status}"
    );
    assert!(sandbox.holdfast(&["completions", "bash"]).await.unwrap().contains("switchover"));

    let folder = tempfile::tempdir().unwrap();
    let bundle = folder.path().join("report.tar.gz").display().to_string();
    let told = sandbox.holdfast(&["report", "--server-logs", "--file", &bundle]).await.unwrap();
    let (names, content) =
        (cmd!("tar", "-tzf", bundle).read().unwrap(), cmd!("tar", "-xzOf", bundle).read().unwrap());
    for wanted in ["postgreses.json", "logs/db-1.log", "status/db.txt", "operator/holdfast-"] {
        assert!(names.contains(wanted), "{told}{names}");
    }
    let password =
        String::from_utf8(db.login().await.config.get_password().unwrap().into()).unwrap();
    for secret in [&*password, "hush-hush", xtask::lab::S3_SECRET_KEY, "PRIVATE KEY"] {
        assert!(!content.contains(secret), "{secret}");
    }
    assert!(sandbox.holdfast(&["report", "--file", &bundle]).await.is_err());

    let mut watch = cmd!("timeout", "5m", "holdfast", "-n", namespace, "status", "--watch")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map_while(Result::ok);
    sandbox.afterwards(move || {
        cmd!("kill", watch.id().to_string()).run()?;
        Ok(watch.wait().map(drop)?)
    });
    assert!(lines.next().unwrap().starts_with("NAME"));
    db.edit(json!({"hibernated": true})).await;
    wait_for_health(&sandbox, "Postgres", "db", "Suspended").await;
    blocking(move || lines.find(|line| line.contains("Hibernated")).context("it ended"))
        .await
        .unwrap();
    db.edit(json!({"maintenanceWindows": [{"schedule": "0 0 30 2 *", "duration": "1h"}]})).await;
    wait_for_health(&sandbox, "Postgres", "db", "Degraded").await;
}

async fn an_agent_measures_its_role_its_lag_and_a_takeover(kind: Kind) {
    let sandbox = Sandbox::shared().await.of(kind);
    let db = sandbox.settled_database("db", json!({})).await;
    let (_writer, (old, replicas)) = (super::Writer::start(&db).await, db.roles().await);
    let wait_for = async |pod: &str, name: &str, labels: &[&str], wanted: fn(f64) -> bool| {
        eventually(&format!("{name} of {pod}"), async || {
            let found =
                value(&sandbox.page(&sandbox.namespace, pod, "metrics").await?, name, labels)?;
            ensure!(wanted(found), "it is {found}");
            Ok(())
        })
        .await;
    };
    wait_for(&old, "instance_primary", &[], |is| is == 1.0).await;
    if kind != Kind::Etcd {
        wait_for(&old, "connections", &[], |count| count >= 1.0).await;
        let block = db.block_log(&old, &replicas[1]).await;
        wait_for(&replicas[1], "replication_lag_seconds", &[], |lag| lag > 1.0).await;
        block.lift().await;
    }
    wait_for(&replicas[1], "replication_lag_seconds", &[], |lag| lag < 1.0).await;
    db.settled().await;
    sandbox.holdfast(&["switchover", "db", "--to", &replicas[0]]).await.unwrap();
    wait_for(&replicas[0], "failovers_total", &["planned=\"true\""], |count| count >= 1.0).await;
    wait_for(&old, "instance_primary", &[], |is| is == 0.0).await;
}

mod long_tail {
    on_all_engines!(an_agent_measures_its_role_its_lag_and_a_takeover);
}
