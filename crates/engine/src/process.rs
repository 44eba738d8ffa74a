//! Running a database's server, and its helper programs.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustix::process::setpriority_process;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::reserve::Keeper;

const NICENESS: i32 = 5;
const LINES_KEPT: usize = 8;
const COMPLAINT_LINES: usize = 4;
/// Of a longer line, a complaint keeps so much of each end. The rest is a statement that it quotes.
const COMPLAINT_LINE_END: usize = 300;
const LONGEST_LINE: u64 = 4096;

pub struct Process {
    /// The server's processes are those of this name that work in this folder.
    name: &'static str,
    folder: PathBuf,
    pid: watch::Sender<Option<Pid>>,
    log_tail: Arc<Mutex<VecDeque<String>>>,
    /// Which lines of its log are worth keeping.
    is_telling: fn(&str) -> bool,
}

impl Process {
    pub fn new(name: &'static str, folder: &Path, is_telling: fn(&str) -> bool) -> Self {
        Process {
            is_telling,
            name,
            folder: folder.into(),
            pid: watch::Sender::new(None),
            log_tail: Arc::default(),
        }
    }

    pub fn pid(&self) -> Option<Pid> {
        *self.pid.borrow()
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Pid> {
        let keeper = Keeper::start();
        let (log, log_writer) = std::io::pipe()?;
        let child = command.stdin(Stdio::null()).stderr(log_writer).spawn();
        command.stderr(Stdio::null());
        let mut child = child
            .with_context(|| format!("cannot start {}: is it on the image's PATH?", self.name))?;
        let pid = Pid::from_raw(child.id().context("the server has no process id")?.try_into()?);
        // Within the container, the agent comes first. Against other pods, only its cgroup counts.
        let _ = setpriority_process(rustix::process::Pid::from_raw(pid.as_raw()), NICENESS);
        self.pid.send_replace(Some(pid));
        self.log_tail.lock().clear();

        let (tail, (drained, log_ended)) =
            (self.log_tail.clone(), tokio::sync::oneshot::channel::<()>());
        let is_telling = self.is_telling;
        std::thread::spawn(move || {
            forward(log, &tail, is_telling);
            drop(drained);
        });
        let (current, name, folder) = (self.pid.clone(), self.name, self.folder.clone());
        tokio::spawn(async move {
            let status = child.wait().await;
            drop(keeper);
            tracing::info!(
                status = status.map(|status| status.to_string()).ok(),
                "the server exited"
            );
            // Its children would otherwise go on serving their clients for a while.
            kill_all(name, &folder);
            let _ = tokio::time::timeout(Duration::from_millis(50), log_ended).await;
            current.send_replace(None);
        });
        Ok(pid)
    }

    pub fn signal(&self, signal: Signal) {
        // It fails only if the server has just exited, which its watcher reports.
        let _ = self.pid().map(|pid| kill(pid, signal));
    }

    pub async fn stopped(&self) {
        let _ = self.pid.subscribe().wait_for(Option::is_none).await;
    }

    pub async fn next_exit(&self) {
        let mut pid = self.pid.subscribe();
        while pid.changed().await.is_ok() && pid.borrow().is_some() {}
    }

    /// Asks it to stop by `signal`, and kills it once that has taken `patience`.
    pub async fn stop(&self, signal: Signal, patience: Duration) {
        self.signal(signal);
        if tokio::time::timeout(patience, self.stopped()).await.is_err() {
            tracing::warn!("the server did not stop in time, and is killed");
        }
        self.kill().await;
    }

    /// Returns once none of the server's processes is left.
    pub async fn kill(&self) {
        self.signal(Signal::SIGKILL);
        while kill_all(self.name, &self.folder) > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.stopped().await;
    }

    pub fn log_tail(&self) -> Vec<String> {
        self.log_tail.lock().iter().cloned().collect()
    }
}

fn forward(log: impl Read, tail: &Mutex<VecDeque<String>>, is_telling: fn(&str) -> bool) {
    let (mut log, mut line) = (BufReader::new(log), Vec::new());
    while log.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|size| size > 0) {
        // With nowhere to log to, the server must still not block on its pipe.
        let _ = std::io::stderr().write_all(&line);
        let mut tail = tail.lock();
        tail.extend(
            Some(String::from_utf8_lossy(&line).trim_end().to_owned())
                .filter(|line| is_telling(line)),
        );
        if tail.len() > LINES_KEPT {
            tail.pop_front();
        }
        line.clear();
    }
}

/// A server's children may be in process groups of their own, so they are found by their folder.
fn kill_all(name: &str, folder: &Path) -> usize {
    let belongs = |process: &Path| {
        std::fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd == folder)
            && std::fs::read_to_string(process.join("comm"))
                .is_ok_and(|comm| comm.trim_end() == name)
    };
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = processes
        .filter(|entry| belongs(&entry.path()))
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| kill(Pid::from_raw(*pid), Signal::SIGKILL).is_ok()).count()
}

