//! An operator that dies at each of its writes: once before it is sent, and once before the reply.

mod long_tail {
    use std::collections::HashSet;
    use std::sync::Arc;

    use axum::http::{Method, Request, Response};
    use holdfast_operator::{Operator, Options, Settings};
    use holdfast_tests::Sandbox;
    use holdfast_tests::faults::operator_image;
    use kube::Client;
    use kube::client::Body;
    use parking_lot::Mutex;
    use serde_json::{Value, json};
    use tokio::sync::Notify;

    use crate::day_two::{Writer, uids};

    #[derive(Default)]
    struct Faults {
        /// The writes that it has died before, and not yet after.
        withheld: Mutex<HashSet<String>>,
        /// With their bodies. The same write again may pass, or it would never get further.
        sent: Mutex<Vec<(String, Vec<u8>)>>,
        deaths: Notify,
    }

    impl Faults {
        async fn handle(
            self: Arc<Self>,
            real: Client,
            request: Request<Body>,
        ) -> kube::Result<Response<Body>> {
            let (head, body) = request.into_parts();
            let (what, body) = (
                format!("{} {}", head.method, head.uri.path()),
                body.collect_bytes().await?.to_vec(),
            );
            let query = head.uri.query().unwrap_or_default();
            // Only a watch may be answered from a cache, and a watch only says when to look.
            assert!(
                query.contains("watch=") || !query.contains("resourceVersion="),
                "{what}?{query}"
            );
            // An Event has the time in it, and is the same if its name is.
            let name =
                serde_json::from_slice::<Value>(&body).ok().filter(|_| what.contains("/events"));
            let name = name.map(|event| event["metadata"]["name"].to_string().into_bytes());
            let write = (what.clone(), name.unwrap_or(body.clone()));
            let passes = head.method == Method::GET
                || what.contains("/leases")
                || self.sent.lock().contains(&write);
            let request = Request::from_parts(head, body.into());
            if passes {
                return real.send(request).await;
            }
            if self.withheld.lock().remove(&what) {
                self.sent.lock().push(write);
                real.send(request).await?;
            } else {
                self.withheld.lock().insert(what);
            }
            self.deaths.notify_waiters();
            std::future::pending().await
        }

        async fn run_operators(self: &Arc<Self>, options: Options) -> ! {
            let real = Client::try_default().await.unwrap();
            loop {
                let (faults, real) = (self.clone(), real.clone());
                let layer =
                    tower::service_fn(move |request| faults.clone().handle(real.clone(), request));
                let (operator, death) = (
                    Operator::new(Client::new(layer, "default"), options.clone()),
                    self.deaths.notified(),
                );
                tokio::select! {
                    biased;
                    () = death => {}
                    ended = operator.lead() => panic!("the operator ended: {ended:?}"),
                }
            }
        }
    }

    #[tokio::test]
    async fn the_end_is_the_same_and_no_live_claim_or_secret_is_deleted() {
        let sandbox = Sandbox::alone().await;
        sandbox.change_operator(0, None).await;
        let settings = Settings {
            older: Default::default(),
            snapshot_controller_namespace: None,
            max_backups: 8,
            max_drills: 4,
            manage_snapshot_controller: false,
            namespaces: vec![sandbox.namespace.clone()],
            registry: None,
            image_pull_secrets: Vec::new(),
            teams: Default::default(),
        };
        let options = Options {
            image: operator_image().unwrap(),
            lease_namespace: sandbox.namespace.clone(),
            identity: "mortal".into(),
            settings,
        };
        let faults = Arc::new(Faults::default());

        let scenario = async {
            sandbox.bucket(json!({})).await;
            let db = sandbox.archived_database("db", json!({"instances": 2})).await;
            let writer = Writer::start(&db).await;
            let (secrets, claim) =
                (uids(&sandbox, "secrets").await, uids(&sandbox, "pvc").await["db-1"].clone());
            assert_eq!(
                db.back_up("proven", &["--verify"]).await.unwrap()["drill"]["phase"],
                "Completed"
            );
            db.edit(json!({"instances": 1, "storage": {"size": "1200Mi"}, "resources": {"requests": {"cpu": "10m"}}})).await;
            db.settled().await;
            sandbox.delete("postgres", "db").await;
            sandbox
                .archived_database("db", json!({"instances": 1, "storage": {"size": "1200Mi"}}))
                .await;
            assert_eq!(db.status().await["origin"]["type"], "Adopted");
            let Writer::Sql(judge) = writer else { unreachable!() };
            assert_eq!(judge.verdict_at(&db.login().await).await.lost, [0; 0]);
            assert_eq!(uids(&sandbox, "secrets").await, secrets);
            assert_eq!(uids(&sandbox, "pvc").await, [("db-1".into(), claim)].into());
        };
        tokio::select! { () = scenario => {}, _ = faults.run_operators(options) => {} }

        let sent = faults.sent.lock();
        let of_data = |what: &&String| {
            what.contains("/secrets/") || what.contains("/persistentvolumeclaims/")
        };
        let mut deleted = sent
            .iter()
            .map(|(what, _)| what)
            .filter(|what| what.starts_with("DELETE"))
            .filter(of_data);
        assert!(
            sent.len() > 40 && deleted.all(|what| what.ends_with("claims/db-2")),
            "{} writes",
            sent.len()
        );
    }
}
