//! The real controllers, on a stand-in for the cluster.

mod api_server;
mod backups;
mod cluster;
mod databases;
mod faults;

use clap::Parser;
use holdfast_api::database::Kind;
use serde_json::{Value, json};

use crate::controllers::{Round, Subject};
use crate::{Operator, Options};
use api_server::ApiServer;
use cluster::name_of;

/// Without the right to list them, the operator does not wait for a Service's endpoints.
const LIST_SLICES: &str = "GET endpointslices/";

struct Rig {
    server: ApiServer,
    operator: Operator,
}

fn new_operator(server: &ApiServer) -> Operator {
    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: Options,
    }
    let line =
        Line::parse_from(["x", "--image=holdfast:1", "--lease-namespace=shop", "--identity=one"]);
    Operator::new(server.client(), line.options)
}

impl Rig {
    fn new() -> Self {
        let server = ApiServer::default();
        server.state().forbidden.push(LIST_SLICES.into());
        Rig { operator: new_operator(&server), server }
    }

    /// One that has settled, with `more` merged into the least spec.
    async fn with_database(kind: Kind, more: Value) -> Self {
        let mut rig = Rig::new();
        rig.add_database(kind, "db", more);
        rig.settle().await;
        rig
    }

    fn add_database(&self, kind: Kind, name: &str, more: Value) {
        let version = match kind {
            Kind::Postgres => "17",
            Kind::MySQL => "8.4",
            Kind::Etcd => "3.5.16",
        };
        let mut spec = json!({"version": version, "storage": {"size": "1Gi"}});
        json_patch::merge(&mut spec, &more);
        self.apply(Subject::Database(kind), name, spec);
    }

    fn add_repository(&self) {
        self.apply(Subject::Repository, "main", json!({"volume": {"size": "1Gi"}}));
    }

    fn apply(&self, subject: Subject, name: &str, spec: Value) {
        let resource = subject.resource();
        self.merge(
            &resource.plural,
            name,
            json!({"apiVersion": resource.api_version, "kind": resource.kind, "spec": spec}),
        );
    }

    fn merge(&self, plural: &str, name: &str, change: Value) {
        self.server.state().merge(plural, name, change);
    }

    fn get(&self, plural: &str, name: &str) -> Option<Value> {
        self.server.state().get(plural, name).cloned()
    }

    /// Its status and its reason, and its message.
    fn condition(&self, subject: Subject, name: &str, condition: &str) -> (String, String) {
        let object = self.get(&subject.resource().plural, name).unwrap();
        let found = object["status"]["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .find(|one| one["type"] == condition)
            .unwrap();
        let [status, reason, message] =
            ["status", "reason", "message"].map(|field| found[field].as_str().unwrap());
        (format!("{status}:{reason}"), message.into())
    }

    async fn reconcile(&self, subject: Subject, name: &str) -> Round {
        self.operator.leadership.acquire().await;
        let round = subject.reconcile(&self.operator.context, &("shop".into(), name.into())).await;
        round.unwrap_or_else(|error| Round::default().after(Err(error)))
    }

    /// Looks at everything, and lets the cluster follow, until neither changes anything. A crash brings a new operator.
    async fn settle(&mut self) {
        for _ in 0..40 {
            let (before, accident) = {
                let state = self.server.state();
                (state.objects.clone(), state.accident)
            };
            for subject in Subject::served(&self.operator.context.install.settings.clone()) {
                let all = self.server.state().list(&subject.resource().plural);
                for object in all {
                    self.reconcile(subject, name_of(&object)).await;
                    if std::mem::take(&mut self.server.state().is_cut_off) {
                        self.operator = new_operator(&self.server);
                    }
                }
            }
            let mut state = self.server.state();
            cluster::advance(&mut state);
            let is_same = |(key, object): (&(String, String), &Value)| {
                key.0 == "leases" || before.get(key) == Some(object)
            };
            if state.objects.len() == before.len()
                && state.objects.iter().all(is_same)
                && state.accident == accident
            {
                return;
            }
        }
        panic!("it does not settle: {:#?}", self.server.state().writes());
    }

    /// Forgets the requests so far, and returns the writes among them.
    fn take_writes(&self) -> Vec<String> {
        let mut state = self.server.state();
        let writes = state.writes();
        state.requests.clear();
        writes
    }

    /// Runs the whole operator, with its watches and its queues, beside the `test`.
    async fn beside<T>(&self, test: impl Future<Output = T>) -> T {
        tokio::select! {
            result = test => result,
            ended = self.operator.lead() => panic!("the operator ended: {ended:?}"),
        }
    }
}

/// With a paused clock, time passes only once nothing else can happen.
async fn until_idle() {
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
}
