//! `cargo xtask`: the lab, the tests, the demo, the image, fuzzing and the benchmarks.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use xtask::lab::{self, Host, Node};
use xtask::shell::{Run, xtask_as_root};
use xtask::test::Tier;
use xtask::{cargo, fuzz, oci, released};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start the lab, and take a database through a drill, a dropped table and a failover
    Demo,
    /// Start the lab, and run the unit tests and the end-to-end tests
    Test {
        /// Add the long tail of faults. Without a filter, all of it runs on a release build
        #[arg(long)]
        all: bool,
        /// Run only what needs no lab and no root: pure tests, the model checker and the simulation
        #[arg(long, conflicts_with = "all")]
        unit: bool,
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Start the lab with a release build, and run a benchmark or a soak on it
    Bench {
        /// The benchmark's name and options; `help` lists them. `sim` is the simulation, and needs no lab
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run each parser under libFuzzer, which needs a C++ compiler
    Fuzz {
        /// How long to spend on each
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Write the operator's image as an OCI archive
    Image {
        /// The image's name
        #[arg(long, default_value = concat!("localhost/holdfast:", env!("CARGO_PKG_VERSION")))]
        tag: String,
        #[arg(long, default_value = "target/holdfast-image.tar")]
        output: PathBuf,
    },
    /// A three-node Kubernetes cluster on this machine
    #[command(subcommand)]
    Lab(Lab),
}

#[derive(Subcommand)]
enum Lab {
    /// Start whatever is not running, and install the current build
    Up {
        /// Install an optimised build, and the images that benchmarks compare it with
        #[arg(long)]
        bench: bool,
    },
    /// Install the database drivers that the long tail runs
    Drivers,
    /// Remove the cluster and its data
    Down,
    /// Pull a node's network cable
    Cut { node: Node },
    /// Put a node's cable back
    Heal { node: Node },
    /// Cut a node's power, or kill the API server
    Stop {
        /// n1, n2, n3 or apiserver
        #[arg(value_parser = parse_target)]
        target: Target,
    },
    /// Start a node or the API server again
    Start {
        /// n1, n2, n3 or apiserver
        #[arg(value_parser = parse_target)]
        target: Target,
    },
    /// Run a program on the cluster's network, with its DNS, kubectl and holdfast
    Exec {
        /// Use this node's network
        #[arg(long)]
        node: Option<Node>,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        program: Vec<OsString>,
    },
    /// The part of `up` that needs root
    #[command(hide = true)]
    Install {
        holdfast: PathBuf,
        storage: PathBuf,
        #[arg(long)]
        peers: bool,
    },
    /// The root process of a node, or of the hub
    #[command(hide = true)]
    Boot { node: Option<Node> },
}

#[derive(Clone)]
enum Target {
    Node(Node),
    ApiServer,
}

/// What the lab runs.
#[derive(Clone, Copy, PartialEq)]
enum Build {
    Quick,
    /// The same, with the image of Patroni and pgBackRest, which the long tail needs.
    Complete,
    /// With that image too.
    Release,
}

fn parse_target(name: &str) -> Result<Target> {
    if name == "apiserver" { Ok(Target::ApiServer) } else { name.parse().map(Target::Node) }
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo => run_on_lab("demo", &[], Build::Quick)?,
        Task::Bench { arguments } if arguments[0] == "sim" => {
            let [program] = cargo::build(["sim"], true)?;
            std::process::Command::new(program).args(&arguments[1..]).show()?;
        }
        Task::Bench { arguments } => {
            if arguments[0] == "scale" {
                released::build()?;
            }
            run_on_lab("bench", &arguments, Build::Release)?;
        }
        Task::Test { unit: true, filters, .. } => xtask::test::run(Tier::Unit, &filters)?,
        Task::Test { all, filters, .. } => test(all, &filters)?,
        Task::Fuzz { seconds, filter } => fuzz::run(&filter.unwrap_or_default(), seconds)?,
        Task::Image { tag, output } => {
            let parts = tag.rsplit_once(':').filter(|(_, version)| !version.contains('/'));
            let (repository, version) = parts.context("--tag must look like NAME:VERSION")?;
            let [binary] = cargo::build(["holdfast"], true)?;
            oci::write_operator_image(&binary, repository, version, &output)?;
            println!("Wrote {tag} to {}", output.display());
        }
        Task::Lab(task) => return run_lab(task),
    }
    Ok(ExitCode::SUCCESS)
}

fn run_lab(task: Lab) -> Result<ExitCode> {
    let exit_code = |status: std::process::ExitStatus| {
        ExitCode::from(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1))
    };
    match task {
        Lab::Drivers => lab::drivers::install()?,
        Lab::Up { bench } => up(if bench { Build::Release } else { Build::Quick })?,
        _ if !nix::unistd::geteuid().is_root() => {
            return Ok(exit_code(xtask_as_root()?.args(std::env::args_os().skip(1)).status()?));
        }
        Lab::Install { holdfast, storage, peers } => lab::up(&holdfast, &storage, peers)?,
        Lab::Down => lab::down()?,
        Lab::Cut { node } => lab::network::cut(node)?,
        Lab::Heal { node } => lab::network::heal(node)?,
        Lab::Stop { target: Target::Node(node) } => lab::power_off(node)?,
        Lab::Start { target: Target::Node(node) } => lab::power_on(node)?,
        Lab::Stop { target: Target::ApiServer } => lab::stop_api_server()?,
        Lab::Start { target: Target::ApiServer } => lab::start_api_server()?,
        Lab::Exec { node, program } => {
            return lab::exec::run(node.map_or(Host::Hub, Host::Node), &program).map(exit_code);
        }
        Lab::Boot { node } => node.map_or(Host::Hub, Host::Node).boot()?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Builds as the caller, so that root owns nothing in the checkout.
fn up(build: Build) -> Result<()> {
    let [mut holdfast, storage] = cargo::build(["holdfast", "lab-storage"], false)?;
    if build == Build::Release {
        [holdfast] = cargo::build(["holdfast"], true)?;
    }
    xtask_as_root()?
        .args(["lab", "install"])
        .args([holdfast, storage])
        .args((build != Build::Quick).then_some("--peers"))
        .show()
}

fn run_on_lab(program: &str, arguments: &[OsString], build: Build) -> Result<()> {
    up(build)?;
    let [program] = cargo::build([program], false)?;
    xtask_as_root()?.args(["lab", "exec", "--"]).arg(program).args(arguments).show()
}

fn test(all: bool, filters: &[String]) -> Result<()> {
    // An unoptimised operator costs so many tests more than the build does.
    up(match (all, filters) {
        (true, []) => Build::Release,
        (true, _) => Build::Complete,
        (false, _) => Build::Quick,
    })?;
    xtask::test::run(if all { Tier::All } else { Tier::Lab }, filters)
}
