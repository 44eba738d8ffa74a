//! `holdfast status`.

use std::fmt::Write;
use std::io::{IsTerminal, Write as _};
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use holdfast_api::condition::{self, HEALTHY};
use holdfast_api::database::InstanceStatus;
use holdfast_api::{backup::archive, quantity};
use kube::ResourceExt;

use super::Format;
use super::measures::Measures;
use super::session::{Database, Session};

const WATCH_PACE: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Status {
    /// The database [default: list all]
    name: Option<String>,
    /// Show it again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

impl Status {
    pub async fn run(self, session: &Session) -> Result<()> {
        let redraws =
            self.watch && session.format == Format::Text && std::io::stdout().is_terminal();
        let (mut page, mut shown) = (self.render(session).await?, String::new());
        loop {
            if page != shown {
                let gap = if shown.is_empty() { "" } else { "\n" };
                write!(std::io::stdout(), "{}{page}", if redraws { CLEAR_SCREEN } else { gap })?;
                shown.clone_from(&page);
            }
            if !self.watch {
                return Ok(());
            }
            tokio::time::sleep(WATCH_PACE).await;
            // The API server's outage is when one most wants to go on watching.
            match self.render(session).await {
                Ok(next) => page = next,
                Err(error) => eprintln!("error: {}", super::explain(&error)),
            }
        }
    }

    async fn render(&self, session: &Session) -> Result<String> {
        if let Some(name) = &self.name {
            return render(session, session.format, &session.database(name).await?).await;
        }
        let databases = session.databases().await?;
        let mut text = "NAME\tKIND\tUP\tPRIMARY\tSTATE\n".to_owned();
        for Database { kind, object, status } in &databases {
            let (up, wanted) =
                (status.ready_instances.unwrap_or(0), &object.data["spec"]["instances"]);
            let state = condition::find(&status.conditions, HEALTHY)
                .map_or("New", |healthy| &healthy.reason);
            writeln!(
                text,
                "{}\t{kind}\t{up}/{wanted}\t{}\t{state}",
                object.name_any(),
                or_dash(&status.primary)
            )?;
        }
        if databases.is_empty() {
            text = format!("There is no database in the namespace {}.", session.namespace);
        }
        session
            .format
            .render(&databases.iter().map(|database| &database.object).collect::<Vec<_>>(), &text)
    }
}

pub async fn show(session: &Session, database: &Database) -> Result<()> {
    let page = render(session, session.format, database).await?;
    Ok(std::io::stdout().write_all(page.as_bytes())?)
}

pub async fn render(
    session: &Session,
    format: Format,
    Database { kind, object, status }: &Database,
) -> Result<String> {
    if format == Format::Json {
        return format.render(object, "");
    }
    let mut text = format!("{kind} {} in {}\n\n", object.name_any(), session.namespace);
    let title = kind.primary_title();
    writeln!(text, "{title}:\t{}", or_dash(&status.primary))?;
    writeln!(text, "Durability:\t{}", or_dash(&status.durability))?;
    writeln!(text, "Image:\t{}", or_dash(&status.image))?;
    if let Some(standby) = &status.standby {
        let time = standby.last_commit_at.as_ref().map(|time| time.0);
        let (source, position) = (one_line(&standby.source), or_dash(&standby.position));
        writeln!(
            text,
            "Standby of:\t{source}, at position {position}, last commit {}",
            or_dash(&time)
        )?;
    }
    if let Some(origin) = &status.origin {
        writeln!(text, "Origin:\t{}", one_line(&origin.to_string()))?;
    }
    if let Some(recovery) = status.recovery.as_ref().filter(|one| !one.windows.is_empty()) {
        let latest = &recovery.windows[recovery.windows.len() - 1..];
        writeln!(text, "Restorable:\t{}, from {}", archive::describe(latest), recovery.repository)?;
    }
    if let Some(progress) = &status.progress {
        writeln!(text, "Progress:\t{}: {}%", one_line(&progress.step), progress.percent)?;
    }
    status.notes.iter().try_for_each(|note| writeln!(text, "Note:\t{note}"))?;
    if status.observed_generation != object.metadata.generation {
        text += "\nThe operator has not seen the latest spec. If this lasts, check that it is running.\n";
    }
    text += "\nCONDITION\tSTATUS\tMESSAGE\n";
    for condition in &status.conditions {
        writeln!(
            text,
            "{}\t{}\t{}",
            condition.type_,
            condition.status,
            one_line(&condition.message)
        )?;
    }
    text += "\nINSTANCE\tREADY\tNODE\tLAG\tDISK\tCONNECTIONS\tSTATE\n";
    for line in join_all(status.instances.iter().map(|one| instance_line(session, one))).await {
        text += &line;
    }
    format.render(object, &text)
}

async fn instance_line(
    session: &Session,
    InstanceStatus { name, ready, state, node }: &InstanceStatus,
) -> String {
    let measures = match node {
        Some(_) => Measures::of(session, name).await,
        None => Measures(String::new()),
    };
    let volume = measures.get("volume_used_bytes").zip(measures.get("volume_capacity_bytes"));
    let columns = [
        Some(if *ready { "yes" } else { "no" }.to_owned()),
        node.clone(),
        measures.get("replication_lag_seconds").map(|lag| format!("{lag:.1} s")),
        volume.map(|(used, all)| {
            format!("{:.0}% of {}", 100.0 * used / all, quantity::display(all as u64))
        }),
        measures.get("connections").map(|count| count.to_string()),
    ];
    format!("{name}\t{}\t{}\n", columns.each_ref().map(or_dash).join("\t"), one_line(state))
}

pub fn or_dash(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

/// Messages quote servers and stores, whose text must not steer the terminal.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
