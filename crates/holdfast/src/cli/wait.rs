//! Waiting for long work, and showing on standard error how it goes.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use holdfast_api::database;
use holdfast_api::scalar::Period;
use holdfast_repo::Meter;
use indicatif::{ProgressBar, ProgressStyle};

use super::status::one_line;

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    Period(text.into()).duration()
}

pub enum Check<T> {
    Done(T),
    Waiting(String),
    Working(database::Progress),
}

impl<T> Check<T> {
    pub fn unfinished(why: &str, measured: Option<database::Progress>) -> Self {
        measured.map_or(Check::Waiting(why.into()), Check::Working)
    }
}

/// On a terminal a bar, and elsewhere a line for each change that is worth one.
struct Display {
    started: Instant,
    bar: Option<ProgressBar>,
    told: String,
}

impl Display {
    fn new() -> Self {
        Display { started: Instant::now(), bar: None, told: String::new() }
    }

    fn line(&mut self, text: String) {
        self.bar = None;
        // What passes within a moment is not worth a line.
        if text != self.told && self.started.elapsed() > Duration::from_secs(1) {
            eprintln!("  {}", one_line(&text));
            self.told = text;
        }
    }

    fn percent(&mut self, step: &str, percent: u8) -> Result<()> {
        let bar = match self.bar.take() {
            Some(bar) => bar,
            None => ProgressBar::new(100)
                .with_style(ProgressStyle::with_template("  {msg} {bar:30} {pos}%")?),
        };
        if bar.is_hidden() {
            self.line(format!("{step}: {}%", percent / 10 * 10));
        } else {
            bar.set_message(one_line(step));
            bar.set_position(percent.into());
            self.bar = Some(bar);
        }
        Ok(())
    }
}

/// Polls until `look` is done.
pub async fn until<T>(
    timeout: Duration,
    mut look: impl AsyncFnMut() -> Result<Check<T>>,
) -> Result<T> {
    let mut display = Display::new();
    loop {
        let waited = display.started.elapsed();
        match look().await? {
            Check::Done(value) => return Ok(value),
            Check::Waiting(why) | Check::Working(database::Progress { step: why, .. })
                if waited > timeout =>
            {
                bail!(
                    "gave up waiting after {}s, though the work goes on: {}",
                    timeout.as_secs(),
                    one_line(&why)
                )
            }
            Check::Waiting(why) => display.line(why),
            Check::Working(progress) => display.percent(&progress.step, progress.percent)?,
        }
        tokio::time::sleep((waited / 10).clamp(Duration::from_millis(200), Duration::from_secs(2)))
            .await;
    }
}

/// Does `work` in this process.
pub async fn metered<T>(
    step: &str,
    meter: &Meter,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let show = async {
        let mut display = Display::new();
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            display.percent(step, meter.percent())?;
        }
    };
    tokio::select! { outcome = work => outcome, failure = show => failure }
}
