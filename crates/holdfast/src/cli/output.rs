//! Printing results.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use tabwriter::TabWriter;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    /// Prints `value` as JSON, or else `text` with its tab-separated columns aligned.
    pub fn print(self, value: &impl Serialize, text: &str) -> Result<()> {
        Ok(std::io::stdout().write_all(self.render(value, text)?.as_bytes())?)
    }

    pub fn render(self, value: &impl Serialize, text: &str) -> Result<String> {
        if self == Format::Json {
            return Ok(serde_json::to_string_pretty(value)? + "\n");
        }
        let mut columns = TabWriter::new(Vec::new()).padding(3);
        writeln!(columns, "{}", text.trim_end())?;
        Ok(String::from_utf8(columns.into_inner()?)?)
    }
}
