//! `holdfast connect`.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use holdfast_api::condition::READY;
use holdfast_api::names::CONTAINER;
use holdfast_engine::Topology;

use super::session::{Database, Session};
use super::{Format, Global};

pub const NO_KUBECTL: &str = "this command runs kubectl: install it and put it on the PATH";

#[derive(clap::Args)]
pub struct Connect {
    /// The database
    name: String,
    /// Sign in as the superuser, in place of `app`
    #[arg(long)]
    superuser: bool,
    /// The database inside the server [default: app]
    #[arg(long)]
    database: Option<String>,
    /// Connect to this pod, in place of the primary
    #[arg(long, value_name = "POD")]
    instance: Option<String>,
    /// Passed to the client, such as `-- -c "SELECT 1"`, for mysql `-- -e "SELECT 1"`, or for etcdctl `-- get KEY`
    #[arg(last = true)]
    arguments: Vec<String>,
}

impl Connect {
    pub async fn run(self, session: &Session, global: &Global) -> Result<()> {
        ensure!(
            session.format == Format::Text,
            "the client prints in its own format: leave out --output"
        );
        let database = session.database(&self.name).await?;
        let pod = match &self.instance {
            Some(pod) => {
                let known = database
                    .status
                    .instances
                    .iter()
                    .map(|instance| &instance.name)
                    .find(|name| *name == pod);
                known.with_context(|| {
                    format!("{pod} is no instance of {0}: see `holdfast status {0}`", self.name)
                })?
            }
            None => primary(&self.name, &database)?,
        };
        let client = match holdfast_engine::engine(database.kind).topology() {
            Topology::Primary(engine) => {
                let user = if self.superuser { engine.superuser() } else { "app" };
                engine.client(user, self.database.as_deref().unwrap_or("app"))
            }
            Topology::Raft(engine) => {
                ensure!(
                    !self.superuser && self.database.is_none(),
                    "etcd has no logins or databases: leave out --superuser and --database"
                );
                engine.client()
            }
        };

        let mut kubectl = exec_in(pod, session, global);
        if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
            kubectl.arg("--tty");
        }
        let failure = kubectl.arg("--").args(client).args(self.arguments).exec();
        Err(failure).context(NO_KUBECTL)
    }
}

pub fn primary<'a>(name: &str, database: &'a Database) -> Result<&'a String> {
    let why = database.why_not(READY).unwrap_or_default();
    database.status.primary.as_ref().with_context(|| format!("{name} has no primary: {why}"))
}

/// The start of a `kubectl exec` in an instance's container, with its input open.
pub fn exec_in(pod: &str, session: &Session, global: &Global) -> Command {
    let mut kubectl = Command::new("kubectl");
    kubectl.args(global.context.iter().map(|context| format!("--context={context}")));
    if let Some(file) = &global.kubeconfig {
        kubectl.arg("--kubeconfig").arg(file);
    }
    kubectl.args([
        "exec",
        "--namespace",
        &session.namespace,
        pod,
        "--container",
        CONTAINER,
        "--stdin",
    ]);
    kubectl
}
