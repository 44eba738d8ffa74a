//! The check of a major upgrade, in a pod of its own on the new image.

use std::path::Path;

use anyhow::Result;
use holdfast_api::names::path;
use holdfast_api::protocol::upgrade::UpgradeCheck;
use holdfast_engine::Home;
use holdfast_net::Keyring;
use parking_lot::Mutex;

use crate::{init, task_pod};

/// Call it on the process's main thread.
pub fn run(task: UpgradeCheck) -> Result<()> {
    init::run_and_reap(async move || {
        let home = Home {
            volume: path::VOLUME.into(),
            run: path::RUN.into(),
            keys: Mutex::new(Keyring::from_mount(Path::new(path::TLS))?),
            memory: None,
            version: task.to.to_string(),
            site: None,
        };
        task_pod::answer(holdfast_engine::check_upgrade(home, task).await)
    })
}
