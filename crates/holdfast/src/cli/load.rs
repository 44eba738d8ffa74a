//! `holdfast load`, and its other half in the primary's pod. The dump travels as one frame of zstd,
//! so the pod can tell its end from a broken connection.

use std::fs::File;
use std::io::{BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use holdfast_api::database::{Kind, Progress};
use holdfast_api::names::path;
use holdfast_api::quantity;
use holdfast_engine::load::{Adaptations, Loaded};
use holdfast_engine::{Relational, Topology, files};
use indicatif::ProgressBar;
use serde_json::json;

use super::connect::{NO_KUBECTL, exec_in, primary};
use super::session::Session;
use super::wait::{self, Check};
use super::{Format, Global, explain};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Load {
    /// The database
    name: String,
    /// The dump, or - for standard input. It may be compressed with gzip, zstd, xz or bzip2
    file: PathBuf,
    /// The database inside the server, for a dump that names none
    #[arg(long, default_value = "app")]
    database: String,
}

fn relational(kind: Kind) -> Result<&'static dyn Relational> {
    match holdfast_engine::engine(kind).topology() {
        Topology::Primary(engine) => Ok(engine),
        Topology::Raft(_) => bail!("{kind} has no dumps: restore a snapshot with spec.restore"),
    }
}

impl Load {
    pub async fn run(self, session: &Session, global: &Global) -> Result<()> {
        let (source, size) = self.open()?;
        let database = session.database(&self.name).await?;
        relational(database.kind)?;
        let mut kubectl = exec_in(primary(&self.name, &database)?, session, global);
        kubectl.args(["--", &format!("{}/holdfast", path::PROGRAMS), "agent", "load"]);
        kubectl.args([
            format!("--kind={}", json!(database.kind)),
            format!("--database={}", self.database),
        ]);

        let read = ProgressBar::hidden();
        let dump = decoded(read.wrap_read(source)).with_context(|| self.unreadable())?;
        kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = kubectl.spawn().context(NO_KUBECTL)?;
        let input = child.stdin.take().context("kubectl has no input")?;
        // A pipe that is silent must not keep the pod's error from being told.
        let (tell_damage, damage) = std::sync::mpsc::channel();
        std::thread::spawn(move || send(dump, input, |error| drop(tell_damage.send(error))));
        let output = tokio::select! {
            output = files::blocking(move || Ok(child.wait_with_output()?)) => output,
            failed = wait::until(Duration::MAX, async || Ok(progress(read.position(), size))) => failed,
        }?;

        let Ok(Loaded { adapted, error, has_begun }) = serde_json::from_slice(&output.stdout)
        else {
            let why = String::from_utf8_lossy(&output.stderr);
            ensure!(
                !why.contains("unrecognized subcommand"),
                "the pods of {0} are older than this command: run `holdfast restart {0}`",
                self.name
            );
            bail!("the load was cut off, and a part of the dump may be loaded: {}", why.trim());
        };
        let outcome = if error.is_none() {
            format!("Loaded the dump into {}.", self.name)
        } else {
            String::new()
        };
        let text =
            adapted.iter().chain([&outcome]).map(|line| format!("{line}\n")).collect::<String>();
        if error.is_none() || !adapted.is_empty() || session.format == Format::Json {
            session
                .format
                .print(&json!({"adapted": adapted, "complete": error.is_none()}), &text)?;
        }
        let state = if has_begun {
            "the load stopped, and what it had done stays"
        } else {
            "nothing was loaded"
        };
        match (error, damage.try_recv()) {
            (None, _) => Ok(()),
            (Some(_), Ok(damage)) => Err(damage).context(self.unreadable()).context(state),
            (Some(error), _) => bail!("{state}: {error}"),
        }
    }

    fn unreadable(&self) -> String {
        match self.file == Path::new("-") {
            true => "cannot read standard input".into(),
            false => format!("cannot read {}", self.file.display()),
        }
    }

    fn open(&self) -> Result<(Box<dyn Read + Send>, u64)> {
        if self.file == Path::new("-") {
            ensure!(
                !std::io::stdin().is_terminal(),
                "standard input is a terminal: pipe a dump into it"
            );
            return Ok((Box::new(std::io::stdin()), 0));
        }
        ensure!(
            !self.file.is_dir(),
            "{0} is a folder: name a file, or for the directory format of pg_dump, pipe `pg_restore --file=- {0}` into this command",
            self.file.display()
        );
        let file = File::open(&self.file).with_context(|| self.unreadable())?;
        let size = file.metadata()?.len();
        Ok((Box::new(file), size))
    }
}

fn decoded(source: impl Read + Send + 'static) -> Result<impl Read + Send> {
    let plain = match niffler::send::get_reader(Box::new(source)) {
        Err(niffler::Error::FileTooShort) => {
            bail!("it is empty: check that the tool which wrote it succeeded")
        }
        sniffed => sniffed?.0,
    };
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain))
}

/// A failure to write is the pod's or kubectl's to explain.
fn send(
    mut dump: impl Read,
    input: ChildStdin,
    damaged: impl FnOnce(std::io::Error),
) -> std::io::Result<()> {
    let (mut frame, mut buffer) = (zstd::Encoder::new(input, 1)?, vec![0; BUFFER_BYTES]);
    loop {
        match dump.read(&mut buffer) {
            Ok(0) => return frame.finish().map(drop),
            Ok(length) => std::io::Write::write_all(&mut frame, &buffer[..length])?,
            Err(error) => {
                damaged(error);
                return Ok(());
            }
        }
    }
}

fn progress<T>(read: u64, size: u64) -> Check<T> {
    match read.saturating_mul(100).checked_div(size) {
        Some(percent) => {
            Check::Working(Progress { step: "loading".into(), percent: percent.min(99) as u8 })
        }
        // Each change is a line, so they come less and less often.
        None => {
            let step = 1 << read.max(1).ilog2().saturating_sub(2);
            Check::Waiting(format!("loading: {} read", quantity::display(read / step * step)))
        }
    }
}

#[derive(clap::Args)]
pub struct InPod {
    #[arg(long, value_parser = |json: &str| serde_json::from_str::<Kind>(json))]
    kind: Kind,
    #[arg(long)]
    database: String,
}

impl InPod {
    pub async fn run(self) -> Result<()> {
        let dump = zstd::Decoder::new(std::io::stdin())?.single_frame();
        let (dump, mut notes) =
            (BufReader::with_capacity(BUFFER_BYTES, dump), Adaptations::default());
        let loaded = relational(self.kind)?
            .load(Path::new(path::RUN), Box::new(dump), &self.database, &mut notes)
            .await;
        let error = loaded.err().map(|error| explain(&error));
        Ok(serde_json::to_writer(
            std::io::stdout(),
            &Loaded { adapted: notes.sentences(), error, has_begun: notes.has_begun },
        )?)
    }
}
