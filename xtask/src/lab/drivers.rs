//! Real applications' drivers, which the long tail runs through a failover.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{cache_dir, packages};
use crate::cargo;
use crate::shell::Run;

const DEBIAN: [&str; 2] = ["default-jdk-headless", "maven"];
const PIP: [&str; 3] = ["psycopg==3.3.11", "psycopg-binary==3.3.11", "psycopg-pool==3.3.4"];
const NPM: [&str; 2] = ["pg@8.23.1", "mysql2@3.27.0"];
const MAVEN: [&str; 4] = [
    "com.mysql:mysql-connector-j:9.7.0",
    "com.zaxxer:HikariCP:7.0.2",
    "org.postgresql:postgresql:42.7.8",
    "org.slf4j:slf4j-api:2.0.17",
];

/// They go beside the lab's own Python and Node.
fn folder() -> PathBuf {
    cache_dir().join("tools")
}

fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", super::search_path()).env("CLASSPATH", folder().join("jars/*"));
    command.env("NODE_PATH", folder().join("lib/node_modules"));
    command
}

/// Runs one of the programs in `tests/drivers`.
pub fn run(file: &str) -> Command {
    let mut command = program(match file.rsplit('.').next() {
        Some("py") => "python",
        Some("js") => "node",
        _ => "java",
    });
    command.arg(cargo::workspace().join("tests/drivers").join(file));
    command
}

pub fn install() -> Result<()> {
    let (folder, wanted) = (folder(), [&PIP[..], &NPM, &MAVEN].concat().join(", "));
    let stamp = folder.join("drivers");
    packages::from_debian(&DEBIAN)?;
    if std::fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    eprintln!("lab: installing {wanted}");
    program("pip").arg("install").args(PIP).run()?;
    program("npm")
        .args(["install", "--global", "--ignore-scripts", "--prefix"])
        .arg(&folder)
        .args(NPM)
        .run()?;
    for artifact in MAVEN {
        let into = format!("-DoutputDirectory={}/jars", folder.display());
        program("mvn")
            .args(["-q", "dependency:copy", &format!("-Dartifact={artifact}"), &into])
            .run()?;
    }
    Ok(std::fs::write(stamp, wanted)?)
}
