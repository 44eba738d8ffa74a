//! Running the test programs: those that need no lab as the caller, and the others on the lab's network.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, xtask_as_root};
use crate::{cargo, released};

const END_TO_END: &str = "e2e";
/// The module of the tests that need the last release, which takes minutes to build.
const FROM_THE_RELEASE: &str = "::released::";
const WITH_DRIVERS: &str = "drivers::long_tail::";
/// More than there are end-to-end tests, which take their turns by themselves.
const EVERY_TEST: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Tier {
    /// Pure tests, the model checker and the simulation.
    Unit,
    /// Those, and each feature once on the lab.
    Lab,
    /// Those, and the modules named `long_tail`.
    All,
}

pub fn run(tier: Tier, filters: &[String]) -> Result<()> {
    let mut build = cargo::command();
    build.args(["test", "--locked", "--workspace", "--tests", "--no-run"]);
    let mut programs = cargo::messages(build)?;
    programs.retain(|one| one["profile"]["test"] == true && one["executable"].is_string());
    programs.retain(|one| tier != Tier::Unit || one["target"]["name"] != END_TO_END);
    // The quick ones first.
    programs
        .sort_by_key(|one| (one["target"]["name"] == END_TO_END, one["executable"].to_string()));

    let mut failed = Vec::new();
    for program in &programs {
        let [name, executable, manifest] =
            [&program["target"]["name"], &program["executable"], &program["manifest_path"]]
                .map(|text| text.as_str().unwrap_or_default());
        let mut command = Command::new(executable);
        if name == END_TO_END {
            let chosen = command.arg("--list").args(filters).read()?;
            if tier == Tier::All && chosen.contains(FROM_THE_RELEASE) {
                released::build()?;
            }
            if tier == Tier::All && chosen.contains(WITH_DRIVERS) {
                xtask_as_root()?.args(["lab", "drivers"]).run()?;
            }
            command = xtask_as_root()?;
            command.args([
                "lab",
                "exec",
                "--",
                executable,
                &format!("--test-threads={EVERY_TEST}"),
            ]);
        }
        command.current_dir(Path::new(manifest).parent().context("a test has no package")?);
        command.args(filters);
        if tier == Tier::Unit {
            command.args(["--skip", "standard_tools::"]);
        }
        if tier != Tier::All {
            command.args(["--skip", "long_tail::"]);
        }
        println!("Testing {name}");
        if !passes(command)? {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "tests failed in {}", failed.join(", "));
    Ok(())
}

fn passes(mut program: Command) -> Result<bool> {
    let mut child = program.stdout(Stdio::piped()).spawn().context("cannot start a test")?;
    for line in BufReader::new(child.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        // That would be said of every test that waits for its turn.
        if !line.ends_with("has been running for over 60 seconds") {
            println!("{line}");
        }
    }
    Ok(child.wait()?.success())
}
