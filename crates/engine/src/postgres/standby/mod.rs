//! A server that follows a source outside the database, until it is promoted.

mod source;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use holdfast_api::database::standby::Remote;
use holdfast_api::protocol::record::{Ordinal, Position};
use holdfast_api::protocol::upgrade::Needs;
use holdfast_net::INTERNAL_NAME;
use holdfast_plan::recovery::History;
use holdfast_repo::store::Keys;
use jiff::Timestamp;

use super::config::{self, Duty};
use super::control::Control;
use super::instance::{Instance, STANDBY_SIGNAL};
use super::{SUPERUSER, needs, primary, replica, tablespaces};
use crate::{Link, Recovered, Server, Standby, StandbyState, files};

pub struct PostgresStandby<'a>(pub(super) &'a Instance);

#[async_trait]
impl Standby for PostgresStandby<'_> {
    fn link_to_server(&self, remote: &Remote, slot: Option<&str>, secret: &Keys) -> Result<Link> {
        Link::outside(&self.0.home.run, remote, slot, secret)
    }

    fn link_to_leader(&self, address: IpAddr, own: Ordinal) -> Link {
        let host = self.0.config.lock().primary_host.clone();
        let certified = config::certified(&host, SUPERUSER, &self.0.home.run, config::KEY_FILE);
        let connection = format!("{certified} hostaddr={address} application_name=standby_{own}");
        Link { connection, slot: Some(config::slot(own)) }
    }

    async fn check_needs(&self, needs: &Needs) -> Result<()> {
        needs::check(self.0, needs).await
    }

    async fn check_copy(&self) -> Result<()> {
        self.check_needs(&needs::of(&self.0.local_connection()).await?).await
    }

    async fn copy_server(&self, link: &Link) -> Result<()> {
        let settings = link.check(self.0).await?;
        link.ensure_slot().await?;
        let locations = tablespaces::ask(&link.connection).await?;
        replica::copy(self.0, &link.connection, link.slot.as_deref(), locations).await?;
        // The source's own file may name programs, folders and servers that are not here.
        let file = self.0.data.join("postgresql.conf");
        if file.exists() {
            std::fs::rename(&file, self.0.data.join("postgresql.conf.source"))?;
        }
        let lines =
            settings.iter().map(|(name, value)| format!("{name} = {}\n", config::quote(value)));
        files::replace_durably(&file, lines.collect::<String>())
    }

    async fn copy_leader(&self, link: &Link) -> Result<()> {
        // Only a Holdfast's data has this role. With no list, each goes to the folder that it has there.
        let asked = tablespaces::ask(&format!("{} user={INTERNAL_NAME}", link.connection)).await;
        replica::copy(self.0, &link.connection, link.slot.as_deref(), asked.unwrap_or_default())
            .await
    }

    async fn follow(&self, link: Option<&Link>) -> Result<()> {
        let duty = Duty::Standby(link.cloned());
        match self.0.is_running() {
            true => self.0.change(|config| config.duty = duty).await.map(drop),
            false => replica::start(self.0, duty, &[]).await,
        }
    }

    async fn standing(&self) -> Result<StandbyState> {
        let query = "SELECT system_identifier, greatest(r.received_tli, c.timeline_id, m.min_recovery_end_timeline),
                            (pg_last_wal_replay_lsn() - '0/0')::int8,
                            (greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) - '0/0')::int8,
                            coalesce(r.status = 'streaming', false), coalesce(r.latest_end_lsn - '0/0', 0)::int8,
                            floor(extract(epoch FROM pg_last_xact_replay_timestamp()))::int8
                     FROM pg_control_system(), pg_control_checkpoint() c, pg_control_recovery() m, pg_stat_get_wal_receiver() r";
        let row = self.0.session().await?.query_typed_one(query, &[]).await?;
        let number = |at: usize| row.try_get::<_, i64>(at).map(i64::cast_unsigned);
        let epoch = row.try_get::<_, i32>(1)?.cast_unsigned().into();
        Ok(StandbyState {
            system: number(0)?,
            replayed: Position { epoch, offset: number(2)? },
            received: number(3)?,
            receiving: row.try_get(4)?,
            source_end: number(5)?,
            last_commit_at: row
                .try_get::<_, Option<i64>>(6)?
                .map(Timestamp::from_second)
                .transpose()?,
        })
    }

    async fn sorted_otherwise(&self) -> Option<String> {
        needs::sorted_otherwise(self.0).await
    }

    fn complaint(&self) -> Option<String> {
        self.0.last_words()
    }

    async fn durable_end(&self) -> Result<Position> {
        replica::durable_end(self.0, None).await
    }

    async fn append(
        &self,
        history: &History,
        end: Position,
        offset: u64,
        content: Vec<u8>,
    ) -> Result<Position> {
        let (wal, history) = (self.0.wal().await?, history.clone());
        files::blocking(move || {
            wal.write_history(&history, end.epoch)?;
            wal.append(&history, offset, &content)?;
            let offset = offset + content.len() as u64;
            Ok(Position { epoch: history.writer_before(offset), offset })
        })
        .await
    }

    fn is_promoted(&self) -> bool {
        !self.0.data.join(STANDBY_SIGNAL).exists()
    }

    async fn promote(&self, is_clone: bool) -> Result<(Recovered, bool)> {
        let instance = self.0;
        // No client that is reading may find itself able to write.
        instance.stop(Duration::MAX).await;
        let Control { timeline, redo, wal, capacities, in_recovery, .. } =
            Control::read(instance).await?;
        // The server removes this before it begins the new timeline, and may have died in between.
        if in_recovery {
            files::replace_durably(&instance.data.join(STANDBY_SIGNAL), "")?;
        }
        let shutdown = wal.end_of_shutdown(Position { epoch: timeline, offset: redo })?;
        instance.change(|config| (config.duty, config.floors) = (Duty::Sealed, capacities)).await?;
        instance.start(&["--listen_addresses=", "--max_logical_replication_workers=0"]).await?;
        primary::leave_recovery(instance).await?;
        let role = format!(
            "DO $$ BEGIN CREATE ROLE {INTERNAL_NAME}; EXCEPTION WHEN duplicate_object THEN END $$;
             ALTER ROLE {INTERNAL_NAME} SUPERUSER REPLICATION LOGIN PASSWORD NULL"
        );
        instance.session().await?.batch_execute(&role).await?;
        let paused =
            if is_clone { super::recovery::disable_subscriptions(instance).await? } else { None };
        instance.stop(Duration::MAX).await;

        let Control { shut_down, timeline, .. } = Control::read(instance).await?;
        ensure!(shut_down, "the server did not stop cleanly after its promotion");
        let fork = wal.history(timeline)?.pop().context("the promotion began no timeline")?;
        let end = Position { epoch: timeline, ..fork };
        Ok((Recovered { end, paused }, shutdown == Some(fork.offset)))
    }

    async fn identify(&self, link: &Link) -> Result<(u64, u64)> {
        link.identify().await
    }

    async fn ensure_slot(&self, link: &Link) -> Result<()> {
        link.ensure_slot().await
    }

    async fn drop_slot(&self, link: &Link) -> Result<()> {
        link.drop_slot().await
    }
}
