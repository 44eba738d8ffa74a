//! One binary: the operator, the agent in each database pod, and the command line.

mod cli;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use holdfast_agent::{drill, external, pooler, task_pod, upgrade_check};
use serde_json::from_str;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Runs databases on Kubernetes. Linked as `kubectl-holdfast`, it is also `kubectl holdfast`.
#[derive(Parser)]
#[command(name = "holdfast", version)]
struct Arguments {
    #[command(flatten)]
    global: cli::Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Cli(cli::Command),
    /// Run the controllers. `holdfast install` deploys this
    #[command(hide = true)]
    Operator(holdfast_operator::Options),
    /// What runs in the pods that the operator creates
    #[command(hide = true, subcommand)]
    Agent(Agent),
}

#[derive(Subcommand)]
enum Agent {
    /// Supervise one instance of a database
    Run(holdfast_agent::Options),
    /// Supervise one PgBouncer
    Pool(pooler::Options),
    /// Copy this binary into a pod's shared volume
    Copy { target: PathBuf },
    /// Serve this pod's volume as a repository
    ServeRepository,
    /// Try the repository that this JSON describes
    CheckRepository { location: String },
    /// Plan the restore that a query asks of a repository, both as JSON
    Search { location: String, query: Vec<String> },
    /// Back up an etcd that Holdfast does not run
    BackUpExternal { location: String, task: Vec<String> },
    /// Store a plain snapshot of an etcd
    Export { location: String, task: Vec<String> },
    /// Remove what has expired from a repository, or one backup
    Prune { location: String, pruning: Vec<String> },
    /// Restore a backup onto this pod's volume, and check it
    Drill { location: String, task: Vec<String> },
    /// Load the dump on standard input into this pod's server
    Load(cli::load::InPod),
    /// Read every file on this pod's volume
    ReadVolume { no_location: String },
    /// Copy this image's PostgreSQL into a pod's shared volume
    CopyServer,
    /// Try a major upgrade on a database's schema
    CheckUpgrade { no_location: String, task: Vec<String> },
}

fn main() -> ExitCode {
    resolve_names_without_modules();
    tune_allocator();
    holdfast_net::install_crypto();
    let arguments = Arguments::parse();
    let is_in_pod = matches!(arguments.command, Command::Agent(_));
    if is_in_pod {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            task_pod::leave_last_words(&panic.to_string());
            report(panic);
        }));
    }
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output has seen enough.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let why = cli::explain(&error);
            if is_in_pod {
                task_pod::leave_last_words(&why);
            }
            eprintln!("error: {why}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { global, command }: Arguments) -> Result<()> {
    if !matches!(command, Command::Cli(_)) {
        // That client warns with the whole of an answer that it cannot decode, be it a Secret.
        let wanted = Targets::new()
            .with_default(Level::INFO)
            .with_target("kube_client::client", Level::ERROR);
        tracing_subscriber::fmt()
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .with_target(false)
            .finish()
            .with(wanted)
            .init();
    }
    let namespace = global.namespace.clone().context("--namespace is required");
    match command {
        Command::Cli(command) => block_on(cli::run(global, command)),
        Command::Operator(options) => block_on(holdfast_operator::run(options)),
        Command::Agent(Agent::Run(options)) => holdfast_agent::run(options),
        Command::Agent(Agent::Pool(options)) => pooler::run(options),
        Command::Agent(Agent::Copy { target }) => {
            let partial = target.with_extension("partial");
            std::fs::copy(std::env::current_exe()?, &partial)?;
            Ok(std::fs::rename(partial, target)?)
        }
        Command::Agent(Agent::ServeRepository) => block_on(task_pod::serve()),
        Command::Agent(Agent::CheckRepository { location }) => {
            block_on(task_pod::check(&from_str(&location)?, &namespace?))
        }
        Command::Agent(Agent::Search { location, query }) => {
            block_on(holdfast_agent::bootstrap::search::run(
                &from_str(&location)?,
                &namespace?,
                from_str(&query.concat())?,
            ))
        }
        Command::Agent(Agent::BackUpExternal { location, task }) => block_on(external::back_up(
            &from_str(&location)?,
            &namespace?,
            from_str(&task.concat())?,
        )),
        Command::Agent(Agent::Export { location, task }) => block_on(external::export(
            &from_str(&location)?,
            &namespace?,
            from_str(&task.concat())?,
        )),
        Command::Agent(Agent::Prune { location, pruning }) => block_on(task_pod::prune(
            &from_str(&location)?,
            &namespace?,
            &from_str(&pruning.concat())?,
        )),
        Command::Agent(Agent::Load(load)) => block_on(load.run()),
        Command::Agent(Agent::ReadVolume { .. }) => drill::read_volume(),
        Command::Agent(Agent::CopyServer) => block_on(holdfast_engine::copy_server()),
        Command::Agent(Agent::CheckUpgrade { task, .. }) => {
            upgrade_check::run(from_str(&task.concat())?)
        }
        Command::Agent(Agent::Drill { location, task }) => {
            drill::run(from_str(&location)?, namespace?, from_str(&task.concat())?)
        }
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// A static glibc crashes when an image's `nsswitch.conf` makes it load that image's modules.
fn resolve_names_without_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    #[allow(unsafe_code)]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both are valid C strings, and no other thread exists yet.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}

/// Left alone, glibc keeps a backup's buffers for each thread that had one, out of the database's
/// limit. Fresh pages for each buffer would slow a backup, so all share one heap, which is trimmed.
fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    {
        use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, malloc_trim, mallopt};
        for (option, value) in
            [(M_ARENA_MAX, 1), (M_MMAP_THRESHOLD, 16 << 20), (M_TRIM_THRESHOLD, 64 << 20)]
        {
            // SAFETY: it takes no pointer, and no other thread exists yet.
            unsafe { mallopt(option, value) };
        }
        std::thread::spawn(|| {
            loop {
                std::thread::sleep(std::time::Duration::from_secs(10));
                // SAFETY: it takes no pointer, and locks the heap itself.
                unsafe { malloc_trim(0) };
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn every_command_in_the_docs_is_understood() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
        let mut count = 0;
        for page in pages.chain([root.join("README.md")]) {
            let text = std::fs::read_to_string(&page).unwrap().replace("\\\n", " ");
            let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
            let commands = blocks.flat_map(|block| block.split(['\n', '|'])).map(str::trim);
            for command in commands.filter(|command| command.starts_with("holdfast ")) {
                // Brackets mark what may be left out.
                let words = shlex::split(&command.replace(['[', ']'], "")).unwrap();
                if let Err(error) = Arguments::try_parse_from(words) {
                    panic!("{}: {command}\n{error}", page.display());
                }
                count += 1;
            }
        }
        assert!(count > 30, "{count}");
    }
}
