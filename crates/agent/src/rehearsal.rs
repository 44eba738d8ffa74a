//! The check of a major upgrade, in a pod of its own on the new image.

use std::path::Path;

use anyhow::Result;
use holdfast_api::names::path;
use holdfast_api::upgrade::Rehearsal;
use holdfast_engine::Home;
use holdfast_net::Keyring;
use parking_lot::Mutex;

use crate::{errands, init};

/// Call it on the process's main thread.
pub fn run(task: Rehearsal) -> Result<()> {
    init::run_and_reap(async move || {
        let home = Home {
            volume: path::VOLUME.into(),
            run: path::RUN.into(),
            keys: Mutex::new(Keyring::from_mount(Path::new(path::TLS))?),
            memory: None,
            version: task.to.to_string(),
            site: None,
        };
        errands::answer(holdfast_engine::rehearse(home, task).await)
    })
}