/// Whether the kernel has killed a process of this container, by cgroup v2 or v1.
pub fn has_had_oom_kills() -> bool {
    let files = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
    let is_count = |line: &str| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0");
    files.into_iter().flat_map(std::fs::read_to_string).any(|text| text.lines().any(is_count))
}

/// The limit of this container, which a LimitRange, a pod template or an autoscaler may have set.
pub fn memory_limit() -> Option<u64> {
    let files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limit = files.into_iter().flat_map(std::fs::read_to_string).next()?.trim().parse().ok();
    // The first version of cgroups writes no limit as a huge one.
    limit.filter(|bytes| *bytes < 1 << 60)
}

/// A helper program that runs. Dropping this kills it and its children.
pub struct Helper {
    program: String,
    pub child: Child,
    group: Option<Pid>,
    complaint: JoinHandle<Vec<String>>,
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.group.map(|leader| nix::sys::signal::killpg(leader, Signal::SIGKILL));
    }
}

impl Helper {
    pub fn start(command: &mut Command, input: Stdio, output: Stdio) -> Result<Self> {
        let program = Path::new(command.as_std().get_program()).file_name().unwrap_or_default();
        let program = program.to_string_lossy().into_owned();
        let child =
            command.stdin(input).stdout(output).stderr(Stdio::piped()).process_group(0).spawn();
        let mut child =
            child.with_context(|| format!("cannot start {program}: is it on the image's PATH?"))?;
        let errors = child.stderr.take().context("the helper has no standard error")?;
        let complaint = tokio::spawn(last_lines(errors));
        let group = child.id().and_then(|id| id.try_into().ok()).map(Pid::from_raw);
        Ok(Helper { program, child, group, complaint })
    }

    /// Ends its input, and returns all that it prints from now on.
    pub async fn output(&mut self) -> Result<String> {
        let mut output = Vec::new();
        drop(self.child.stdin.take());
        if let Some(mut stdout) = self.child.stdout.take() {
            stdout.read_to_end(&mut output).await?;
        }
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    /// Returns the rest of its output, or fails with its last words.
    pub async fn finish(mut self) -> Result<String> {
        let output = self.output().await?;
        let status = self.child.wait().await?;
        self.group = None;
        if status.success() {
            return Ok(output);
        }
        let errors = (&mut self.complaint).await?;
        // A checker prints its findings as output.
        let lines = if errors.is_empty() { last_lines(output.as_bytes()).await } else { errors };
        bail!("{} failed: {}", self.program, lines.join(" "))
    }
}

/// The last few lines that say something, without the middle of a long one.
async fn last_lines(text: impl AsyncRead + Unpin) -> Vec<String> {
    let (mut text, mut lines) = (tokio::io::BufReader::new(text), Vec::new());
    let (mut line, mut is_cut) = (Vec::new(), false);
    loop {
        let read = (&mut text).take(LONGEST_LINE).read_until(b'\n', &mut line).await.unwrap_or(0);
        if line.len() > 2 * COMPLAINT_LINE_END {
            line.drain(COMPLAINT_LINE_END..line.len() - COMPLAINT_LINE_END);
            is_cut = true;
        }
        if read == 0 || line.ends_with(b"\n") {
            if std::mem::take(&mut is_cut) {
                line.splice(COMPLAINT_LINE_END..COMPLAINT_LINE_END, " … ".bytes());
            }
            let whole = String::from_utf8_lossy(&std::mem::take(&mut line)).trim().to_owned();
            lines.extend(Some(whole).filter(|whole| !whole.is_empty()));
            lines.drain(..lines.len().saturating_sub(COMPLAINT_LINES));
        }
        if read == 0 {
            return lines;
        }
    }
}

/// Runs a helper to its end and returns its output. Dropping the call kills it and its children.
pub async fn run(command: &mut Command, input: &str) -> Result<String> {
    let mut helper = Helper::start(command, Stdio::piped(), Stdio::piped())?;
    if let Some(stdin) = &mut helper.child.stdin {
        // A helper that exits without reading is judged by its status.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    helper.finish().await
}

/// Polls quickly at first, since most waits are over in milliseconds and a failover is made of them.
#[derive(Default)]
pub struct Pause {
    waited: Duration,
}

impl Pause {
    pub async fn wait(&mut self) {
        let pause = (self.waited / 10).clamp(Duration::from_millis(2), Duration::from_millis(200));
        self.waited += pause;
        tokio::time::sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_statement_does_not_push_the_error_out_of_a_complaint() {
        let script = "echo 'error: out of shared memory'; echo; echo \"LOCK TABLE $(seq -s, 50000): denied\"; printf last; exit 1";
        let error = run(Command::new("sh").args(["-c", &format!("({script}) >&2")]), "").await;
        let error = error.unwrap_err().to_string();
        assert!(
            error.starts_with("sh failed: error: out of shared memory LOCK TABLE 1,2,"),
            "{error}"
        );
        assert!(
            error.contains(" … ") && error.ends_with(",50000: denied last") && error.len() < 700
        );
    }
}
