//! Restoring a database in place, and undoing that.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use holdfast_api::backup::restore::RestoreSpec;
use holdfast_api::backup::{Phase, Target};
use holdfast_api::condition::{self, COMPLETED};
use holdfast_api::names::Names;
use holdfast_api::protocol::RecordMap;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PostParams;

use super::Restore;
use crate::cli::session::{self, Session};
use crate::cli::status::one_line;
use crate::cli::wait::{self, Check};

impl Restore {
    pub(super) async fn in_place(self, session: &Session) -> Result<()> {
        let database = session.database(&self.database).await?;
        let spec = RestoreSpec {
            target: Target::new(database.kind, &self.database),
            choice: self.choice(Some(&database).filter(|_| self.selection.source.is_none()))?,
            undo: match self.undo.clone() {
                Some(None) => Some(last_restore(session, &self.database).await?),
                other => other.flatten(),
            },
        };
        let mut restore = holdfast_api::Restore::new("", spec);
        restore.metadata = session::named_or_dated(None, &self.database);
        if self.dry_run {
            return session.format.print(&restore, &serde_saphyr::to_string(&restore)?);
        }

        let restore = session.api().create(&PostParams::default(), &restore).await?;
        match self.no_wait {
            true => {
                session.format.print(&restore, &format!("Restore {} created.", restore.name_any()))
            }
            false => follow(session, &restore.name_any(), self.timeout).await,
        }
    }
}

/// Waits for a Restore that has just been created.
pub async fn follow(session: &Session, name: &str, timeout: Duration) -> Result<()> {
    eprintln!(
        "Restore {name} created. It goes on without this command; deleting it before the switch cancels it."
    );
    let restores = session.api::<holdfast_api::Restore>();
    let outcome = wait::until(timeout, async || {
        let restore = restores.get(name).await?;
        let status = restore.status.clone().unwrap_or_default();
        let message = condition::find(&status.conditions, COMPLETED)
            .map_or("waiting for the operator", |one| &one.message);
        Ok(match status.phase {
            Phase::Completed => {
                let origin =
                    status.origin.map_or(String::new(), |origin| format!("Its data: {origin}.\n"));
                Check::Done((restore, format!("{origin}{message}")))
            }
            Phase::Failed => bail!("the Restore {name} failed: {}", one_line(message)),
            _ => Check::unfinished(message, status.progress),
        })
    });
    let (restore, text) = outcome.await?;
    session.format.print(&restore, &text)
}

async fn last_restore(session: &Session, database: &str) -> Result<String> {
    let map = session.api::<ConfigMap>().get_opt(&Names(database).record()).await?;
    let kept = map.as_ref().map(RecordMap::read).unwrap_or_default().kept;
    let last = kept.into_iter().max_by_key(|kept| kept.record.generation);
    Ok(last
        .with_context(|| {
            format!("{database} has not been restored in place, so there is nothing to undo")
        })?
        .replaced_by)
}
