//! A volume, as its agent uses it.

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use holdfast_agent::VolumeState;
use holdfast_agent::environment::Storage;
use holdfast_engine::files::Room;

use super::Port;
use crate::judge::Culprit;

/// An agent that asks first still acts on news of this age, if it is not paused.
const LATEST_NEWS: Duration = Duration::from_millis(500);
const CAPACITY: u64 = 1 << 30;

#[async_trait]
impl Storage for Port {
    async fn read_state(&self) -> Result<Option<Vec<u8>>> {
        let stored = self.on_disk(|state, pod| state.volumes[state.pods[pod].volume].state.clone());
        Ok(stored.await.as_ref().map(serde_json::to_vec).transpose()?)
    }

    async fn write_state(&self, json: Vec<u8>) -> Result<()> {
        let saved: VolumeState = serde_json::from_slice(&json)?;
        let begun_at = self.sim.lock().now;
        self.step(1..15).await;
        ensure!(!self.has_failed().await, "input/output error");
        self.on_disk(|state, pod| {
            let (volume, content) = (state.pods[pod].volume, saved.content);
            let before = state.volumes[volume].state.replace(saved);
            if before.is_some_and(|before| before.content != content) {
                tracing::info!("volume {volume} is {content:?}");
                state.count_copies(
                    state.blame(Culprit::Agent, begun_at.saturating_sub(LATEST_NEWS)),
                );
            }
        })
        .await;
        self.step(0..2).await;
        Ok(())
    }

    async fn has_data(&self) -> bool {
        self.on_disk(|state, pod| state.data(pod).is_some()).await
    }

    async fn remove_data(&self) -> Result<()> {
        self.step(5..200).await;
        self.on_disk(|state, pod| {
            let volume = state.pods[pod].volume;
            state.volumes[volume].data = None;
            state.count_copies(Culprit::Agent);
        })
        .await;
        Ok(())
    }

    async fn has_failed(&self) -> bool {
        self.on_disk(|state, pod| state.volumes[state.pods[pod].volume].failed).await
    }

    async fn room(&self) -> Result<Room> {
        let is_full = self.with(|state, pod| state.disk_is_full(pod)).await;
        Ok(Room { capacity: CAPACITY, free: if is_full { 0 } else { CAPACITY / 2 } })
    }
}
