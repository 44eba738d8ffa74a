//! Real drivers' pools, each set up from the Secret and its line in the docs.

#[test]
fn the_docs_have_each_line_that_the_programs_run() {
    let docs = include_str!("../../../docs/clients.md");
    let files = std::fs::read_dir("drivers").unwrap();
    let programs =
        String::from_iter(files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    let lines = programs.lines().filter_map(|line| line.strip_suffix(" documented"));
    let lines = Vec::from_iter(lines.map(|line| line.trim_end_matches(['/', '#']).trim()));
    assert_eq!(lines.iter().filter(|line| docs.contains(*line)).count(), 5, "{lines:?}");
}

mod long_tail {
    use std::io::Write;
    use std::process::Stdio;
    use std::sync::Arc;
    use std::time::Instant;

    use anyhow::ensure;
    use holdfast_api::database::Kind;
    use holdfast_tests::{Sandbox, Subject, eventually};
    use parking_lot::Mutex;
    use serde_json::json;
    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::process::{Child, Command};

    on_each_engine!(core: [pools_come_through_a_lost_node_and_a_switchover]);

    struct Application {
        file: &'static str,
        _process: Child,
        acknowledged: Arc<Mutex<Vec<(i64, Instant)>>>,
    }

    impl Application {
        fn start(file: &'static str, secret: &std::path::Path) -> Self {
            let mut command = Command::from(xtask::lab::drivers::run(file));
            command.arg(secret).arg((i64::from(rand::random::<u32>()) << 19).to_string());
            let mut process = command
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
            let acknowledged = Arc::<Mutex<Vec<_>>>::default();
            let list = acknowledged.clone();
            tokio::spawn(async move {
                while let Ok(Some(id)) = lines.next_line().await {
                    list.lock().push((id.parse().unwrap(), Instant::now()));
                }
            });
            Application { file, _process: process, acknowledged }
        }

        /// Returns once writes flow, and tells the longest gap since `moment`.
        async fn comes_through(&self, fault: &str, moment: Instant) {
            let enough = self.acknowledged.lock().len() + 200;
            eventually(self.file, async || {
                ensure!(self.acknowledged.lock().len() > enough);
                Ok(())
            })
            .await;
            let acknowledged = self.acknowledged.lock();
            let pairs = acknowledged.windows(2).filter(|pair| pair[1].1 > moment);
            let gap = pairs.map(|pair| pair[1].1 - pair[0].1).max().unwrap();
            // The harness swallows `eprintln!` when a test passes.
            let line = format!("{}, {fault}: writes were away for {gap:.2?}\n", self.file);
            std::io::stderr().write_all(line.as_bytes()).unwrap();
        }
    }

    async fn pools_come_through_a_lost_node_and_a_switchover(kind: Kind) {
        let sandbox = Sandbox::alone().await.of(kind);
        let db = sandbox.settled_database("db", json!({})).await;
        let (login, secret) = (db.login().await, tempfile::tempdir().unwrap());
        login.prepare().await.unwrap();
        for (key, value) in sandbox.entries("db-app").await {
            std::fs::write(secret.path().join(key), value).unwrap();
        }
        let files =
            db.by_engine("psycopg_writer.py pg_writer.js Pool.java", "mysql2_writer.js Pool.java");
        let applications =
            Vec::from_iter(files.split(' ').map(|file| Application::start(file, secret.path())));
        let all_come_through = async |fault, moment| {
            for application in &applications {
                application.comes_through(fault, moment).await;
            }
        };
        all_come_through("start", Instant::now()).await;

        let started = Instant::now();
        sandbox.holdfast(&["switchover", "db"]).await.unwrap();
        all_come_through("switchover", started).await;
        db.settled().await;

        let (primary, started) = (db.primary().await, Instant::now());
        sandbox.power_off(db.node_of(&primary).await).await;
        db.successor_of(&primary).await;
        all_come_through("node lost", started).await;

        let written = Vec::from_iter(
            applications.into_iter().flat_map(|one| one.acknowledged.lock().clone()),
        );
        let stored = login.stored().await.unwrap();
        assert!(written.iter().all(|(id, _)| stored.contains(id)));
    }
}
