//! A history's log lines, the agents' own among them, with their simulated times.

use std::cell::{Cell, RefCell};
use std::io::Write;

use tokio::time::Instant;
use tracing_subscriber::fmt::format::Writer;

thread_local! {
    static STARTED: Cell<Option<Instant>> = const { Cell::new(None) };
    static LINES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub fn start_clock() {
    STARTED.set(Some(Instant::now()));
}

pub fn record<T>(history: impl FnOnce() -> T) -> (T, String) {
    let clock: fn(&mut Writer) -> std::fmt::Result = |out| {
        write!(out, "{:8.3}", STARTED.get().map_or(0.0, |started| started.elapsed().as_secs_f64()))
    };
    let format = tracing_subscriber::fmt().with_timer(clock).with_level(false).with_target(false);
    let outcome = tracing::subscriber::with_default(format.with_writer(|| Lines).finish(), history);
    (outcome, String::from_utf8_lossy(&LINES.take()).into_owned())
}

struct Lines;

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LINES.with_borrow_mut(|lines| lines.write(bytes))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
