//! The psql that runs a dump. Each piece reaches it on its own line of the dump, so that its errors name that.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::process::{Child, ChildStderr, ChildStdin, Command};
use tokio::task::JoinHandle;

use super::super::{SUPERUSER, sql};

const PLACE: &str = "psql:<stdin>:";
const COMPLAINT_BYTES: usize = 2000;

pub struct Psql {
    child: Child,
    input: BufWriter<ChildStdin>,
    complaint: JoinHandle<String>,
    line: usize,
    /// The first line of each `COPY`'s rows.
    copies: Vec<usize>,
    is_in_copy: bool,
}

impl Psql {
    /// Its commits wait for nothing, so a later one must wait for them all.
    pub fn start(run: &Path, major: u32, database: &str) -> Result<Self> {
        let options = sql::options(major) + " -c search_path=public -c synchronous_commit=off";
        let mut command = Command::new("psql");
        command.env("PGHOST", run).env("PGUSER", SUPERUSER).env("PGDATABASE", database);
        command.env("PGOPTIONS", options).env("PGAPPNAME", "holdfast load");
        command.args(["-Xwq", "--set=ON_ERROR_STOP=1", "--file=-"]).kill_on_drop(true);
        let child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut child = child.context("cannot start psql: is it on the image's PATH?")?;
        let (input, errors) =
            child.stdin.take().zip(child.stderr.take()).context("psql has no pipes")?;
        let (input, complaint) = (BufWriter::new(input), tokio::spawn(first_error(errors)));
        Ok(Psql { child, input, complaint, line: 1, copies: Vec::new(), is_in_copy: false })
    }

    /// Fails once psql has stopped.
    pub async fn send(&mut self, line: usize, text: &[u8]) -> std::io::Result<()> {
        self.input.write_all(&b"\n".repeat(line.saturating_sub(self.line))).await?;
        self.line = self.line.max(line) + memchr::memchr_iter(b'\n', text).count();
        self.input.write_all(text).await
    }

    pub async fn send_rows(
        &mut self,
        line: usize,
        rows: &[u8],
        are_last: bool,
    ) -> std::io::Result<()> {
        self.copies.extend((!self.is_in_copy).then_some(line));
        self.is_in_copy = !are_last;
        self.send(line, rows).await
    }

    /// Waits for what it has been sent. Unless that `is_whole`, a `COPY` that is under way fails.
    pub async fn finish(mut self, is_whole: bool) -> Result<()> {
        let last: &[u8] = match (is_whole, self.is_in_copy) {
            // This fails in a transaction, which would otherwise be rolled back in silence.
            (true, _) => b"\nDISCARD ALL;\n",
            // Neither as text nor as CSV is this a row.
            (false, true) => b"\\.x\"\n",
            (false, false) => b"\n",
        };
        // Its status says whether it got that far.
        let _ = self.input.write_all(last).await.and(self.input.flush().await);
        drop(self.input);
        let status = self.child.wait().await?;
        let complaint = self.complaint.await?;
        let (line, message) = explain(&complaint, &self.copies);
        match line {
            _ if status.success() => Ok(()),
            Some(line) if line >= self.line && self.is_in_copy && !is_whole => Ok(()),
            Some(line) if line > self.line => {
                bail!("the dump ends without a COMMIT, so its last transaction is not loaded")
            }
            Some(line) => bail!("line {line}: {message}"),
            None => bail!("psql failed ({status}): {message}"),
        }
    }
}

async fn first_error(errors: ChildStderr) -> String {
    let (mut lines, mut error) = (BufReader::new(errors).split(b'\n'), String::new());
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        let is_start = || {
            let level = line.strip_prefix("psql:").map(|rest| rest.split(": ").take(2));
            level.is_some_and(|mut words| {
                words.any(|word| ["ERROR", "FATAL", "PANIC", "error"].contains(&word.trim()))
            })
        };
        if error.len() < COMPLAINT_BYTES && (!error.is_empty() || is_start()) && line.trim() != "^"
        {
            error += &format!("{:.COMPLAINT_BYTES$} ", line.trim());
        }
    }
    error
}

/// psql names the line on which a statement ends, and for a `COPY` the server names the row.
fn explain<'a>(complaint: &'a str, copies: &[usize]) -> (Option<usize>, &'a str) {
    let placed = complaint.strip_prefix(PLACE).and_then(|rest| rest.split_once(": "));
    let Some((Ok(line), message)) = placed.map(|(line, rest)| (line.parse::<usize>(), rest)) else {
        return (None, complaint.trim());
    };
    let row = || {
        let (_, rest) = message.split_once("CONTEXT:  COPY ")?.1.split_once(", line ")?;
        let row: usize = rest.split(|one: char| !one.is_ascii_digit()).next()?.parse().ok()?;
        Some(copies.iter().rfind(|first| **first <= line)? + row.checked_sub(1)?)
    };
    (row().or(Some(line)), message.trim_start_matches("ERROR:").trim())
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_in_a_copy_is_placed_at_its_row() {
        let copy = "psql:<stdin>:90: ERROR:  bad CONTEXT:  COPY t, line 3, column n: \"x\" ";
        assert_eq!(super::explain(copy, &[10, 50, 99]).0, Some(52));
        assert_eq!(super::explain("psql:<stdin>:7: ERROR:  no ", &[3]), (Some(7), "no"));
    }
}
